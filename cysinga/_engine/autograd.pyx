"""Reverse-mode differentiation: recording nodes, and the backward pass. It knows no operations."""

cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport int64_t, uint64_t

from cysinga._core cimport (
    Device,
    Tensor,
    alias,
    base_of,
    copy_of,
    is_stale_view,
    is_tracked,
    launch,
    observer,
)
from cysinga._launch cimport cs_compute_dtype, cs_is_float
from cysinga._layout cimport extent, is_dense, repeats_elements, same_layout

from heapq import heappop, heappush
from threading import RLock

from cysinga._core import compute_dtype, empty, empty_like
from cysinga._utils import system


cdef extern from *:
    "static _Thread_local int cs_paused, cs_freeing; static _Thread_local PyObject *cs_region;"
    PyObject* open_region "cs_region"
    bint paused "cs_paused"
    bint freeing "cs_freeing"
    object PyObject_GenericGetDict(object, void*)

cdef uint64_t nodes_recorded = 0
cdef object accumulating = RLock()  # a kernel that adds to a gradient lets other threads run
cdef list unfreed = []  # see Context.__dealloc__
cdef object backward_hook = None  # see set_backward_hook


def _forget_other_threads():
    global accumulating
    accumulating = RLock()


system.after_fork(_forget_other_threads)


class GradientError(ValueError, RuntimeError):
    """A gradient was asked for that cannot be computed correctly."""


GradientError.__module__ = "cysinga.autograd"


cpdef bint is_grad_enabled() noexcept:
    """Whether this thread records operations: False inside ``no_grad``."""
    return not paused


def set_grad_enabled(bint enabled):
    """Returns the previous setting."""
    global paused
    cdef bint previous = not paused
    paused = not enabled
    return previous


@cython.final
cdef class Edge:
    """Where a gradient goes: to an output of an earlier node, or to a leaf tensor."""

    cdef Context node
    cdef int output
    cdef Tensor leaf
    cdef tuple shape
    cdef object dtype
    cdef Device device
    cdef uint64_t version


@cython.final
cdef class Context:
    """One recorded call: what ``forward`` leaves for ``backward``. It takes any attribute."""

    def __init__(self):
        raise TypeError("a context is made by Function.apply")

    def __dealloc__(self):
        # A chain of a million nodes is freed by the loop of the first, and not by recursion.
        global freeing
        if self.edges is None or self.node is not None:
            return
        unfreed.append(self.edges)
        self.edges = None
        cdef dict attributes = attributes_of(self)
        if attributes:  # a Function may have kept its inputs there
            unfreed.append(attributes.copy())
            attributes.clear()
        if not freeing:
            freeing = True
            while unfreed:
                unfreed.pop()
            freeing = False

    def save_for_backward(self, *tensors):
        """Keep tensors until backward has used them, and watch them for changes in place."""
        if self.edges is not None:
            self.saved = tensors

    @property
    def saved_tensors(self):
        self.require_saved()
        self.require_unchanged(self.saved, self.versions)
        return with_histories(self) if self.creates_graph else self.saved

    def _as_input(self, int place, Tensor values not None):
        """The values of an input, which backward has found in its own way, with its history."""
        return following(alias(values), self.edges[place])

    cdef int require_saved(self) except -1:
        if self.saved is None:
            raise GradientError(
                f"backward: what {self.function.__name__} saved was freed by an earlier backward; "
                "pass retain_graph=True to that one"
            )
        return 0

    cdef int require_unchanged(self, tuple tensors, tuple versions) except -1:
        for tensor, version in zip(tensors, versions or ()):
            if version is not None and (<Tensor>tensor).memory.version[0] != version:
                raise GradientError(
                    f"backward: {self.function.__name__} needs a tensor of shape {tensor.shape} "
                    "that has since been changed in place"
                )
        return 0


cdef dict attributes_of(Context context):
    return PyObject_GenericGetDict(context, NULL)


cdef Edge edge_to(Tensor tensor):
    cdef Edge edge = Edge.__new__(Edge)
    if is_stale_view(tensor):
        follow_base(tensor)
    if tensor.node is None:
        edge.leaf = tensor
    else:
        edge.node, edge.output = <Context>tensor.node, tensor.output
    edge.shape, edge.dtype, edge.device = tensor.shape, tensor.dtype, tensor.memory.device
    edge.version = tensor.memory.version[0]
    return edge


cdef bint wants_record(tuple arguments) noexcept:
    for argument in arguments:
        if isinstance(argument, Tensor) and is_tracked(<Tensor>argument):
            return not paused
    return False


cdef Context open_record(object function, tuple arguments):
    """A context for a call. Its edges are None if there is nothing to record."""
    global nodes_recorded
    cdef Context context = Context.__new__(Context)
    context.function, context.saved = function, ()
    if not wants_record(arguments):
        context.needs_input_grad = (False,) * len(arguments)
        return context
    context.edges = tuple([
        edge_to(<Tensor>x) if isinstance(x, Tensor) and is_tracked(<Tensor>x) else None
        for x in arguments
    ])
    context.needs_input_grad = tuple([edge is not None for edge in context.edges])
    # Edges always lead to a lower number, so that is an order for the backward pass.
    nodes_recorded += 1
    context.sequence = nodes_recorded
    if observer() is not None:
        context.scope = observer().scope
    if open_region != NULL:
        (<Region>open_region).note(function, arguments)
    return context


cdef tuple aliases_of(tuple values):
    """A tensor itself could come to hold its own history in a cycle."""
    return tuple([alias(<Tensor>x) if isinstance(x, Tensor) else x for x in values])


cdef tuple versions_of(tuple values):
    return tuple([(<Tensor>x).memory.version[0] if isinstance(x, Tensor) else None for x in values])


cdef int close_record(Context context, Tensor result, tuple saved) except -1:
    if saved:
        context.saved, context.versions = aliases_of(saved), versions_of(saved)
    if open_region != NULL and (saved or context.inputs is not None):
        (<Region>open_region).take(context)
    set_history(result, context, 0)
    return 0


cdef void set_history(Tensor tensor, Context context, int output) noexcept:
    if tensor is not None and cs_is_float(tensor.view.dtype):
        tensor.node, tensor.output, tensor.wants_grad = context, output, True


cdef object own_output(object value, list others):
    """`value` with memory of its own, so that a write to it can change no other history."""
    if not isinstance(value, Tensor):
        return value
    cdef Tensor tensor = <Tensor>value
    cdef bint shared = repeats_elements(&tensor.view)
    for other in others:
        shared |= isinstance(other, Tensor) and (<Tensor>other).memory is tensor.memory
    others.append(tensor)
    return copy_of(tensor) if shared else alias(tensor)


def apply(function, *arguments):
    for argument in arguments:
        if isinstance(argument, (list, tuple)) and wants_record(tuple(argument)):
            raise TypeError(
                f"{function.__name__}: tensors inside a list or tuple would get no gradients; "
                "pass each as an argument"
            )
    return call_and_record(function, arguments, False)


cdef object call_and_record(object function, tuple arguments, bint keeps_inputs):
    """Call ``forward`` with these arguments, and record that if any of them wants gradients."""
    global paused
    cdef Context context = open_record(function, arguments)
    cdef bint was_paused = paused
    cdef list others
    paused = True
    try:
        result = function.forward(context, *arguments)
    finally:
        paused = was_paused
    if context.edges is None:
        return result

    for edge, argument in zip(context.edges, arguments):
        if edge is not None and (<Edge>edge).version != (<Tensor>argument).memory.version[0]:
            raise GradientError(f"{function.__name__}: forward changed an input in place")
    if keeps_inputs:
        context.inputs, context.input_versions = aliases_of(arguments), versions_of(arguments)
    elif context.saved:
        context.origins = origins_of(context.saved, arguments, result)
    others = list(arguments)
    if isinstance(result, Tensor):
        result = own_output(result, others)
        close_record(context, <Tensor>result, context.saved)
        return result
    if not isinstance(result, tuple):
        raise TypeError(
            f"{function.__name__}: forward must return a Tensor or a tuple, "
            f"not {type(result).__name__}"
        )
    result = tuple([own_output(value, others) for value in result])
    close_record(context, None, context.saved)
    context.results = tuple(
        [(x.shape, x.dtype, x.device) if isinstance(x, Tensor) else None for x in result]
    )
    for output, value in enumerate(result):
        if isinstance(value, Tensor):
            set_history(<Tensor>value, context, output)
    return result


include "autograd_views.pxi"
include "autograd_backward.pxi"
include "autograd_higher_order.pxi"
include "autograd_recompute.pxi"
