"""What is done to raw inputs before a model sees them."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cysinga import tensor
from cysinga._io.config import Configurable, saveable
from cysinga._utils import validate
from cysinga.data._paths import warn
from cysinga.data._rows import Rows
from cysinga.device import Device
from cysinga.tensor import Tensor

INTERPOLATIONS = ("bilinear", "bicubic")
LUMA = (0.299, 0.587, 0.114)  # ITU-R 601, as in Pillow
_MOST_PIXELS = 2**31 // 12  # Pillow reads no larger image


@saveable
class Preprocessing(Configurable):
    """``(crop(resize(x)) - mean) * scale``, on the device, a batch at a time.

    Assign one to `Model.preprocessing`, and it is applied to every input and saved with the model.

    Args:
        resize: The (height, width) to stretch (N, C, H, W) images to. It is antialiased when
            shrinking, as in Pillow.
        crop: The (height, width) to cut from the centre. With it, `resize` keeps an image's
            proportions and scales it until it just covers that size. Images that have the crop's
            size already are taken as they are. ImageNet nets expect ``resize=256, crop=224``.
        crop_rounding: Where the margins of the crop cannot be equal, "nearest" places it as
            torchvision does, and "down" as transformers does.
        channels: 1 or 3, to turn colour images grey or grey ones into colour.
        interpolation: "bilinear" or "bicubic", for `resize`.
        bit_depth: How many bits of a 16-bit image file are used, where that is fewer than all.
        mean: A number, or an array over the leading axes of a sample: (C,) has a value for each
            channel, and (C, H, W) one for each pixel.
        scale: Likewise.
        target_mean: With `target_scale`, for a numeric target. The layers learn
            ``(target - target_mean) * target_scale``, and the loss is measured on that. The
            model's outputs and metrics are in the target's own units.
        target_scale: See `target_mean`.

    Example:
        >>> pixels = tensor.from_numpy(np.uint8([[0, 128, 192]]))
        >>> cs.Preprocessing(mean=128, scale=1 / 128)(pixels).tolist()
        [[-1.0, 0.0, 0.5]]
        >>> cs.Preprocessing(resize=32, crop=28, channels=1)(tensor.zeros((2, 3, 48, 64))).shape
        (2, 1, 28, 28)
    """

    _takes = "images or arrays"

    # For pickles that were made without them.
    _interpolation: str = "bilinear"
    _bit_depth: int | None = None
    _crop_rounding: str = "nearest"
    _has_far_targets: bool = False

    def __init__(
        self,
        *,
        resize: int | tuple[int, int] | None = None,
        crop: int | tuple[int, int] | None = None,
        crop_rounding: str = "nearest",
        channels: int | None = None,
        interpolation: str = "bilinear",
        bit_depth: int | None = None,
        mean: ArrayLike | None = None,
        scale: ArrayLike | None = None,
        target_mean: ArrayLike | None = None,
        target_scale: ArrayLike | None = None,
    ) -> None:
        self._resize = None if resize is None else validate.pair("Preprocessing", "resize", resize)
        self._crop = None if crop is None else validate.pair("Preprocessing", "crop", crop)
        for name, size in ("resize", self._resize), ("crop", self._crop):
            if size and size[0] * size[1] > _MOST_PIXELS:
                raise ValueError(f"Preprocessing: {name}={size} is over {_MOST_PIXELS:,} pixels")
        if self._resize and self._crop and not _covers(self._resize, self._crop):
            raise ValueError(f"Preprocessing: crop={crop} is larger than resize={resize}")
        if crop_rounding not in ("nearest", "down"):
            raise ValueError(
                f"Preprocessing: crop_rounding must be nearest or down, not {crop_rounding!r}"
            )
        self._crop_rounding = crop_rounding
        if channels not in (None, 1, 3):
            raise ValueError(f"Preprocessing: channels must be 1 or 3, not {channels!r}")
        self._channels = None if channels is None else int(channels)
        if interpolation not in INTERPOLATIONS:
            raise ValueError(
                f"Preprocessing: interpolation must be bilinear or bicubic, not {interpolation!r}"
            )
        if bit_depth not in (None, *range(1, 17)):
            raise ValueError(f"Preprocessing: bit_depth must be from 1 to 16, not {bit_depth!r}")
        self._interpolation, self._bit_depth = interpolation, bit_depth and int(bit_depth)
        self._constants = _constants(
            mean=mean, scale=scale, target_mean=target_mean, target_scale=target_scale
        )
        if self.target_scale is not None and not self.target_scale.all():
            raise ValueError("Preprocessing: target_scale must not be zero")
        if self.target_mean is not None and self.target_scale is not None:
            spreads_from_0 = np.abs(self.target_mean).max() * np.abs(self.target_scale).max()
            self._has_far_targets = bool(spreads_from_0 > 1000)  # float32 would blur them

    @property
    def resize(self) -> tuple[int, int] | None:
        return self._resize

    @property
    def crop(self) -> tuple[int, int] | None:
        return self._crop

    @property
    def channels(self) -> int | None:
        return self._channels

    @property
    def interpolation(self) -> str:
        return self._interpolation

    @property
    def bit_depth(self) -> int | None:
        return self._bit_depth

    @property
    def mean(self) -> NDArray[np.float64] | None:
        return self._read("mean")

    @property
    def scale(self) -> NDArray[np.float64] | None:
        return self._read("scale")

    @property
    def target_mean(self) -> NDArray[np.float64] | None:
        return self._read("target_mean")

    @property
    def target_scale(self) -> NDArray[np.float64] | None:
        return self._read("target_scale")

    def replace(self, **changes: Any) -> Self:
        """A copy with some of the arguments changed."""
        return type(self)(**self._arguments() | changes)

    def __call__(self, x: Tensor) -> Tensor:
        x = self._framed(_as_floats(x))
        if "mean" in self._constants:
            x = x - self._aligned("mean", x)
        if "scale" in self._constants:
            x = x * self._aligned("scale", x)
        return x

    def __repr__(self) -> str:
        framing = self._framing_arguments()
        shown = [f"{name}={value!r}" for name, value in framing.items() if value is not None]
        for name, constant in self._constants.items():
            value = tensor.to_numpy(constant).tolist() if constant.size <= 4 else None
            shown.append(f"{name}={f'<array {constant.shape}>' if value is None else value}")
        return f"Preprocessing({', '.join(shown)})"

    @property
    def _scales_targets(self) -> bool:
        return "target_mean" in self._constants or "target_scale" in self._constants

    def _in_target_units(self, output: Tensor) -> Tensor:
        output = _as_floats(output)
        if "target_scale" in self._constants:
            output = output / self._aligned("target_scale", output)
        if "target_mean" in self._constants:
            output = output + self._aligned("target_mean", output)
        return output

    def _for_loss(self, values: Tensor) -> Tensor:
        """Outputs or targets in the units that the layers learn, which suit any learning rate."""
        values = _as_floats(values)
        if "target_mean" in self._constants:
            values = values - self._aligned("target_mean", values)
        if "target_scale" in self._constants:
            values = values * self._aligned("target_scale", values)
        return values

    def _placement(self, height: int, width: int) -> tuple[tuple[int, int], tuple[slice, slice]]:
        """The size that such an image is scaled to, and the rows and columns that are kept."""
        if self._crop is None:
            height, width = self._resize or (height, width)
            return (height, width), (slice(0, height), slice(0, width))
        if self._resize is not None and (height, width) != self._crop:
            least_height, least_width = self._resize
            if least_height * width >= least_width * height:
                height, width = least_height, least_height * width // height
            else:
                height, width = least_width * height // width, least_width
        if not _covers((height, width), self._crop):
            raise ValueError(
                f"Preprocessing: crop={self._crop} is larger than an image of {(height, width)}"
            )
        rounded: Any = round if self._crop_rounding == "nearest" else int
        top, left = rounded((height - self._crop[0]) / 2), rounded((width - self._crop[1]) / 2)
        return (height, width), (slice(top, top + self._crop[0]), slice(left, left + self._crop[1]))

    def _framed(self, x: Tensor) -> Tensor:
        asked = "resize" if self._resize else "crop" if self._crop else None
        if asked is None and self._channels is None:
            return x
        if x.ndim != 4 or 0 in x.shape[2:]:
            raise ValueError(
                f"Preprocessing: {asked or 'channels'} needs (batch, channels, height, width) "
                f"images, not {x.shape}"
            )
        if self._channels not in (None, x.shape[1]):
            x = _recoloured(x)
        (height, width), (rows, columns) = self._placement(*x.shape[2:])
        if x.shape[3] != width:
            x = x @ _resampling(x.shape[3], width, columns, x, self._interpolation).T
        elif columns != slice(0, width):
            x = x[:, :, :, columns]
        if x.shape[2] != height:
            x = _resampling(x.shape[2], height, rows, x, self._interpolation) @ x
        elif rows != slice(0, height):
            x = x[:, :, rows]
        return x

    def _aligned(self, name: str, x: Tensor) -> Tensor:
        """The constant, shaped so that it cannot broadcast along the wrong axes."""
        constant, sample = self._constants[name], x.shape[1:]
        lengths = zip(constant.shape, sample, strict=False)
        if constant.ndim > len(sample) or any(ours not in (1, theirs) for ours, theirs in lengths):
            raise ValueError(
                f"Preprocessing: a {name} of shape {constant.shape} does not fit a batch of "
                f"shape {x.shape}"
            )
        padding = (1,) * (len(sample) - constant.ndim)
        return tensor.reshape(self._constant(name, x).as_type(x.dtype), constant.shape + padding)

    def _constant(self, name: str, x: Tensor) -> Tensor:
        """The constant, on the device of `x`."""
        constant = self._constants[name]
        return constant if constant.device is x.device else constant.clone(x.device)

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
        return self._framing_arguments() | self._lists(*self._constants)

    def _framing_arguments(self) -> dict[str, Any]:
        """Without most defaults, which older readers of a file do not know."""
        options = {
            "crop": self._crop,
            "crop_rounding": None if self._crop_rounding == "nearest" else self._crop_rounding,
            "channels": self._channels,
            "interpolation": None if self._interpolation == "bilinear" else self._interpolation,
            "bit_depth": self._bit_depth,
        }
        return {"resize": self._resize} | {k: it for k, it in options.items() if it is not None}

    def _lists(self, *names: str) -> dict[str, Any]:
        present = (name for name in names if name in self._constants)
        return {name: tensor.to_numpy(self._constants[name]).tolist() for name in present}


def inputs_for(preprocessing: object) -> str:
    """What a model that has it takes, for a message."""
    return getattr(preprocessing, "_takes", repr(preprocessing))


def warn_of_other_range(name: str, x: Rows, expected: Preprocessing | None) -> None:
    """Pixels of 0 to 1 for a model of 0 to 255, or the reverse, get confident and wrong answers."""
    if type(expected) is not Preprocessing or expected.mean is None:
        return
    if len(x.shape) != 4 and expected.mean.size > 1:  # columns, each in units of its own
        return
    sample = np.asarray(x[:: len(x) // 16 + 1])
    low, high, mean = float(sample.min()), float(sample.max()), float(expected.mean.mean())
    scale = 1.0 if expected.scale is None else float(np.abs(expected.scale).min())
    too_small = mean > 4 and low >= 0 and 0 < high <= 1
    too_large = abs(mean) <= 1 and scale >= 0.5 and float(sample.mean()) > 4 and high * scale > 50
    if too_small or too_large:
        warn(
            f"{name}: its values are from {low:.3g} to {high:.3g}, and the model was trained on "
            f"values around {mean:.3g}; its answers are wrong unless they are scaled alike"
        )


def _covers(outer: tuple[int, int], inner: tuple[int, int]) -> bool:
    return outer[0] >= inner[0] and outer[1] >= inner[1]


def _as_floats(x: Tensor) -> Tensor:
    if not isinstance(x, Tensor):
        raise TypeError(f"Preprocessing: expected a Tensor, not {type(x).__name__}")
    return x if x.dtype == tensor.float64 else x.as_type(tensor.float32)


def _constants(**values: ArrayLike | None) -> dict[str, Tensor]:
    return {name: _checked(name, value) for name, value in values.items() if value is not None}


def _checked(name: str, value: ArrayLike) -> Tensor:
    array = tensor.to_numpy(value) if isinstance(value, Tensor) else np.asarray(value)
    if array.dtype.kind not in "iuf":
        raise TypeError(f"Preprocessing: {name} must be numbers, not {array.dtype}")
    if array.size == 0 or not np.isfinite(array).all():
        raise ValueError(f"Preprocessing: {name} must be finite numbers, and at least one")
    return tensor.from_numpy(array.astype(np.float64))


def _recoloured(x: Tensor) -> Tensor:
    if x.shape[1] == 1:
        return tensor.concatenate([x, x, x], axis=1)
    if x.shape[1] != 3:
        raise ValueError(
            "Preprocessing: expected (batch, channels, height, width) images with 1 or 3 channels, "
            f"not {x.shape}"
        )
    return x[:, :1] * LUMA[0] + x[:, 1:2] * LUMA[1] + x[:, 2:] * LUMA[2]


def _resampling(old: int, new: int, kept: slice, like: Tensor, interpolation: str) -> Tensor:
    """The kept rows of a (new, old) filter, widened to cover what shrinking skips."""

    def centres(start: int, stop: int) -> Tensor:
        return tensor.arange(stop - start, dtype=tensor.float64, device=like.device) + (start + 0.5)

    ratio = old / new
    targets = tensor.expand_dims(centres(kept.start, kept.stop) * ratio, 1)
    distance = tensor.abs(centres(0, old) - targets) / max(ratio, 1)
    if interpolation == "bilinear":
        weights = tensor.maximum(1 - distance, 0)
    else:  # Keys's cubic, with a = -0.5
        near = (1.5 * distance - 2.5) * distance * distance + 1
        far = 0.5 * (1 - distance) * tensor.square(tensor.minimum(distance - 2, 0))
        weights = tensor.where(distance < 1, near, far)
    return (weights / tensor.sum(weights, axis=1, keepdims=True)).as_type(like.dtype)
