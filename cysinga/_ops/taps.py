"""Resampling by weighted sums along each spatial axis, whose weights follow from the shapes."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cysinga._core import Device, Tensor, empty, launch
from cysinga._engine.observer import unobserved
from cysinga._engine.op import ALL, Op
from cysinga._ops.arguments import DType, float64, int64
from cysinga._ops.copies import as_type, channels_last
from cysinga._ops.exchange import from_numpy
from cysinga._ops.selection import MOST_FLOAT32_TERMS
from cysinga._ops.spatial import as_images, from_images


class Taps:
    """A sparse matrix that makes `new` pixels from `old` ones, along one axis.

    Each tap adds its weight times its source to its target. Those of no weight are left out, so
    that an infinite pixel reaches no further than it should.
    """

    def __init__(
        self, new: int, old: int, targets: ArrayLike, sources: ArrayLike, weights: ArrayLike
    ) -> None:
        targets, sources, weights = map(np.ravel, np.broadcast_arrays(targets, sources, weights))
        order = np.flatnonzero(weights)
        order = order[np.argsort(targets[order], kind="stable")]
        self.new, self.old = new, old
        self.targets: NDArray[Any] = targets[order].astype(int64)
        self.sources: NDArray[Any] = sources[order].astype(int64).clip(0, old - 1)
        self.weights: NDArray[Any] = weights[order].astype(float64)
        self.bounds = np.searchsorted(self.targets, np.arange(new + 1)).astype(int64)
        self.most = int(np.diff(self.bounds).max(initial=0))  # for one target
        self._operands: dict[tuple[Device, DType], tuple[Tensor, ...]] = {}

    @functools.cached_property
    def transposed(self) -> Taps:
        return Taps(self.old, self.new, self.sources, self.targets, self.weights)

    def operands(self, device: Device, dtype: DType) -> tuple[Tensor, ...]:
        """The bounds, sources and weights: constants, which a recording does not see being made."""
        if (device, dtype) not in self._operands:
            arrays = self.bounds, self.sources, self.weights.astype(dtype)
            with unobserved():
                self._operands[device, dtype] = tuple([from_numpy(a, device) for a in arrays])
        return self._operands[device, dtype]


@functools.lru_cache(maxsize=64)
def unchanged(length: int) -> Taps:
    return Taps(length, length, np.arange(length), np.arange(length), 1)


def _resampled(x: Tensor, taps: Sequence[Taps]) -> Tensor:
    rows, columns = (unchanged(1), *taps)[-2:]
    is_long = max(rows.most, columns.most) > MOST_FLOAT32_TERMS
    values = channels_last(as_images(as_type(x, float64) if is_long else x))
    y = empty((*x.shape[:2], rows.new, columns.new), values.dtype, x.device, channels_last=True)
    tables = (*rows.operands(x.device, y.dtype), *columns.operands(x.device, y.dtype))
    launch("resample", (y,), (values, *tables))
    return from_images(as_type(y, x.dtype), len(taps))


def _forward(context: Any, x: Tensor, taps: Sequence[Taps]) -> Tensor:
    """Of float signals or images that have pixels and channels, with `taps` for each axis."""
    context.taps = taps
    return _resampled(x, taps)


def _backward(context: Any, dy: Tensor) -> Tensor:
    return resample(dy, [along.transposed for along in context.taps])


resample = Op("resample", _forward, _backward, upcast=ALL, backward_is_ops=True)
