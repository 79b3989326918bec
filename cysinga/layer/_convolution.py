"""Convolution layers."""

from collections.abc import Mapping
from typing import Any

from cysinga import _validate, functional, tensor
from cysinga._config import saveable
from cysinga.device import Device
from cysinga.layer._parameter import Spec
from cysinga.layer._sized import SizedLayer, assign_sizes
from cysinga.tensor import Tensor

__all__ = ["Conv2d"]


@saveable
class Conv2d(SizedLayer):
    """Cross-correlation plus a bias per channel, from (N, in_channels, H, W) to (N, out_channels,
    H', W'), where ``H' = (H + 2 * padding - dilation * (kernel_size - 1) - 1) // stride + 1``.

    Write ``Conv2d(3, 32, 5)``, or ``Conv2d(32, 5)`` to take `in_channels` from the first input.
    `weight` is ``(out_channels, in_channels / groups, *kernel_size)``. It and `bias` start uniform
    within ``1 / sqrt(fan_in)``; `weight_spec` and `bias_spec` are dicts of Parameter's arguments.
    """

    _size_name = "in_channels"
    in_channels: int | None

    def __init__(
        self,
        *sizes: int | tuple[int, int] | None,
        in_channels: int | None = None,
        out_channels: int | None = None,
        kernel_size: int | tuple[int, int] | None = None,
        stride: int | tuple[int, int] = 1,
        padding: int | tuple[int, int] = 0,
        dilation: int | tuple[int, int] = 1,
        groups: int = 1,
        bias: bool = True,
        weight_spec: Spec | None = None,
        bias_spec: Spec | None = None,
        dtype: Any = tensor.float32,
        name: str | None = None,
    ) -> None:
        super().__init__(weight_spec=weight_spec, bias_spec=bias_spec, dtype=dtype, name=name)
        title = self._title
        in_channels, out_channels, kernel_size = assign_sizes(
            title,
            sizes,
            in_channels=in_channels,
            out_channels=out_channels,
            kernel_size=kernel_size,
        )
        self.out_channels = _validate.integer(title, "out_channels", out_channels)
        self.kernel_size = _validate.pair(title, "kernel_size", kernel_size)
        self.stride = _validate.pair(title, "stride", stride)
        self.padding = _validate.pair(title, "padding", padding, minimum=0)
        self.dilation = _validate.pair(title, "dilation", dilation)
        self.groups = _validate.integer(title, "groups", groups)
        self._wants_bias = _validate.flag(title, "bias", bias)
        self._check_groups("out_channels", self.out_channels)
        self._settle(in_channels)

    def forward(self, x: Tensor) -> Tensor:
        x = self._input(x, 1, "(batch, channels, height, width)", ndim=4)
        return functional.conv2d(
            x, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups
        )

    def _check_groups(self, name: str, channels: int) -> None:
        if channels % self.groups:
            raise ValueError(
                f"{self._title}: {name} ({channels}) must be a multiple of groups ({self.groups})"
            )

    def _create(self, size: int, device: Device | None) -> None:
        self._check_groups("in_channels", size)
        shape = (self.out_channels, size // self.groups, *self.kernel_size)
        self.weight, self.bias = self._weight_and_bias(shape, device, bias=self._wants_bias)

    def _size_from(self, shapes: Mapping[str, tuple[int, ...]]) -> int:
        shape = shapes.get("weight", ())
        return self.groups * max(shape[1] if len(shape) == 4 else 1, 1)

    def _arguments(self) -> dict[str, Any]:
        bias = self.bias is not None if self._built else self._wants_bias
        return {**super()._arguments(), "bias": bias}
