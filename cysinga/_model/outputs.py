"""Gathering the outputs of `predict`, batch by batch."""

from typing import Any

import numpy as np

from cysinga import tensor
from cysinga._engine.pytree import tree_leaves, tree_map
from cysinga.tensor import Tensor


class Outputs:
    """With the `total` number of samples known, each batch goes straight to its place."""

    def __init__(self, total: int | None) -> None:
        self._total, self._done = total, 0
        self._first: Any = None
        self._pieces: list[list[Any]] = []  # for each output

    def add(self, outputs: Any, count: int) -> None:
        arrays = as_arrays(outputs, count)
        if not self._done:
            self._first = arrays
            self._pieces = [
                [] if self._total is None else [np.empty((self._total, *a.shape[1:]), a.dtype)]
                for a in tree_leaves(arrays)
            ]
        for pieces, part in zip(self._pieces, tree_leaves(arrays), strict=True):
            if pieces and part.shape[1:] != pieces[0].shape[1:]:
                raise ValueError(
                    f"predict: a sample's output has shape {pieces[0].shape[1:]} in one batch "
                    f"and {part.shape[1:]} in another"
                )
            if self._total is None:
                pieces.append(part)
            else:
                pieces[0][self._done : self._done + count] = part
        self._done += count

    def joined(self) -> Any:
        wholes = (each[0] if len(each) == 1 else np.concatenate(each) for each in self._pieces)
        return tree_map(lambda _: next(wholes), self._first)


def as_arrays(outputs: Any, count: int) -> Any:
    def to_array(output: object) -> Any:
        if not isinstance(output, Tensor):
            raise TypeError(
                "predict: forward must return a Tensor, or a tuple or dict of them, "
                f"not a {type(output).__name__}"
            )
        if output.shape[:1] != (count,):
            raise ValueError(f"predict: {count} samples gave an output of shape {output.shape}")
        return tensor.to_numpy(output)

    return tree_map(to_array, outputs, data=True)
