"""Writing a step's launches down instead of running them."""

from collections.abc import Callable
from typing import Any

from cysinga._core import Block, Tensor, launch, set_observer
from cysinga._graph.observer import Observer, observed_by
from cysinga._graph.snapshot import Snapshot
from cysinga._graph.steps import Buffer, Place, Step


class Recorder(Observer):
    """Nothing runs while it records, so the memory that the step allocates stays untouched.

    If the step does something that could not be replayed, the recorder runs what it has so far
    and steps aside, and the step finishes eagerly. Either way its Python runs once.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__()
        self.snapshot = snapshot
        self.steps: list[Step] = []
        self.buffers: dict[Block, Buffer] = {}
        self.origins: dict[Buffer, int] = {}  # where in its block a given tensor starts
        self.signatures: dict[Block, int] = {}
        # For each older tensor whose .grad the step uses: whether it reads that first, and what.
        self.gradients: dict[Tensor, tuple[bool, Tensor | None]] = {}
        self.went_backward = False
        self.obstacle = ""

    def give(self, tensor: Tensor) -> Buffer:
        """Declare a tensor that each replay finds somewhere else."""
        block = tensor._memory
        buffer = self.buffers[block] = Buffer("given", block.size, block)
        self.origins[buffer] = tensor._offset * tensor.dtype.itemsize
        return buffer

    def place_of(self, operand: Any) -> Any:
        if not isinstance(operand, Tensor):
            return operand
        buffer = self._buffer_of(operand._memory)
        offset = operand._offset * operand.dtype.itemsize - self.origins.get(buffer, 0)
        return Place(buffer, offset, operand.shape, operand._steps, operand.dtype)

    def _buffer_of(self, block: Block) -> Buffer:
        if block not in self.buffers:
            self.buffers[block] = Buffer("fixed", block.size, block)
            self.signatures[block] = block._signature
        return self.buffers[block]

    def launch(self, kernel: str, outputs: Any, inputs: Any, *arguments: Any) -> None:
        places = [list(map(self.place_of, operands)) for operands in (outputs, inputs)]
        self.steps.append(Step(kernel, *places, *arguments, scope=self.scope))  # type: ignore[misc]
        for output in outputs:
            if output is not None:
                output._memory._version += 1

    def allocated(self, block: Block) -> None:
        self.buffers[block] = Buffer("temporary", block.size, block)

    def gradient_used(self, tensor: Tensor, gradient: Tensor | None, replacing: bool) -> None:
        if tensor in self.gradients or self._buffer_of(tensor._memory).role == "temporary":
            return
        self.gradients[tensor] = (False, None) if replacing else (True, gradient)
        if gradient is not None and not replacing:
            if gradient._memory in self.buffers or gradient._memory.ref_count > 1:
                self.cannot_replay("adds to a .grad that shares its memory")
            else:
                self.give(gradient)

    def going_back(self, scope: Any) -> None:
        super().going_back(scope)
        self.went_backward = True

    def watch(self, value: object) -> None:
        self.snapshot.add(value)

    def on_host(self, action: Callable[[], object]) -> None:
        self.steps.append(Step("host", host=action, scope=self.scope))

    def cannot_replay(self, reason: str) -> None:
        self.obstacle = reason
        set_observer(self.outer)
        self.run_eagerly()

    def run_eagerly(self) -> None:
        """Run the steps as they were written down, freeing memory along the way."""
        steps, self.steps = self.steps[::-1], []
        self.buffers.clear()
        with observed_by(self.outer):
            while steps:
                self._run(steps.pop())

    def _run(self, step: Step) -> None:
        if step.host:
            step.host()
            return
        outputs, inputs = (tuple(map(self._tensor_at, x)) for x in (step.outputs, step.inputs))
        for output in outputs:
            if output is not None:
                output._memory._version -= 1  # it was counted when the step was written down
        launch(step.kernel, outputs, inputs, step.ints, step.reals, step.fault)

    def _tensor_at(self, place: Any) -> Any:
        if not isinstance(place, Place):
            return place
        assert place.buffer is not None
        assert place.buffer.block is not None
        offset = place.offset + self.origins.get(place.buffer, 0)
        return place.buffer.block._tensor(place.dtype, place.shape, place.steps, offset)
