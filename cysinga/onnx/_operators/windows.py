"""The geometry that convolutions and pools share."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from cysinga.tensor import Tensor

AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]


class Window(NamedTuple):
    """Along one spatial axis."""

    size: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def with_padding(self, padding: int, auto_pad: str) -> "Window":
        """With this much padding in all. SAME_UPPER puts an odd element at the end."""
        before = padding // 2 if auto_pad == "SAME_UPPER" else padding - padding // 2
        return self._replace(before=before, after=padding - before)

    def count(self, length: int, ceil_mode: int = 0) -> int:
        """The length of the output. Rounding up adds none that starts in the padding."""
        slack = length + self.before + self.after - self.span
        count = (slack + (self.stride - 1 if ceil_mode else 0)) // self.stride + 1
        if ceil_mode and (count - 1) * self.stride >= length + self.before:
            count -= 1
        if count < 1:
            raise ValueError(f"a window of {self.span} does not fit in a length of {length}")
        return count

    def views(self, x: Tensor, axis: int, count: int) -> list[Tensor]:
        """Of a padded `x`, what each element of the window meets as it slides."""
        reach, lead = (count - 1) * self.stride + 1, (slice(None),) * axis
        starts = range(0, self.span, self.dilation)
        return [x[(*lead, slice(start, start + reach, self.stride))] for start in starts]


def windows_over(
    x: Tensor,
    kernel: Sequence[int],
    strides: list[int] | None,
    dilations: list[int] | None,
    pads: list[int] | None,
    auto_pad: AutoPad = "NOTSET",
) -> list[Window]:
    rank = x.ndim - 2
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    pads = pads or [0] * (2 * rank)
    settings = kernel, strides, dilations, pads[:rank], pads[rank:]
    if rank < 1 or any(len(each) != rank for each in settings):
        raise ValueError(f"a window of {list(kernel)} does not have the axes of shape {x.shape}")
    if min(*kernel, *strides, *dilations) < 1 or min(pads) < 0:
        raise ValueError("sizes, strides and dilations must be positive, and pads not negative")
    windows = list(map(Window, *settings))
    for axis, window in enumerate(windows if auto_pad != "NOTSET" else ()):
        same = max(window.span - 1 - (x.shape[axis + 2] - 1) % window.stride, 0)
        windows[axis] = window.with_padding(0 if auto_pad == "VALID" else same, auto_pad)
    return windows


def as_2d(windows: list[Window]) -> list[Window]:
    """For a signal that is seen as an image of one row."""
    return [Window(1, 1, 1, 0, 0), *windows][-2:]
