"""From a finished recorder to a Recording that can be replayed."""

from typing import Any

from cysinga._core import Device, launch
from cysinga._graph import constants, fusion, tidying
from cysinga._graph.memory import plan_memory
from cysinga._graph.recorder import Recorder
from cysinga._graph.recording import Plan, Recording
from cysinga._graph.steps import Buffer, Place, Step


def compile_recording(
    recorder: Recorder, arguments: list[Buffer], results: list[Place], device: Device
) -> tuple[Recording, bool]:
    """Also says whether it can be replayed more than once.

    The caller has dropped its references to the step's results, so that a tensor which still holds
    a temporary is one that the step has stored somewhere.
    """
    gradients = []
    for tensor, (is_read, before) in recorder.gradients.items():
        gradients.append((tensor, is_read, *map(recorder.place_of, (before, tensor.grad))))
        tensor.grad = before  # the first replay starts where the step did
    stored = _settle_roles(recorder, [*results, *(use[3] for use in gradients if use[3])])
    written = {buffer for step in recorder.steps for buffer in step.written()}

    once, always = _improved(recorder.steps, device)
    recording = Recording(
        recorder.snapshot,
        _plan(always, device),
        _plan(once, device) if once else None,
        arguments,
        gradients,
        results,
        recorder.signatures,
        written,
    )
    switched = any(block._signature != seen for block, seen in recorder.signatures.items())
    return recording, not stored and not switched and recorder.snapshot.holds()


def _settle_roles(recorder: Recorder, handed_out: list[Place]) -> bool:
    """Let go of the memory that the step took. Returns whether the step has kept any."""
    stored = False
    for buffer in recorder.buffers.values():
        block = buffer.block
        assert block is not None
        if buffer.role == "temporary" and block.ref_count:
            # If a kernel faults before this is written, it must not be left holding garbage.
            version = block._version
            launch("copy", (block._tensor("uint8", block.size, (1,), 0),), (0,))
            buffer.role, block._version, stored = "fixed", version, True
        elif buffer.role != "fixed":
            buffer.block = None
    recorder.buffers.clear()
    for place in handed_out:
        if place.buffer is not None and place.buffer.role == "temporary":
            place.buffer.role = "result"
    return stored


def _improved(steps: list[Step], device: Device) -> tuple[list[Step], list[Step]]:
    steps = [step for step in steps if step.host or any(x and x.nbytes for x in step.outputs)]
    steps = tidying.drop_dead_work(tidying.separate_versions(steps))
    steps = constants.fold_batch_norm(steps)
    steps = fusion.absorb_epilogues(fusion.gate_before_pooling(steps), device)
    once, always = constants.hoist_constants(constants.prepare_filters(steps, device))
    return once, fusion.chain_elementwise(always)


def _plan(steps: list[Step], device: Device) -> Plan:
    workspaces = [0 if step.host else device._workspace(step) or 0 for step in steps]
    offsets, arena_size = plan_memory(steps, workspaces)
    used = dict.fromkeys(b for step in steps for b in (*step.read(), *step.written()))
    outside = [buffer for buffer in used if buffer.role != "temporary"]
    addresses: dict[Any, tuple[int, int]] = {key: (0, offset) for key, offset in offsets.items()}
    addresses |= {buffer: (slot, 0) for slot, buffer in enumerate(outside, 1)}
    return Plan(device, device._program(steps, addresses), arena_size, outside, steps)
