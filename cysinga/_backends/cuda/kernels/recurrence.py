"""One direction of a recurrent layer: a matrix product and a cell for each step."""

from typing import Any

from cysinga._backends.cuda.kernels.matmul import plan_matmul
from cysinga._backends.cuda.launcher import Plan, View, planner
from cysinga._backends.cuda.source import source


def _at(x: View | None, index: int) -> Any:
    return x and x.shifted(index * x.strides[0])._replace(shape=x.shape[1:], strides=x.strides[1:])


def _around(step: int, reverse: int, *slotted: View | None) -> list[Any]:
    """The states after a step, and then those before it."""
    return [_at(x, slot) for slot in (step + 1 - reverse, step + reverse) for x in slotted]


def _multiply(plan: Plan, used: int, c: View, a: View, b: View) -> None:
    """Every step's product takes the same scratch memory, from `used` on."""
    plan.workspace = used
    plan_matmul(plan, c, a, b, None)


@planner("recurrence", signature="TTTTTlT")
def _recurrence(plan: Plan, y: View, gates: View, states: View, cells: Any, *inputs: Any) -> None:
    (weight, lengths, bias), (cell, reverse), (steps, batch, hidden) = inputs, plan.ints, y.shape
    code, sums = source("recurrence", T=y.dtype, CELL=cell), plan.scratch(gates.shape[1:], y.dtype)
    if lengths:
        checked = batch, steps, lengths, plan.faults, plan.ticket
        plan.launch_each(code["check_lengths"], batch, *checked)
    flipped, used = weight._replace(shape=weight.shape[::-1], strides=(1, hidden)), plan.workspace
    for step in range(steps)[:: -1 if reverse else 1]:
        now = {"step": step, "batch": batch, "hidden": hidden}
        _multiply(plan, used, sums, _at(states, step + reverse), flipped)
        operands = _at(y, step), _at(gates, step), *_around(step, reverse, states, cells)
        plan.launch_each(code["cell"], batch * hidden, now, *operands, sums, bias, lengths)


@planner("recurrence_gradient", signature="TTTTTTTTTl")
def _gradient(
    plan: Plan, dprojected: View, drecurrent: Any, dh: View, dc: Any, *inputs: Any
) -> None:
    (dy, gates, states, cells, weight, lengths), (cell, reverse) = inputs, plan.ints
    kernel = source("recurrence", T=dy.dtype, CELL=cell)["cell_gradient"]
    sums, sent_back = plan.scratch(dh.shape, dh.dtype), None
    used = plan.workspace
    for step in range(dy.shape[0])[:: 1 if reverse else -1]:
        now = {"step": step, "batch": dh.shape[0], "hidden": dh.shape[1]}
        outputs = _at(dprojected, step), _at(drecurrent, step), dh, dc
        saved = _at(dy, step), _at(gates, step), *_around(step, reverse, states, cells), lengths
        plan.launch_each(kernel, dh.size, now, *outputs, sent_back, *saved)
        _multiply(plan, used, sums, outputs[1] or outputs[0], weight)
        sent_back = sums
    plan.launch_each(kernel, dh.size, now, None, None, dh, None, sums, *[None] * len(saved))
