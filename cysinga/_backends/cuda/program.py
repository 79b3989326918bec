"""A recording as a GPU runs it: CUDA graphs, with the calls to Python between them.

A graph freezes every address, while each replay has other arguments and fresh results. So the
program works on copies of those in its arena: one launch brings them in, and one takes them out.
"""

import itertools
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from cysinga._backends.cuda.bridge import ProgramBridge
from cysinga._backends.cuda.driver import Driver
from cysinga._backends.cuda.kernels.spans import SpanCopier
from cysinga._backends.cuda.launcher import Plan, View, aligned
from cysinga._core import Device, Tensor, empty
from cysinga._engine.observer import unobserved
from cysinga._graph.nodes import Buffer, BufferView, Node

Stopwatch = Callable[[Node, float, float], None]


def views_of(outputs: Sequence[Any], inputs: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """Tensors or BufferViews as a planner sees them. Their slots are their positions."""
    views = [*outputs, *inputs]
    for slot, x in enumerate(views):
        if isinstance(x, Tensor | BufferView):
            strides = x._strides if isinstance(x, Tensor) else x.strides
            views[slot] = View(slot, 0, x.shape, strides, x.dtype)
    return views[: len(outputs)], views[len(outputs) :]


def plan_node(node: Node) -> Plan:
    views = views_of(node.outputs, node.inputs)
    plan = Plan(node.kernel, *views, node.ints, node.reals, node.chain)
    plan.fault = node.fault
    return plan


class Arena:
    """The memory that a GPU's programs take turns with. It goes when the last of them does."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._memory: Tensor | None = None
        self.has_warned = False

    def take(self, size: int) -> Tensor:
        """While it is taken, a program that runs within another gets other memory."""
        memory, self._memory = self._memory, None
        if memory is None or memory.size < size:
            del memory
            with unobserved():
                memory = empty(size, "uint8", self._device)
        return memory

    def give_back(self, memory: Tensor) -> None:
        self._memory = memory


class CudaProgram(ProgramBridge):
    def __init__(
        self,
        driver: Driver,
        nodes: Sequence[Node],
        addresses: dict[Any, tuple[int, int]],
        arena: Arena,
        temporary_bytes: int,
    ) -> None:
        outside = {buffer: slot for buffer, (slot, _) in addresses.items() if slot}
        super().__init__(1 + len(outside))
        self._driver, self._nodes, self._arena = driver, nodes, arena
        self._plans = {node: plan_node(node) for node in nodes if not node.host}
        self._can_fault = any(node.fault for node in nodes)
        self._addresses, self._size = dict(addresses), aligned(temporary_bytes)
        self._steady = [slot for b, slot in outside.items() if b.role in ("fixed", "constant")]

        written = {buffer for node in nodes for buffer in node.written()}
        incoming, outgoing = [], []
        for buffer, (low, high) in _extents(nodes).items():
            if buffer.role in ("given", "result"):
                span = outside[buffer], low, self._size, high - low
                incoming += [span] * (buffer.role == "given")
                outgoing += [span] * (buffer in written)
                self._addresses[buffer] = 0, self._size - low
                self._size += aligned(high - low)
        self._bring_in = SpanCopier(incoming, inward=True)
        self._take_out = SpanCopier(outgoing, inward=False)

        self._ran_at: list[int] | None = None
        self._stages: list[Callable[[], object]] | None = None
        self._can_capture = True

    def _run(self, slots: list[int], stopwatch: Stopwatch | None) -> None:
        with self._driver:
            memory = self._arena.take(self._size)
            try:
                slots[0] = memory._address
                self._bring_in(self._driver, slots)
                self._run_nodes(slots, stopwatch)
                self._take_out(self._driver, slots)
            finally:
                self._driver.may_have_faulted |= self._can_fault
                self._arena.give_back(memory)

    def _run_nodes(self, slots: list[int], stopwatch: Stopwatch | None) -> None:
        # The first run at these addresses loads the kernels, which must not happen in a capture.
        addresses = [slots[0], *[slots[slot] for slot in self._steady]]
        if addresses != self._ran_at or stopwatch is not None:
            self._ran_at = self._stages = None
            self._launch_each(self._nodes, slots, stopwatch)
            self._ran_at = addresses
            return
        if self._stages is None:
            self._stages = self._captured(slots)
        for stage in self._stages:
            stage()

    def _captured(self, slots: list[int]) -> list[Callable[[], object]]:
        stages: list[Callable[[], object]] = []
        for on_host, run in itertools.groupby(self._nodes, lambda node: node.host is not None):
            if on_host:
                stages += [node.host for node in run if node.host]
            else:
                bound = [(self._plans[node], self._addresses_of(node, slots)) for node in run]
                stages.append(self._graph_of(bound))
        return stages

    def _graph_of(self, bound: list[tuple[Plan, list[int]]]) -> Callable[[], None]:
        driver = self._driver  # not self, which would then be part of a cycle

        def work() -> None:
            for plan, addresses in bound:
                plan.run(driver, addresses)

        if self._can_capture:
            try:
                return driver.capture(work)
            except RuntimeError as error:
                self._can_capture = False
                if not self._arena.has_warned:
                    self._arena.has_warned = True
                    message = f"cuda: replaying launch by launch, as capture failed: {error}"
                    warnings.warn(message, RuntimeWarning, stacklevel=2)
        return work

    def _launch_each(
        self, nodes: Sequence[Node], slots: list[int], stopwatch: Stopwatch | None
    ) -> None:
        driver = self._driver
        for node in nodes:
            if node.host:
                node.host()
                continue
            if stopwatch is not None:
                driver.synchronize()
            started = time.perf_counter()
            self._plans[node].run(driver, self._addresses_of(node, slots))
            if stopwatch is not None:
                driver.synchronize()
                stopwatch(node, started, time.perf_counter())

    def _addresses_of(self, node: Node, slots: list[int]) -> list[int]:
        def address(operand: object) -> int:
            if not isinstance(operand, BufferView) or operand.buffer is None:
                return 0
            slot, start = self._addresses[operand.buffer]
            return int(slots[slot] + start + operand.offset)

        workspace = slots[0] + self._addresses[node][1]
        return [*map(address, node.outputs + node.inputs), self._driver.faults.ptr, workspace]


def _extents(nodes: Sequence[Node]) -> dict[Buffer, tuple[int, int]]:
    """The range of bytes that the nodes reach in each buffer."""
    extents: dict[Buffer, tuple[int, int]] = {}
    for node in nodes:
        for x in node.outputs + node.inputs:
            if not isinstance(x, BufferView) or x.buffer is None:
                continue
            size = x.dtype.itemsize
            reaches = [
                (n - 1) * stride * size for n, stride in zip(x.shape, x.strides, strict=True)
            ]
            low = x.offset + sum(reach for reach in reaches if reach < 0)
            high = x.offset + sum(reach for reach in reaches if reach > 0) + size
            if x.nbytes:
                known = extents.get(x.buffer, (low, high))
                extents[x.buffer] = min(low, known[0]), max(high, known[1])
    return extents
