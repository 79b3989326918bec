"""Local response, batch and group normalization. Channels are axis 1."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from cysinga._core import Tensor, alias, compute_dtype, empty, empty_like, launch
from cysinga._engine import parallel
from cysinga._engine.autograd import GradientError, check_writable
from cysinga._engine.op import ALL, Op, composite, primitive, upcast
from cysinga._ops import table
from cysinga._ops.arguments import ShapeLike, require_floats
from cysinga._ops.checkpoint import is_recomputing
from cysinga._ops.copies import assign, channels_last, clone, contiguous
from cysinga._ops.creation import zeros_like
from cysinga._ops.joining import pad
from cysinga._ops.layer_norm import affine, checked_eps, standardized
from cysinga._ops.views import narrow, reshape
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


def _result_like(x: Tensor) -> Tensor:
    return empty(x.shape, x.dtype, x.device, channels_last=True)


def _lrn_forward(context: Any, x: Tensor, size: int, constants: tuple[float, ...]) -> Tensor:
    x, y = channels_last(x), _result_like(x)
    launch("lrn", (y,), (x,), (size,), constants)
    context.save_for_backward(x)
    context.arguments = (size,), constants
    return y


def _lrn_backward(context: Any, dy: Tensor) -> Tensor:
    dx = _result_like(dy)
    launch("lrn_gradient", (dx,), (*context.saved_tensors, channels_last(dy)), *context.arguments)
    return dx


def _lrn_composite(x: Tensor, size: int, constants: tuple[float, ...]) -> Any:
    (alpha, beta, k), widths = constants, [(0, 0)] * x.ndim
    widths[1] = size // 2, (size - 1) // 2
    squares = pad(table.square(x), widths)
    total = functools.reduce(table.add, (narrow(squares, 1, i, x.shape[1]) for i in range(size)))
    return x / (k + total * (alpha / size)) ** beta


LRN = Op("lrn", _lrn_forward, _lrn_backward, composite=_lrn_composite, upcast=ALL, activations=(0,))


def lrn(x: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> Tensor:
    """``x / (k + alpha / size * s) ** beta``, where s sums the squares over `size` channels.

    `x` is (batch, channels, ...), and keeps its shape.

    Example:
        >>> y = functional.lrn(tensor.ones((1, 4), tensor.float64), 3, alpha=3, beta=1)
        >>> tensor.to_numpy(y).round(3).tolist()
        [[0.333, 0.25, 0.25, 0.333]]
    """
    require_floats("lrn", x=x)
    _require_channels("lrn", x)
    size = whole_number("lrn", "size", size, least=1)
    constants = tuple(real_number("lrn", "alpha, beta and k", value) for value in (alpha, beta, k))
    return LRN(x, size, constants)


class Statistics(NamedTuple):
    """The mean and `scale`, which is 1 / std, are (channels,) or else (batch, channels)."""

    mean: Tensor
    scale: Tensor
    width: int  # they are those of x, with this many channels together. 0 makes them constants
    eps: float
    part: Tensor | None = None  # how much of the batch is here, if other ranks have the rest


def _normalize_forward(
    context: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, statistics: Statistics
) -> Tensor:
    (mean, scale), context.settings = statistics[:2], statistics[2:]
    y, (weight, bias) = _result_like(x), (v if v is None else contiguous(v) for v in (weight, bias))
    launch("batch_norm", (y,), (x, mean, scale, weight, bias))
    context.save_for_backward(x, weight, mean, scale)
    return y


def normalize_gradients(
    dy: Tensor, x: Tensor, weight: Tensor | None, statistics: Statistics, wanted: Sequence[bool]
) -> tuple[Any, ...]:
    """For x, the weight and the bias. Those two have the shape of the mean."""
    mean, scale, width, _, part = statistics
    dy, dx, dweight, dbias = channels_last(dy), None, empty_like(mean), empty_like(mean)
    if not x.size:
        return dy, zeros_like(mean), zeros_like(mean)
    if width or any(wanted[1:]):
        launch("batch_norm_parameter_gradients", (dweight, dbias), (x, dy, mean, scale))
    if wanted[0]:
        dx = _result_like(x)
        if width:
            sums = [dweight, dbias]
            if part is not None and parallel.active is not None:
                sums = parallel.active.batch_gradients(part, *sums)
            inputs = x, mean, scale, weight, dy, *sums
            launch("batch_norm_input_gradient", (dx,), inputs, (width,))
        else:
            launch("batch_norm", (dx,), (dy, zeros_like(mean), scale, weight, None))
    return dx, dweight, dbias


def _normalize_backward(context: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, mean, scale = context.saved_tensors
    statistics = Statistics(mean, scale, *context.settings)
    return normalize_gradients(dy, x, weight, statistics, context.needs_input_grad)


def _normalize_composite(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, statistics: Statistics
) -> Tensor:
    mean, scale, width, eps, part = statistics
    if part is not None:
        raise GradientError("batch_norm: statistics across ranks have no second derivatives")

    def upright(vector: Tensor | None) -> Any:
        return vector if vector is None else reshape(vector, -1, *[1] * (x.ndim - 2))

    if width:  # they are computed again, since gradients flow through them
        groups = reshape(x, len(x), x.shape[1] // width, width * math.prod(x.shape[2:]))
        y = reshape(standardized(groups, (0, 2) if mean.ndim == 1 else 2, eps), x.shape)
    else:
        y = (x - upright(mean)) * upright(scale)
    return affine(y, upright(weight), upright(bias))


NORMALIZE = Op(
    "batch_norm", _normalize_forward, _normalize_backward, composite=_normalize_composite
)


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

    `x` is (batch, channels, ...), and keeps its shape. The other tensors are (channels,).

    Example:
        >>> x, mean, var = tensor.arange(4.0).reshape(2, 2), tensor.zeros(2), tensor.ones(2)
        >>> y = functional.batch_norm(x, mean, var, training=True, momentum=0.5)
        >>> tensor.to_numpy(y).round(3).tolist()
        [[-1.0, -1.0], [1.0, 1.0]]
        >>> mean.tolist()
        [0.5, 1.0]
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
    momentum, eps = real_number("batch_norm", "momentum", momentum), checked_eps("batch_norm", eps)
    if not training:
        return batch_norm_inference(x, weight, bias, running[0], running[1], eps)
    ranks = parallel.active
    is_shard = ranks is not None and x.size > 0 and ranks.spans_ranks(x, weight, running_mean)
    if not is_shard and x.size < 2 * x.shape[1]:
        raise ValueError(
            f"batch_norm: training needs more than one value per channel, unlike {x.shape}"
        )
    running = [] if is_recomputing() else running  # the first run has moved them
    for vector in running:
        check_writable("batch_norm", vector)
    return _batch_norm_training(x, weight, bias, running, (momentum, eps), is_shard)


@composite("batch_norm_inference", upcast=ALL, activations=(0,))
def batch_norm_inference(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, var: Tensor, eps: float
) -> Tensor:
    x = channels_last(x)
    # A copy of the mean, which a later training step would change under backward.
    mean, scale = contiguous(clone(mean)), contiguous(table.rsqrt(var + eps))
    return NORMALIZE(x, weight, bias, Statistics(mean, scale, 0, eps))


@composite("batch_norm_training", upcast=ALL, activations=(0,))
def _batch_norm_training(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running: list[Tensor],
    constants: tuple[float, float],
    is_shard: bool,
) -> Tensor:
    x, part = channels_last(x), None
    if is_shard and parallel.active is not None:
        mean, scale, part = parallel.active.batch_statistics(x, running, *constants)
    else:
        mean, scale = batch_statistics(x, x.shape[1], 1, running, constants)
    return NORMALIZE(x, weight, bias, Statistics(mean, scale, 1, constants[1], part))


@primitive("batch_statistics")
def batch_statistics(
    x: Tensor, shape: ShapeLike, width: int, running: list[Tensor], constants: tuple[float, float]
) -> tuple[Tensor, Tensor]:
    """The mean and 1 / std. `constants` are the momentum of the `running` ones, and eps."""
    mean, scale = (empty(shape, compute_dtype(x.dtype), x.device) for _ in range(2))
    working = [contiguous(upcast(vector)) for vector in running]
    if x.size:
        outputs = mean, scale, *(working or (None, None))
        launch("batch_statistics", outputs, (x,), (width,), constants)
    for vector, updated in zip(running, working, strict=True):
        if updated is not vector:
            assign("batch_norm", vector, updated)
    return mean, scale


@composite("group_norm", upcast=ALL, activations=(0,))
def normalize_groups(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, groups: int, eps: float
) -> Tensor:
    x, width = channels_last(x), x.shape[1] // groups
    mean, scale = batch_statistics(x, x.shape[:2], width, [], (0, eps))
    return NORMALIZE(x, weight, bias, Statistics(mean, scale, width, eps))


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

    Example:
        >>> y = functional.group_norm(tensor.from_numpy([[1.0, 3.0, 50.0, 10.0]]), 2)
        >>> tensor.to_numpy(y).round(3).tolist()
        [[-1.0, 1.0, 1.0, -1.0]]
    """
    _require_per_channel("group_norm", x, weight=weight, bias=bias)
    groups = whole_number("group_norm", "num_groups", num_groups, least=1)
    if x.shape[1] % groups:
        raise ValueError(f"group_norm: x of shape {x.shape} cannot be split into {groups} groups")
    return normalize_groups(x, weight, bias, groups, checked_eps("group_norm", eps))


def instance_norm(
    x: Tensor, *, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """`group_norm` with each channel as a group of its own.

    Example:
        >>> y = functional.instance_norm(tensor.from_numpy([[[1.0, 3.0], [50.0, 10.0]]]))
        >>> tensor.to_numpy(y).round(3).tolist()
        [[[-1.0, 1.0], [1.0, -1.0]]]
    """
    _require_per_channel("instance_norm", x, weight=weight, bias=bias)
    if math.prod(x.shape[2:]) < 2:
        raise ValueError(f"instance_norm: needs more than one value per channel, unlike {x.shape}")
    return normalize_groups(x, weight, bias, x.shape[1], checked_eps("instance_norm", eps))
