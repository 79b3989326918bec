"""Operators that make values: fills, ranges and random numbers."""

from cysinga import functional, tensor
from cysinga.device import Device
from cysinga.onnx._operators.table import EitherSetting, Number, Numbers, Setting, on_host, operator
from cysinga.tensor import Tensor


@operator("ConstantOfShape")
def fill(shape: Numbers, *, value: float = 0, result_type: str, device: Device) -> Tensor:
    return tensor.full(shape, value, result_type, device=device)


@operator("Range", ignoring=("stash_type",))
def count(
    start: Number, limit: Number, delta: Number, *, result_type: str, device: Device
) -> Tensor:
    return tensor.arange(start, limit, delta, result_type, device=device)


@operator("EyeLike", ignoring=("dtype",))
def eye(like: Setting, *, k: int, result_type: str) -> Tensor:
    rows, columns = like.shape
    return tensor.eye(rows, columns, k, result_type, device=like.device)


@operator("RandomNormal", ignoring=("dtype",), folds=False)
def normal(
    *, shape: list[int], mean: float, scale: float, result_type: str, device: Device
) -> Tensor:
    return tensor.Tensor(shape, device, result_type).gaussian(mean, scale)


@operator("RandomNormalLike", ignoring=("dtype",), folds=False)
def normal_like(like: Setting, *, mean: float, scale: float, result_type: str) -> Tensor:
    return tensor.zeros_like(like, result_type).gaussian(mean, scale)


# ONNX does not say which mask a seed gives. Here it follows `cysinga.seed`.
@operator("Dropout", outputs=2, ignoring=("seed",), folds=False)
def dropout(
    x: Tensor,
    ratio: Number = None,
    training_mode: EitherSetting | None = None,
    *,
    outputs: int,
    training: bool | None,
) -> tuple[Tensor, ...]:
    """The model's mode overrides a constant `training_mode`, but not one that is an input."""
    if training is None or isinstance(training_mode, Tensor):
        training = training_mode is not None and bool(on_host(training_mode))
    ratio = 0.5 if ratio is None else ratio
    if not training:
        return x, tensor.ones((), tensor.bool, device=x.device).broadcast_to(x.shape)
    if outputs == 1:
        return (functional.dropout(x, ratio),)
    factors = functional.dropout(tensor.ones_like(x), ratio)
    return x * factors, factors != 0
