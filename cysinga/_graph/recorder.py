"""Writing a step's launches down instead of running them."""

import weakref
from collections.abc import Callable
from typing import Any

from cysinga._core import Block, Device, Tensor, empty, host_device, launch, set_observer
from cysinga._engine.observer import Observer, observed_by
from cysinga._graph.guards import Guards
from cysinga._graph.nodes import Buffer, BufferView, Node
from cysinga._ops.random import GENERATORS

SWEEPS_PER_DOUBLING = 16  # of the memory in use. One at each allocation would take quadratic time


class Recorder(Observer):
    """Nothing runs while it records, so the memory that the step allocates stays untouched.

    If the step does something that could not be replayed, the recorder runs what it has so far
    (a graph break), and the step finishes eagerly. Either way its Python runs once.
    """

    defers = True

    def __init__(self, guards: Guards) -> None:
        super().__init__()
        self.guards = guards
        self.nodes: list[Node] = []
        self.device: Device | None = None  # that of the nodes
        self.buffers: dict[Block, Buffer] = {}
        self._resident: list[Block] = []  # the temporaries that take up a GPU's memory
        self._bytes_before_sweep = 0
        self.arguments: list[Buffer] = []
        self.origins: dict[Buffer, int] = {}  # where in its block a given tensor starts
        self.signatures: dict[Block, int] = {}
        # For each older tensor whose .grad the step uses: whether it reads that first, and what.
        self.gradients: dict[Tensor, tuple[bool, Tensor | None]] = {}
        self.overwritten: set[Tensor] = set()  # those that were there before the step
        self.went_backward = self.has_graph_break = False
        self.is_history_spent = False  # whether the last backward pass was the end of one
        self.break_reason: str | None = None  # why later calls should not try again

    def give(self, tensor: Tensor) -> Buffer:
        """Declare a tensor that each replay finds somewhere else."""
        block = tensor._memory
        buffer = self.buffers[block] = Buffer("given", block.size, block)
        self.origins[buffer] = tensor._offset * tensor.dtype.itemsize
        block._defer(True)
        return buffer

    def view_of(self, operand: Any) -> Any:
        if not isinstance(operand, Tensor):
            return operand
        buffer = self._buffer_of(operand._memory)
        offset = operand._offset * operand.dtype.itemsize - self.origins.get(buffer, 0)
        return BufferView(buffer, offset, operand.shape, operand._strides, operand.dtype)

    def _buffer_of(self, block: Block) -> Buffer:
        if block not in self.buffers:
            self.buffers[block] = Buffer("fixed", block.size, block)
            self.signatures[block] = block._signature
        return self.buffers[block]

    def launch(self, kernel: str, outputs: Any, inputs: Any, *arguments: Any) -> None:
        ints, reals, fault = arguments
        self.device = self.device or outputs[0].device
        if any(isinstance(x, Tensor) and x.device is not self.device for x in (*outputs, *inputs)):
            self.graph_break("works on more than one device")
            launch(kernel, outputs, inputs, *arguments)
            return
        views = [list(map(self.view_of, operands)) for operands in (outputs, inputs)]
        self.nodes.append(Node(kernel, views[0], views[1], ints, reals, fault, self.scope))
        for output in outputs:
            if output is not None:
                output._memory._version += 1
                if self.buffers[output._memory].role == "fixed":
                    self.overwritten.add(output)

    def allocated(self, block: Block) -> None:
        self.buffers[block] = Buffer("temporary", block.size, block)
        block._defer(True)
        if block.device is not host_device():  # where untouched memory costs nothing
            if self._bytes_before_sweep <= 0:
                self._release_unused()
            self._resident.append(block)
            self._bytes_before_sweep -= block.size

    def _release_unused(self) -> None:
        """Give back the temporaries that no tensor has any more. A graph break gets others."""
        for block in self._resident:
            if not block.ref_count:
                self.buffers.pop(block).block = None
        self._resident = [block for block in self._resident if block in self.buffers]
        self._bytes_before_sweep = (
            sum(block.size for block in self._resident) // SWEEPS_PER_DOUBLING
        )

    def gradient_used(self, tensor: Tensor, gradient: Tensor | None, replacing: bool) -> None:
        if tensor in self.gradients or self._buffer_of(tensor._memory).role != "fixed":
            return
        self.gradients[tensor] = (False, None) if replacing else (True, gradient)
        if gradient is not None and not replacing:
            if gradient._memory in self.buffers or gradient._memory.ref_count > 1:
                self.graph_break("adds to a .grad that shares its memory")
            else:
                self.give(gradient)

    def forget_dead_leaves(self) -> None:
        """A leaf that the step made of older memory, by `detach`, is a new one at each call."""
        uses = [(weakref.ref(tensor), use) for tensor, use in self.gradients.items()]
        self.gradients.clear()
        self.gradients.update((leaf, use) for ref, use in uses if (leaf := ref()) is not None)

    def going_back(self, scope: Any) -> None:
        super().going_back(scope)
        self.went_backward = True

    def went_back(self, created_graph: bool) -> None:
        super().went_back(created_graph)
        self.is_history_spent = not created_graph

    def watch(self, value: object) -> None:
        self.guards.add(value)

    def on_host(self, action: Callable[[], object]) -> None:
        self.nodes.append(Node("host", host=action, scope=self.scope))

    def before_drawing(self) -> None:
        states = [device._random_state for device in GENERATORS]
        if any(state is not None and state._memory in self.buffers for state in states):
            self.graph_break(None)  # the draws that were held back come first

    def graph_break(self, reason: str | None) -> None:
        self.break_reason = reason
        set_observer(self.outer)
        self.run_eagerly()

    def writes_shared_memory(self, arguments: list[Tensor]) -> bool:
        """Whether two buffers are the same memory, and the step writes one. The passes would take
        them to be independent."""
        written = {buffer for node in self.nodes for buffer in node.written()}
        blocks = {b: block for block, b in self.buffers.items() if b.role != "temporary"}
        suspects = [b for b, block in blocks.items() if block._is_borrowed]
        blocks.update(zip(self.arguments, (x._memory for x in arguments), strict=True))
        return any(
            other is not buffer and block._overlaps(blocks[buffer])
            for buffer in suspects
            for other, block in blocks.items()
            if buffer in written or other in written
        )

    def finish(self) -> None:
        """Let go of the step's tensors, and let other threads use them."""
        for block in self.buffers:
            block._defer(False)
        self.buffers.clear()
        self._resident.clear()
        self.overwritten.clear()

    def run_eagerly(self) -> None:
        """Run the nodes as they were written down, freeing memory along the way."""
        nodes, self.nodes, self.has_graph_break = self.nodes[::-1], [], True
        self.finish()
        with observed_by(self.outer):
            try:
                while nodes:
                    self._run(nodes[-1])
                    nodes.pop()
            except BaseException:
                self._abandon(nodes)
                raise

    def _abandon(self, nodes: list[Node]) -> None:
        """The step's Python has got ahead of a kernel that failed. Leave no garbage in sight."""
        unwritten = {b.block for node in nodes for b in node.written() if b.role == "temporary"}
        for tensor, (_, before) in self.gradients.items():
            if tensor.grad is not None and tensor.grad._memory in unwritten:
                tensor.grad = before
        for block in unwritten:
            if block is not None and block.ref_count:
                clear(block)

    def _run(self, node: Node) -> None:
        if node.host:
            node.host()
            return
        outputs, inputs = (tuple(map(self._tensor_at, x)) for x in (node.outputs, node.inputs))
        for output in outputs:
            if output is not None:
                # It was counted when the node was written down, unless its memory is new.
                output._memory._version = max(output._memory._version - 1, 0)
        launch(node.kernel, outputs, inputs, node.ints, node.reals, node.fault)

    def _tensor_at(self, view: Any) -> Any:
        if not isinstance(view, BufferView):
            return view
        assert view.buffer is not None
        if view.buffer.block is None:
            view.buffer.block = empty(view.buffer.size, "uint8", self.device)._memory
        offset = view.offset + self.origins.get(view.buffer, 0)
        return view.buffer.block._tensor(view.dtype, view.shape, view.strides, offset)


def clear(block: Block) -> None:
    """Fill with zeros, in a way that autograd does not count as a change."""
    version = block._version
    launch("copy", (block._tensor("uint8", block.size, (1,), 0),), (0,))
    block._version = version
