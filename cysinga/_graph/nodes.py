"""A recording as plain data: a list of nodes over views of buffers."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from cysinga._core import Block
from cysinga._engine.observer import Scope
from cysinga._graph.schemas import SCHEMAS

Role = Literal[
    "temporary",  # lives only within the step, in the arena
    "local",  # passes from one follower to the next, a block at a time, and never exists whole
    "result",  # made afresh by each replay, and handed out
    "given",  # an argument or an existing gradient: other memory on each replay
    "fixed",  # the same memory on each replay, such as a parameter
    "constant",  # derived from fixed buffers, and kept until they change
]


@dataclass(eq=False)
class Buffer:
    role: Role
    size: int
    block: Block | None = None


class BufferView(NamedTuple):
    """A tensor's view of a buffer. With no buffer, it only tells a kernel a shape."""

    buffer: Buffer | None
    offset: int  # in bytes
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_whole_temporary(self) -> bool:
        return self.buffer is not None and self.buffer.role == "temporary" and self.is_whole

    @property
    def is_whole(self) -> bool:
        """Whether it covers a buffer, each element once."""
        if self.buffer is None or self.offset:
            return False
        expected = 1
        for stride, length in sorted(self._layout()):
            if stride != expected:
                return False
            expected *= length
        return self.nbytes == self.buffer.size

    @property
    def is_row_major(self) -> bool:
        return self.same_layout(new_view(self.shape, self.dtype))

    def same_layout(self, other: BufferView) -> bool:
        same_kind = self.shape == other.shape and self.dtype is other.dtype
        return same_kind and self._layout() == other._layout()

    def is_same(self, other: object) -> bool:
        return isinstance(other, BufferView) and self[:2] == other[:2] and self.same_layout(other)

    def fresh(self) -> BufferView:
        """A new temporary with the layout of this dense view."""
        return self._replace(buffer=Buffer("temporary", self.nbytes), offset=0)

    def _layout(self) -> list[tuple[int, int]]:
        return [pair for pair in zip(self.strides, self.shape, strict=True) if pair[1] != 1]


def new_view(shape: tuple[int, ...], dtype: np.dtype[Any], role: Role = "temporary") -> BufferView:
    """All of a new buffer, in row-major order."""
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return BufferView(Buffer(role, math.prod(shape) * dtype.itemsize), 0, shape, strides, dtype)


@dataclass(eq=False)
class Node:
    """One launch or, with `host`, a call to Python. Operands are BufferViews, numbers or None."""

    kernel: str
    outputs: list[Any] = field(default_factory=list)
    inputs: list[Any] = field(default_factory=list)
    ints: tuple[int, ...] = ()
    reals: tuple[float, ...] = ()
    fault: Callable[[int], Exception] | None = None
    scope: Scope = field(default_factory=Scope)
    host: Callable[[], object] | None = None
    absorbed: tuple[str, ...] = ()  # the kernels that were fused into this one
    # Of a "chain": rows of the elementwise table, each with the values that it reads. Values are
    # numbered through the inputs, and then through the results of the rows.
    chain: tuple[tuple[str, tuple[int, ...]], ...] = ()
    followers: tuple[Node, ...] = ()  # they run on each block of rows that this one has made

    @property
    def stages(self) -> tuple[Node, ...]:
        """This node by itself, and then its followers."""
        return (replace(self, followers=()), *self.followers) if self.followers else (self,)

    @property
    def arguments(self) -> dict[str, Any]:
        """The inputs and ints by name. Empty unless the kernel's schema names them all."""
        schema = SCHEMAS.get(self.kernel)
        if schema is None or len(self.ints) > len(schema.ints):
            return {}
        is_named = self.absorbed or len(self.inputs) == schema.own_inputs
        return schema.bind(self.inputs, self.ints) if is_named else {}

    def with_arguments(self, **changes: Any) -> Node:
        """A kernel with an epilogue's inputs reads all its ints, so those are filled in."""
        schema, named = SCHEMAS[self.kernel], self.arguments | changes
        changed = [count for count, name in enumerate(schema.inputs, 1) if name in changes]
        inputs = [named[name] for name in schema.inputs[: max([len(self.inputs), *changed])]]
        ints = schema.ints[: None if len(inputs) > schema.own_inputs else len(self.ints)]
        return replace(self, inputs=inputs, ints=tuple(named[name] for name in ints))

    def written(self) -> Iterator[Buffer]:
        return buffers_in([x for node in (self, *self.followers) for x in node.outputs])

    def read(self) -> Iterator[Buffer]:
        return buffers_in([x for node in (self, *self.followers) for x in node.inputs])


def buffers_in(operands: list[Any]) -> Iterator[Buffer]:
    return (x.buffer for x in operands if isinstance(x, BufferView) and x.buffer is not None)


class Uses:
    """Which nodes, by position, read and write each buffer."""

    def __init__(self, nodes: list[Node]) -> None:
        self.readers: dict[Buffer | None, set[int]] = {}
        self.writers: dict[Buffer | None, list[int]] = {}  # in order
        self.host_calls = [position for position, node in enumerate(nodes) if node.host]
        for position, node in enumerate(nodes):
            self.add(position, node)

    def add(self, position: int, node: Node) -> None:
        for buffer in node.read():
            self.readers.setdefault(buffer, set()).add(position)
        for buffer in set(node.written()):
            insort(self.writers.setdefault(buffer, []), position)

    def remove(self, position: int, node: Node) -> None:
        for buffer in node.read():
            self.readers[buffer].discard(position)
        for buffer in set(node.written()):
            del self.writers[buffer][bisect_left(self.writers[buffer], position)]

    def only_writer(self, view: object) -> int | None:
        """The one node that writes this whole temporary, if there is just one."""
        if not isinstance(view, BufferView) or not view.is_whole_temporary:
            return None
        writers = self.writers.get(view.buffer, [])
        return writers[0] if len(writers) == 1 else None

    def unchanged(self, operands: list[Any], start: int, end: int) -> bool:
        """Whether nothing between two positions writes these operands."""
        for buffer in buffers_in(operands):
            host_calls = self.host_calls if buffer.role == "fixed" else []
            for changes in (self.writers.get(buffer, []), host_calls):
                if bisect_right(changes, start) < bisect_left(changes, end):
                    return False
        return True
