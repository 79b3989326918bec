"""What is done to raw inputs before a model sees them."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cysinga import _validate, tensor
from cysinga._config import Configurable, saveable
from cysinga.device import Device
from cysinga.tensor import Tensor

__all__ = ["Preprocessing"]


@saveable
class Preprocessing(Configurable):
    """``(resize(x) - mean) * scale``, on the device, a batch at a time.

    Assign one to `Model.preprocessing`, and it is applied to every input and saved with the model.

    Args:
        resize: The (height, width) to stretch (N, C, H, W) images to. It is bilinear, and
            antialiased when shrinking, as in Pillow.
        mean: A number, or an array over the leading axes of a sample: (C,) has a value for each
            channel, and (C, H, W) one for each pixel.
        scale: Likewise.
    """

    def __init__(
        self,
        *,
        resize: int | tuple[int, int] | None = None,
        mean: ArrayLike | None = None,
        scale: ArrayLike | None = None,
    ) -> None:
        self._resize = None if resize is None else _validate.pair("Preprocessing", "resize", resize)
        self._constants = {
            name: _constant(name, value)
            for name, value in (("mean", mean), ("scale", scale))
            if value is not None
        }

    @property
    def resize(self) -> tuple[int, int] | None:
        return self._resize

    @property
    def mean(self) -> NDArray[np.float64] | None:
        return self._read("mean")

    @property
    def scale(self) -> NDArray[np.float64] | None:
        return self._read("scale")

    def __call__(self, x: Tensor) -> Tensor:
        if not isinstance(x, Tensor):
            raise TypeError(f"Preprocessing: expected a Tensor, not {type(x).__name__}")
        if x.dtype != tensor.float64:
            x = x.as_type(tensor.float32)
        if self._resize is not None:
            x = _resized(x, *self._resize)
        if "mean" in self._constants:
            x = x - self._aligned("mean", x)
        if "scale" in self._constants:
            x = x * self._aligned("scale", x)
        return x

    def __repr__(self) -> str:
        shown = [] if self._resize is None else [f"resize={self._resize}"]
        for name, constant in self._constants.items():
            value = tensor.to_numpy(constant).tolist() if constant.size <= 4 else None
            shown.append(f"{name}={f'<array {constant.shape}>' if value is None else value}")
        return f"Preprocessing({', '.join(shown)})"

    def _aligned(self, name: str, x: Tensor) -> Tensor:
        """The constant, shaped so that it cannot broadcast along the wrong axes."""
        constant, sample = self._constants[name], x.shape[1:]
        lengths = zip(constant.shape, sample, strict=False)
        if constant.ndim > len(sample) or any(ours not in (1, theirs) for ours, theirs in lengths):
            raise ValueError(
                f"Preprocessing: a {name} of shape {constant.shape} does not fit a batch of "
                f"shape {x.shape}"
            )
        if constant.device is not x.device:
            constant = constant.clone(x.device)
        padding = (1,) * (len(sample) - constant.ndim)
        return tensor.reshape(constant.as_type(x.dtype), constant.shape + padding)

    def _read(self, name: str) -> NDArray[np.float64] | None:
        if name not in self._constants:
            return None
        array = tensor.to_numpy(self._constants[name])
        array.flags.writeable = False  # writing to this copy would change nothing
        return array

    def _follow(self, device: Device) -> None:
        for constant in self._constants.values():
            constant.to_device(device)

    def _arguments(self) -> dict[str, Any]:
        lists = {name: tensor.to_numpy(t).tolist() for name, t in self._constants.items()}
        return {"resize": self._resize, **lists}


def _constant(name: str, value: ArrayLike) -> Tensor:
    array = tensor.to_numpy(value) if isinstance(value, Tensor) else np.asarray(value)
    if array.dtype.kind not in "iuf":
        raise TypeError(f"Preprocessing: {name} must be numbers, not {array.dtype}")
    if array.size == 0 or not np.isfinite(array).all():
        raise ValueError(f"Preprocessing: {name} must be finite numbers, and at least one")
    return tensor.from_numpy(array.astype(np.float64))


def _resized(x: Tensor, height: int, width: int) -> Tensor:
    if x.ndim != 4 or 0 in x.shape[2:]:
        raise ValueError(
            f"Preprocessing: resize needs (batch, channels, height, width) images, not {x.shape}"
        )
    if x.shape[3] != width:
        x = x @ _resampling(x.shape[3], width, x).T
    if x.shape[2] != height:
        x = _resampling(x.shape[2], height, x) @ x
    return x


def _resampling(old: int, new: int, like: Tensor) -> Tensor:
    """The (new, old) matrix of a triangle filter, widened to cover what shrinking skips."""

    def centres(count: int) -> Tensor:
        return tensor.arange(count, dtype=tensor.float64, device=like.device) + 0.5

    ratio = old / new
    distance = tensor.abs(centres(old) - tensor.expand_dims(centres(new) * ratio, 1))
    weights = tensor.maximum(1 - distance / max(ratio, 1), 0)
    return (weights / tensor.sum(weights, axis=1, keepdims=True)).as_type(like.dtype)
