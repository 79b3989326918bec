"""Local response, batch and group normalization. Channels are axis 1."""

import math
from typing import Any

from cysinga._core import Tensor, alias, empty, empty_like, launch
from cysinga._engine import parallel
from cysinga._engine.autograd import check_writable
from cysinga._engine.function import Function
from cysinga._ops import table
from cysinga._ops.arguments import require_floats
from cysinga._ops.copies import as_type, assign, channels_last, clone, contiguous, widened
from cysinga._ops.creation import zeros_like
from cysinga._utils.validate import real_number, whole_number


def _require_channels(name: str, x: Tensor) -> None:
    if x.ndim < 2 or x.shape[1] == 0:
        raise ValueError(f"{name}: x must be (batch, channels, ...), not {x.shape}")


def _require_per_channel(name: str, x: Tensor, **vectors: Tensor | None) -> None:
    require_floats(name, x=x, **vectors)
    _require_channels(name, x)
    for role, vector in vectors.items():
        if vector is not None and vector.shape != x.shape[1:2]:
            raise ValueError(
                f"{name}: {role} of shape {vector.shape} does not match x of shape {x.shape}"
            )


def _epsilon(name: str, eps: float) -> float:
    if not (number := real_number(name, "eps", eps)) >= 0:
        raise ValueError(f"{name}: eps must not be negative, unlike {eps}")
    return number


def _result_like(x: Tensor) -> Tensor:
    return empty(x.shape, x.dtype, x.device, channels_last=True)


class LRN(Function):
    @staticmethod
    def forward(context: Any, x: Tensor, size: int, constants: tuple[float, ...]) -> Tensor:
        x, y = channels_last(x), _result_like(x)
        launch("lrn", (y,), (x,), (size,), constants)
        context.save_for_backward(x)
        context.arguments = (size,), constants
        return y

    @staticmethod
    def backward(context: Any, dy: Tensor) -> Tensor:
        dx = _result_like(dy)
        launch(
            "lrn_gradient", (dx,), (*context.saved_tensors, channels_last(dy)), *context.arguments
        )
        return dx


def lrn(x: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> Tensor:
    """``x / (k + alpha / size * s) ** beta``, where s sums the squares over `size` channels."""
    require_floats("lrn", x=x)
    _require_channels("lrn", x)
    size = whole_number("lrn", "size", size, least=1)
    constants = tuple(real_number("lrn", "alpha, beta and k", value) for value in (alpha, beta, k))
    return as_type(LRN.apply(widened(x), size, constants), x.dtype)


class Normalize(Function):
    """The mean and `scale`, which is 1 / std, are (channels,) or else (batch, channels).

    They are those of x, with `width` channels taken together. A width of 0 makes them constants.
    With a `part`, they are those of a batch of which other ranks have the rest.
    """

    @staticmethod
    def forward(
        context: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        mean: Tensor,
        scale: Tensor,
        width: int,
        part: Tensor | None,
    ) -> Tensor:
        y = _result_like(x)
        launch("batch_norm", (y,), (x, mean, scale, weight, bias))
        context.save_for_backward(x, weight, mean, scale)
        context.width, context.part = width, part
        return y

    @staticmethod
    def backward(context: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, scale = context.saved_tensors
        dy, dx, dweight, dbias = channels_last(dy), None, empty_like(mean), empty_like(mean)
        if not x.size:
            return dy, zeros_like(mean), zeros_like(mean)
        if context.width or any(context.needs_input_grad[1:]):
            launch("batch_norm_parameter_gradients", (dweight, dbias), (x, dy, mean, scale))
        if context.needs_input_grad[0]:
            dx = _result_like(x)
            if context.width:
                sums = [dweight, dbias]
                if context.part is not None and parallel.active is not None:
                    sums = parallel.active.batch_gradients(context.part, *sums)
                inputs = x, mean, scale, weight, dy, *sums
                launch("batch_norm_input_gradient", (dx,), inputs, (context.width,))
            else:
                launch("batch_norm", (dx,), (dy, zeros_like(mean), scale, weight, None))
        return dx, dweight, dbias


def _normalized(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    scale: Tensor,
    width: int,
    part: Tensor | None = None,
) -> Tensor:
    weight, bias = (None if v is None else contiguous(widened(v)) for v in (weight, bias))
    return Normalize.apply(x, weight, bias, mean, scale, width, part)


def batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """``(x - mean) / sqrt(var + eps) * weight + bias``, for each channel, as in PyTorch.

    In training the statistics are the batch's, and the running ones, if given, move `momentum` of
    the way toward them (with the unbiased variance). Otherwise the running ones are used.
    """
    vectors = {
        "running_mean": running_mean,
        "running_var": running_var,
        "weight": weight,
        "bias": bias,
    }
    _require_per_channel("batch_norm", x, **vectors)
    running = [alias(vector) for vector in (running_mean, running_var) if vector is not None]
    if len(running) == 1 or not (running or training):
        raise ValueError(
            "batch_norm: give both running_mean and running_var or, in training, neither"
        )
    constants = real_number("batch_norm", "momentum", momentum), _epsilon("batch_norm", eps)

    values = channels_last(widened(x))
    part, ranks = None, parallel.active
    if training and ranks is not None and x.size and ranks.spans_ranks(x, weight, running_mean):
        for vector in running:
            check_writable("batch_norm", vector)
        mean, scale, part = ranks.batch_statistics(values, running, *constants)
    elif training:
        mean, scale = _batch_statistics(values, running, constants)
    else:  # a copy of the mean, which a later training step would change under backward
        mean, scale = (
            contiguous(clone(widened(running[0]))),
            contiguous(table.rsqrt(widened(running[1]) + eps)),
        )
    return as_type(
        _normalized(values, weight, bias, mean, scale, int(bool(training)), part), x.dtype
    )


def _batch_statistics(
    x: Tensor, running: list[Tensor], constants: tuple[float, float]
) -> tuple[Tensor, Tensor]:
    if x.size < 2 * x.shape[1]:
        raise ValueError(
            f"batch_norm: training needs more than one value per channel, unlike {x.shape}"
        )
    for vector in running:
        check_writable("batch_norm", vector)
    mean, scale = empty(x.shape[1], x.dtype, x.device), empty(x.shape[1], x.dtype, x.device)
    working = [contiguous(widened(vector)) for vector in running]
    launch("batch_statistics", (mean, scale, *(working or (None, None))), (x,), (1,), constants)
    for vector, updated in zip(running, working, strict=True):
        if updated is not vector:
            assign("batch_norm", vector, updated)
    return mean, scale


def _group_norm(
    name: str, x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    batch, channels = x.shape[:2]
    if channels % groups:
        raise ValueError(f"{name}: x of shape {x.shape} cannot be split into {groups} groups")
    values, width, constants = (
        channels_last(widened(x)),
        channels // groups,
        (0, _epsilon(name, eps)),
    )
    mean, scale = (empty((batch, channels), values.dtype, x.device) for _ in range(2))
    if x.size:
        launch("batch_statistics", (mean, scale, None, None), (values,), (width,), constants)
    return as_type(_normalized(values, weight, bias, mean, scale, width), x.dtype)


def group_norm(
    x: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """``(x - mean) / sqrt(var + eps) * weight + bias``, for `x` of (batch, channels, ...).

    The statistics are those of each sample's `num_groups` runs of channels. `weight` and `bias`
    have a value for each channel.
    """
    _require_per_channel("group_norm", x, weight=weight, bias=bias)
    groups = whole_number("group_norm", "num_groups", num_groups, least=1)
    return _group_norm("group_norm", x, groups, weight, bias, eps)


def instance_norm(
    x: Tensor, *, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """`group_norm` with each channel as a group of its own."""
    _require_per_channel("instance_norm", x, weight=weight, bias=bias)
    if math.prod(x.shape[2:]) < 2:
        raise ValueError(f"instance_norm: needs more than one value per channel, unlike {x.shape}")
    return _group_norm("instance_norm", x, x.shape[1], weight, bias, eps)
