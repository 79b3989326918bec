"""A recording as a GPU runs it: CUDA graphs, with the calls to Python between them.

A graph freezes every address, while each replay has other arguments and fresh results. So the
program works on copies of those in its arena: one launch brings them in, and one takes them out.
"""

from __future__ import annotations

import functools
import itertools
import time
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from cysinga._backends.cuda.bridge import ProgramBridge
from cysinga._backends.cuda.kernels.spans import SpanCopier
from cysinga._backends.cuda.launcher import Plan, View, aligned
from cysinga._core import Tensor, empty
from cysinga._engine.observer import unobserved
from cysinga._graph.steps import Buffer, Place, Step

if TYPE_CHECKING:
    from cysinga._backends.cuda.device import CudaDevice

Stopwatch = Callable[[Step, float, float], None]


def plan_step(step: Step) -> Plan:
    views = [
        View(slot, 0, x.shape, x.steps, x.dtype) if isinstance(x, Place) else x
        for slot, x in enumerate(step.outputs + step.inputs)
    ]
    outputs, inputs = views[: len(step.outputs)], views[len(step.outputs) :]
    plan = Plan(step.kernel, outputs, inputs, step.ints, step.reals, step.chain)
    plan.fault = step.fault
    return plan


class Arena:
    """The memory that a card's programs take turns with. It goes when the last of them does."""

    def __init__(self, device: CudaDevice) -> None:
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
        device: CudaDevice,
        steps: Sequence[Step],
        addresses: dict[Any, tuple[int, int]],
        arena: Arena,
        temporary_bytes: int,
    ) -> None:
        outside = {buffer: slot for buffer, (slot, _) in addresses.items() if slot}
        super().__init__(1 + len(outside))
        self._device, self._steps, self._arena = device, steps, arena
        self._plans = {step: plan_step(step) for step in steps if not step.host}
        self._can_fault = any(step.fault for step in steps)
        self._addresses, self._size = dict(addresses), aligned(temporary_bytes)
        self._steady = [slot for b, slot in outside.items() if b.role in ("fixed", "constant")]

        written = {buffer for step in steps for buffer in step.written()}
        incoming, outgoing = [], []
        for buffer, (low, high) in _extents(steps).items():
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
        driver = self._device._driver
        with driver:
            memory = self._arena.take(self._size)
            try:
                slots[0] = memory._address
                self._bring_in(driver, slots)
                self._run_steps(slots, stopwatch)
                self._take_out(driver, slots)
            finally:
                self._device._may_have_faulted |= self._can_fault
                self._arena.give_back(memory)

    def _run_steps(self, slots: list[int], stopwatch: Stopwatch | None) -> None:
        # The first run at these addresses loads the kernels, which must not happen in a capture.
        addresses = [slots[0], *[slots[slot] for slot in self._steady]]
        if addresses != self._ran_at or stopwatch is not None:
            self._ran_at = self._stages = None
            self._launch_each(self._steps, slots, stopwatch)
            self._ran_at = addresses
            return
        if self._stages is None:
            self._stages = self._captured(slots)
        for stage in self._stages:
            stage()

    def _captured(self, slots: list[int]) -> list[Callable[[], object]]:
        stages: list[Callable[[], object]] = []
        for on_host, run in itertools.groupby(self._steps, lambda step: step.host is not None):
            steps = list(run)
            if on_host:
                stages += [step.host for step in steps if step.host]
                continue
            bound = [(self._plans[step], self._addresses_of(step, slots)) for step in steps]
            stages.append(self._graph_of(functools.partial(_launch_all, self._device, bound)))
        return stages

    def _graph_of(self, work: Callable[[], None]) -> Callable[[], None]:
        if self._can_capture:
            try:
                return self._device._driver.capture(work)
            except RuntimeError as error:
                self._can_capture = False
                if not self._arena.has_warned:
                    self._arena.has_warned = True
                    message = f"cuda: replaying launch by launch, as capture failed: {error}"
                    warnings.warn(message, RuntimeWarning, stacklevel=2)
        return work

    def _launch_each(
        self, steps: Sequence[Step], slots: list[int], stopwatch: Stopwatch | None
    ) -> None:
        driver = self._device._driver
        for step in steps:
            if step.host:
                step.host()
                continue
            if stopwatch is not None:
                driver.synchronize()
            started = time.perf_counter()
            self._plans[step].run(driver, self._addresses_of(step, slots))
            if stopwatch is not None:
                driver.synchronize()
                stopwatch(step, started, time.perf_counter())

    def _addresses_of(self, step: Step, slots: list[int]) -> list[int]:
        def address(operand: object) -> int:
            if not isinstance(operand, Place) or operand.buffer is None:
                return 0
            slot, start = self._addresses[operand.buffer]
            return int(slots[slot] + start + operand.offset)

        workspace = slots[0] + self._addresses[step][1]
        return [
            *map(address, step.outputs + step.inputs),
            self._device._fault_record.ptr,
            workspace,
        ]


def _launch_all(device: CudaDevice, bound: list[tuple[Plan, list[int]]]) -> None:
    for plan, addresses in bound:
        plan.run(device._driver, addresses)


def _extents(steps: Sequence[Step]) -> dict[Buffer, tuple[int, int]]:
    """The range of bytes that the steps reach in each buffer."""
    extents: dict[Buffer, tuple[int, int]] = {}
    for step in steps:
        for x in step.outputs + step.inputs:
            if not isinstance(x, Place) or x.buffer is None:
                continue
            size = x.dtype.itemsize
            reaches = [(n - 1) * stride * size for n, stride in zip(x.shape, x.steps, strict=True)]
            low = x.offset + sum(reach for reach in reaches if reach < 0)
            high = x.offset + sum(reach for reach in reaches if reach > 0) + size
            if x.nbytes:
                known = extents.get(x.buffer, (low, high))
                extents[x.buffer] = min(low, known[0]), max(high, known[1])
    return extents
