"""Shapes and strides for the commonest views and reductions, which must cost next to nothing.

The tensors that these return have no history, except through the shortcuts at the end.
"""

from cpython.slice cimport PySlice_GetIndicesEx
from libc.stdint cimport int64_t

from cysinga._core cimport Tensor, allocate, attach, dtype_code, launch, read_shape
from cysinga._engine.op cimport Op
from cysinga._launch cimport CS_MAX_DIMS, cs_itemsize, cs_size, cs_view

import functools

ctypedef tuple (*Parser)(Tensor, tuple)

cdef tuple REVERSED = tuple([tuple(range(ndim))[::-1] for ndim in range(CS_MAX_DIMS + 1)])


cdef Tensor with_view(Tensor x, const cs_view* view):
    cdef Tensor result = Tensor.__new__(Tensor)
    attach(result, x.memory, view)
    return result


cdef inline void start(cs_view* view, Tensor x) noexcept:
    view.data, view.dtype, view.ndim = x.view.data, x.view.dtype, 0


cdef inline int append(cs_view* view, int64_t length, int64_t stride) except -1:
    if view.ndim == CS_MAX_DIMS:
        raise ValueError(f"index: a tensor has at most {CS_MAX_DIMS} dimensions")
    view.shape[view.ndim], view.strides[view.ndim] = length, stride
    view.ndim += 1
    return 0


cdef inline bint is_plain(slice entry):
    return (
        (entry.start is None or type(entry.start) is int)
        and (entry.stop is None or type(entry.stop) is int)
        and (entry.step is None or type(entry.step) is int)
    )


def sliced(Tensor x not None, key):
    """``x[key]``, or None unless the key is a valid mix of Python's ints, slices, None and ...."""
    cdef tuple entries = <tuple>key if type(key) is tuple else (key,)
    cdef const cs_view* source = &x.view
    cdef cs_view view
    cdef Py_ssize_t first, stop, step, count, spare = source.ndim, ellipses = 0
    cdef int64_t length, stride, shift = 0
    cdef int axis = 0
    for entry in entries:
        if type(entry) is int or (type(entry) is slice and is_plain(<slice>entry)):
            spare -= 1
        elif entry is Ellipsis:
            ellipses += 1
        elif entry is not None:
            return None
    if spare < 0 or ellipses > 1:
        return None

    start(&view, x)
    for entry in entries:
        if entry is None:
            append(&view, 1, 0)
            continue
        if entry is Ellipsis:
            for _ in range(spare):
                append(&view, source.shape[axis], source.strides[axis])
                axis += 1
            continue
        length, stride = source.shape[axis], source.strides[axis]
        if type(entry) is slice:
            PySlice_GetIndicesEx(entry, length, &first, &stop, &step, &count)
            append(&view, count, stride * step if count > 1 else stride)
        elif -length <= entry < length:
            first = <Py_ssize_t>entry
            first += length if first < 0 else 0
        else:
            raise IndexError(f"index: {entry} is out of bounds for axis {axis} of length {length}")
        shift += first * stride
        axis += 1
    for axis in range(axis, source.ndim):
        append(&view, source.shape[axis], source.strides[axis])
    if cs_size(&view):
        view.data += shift * cs_itemsize(view.dtype)
    return with_view(x, &view)


def permuted(Tensor x not None, tuple order):
    """`order` has each axis once."""
    cdef cs_view view
    cdef int axis
    start(&view, x)
    for axis in order:
        append(&view, x.view.shape[axis], x.view.strides[axis])
    return with_view(x, &view)


cdef int read_new_shape(Tensor x, tuple asked, cs_view* view) except -1:
    cdef int unknown = -1, axis
    cdef bint valid = True
    size, known = cs_size(&x.view), 1
    for axis, length in enumerate(asked):
        if length == -1 and unknown < 0:
            unknown = axis
        else:
            known *= length
            valid &= length >= 0
    if not valid or (known != size if unknown < 0 else known == 0 or size % known):
        raise ValueError(f"reshape: shape {x.shape} cannot become {asked}")
    if unknown >= 0:
        asked = asked[:unknown] + (size // known,) + asked[unknown + 1:]
    return read_shape(asked, view)


def reshaped(Tensor x not None, tuple shape):
    """None if no strides give that shape. One length may be -1."""
    cdef const cs_view* source = &x.view
    cdef cs_view view
    cdef int axis, unused = source.ndim
    cdef int64_t left = 1, stride = 1  # of the current run of elements that share one stride
    cdef bint is_empty = cs_size(source) == 0
    start(&view, x)
    read_new_shape(x, shape, &view)
    for axis in range(view.ndim - 1, -1, -1):
        while not is_empty and left % view.shape[axis]:
            unused -= 1
            if source.shape[unused] == 1:
                continue
            if left == 1:
                stride = source.strides[unused]
            elif source.strides[unused] != stride * left:
                return None
            left *= source.shape[unused]
        view.strides[axis] = stride
        if not is_empty:
            left //= view.shape[axis]
            stride *= view.shape[axis]
    return with_view(x, &view)


cpdef Tensor without_axes(Tensor x, tuple axes):
    """They have length 1."""
    cdef cs_view view
    cdef int axis, dropped = 0
    for axis in axes:
        dropped |= 1 << axis
    start(&view, x)
    for axis in range(x.view.ndim):
        if not dropped >> axis & 1:
            append(&view, x.view.shape[axis], x.view.strides[axis])
    return with_view(x, &view)


def reduce(
    str kernel, Tensor x not None, tuple axes, dtype, centre=None, divisor=1, bint keepdims=True
):
    """Launch a reduction."""
    cdef cs_view shape
    cdef int axis
    start(&shape, x)
    for axis in range(x.view.ndim):
        append(&shape, x.view.shape[axis], 0)
    for axis in axes:
        shape.shape[axis] = 1
    cdef Tensor result = allocate(x.memory.device, &shape, dtype_code(dtype), False)
    launch(kernel, (result,), (x, centre), (), (divisor,))
    return result if keepdims else without_axes(result, axes)


# Decorators that hand plain arguments straight to an op, and leave others to the Python function.

cdef object shortcut(Op op, object general, Parser parse):
    def function(x, *arguments, **keywords):
        settings = parse(<Tensor>x, arguments) if isinstance(x, Tensor) and not keywords else None
        view = None if settings is None else op.dispatch((x, settings))
        return general(x, *arguments, **keywords) if view is None else view

    return functools.wraps(general)(function)


cdef tuple plain_ints(Tensor x, tuple arguments):
    """The arguments, which may come in one tuple, if they are all of Python's int."""
    if len(arguments) == 1 and type(arguments[0]) is tuple:
        arguments = <tuple>arguments[0]
    for number in arguments:
        if type(number) is not int:
            return None
    return arguments


cdef tuple plain_order(Tensor x, tuple arguments):
    cdef tuple axes = plain_ints(x, arguments)
    cdef int seen = 0, ndim = x.view.ndim
    if axes is None or len(axes) != ndim:
        return None
    for axis in axes:
        seen |= 1 << <int>axis if 0 <= axis < ndim else 0
    return axes if seen == (1 << ndim) - 1 else None


def reshape_shortcut(Op op):
    return lambda general: shortcut(op, general, plain_ints)


def transpose_shortcut(Op op):
    return lambda general: shortcut(op, general, plain_order)


def index_shortcut(Op op):
    def decorate(general):
        def function(x, key):
            view = op.dispatch((x, key))
            return general(x, key) if view is None else view

        return functools.wraps(general)(function)

    return decorate


def reversing(Op op):
    def function(Tensor x not None):
        return op.dispatch((x, REVERSED[x.view.ndim]))

    return function
