"""Convolution layers."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

from cysinga import tensor
from cysinga._io.config import saveable
from cysinga._ops.convolution import (
    Padding,
    check_named_padding,
    check_output_padding,
    convolve,
    convolve_transposed,
)
from cysinga._ops.joining import padded_positions
from cysinga._ops.spatial import LAYOUTS, is_unbatched, take_pixels
from cysinga._utils import validate
from cysinga._utils.validate import per_axis
from cysinga.device import Device
from cysinga.layer._lazy import AffineLayer, bind_sizes
from cysinga.layer._parameter import Spec
from cysinga.tensor import Tensor

Lengths = int | Sequence[int]

_AS_IN_NUMPY = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


class _Convolution(AffineLayer):
    _axes: ClassVar[int]  # the spatial ones
    _size_name = "in_channels"
    in_channels: int | None
    padding: Padding
    padding_mode = "zeros"

    def __init__(
        self,
        *sizes: Lengths | None,
        in_channels: int | None = None,
        out_channels: int | None = None,
        kernel_size: Lengths | None = None,
        stride: Lengths = 1,
        padding: Lengths | Literal["same", "valid"] = 0,
        dilation: Lengths = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: Literal["zeros", "reflect", "replicate", "circular"] = "zeros",
        weight_spec: Spec | None = None,
        bias_spec: Spec | None = None,
        dtype: Any = tensor.float32,
        name: str | None = None,
    ) -> None:
        super().__init__(weight_spec=weight_spec, bias_spec=bias_spec, dtype=dtype, name=name)
        title = self._title
        in_channels, out_channels, kernel_size = bind_sizes(
            title,
            sizes,
            in_channels=in_channels,
            out_channels=out_channels,
            kernel_size=kernel_size,
        )
        self.out_channels = validate.integer(title, "out_channels", out_channels)
        self.kernel_size = per_axis(title, "kernel_size", kernel_size, 1, self._axes)
        self.stride = per_axis(title, "stride", stride, 1, self._axes)
        if isinstance(padding, str):
            check_named_padding(title, padding, self.stride)
            self.padding = padding
        else:
            self.padding = per_axis(title, "padding", padding, 0, self._axes)
        if padding_mode not in ("zeros", *_AS_IN_NUMPY):
            raise ValueError(
                f"{title}: padding_mode must be zeros, reflect, replicate or circular, not "
                f"{padding_mode!r}"
            )
        self.padding_mode = padding_mode
        self.dilation = per_axis(title, "dilation", dilation, 1, self._axes)
        self.groups = validate.integer(title, "groups", groups)
        self._wants_bias = validate.flag(title, "bias", bias)
        self._check_groups("out_channels", self.out_channels)
        self._materialize(in_channels)

    def forward(self, x: Tensor) -> Tensor:
        # Until its size is known, a batch that lacks its channels would be taken for one sample.
        if self._built and is_unbatched(x, self._axes) and len(x) == self.in_channels:
            return self.forward(x[None])[0]
        return self._convolve(self._input(x, 1, LAYOUTS[self._axes], ndim=2 + self._axes))

    def _convolve(self, x: Tensor) -> Tensor:
        padding = self.padding
        if self.padding_mode != "zeros" and padding != "valid":
            x, padding = self._padded(x), 0
        settings = self.stride, padding, self.dilation, self.groups
        return convolve(f"conv{self._axes}d", self._axes, x, self.weight, self.bias, *settings)

    def _padded(self, x: Tensor) -> Tensor:
        spans = [
            gap * (taps - 1) for gap, taps in zip(self.dilation, self.kernel_size, strict=True)
        ]
        pads: Any = self.padding
        totals = spans if pads == "same" else [2 * pad for pad in pads]
        for axis, total in enumerate(totals, 2):
            if total:
                widths, mode = (total // 2, total - total // 2), _AS_IN_NUMPY[self.padding_mode]
                x = take_pixels(self._title, x, padded_positions(x, axis, widths, mode), axis)
        return x

    def _arguments(self) -> dict[str, Any]:
        """Without a default that older releases would refuse in a file."""
        return {
            k: v for k, v in super()._arguments().items() if (k, v) != ("padding_mode", "zeros")
        }

    def _check_groups(self, name: str, channels: int) -> None:
        if channels % self.groups:
            raise ValueError(
                f"{self._title}: {name} ({channels}) must be a multiple of groups ({self.groups})"
            )

    def _create(self, size: int, device: Device | None) -> None:
        self._check_groups("in_channels", size)
        shape = (*self._weight_channels(size), *self.kernel_size)
        self._create_affine(shape, self.out_channels, device)

    def _weight_channels(self, in_channels: int) -> tuple[int, int]:
        return self.out_channels, in_channels // self.groups

    def _size_from(self, shapes: Mapping[str, tuple[int, ...]]) -> int:
        shape = shapes.get("weight", ())
        return self.groups * max(shape[1] if len(shape) == 2 + self._axes else 1, 1)


@saveable
class Conv2d(_Convolution):
    """Cross-correlation plus a bias per channel, from (N, in_channels, H, W) to (N, out_channels,
    H', W'), where ``H' = (H + 2 * padding - dilation * (kernel_size - 1) - 1) // stride + 1``.

    Write ``Conv2d(3, 32, 5)``, or ``Conv2d(32, 5)`` to take `in_channels` from the first input.
    `weight` is ``(out_channels, in_channels / groups, *kernel_size)``. It and `bias` start uniform
    within ``1 / sqrt(fan_in)``.

    Args:
        kernel_size: One length, or (height, width). So are `stride`, `padding` and `dilation`.
        stride: The distance between two windows.
        padding: The zeros added on each side. "valid" is none, and with a stride of 1, "same"
            keeps the size.
        dilation: The distance between two elements of a window.
        groups: The channels are split into this many groups, each convolved by itself.
        bias: Whether there is a bias.
        padding_mode: What pads: "zeros", or the input's own pixels, which "reflect" mirrors,
            "replicate" repeats from the edge, and "circular" takes from the other side.
        weight_spec: A dict of `Parameter`'s arguments. So is `bias_spec`.

    Example:
        >>> images = tensor.randn((2, 3, 32, 32))
        >>> layer.Conv2d(3, 16, 5)(images).shape
        (2, 16, 28, 28)
        >>> conv = layer.Conv2d(16, 3, stride=2, padding=1)
        >>> conv(images).shape, conv.weight.shape
        ((2, 16, 16, 16), (16, 3, 3, 3))
    """

    _axes = 2


@saveable
class Conv1d(_Convolution):
    """Conv2d for signals, from (N, in_channels, L) to (N, out_channels, L'), with its arguments.

    Example:
        >>> slope = layer.Conv1d(1, 1, 2, bias=False).load_state_dict({"weight": [[[-1.0, 1.0]]]})
        >>> slope(tensor.from_numpy([[[1.0, 4.0, 9.0, 16.0]]])).tolist()
        [[[3.0, 5.0, 7.0]]]
    """

    _axes = 1


@saveable
class Conv3d(_Convolution):
    """Conv2d for volumes, from (N, in_channels, D, H, W) to (N, out_channels, D', H', W').

    Example:
        >>> layer.Conv3d(3, 8, 3, padding=(0, 1, 1))(tensor.randn((2, 3, 5, 16, 16))).shape
        (2, 8, 3, 16, 16)
    """

    _axes = 3


class _TransposedConvolution(_Convolution):
    padding: tuple[int, ...]

    def __init__(
        self,
        *sizes: Lengths | None,
        in_channels: int | None = None,
        out_channels: int | None = None,
        kernel_size: Lengths | None = None,
        stride: Lengths = 1,
        padding: Lengths = 0,
        output_padding: Lengths = 0,
        dilation: Lengths = 1,
        groups: int = 1,
        bias: bool = True,
        weight_spec: Spec | None = None,
        bias_spec: Spec | None = None,
        dtype: Any = tensor.float32,
        name: str | None = None,
    ) -> None:
        super().__init__(
            *sizes,
            in_channels=in_channels,
            out_channels=out_channels,
            kernel_size=kernel_size,
            stride=stride,
            padding=per_axis(type(self).__name__, "padding", padding, 0, self._axes),
            dilation=dilation,
            groups=groups,
            bias=bias,
            weight_spec=weight_spec,
            bias_spec=bias_spec,
            dtype=dtype,
            name=name,
        )
        self.output_padding = per_axis(self._title, "output_padding", output_padding, 0, self._axes)
        check_output_padding(self._title, self.output_padding, self.stride, self.dilation)

    def _convolve(self, x: Tensor) -> Tensor:
        settings = self.stride, self.padding, self.output_padding, self.groups, self.dilation
        name = f"conv_transpose{self._axes}d"
        return convolve_transposed(name, self._axes, x, self.weight, self.bias, *settings)

    def _weight_channels(self, in_channels: int) -> tuple[int, int]:
        return in_channels, self.out_channels // self.groups

    def _size_from(self, shapes: Mapping[str, tuple[int, ...]]) -> int:
        return self.groups * max((shapes.get("weight") or (0,))[0] // self.groups, 1)


@saveable
class ConvTranspose2d(_TransposedConvolution):
    """The transpose of Conv2d, from (N, in_channels, H, W) to (N, out_channels, H', W'), where
    ``H' = (H - 1) * stride - 2 * padding + dilation * (kernel_size - 1) + output_padding + 1``.

    The sizes are given as for Conv2d. `weight` is ``(in_channels, out_channels / groups,
    *kernel_size)``.

    Args:
        stride: The factor by which the size grows.
        padding: How much is cut from each side of the output.
        output_padding: How much is added to its far side. Several sizes convolve to the same one,
            and this chooses among them.

    Example:
        >>> double = layer.ConvTranspose2d(8, 4, 3, stride=2, padding=1, output_padding=1)
        >>> double(tensor.randn((2, 8, 16, 16))).shape
        (2, 4, 32, 32)
    """

    _axes = 2


@saveable
class ConvTranspose1d(_TransposedConvolution):
    """ConvTranspose2d for signals, from (N, in_channels, L) to (N, out_channels, L').

    Example:
        >>> up = layer.ConvTranspose1d(1, 1, 2, stride=2, bias=False)
        >>> _ = up.load_state_dict({"weight": [[[1.0, 10.0]]]})
        >>> up(tensor.from_numpy([[[1.0, 2.0]]])).tolist()  # each scales a copy of the kernel
        [[[1.0, 10.0, 2.0, 20.0]]]
    """

    _axes = 1


@saveable
class ConvTranspose3d(_TransposedConvolution):
    """ConvTranspose2d for volumes, from (N, in_channels, D, H, W) to (N, out_channels, D', H', W').

    Example:
        >>> layer.ConvTranspose3d(8, 4, 2, stride=2)(tensor.randn((2, 8, 3, 4, 4))).shape
        (2, 4, 6, 8, 8)
    """

    _axes = 3
