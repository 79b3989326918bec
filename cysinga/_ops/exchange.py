"""Getting values in and out: NumPy, Python's numbers, pickle and printing."""

import copyreg
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from cysinga._core import DTYPES, Device, Tensor, bind, copy_of, empty, host_device, launch
from cysinga._engine.observer import graph_break, host_read
from cysinga._engine.op import primitive
from cysinga._ops import host, transfers  # noqa: F401
from cysinga._ops.arguments import (
    DType,
    Operand,
    bfloat16,
    float16,
    float32,
    method,
    require_tensor,
)

# The ufunc behind each of an array's operators, and the tensor's method that answers it.
_REFLECTED = {
    np.add: "radd", np.subtract: "rsub", np.multiply: "rmul", np.divide: "rtruediv",
    np.floor_divide: "rfloordiv", np.remainder: "rmod", np.divmod: "rdivmod", np.power: "rpow",
    np.matmul: "rmatmul", np.bitwise_and: "rand", np.bitwise_or: "ror", np.bitwise_xor: "rxor",
    np.left_shift: "rlshift", np.right_shift: "rrshift", np.equal: "eq", np.not_equal: "ne",
    np.less: "gt", np.less_equal: "ge", np.greater: "lt", np.greater_equal: "le",
}  # fmt: skip


@primitive("from_numpy")
def from_host(array: np.ndarray[Any, Any], device: Device | None) -> Tensor:
    graph_break("makes a tensor from an array or a list")
    result = empty(array.shape, array.dtype, device)
    launch("copy", (result,), (host.borrow(array),))
    return result


@primitive("to_numpy")
def read_on_host(x: Tensor) -> np.ndarray[Any, Any]:
    host_read()
    array = np.empty(x.shape, x.dtype)
    launch("copy", (host.borrow(array),), (x,))
    return array


def from_numpy(
    array: ArrayLike, device: Device | None = None, requires_grad: bool = False
) -> Tensor:
    """A row-major copy of an array, of any strides and byte order, that keeps its dtype.

    Example:
        >>> tensor.from_numpy(np.eye(2, dtype=np.float32))
        Tensor([[1., 0.],
                [0., 1.]], dtype=float32)
    """
    if type(array) is not np.ndarray and np.ma.is_masked(array):
        raise TypeError("from_numpy: a tensor has no mask; choose a value with array.filled()")
    array = np.asarray(array)
    if not (array.dtype.isnative and array.flags.aligned):
        array = array.astype(array.dtype.newbyteorder("="))
    if array.dtype not in DTYPES:
        raise TypeError(
            f"from_numpy: dtype {array.dtype} is not one of {', '.join(map(str, DTYPES))}; "
            "convert it with astype"
        )
    result = from_host(array, device)
    result.requires_grad = requires_grad
    return result


def to_numpy(x: Tensor) -> np.ndarray[Any, Any]:
    """A row-major copy, as a NumPy array. ``np.asarray(x)`` shares the memory instead.

    Example:
        >>> tensor.to_numpy(tensor.arange(3) * 2)
        array([0, 2, 4])
    """
    require_tensor("to_numpy", x)
    return read_on_host(x)


def as_tensor(
    name: str, value: Operand, device: Device | None = None, floats: DType = float32
) -> Tensor:
    """An operand as a tensor. Python's floats, which have no dtype, become `floats`."""
    if isinstance(value, Tensor):
        return value
    if isinstance(value, np.ndarray | np.generic):
        return from_numpy(value, device)
    if not isinstance(value, int | float | list | tuple | range):
        raise TypeError(
            f"{name}: expected a Tensor, an array or a number, not {type(value).__name__}"
        )
    if _holds_gradients(value):
        raise TypeError(f"{name}: a list of tensors would lose their gradients; use tensor.stack")
    array = np.asarray(value)
    return from_numpy(array.astype(floats) if array.dtype.kind == "f" else array, device)


def _holds_gradients(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(_holds_gradients(part) for part in value if not isinstance(part, int | float))
    return isinstance(value, Tensor) and value.requires_grad


@method
def item(x: Tensor) -> Any:
    """The one element, as a Python number."""
    if x.size != 1:
        raise ValueError(f"item: a tensor of shape {x.shape} is not one number")
    return read_on_host(x).item()


@method
def tolist(x: Tensor) -> Any:
    """The elements, as nested lists of Python numbers."""
    return to_numpy(x).tolist()


def _truth(x: Tensor) -> bool:
    if x.size != 1:
        raise ValueError(f"bool: a tensor of shape {x.shape} is ambiguous; use any() or all()")
    return bool(item(x))


def _index(x: Tensor) -> int:
    if x.ndim or not x._is_integer:
        raise TypeError(f"a {x.dtype} tensor of shape {x.shape} is not an integer")
    return int(item(x))


def _format(x: Tensor, spec: str) -> str:
    if spec and x.size != 1:
        raise TypeError(f"format: a tensor of shape {x.shape} is not one number")
    return format(item(x), spec) if spec or not x.ndim else repr(x)


def _repr(x: Tensor) -> str:
    prefix, on_host = f"{type(x).__name__}(", x.device is host_device()
    parts = [
        np.array2string(np.asarray(x) if on_host else to_numpy(x), separator=", ", prefix=prefix)
    ]
    if x.size == 0 or x.size > np.get_printoptions()["threshold"]:
        parts.append(f"shape={x.shape}")
    parts.append(f"dtype={x.dtype}")
    if not on_host:
        parts.append(f"device={x.device.name}")
    if x.requires_grad:
        parts.append("requires_grad=True")
    return f"{prefix}{', '.join(parts)})"


def _array(x: Tensor, dtype: DTypeLike | None = None, copy: bool | None = None) -> Any:
    if x.device is not host_device():
        raise TypeError(f"NumPy cannot share a tensor on {x.device.name}; use tensor.to_numpy")
    shared = _shared_bfloat16(x) if x.dtype is bfloat16 else np.asarray(memoryview(x))
    if copy is False and dtype is not None and np.dtype(dtype) != x.dtype:
        raise ValueError(f"__array__: {x.dtype} cannot become {np.dtype(dtype)} without a copy")
    return shared.astype(dtype or x.dtype, copy=bool(copy))


def _shared_bfloat16(x: Tensor) -> np.ndarray[Any, Any]:
    """The buffer protocol has no format for it."""
    bits = x._memory._tensor(float16, x.shape, x._strides, x._offset * x.dtype.itemsize)
    shared = memoryview(bits)
    return np.asarray(shared.toreadonly() if host.is_read_only(x) else shared).view(bfloat16)


def _array_function(
    _: Tensor, function: Callable[..., Any], types: Any, args: Any, kwargs: Any
) -> Any:
    """NumPy's functions see tensors as arrays. Otherwise np.sum(x) would call our x.sum."""
    return _call_on_arrays(getattr(function, "_implementation", function), args, kwargs)


def _array_ufunc(_: Tensor, ufunc: np.ufunc, how: str, *args: Any, **kwargs: Any) -> Any:
    """``array + tensor`` gives a tensor, with its gradient. ``array += tensor`` is NumPy's."""
    if how == "__call__" and not kwargs and ufunc in _REFLECTED and not isinstance(args[0], Tensor):
        return getattr(args[1], f"__{_REFLECTED[ufunc]}__")(args[0])
    return _call_on_arrays(getattr(ufunc, how), args, kwargs)


def _call_on_arrays(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    def unwrap(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(map(unwrap, value))
        return np.asarray(value) if isinstance(value, Tensor) else value

    return function(*unwrap(args), **{key: unwrap(value) for key, value in kwargs.items()})


def _reduce(x: Tensor) -> tuple[Any, ...]:
    state = {"values": to_numpy(x), "requires_grad": x.requires_grad, "grad": x.grad}
    state |= {"attributes": getattr(x, "__dict__", None), "device": x.device}
    return copyreg.__newobj__, (type(x),), state  # type: ignore[attr-defined]


def _set_state(x: Tensor, state: dict[str, Any]) -> None:
    x._take_memory(from_numpy(state["values"], state.get("device")))
    x.requires_grad = state["requires_grad"]
    x.grad = None if state["grad"] is None else copy_of(state["grad"])
    if state["attributes"]:
        vars(x).update(state["attributes"])


bind("__bool__", _truth)
bind("__int__", lambda x: int(item(x)))
bind("__float__", lambda x: float(item(x)))
bind("__index__", _index)
bind("__format__", _format)
bind("__repr__", _repr)
bind("__array__", _array)
bind("__array_function__", _array_function)
bind("__array_ufunc__", _array_ufunc)
bind("__reduce__", _reduce)
bind("__setstate__", _set_state)
