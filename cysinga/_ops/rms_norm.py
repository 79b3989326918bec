"""Root-mean-square normalization."""

from typing import Any

import numpy as np

from cysinga._core import Tensor, compute_dtype, empty, launch
from cysinga._engine.op import ALL, Op
from cysinga._ops import table
from cysinga._ops.arguments import Shape, ShapeLike
from cysinga._ops.creation import zeros_like
from cysinga._ops.layer_norm import affine, as_matrix, as_vector, checked_eps, checked_shape
from cysinga._ops.reductions import mean
from cysinga._ops.views import reshape


def _composite(x: Tensor, weight: Tensor | None, shape: Shape, eps: float) -> Tensor:
    squares = mean(table.square(x), range(-len(shape), 0), keepdims=True)
    return affine(x * table.rsqrt(squares + eps), weight, None)


def _forward(context: Any, x: Tensor, weight: Tensor | None, shape: Shape, eps: float) -> Tensor:
    rows, context.shape = as_matrix(x, shape), shape
    weight = as_vector(weight, 1, rows)
    y, scale = empty(rows.shape, x.dtype, x.device), empty(len(rows), x.dtype, x.device)
    launch("rms_norm", (y, None, scale), (rows, weight, None), (), (eps,))
    context.save_for_backward(rows, None, scale, weight)
    return reshape(y, x.shape)


def _backward(context: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
    x, _, _, weight = saved = context.saved_tensors
    dx, dweight = empty(x.shape, x.dtype, x.device), zeros_like(weight)
    if x.size:
        launch("rms_norm_gradient", (dx, dweight, None), (*saved, as_matrix(dy, context.shape)))
    return reshape(dx, dy.shape), reshape(dweight, context.shape)


RMS_NORM = Op("rms_norm", _forward, _backward, composite=_composite, upcast=ALL)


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
    return RMS_NORM(x, weight, shape, checked_eps("rms_norm", eps))
