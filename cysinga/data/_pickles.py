"""Reading pickles that hold arrays and plain data. Nothing that a file names is ever run."""

import io
import math
import operator
import pickle
import pickletools
from typing import Any

import numpy as np
from numpy.typing import NDArray


def unpickle_arrays(content: bytes) -> dict[str, Any]:
    """A pickled dict, from Python 2 or 3, with text keys."""
    try:
        _check_claims(content)
        found = _Unpickler(io.BytesIO(content), encoding="bytes").load()
        return {_text(key): _resolved(value) for key, value in found.items()}
    except MemoryError:
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise ValueError(f"it is damaged, or not a pickle of arrays ({error})") from None


def _check_claims(content: bytes) -> None:
    """The unpickler would allocate whatever a length or a memo index claims."""
    stack: list[int] = []
    memo: dict[int, int] = {}
    for code, argument, _ in pickletools.genops(content):
        if code.name in ("PUT", "LONG_BINPUT", "FRAME") and (argument or 0) > len(content):
            raise ValueError("it claims more than it holds")
        if _weigh(code, argument, stack, memo) > 8 * len(content):
            raise ValueError("its tuples are nested too deeply")


def _weigh(code: pickletools.OpcodeInfo, index: Any, stack: list[int], memo: dict[int, int]) -> int:
    """Follow one instruction, with weights for objects and 0 for a mark, and give its result's.

    A tuple weighs twice its contents, since hashing one that is deep crashes, or never ends.
    """
    if code.name.endswith(("PUT", "MEMOIZE")):
        memo[len(memo) if index is None else index] = stack[-1]
        return 0
    before, start = code.stack_before, len(stack) - len(code.stack_before)
    if pickletools.markobject in before:
        start = next(place for place in reversed(range(len(stack))) if not stack[place])
        start -= before.index(pickletools.markobject)
    taken, stack[start:] = stack[start:], []
    if code.name.endswith("GET"):
        weight = memo[index]
    elif code.name.startswith("TUPLE"):
        weight = 1 + 2 * sum(taken)
    else:  # the result may be the first operand itself
        weight = 0 if code.name == "MARK" else max([1, *taken[:1]])
    stack += [weight] * len(code.stack_after)
    return weight


def _text(value: Any) -> Any:
    return value.decode() if isinstance(value, bytes) else value


class _Call:
    """Stands in for NumPy's constructors, and keeps what they would have been given."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments
        self.state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Dtype(_Call):
    def build(self) -> np.dtype[Any]:
        dtype: np.dtype[Any] = np.dtype(str.strip(_text(self.arguments[0])))
        if dtype.kind not in "biuf":
            raise ValueError(f"it holds an array of {dtype}")
        return dtype.newbyteorder(_text(self.state[1]))


class _Array(_Call):
    def build(self) -> NDArray[Any]:
        _, shape, dtype, fortran, content = self.state
        return _array(content, dtype, shape, "F" if fortran else "C")


class _Buffer(_Call):
    def build(self) -> NDArray[Any]:
        return _array(*self.arguments[:4])


class _Scalar(_Call):
    def build(self) -> Any:
        return _array(self.arguments[1], self.arguments[0], (), "C").item()


def _array(content: bytes, dtype: _Dtype, shape: tuple[int, ...], order: Any) -> NDArray[Any]:
    built, shape = dtype.build(), tuple(map(operator.index, shape))
    if len(content) != math.prod(shape) * built.itemsize:
        raise ValueError(f"an array of shape {shape} has {len(content)} bytes")
    return np.frombuffer(content, built).reshape(shape, order=order)


def _resolved(value: Any) -> Any:
    def one(item: Any) -> Any:
        return item.build() if isinstance(item, _Array | _Buffer | _Scalar) else item

    return [one(item) for item in value] if isinstance(value, list | tuple) else one(value)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # New objects each time, as a pickle can set the attributes of what it is handed.
        if (module, name) == ("_codecs", "encode"):  # how Python 3 writes bytes for Python 2
            return lambda text, _: str.encode(text, "latin-1")
        if module.partition(".")[0] == "numpy" and name in _STAND_INS:
            return lambda *arguments: _STAND_INS[name](*arguments)
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, which could run code")


_STAND_INS = {
    "_reconstruct": _Array,
    "_frombuffer": _Buffer,
    "dtype": _Dtype,
    "ndarray": _Call,
    "scalar": _Scalar,
}
