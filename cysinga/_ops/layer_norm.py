"""Layer normalization."""

import math
from typing import Any

from cysinga._core import Tensor, empty, empty_like, launch
from cysinga._engine.op import ALL, Op
from cysinga._ops import table
from cysinga._ops.arguments import Axes, Shape, ShapeLike, require_floats
from cysinga._ops.copies import contiguous
from cysinga._ops.creation import full, zeros_like
from cysinga._ops.reductions import mean
from cysinga._ops.views import reshape
from cysinga._utils.validate import real_number, whole_numbers


def checked_eps(name: str, eps: float) -> float:
    if not (number := real_number(name, "eps", eps)) >= 0:
        raise ValueError(f"{name}: eps must not be negative, unlike {eps}")
    return number


def checked_shape(name: str, x: Tensor, normalized: ShapeLike, **vectors: Tensor | None) -> Shape:
    require_floats(name, x=x, **vectors)
    shape = whole_numbers(name, "normalized_shape", normalized)
    if not shape or 0 in shape:
        raise ValueError(f"{name}: normalized_shape {shape} has nothing to normalize")
    if x.shape[-len(shape) :] != shape:
        raise ValueError(f"{name}: x of shape {x.shape} does not end in {shape}")
    for role, vector in vectors.items():
        if vector is not None and vector.shape != shape:
            raise ValueError(f"{name}: {role} has shape {vector.shape}, not {shape}")
    return shape


def standardized(x: Tensor, axes: Axes, eps: float) -> Tensor:
    centred = x - mean(x, axes, keepdims=True)
    return centred * table.rsqrt(mean(table.square(centred), axes, keepdims=True) + eps)


def affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _composite(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, shape: Shape, eps: float
) -> Tensor:
    return affine(standardized(x, range(-len(shape), 0), eps), weight, bias)


def as_matrix(x: Tensor, shape: Shape) -> Tensor:
    return reshape(contiguous(x), -1, math.prod(shape))


def as_vector(given: Tensor | None, default: float, rows: Tensor) -> Tensor:
    if given is None:
        return full(rows.shape[1], default, rows.dtype, device=rows.device)
    return reshape(contiguous(given), -1)


def layer_norm_rows(
    rows: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Of a row-major matrix. Also gives each row's mean and 1 / std."""
    sizes = rows.shape, len(rows), len(rows)
    y, mean, scale = (empty(size, rows.dtype, rows.device) for size in sizes)
    inputs = rows, as_vector(weight, 1, rows), as_vector(bias, 0, rows)
    launch("layer_norm", (y, mean, scale), inputs, (), (eps,))
    return y, mean, scale


def layer_norm_gradients(
    dy: Tensor, rows: Tensor, mean: Tensor, scale: Tensor, weight: Tensor | None, shape: Shape
) -> tuple[Tensor, ...]:
    allocate, weight = empty_like if rows.size else zeros_like, as_vector(weight, 1, rows)
    dx, dweight, dbias = empty(rows.shape, dy.dtype, dy.device), allocate(weight), allocate(weight)
    if rows.size:
        inputs = rows, mean, scale, weight, as_matrix(dy, shape)
        launch("layer_norm_gradient", (dx, dweight, dbias), inputs)
    return reshape(dx, dy.shape), reshape(dweight, shape), reshape(dbias, shape)


def _forward(
    context: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, shape: Shape, eps: float
) -> Tensor:
    rows, context.shape = as_matrix(x, shape), shape
    weight = as_vector(weight, 1, rows)
    y, mean, scale = layer_norm_rows(rows, weight, bias, eps)
    context.save_for_backward(rows, mean, scale, weight)
    return reshape(y, x.shape)


def _backward(context: Any, dy: Tensor) -> tuple[Tensor, ...]:
    rows, mean, scale, weight = context.saved_tensors
    return layer_norm_gradients(dy, rows, mean, scale, weight, context.shape)


LAYER_NORM = Op("layer_norm", _forward, _backward, composite=_composite, upcast=ALL)


def layer_norm(
    x: Tensor,
    normalized_shape: ShapeLike,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """``(x - mean) / sqrt(var + eps) * weight + bias``, over the last axes of `x`.

    `normalized_shape` is the shape of those axes, and of `weight` and `bias`.

    Example:
        >>> y = functional.layer_norm(tensor.from_numpy([[1.0, 3.0], [50.0, 10.0]]), 2)
        >>> tensor.to_numpy(y).round(3).tolist()
        [[-1.0, 1.0], [1.0, -1.0]]
    """
    shape = checked_shape("layer_norm", x, normalized_shape, weight=weight, bias=bias)
    return LAYER_NORM(x, weight, bias, shape, checked_eps("layer_norm", eps))
