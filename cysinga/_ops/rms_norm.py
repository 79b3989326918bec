"""Root-mean-square normalization."""

import numpy as np

from cysinga._core import Tensor, compute_dtype
from cysinga._engine.op import ALL, composite
from cysinga._ops import table
from cysinga._ops.arguments import Shape, ShapeLike
from cysinga._ops.layer_norm import affine, checked_eps, checked_shape
from cysinga._ops.reductions import mean


@composite("rms_norm", upcast=ALL)
def _composite(x: Tensor, weight: Tensor | None, shape: Shape, eps: float) -> Tensor:
    squares = mean(table.square(x), range(-len(shape), 0), keepdims=True)
    return affine(x * table.rsqrt(squares + eps), weight, None)


def rms_norm(
    x: Tensor, normalized_shape: ShapeLike, weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """``x / sqrt(mean(x ** 2) + eps) * weight``, over the last axes of `x`, whose shape it keeps.

    Args:
        normalized_shape: The shape of those axes, and of `weight`.
        eps: By default the machine epsilon of the dtype that `x` is computed in, as in PyTorch.

    Example:
        >>> y = functional.rms_norm(tensor.from_numpy([[1.0, 7.0], [20.0, -20.0]]), 2)
        >>> tensor.to_numpy(y).round(3).tolist()
        [[0.2, 1.4], [1.0, -1.0]]
    """
    shape = checked_shape("rms_norm", x, normalized_shape, weight=weight)
    eps = float(np.finfo(compute_dtype(x.dtype)).eps) if eps is None else eps
    return _composite(x, weight, shape, checked_eps("rms_norm", eps))
