"""Passes that simplify a recording without touching its kernels."""

from cysinga._graph.steps import Buffer, Place, Step
from cysinga._ops.elementwise import KERNELS as ELEMENTWISE


def overwrites(step: Step) -> bool:
    """Whether the step writes each element of its output from the inputs at that position only."""
    return step.kernel in ELEMENTWISE or step.kernel in ("copy", "chain")


def separate_versions(steps: list[Step]) -> list[Step]:
    """Give a temporary a new buffer whenever all of it is overwritten.

    Then most values have one writer, which the other passes rely on. The memory plan puts the
    writes back in place.
    """
    latest: dict[Buffer | None, Buffer | None] = {}

    def current(operand: object) -> object:
        if isinstance(operand, Place) and operand.buffer in latest:
            return operand._replace(buffer=latest[operand.buffer])
        return operand

    for step in steps:
        step.inputs = list(map(current, step.inputs))
        if overwrites(step) and step.outputs[0].is_whole_temporary:
            latest[step.outputs[0].buffer] = step.outputs[0].fresh().buffer
        step.outputs = list(map(current, step.outputs))
    return steps


def drop_dead_work(steps: list[Step]) -> list[Step]:
    """Keep what reaches memory outside the step, calls Python, or could raise an error."""
    needed: set[Buffer] = set()
    kept = []
    for step in reversed(steps):
        useful = any(buffer.role != "temporary" or buffer in needed for buffer in step.written())
        if useful or step.host or step.fault:
            needed.update(step.read(), step.written())
            kept.append(step)
    return kept[::-1]
