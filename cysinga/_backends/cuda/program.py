"""A recording as a GPU runs it: CUDA graphs, with the calls to Python between them.

A graph freezes every address, while each replay has other arguments and fresh results. So the
program works on copies of those in its arena: one launch brings them in, and one takes them out.
"""

import itertools
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cysinga._backends.cuda.bridge import ProgramBridge
from cysinga._backends.cuda.driver import Driver
from cysinga._backends.cuda.kernels.spans import copies_of
from cysinga._backends.cuda.launcher import Launch, Options, Plan, View, aligned
from cysinga._core import Device, Tensor, empty
from cysinga._engine.observer import unobserved
from cysinga._graph.nodes import Buffer, BufferView, Node

Stopwatch = Callable[[Node, float, float], None]


def view_of(slot: int, x: Any) -> Any:
    """A Tensor or a BufferView as a planner sees it."""
    if isinstance(x, Tensor):
        return View(slot, 0, x.shape, x._strides, x.dtype, x._address % 16)
    if not isinstance(x, BufferView):
        return x
    start = 0
    if x.buffer is not None and x.buffer.role == "fixed" and x.buffer.block is not None:
        start = x.buffer.block._tensor("uint8", 0, (1,), 0)._address  # another library may own it
    return View(slot, 0, x.shape, x.strides, x.dtype, (start + x.offset) % 16)


def operands_of(node: Node) -> list[Any]:
    """In the order of their slots."""
    stages = node.stages
    return [x for s in stages for x in s.outputs] + [x for s in stages for x in s.inputs]


def plan_node(node: Node, options: Options) -> Plan:
    views = itertools.starmap(view_of, enumerate(operands_of(node)))
    outputs = [[next(views) for _ in stage.outputs] for stage in node.stages]
    first, *followers = (
        Launch(s.kernel, own, [next(views) for _ in s.inputs], s.ints, s.reals, s.chain)
        for s, own in zip(node.stages, outputs, strict=True)
    )
    plan = Plan(first, options, followers)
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
        options: Options,
        nodes: Sequence[Node],
        addresses: dict[Any, tuple[int, int]],
        arena: Arena,
        temporary_bytes: int,
    ) -> None:
        outside = {buffer: slot for buffer, (slot, _) in addresses.items() if slot}
        super().__init__(1 + len(outside))
        self._driver, self._nodes, self._arena = driver, nodes, arena
        self._plans = {node: plan_node(node, options) for node in nodes if not node.host}
        self._can_fault = any(node.fault for node in nodes)
        self._addresses, self._size = dict(addresses), aligned(temporary_bytes)
        self._steady = [slot for b, slot in outside.items() if b.role in ("fixed", "constant")]

        written = {buffer for node in nodes for buffer in node.written()}
        incoming, outgoing = [], []
        for buffer, (low, high) in _extents(nodes).items():
            if buffer.role in ("given", "result"):
                there = View(outside[buffer], low, (high - low,), (1,), np.dtype("uint8"))
                here = there._replace(slot=0, offset=self._size + low % 16)  # as `view_of` says
                incoming += [(here, there)] * (buffer.role == "given")
                outgoing += [(there, here)] * (buffer in written)
                self._addresses[buffer] = 0, here.offset - low
                self._size = aligned(here.offset + here.size)
        self._bring_in, self._take_out = copies_of(incoming), copies_of(outgoing)

        self._ran_at: list[int] | None = None
        self._stages: list[Callable[[], object]] | None = None
        self._can_capture = True

    def _run(self, slots: list[int], stopwatch: Stopwatch | None) -> None:
        with self._driver:
            memory = self._arena.take(self._size)
            try:
                slots[0] = memory._address
                for copy in self._bring_in:
                    copy(self._driver, slots)
                self._run_nodes(slots, stopwatch)
                for copy in self._take_out:
                    copy(self._driver, slots)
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
        return [*map(address, operands_of(node)), self._driver.faults.ptr, workspace]


def _extents(nodes: Sequence[Node]) -> dict[Buffer, tuple[int, int]]:
    """The range of bytes that the nodes reach in each buffer."""
    extents: dict[Buffer, tuple[int, int]] = {}
    for node in nodes:
        for x in operands_of(node):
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
