"""Reading and writing the elements that tensors of indices pick out."""

import math
from dataclasses import dataclass
from typing import Any

from cysinga._core import Tensor, compute_dtype, copy_of, empty, launch
from cysinga._engine.autograd import check_writable, is_grad_enabled, linear_map
from cysinga._engine.op import Op, primitive
from cysinga._ops.arguments import (
    DType,
    Operand,
    Shape,
    bool_,
    broadcast_shapes,
    float32,
    float64,
    int64,
    method,
    one_axis,
    replaced,
    require_tensor,
)
from cysinga._ops.copies import as_type, as_value, assign, clone, contiguous, without_leading_ones
from cysinga._ops.creation import count_up, full, zeros
from cysinga._ops.exchange import as_tensor
from cysinga._ops.pointwise import where
from cysinga._ops.reductions import sum
from cysinga._ops.views import along_one_axis, broadcast_to, reshape

MOST_FLOAT32_TERMS = 1024


@dataclass(slots=True)
class Selection:
    """How indices pair the elements of a dense tensor with some of those of a source.

    The indices are kept apart, so that autograd can watch them. They broadcast to `shape`.
    """

    name: str
    shape: Shape
    carried: tuple[int | None, ...]  # for each dense axis, the source's axis that it walks, if any
    indexed: tuple[tuple[int, ...], ...]  # for each index, the source's axes that it counts through
    named: tuple[int, ...]  # for each index, the axis that the user meant
    # The last offsets, and the shape and strides that they are for. Backward needs the same again.
    _known: tuple[tuple[Shape, Shape], Tensor] | None = None

    @property
    def terms(self) -> int:
        """The most values that could go to one place."""
        pairs = zip(self.shape, self.carried, strict=True)
        return math.prod(length for length, axis in pairs if axis is None)

    def take(self, source: Tensor, indices: tuple[Tensor, ...]) -> Tensor:
        values = empty(self.shape, source.dtype, source.device)
        launch("take", (values,), (source, self._offsets(source, indices)), self._strides(source))
        return values

    def put(
        self, kernel: str, target: Tensor, values: Tensor, indices: tuple[Tensor, ...]
    ) -> Tensor:
        operands = broadcast_to(values, self.shape), self._offsets(target, indices)
        launch(kernel, (target,), operands, self._strides(target))
        return target

    def _strides(self, source: Tensor) -> Shape:
        strides = source._strides
        return tuple([0 if axis is None else strides[axis] for axis in self.carried])

    def _offsets(self, source: Tensor, indices: tuple[Tensor, ...]) -> Tensor:
        shape, strides, parts = source.shape, source._strides, []
        if self._known and self._known[0] == (shape, strides):
            return self._known[1]
        for index, axes, named in zip(indices, self.indexed, self.named, strict=True):
            if all(strides[axis] == shape[axis + 1] * strides[axis + 1] for axis in axes[:-1]):
                length = math.prod(shape[axis] for axis in axes)
                parts.append(self._checked(index, length, strides[axes[-1]], named))
                continue
            # These are positions in a mask, whose axes have gaps between them.
            for axis in reversed(axes):
                parts.append(index % shape[axis] * strides[axis])
                index = index // shape[axis]
        for part in parts[1:]:
            parts[0] = parts[0] + part
        self._known = (shape, strides), parts[0]
        return parts[0]

    def _checked(self, index: Tensor, length: int, stride: int, axis: int) -> Tensor:
        name = self.name  # a recording keeps `fault`, which must not keep the offsets

        def fault(value: int) -> Exception:
            return IndexError(
                f"{name}: {value} is out of bounds for axis {axis} of length {length}"
            )

        offsets = empty(index.shape, int64, index.device)
        launch(
            "offsets", (offsets,), (contiguous(as_type(index, int64)),), (length, stride), (), fault
        )
        return offsets


def adding_dtype(dtype: DType) -> DType:
    return int64 if dtype is bool_ else compute_dtype(dtype)


def _add_into(
    selection: Selection, target: Tensor, values: Tensor, indices: tuple[Tensor, ...]
) -> Tensor:
    """`target` plus the values. It is changed in place, unless the sums need a wider dtype."""
    dtype, kernel = adding_dtype(target.dtype), "put_add"
    sums_dtype = dtype
    # The indices may all name one place, whose sum would drift and stall.
    if dtype is float32 and selection.terms > MOST_FLOAT32_TERMS:
        sums_dtype = float64
        if "put_add_float32" in target.device._kernels:
            kernel = "put_add_float32"
        else:
            dtype = float64
    total = selection.put(kernel, as_type(target, sums_dtype), as_type(values, dtype), indices)
    return as_type(total, target.dtype)


def _take_forward(context: Any, source: Tensor, selection: Selection, *indices: Tensor) -> Tensor:
    context.save_for_backward(*indices)
    context.selection, context.shape = selection, source.shape
    return selection.take(source, indices)


def _take_backward(context: Any, dy: Tensor) -> Tensor:
    selection, shape = context.selection, context.shape

    def spread(values: Tensor, *indices: Tensor) -> Tensor:
        total = zeros(shape, values.dtype, device=values.device)
        return _add_into(selection, total, values, indices)

    return linear_map(
        spread, lambda total, *indices: selection.take(total, indices), dy, *context.saved_tensors
    )


TAKE = Op("take", _take_forward, _take_backward, backward_is_ops=True)


def _scatter_add_forward(
    context: Any, x: Tensor, values: Tensor, selection: Selection, index: Tensor
) -> Tensor:
    context.save_for_backward(index)
    context.selection = selection
    return _add_into(selection, copy_of(x), values, (index,))


def _scatter_add_backward(context: Any, dy: Tensor) -> tuple[Tensor, Tensor | None]:
    wanted = context.needs_input_grad[1]
    return dy, TAKE(dy, context.selection, *context.saved_tensors) if wanted else None


SCATTER_ADD = Op("scatter_add", _scatter_add_forward, _scatter_add_backward, backward_is_ops=True)


def _put_forward(
    context: Any, x: Tensor, values: Tensor, selection: Selection, *indices: Tensor
) -> Tensor:
    context.save_for_backward(*indices)
    context.selection = selection
    return selection.put("put", copy_of(x), values, indices)


def _put_backward(context: Any, dy: Tensor) -> tuple[Tensor, Tensor | None]:
    selection, indices = context.selection, context.saved_tensors
    dx = PUT(dy, zeros((), dy.dtype, device=dy.device), selection, *indices)
    if not context.needs_input_grad[1]:
        return dx, None
    # Of the values written to one place, only the last had any effect.
    order = reshape(count_up(math.prod(selection.shape), dy.device), selection.shape)
    last = selection.put("put", empty(dy.shape, int64, dy.device), order, indices)
    return dx, where(selection.take(last, indices) == order, TAKE(dy, selection, *indices), 0)


PUT = Op("put", _put_forward, _put_backward, backward_is_ops=True)


@primitive("put_", kind="write")
def put_in_place(x: Tensor, values: Tensor, selection: Selection, *indices: Tensor) -> Tensor:
    return selection.put("put", x, clone(values) if values._overlaps(x) else values, indices)


def values_for(selection: Selection, target: Tensor, values: Operand) -> Tensor:
    value = as_value(selection.name, values, target.dtype, target.device)
    if not isinstance(value, Tensor):
        return full((), value, target.dtype, device=target.device)
    return as_type(without_leading_ones(selection.name, value, selection.shape), target.dtype)


def put(target: Tensor, values: Operand, selection: Selection, indices: tuple[Tensor, ...]) -> None:
    check_writable(selection.name, target)
    source = values_for(selection, target, values)
    if is_grad_enabled() and (target.requires_grad or source.requires_grad):
        assign(selection.name, target, PUT(target, source, selection, *indices))
    else:
        put_in_place(target, source, selection, *indices)


def as_indices(name: str, indices: Operand, x: Tensor) -> Tensor:
    index = as_tensor(name, indices, x.device)
    if not index._is_integer and index.size:
        raise TypeError(f"{name}: indices must be integers, not {index.dtype}")
    return index


def along_axis(name: str, x: Tensor, indices: Operand, axis: int) -> tuple[Selection, Tensor]:
    require_tensor(name, x)
    axis, index = one_axis(name, axis, x.ndim), as_indices(name, indices, x)
    if index.ndim != x.ndim:
        raise ValueError(f"{name}: indices of shape {index.shape} need as many axes as {x.shape}")
    shape = broadcast_shapes(name, replaced(x.shape, axis, 1), index.shape)
    carried = tuple([None if a == axis or x.shape[a] == 1 else a for a in range(x.ndim)])
    return Selection(name, shape, carried, ((axis,),), (axis,)), index


# It differs from TAKE only in having an ONNX operator of its own.
GATHER = Op("gather", _take_forward, _take_backward, backward_is_ops=True)


@method
def gather(x: Tensor, indices: Operand, axis: int) -> Tensor:
    """Pick along one axis, like NumPy's ``take_along_axis``.

    For ``axis=1``, ``result[i, j] = x[i, indices[i, j]]``. The other axes broadcast.

    Example:
        >>> x = tensor.arange(6).reshape(2, 3)
        >>> x.gather([[2], [0]], 1).tolist()
        [[2], [3]]
    """
    return GATHER(x, *along_axis("gather", x, indices, axis))


def addends_for(selection: Selection, x: Tensor, values: Operand) -> Tensor:
    if not x._is_float and as_tensor(selection.name, values)._is_float:
        raise TypeError(f"{selection.name}: floats cannot go into a {x.dtype} tensor")
    return values_for(selection, x, values)


@method
def scatter_add(x: Tensor, indices: Operand, values: Operand, axis: int) -> Tensor:
    """A copy of `x` with `values` added at the places that `gather` would read. Repeats add up."""
    selection, index = along_axis("scatter_add", x, indices, axis)
    return SCATTER_ADD(x, addends_for(selection, x, values), selection, index)


@method
def take(x: Tensor, indices: Operand, axis: int | None = None) -> Tensor:
    """Index one axis, or the flattened tensor, with a tensor of indices of any shape."""
    x, axis = along_one_axis("take", x, axis)
    return take_along("take", x, as_indices("take", indices, x), axis)


def whole_slices(name: str, x: Tensor, index: Tensor, axis: int) -> tuple[Selection, Tensor]:
    carried = (*range(axis), *[None] * index.ndim, *range(axis + 1, x.ndim))
    selection = Selection(name, replaced(x.shape, axis, *index.shape), carried, ((axis,),), (axis,))
    return selection, reshape(index, index.shape + (1,) * (x.ndim - axis - 1))


def take_along(name: str, x: Tensor, index: Tensor, axis: int) -> Tensor:
    return TAKE(x, *whole_slices(name, x, index, axis))


@primitive("nonzero")
def true_positions(mask: Tensor) -> Tensor:
    """The row-major positions of the true elements."""
    mask = contiguous(mask)
    positions = empty(sum(mask).item(), int64, mask.device)
    launch("nonzero", (positions,), (mask,))
    return positions


@method
def nonzero(x: Tensor) -> tuple[Tensor, ...]:
    """The indices of the non-zero elements, one tensor for each axis."""
    require_tensor("nonzero", x)
    if x.ndim == 0:
        raise ValueError("nonzero: a 0-d tensor has no axes to index")
    positions, indices = true_positions(as_type(x, bool_)), []
    for length in reversed(x.shape[1:]):
        indices.append(positions % length)
        positions = positions // length
    return (positions, *reversed(indices))
