"""Rotary position embeddings."""

import math
from typing import NamedTuple

from cysinga._core import Tensor, compute_dtype
from cysinga._ops import table
from cysinga._ops.arguments import DType, Operand, broadcasts_to, float64, require_floats
from cysinga._ops.copies import as_type
from cysinga._ops.creation import count_up
from cysinga._ops.exchange import as_tensor
from cysinga._ops.joining import stack
from cysinga._ops.views import flip, reshape
from cysinga._utils.validate import real_number


def rotary_embedding(
    x: Tensor, positions: Operand | None = None, *, base: float = 10000.0, interleaved: bool = False
) -> Tensor:
    """Turn the i-th pair of features of (..., L, E) by ``position * base ** (-2 * i / E)``.

    Given to queries and keys, it makes their products depend on how far apart they are.

    Args:
        positions: They broadcast to (..., L). By default they count from 0 along that last axis.
            For x of (batch, heads, L, E), those of each sample are (batch, 1, L).
        interleaved: Whether the pairs are neighbours, as in GPT-J, and not the same places of the
            two halves, as in Llama.

    Example:
        >>> y = functional.rotary_embedding(tensor.from_numpy([[1.0, 0.0], [1.0, 0.0]]))
        >>> tensor.to_numpy(y).round(3).tolist()  # by 0 and by 1 radian
        [[1.0, 0.0], [0.54, 0.841]]
    """
    name = "rotary_embedding"
    require_floats(name, x=x)
    if x.ndim < 2 or not x.shape[-1] or x.shape[-1] % 2:
        raise ValueError(f"{name}: x must be (..., L, E) with an even E, not {x.shape}")
    if not real_number(name, "base", base) > 0:
        raise ValueError(f"{name}: base must be above 0, not {base}")
    half = x.shape[-1] // 2
    places = count_up(x.shape[-2], x.device) if positions is None else positions
    places = as_tensor(name, places, x.device, float64)
    if not broadcasts_to(places.shape, x.shape[:-1]):
        raise ValueError(f"{name}: positions of shape {places.shape} do not fit x of {x.shape}")
    rates = table.exp(as_type(count_up(half, x.device), float64) * (-math.log(base) / half))
    return rotated(x, rotation(places, rates, compute_dtype(x.dtype), interleaved))


class Rotation(NamedTuple):
    """The factors of each feature, and of the other one of its pair, which lies along `axis`."""

    own: Tensor
    other: Tensor
    axis: int


def rotation(positions: Tensor, rates: Tensor, dtype: DType, interleaved: bool = False) -> Rotation:
    """`rates` are float64, or a late position's angle would be wrong in the third digit."""
    angles = as_type((positions[..., None] * rates) % math.tau, dtype)
    cos, sin, axis = table.cos(angles), table.sin(angles), -1 if interleaved else -2
    return Rotation(stack([cos, cos], axis), stack([-sin, sin], axis), axis)


def rotated(x: Tensor, by: Rotation) -> Tensor:
    pairs = reshape(x, *x.shape[:-1], *by.own.shape[-2:])
    turned = table.multiply_add(pairs, by.own, flip(pairs, by.axis) * by.other)
    return as_type(reshape(turned, x.shape), x.dtype)
