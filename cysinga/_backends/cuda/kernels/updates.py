"""The optimizers' updates. Those of other parameters may follow, with their counts of steps."""

from typing import Any

from cysinga._backends.cuda.kernels.spans import slice_ends
from cysinga._backends.cuda.launcher import Launch, Plan, View, planner
from cysinga._backends.cuda.source import source


@planner("sgd_update", signature="TTTdd")
@planner("adaptive_update", signature="TTTTTdld")
def _update(plan: Plan, value: View, *others: Any) -> None:
    code, is_sgd = source("updates", T=value.dtype), plan.name == "sgd_update"
    state, inputs = (others[:1], others[1:]) if is_sgd else (others[:3], others[3:])
    updates = [Launch(plan.name, (value, *state), inputs, plan.ints, plan.reals)]
    updates += [each for each in plan.followers if each.name == plan.name]
    increments = [each.inputs[1] for each in plan.followers if each.name == "add"]
    most = code.constants["MOST_PARAMETERS"]
    for start in range(0, len(updates), most):
        some = updates[start : start + most]
        sizes = [each.outputs[0].size for each in some]
        table = {
            "addresses": [x for each in some for x in _tensors(each)],
            "size": sizes,
            "rate_factor": [each.reals[0] for each in some],
            "decay": [each.reals[1] for each in some],
            "decoupled_decay": [] if is_sgd else [each.reals[2] for each in some],
            "ends": (ends := slice_ends(code, (n * value.dtype.itemsize for n in sizes))),
        }
        if increments:
            is_taken = increments[0] if isinstance(increments[0], View) else None
            plan.launch_each(code["count_steps"], len(some), len(some), table, is_taken)
        shared = *plan.ints, *plan.reals[3:], inputs[1], inputs[-1], plan.faults
        plan.launch(code[plan.name], ends[-1], len(some), table, *shared)


def _tensors(update: Launch) -> list[View | None]:
    if update.name == "sgd_update":
        return [update.outputs[0], None, update.outputs[1], None, update.inputs[0], None]
    return [*update.outputs, update.inputs[0], update.inputs[2]]
