cimport cython
from libc.stdint cimport int64_t, uint64_t

from cysinga._launch cimport cs_launch, cs_view


cdef class Device:
    cdef readonly str name
    cdef public object _random_state
    cdef public object _kernels  # the names of those that it has

    cdef char* allocate(self, int64_t nbytes) except NULL
    cdef void free(self, char* data, int64_t nbytes) noexcept
    cdef int run(self, str kernel, cs_launch* launch) except -1


cdef class Program:
    cdef int run(self, char** slots, object stopwatch) except -1


@cython.final
cdef class Block:
    cdef readonly Device device
    cdef readonly int64_t size, offset
    cdef char* data
    cdef Block parent  # of a sub-block
    cdef object owner  # keeps another library's memory alive
    cdef int64_t references
    cdef uint64_t* version  # counts the launches that wrote here. A placeholder has its argument's
    cdef uint64_t own_version
    cdef bint read_only
    cdef bint deferred  # a recorder is holding back the launches that use it
    cdef int64_t exports  # other libraries that could be writing here unseen
    cdef uint64_t ended_exports  # those that could have, and have finished
    cdef uint64_t signature  # changes when a tensor leaves, or switches its requires_grad


cdef class Tensor:
    cdef Block memory
    cdef cs_view view

    # Autograd's fields. The core only stores them.
    cdef bint wants_grad
    cdef Tensor gradient
    cdef object lazy_gradient  # or a function that makes it, if it has not been wanted yet
    cdef object node  # the recorded call that made this value, and which of its outputs it is
    cdef int output
    cdef Tensor base  # the tensor that this is a view of
    cdef uint64_t writes  # recorded in-place writes; on a view, those of its base that it has seen
    cdef bint no_grad_view  # a view made under no_grad, of a tensor that has a gradient
    cdef dict hooks  # on the gradient of a leaf
    cdef object __weakref__


cpdef object observer()
cpdef int dtype_code(object dtype) except -1
cdef Device resolve_device(object device)
cdef int read_shape(object shape, cs_view* view) except -1
cdef Tensor allocate(Device device, const cs_view* shape, int dtype, bint keep_order)
cdef Tensor wrap(const cs_view* view, object owner, bint read_only)
cdef int attach(Tensor tensor, Block block, const cs_view* view) except -1
cdef Block new_block(Device device, int64_t nbytes)
cdef int describe_number(object number, cs_view* view) except -1
cpdef Tensor alias(Tensor tensor)
cpdef Tensor copy_of(Tensor source, object dtype=*, object device=*)
cpdef object launch(
    str kernel, tuple outputs, tuple inputs=*, tuple ints=*, tuple reals=*, object fault=*
)


cdef inline bint blocks_overlap(Block a, Block b) noexcept:
    """Different Blocks can, if one is over memory that was borrowed."""
    return a is b or (a.data < b.data + b.size and b.data < a.data + a.size)


cdef inline Tensor base_of(Tensor tensor):
    """The tensor that this one is a view of, unless either has since been given other memory."""
    if tensor.base is not None and tensor.base.memory is tensor.memory:
        return tensor.base
    return None


cdef inline bint is_stale_view(Tensor tensor) noexcept:
    """Whether a recorded write has changed the base since this view got its history."""
    return (
        tensor.base is not None
        and tensor.base.memory is tensor.memory
        and tensor.base.writes != tensor.writes
        and tensor.base.wants_grad
    )


cdef inline bint is_tracked(Tensor tensor) noexcept:
    return tensor.wants_grad or is_stale_view(tensor)


cdef inline Tensor gradient_of(Tensor tensor):
    make = tensor.lazy_gradient
    if make is not None:
        gradient = make()
        if tensor.lazy_gradient is make:  # another thread may have got here first
            set_gradient(tensor, gradient)
    return tensor.gradient


cdef inline void set_gradient(Tensor tensor, Tensor gradient) noexcept:
    tensor.gradient, tensor.lazy_gradient = gradient, None


cdef inline bint has_gradient(Tensor tensor) noexcept:
    return tensor.gradient is not None or tensor.lazy_gradient is not None
