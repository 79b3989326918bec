"""Layers whose outputs are (members, batch, features): one small net for each member."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cysinga import functional, tensor
from cysinga._io.config import saveable
from cysinga._utils import validate
from cysinga.initializer import Gaussian, Uniform
from cysinga.layer import Buffer, Layer, Parameter
from cysinga.tensor import Tensor

_SOFT_LIMIT = 3.0  # what a scaled number tends to, however large it is
_MISSING = 4.0  # a gap has one weight, where a number moves many at each step
_INITIAL = Gaussian(0, 0.1)
_SAMPLED_ROWS = 200_000


@saveable
class _EnsembleLinear(Layer):
    def __init__(self, members: int, inputs: int, outputs: int, *, name: str | None = None) -> None:
        super().__init__(name=name)
        sizes = {"members": members, "inputs": inputs, "outputs": outputs}
        self.members, self.inputs, self.outputs = (
            validate.integer(self._title, *it) for it in sizes.items()
        )
        spread = Uniform(-1 / math.sqrt(inputs), 1 / math.sqrt(inputs))
        self.weight = Parameter(tensor.zeros((members, inputs, outputs)), initializer=spread)
        self.bias = Parameter(tensor.zeros((members, 1, outputs)), initializer=spread, decay_mult=0)

    def forward(self, x: Tensor) -> Tensor:
        return x @ self.weight + self.bias


@saveable
class _ColumnEmbedding(Layer):
    """A vector for each column: a category's own, or a piecewise-linear function of a number.

    Args:
        categories: How many each column has, or 0 for a number.
        bins: The most pieces that such a function has.
    """

    def __init__(
        self,
        members: int,
        categories: Sequence[int],
        width: int,
        bins: int,
        *,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        sizes = {"members": members, "width": width, "bins": bins}
        self.members, self.width, self.bins = (
            validate.integer(self._title, *it) for it in sizes.items()
        )
        self.categories = [
            validate.integer(self._title, "categories", n, minimum=0) for n in categories
        ]
        counts, size = np.array(self.categories), members * width
        self._numbers, self._codes = (np.flatnonzero(it).tolist() for it in (counts == 0, counts))
        if count := len(self._numbers):
            self.number_columns = Buffer(tensor.from_numpy(np.array(self._numbers)))
            self.starts, self.slopes = (Buffer(tensor.zeros((count, 1, bins))) for _ in range(2))
            # The pieces start flat, so the function starts as a line.
            self.pieces = Parameter(tensor.zeros((count, bins + 1, size)))
            self.line = Parameter(tensor.zeros((count, 1, size)), initializer=_INITIAL)
        if self._codes:
            counts = counts[self._codes]
            self.category_columns = Buffer(tensor.from_numpy(np.array(self._codes)))
            self.offsets = Buffer(tensor.from_numpy(1 + counts.cumsum() - counts))
            self.counts = Buffer(tensor.from_numpy(counts))
            self.table = Parameter(tensor.zeros((1 + counts.sum(), size)), initializer=_INITIAL)

    def place_bins(self, x: NDArray[Any]) -> None:
        """From rows as `forward` gets them."""
        if not self._numbers:
            return
        starts, slopes = np.zeros((2, *self.starts.shape), np.float32)
        count = min(self.bins, max(math.isqrt(len(x)) // 2, 2))
        for place, column in enumerate(x[:: len(x) // _SAMPLED_ROWS + 1, self._numbers].T):
            edges = _edges(column.astype(np.float32), count)
            starts[place, 0, : len(edges[1:])] = edges[:-1]
            slopes[place, 0, : len(edges[1:])] = 1 / np.diff(edges).clip(1e-30)
        self.starts[...], self.slopes[...] = starts, slopes

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[1:] != (len(self.categories),):
            raise ValueError(
                f"Tabular: expected rows of {len(self.categories)} values, not a batch of {x.shape}"
            )
        x, parts = x.as_type(tensor.float32), []
        if self._numbers:
            vectors = self._of_numbers(x.take(self.number_columns, 1).T.expand_dims(2))
            parts.append(
                vectors.reshape(-1, len(x), self.members, self.width).transpose(2, 1, 0, 3)
            )
        if self._codes:
            codes = x.take(self.category_columns, 1)
            is_known = (codes >= 0) & (codes < self.counts)
            rows = tensor.where(is_known, codes, 0).as_type(tensor.int64) + self.offsets
            vectors = functional.embedding(rows * is_known, self.table, padding_idx=0)
            parts.append(
                vectors.reshape(len(x), -1, self.members, self.width).transpose(2, 0, 1, 3)
            )
        return tensor.concatenate(parts, 2).reshape(self.members, len(x), -1)

    def _of_numbers(self, x: Tensor) -> Tensor:
        """Of (columns, batch, 1). The median, which is 0, gives zeros."""
        is_missing = tensor.isnan(x)
        x = tensor.where(is_missing, 0, x).clip(-1e15, 1e15)
        at_median = (-self.starts * self.slopes).clip(0, 1)
        filled = ((x - self.starts) * self.slopes).clip(0, 1) - at_median
        line = x * tensor.rsqrt(1 + tensor.square(x / _SOFT_LIMIT))
        basis = tensor.concatenate([filled, is_missing * _MISSING], 2)
        return basis @ self.pieces + line * self.line


def _edges(column: NDArray[Any], bins: int) -> NDArray[Any]:
    """Quantiles, but a value that fills many bins, as 0 often does, takes up only one."""
    values, counts = np.unique(column[np.isfinite(column)], return_counts=True)
    if len(values) <= bins + 1:
        return values
    shares = counts.astype(np.float64)
    for _ in range(8):
        shares = shares.clip(max=shares.sum() / bins)
    totals = shares.cumsum()
    return np.unique(values[np.searchsorted(totals, np.linspace(totals[0], totals[-1], bins + 1))])
