"""Lengths of vectors, and the angles and distances between them."""

import math

from cysinga._core import Tensor
from cysinga._engine.autocast import autocast
from cysinga._engine.op import hinted, upcast
from cysinga._ops import table
from cysinga._ops.arguments import Axes, broadcast_shapes, one_axis, require_floats, some_axes
from cysinga._ops.copies import as_type
from cysinga._ops.creation import ones_like
from cysinga._ops.joining import concatenate
from cysinga._ops.layer_norm import checked_eps
from cysinga._ops.pointwise import clip, nan_to_num
from cysinga._ops.reductions import SUM_SQUARES, mean, sum, vector_norm
from cysinga._ops.views import broadcast_to, squeeze
from cysinga._utils.validate import real_number

_MOST_EXACT_ROWS = 25
_DIFFERENCES_AT_ONCE = 1 << 18


@hinted
def normalize(x: Tensor, p: float = 2.0, axis: Axes = 1, eps: float = 1e-12) -> Tensor:
    """``x / max(norm(x, p), eps)``, with the vector norm along `axis`. It keeps the shape.

    Example:
        >>> functional.normalize(tensor.from_numpy([[3.0, 4.0], [0.0, 0.0]])).tolist()
        [[0.6, 0.8], [0.0, 0.0]]
    """
    require_floats("normalize", x=x)
    norm = vector_norm(x, real_number("normalize", "p", p), some_axes("normalize", axis, x.ndim))
    return as_type(x / clip(norm, checked_eps("normalize", eps)), x.dtype)


@hinted
def cosine_similarity(x1: Tensor, x2: Tensor, axis: int = 1, eps: float = 1e-8) -> Tensor:
    """The cosine of the angle between vectors along `axis`, which the result lacks.

    `x1` and `x2` broadcast together. A norm below `eps` counts as that.

    Example:
        >>> a, b = tensor.from_numpy([[3.0, 4.0], [0.0, -2.0]]), tensor.from_numpy([0.0, 5.0])
        >>> functional.cosine_similarity(a, b).tolist()
        [0.8, -1.0]
    """
    name = "cosine_similarity"
    require_floats(name, x1=x1, x2=x2)
    shape, eps = broadcast_shapes(name, x1.shape, x2.shape), checked_eps(name, eps)
    axis = one_axis(name, axis, len(shape)) - len(shape)

    def unit(x: Tensor) -> Tensor:
        is_whole = x.ndim >= -axis and x.shape[axis] == shape[axis]
        return normalize(x if is_whole else broadcast_to(x, shape), 2, axis, eps)

    return as_type(sum(unit(upcast(x1)) * unit(upcast(x2)), axis), x1.dtype)


def cdist(x1: Tensor, x2: Tensor, p: float = 2.0, *, exact: bool = False) -> Tensor:
    """The `p`-norm distance of each row of (..., m, d) from each of (..., n, d): (..., m, n).

    Args:
        exact: Whether always to subtract the rows. Otherwise, as in PyTorch, Euclidean distances
            among more than 25 rows come from a matrix product, which is far quicker. Two float32
            rows that are equal may then be a thousandth of the rows' spread apart.

    Example:
        >>> points = tensor.from_numpy([[0.0, 0.0], [3.0, 4.0]])
        >>> tensor.cdist(points, points).tolist(), tensor.cdist(points, points[:1], 1).tolist()
        ([[0.0, 5.0], [5.0, 0.0]], [[0.0], [7.0]])
    """
    require_floats("cdist", x1=x1, x2=x2)
    if min(x1.ndim, x2.ndim) < 2 or x1.shape[-1] != x2.shape[-1]:
        raise ValueError(
            f"cdist: shapes {x1.shape} and {x2.shape} are not (..., m, d), (..., n, d)"
        )
    batch = broadcast_shapes("cdist", x1.shape[:-2], x2.shape[:-2])
    if not (p := real_number("cdist", "p", p)) >= 0:
        raise ValueError(f"cdist: p must not be negative, unlike {p}")
    a, b, rows = upcast(x1), upcast(x2), x1.shape[-2]
    if p == 2 and not exact and max(rows, b.shape[-2]) > _MOST_EXACT_ROWS and a.size and b.size:
        return as_type(_euclidean(a, b), x1.dtype)
    step = max(_DIFFERENCES_AT_ONCE // max(math.prod((*batch, *b.shape[-2:])), 1), 1)
    parts = [
        vector_norm(
            a[..., start : start + step, None, :] - b[..., None, :, :], p, (len(batch) + 2,)
        )
        for start in range(0, max(rows, 1), step)
    ]
    return as_type(squeeze(concatenate(parts, -3), -1), x1.dtype)


def _euclidean(a: Tensor, b: Tensor) -> Tensor:
    """|a|^2 - 2 a.b + |b|^2 as one product. Far from the origin, its terms would cancel."""
    centre = nan_to_num(mean(b.detach(), -2, keepdims=True), posinf=0, neginf=0)
    a, b = a - centre, b - centre
    a_squares, b_squares = (SUM_SQUARES(x, (x.ndim - 1,), False, 1) for x in (a, b))
    a = concatenate([a * -2, a_squares, ones_like(a_squares)], -1)
    b = concatenate([b, ones_like(b_squares), b_squares], -1)
    with autocast(None):
        return table.length(table.relu(a @ b.mT))
