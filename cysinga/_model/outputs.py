"""Gathering the outputs of `predict`, batch by batch."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from cysinga import tensor
from cysinga._engine.pytree import tree_leaves, tree_map
from cysinga.tensor import Tensor


def concatenated(batches: Iterable[tuple[int, Any]], total: int | None) -> Any:
    """The pytrees of arrays of several batches, each with its number of samples, as one.

    With the `total` number of samples known, each batch goes straight to its rows.
    """
    done = 0
    for count, arrays in batches:
        if not done:
            first, leaves = arrays, tree_leaves(arrays)
            pieces = [[np.empty((total, *a.shape[1:]), a.dtype)] if total else [] for a in leaves]
        for earlier, part in zip(pieces, tree_leaves(arrays), strict=True):
            if earlier and part.shape[1:] != earlier[0].shape[1:]:
                raise ValueError(
                    f"predict: a sample's output has shape {earlier[0].shape[1:]} in one batch "
                    f"and {part.shape[1:]} in another"
                )
            if total is None:
                earlier.append(part)
            else:
                earlier[0][done : done + count] = part
        done += count
    wholes = (each[0] if len(each) == 1 else np.concatenate(each) for each in pieces)
    return tree_map(lambda _: next(wholes), first)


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
