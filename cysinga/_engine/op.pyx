"""The record of an operation, and the one dispatch that its calls go through."""

from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF, Py_XDECREF

from cysinga._core cimport Tensor, allocate, dtype_code
from cysinga._engine.autograd cimport call_and_record, copy_into, record_view, wants_record
from cysinga._launch cimport CS_FLOAT32, cs_compute_dtype, cs_is_float, cs_promote

import functools

from cysinga._core import DTYPES
from cysinga._utils.hints import explain_keywords


cdef extern from *:
    "static _Thread_local PyObject *cs_tracer;"
    PyObject* tracer "cs_tracer"

cdef extern from *:
    "static _Thread_local int cs_autocast = -1;"
    int autocast_code "cs_autocast"

OPS = {}
ALL = range(2**31)  # for `upcast`


def set_tracer(new):
    """Hand this thread's calls to ``new(op, arguments)``. Returns the previous tracer."""
    global tracer
    previous = None if tracer == NULL else <object>tracer
    if new is not None:
        Py_INCREF(new)
    Py_XDECREF(tracer)
    tracer = NULL if new is None else <PyObject*>new
    return previous


cpdef object autocast_dtype():
    """The dtype of 16 bits in which this thread's products are made, or None."""
    return None if autocast_code < 0 else DTYPES[autocast_code]


def set_autocast_dtype(dtype):
    """Returns the previous one."""
    global autocast_code
    previous = autocast_dtype()
    autocast_code = -1 if dtype is None else dtype_code(dtype)
    return previous


cdef class NoContext:
    """What `forward` gets if no gradient is wanted. It keeps nothing, so calls can share it."""

    cdef readonly tuple needs_input_grad

    def __setattr__(self, name, value):
        pass

    def save_for_backward(self, *tensors):
        pass


cdef dict no_contexts = {}


cdef NoContext no_context(int arity):
    cdef NoContext context = no_contexts.get(arity)
    if context is None:
        context = NoContext()
        context.needs_input_grad, no_contexts[arity] = (False,) * arity, context
    return context


cdef class Op:
    """An operation of the size of an ATen or ONNX operator. Calling it is dispatch.

    Its arguments are positional, and its public function has checked them and drawn any noise.

    Args:
        name: The key in `OPS`. An op with both `forward` and `composite` runs `forward` on the
            devices that have a kernel of this name.
        forward: Launches the kernels. With a `backward`, both take a context, as those of
            `autograd.Function` do. Without one, it takes the arguments alone.
        composite: The same function in simpler ops, which record their own gradients.
        kind: "result" gives new tensors, and "write" changes its first argument. "view" gives
            another tensor on the memory of its first argument, or None if it cannot. Its
            functions are ``forward(x, *settings)`` and ``backward(dy, x.shape, *settings)``.
        upcast: The places of the float operands that are cast to their compute dtype first. The
            results are cast back.
        activations: The places among those that can stay in 16 bits, on a device that has such
            kernels. Under autocast, they alone decide the results' dtype.
        autocasts: Whether autocast takes its float32 activations down to 16 bits.
        backward_is_ops: Whether `backward` can itself be differentiated. If not, gradients of
            gradients go through `composite`.
        supports: Whether `forward` takes these arguments. If not, `composite` does.
    """

    def __init__(
        self, str name, forward=None, backward=None, *,
        composite=None, str kind="result", upcast=None, supports=None,
        tuple activations=(), bint autocasts=False, bint backward_is_ops=False,
    ):
        if OPS.setdefault(name, self) is not self:
            raise ValueError(f"Op: there is already one named {name!r}")
        self.__name__, self.kind, self.upcast, self.supports = name, kind, upcast, supports
        self.forward, self.backward, self.composite = forward, backward, composite
        self.activations, self.autocasts = activations, autocasts
        self.backward_is_ops = backward_is_ops

    def __call__(self, *arguments):
        return self.dispatch(arguments)

    def redispatch(self, tuple arguments, *, bint decompose=False):
        """Go on past the tracer. With `decompose`, a composite goes before the kernels."""
        return self.run_upcast(arguments, decompose)

    cdef object dispatch(self, tuple arguments):
        if tracer != NULL:
            return (<object>tracer)(self, arguments)
        if self.upcast is None:
            return self.run(arguments, False)
        return self.run_upcast(arguments, False)

    cdef object run_upcast(self, tuple arguments, bint decompose):
        global autocast_code
        cdef int code = autocast_code
        if self.upcast is None or (code < 0 and not needs_upcast(arguments)):
            return self.run(arguments, decompose)
        if code < 0:
            return self.run_cast(arguments, decompose, self.upcast)
        if self.autocasts:
            arguments = tuple([
                autocast(x) if place in self.activations else x for place, x in enumerate(arguments)
            ])
        autocast_code = -1  # the ops within this one get the dtypes that it asks for
        try:
            return self.run_cast(arguments, decompose, self.activations or self.upcast)
        finally:
            autocast_code = code

    cdef object run_cast(self, tuple arguments, bint decompose, object deciding):
        """The results get the common dtype of the operands at the `deciding` places."""
        cdef list values = list(arguments)
        cdef int dtype = -1, own
        floats = {
            place: x for place, x in enumerate(arguments)
            if isinstance(x, Tensor) and place in self.upcast and x._is_float
        }
        for place, x in floats.items():
            if place in deciding:
                own = (<Tensor>x).view.dtype
                dtype = own if dtype < 0 else cs_promote(dtype, own)
        kept = self.activations if not decompose and self.takes_as_is(arguments, dtype) else ()
        for place, x in floats.items():
            values[place] = x if place in kept else upcast(x)
        result = self.run(tuple(values), decompose)
        if dtype < 0:
            return result
        if isinstance(result, tuple):
            return tuple([cast_back(y, dtype) for y in result])
        return cast_back(result, dtype)

    cdef bint takes_as_is(self, tuple arguments, int dtype) except -1:
        """Whether the activations all have this dtype, and the kernels can read it."""
        for place in self.activations:
            if (<Tensor?>arguments[place]).view.dtype != dtype:
                return False
        return (
            self.activations
            and (<Tensor>arguments[0]).memory.device._has_16_bit_kernels
            and (self.forward is None or self.composite is None or self.has_kernel_for(arguments))
        )

    cdef object run(self, tuple arguments, bint decompose):
        # This is settled before any launch, since a recorder cannot take one back.
        if self.composite is not None and (decompose or not self.has_kernel_for(arguments)):
            return self.composite(*arguments)
        if self.backward is None:
            return self.forward(*arguments)
        if self.kind != "view":
            if wants_record(arguments):
                return call_and_record(self, arguments, not self.backward_is_ops)
            return self.forward(*((no_context(len(arguments)),) + arguments))
        if len(arguments) == 2:  # which Cython calls without a tuple
            view = self.forward(arguments[0], arguments[1])
        else:
            view = self.forward(*arguments)
        if view is not None:
            record_view(<Tensor?>view, arguments, self.backward)
        return view

    cdef bint has_kernel_for(self, tuple arguments) except -1:
        return (
            self.forward is not None
            and self.__name__ in (<Tensor?>arguments[0]).memory.device._kernels
            and (self.supports is None or self.supports(*arguments))
        )


def hinted(function):
    """`function`, with an error for a keyword such as ``dim``. In Python, the call would show."""

    def call(*arguments, **named):
        try:
            return function(*arguments, **named)
        except TypeError:
            explain_keywords(function, named)
            raise

    return functools.wraps(function)(call)


def primitive(name, **options):
    """A decorator for the `forward` of an Op that has no `backward`."""
    return lambda forward: Op(name, forward, **options)


def composite(name, **options):
    """A decorator for the `composite` of an Op that has no kernel."""
    return lambda function: Op(name, composite=function, **options)


cdef bint needs_upcast(tuple arguments) noexcept:
    for x in arguments:
        if isinstance(x, Tensor):
            if cs_compute_dtype((<Tensor>x).view.dtype) != (<Tensor>x).view.dtype:
                return True
    return False


cdef Tensor cast(Tensor x, int dtype):
    if x.view.dtype == dtype:
        return x
    return copy_into(allocate(x.memory.device, &x.view, dtype, True), x)


cdef Tensor cast_back(Tensor y, int dtype):
    return cast(y, dtype) if cs_is_float(y.view.dtype) else y


def upcast(Tensor x not None):
    """`x` in the dtype that kernels compute it in."""
    return cast(x, cs_compute_dtype(x.view.dtype))


def autocast(Tensor x not None):
    """`x` as a product would take it."""
    return cast(x, autocast_code) if autocast_code >= 0 and x.view.dtype == CS_FLOAT32 else x


def undo_autocast(Tensor x not None):
    """For a function whose result could overflow in 16 bits, or needs more digits."""
    return cast(x, CS_FLOAT32) if x.view.dtype == autocast_code else x
