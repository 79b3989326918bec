"""The one way to a kernel: a plan of calls whose arguments are checked against its declaration.

CuPy checks neither the number of arguments nor their types. A plan depends on the operands' shapes,
strides and dtypes but not on their addresses, so it is made once and run many times.
"""

import itertools
import math
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from cysinga._backends.cuda.driver import Driver
from cysinga._backends.cuda.source import DType, Kernel, Parameter
from cysinga._graph.schemas import CLAMP, SCHEMAS

# The addresses that a plan runs with are those of the operands, and then these.
FAULTS, WORKSPACE = -2, -1
ALIGNMENT = 256
REALS = np.dtype("float32"), np.dtype("float64")  # the floats that kernels compute in
HALVES = np.dtype("float16"), np.dtype("bfloat16")
FLOATS = *REALS, *HALVES
MOST_BLOCKS = (2**31 - 1, 65535, 65535)
ENOUGH_BLOCKS = 8192  # to fill any GPU. Grid-stride loops do the rest

Action = Callable[[Driver, Sequence[int]], None]
_Planner = TypeVar("_Planner", bound=Callable[..., None])

PLANNERS: dict[str, tuple[Callable[..., None], str, Sequence[DType]]] = {}
BY_TICKET: weakref.WeakValueDictionary[int, "Plan"] = weakref.WeakValueDictionary()
_tickets = itertools.count(1)


class View(NamedTuple):
    """A tensor as a planner sees it. Its first element is `offset` bytes past an address."""

    slot: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    dtype: DType
    skew: int = 0  # the address, modulo 16

    @property
    def is_aligned(self) -> bool:
        return (self.skew + self.offset) % 16 == 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def shifted(self, elements: int) -> "View":
        return self._replace(offset=self.offset + elements * self.dtype.itemsize)


class Options(NamedTuple):
    """What a plan depends on besides its launch."""

    precision: str = "highest"
    has_tensor_cores: bool = False
    shared_bytes: int = 48 << 10  # the most that a block can have


class Launch(NamedTuple):
    """Operands are Views, numbers or None."""

    name: str
    outputs: Sequence[Any]
    inputs: Sequence[Any]
    ints: Sequence[int] = ()
    reals: Sequence[float] = ()
    chain: Sequence[tuple[str, tuple[int, ...]]] = ()


class DeclinedError(TypeError):
    """No kernel takes these operands."""


def declined(name: str, operands: Sequence[Any]) -> DeclinedError:
    given = ", ".join(x.dtype.name for x in operands if isinstance(x, View))
    return DeclinedError(f"{name}: the GPU has no kernel for operands of {given}")


def planner(
    *names: str, signature: str = "", dtypes: Sequence[DType] = REALS
) -> Callable[[_Planner], _Planner]:
    """Register ``function(plan, *outputs, *inputs)``. Operands are Views, numbers or None.

    The signature is written as in the CPU's kernel.h, and `dtypes` are those that T may be. An
    "a" stands for an activation, which is a T or, like all the others, has 16 bits.
    """

    def register(function: _Planner) -> _Planner:
        PLANNERS.update(dict.fromkeys(names, (function, signature, dtypes)))
        return function

    return register


def _takes_dtypes(signature: str, dtypes: Sequence[DType], operands: Sequence[Any]) -> bool:
    letters, rest_are_any, _ = signature.partition("*")
    pairs = zip(operands, letters if rest_are_any else letters + "T" * len(operands), strict=False)
    given = [(x.dtype, letter) for x, letter in pairs if isinstance(x, View)]
    activation = next((dtype for dtype, letter in given if letter == "a"), None)
    own = REALS[0] if operands[0].dtype in HALVES and activation in HALVES else operands[0].dtype
    own = own if own in dtypes else dtypes[0]
    wanted = {
        "T": own,
        "a": activation if own == REALS[0] and activation in HALVES else own,
        "i": f"i{own.itemsize}",
        "b": "bool",
        "l": "int64",
        "d": "float64",
    }
    return all(dtype == wanted[letter] for dtype, letter in given)


class Plan:
    """What the GPU does for one launch of the core, and for any that fusion has made follow it."""

    faults = View(FAULTS, 0, (2,), (1,), np.dtype("int64"))
    epilogue: tuple[Any, ...] = None, False, None  # addend, relu and mask, as kernels take them

    def __init__(self, launch: Launch, options: Options, followers: Sequence[Launch] = ()) -> None:
        name, outputs, inputs, ints, self.reals, self.chain = launch
        self.name, self.ints = name, tuple(map(int, ints))
        self.options, self.followers = options, followers
        self.actions: list[Action] = []
        self.workspace = 0
        self.fault: Callable[[int], Exception] | None = None
        self._outputs, self._ticket = sum(len(each.outputs) for each in (launch, *followers)), 0
        if name not in PLANNERS:
            raise DeclinedError(f"{name}: the GPU has no such kernel")
        if not any(output is not None and output.size for output in outputs):
            return
        (function, signature, dtypes), operands = PLANNERS[name], (*outputs, *inputs)
        if not _takes_dtypes(signature, dtypes, operands):
            raise declined(name, operands)
        if (schema := SCHEMAS.get(name)) and len(inputs) == schema.inputs.index("mask") + 1:
            named, inputs = schema.bind(inputs, self.ints), inputs[: schema.own_inputs]
            if named["relu"] == CLAMP:
                raise DeclinedError(f"{name}: the GPU has no epilogue that clamps")
            self.epilogue = named["addend"], named["relu"], named["mask"]
        function(self, *outputs, *inputs)

    @property
    def ticket(self) -> int:
        """With `faults`, what a kernel needs in order to `report` a value that it cannot use."""
        if not self._ticket:
            self._ticket = next(_tickets)
            BY_TICKET[self._ticket] = self
        return self._ticket

    def scratch(self, shape: int | tuple[int, ...], dtype: Any) -> View:
        """Uninitialised row-major memory that lasts while the plan runs."""
        shape = (shape,) if isinstance(shape, int) else shape
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        view = View(WORKSPACE, self.workspace, shape, strides, np.dtype(dtype))
        self.workspace += aligned(view.size * view.dtype.itemsize)
        return view

    def launch(
        self, kernel: Kernel, blocks: int | tuple[int, ...], *arguments: Any, shared: int = 0
    ) -> None:
        """A pointer is a View or None, and a struct a dict. `shared` counts dynamic bytes."""
        call = Call(kernel, (blocks,) if isinstance(blocks, int) else blocks, arguments, shared)
        for parameter, argument in zip(kernel.parameters, arguments, strict=True):
            if isinstance(argument, View) and argument.slot >= self._outputs:
                call.require(parameter.is_const, parameter, "is an input, but could be written")
        if 0 not in call.grid:  # which CuPy would raise to 1
            self.actions.append(call)

    def launch_each(self, kernel: Kernel, count: int, *arguments: Any, layers: int = 1) -> None:
        """For a kernel that goes through `count` items with FOR_EACH, in each layer along z."""
        blocks = min(ceil_div(count, kernel.threads), ENOUGH_BLOCKS)
        self.launch(kernel, (blocks, 1, layers), *arguments)

    def run(self, driver: Driver, addresses: Sequence[int]) -> None:
        for action in self.actions:
            action(driver, addresses)


class Call:
    def __init__(
        self, kernel: Kernel, grid: tuple[int, ...], arguments: Sequence[Any], shared: int = 0
    ) -> None:
        self.kernel, self.grid, self._shared = kernel, grid, shared
        self._tables: list[tuple[Any, Sequence[View | None]]] = []
        if len(arguments) != len(kernel.parameters):
            raise TypeError(
                f"{kernel.name}: it takes {len(kernel.parameters)} arguments, not {len(arguments)}"
            )
        if len(grid) > 3 or not all(0 <= n <= m for n, m in zip(grid, MOST_BLOCKS, strict=False)):
            raise ValueError(f"{kernel.name}: a grid of {grid} blocks is too large for a GPU")
        self.values = list(map(self._cast, kernel.parameters, arguments))
        self._pointers = [(n, x.slot, x.offset) for n, x in enumerate(arguments) if type(x) is View]
        self._function: Callable[..., None] | None = None

    def __call__(self, driver: Driver, addresses: Sequence[int]) -> None:
        if self._function is None:
            self._function = driver.function(self.kernel.source, self.kernel.name, self._shared)
        values = self.values.copy()
        for place, slot, offset in self._pointers:
            values[place] = addresses[slot] + offset  # CuPy passes an int as 8 bytes
        for table, views in self._tables:
            table[:] = [0 if x is None else addresses[x.slot] + x.offset for x in views]
        self._function(self.grid, (self.kernel.threads,), tuple(values), shared_mem=self._shared)

    def require(self, holds: bool, parameter: Parameter, otherwise: str) -> None:
        if not holds:
            raise TypeError(f"{self.kernel.name}: {parameter.name} {otherwise}")

    def _cast(self, parameter: Parameter, argument: Any) -> Any:
        dtype = parameter.dtype
        if parameter.is_pointer:
            if argument is not None:
                self.require(type(argument) is View, parameter, f"is a pointer, not {argument!r}")
                fits = dtype is None or dtype == argument.dtype
                self.require(fits, parameter, f"points to {dtype}, not {argument.dtype}")
            return 0
        assert dtype is not None
        value = np.zeros(1, dtype)
        if "addresses" in (dtype.names or ()):
            views, argument = argument["addresses"], argument | {"addresses": []}
            self._tables.append((value["addresses"][0].reshape(-1)[: len(views)], views))
        try:
            with np.errstate(over="ignore"):  # a float beyond its type becomes infinite
                value[0] = _checked(dtype, argument)
        except OverflowError as error:
            raise ValueError(
                f"{self.kernel.name}: too large for the GPU's kernel: {error}"
            ) from None
        except TypeError as error:
            raise TypeError(f"{self.kernel.name}: {parameter.name}: {error}") from None
        # CuPy would list a struct's fields at each launch.
        return value.view(f"V{dtype.itemsize}") if dtype.names else value[0]


def _checked(dtype: DType, value: Any) -> Any:
    """The value as NumPy can assign it, with no silent wrapping. Short arrays end in zeros."""
    if dtype.subdtype is not None:
        item, shape = dtype.subdtype
        item = np.dtype((item, shape[1:])) if shape[1:] else item
        if len(value) > shape[0]:
            raise TypeError(f"{len(value)} values do not fit an array of {shape[0]}")
        array = np.zeros(shape, dtype.base)
        for place, each in enumerate(value):
            array[place] = _checked(item, each)
        return array
    if dtype.names:
        if not isinstance(value, dict) or value.keys() != set(dtype.names):
            raise TypeError(f"expected a dict of {', '.join(dtype.names)}")
        return tuple([_checked(dtype[name], value[name]) for name in dtype.names])
    if dtype.kind == "f":
        return np.int64(value).astype(dtype) if type(value) is int else float(value)
    number, bits = operator.index(value), 1 if dtype.kind == "b" else 8 * dtype.itemsize
    if not 0 <= number + (2 ** (bits - 1) if dtype.kind == "i" else 0) < 2**bits:
        raise OverflowError(f"{number} does not fit {dtype}")
    return number


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def aligned(nbytes: int) -> int:
    return ceil_div(nbytes, ALIGNMENT) * ALIGNMENT
