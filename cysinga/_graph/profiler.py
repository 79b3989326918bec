"""Where the time and the memory go."""

import functools
import json
import math
import os
import re
import time
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Self

from cysinga._core import Device, host_device, launch, set_observer
from cysinga._engine.observer import Observer, Scope, graph_break, unobserved
from cysinga._graph.gradients import UPDATES
from cysinga._graph.nodes import Node
from cysinga._graph.recording import Plan

IN_TORCH = "PyTorch: "


class Event(NamedTuple):
    operation: str
    scope: Scope
    start: float
    seconds: float
    flops: int
    written: int  # bytes
    in_use: int  # bytes that the device had handed out
    shapes: list[tuple[int, ...]]


def _flops(kernel: str, outputs: Any, inputs: Any) -> int:
    """Of the textbook method for products and convolutions; 0 for the rest."""
    if kernel == "matmul":
        return int(2 * math.prod(outputs[0].shape) * inputs[0].shape[-1])
    if kernel in ("recurrence", "recurrence_gradient"):
        gates = outputs[kernel == "recurrence"]
        return int(2 * math.prod(gates.shape) * outputs[2].shape[-1])
    if kernel in ("attention", "attention_gradient"):
        query, key, value = (x.shape for x in inputs[:3])
        forward = 2 * math.prod(query[:-1]) * key[-2] * (key[-1] + value[-1])
        return int(forward if kernel == "attention" else 2 * forward)
    places = {"conv2d": (0, 2), "conv2d_input_gradient": (1, 2), "conv2d_filter_gradient": (2, 0)}
    if kernel not in places:
        return 0
    y, weight = ((*outputs, *inputs)[place] for place in places[kernel])
    return int(2 * math.prod(y.shape) * math.prod(weight.shape[1:]))


def _name(node: Node) -> str:
    """The kernels in it. After the first, a prime marks an elementwise gradient."""
    names = [x for s in node.stages for x in (s.absorbed if s.chain else (s.kernel, *s.absorbed))]
    short = [re.sub("_gradient_[abc]$", "'", name) for name in names]
    return " + ".join(short) if len(names) > 1 and node.kernel not in UPDATES else node.kernel


class _Timer(Observer):
    def __init__(self, events: list[Event]) -> None:
        super().__init__()
        self.events = events

    def launch(self, kernel: str, outputs: Any, inputs: Any, *arguments: Any) -> None:
        device = outputs[0].device
        with unobserved():
            device.synchronize()
            start = time.perf_counter()
            launch(kernel, outputs, inputs, *arguments)
            device.synchronize()
            end = time.perf_counter()
        self._add(device, Node(kernel, outputs, inputs, scope=self.scope), start, end)

    def ran_in_torch(self, operation: str, start: float, end: float) -> None:
        self._add(host_device(), Node(IN_TORCH + operation, scope=self.scope), start, end)

    def stopwatch(self, plan: Plan) -> Callable[[Node, float, float], None]:
        return functools.partial(self._add, plan.device)

    def _add(self, device: Device, node: Node, start: float, end: float) -> None:
        views = [x for stage in node.stages for x in stage.outputs if x is not None]
        outputs = [x for x in views if not (node.followers and x.buffer.role == "local")]
        self.events.append(
            Event(
                _name(node),
                node.scope,
                start,
                end - start,
                _flops(node.kernel, node.outputs, node.inputs),
                sum(math.prod(x.shape) * x.dtype.itemsize for x in outputs),
                device.memory_stats()["in_use"],
                [x.shape for x in (*node.outputs, *node.inputs) if hasattr(x, "shape")],
            )
        )


class Profile:
    """The kernels that this thread ran within ``with cysinga.profile() as result:``."""

    def __init__(self) -> None:
        self._events: list[Event] = []
        self._start = self._end = 0.0

    def __enter__(self) -> Self:
        graph_break("starts a profile; put that around the call instead")
        self._previous = set_observer(_Timer(self._events))
        self._start = time.perf_counter()
        return self

    def __exit__(self, *_: object) -> None:
        self._end = time.perf_counter()
        set_observer(self._previous)

    def rows(self, by: Literal["layer", "operation"] = "layer") -> list[dict[str, Any]]:
        """A dict for each layer, in order of first use, or each operation, slowest first.

        Its keys are `name`, `calls`, `seconds`, `backward_seconds` (a part of those), `flops`
        (counted for products and convolutions, as if done directly) and `bytes_written`.
        """
        if by not in ("layer", "operation"):
            raise ValueError(f"profile: by must be 'layer' or 'operation', not {by!r}")
        groups: dict[str, list[Event]] = {}
        for event in self._events:
            name = (event.scope.owner or "(no layer)") if by == "layer" else event.operation
            groups.setdefault(name, []).append(event)
        rows: list[dict[str, Any]] = [
            {
                "name": name,
                "calls": len(events),
                "seconds": sum(event.seconds for event in events),
                "backward_seconds": sum(event.seconds for event in events if event.scope.backward),
                "flops": sum(event.flops for event in events),
                "bytes_written": sum(event.written for event in events),
            }
            for name, events in groups.items()
        ]
        return rows if by == "layer" else sorted(rows, key=lambda row: -row["seconds"])

    def table(self, by: Literal["layer", "operation"] = "layer") -> str:
        """The `rows` as text, with the totals and the peak memory."""
        rows = self.rows(by)
        total = sum(row["seconds"] for row in rows)
        width = max([len(by), *(len(row["name"]) for row in rows)])
        lines = [f"{by:{width}}  calls         ms  share  backward  GFLOP/s  MB written"]
        for row in rows:
            seconds = max(row["seconds"], 1e-12)
            speed = f"{row['flops'] / seconds / 1e9:.1f}" if row["flops"] else ""
            lines.append(
                f"{row['name']:{width}}  {row['calls']:5}  {seconds * 1e3:9.3f}  "
                f"{seconds / max(total, seconds):5.0%}  {row['backward_seconds'] / seconds:8.0%}  "
                f"{speed:>7}  {row['bytes_written'] / 1e6:10.2f}"
            )
        peak = max((event.in_use for event in self._events), default=0)
        lines.append(
            f"{total * 1e3:.3f} ms in kernels, of {(self._end - self._start) * 1e3:.3f} ms; "
            f"at most {peak / 1e6:.1f} MB in tensors"
        )
        if left := [event for event in self._events if event.operation.startswith(IN_TORCH)]:
            share = sum(event.seconds for event in left) / total
            names = sorted({event.operation.removeprefix(IN_TORCH) for event in left})
            lines.append(f"{share:.1%} of the kernels' time in PyTorch: {', '.join(names)}")
        return "\n".join(lines)

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write a Chrome trace, which Perfetto and ``chrome://tracing`` open."""
        entries: list[dict[str, Any]] = []
        for event in self._events:
            when = {"ts": (event.start - self._start) * 1e6, "pid": 0}
            span = when | {"ph": "X", "dur": event.seconds * 1e6}
            details = {"shapes": event.shapes, "flops": event.flops, "bytes_written": event.written}
            layer = event.scope.owner + " (backward)" * event.scope.backward
            entries += [
                span | {"tid": 0, "name": layer or "(no layer)"},
                span | {"tid": 1, "name": event.operation, "args": details},
                when | {"ph": "C", "name": "memory", "args": {"bytes": event.in_use}},
            ]
        for track, name in enumerate(("layers", "operations")):
            entries.append(
                {"ph": "M", "pid": 0, "tid": track, "name": "thread_name", "args": {"name": name}}
            )
        with open(path, "w", encoding="utf-8") as file:
            json.dump({"traceEvents": entries, "displayTimeUnit": "ms"}, file)

    def __str__(self) -> str:
        return self.table()


def profile() -> Profile:
    """Time every kernel, eager or replayed, within a ``with`` block.

    The result has `table` and `rows`, by "layer" or by "operation", and `save_trace`.
    """
    return Profile()
