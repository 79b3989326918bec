"""Checks and conversions that many operations share. Errors open with the operation's name."""

from collections.abc import Callable, Sequence
from typing import Any, SupportsIndex, TypeAlias, TypeVar

import ml_dtypes
import numpy as np
from numpy.exceptions import AxisError
from numpy.typing import DTypeLike

from cysinga._core import MAX_DIMS, Tensor, as_dtype, bind, is_float
from cysinga._engine.op import autocast_dtype, hinted
from cysinga._utils.validate import SEQUENCES, whole_number, whole_numbers

Shape: TypeAlias = tuple[int, ...]
ShapeLike: TypeAlias = int | Sequence[int]
Axes: TypeAlias = int | Sequence[int] | None
DType: TypeAlias = np.dtype[Any]
Scalar: TypeAlias = bool | int | float | np.generic
Operand: TypeAlias = Tensor | Scalar | np.ndarray[Any, Any] | Sequence[Any]
AnyFunction = TypeVar("AnyFunction", bound=Callable[..., Any])

bool_, uint8, int8, int32, int64 = map(as_dtype, ("bool", "uint8", "int8", "int32", "int64"))
float16, bfloat16, float32, float64 = map(as_dtype, ("float16", "bfloat16", "float32", "float64"))
finfo: Callable[[DTypeLike], Any] = ml_dtypes.finfo  # NumPy's own knows no bfloat16

_ALL_AXES = tuple(tuple(range(ndim)) for ndim in range(MAX_DIMS + 1))


def method(function: AnyFunction) -> AnyFunction:
    """Also make a function a method of Tensor."""
    if function.__annotations__.keys() & {"axis", "start", "k"}:
        function = hinted(function)
    bind(function.__name__, function)
    return function


def float_for(dtype: DType) -> DType:
    """The dtype of a result that has to be a float."""
    return dtype if is_float(dtype) else float32


def bounds(x: Tensor) -> tuple[float, float]:
    """The lowest and the highest value of its dtype."""
    if x._is_integer:
        return np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
    return (-np.inf, np.inf) if x._is_float else (0, 1)


def require_tensor(name: str, value: object, role: str = "the input") -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name}: {role} must be a Tensor, not {type(value).__name__}")


def require_floats(name: str, **tensors: Tensor | None) -> None:
    """The first is a float tensor, and the others, if given, have its dtype.

    Under autocast, its dtype and float32 go together.
    """
    first_role, first = next(iter(tensors.items()))
    require_tensor(name, first, first_role)
    assert first is not None
    if not first._is_float:
        raise TypeError(f"{name}: {first_role} must be a float tensor, not {first.dtype}")
    for role, tensor in tensors.items():
        if tensor is not None:
            require_tensor(name, tensor, role)
            is_same = tensor.dtype is first.dtype
            if not is_same and {tensor.dtype, first.dtype} != {float32, autocast_dtype()}:
                raise TypeError(
                    f"{name}: {role} is {tensor.dtype}, but {first_role} is {first.dtype}"
                )


def one_axis(name: str, axis: SupportsIndex, ndim: int) -> int:
    if isinstance(axis, Tensor) and axis.ndim:
        raise TypeError(f"{name}: axis must be an integer; it comes after the indices and values")
    number = axis if type(axis) is int else whole_number(name, "axis", axis)
    if not -ndim <= number < ndim:
        raise AxisError(number, ndim, name)
    return number % ndim


def some_axes(name: str, axes: Axes, ndim: int) -> tuple[int, ...]:
    """None stands for all of them."""
    if axes is None:
        return _ALL_AXES[ndim]
    if type(axes) is int:
        return (one_axis(name, axes, ndim),)
    listed = axes if isinstance(axes, SEQUENCES) else whole_numbers(name, "axis", axes)
    found = tuple([one_axis(name, axis, ndim) for axis in listed])
    if len(set(found)) != len(found):
        raise ValueError(f"{name}: an axis is repeated in {axes}")
    return found


def broadcast_shapes(name: str, *shapes: Shape, error: type[Exception] = ValueError) -> Shape:
    result = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, length in enumerate(shape, len(result) - len(shape)):
            if length != 1:
                if result[axis] not in (1, length):
                    raise error(f"{name}: shapes {' and '.join(map(str, shapes))} do not broadcast")
                result[axis] = length
    return tuple(result)


def broadcasts_to(shape: Shape, target: Shape) -> bool:
    return len(shape) <= len(target) and all(
        length in (1, wanted) for length, wanted in zip(shape[::-1], target[::-1], strict=False)
    )


def replaced(values: Shape, axis: int, *new: int) -> Shape:
    return (*values[:axis], *new, *values[axis + 1 :])
