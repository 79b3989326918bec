"""Running a model once, and noting how each output follows from the inputs.

Two things report to the tracer, both for this thread only and at no cost to other calls. The
core's observer shows every allocation and launch, so nothing is computed unseen. Python's profile
hook shows the calls of those functions that have a rule, so the operations need no hooks.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any

from cysinga._core import Block, Tensor, launch, observer
from cysinga._engine.observer import Observer, observed_by, unobserved
from cysinga._engine.pytree import tree_leaves, tree_map
from cysinga._ops.exchange import from_numpy, to_numpy
from cysinga.onnx._export.hook import with_calls_reported
from cysinga.onnx._export.memory import Holder, Memory
from cysinga.onnx._export.rules import FUNCTIONS, KERNELS, Launch, Rule
from cysinga.onnx._export.values import ExportError, Value, cast, literal, refused

_LARGEST_FOLDED = 2**20  # elements; a larger constant is left for the runtime to compute
_FROM_NUMPY, _TO_NUMPY = from_numpy.__code__, to_numpy.__code__


@dataclass
class Trace:
    batch: int
    inputs: dict[str, Value]
    outputs: dict[str, Value]
    names: set[str]  # of those, and of the model's parameters and buffers
    found: set[tuple[Block, int]]  # the memory that was there before, at the version that was read


@dataclass
class _Call:
    """One that has a rule and has yet to return."""

    frame: FrameType
    rule: Rule
    arguments: list[Any]
    values: list[Any]
    objections: int  # how many there were before it
    before: Value | None  # the whole of what it is about to write to


class Tracer(Observer):
    """With `dry`, the kernels that depend on the inputs do not run."""

    defers = True  # so that a step under graph.replay runs its Python

    def __init__(self, state: Mapping[str, Tensor], *, dry: bool = False) -> None:
        super().__init__()
        self._state, self._dry = state, dry
        self._memories: dict[Block, Memory] = {}
        self._temporary: list[Block] = []
        self._found: set[tuple[Block, int]] = set()
        self._calls: list[_Call] = []
        self._objections: list[str] = []
        self._batch, self._copying_out = 0, False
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
        try:
            with observed_by(self):
                outputs = with_calls_reported(run, self._on_event)
        except Exception:
            if not self._objections:
                raise
        if self._objections:  # whether the model caught the error, reworded it or let it go
            raise ExportError(self._objections[0])
        results = {name: self._read(tensor) for name, tensor in outputs.items()}
        return Trace(batch, given, results, {*given, *results, *self._state}, self._found)

    # Tensors and their values.

    def _holder(self, tensor: Tensor) -> Holder:
        block = tensor._memory
        memory = self._memories.get(block) or Memory(block, lasting=True)
        self._memories[block] = memory
        if block._version != memory.version:
            raise self._object("has a tensor changed by another thread")
        holder = memory.known(tensor)
        if holder is None and memory.lasting and not memory.is_state:
            with unobserved():
                holder = memory.define(tensor, literal(to_numpy(tensor)))
            if block._is_borrowed:  # an array, whose contents may be other ones next time
                del self._memories[block]
        if memory.lasting and not block._is_borrowed:
            self._found.add((block, block._version))
        return holder or memory.deduce(tensor)

    def _read(self, tensor: Any) -> Any:
        if not isinstance(tensor, Tensor):
            return tensor
        holder = self._holder(tensor)
        value = holder.read()
        is_constant = not (value.varies or value.learnt) and holder.root.value is not None
        if is_constant and value.array is None and tensor.size <= _LARGEST_FOLDED:
            with unobserved():
                value.array = to_numpy(tensor)
        return value

    def _placed(self, value: Value, tensor: Tensor) -> Value:
        value = cast(value, tensor.dtype)
        value.scope = value.scope or self.scope.owner
        return value

    def _write(self, tensor: Tensor, value: Value) -> None:
        holder, memory = self._holder(tensor), self._memories.get(tensor._memory)
        if memory is None or memory.lasting:
            raise self._object(
                "draws random numbers in evaluation mode"
                if tensor is tensor.device._random_state
                else "changes a tensor that outlives the call, and an ONNX graph keeps no state"
            )
        memory.write(holder, self._placed(value, tensor))

    def _object(self, reason: str) -> ExportError:
        self._objections.append(f"{self._culprit()} {reason}")
        return ExportError(self._objections[-1])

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
        if not self._copying_out:
            raise self._object("shares a tensor's memory with NumPy or another library")

    def launch(self, kernel: str, outputs: Any, inputs: Any, *arguments: Any) -> None:
        with unobserved():
            operands = list(map(self._read, inputs))
            values = [x for x in operands if isinstance(x, Value)]
            written = [tensor for tensor in outputs if tensor is not None]
            if kernel not in KERNELS:  # it may read what it writes
                values += [self._holder(tensor).read() for tensor in written]
            skipped = self._dry and any(x.varies for x in values)
            if self._copying_out:
                launch(kernel, outputs, (0,) if skipped else inputs, *arguments)
                return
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

    # What Python reports.

    def _on_event(self, frame: FrameType, event: str, result: Any) -> None:
        if event not in ("call", "return"):
            return
        code = frame.f_code
        if observer() is not self:
            if code is _FROM_NUMPY and event == "return" and result is not None:
                self._adopt(result)  # a constant that the library keeps out of recordings
        elif code is _TO_NUMPY:
            self._copying_out = event == "call"
            if self._copying_out:
                self._before_copying_out(*_arguments_of(frame))
        elif event == "return":
            if self._calls and self._calls[-1].frame is frame:
                self._finish(self._calls.pop(), result)
        elif code in FUNCTIONS:
            self._start(frame, FUNCTIONS[code])

    def _adopt(self, constant: Tensor) -> None:
        self.allocated(constant._memory)
        self._memories[constant._memory].define(constant, literal(to_numpy(constant)))

    def _before_copying_out(self, tensor: object) -> None:
        if isinstance(tensor, Tensor) and self._read(tensor).varies:
            error = self._object(
                "reads values that depend on the input (as item, if, print and indexing by a mask "
                "do), which would be frozen in the graph; tensor.where can often stand in"
            )
            # Writing through a mask counts its places, which the rule for that may yet do without.
            if not any(call.rule.kind == "write" for call in self._calls):
                raise error

    def _start(self, frame: FrameType, rule: Rule) -> None:
        arguments = _arguments_of(frame)
        target = arguments[rule.target]
        if rule.kind != "result" and not isinstance(target, Tensor):
            return  # the call is about to fail
        if rule.kind == "view":
            values = [self._read(x) if x is target else x for x in arguments]
        else:
            values = tree_map(self._read, arguments)
        before = self._holder(target).root.value if rule.kind == "write" else None
        self._calls.append(_Call(frame, rule, arguments, values, len(self._objections), before))

    def _finish(self, call: _Call, result: Any) -> None:
        rule, target = call.rule, call.arguments[call.rule.target]
        tensors = [x for x in tree_leaves(result) if isinstance(x, Tensor)]
        given = {x._memory for x in tree_leaves(call.arguments) if isinstance(x, Tensor)}
        shared = any(tensor._memory in given for tensor in tensors)
        if rule.kind != "write" and (not tensors or shared != (rule.kind == "view")):
            return  # it raised, or returned a view in place of a copy or the reverse
        translation = rule.translate(result, *call.values)
        if translation is None:
            return
        if rule.kind == "view":
            view = self._holder(target), translation
            if result._memory in self._memories and result is not target:
                self._memories[result._memory].assign(result, Holder(result, view=view))
        elif rule.kind == "write":
            del self._objections[call.objections :]
            self._holder(target).root.value = call.before
            self._write(target, translation)
        else:
            values = [x for x in tree_leaves(translation) if x is not None]
            for tensor, value in zip(tensors, values, strict=True):
                self._memories[tensor._memory].define(tensor, self._placed(value, tensor))


def is_tracing() -> bool:
    return isinstance(observer(), Tracer)


def _arguments_of(frame: FrameType) -> list[Any]:
    names, rest, _, given = inspect.getargvalues(frame)
    return [given[name] for name in names] + (list(given[rest]) if rest else [])
