"""Which value each tensor holds, as views are taken and written through."""

from __future__ import annotations

import math
import weakref
from typing import Any

from cysinga._core import Block, Tensor
from cysinga._ops.arguments import DType, Shape
from cysinga.onnx._export.rules import ViewRule
from cysinga.onnx._export.values import (
    Value,
    apply,
    count_up,
    expand,
    ints,
    inverse,
    literal,
    refused,
    reshape,
    transpose,
)

BufferView = tuple[int, Shape, Shape, DType]


def buffer_view(tensor: Tensor) -> BufferView:
    return tensor._offset, tensor.shape, tensor._strides, tensor.dtype


class Alias:
    """What stands for a tensor: either a value of its own, or a view of another alias."""

    def __init__(
        self, tensor: Tensor, value: Value | None = None, view: tuple[Alias, ViewRule] | None = None
    ) -> None:
        self.offset, self.shape, self.strides, self.dtype = buffer_view(tensor)
        self.value, self.view = value, view
        self.root: Alias = view[0].root if view else self
        self._as_of: Value | None = None  # the root's value when a view's was worked out

    def read(self) -> Value:
        if self.view and (self.value is None or self._as_of is not self.root.value):
            source, view_rule = self.view
            self.value, self._as_of = view_rule.read(source.read()), self.root.value
        value = self.value or expand(literal(0, self.dtype), self.shape)  # not written yet
        value.known_shape = self.shape
        return value

    def write(self, value: Value) -> None:
        if self.view:
            source, view_rule = self.view
            old = source.read()
            source.write(
                view_rule.write(old, value)
                if view_rule.write
                else _scattered(old, view_rule, value)
            )
        self.value = value
        self._as_of = self.root.value


def _scattered(old: Value, view_rule: ViewRule, new: Value) -> Value:
    size = math.prod(old.shape)
    places = reshape(view_rule.read(reshape(count_up(size), old.shape)), (-1,))
    flat = apply("ScatterElements", reshape(old, (size,)), places, reshape(new, (-1,)))
    return reshape(flat, old.shape)


class Memory:
    """The aliases of the tensors on one Block."""

    def __init__(self, block: Block, *, lasting: bool) -> None:
        self.block, self.version = block, block._version
        self.lasting = lasting  # it was not allocated by the call that is being traced
        self._whole: Alias | None = None
        self._roots: list[Alias] = []
        # Two views can be equal at one batch size only, so a tensor's identity goes first.
        self._by_identity: dict[tuple[int, BufferView], tuple[weakref.ref[Tensor], Alias]] = {}
        self._by_view: dict[BufferView, Alias] = {}

    @property
    def is_state(self) -> bool:
        """Whether it is all one parameter or buffer."""
        return self._whole is not None and self._whole.read().op == "state"

    def known(self, tensor: Tensor) -> Alias | None:
        key = buffer_view(tensor)
        reference, alias = self._by_identity.get((id(tensor), key), (None, None))
        return alias if reference and reference() is tensor else self._by_view.get(key)

    def assign(self, tensor: Tensor, alias: Alias) -> Alias:
        key = buffer_view(tensor)
        self._by_identity[id(tensor), key] = weakref.ref(tensor), alias
        if alias.view is None or key not in self._by_view:
            self._by_view[key] = alias
        return alias

    def define(self, tensor: Tensor, value: Value | None) -> Alias:
        alias = Alias(tensor, value)
        self._roots.append(alias)
        if self._is_filled_by(tensor):
            self._whole = alias
        return self.assign(tensor, alias)

    def deduce(self, tensor: Tensor) -> Alias:
        """For a tensor that no rule has described, go by its strides."""
        if self._whole is None:
            count = self.block.size // tensor.dtype.itemsize
            if self._is_filled_by(tensor) and not self._roots:
                return self.define(tensor, None)
            unknown = _out_of_sight(tensor.dtype) if self._roots else None
            self.define(self.block._tensor(tensor.dtype, count, (1,), 0), unknown)
        assert self._whole is not None
        if tensor.dtype is not self._whole.dtype:
            return self.define(tensor, _out_of_sight(tensor.dtype))
        view = self._whole, _rule_by_strides(self._whole, Alias(tensor))
        return self.assign(tensor, Alias(tensor, view=view))

    def write(self, alias: Alias, value: Value) -> None:
        alias.write(value)
        for other in self._roots:
            if other is not alias.root:
                other.value = _out_of_sight(other.dtype)

    def _is_filled_by(self, tensor: Tensor) -> bool:
        size = tensor.size * tensor.dtype.itemsize
        return size == self.block.size and tensor._is_dense and min(tensor._strides, default=0) >= 0


def _out_of_sight(dtype: DType) -> Value:
    value = refused("changes a tensor through memory that it shares with another", dtype)
    value.varies = True
    return value


def _long_axes(alias: Alias) -> list[Any]:
    return [axis for axis in zip(alias.shape, alias.strides, strict=True) if axis[0] != 1]


def _rule_by_strides(whole: Alias, view: Alias) -> ViewRule:
    ours, theirs = _long_axes(view), _long_axes(whole)
    if 0 in view.shape:
        return ViewRule(lambda x: expand(literal(0, x.dtype), view.shape), lambda old, _: old)
    if sorted(ours) == sorted(theirs):
        order = [theirs.index(axis) for axis in ours]

        def moved(x: Value, axes: list[Any], order: list[int], shape: Shape) -> Value:
            return reshape(transpose(reshape(x, [n for n, _ in axes]), order), shape)

        return ViewRule(
            lambda x: moved(x, theirs, order, view.shape),
            lambda _, new: moved(new, ours, inverse(order), whole.shape),
        )

    def gathered(x: Value) -> Value:
        in_memory = sorted(range(len(whole.shape)), key=lambda axis: -whole.strides[axis])
        places = ints(view.offset)
        for axis, (length, stride) in enumerate(zip(view.shape, view.strides, strict=True)):
            trailing = (1,) * (len(view.shape) - axis - 1)
            places = places + reshape(count_up(length) * stride, (length, *trailing))
        return apply("Gather", reshape(transpose(x, in_memory), (-1,)), places)

    return ViewRule(gathered)
