"""An NVIDIA GPU as a Device."""

import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from cysinga._backends.cuda import collectives, cublas, fusion, kernels, linalg  # noqa: F401
from cysinga._backends.cuda.bridge import DeviceBridge
from cysinga._backends.cuda.driver import Driver
from cysinga._backends.cuda.launcher import (
    ALIGNMENT,
    BY_TICKET,
    PLANNERS,
    DeclinedError,
    Launch,
    Options,
    Plan,
)
from cysinga._backends.cuda.program import Arena, CudaProgram, plan_node, view_of
from cysinga._backends.settings import get_matmul_precision
from cysinga._core import Tensor
from cysinga._engine.observer import unobserved
from cysinga._ops.random import add_generator

MOST_PLANS = 4096

_opened: dict[int, "CudaDevice"] = {}
_opening = threading.Lock()


def open_device(index: int) -> "CudaDevice":
    """There is one Device for each GPU."""
    with _opening, unobserved():
        if index not in _opened:
            _opened[index] = CudaDevice(index)
        return _opened[index]


class CudaDevice(DeviceBridge):
    """Launches return at once. A fault stays on the GPU until the host next waits for it."""

    _alignment = ALIGNMENT  # cuBLAS may choose its kernel, and so its rounding, by that
    _borrows_arena = False  # a captured graph needs the same addresses each time

    def __init__(self, index: int) -> None:
        super().__init__(f"cuda:{index}")
        self._driver = Driver(index)
        self._index, self._stream, self._kernels = index, self._driver.stream, PLANNERS
        self._plans: dict[object, Plan] = {}
        self._shared_arena: Callable[[], Arena | None] = lambda: None
        add_generator(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return open_device, (self._index,)

    def synchronize(self) -> None:
        with self._driver:
            self._driver.synchronize()
            self._raise_fault()

    def empty_cache(self) -> None:
        with self._driver:
            self._driver.empty_cache()
        self._peak = self._in_use

    def memory_stats(self) -> dict[str, int]:
        with self._driver:
            cached, limit = self._driver.cached_bytes(), self._driver.most_bytes()
        return {"in_use": self._in_use, "peak": self._peak, "cached": cached, "cache_limit": limit}

    @property
    def _has_16_bit_kernels(self) -> bool:  # type: ignore[override]
        return self._driver.has_tensor_cores and cublas.is_available()

    def _options(self, precision: str | None = None) -> Options:
        limits = self._driver.has_tensor_cores, self._driver.shared_bytes
        return Options(precision or get_matmul_precision(), *limits)

    def _facts(self) -> dict[str, str]:
        with self._driver:
            return self._driver.facts() | {
                "cuBLAS": "loads" if cublas.is_available() else "missing"
            }

    def _fuse(self, nodes: list[Any]) -> list[Any]:
        return fusion.fuse(nodes, self)

    def _linalg(self, kernel: str, outputs: Any, inputs: Any, ints: Any, fault: Any) -> None:
        with self._driver:
            linalg.run(kernel, outputs, inputs, ints, fault)

    def _communicator(self, group: Any) -> collectives.Communicator | None:
        return collectives.connect(self, group)

    def _free_bytes(self) -> int:
        with self._driver:
            return self._driver.free_bytes()

    def _allocate(self, nbytes: int) -> Any:
        with self._driver:
            return self._driver.allocate(nbytes)

    def _run(self, key: Any, outputs: Any, inputs: Any, addresses: list[int], fault: Any) -> None:
        key = *key, get_matmul_precision()
        plan = self._plans.get(key)
        if plan is None:
            views, count = [*map(view_of, itertools.count(), outputs + inputs)], len(outputs)
            launch = Launch(key[0], views[:count], views[count:], key[1], key[2])
            plan = Plan(launch, self._options(key[-1]))
            if len(self._plans) >= MOST_PLANS:
                self._plans = {old: kept for old, kept in [*self._plans.items()][MOST_PLANS // 2 :]}
            self._plans[key] = plan
        with self._driver:
            workspace = self._driver.allocate(plan.workspace) if plan.workspace else None
            if fault is not None:
                plan.fault, self._driver.may_have_faulted = fault, True
            addresses += self._driver.faults.ptr, workspace.ptr if workspace else 0
            plan.run(self._driver, addresses)

    def _upload(self, to: Tensor, source: Tensor) -> None:
        with self._driver:
            self._driver.upload(to._address, source._address, to.size * to.dtype.itemsize)

    def _download(self, to: Tensor, source: Tensor) -> None:
        with self._driver:
            self._driver.download(to._address, source._address, to.size * to.dtype.itemsize)
            self._raise_fault()

    def _hand_over(self, stream: int) -> None:
        with self._driver:
            self._driver.hold_back(stream)

    def _wait_for(self, stream: int) -> None:
        with self._driver:
            self._driver.follow(stream)

    def _raise_fault(self) -> None:
        ticket, value = self._driver.take_fault()
        if not ticket:
            return
        plan = BY_TICKET.get(ticket)
        if plan is None or plan.fault is None:
            error: Exception = IndexError(f"an index or a label, {value}, was out of range")
        else:
            error = plan.fault(value)
        error.add_note(f"An earlier operation met this on {self.name}, which does not wait.")
        raise error

    def _workspace(self, node: Any) -> int | None:
        try:
            return plan_node(node, self._options()).workspace
        except DeclinedError:
            return None

    def _program(self, nodes: Sequence[Any], addresses: Any, arena_size: int) -> tuple[Any, int]:
        with self._driver:
            arena = self._shared_arena() or Arena(self)
            self._shared_arena = weakref.ref(arena)
        return CudaProgram(self._driver, self._options(), nodes, addresses, arena, arena_size), 0
