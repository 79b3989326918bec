cimport cython
from libc.stdint cimport uint64_t

from cysinga._core cimport Tensor


@cython.final
cdef class Context:
    cdef object function  # has a __name__ and a backward(context, *gradients)
    cdef tuple edges  # where each argument's gradient goes; None where none is wanted
    cdef tuple saved, versions
    cdef tuple results  # shape, dtype and device of each output, when there are several
    cdef uint64_t sequence
    cdef object scope  # the layer that made the call, if a recorder or profiler wants to know
    cdef readonly tuple needs_input_grad
    cdef dict hooks  # output -> those on its gradient
    cdef object recompute  # gives a node that has what this one would have saved

    # For gradients of gradients.
    cdef tuple origins  # for each saved tensor: its place among the arguments and results, or None
    cdef tuple inputs, input_versions  # the arguments, if a composite is to be run on them
    cdef Context node  # the node itself, if this is a copy for one pass
    cdef bint creates_graph

    cdef dict __dict__

    cdef int require_saved(self) except -1
    cdef int require_unchanged(self, tuple tensors, tuple versions) except -1


cpdef bint is_grad_enabled() noexcept
cdef Context open_record(object function, tuple arguments)
cdef int close_record(Context context, Tensor result, tuple saved) except -1
cdef object call_and_record(object function, tuple arguments, bint keeps_inputs)
cdef int record_view(Tensor view, tuple arguments, object vjp) except -1
cpdef Tensor copy_into(Tensor target, object source)
cdef bint wants_record(tuple arguments) noexcept
