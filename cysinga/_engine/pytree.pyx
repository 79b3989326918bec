"""Pytrees, which are nested tuples, lists and dicts: arguments, results and inputs."""

from cpython.bytes cimport PyBytes_FromStringAndSize
from libc.stdint cimport int64_t

from cysinga._core cimport Tensor, has_gradient, is_tracked
from cysinga._launch cimport CS_MAX_DIMS, cs_view

from collections.abc import Mapping

from numpy import ndarray


cpdef object tree_map(object function, object value, bint data=False):
    """The same pytree, with `function` applied to what is in it.

    In `data`, a list is a leaf, since it stands for an array, and any Mapping counts as a dict.
    """
    kind = type(value)
    if kind is Tensor or kind is ndarray:
        return function(value)
    if isinstance(value, tuple) or (kind is list and not data):
        parts = [tree_map(function, part, data) for part in value]
        return parts if kind is list else tuple.__new__(kind, parts)
    if kind is dict or (data and isinstance(value, Mapping)):
        return {key: tree_map(function, part, data) for key, part in value.items()}
    return function(value)


def tree_leaves(value, bint data=False):
    found = []
    tree_map(found.append, value, data)
    return found


cdef inline bint is_data(value) noexcept:
    """A tensor that takes part in gradients, or belongs to a layer, is state instead."""
    return type(value) is Tensor and not (is_tracked(<Tensor>value) or has_gradient(<Tensor>value))


cpdef object describe(object value, list tensors):
    """A comparable outline of a pytree. Tensors of data count by their layout, and are added to
    `tensors` unless they are there; numbers and strings count by their value, and all else by its
    identity."""
    cdef int64_t numbers[2 * CS_MAX_DIMS + 1]
    cdef const cs_view* view
    cdef int axis
    if is_data(value):
        for axis in range(len(tensors)):
            if tensors[axis] is value:
                return Tensor, axis
        view = &(<Tensor>value).view
        numbers[0] = view.dtype
        for axis in range(view.ndim):
            numbers[1 + 2 * axis], numbers[2 + 2 * axis] = view.shape[axis], view.strides[axis]
        tensors.append(value)
        return PyBytes_FromStringAndSize(<char*>numbers, (1 + 2 * view.ndim) * sizeof(int64_t))
    kind = type(value)
    if isinstance(value, tuple) or kind is list:
        return kind, [describe(part, tensors) for part in value]
    if kind is dict:
        return kind, [(key, describe(part, tensors)) for key, part in value.items()]
    if value is None or kind is int or kind is bool or kind is str:
        return kind, value
    if kind is float:
        return kind, value.hex()
    return id(value)


cpdef object rebuild(object template, object tensors):
    """`template` with each tensor of data replaced from an iterator."""
    if is_data(template):
        return next(tensors)
    kind = type(template)
    if isinstance(template, tuple) or kind is list:
        parts = [rebuild(part, tensors) for part in template]
        return parts if kind is list else tuple.__new__(kind, parts)
    if kind is dict:
        return {key: rebuild(part, tensors) for key, part in template.items()}
    return template
