"""The normalizations."""

from typing import Literal

from cysinga import functional, tensor
from cysinga._ops.arguments import one_axis
from cysinga._ops.reductions import vector_norm
from cysinga.layer import Buffer
from cysinga.onnx._operators.table import Statistic, Weight, operator
from cysinga.tensor import Tensor


@operator("BatchNormalization", outputs=3, folds=False)
def batch_norm(
    x: Tensor,
    scale: Weight,
    bias: Weight,
    mean: Statistic,
    variance: Statistic,
    *,
    epsilon: float,
    momentum: float,
    training_mode: int = 0,
    outputs: int,
    updates_stats: bool | None,
) -> tuple[Tensor, ...]:
    """In a model it follows the mode, as `layer.BatchNorm2d` does, if it owns its statistics."""
    shape, stats = x.shape, (mean, variance)
    x = x[:, None] if x.ndim == 1 else x
    scale, bias, mean, variance = (each.as_type(x.dtype) for each in (scale, bias, *stats))
    if updates_stats is not None and all(isinstance(each, Buffer) for each in stats):
        y = functional.batch_norm(
            x, mean, variance, scale, bias, updates_stats, 1 - momentum, epsilon
        )
        for buffer, updated in zip(stats, (mean, variance), strict=True):
            if updates_stats and buffer is not updated:
                buffer[...] = updated
        return y.reshape(shape), *(each.clone() for each in stats[: outputs - 1])
    if not training_mode and outputs == 1:
        return (functional.batch_norm(x, mean, variance, scale, bias, eps=epsilon).reshape(shape),)
    axes = (0, *range(2, x.ndim))
    return (
        functional.batch_norm(x, None, None, scale, bias, True, eps=epsilon).reshape(shape),
        mean * momentum + x.mean(axes) * (1 - momentum),
        variance * momentum + x.var(axes) * (1 - momentum),
    )


@operator("LayerNormalization", ignoring=("stash_type",))
def layer_norm(
    x: Tensor, scale: Weight, bias: Weight | None = None, *, axis: int, epsilon: float
) -> Tensor:
    shape = x.shape[one_axis("LayerNormalization", axis, x.ndim) :]
    if scale.shape == shape and (bias is None or bias.shape == shape):
        return functional.layer_norm(x, shape, scale, bias, epsilon)
    y = functional.layer_norm(x, shape, eps=epsilon) * scale.broadcast_to(x.shape)
    return y if bias is None else y + bias.broadcast_to(x.shape)


@operator("GroupNormalization", ignoring=("stash_type",))
def group_norm(
    x: Tensor, scale: Weight, bias: Weight, *, num_groups: int, epsilon: float, version: int
) -> Tensor:
    if version < 21:  # they were given for each group
        scale, bias = (each.repeat(x.shape[1] // num_groups) for each in (scale, bias))
    return functional.group_norm(x, num_groups, scale, bias, epsilon)


@operator("InstanceNormalization")
def instance_norm(x: Tensor, scale: Weight, bias: Weight, *, epsilon: float) -> Tensor:
    return functional.group_norm(x, x.shape[1], scale, bias, epsilon)


@operator("LpNormalization")
def unit_length(x: Tensor, *, axis: int, p: Literal[1, 2]) -> Tensor:
    length = vector_norm(x, p, (one_axis("LpNormalization", axis, x.ndim),))
    return x / tensor.where(length == 0, 1, length)


@operator("LRN")
def local_response(x: Tensor, *, size: int, alpha: float, beta: float, bias: float) -> Tensor:
    if size % 2:
        return functional.lrn(x, size, alpha, beta, bias)
    # ONNX's even window reaches further up, and PyTorch's further down.
    return functional.lrn(x.flip(1), size, alpha, beta, bias).flip(1)
