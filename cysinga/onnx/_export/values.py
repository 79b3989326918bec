"""The graph that a trace builds: ONNX operators, linked by their inputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from cysinga._core import compute_dtype, is_float
from cysinga._ops.arguments import Shape, bool_, int32, int64

OPSET = 18
FAR = 2**63 - 1  # as a bound of Slice: to the end


class ExportError(ValueError):
    """The model does something that an ONNX graph cannot repeat."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"export: {reason}")


class Value:
    """The result of one operator. Those in lower case are not ONNX's:

    - ``input``, ``state``: the graph's input, or a parameter or buffer, of some `name`.
    - ``literal``: the numbers in `array`, which may differ with the batch size.
    - ``part``: the output at some `place` of an operator that has several.
    - ``refused``: has no ONNX form for some `reason`. It is an error only if an output needs it.
    """

    __array_ufunc__ = None  # so that NumPy's scalars leave the operators to this class

    def __init__(
        self, op: str, inputs: Sequence[Value | None], dtype: DTypeLike, **attributes: Any
    ) -> None:
        self.op, self.inputs, self.attributes = op, tuple(inputs), attributes
        self.dtype: np.dtype[Any] = np.dtype(dtype)
        self.varies: bool = op == "input" or any(x.varies for x in inputs if x is not None)
        self.learnt: bool = op == "state" or any(x.learnt for x in inputs if x is not None)
        self.outputs = 1
        self.scope = ""  # the layer that computed it
        # Known once a tensor has held this value. The array is kept only for constants.
        self.known_shape: Shape | None = None
        self.array: NDArray[Any] | None = None

    @property
    def shape(self) -> Shape:
        assert self.known_shape is not None
        return self.known_shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_float(self) -> bool:
        return is_float(self.dtype)

    # fmt: off
    def __add__(self, other: Operand) -> Value: return apply("Add", self, other)
    def __radd__(self, other: float) -> Value: return apply("Add", self, other)
    def __sub__(self, other: Operand) -> Value: return apply("Sub", self, other)
    def __rsub__(self, other: float) -> Value: return apply("Sub", other, self)
    def __mul__(self, other: Operand) -> Value: return apply("Mul", self, other)
    def __rmul__(self, other: float) -> Value: return apply("Mul", self, other)
    def __truediv__(self, other: Operand) -> Value: return apply("Div", self, other)
    def __rtruediv__(self, other: float) -> Value: return apply("Div", other, self)
    def __and__(self, other: Value) -> Value: return apply("And", self, other)
    def __or__(self, other: Value) -> Value: return apply("Or", self, other)
    def __xor__(self, other: Value) -> Value: return apply("Xor", self, other)
    def __lt__(self, other: Operand) -> Value: return predicate("Less", self, other)
    def __le__(self, other: Operand) -> Value: return predicate("LessOrEqual", self, other)
    def __gt__(self, other: Operand) -> Value: return predicate("Greater", self, other)
    def __ge__(self, other: Operand) -> Value: return predicate("GreaterOrEqual", self, other)
    def __neg__(self) -> Value: return apply("Neg", self)
    def __abs__(self) -> Value: return apply("Abs", self)
    def __invert__(self) -> Value: return apply("Not", self)
    # fmt: on


Operand = Value | float


def literal(numbers: ArrayLike, dtype: DTypeLike | None = None) -> Value:
    with np.errstate(over="ignore"):
        array = np.asarray(numbers, dtype)
    value = Value("literal", (), array.dtype)
    value.known_shape, value.array = array.shape, array
    return value


def ints(numbers: ArrayLike) -> Value:
    return literal(numbers, int64)


def number_in(x: Value) -> Any:
    """The Python number that `x` is, or else None."""
    return x.array.item() if x.op == "literal" and x.array is not None and not x.ndim else None


def refused(reason: str, dtype: DTypeLike, *inputs: Value) -> Value:
    return Value("refused", inputs, dtype, reason=reason)


def apply(op: str, *inputs: Operand | None, **attributes: Any) -> Value:
    """The result, and each input that is a number, has the dtype of the first other input."""
    dtype = next(x.dtype for x in inputs if isinstance(x, Value))
    values = [x if isinstance(x, Value | None) else literal(x, dtype) for x in inputs]
    return Value(op, values, dtype, **attributes)


def parts(node: Value, *dtypes: DTypeLike) -> list[Value]:
    """The outputs of an operator that has several."""
    node.outputs = len(dtypes)
    return [Value("part", (node,), dtype, place=place) for place, dtype in enumerate(dtypes)]


def predicate(op: str, *inputs: Operand) -> Value:
    return Value(op, apply(op, *inputs).inputs, bool_)


def equal(a: Value, b: Operand) -> Value:
    return predicate("Equal", a, b)


def where(condition: Value, a: Operand, b: Operand) -> Value:
    choices = apply("Where", a, b)
    return Value("Where", (condition, *choices.inputs), choices.dtype)


def cast(x: Value, dtype: DTypeLike) -> Value:
    if x.dtype == dtype:
        return x
    if x.op == "literal" and x.array is not None and np.can_cast(x.dtype, dtype, "same_kind"):
        return literal(x.array, dtype)
    if x.op == "Cast" and (before := x.inputs[0]) is not None:
        widens = before.dtype.kind == x.dtype.kind and before.dtype.itemsize < x.dtype.itemsize
        if widens or before.dtype == bool_:
            return cast(before, dtype)
    result = Value("Cast", (x,), dtype, to=np.dtype(dtype))
    result.known_shape = x.known_shape
    return result


def computable(x: Value) -> Value:
    """Runtimes do little arithmetic on bools and bytes."""
    return cast(x, int32) if x.dtype.itemsize == 1 else x


def upcast(x: Value) -> Value:
    return cast(x, compute_dtype(x.dtype))


def _shaped(result: Value, shape: Sequence[int]) -> Value:
    result.known_shape = tuple(shape)
    return result


def reshape(x: Value, shape: Sequence[int]) -> Value:
    while x.op == "Reshape" and x.inputs[0] is not None:
        x = x.inputs[0]
    options = {"allowzero": 1} if 0 in shape else {}
    return _shaped(apply("Reshape", x, ints(shape), **options), shape)


def expand(x: Value, shape: Sequence[int]) -> Value:
    if 0 in shape:  # ONNX Runtime takes an Expand from 1 to 0 to do nothing
        return reshape(literal((), x.dtype), shape)
    return _shaped(apply("Expand", x, ints(shape)), shape)


def transpose(x: Value, order: Sequence[int]) -> Value:
    if x.op == "Transpose" and x.inputs[0] is not None:
        x, order = x.inputs[0], [x.attributes["perm"][axis] for axis in order]
    return x if list(order) == sorted(order) else apply("Transpose", x, perm=list(order))


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def sliced(x: Value, ranges: dict[int, slice]) -> Value:
    """Python's slices, by axis."""
    rows = []
    for axis, part in ranges.items():
        step = part.step or 1
        first, last = (0, FAR) if step > 0 else (FAR, -FAR)
        bounds = (
            first if part.start is None else part.start,
            last if part.stop is None else part.stop,
        )
        if (*bounds, step) != (0, FAR, 1):
            rows.append([max(-FAR, min(n, FAR)) for n in (*bounds, axis, step)])
    return apply("Slice", x, *map(ints, zip(*rows, strict=True))) if rows else x


def concatenate(values: Sequence[Value], axis: int) -> Value:
    return values[0] if len(values) == 1 else apply("Concat", *values, axis=axis)


def count_up(count: int) -> Value:
    return _shaped(apply("Range", ints(0), count, 1), (count,))


def reduce(op: str, x: Value, axes: Sequence[int], keepdims: bool = True) -> Value:
    return apply(op, x, ints(axes), keepdims=int(keepdims)) if axes else x
