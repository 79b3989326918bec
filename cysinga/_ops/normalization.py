"""Local response and batch normalisation. Channels are axis 1."""

from typing import Any

from cysinga._autograd import check_writable
from cysinga._core import Tensor, alias, empty, empty_like, launch
from cysinga._function import Function
from cysinga._ops import table
from cysinga._ops.arguments import real_number, require_floats, whole_number
from cysinga._ops.copies import as_type, assign, channels_last, clone, contiguous, widened
from cysinga._ops.creation import zeros_like


def _require_channels(name: str, x: Tensor) -> None:
    if x.ndim < 2 or x.shape[1] == 0:
        raise ValueError(f"{name}: x must be (batch, channels, ...), not {x.shape}")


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


def lrn(x: Tensor, size: int, alpha: float, beta: float, k: float = 1.0) -> Tensor:
    """``x / (k + alpha / size * s) ** beta``, where s sums the squares over `size` channels."""
    require_floats("lrn", x=x)
    _require_channels("lrn", x)
    size = whole_number("lrn", "size", size, least=1)
    constants = tuple(real_number("lrn", "alpha, beta and k", value) for value in (alpha, beta, k))
    return as_type(LRN.apply(widened(x), size, constants), x.dtype)


class BatchNorm(Function):
    """`own_statistics` says that the mean and `scale`, which is 1 / std, are those of x."""

    @staticmethod
    def forward(
        context: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        mean: Tensor,
        scale: Tensor,
        own_statistics: bool,
    ) -> Tensor:
        y = _result_like(x)
        launch("batch_norm", (y,), (x, mean, scale, weight, bias))
        context.save_for_backward(x, weight, mean, scale)
        context.own_statistics = own_statistics
        return y

    @staticmethod
    def backward(context: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, scale = context.saved_tensors
        dy, dx, dweight, dbias = channels_last(dy), None, empty_like(mean), empty_like(mean)
        if not x.size:
            return dy, zeros_like(mean), zeros_like(mean)
        if context.own_statistics or any(context.needs_input_grad[1:]):
            launch("batch_norm_parameter_gradients", (dweight, dbias), (x, dy, mean, scale))
        if context.needs_input_grad[0]:
            dx = _result_like(x)
            if context.own_statistics:
                inputs = x, mean, scale, weight, dy, dweight, dbias
                launch("batch_norm_input_gradient", (dx,), inputs)
            else:
                launch("batch_norm", (dx,), (dy, zeros_like(mean), scale, weight, None))
        return dx, dweight, dbias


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
    require_floats("batch_norm", x=x, **vectors)
    _require_channels("batch_norm", x)
    for role, vector in vectors.items():
        if vector is not None and vector.shape != x.shape[1:2]:
            raise ValueError(
                f"batch_norm: {role} of shape {vector.shape} does not match x of shape {x.shape}"
            )
    running = [alias(vector) for vector in (running_mean, running_var) if vector is not None]
    if len(running) == 1 or not (running or training):
        raise ValueError(
            "batch_norm: give both running_mean and running_var or, in training, neither"
        )
    constants = (
        real_number("batch_norm", "momentum", momentum),
        real_number("batch_norm", "eps", eps),
    )
    if not eps >= 0:
        raise ValueError(f"batch_norm: eps must not be negative, unlike {eps}")

    values = channels_last(widened(x))
    if training:
        mean, scale = _batch_statistics(values, running, constants)
    else:  # a copy of the mean, which a later training step would change under backward
        mean, scale = (
            contiguous(clone(widened(running[0]))),
            contiguous(table.rsqrt(widened(running[1]) + eps)),
        )
    weight, bias = (None if v is None else contiguous(widened(v)) for v in (weight, bias))
    return as_type(BatchNorm.apply(values, weight, bias, mean, scale, bool(training)), x.dtype)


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
    launch("batch_statistics", (mean, scale, *(working or (None, None))), (x,), (), constants)
    for vector, updated in zip(running, working, strict=True):
        if updated is not vector:
            assign("batch_norm", vector, updated)
    return mean, scale
