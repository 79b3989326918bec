"""Copying: to another dtype, layout or device, and over an existing tensor."""

import numpy as np
from numpy.typing import DTypeLike

from cysinga._core import Device, Tensor, as_dtype, copy_of, empty, empty_like, host_device
from cysinga._engine.autograd import check_writable, copy_into
from cysinga._engine.op import Op
from cysinga._ops.arguments import DType, Operand, broadcasts_to, float64, method, require_tensor
from cysinga._ops.elementwise import fit_number
from cysinga._ops.exchange import as_tensor

COPY = Op("copy_", copy_into, kind="write")


@method
def clone(x: Tensor, device: Device | None = None) -> Tensor:
    """A copy, on `device` if one is given, that gradients flow through."""
    require_tensor("clone", x)
    return COPY(empty_like(x, None, device), x)


@method
def as_type(x: Tensor, dtype: DTypeLike) -> Tensor:
    """The values in another dtype, or `x` itself if it has that one.

    A float becomes an integer by dropping its fraction. NaN gives 0, and a float beyond the range
    of int32 or int64 the nearest end of it.

    Example:
        >>> tensor.from_numpy([1.9, -1.9]).as_type(tensor.int32).tolist()
        [1, -1]
    """
    require_tensor("as_type", x)
    dtype = as_dtype(dtype)
    return x if dtype is x.dtype else COPY(empty_like(x, dtype), x)


@method
def contiguous(x: Tensor) -> Tensor:
    """The values in row-major order with no gaps: `x` itself, or else a copy."""
    require_tensor("contiguous", x)
    return x if x.is_contiguous() else COPY(empty(x.shape, x.dtype, x.device), x)


def channels_last(x: Tensor) -> Tensor:
    """The values, dense and with axis 1 innermost: `x` itself, or else a copy."""
    if x._is_channels_last:
        return x
    return COPY(empty(x.shape, x.dtype, x.device, channels_last=True), x)


@method
def to_device(x: Tensor, device: Device) -> Tensor:
    """Move `x` and its ``grad`` to a new Block on `device`, and return `x`. Other views stay."""
    if not isinstance(device, Device):
        raise TypeError(f"to_device: expected a device from cysinga.device, not {device!r}")
    if x._has_history:
        raise ValueError("to_device: this tensor has a recorded history; use clone(device)")
    if device is not x.device:
        gradient = None if x.grad is None else copy_of(x.grad, None, device)
        x._take_memory(copy_of(x, None, device))
        x.grad = gradient
    return x


@method
def to_host(x: Tensor) -> Tensor:
    """Move `x` to the CPU, as `to_device` does."""
    return to_device(x, host_device())


def as_value(name: str, value: Operand, dtype: DType, device: Device) -> Tensor | int | float:
    """Something to store in a tensor of `dtype`, as a launch takes it."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, int | float):
        return fit_number(name, value, dtype)
    source = as_tensor(name, value, device, float64)
    if isinstance(value, list | tuple | range) and source.size:  # Python's numbers never wrap
        numbers = np.asarray(value)
        for end in (numbers.min(), numbers.max()):
            fit_number(name, end.item(), dtype)
    return source


def assign(name: str, target: Tensor, value: Operand, *, initializing: bool = False) -> Tensor:
    """Overwrite `target` with `value`, broadcast and converted, and record that for backward."""
    check_writable(name, target, initializing=initializing)
    source = as_value(name, value, target.dtype, target.device)
    if isinstance(source, Tensor):
        source = without_leading_ones(name, source, target.shape)
        if source._overlaps(target):
            source = clone(source)
    return COPY(target, source)


def without_leading_ones(name: str, source: Tensor, shape: tuple[int, ...]) -> Tensor:
    """`source` as something that broadcasts to `shape`. As in NumPy, extra unit axes go."""
    if source.shape == shape:
        return source
    extra = max(0, source.ndim - len(shape))
    if any(n != 1 for n in source.shape[:extra]) or not broadcasts_to(source.shape[extra:], shape):
        raise ValueError(
            f"{name}: values of shape {source.shape} do not fit a place of shape {shape}"
        )
    return source[(0,) * extra] if extra else source


@method
def set_value(x: Tensor, value: Operand) -> Tensor:
    """Fill `x` with `value`, and return `x`. It is allowed on parameters."""
    require_tensor("set_value", x)
    return assign("set_value", x, value, initializing=True)
