"""Running a model once, and noting how each output follows from the inputs.

Dispatch shows the tracer each call of an Op, and the core's observer each allocation and launch, so
nothing is computed unseen. Both are for this thread only.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from cysinga._core import Block, Tensor, launch, observer
from cysinga._engine.observer import Observer, observed_by, unobserved
from cysinga._engine.op import Op, set_tracer
from cysinga._engine.pytree import tree_leaves, tree_map
from cysinga._ops.arguments import bfloat16
from cysinga._ops.exchange import from_host, read_on_host, to_numpy
from cysinga.onnx._export.memory import Alias, Memory
from cysinga.onnx._export.rules import KERNELS, RULES, Launch
from cysinga.onnx._export.values import ExportError, Value, cast, literal, refused, upcast

_LARGEST_FOLDED = 2**20  # elements; a larger constant is left for the runtime to compute


@dataclass
class Trace:
    batch: int
    inputs: dict[str, Value]
    outputs: dict[str, Value]
    names: set[str]  # of those, and of the model's parameters and buffers
    found: set[tuple[Block, int]]  # the memory that was there before, at the version that was read
    length: int | None = None  # of the inputs' second axis, if that is free too


class Tracer(Observer):
    """With `dry`, the kernels that depend on the inputs do not run."""

    defers = True  # so that a step under graph.replay runs its Python

    def __init__(self, state: Mapping[str, Tensor], *, dry: bool = False) -> None:
        super().__init__()
        self._state, self._dry = state, dry
        self._memories: dict[Block, Memory] = {}
        self._temporary: list[Block] = []
        self._found: set[tuple[Block, int]] = set()
        self._errors: list[str] = []
        self._batch = 0
        self._writing = False  # within a write that has a rule
        for name, tensor in state.items():
            memory = self._memories.setdefault(tensor._memory, Memory(tensor._memory, lasting=True))
            if memory.known(tensor) is None:
                memory.define(tensor, Value("state", (), tensor.dtype, name=name, tensor=tensor))

    def trace(
        self, batch: int, inputs: Mapping[str, Tensor], run: Callable[[], Mapping[str, Tensor]]
    ) -> Trace:
        """`inputs` have memory of their own. `run` gives the outputs by name."""
        self._batch, given = batch, {}
        for name, tensor in inputs.items():
            self.allocated(tensor._memory)
            value = Value("input", (), tensor.dtype, name=name)
            given[name] = self._memories[tensor._memory].define(tensor, value).read()
        previous = set_tracer(self._call)
        try:
            with observed_by(self):
                outputs = run()
        except Exception:
            if not self._errors:
                raise
        finally:
            set_tracer(previous)
        if self._errors:  # whether the model caught the error, reworded it or let it go
            raise ExportError(self._errors[0])
        results = {name: self._read(tensor) for name, tensor in outputs.items()}
        return Trace(batch, given, results, {*given, *results, *self._state}, self._found)

    # Tensors and their values.

    def _alias(self, tensor: Tensor) -> Alias:
        block = tensor._memory
        memory = self._memories.get(block) or Memory(block, lasting=True)
        self._memories[block] = memory
        if block._version != memory.version:
            raise self._error("has a tensor changed by another thread")
        alias = memory.known(tensor)
        if alias is None and memory.lasting and not memory.is_state:
            with unobserved():
                alias = memory.define(tensor, literal(to_numpy(tensor)))
            if block._is_borrowed:  # an array, whose contents may be other ones next time
                del self._memories[block]
        if memory.lasting and not block._is_borrowed:
            self._found.add((block, block._version))
        return alias or memory.deduce(tensor)

    def _read(self, tensor: Any) -> Any:
        if not isinstance(tensor, Tensor):
            return tensor
        alias = self._alias(tensor)
        value = alias.read()
        is_constant = not (value.varies or value.learnt) and alias.root.value is not None
        if is_constant and value.array is None and tensor.size <= _LARGEST_FOLDED:
            with unobserved():
                value.array = to_numpy(tensor)
        return value

    def _placed(self, value: Value, tensor: Tensor) -> Value:
        value = cast(value, tensor.dtype)
        value.scope = value.scope or self.scope.owner
        return value

    def _write(self, tensor: Tensor, value: Value) -> None:
        alias, memory = self._alias(tensor), self._memories.get(tensor._memory)
        if memory is None or memory.lasting:
            generator = tensor.device._random_state
            raise self._error(
                "draws random numbers in evaluation mode"
                if generator is not None and tensor._shares_block(generator)
                else "changes a tensor that outlives the call, and an ONNX graph keeps no state"
            )
        memory.write(alias, self._placed(value, tensor))

    def _error(self, reason: str) -> ExportError:
        self._errors.append(f"{self._culprit()} {reason}")
        return ExportError(self._errors[-1])

    def _culprit(self) -> str:
        """The line of the user's code that is running, or else the library's layer."""
        frame = inspect.currentframe()
        while frame and frame.f_globals.get("__name__", "").startswith("cysinga."):
            if frame.f_code is Tracer.trace.__code__:
                return self.scope.owner or "the model"
            frame = frame.f_back
        assert frame is not None
        return f"{frame.f_code.co_qualname} ({frame.f_code.co_filename}:{frame.f_lineno})"

    # What the core reports.

    def allocated(self, block: Block) -> None:
        for unused in [old for old in self._temporary if not old.ref_count]:
            self._temporary.remove(unused)
            del self._memories[unused]
        self._temporary.append(block)
        self._memories[block] = Memory(block, lasting=False)

    def host_read(self) -> None:
        raise self._error("shares a tensor's memory with NumPy or another library")

    def launch(self, kernel: str, outputs: Any, inputs: Any, *arguments: Any) -> None:
        with unobserved():
            operands = list(map(self._read, inputs))
            values = [x for x in operands if isinstance(x, Value)]
            written = [tensor for tensor in outputs if tensor is not None]
            if kernel not in KERNELS:  # it may read what it writes
                values += [self._alias(tensor).read() for tensor in written]
            skipped = self._dry and any(x.varies for x in values)
            for tensor in written:
                if kernel in KERNELS:
                    value = KERNELS[kernel](Launch(tensor, operands, *arguments[:2]))
                else:
                    reason = f"uses the kernel {kernel!r}, which has no ONNX form"
                    value = refused(reason, tensor.dtype, *values)
                if self._dry and tensor.size > _LARGEST_FOLDED and self._batch in tensor.shape:
                    skipped = value.varies = True  # a batch of zeros, say, would fill the memory
                self._write(tensor, value)
            if not skipped:
                launch(kernel, outputs, inputs, *arguments)
            for tensor in written:
                self._memories[tensor._memory].version = tensor._memory._version

    # What dispatch reports.

    def _call(self, op: Op[..., Any], arguments: tuple[Any, ...]) -> Any:
        if observer() is not self:
            result = op.redispatch(arguments)
            if op is from_host:  # a constant that the library keeps out of recordings
                self.allocated(result._memory)
                self._memories[result._memory].define(result, literal(to_numpy(result)))
            return result
        if op is read_on_host:
            return self._read_on_host(*arguments)
        if op not in RULES:
            return op.redispatch(arguments, decompose=True)
        by_kind = {"result": self._result, "view": self._view, "write": self._in_place}
        return by_kind[op.kind](op, arguments)

    def _read_on_host(self, tensor: Tensor) -> Any:
        if self._read(tensor).varies:
            error = self._error(
                "reads values that depend on the input (as item, if, print and indexing by a mask "
                "do), which would be frozen in the graph; tensor.where can often stand in"
            )
            # Writing through a mask counts its places, which the rule for that may yet do without.
            if not self._writing:
                raise error
            if self._dry:
                return np.zeros(tensor.shape, tensor.dtype)
        with unobserved():
            return to_numpy(tensor)

    def _result(self, op: Op[..., Any], arguments: tuple[Any, ...]) -> Any:
        values, result = tree_map(self._read, arguments), op.redispatch(arguments)
        tensors = [x for x in tree_leaves(result) if isinstance(x, Tensor)]
        given = {x._memory for x in tree_leaves(arguments) if isinstance(x, Tensor)}
        if any(tensor._memory in given for tensor in tensors):  # a view, which has been traced
            return result
        if op.upcast is not None:  # few of the opset's operators take bfloat16
            values = tree_map(_without_bfloat16, values)
        translation = RULES[op](result, *values)
        if translation is None:
            return result if op.forward is None else op.redispatch(arguments, decompose=True)
        for tensor, value in zip(tensors, tree_leaves(translation), strict=True):
            self._memories[tensor._memory].define(tensor, self._placed(value, tensor))
        return result

    def _view(self, op: Op[..., Any], arguments: tuple[Any, ...]) -> Any:
        source, *settings = arguments
        value, result = self._read(source), op.redispatch(arguments)
        if result is not None:
            view = self._alias(source), RULES[op](result, value, *settings)
            if result._memory in self._memories:
                self._memories[result._memory].assign(result, Alias(result, view=view))
        return result

    def _in_place(self, op: Op[..., Any], arguments: tuple[Any, ...]) -> Any:
        values, target = tree_map(self._read, arguments), arguments[0]
        errors, before = len(self._errors), self._alias(target).root.value
        was_writing, self._writing = self._writing, True
        try:
            result = op.redispatch(arguments)
        finally:
            self._writing = was_writing
        if (translation := RULES[op](result, *values)) is not None:
            del self._errors[errors:]
            self._alias(target).root.value = before
            self._write(target, translation)
        return result


def _without_bfloat16(x: Any) -> Any:
    return upcast(x) if isinstance(x, Value) and x.dtype is bfloat16 else x


def is_tracing() -> bool:
    return isinstance(observer(), Tracer)
