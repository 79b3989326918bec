"""Pooling and upsampling layers."""

from collections.abc import Sequence
from typing import ClassVar

from cysinga import functional, tensor
from cysinga._io.config import saveable
from cysinga._ops.pooling import OutputSize, adaptive_pool, output_sizes, pool
from cysinga._ops.resampling import Factors, Mode, check_settings, scale_factors
from cysinga._ops.spatial import LAYOUTS
from cysinga._utils import validate
from cysinga._utils.validate import per_axis, whole_numbers
from cysinga.layer._base import Layer
from cysinga.tensor import Tensor

Lengths = int | Sequence[int]


class _Pool(Layer):
    _axes: ClassVar[int]  # the spatial ones

    def _spatial(self, x: Tensor) -> Tensor:
        x = self._floats(x)
        if x.ndim != 2 + self._axes:
            raise ValueError(
                f"{self._title}: expected an input of shape {LAYOUTS[self._axes]}, not {x.shape}"
            )
        return x


class _WindowPool(_Pool):
    def __init__(
        self,
        kernel_size: Lengths,
        stride: Lengths | None = None,
        padding: Lengths = 0,
        *,
        ceil_mode: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        title, axes = self._title, self._axes
        self.kernel_size = per_axis(title, "kernel_size", kernel_size, 1, axes)
        self.stride = per_axis(title, "stride", kernel_size if stride is None else stride, 1, axes)
        self.padding = per_axis(title, "padding", padding, 0, axes)
        self.ceil_mode = validate.flag(title, "ceil_mode", ceil_mode)


class _MaxPool(_WindowPool):
    def forward(self, x: Tensor) -> Tensor:
        window = self.kernel_size, self.stride, self.padding
        return pool("max", self._axes, self._floats(x), *window, self.ceil_mode, False)


class _AvgPool(_WindowPool):
    def __init__(
        self,
        kernel_size: Lengths,
        stride: Lengths | None = None,
        padding: Lengths = 0,
        *,
        ceil_mode: bool = False,
        count_include_pad: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode=ceil_mode, name=name)
        self.count_include_pad = validate.flag(self._title, "count_include_pad", count_include_pad)

    def forward(self, x: Tensor) -> Tensor:
        window = self.kernel_size, self.stride, self.padding
        return pool(
            "avg", self._axes, self._floats(x), *window, self.ceil_mode, self.count_include_pad
        )


class _AdaptivePool(_Pool):
    _kind: ClassVar[str]

    def __init__(self, output_size: OutputSize, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.output_size = output_sizes(self._title, output_size, self._axes)

    def forward(self, x: Tensor) -> Tensor:
        return adaptive_pool(self._kind, self._axes, self._floats(x), self.output_size)


@saveable
class MaxPool2d(_MaxPool):
    """The maximum of each window, from (N, C, H, W) to (N, C, H', W'), where
    ``H' = (H + 2 * padding - kernel_size) // stride + 1``.

    Args:
        kernel_size: One length, or (height, width). So are `stride` and `padding`.
        stride: The distance between two windows. The default is `kernel_size`.
        padding: How far the windows reach past each side. Padding is never the maximum.
        ceil_mode: Round the size up, and so keep a last window that is incomplete.

    Example:
        >>> image = tensor.arange(16.0).reshape(1, 1, 4, 4)
        >>> layer.MaxPool2d(2)(image).tolist()
        [[[[5.0, 7.0], [13.0, 15.0]]]]
    """

    _axes = 2


@saveable
class MaxPool1d(_MaxPool):
    """MaxPool2d for signals, from (N, C, L) to (N, C, L').

    Example:
        >>> signal = tensor.from_numpy([[[1.0, 3.0, 2.0, 0.0, 5.0]]])
        >>> layer.MaxPool1d(2)(signal).tolist()
        [[[3.0, 2.0]]]
        >>> layer.MaxPool1d(2, ceil_mode=True)(signal).tolist()
        [[[3.0, 2.0, 5.0]]]
    """

    _axes = 1


@saveable
class AvgPool2d(_AvgPool):
    """The mean of each window, with the shapes and arguments of MaxPool2d.

    Args:
        count_include_pad: Whether the padding counts in the mean, as zeros. In PyTorch it does by
            default, and here it does not.

    Example:
        >>> image = tensor.arange(16.0).reshape(1, 1, 4, 4)
        >>> layer.AvgPool2d(2)(image).tolist()
        [[[[2.5, 4.5], [10.5, 12.5]]]]
    """

    _axes = 2


@saveable
class AvgPool1d(_AvgPool):
    """AvgPool2d for signals, from (N, C, L) to (N, C, L').

    Example:
        >>> signal = tensor.from_numpy([[[2.0, 4.0, 6.0, 8.0]]])
        >>> layer.AvgPool1d(2, padding=1)(signal).tolist()
        [[[2.0, 5.0, 8.0]]]
        >>> layer.AvgPool1d(2, padding=1, count_include_pad=True)(signal).tolist()
        [[[1.0, 5.0, 4.0]]]
    """

    _axes = 1


@saveable
class AdaptiveAvgPool2d(_AdaptivePool):
    """Means of windows, from (N, C, H, W) to ``(N, C, *output_size)``. None keeps an axis.

    Of m windows over n pixels, the i-th runs from ``floor(i * n / m)`` to
    ``ceil((i + 1) * n / m)``.

    Example:
        >>> pool = layer.AdaptiveAvgPool2d(4)
        >>> pool(tensor.ones((1, 3, 32, 32))).shape, pool(tensor.ones((1, 3, 9, 50))).shape
        ((1, 3, 4, 4), (1, 3, 4, 4))
    """

    _kind, _axes = "avg", 2


@saveable
class AdaptiveMaxPool2d(_AdaptivePool):
    """Maxima of windows, from (N, C, H, W) to ``(N, C, *output_size)``. None keeps an axis.

    Example:
        >>> image = tensor.arange(6.0).reshape(1, 1, 2, 3)
        >>> layer.AdaptiveMaxPool2d((None, 1))(image).tolist()  # the maximum of each row
        [[[[2.0], [5.0]]]]
    """

    _kind, _axes = "max", 2


@saveable
class AdaptiveAvgPool1d(_AdaptivePool):
    """Means of windows, from (N, C, L) to (N, C, output_size).

    Example:
        >>> signal = tensor.from_numpy([[[1.0, 3.0, 7.0]]])
        >>> layer.AdaptiveAvgPool1d(2)(signal).tolist()  # the two windows overlap
        [[[2.0, 5.0]]]
    """

    _kind, _axes = "avg", 1


@saveable
class AdaptiveMaxPool1d(_AdaptivePool):
    """Maxima of windows, from (N, C, L) to (N, C, output_size).

    Example:
        >>> layer.AdaptiveMaxPool1d(2)(tensor.from_numpy([[[1.0, 4.0, 3.0, 2.0]]])).tolist()
        [[[4.0, 3.0]]]
    """

    _kind, _axes = "max", 1


@saveable
class MaxPool3d(_MaxPool):
    """MaxPool2d for volumes, from (N, C, D, H, W) to (N, C, D', H', W').

    Example:
        >>> layer.MaxPool3d(2)(tensor.ones((2, 3, 4, 8, 8))).shape
        (2, 3, 2, 4, 4)
    """

    _axes = 3


@saveable
class AvgPool3d(_AvgPool):
    """AvgPool2d for volumes, from (N, C, D, H, W) to (N, C, D', H', W').

    Example:
        >>> layer.AvgPool3d((1, 2, 2))(tensor.ones((2, 3, 4, 8, 8))).shape
        (2, 3, 4, 4, 4)
    """

    _axes = 3


@saveable
class AdaptiveAvgPool3d(_AdaptivePool):
    """AdaptiveAvgPool2d for volumes, from (N, C, D, H, W) to (N, C, D', H', W').

    Example:
        >>> layer.AdaptiveAvgPool3d(1)(tensor.ones((2, 3, 4, 8, 8))).shape
        (2, 3, 1, 1, 1)
    """

    _kind, _axes = "avg", 3


@saveable
class AdaptiveMaxPool3d(_AdaptivePool):
    """AdaptiveMaxPool2d for volumes, from (N, C, D, H, W) to (N, C, D', H', W').

    Example:
        >>> layer.AdaptiveMaxPool3d((None, 3, 3))(tensor.ones((2, 3, 4, 8, 8))).shape
        (2, 3, 4, 3, 3)
    """

    _kind, _axes = "max", 3


@saveable
class GlobalAvgPool2d(_Pool):
    """The mean of each channel, from (N, C, H, W) to (N, C).

    Before a Linear, it lets a net take images of any size.

    Example:
        >>> layer.GlobalAvgPool2d()(tensor.arange(8.0).reshape(1, 2, 2, 2)).tolist()
        [[1.5, 5.5]]
    """

    _axes = 2

    def forward(self, x: Tensor) -> Tensor:
        return tensor.mean(self._spatial(x), axis=(2, 3))


@saveable
class GlobalMaxPool2d(_Pool):
    """The maximum of each channel, from (N, C, H, W) to (N, C).

    Example:
        >>> layer.GlobalMaxPool2d()(tensor.arange(8.0).reshape(1, 2, 2, 2)).tolist()
        [[3.0, 7.0]]
    """

    _axes = 2

    def forward(self, x: Tensor) -> Tensor:
        return tensor.squeeze(functional.adaptive_max_pool2d(self._spatial(x), 1), (2, 3))


@saveable
class GlobalAvgPool1d(_Pool):
    """The mean of each channel, from (N, C, L) to (N, C).

    Example:
        >>> layer.GlobalAvgPool1d()(tensor.from_numpy([[[1.0, 3.0], [8.0, 2.0]]])).tolist()
        [[2.0, 5.0]]
    """

    _axes = 1

    def forward(self, x: Tensor) -> Tensor:
        return tensor.mean(self._spatial(x), axis=2)


@saveable
class GlobalMaxPool1d(_Pool):
    """The maximum of each channel, from (N, C, L) to (N, C).

    Example:
        >>> layer.GlobalMaxPool1d()(tensor.from_numpy([[[1.0, 3.0], [8.0, 2.0]]])).tolist()
        [[3.0, 8.0]]
    """

    _axes = 1

    def forward(self, x: Tensor) -> Tensor:
        return tensor.squeeze(functional.adaptive_max_pool1d(self._spatial(x), 1), 2)


@saveable
class Upsample(Layer):
    """Resizes signals, images or volumes, with the arguments of `functional.interpolate`.

    Example:
        >>> signal = tensor.from_numpy([[[0.0, 4.0]]])
        >>> layer.Upsample(scale_factor=2)(signal).tolist()
        [[[0.0, 0.0, 4.0, 4.0]]]
        >>> layer.Upsample(scale_factor=2, mode="linear")(signal).tolist()
        [[[0.0, 1.0, 3.0, 4.0]]]
    """

    def __init__(
        self,
        size: Lengths | None = None,
        scale_factor: Factors | None = None,
        mode: Mode = "nearest",
        align_corners: bool = False,
        *,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        title = self._title
        self.size = None if size is None else whole_numbers(title, "size", size)
        self.scale_factor = None if scale_factor is None else scale_factors(title, scale_factor)
        self.mode, self.align_corners = mode, validate.flag(title, "align_corners", align_corners)
        check_settings(title, size, scale_factor, mode, align_corners)

    def forward(self, x: Tensor) -> Tensor:
        return functional.interpolate(
            self._floats(x), self.size, self.scale_factor, self.mode, self.align_corners
        )
