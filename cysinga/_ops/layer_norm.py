"""Layer normalization."""

import math
from typing import Any

from cysinga._core import Tensor, empty, empty_like, launch
from cysinga._engine.function import Function
from cysinga._ops.arguments import ShapeLike, require_floats
from cysinga._ops.copies import as_type, contiguous, widened
from cysinga._ops.creation import full, zeros_like
from cysinga._ops.views import reshape
from cysinga._utils.validate import real_number, whole_numbers


class LayerNorm(Function):
    """Of the rows of a matrix. Every operand is contiguous."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        y = empty(x.shape, x.dtype, x.device)
        mean, scale = empty(len(x), x.dtype, x.device), empty(len(x), x.dtype, x.device)
        launch("layer_norm", (y, mean, scale), (x, weight, bias), (), (eps,))
        context.save_for_backward(x, mean, scale, weight)
        return y

    @staticmethod
    def backward(context: Any, dy: Tensor) -> tuple[Tensor, ...]:
        x, _, _, weight = saved = context.saved_tensors
        if not x.size:
            return dy, zeros_like(weight), zeros_like(weight)
        gradients = empty(x.shape, x.dtype, x.device), empty_like(weight), empty_like(weight)
        launch("layer_norm_gradient", gradients, (*saved, contiguous(dy)))
        return gradients


def layer_norm(
    x: Tensor,
    normalized_shape: ShapeLike,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """``(x - mean) / sqrt(var + eps) * weight + bias``, over the last axes of `x`.

    `normalized_shape` is the shape of those axes, and of `weight` and `bias`.
    """
    require_floats("layer_norm", x=x, weight=weight, bias=bias)
    shape = whole_numbers("layer_norm", "normalized_shape", normalized_shape)
    if not shape or 0 in shape:
        raise ValueError(f"layer_norm: normalized_shape {shape} has nothing to normalize")
    if x.shape[-len(shape) :] != shape:
        raise ValueError(f"layer_norm: x of shape {x.shape} does not end in {shape}")
    if not real_number("layer_norm", "eps", eps) >= 0:
        raise ValueError(f"layer_norm: eps must not be negative, unlike {eps}")
    length = math.prod(shape)
    rows = reshape(contiguous(widened(x)), x.size // length, length)

    def vector(role: str, given: Tensor | None, default: float) -> Tensor:
        if given is None:
            return full(length, default, rows.dtype, device=x.device)
        if given.shape != shape:
            raise ValueError(f"layer_norm: {role} has shape {given.shape}, not {shape}")
        return reshape(contiguous(widened(given)), length)

    y = LayerNorm.apply(rows, vector("weight", weight, 1), vector("bias", bias, 0), float(eps))
    return as_type(reshape(y, x.shape), x.dtype)
