# Questions about where a view's elements lie, shared by the core and the CPU kernels.
from libc.stdint cimport int64_t

from cysinga._launch cimport CS_MAX_DIMS, cs_abs, cs_itemsize, cs_size, cs_view


cdef inline bint is_contiguous(const cs_view* view) noexcept nogil:
    """Row-major with no gaps."""
    cdef int64_t expected = 1
    cdef int axis
    for axis in range(view.ndim - 1, -1, -1):
        if view.shape[axis] != 1 and view.strides[axis] != expected:
            return cs_size(view) == 0
        expected *= view.shape[axis]
    return True


cdef inline void memory_order(const cs_view* view, int* order) noexcept nogil:
    """List the axes from the longest stride to the shortest. Ties keep their order."""
    cdef int axis, place
    for axis in range(view.ndim):
        place = axis
        while place and cs_abs(view.strides[order[place - 1]]) < cs_abs(view.strides[axis]):
            order[place] = order[place - 1]
            place -= 1
        order[place] = axis


cdef inline bint is_dense(const cs_view* view) noexcept nogil:
    """Contiguous after some permutation of the axes."""
    cdef int order[CS_MAX_DIMS]
    cdef int64_t expected = 1
    cdef int place, axis
    memory_order(view, order)
    for place in range(view.ndim - 1, -1, -1):
        axis = order[place]
        if view.shape[axis] != 1 and view.strides[axis] != expected:
            return cs_size(view) == 0
        expected *= view.shape[axis]
    return True


cdef inline bint repeats_elements(const cs_view* view) noexcept nogil:
    cdef int axis
    for axis in range(view.ndim):
        if view.strides[axis] == 0 and view.shape[axis] > 1:
            return cs_size(view) != 0
    return False


cdef inline bint same_shape(const cs_view* a, const cs_view* b) noexcept nogil:
    cdef int axis
    if a.ndim != b.ndim:
        return False
    for axis in range(a.ndim):
        if a.shape[axis] != b.shape[axis]:
            return False
    return True


cdef inline bint same_layout(const cs_view* a, const cs_view* b) noexcept nogil:
    cdef int axis
    if not same_shape(a, b):
        return False
    for axis in range(a.ndim):
        if a.shape[axis] != 1 and a.strides[axis] != b.strides[axis]:
            return False
    return True


cdef inline void extent(const cs_view* view, int64_t* low, int64_t* high) noexcept nogil:
    """The elements lie in [low, high), counted from the first one."""
    cdef int axis
    low[0] = high[0] = 0
    if cs_size(view) == 0:
        return
    high[0] = 1
    for axis in range(view.ndim):
        if view.strides[axis] < 0:
            low[0] += (view.shape[axis] - 1) * view.strides[axis]
        else:
            high[0] += (view.shape[axis] - 1) * view.strides[axis]


cdef inline bint may_overlap(const cs_view* a, const cs_view* b) noexcept nogil:
    cdef int64_t a_low, a_high, b_low, b_high
    cdef int64_t a_item = cs_itemsize(a.dtype), b_item = cs_itemsize(b.dtype)
    extent(a, &a_low, &a_high)
    extent(b, &b_low, &b_high)
    return (
        a.data + a_low * a_item < b.data + b_high * b_item
        and b.data + b_low * b_item < a.data + a_high * a_item
    )
