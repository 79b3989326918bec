"""A run of a graph's nodes that our kernels compute, recorded once for each set of shapes."""

import functools
import math
import re
import time
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from cysinga._core import Block, Tensor, empty, observer
from cysinga._engine.observer import Scope
from cysinga._graph.replayer import EagerWarning, Replayer
from cysinga._ops.arguments import Shape
from cysinga._ops.copies import COPY
from cysinga._torch import internals
from cysinga._torch.aten.table import Traced
from cysinga._torch.lowering import Call, describe, is_computation, lower, name_of
from cysinga._torch.program import Program
from cysinga._torch.sharing import borrow, dense_strides, lend, torchs_settings


class Segment:
    """A pure function from PyTorch's tensors to new ones."""

    def __init__(
        self,
        inputs: Sequence[Node],
        nodes: Sequence[Node],
        outputs: Mapping[Node, bool],
        is_backward: bool,
    ) -> None:
        """`outputs` says of each whether it must have the strides that were traced."""
        self._inputs, self._nodes, self._outputs = inputs, nodes, outputs
        self._program = Program(inputs, list(map(lower, nodes)), list(outputs))
        self._replayer: Replayer | None = Replayer(self._compute, None, None)
        self._is_backward = is_backward

    def __call__(self, *values: Any) -> Any:
        if self._replayer is None:
            return self._run_in_torch(values)
        try:
            with torchs_settings() as settings:
                return list(map(lend, self._replayer(settings, *map(borrow, values))))
        except Exception as error:
            reason = f"{type(error).__name__}: {error}"
        # For an index out of range and the like, this raises what the caller expects.
        results, self._replayer = self._run_in_torch(values), None
        message = f"part of a compiled graph runs in PyTorch, because cysinga raised {reason}"
        warnings.warn(message, EagerWarning, stacklevel=1)
        return results

    def _compute(self, _: object, *values: Any) -> list[Any]:
        watching = observer()
        results = list(self._program(list(values), watching and self._in_scope))
        seen: set[Block] = set()
        for place, (node, is_promised) in enumerate(self._outputs.items()):
            if isinstance(y := results[place], Tensor):
                order = describe(node).order if is_promised else None
                results[place] = y = _laid_out(y, order, seen)
                seen.add(y._memory)
        return results

    def _in_scope(self, call: Call, arguments: Any, keywords: Any) -> Any:
        observer().scope = scope_of(call.node, self._is_backward)
        return call.function(*arguments, **keywords)

    def _run_in_torch(self, values: Sequence[Any]) -> Any:
        def as_traced(call: Call, arguments: Any, keywords: Any) -> Any:
            return _with_traced_strides(run_in_torch(call, arguments, keywords), call.node)

        return self._torchs_program(
            list(map(_with_traced_strides, values, self._inputs)), as_traced
        )

    @functools.cached_property
    def _torchs_program(self) -> Program:
        calls = [Call(node, node.target, node.args, node.kwargs) for node in self._nodes]
        return Program(self._inputs, calls, list(self._outputs))


def scope_of(node: Node, is_backward: bool) -> Scope:
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    if not stack:
        return Scope("", is_backward)
    path, kind = next(reversed(stack.values()))
    name = re.sub(r"^\w+\[.*?\]\.?", "", path)
    return Scope(f"{name} {getattr(kind, '__name__', kind)}".strip(), is_backward)


def run_in_torch(call: Call, arguments: Any, keywords: Any) -> Any:
    start, result = time.perf_counter(), call.function(*arguments, **keywords)
    if (watching := observer()) is not None and is_computation(call.node):
        watching.scope = scope_of(call.node, internals.is_backward(call.node))
        watching.ran_in_torch(name_of(call.function), start, time.perf_counter())
    return result


def _laid_out(y: Tensor, order: Shape | None, seen: set[Block]) -> Tensor:
    """`y` as the whole of some memory of its own, with its axes in this order if one is given."""
    is_whole = y._is_dense and y._memory.size == y.size * y.dtype.itemsize
    is_own = is_whole and not y._memory._is_borrowed and y._memory not in seen
    is_own = is_own and min(y._strides, default=0) >= 0
    if order is None and is_own:
        return y
    if order is None:
        order = tuple(
            sorted(range(y.ndim)[::-1], key=lambda axis: abs(y._strides[axis]) or math.inf)
        )
    strides = dense_strides(y.shape, order)
    if is_own and y._same_layout(view := y._view(y.shape, strides)):
        return view
    return COPY(empty(y.size, y.dtype)._view(y.shape, strides), y)


def _with_traced_strides(value: Any, like: Any) -> Any:
    like = describe(like)
    if isinstance(value, list | tuple):
        return list(map(_with_traced_strides, value, like))
    if not (isinstance(value, torch.Tensor) and isinstance(like, Traced) and like.order):
        return value
    strides = dense_strides(value.shape, like.order)
    if value.stride() == strides:
        return value
    return value.new_empty_strided(value.shape, strides).copy_(value)
