"""What ``torch.compile(model, backend="cysinga")`` calls."""

from collections.abc import Callable
from typing import Any

import torch

from cysinga._core import observer
from cysinga._torch import custom_ops, internals
from cysinga._torch.aten.networks import UPSAMPLINGS
from cysinga._torch.lowering import Call
from cysinga._torch.partition import partition
from cysinga._torch.rewrites import rewrite
from cysinga._torch.segment import Segment, run_in_torch

aten = torch.ops.aten


def _new_empty(x: Any, shape: Any, *, dtype: Any = None, device: Any = None, **rest: Any) -> Any:
    """Noise that is drawn into it then waits for none of our results."""
    return torch.empty(shape, dtype=dtype or x.dtype, device=device or x.device, **rest)


def _timed(call: Call, arguments: Any, keywords: Any) -> Any:
    if isinstance(call.function, Segment):
        return call.function(*arguments)
    return run_in_torch(call, arguments, keywords)


def _compile(module: Any, visible: int | None, backward: Any) -> Callable[[list[Any]], Any]:
    program = partition(module, visible, backward)

    def run(arguments: list[Any]) -> Any:
        if (watching := observer()) is None:
            return program(arguments)
        watching.graph_break("calls a compiled PyTorch model")
        scope = watching.scope
        try:
            return program(arguments, _timed)
        finally:
            watching.scope = scope

    return run


def compile_graph(module: Any, inputs: list[Any], *, mode: Any = None, options: Any = None) -> Any:
    """The modes are Inductor's, and mean nothing here."""
    if options:
        raise ValueError(f"torch.compile: the cysinga back end has no options, unlike {options}")
    # Tracing would turn resizing into gathers.
    overloads = (
        getattr(getattr(aten, name), it) for name in UPSAMPLINGS for it in ("vec", "default")
    )
    with internals.overriding(dict.fromkeys(overloads) | custom_ops.KERNELS):
        decompositions = {aten.new_empty.default: _new_empty}
        return internals.trace(module, inputs, rewrite, _compile, decompositions)
