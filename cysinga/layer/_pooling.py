"""Pooling layers."""

from cysinga import _validate, functional, tensor
from cysinga._config import saveable
from cysinga.layer._base import Layer
from cysinga.tensor import Tensor

__all__ = ["AvgPool2d", "GlobalAvgPool2d", "MaxPool2d"]


class _Pool2d(Layer):
    def __init__(
        self,
        kernel_size: int | tuple[int, int],
        stride: int | tuple[int, int] | None = None,
        padding: int | tuple[int, int] = 0,
        *,
        ceil_mode: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        title = self._title
        self.kernel_size = _validate.pair(title, "kernel_size", kernel_size)
        self.stride = _validate.pair(title, "stride", kernel_size if stride is None else stride)
        self.padding = _validate.pair(title, "padding", padding, minimum=0)
        self.ceil_mode = _validate.flag(title, "ceil_mode", ceil_mode)


@saveable
class MaxPool2d(_Pool2d):
    """The maximum of each window, from (N, C, H, W) to (N, C, H', W').

    ``H' = (H + 2 * padding - kernel_size) / stride + 1``, rounded down unless `ceil_mode` is set.
    `stride` defaults to `kernel_size`.
    """

    def forward(self, x: Tensor) -> Tensor:
        return functional.max_pool2d(
            self._floats(x), self.kernel_size, self.stride, self.padding, self.ceil_mode
        )


@saveable
class AvgPool2d(_Pool2d):
    """The mean of each window, with the shapes of MaxPool2d.

    Padding is left out of the mean unless `count_include_pad` is set.
    """

    def __init__(
        self,
        kernel_size: int | tuple[int, int],
        stride: int | tuple[int, int] | None = None,
        padding: int | tuple[int, int] = 0,
        *,
        ceil_mode: bool = False,
        count_include_pad: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode=ceil_mode, name=name)
        self.count_include_pad = _validate.flag(self._title, "count_include_pad", count_include_pad)

    def forward(self, x: Tensor) -> Tensor:
        return functional.avg_pool2d(
            self._floats(x),
            self.kernel_size,
            self.stride,
            self.padding,
            self.ceil_mode,
            self.count_include_pad,
        )


@saveable
class GlobalAvgPool2d(Layer):
    """The mean of each channel, from (N, C, H, W) to (N, C)."""

    def forward(self, x: Tensor) -> Tensor:
        x = self._floats(x)
        if x.ndim != 4:
            raise ValueError(
                f"{self._title}: expected an input of shape (batch, channels, height, width), "
                f"not {x.shape}"
            )
        return tensor.mean(x, axis=(2, 3))
