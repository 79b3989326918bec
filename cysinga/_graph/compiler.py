"""From a finished recorder to a Recording that can be replayed."""

import threading
from typing import Any

from cysinga._core import Device, host_device
from cysinga._graph import constants, dce, followers, fusion, gradients
from cysinga._graph.memory import plan_memory
from cysinga._graph.nodes import Buffer, BufferView, Node
from cysinga._graph.recorder import Recorder, clear
from cysinga._graph.recording import Plan, Recording
from cysinga._utils import system

# The CPU's pool marks a block that it gets back, which makes a huge page of it resident.
LARGE_BYTES = 1 << 21

# Kernels are planned more than once, and another thread must not change their settings in between.
planning = threading.RLock()


def _forget_other_threads() -> None:
    global planning
    planning = threading.RLock()


system.after_fork(_forget_other_threads)


def compile_recording(
    recorder: Recorder, results: list[BufferView], device: Device
) -> tuple[Recording, bool]:
    """Also says whether it can be replayed more than once.

    The caller has dropped its references to the step's results and arguments, so that a tensor
    which still holds such memory is one that the step has stored somewhere.
    """
    recorder.forget_dead_leaves()
    uses = []
    for tensor, (is_read, before) in recorder.gradients.items():
        views = map(recorder.view_of, (before, tensor.grad))
        uses.append(gradients.GradientUse(tensor, is_read, *views))
        tensor.grad = before  # the first replay starts where the step did
    trained = {recorder.buffers.get(x._memory) for x in recorder.gradients if x.requires_grad}
    written = {buffer for node in recorder.nodes for buffer in node.written()}
    keeps_argument = any(buffer.block and buffer.block.ref_count for buffer in recorder.arguments)
    stored = _release_memory(recorder, device)
    for view in (*results, *(use.after for use in uses if use.after)):
        if view.buffer is not None and view.buffer.role == "temporary":
            view.buffer.role = "result"

    nodes = [n for n in recorder.nodes if n.host or any(x and x.nbytes for x in n.outputs)]
    nodes = dce.eliminate_dead_code(dce.separate_versions(nodes))
    gradients.sparsify(nodes, uses, results, device)
    with planning:
        once, always = _improved(nodes, device, trained, exact=recorder.went_backward)
        kept = gradients.leave_in_arena(always, uses, results) if device._borrows_arena else set()
        plan, preparation = (
            _plan(always, device, kept),
            _plan(once, device, set()) if once else None,
        )
    recording = Recording(
        plan,
        preparation,
        recorder.arguments,
        uses,
        results,
        recorder.signatures,
        written - stored,
    )
    switched = any(block._signature != seen for block, seen in recorder.signatures.items())
    return recording, not (stored or keeps_argument or switched) and recorder.guards.check()


def _release_memory(recorder: Recorder, device: Device) -> set[Buffer]:
    """Give back the memory that the step took. Returns the buffers that the step has kept."""
    stored, buffers = set(), list(recorder.buffers.values())
    recorder.finish()
    for buffer in buffers:
        if buffer.role == "temporary" and buffer.block and buffer.block.ref_count:
            clear(buffer.block)  # in case a kernel faults before this is written
            buffer.role = "fixed"
            stored.add(buffer)
        elif buffer.role != "fixed":
            buffer.block = None
            if buffer.size >= LARGE_BYTES and device is host_device():
                device._empty_pool()
    device._empty_pool()
    return stored


def _improved(
    nodes: list[Node], device: Device, trained: set[Buffer | None], *, exact: bool
) -> tuple[list[Node], list[Node]]:
    """With `exact`, leave out the passes that round otherwise than eager mode does."""
    if not exact:
        nodes = constants.fold_batch_norm(nodes)
    nodes = fusion.absorb_epilogues(fusion.mask_before_pooling(nodes), device)
    nodes = constants.pack_weights(nodes, device, trained)
    once, always = constants.hoist_constants(nodes)
    always = followers.recompute_batch_norm(fusion.chain_elementwise(always), device)
    return once, device._fuse(followers.gather_followers(always, device))


def _plan(nodes: list[Node], device: Device, kept: set[Buffer]) -> Plan:
    workspaces = [0 if node.host else device._workspace(node) or 0 for node in nodes]
    offsets, arena_size = plan_memory(nodes, workspaces, device._alignment, kept)
    used = dict.fromkeys(b for node in nodes for b in (*node.read(), *node.written()))
    outside = [buffer for buffer in used if buffer.role not in ("temporary", "local")]
    addresses: dict[Any, tuple[int, int]] = {key: (0, offset) for key, offset in offsets.items()}
    addresses |= {buffer: (slot, 0) for slot, buffer in enumerate(outside, 1)}
    program, arena_size = device._program(nodes, addresses, arena_size)
    return Plan(device, program, arena_size, outside, nodes, {b: offsets[b] for b in kept})
