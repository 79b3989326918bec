"""What `fit` and `train_on_batch` add when several ranks train one model."""

from __future__ import annotations

from typing import Any

from cysinga import tensor
from cysinga._core import Tensor, launch
from cysinga._distributed.all_reduce import AllReduce
from cysinga._distributed.data_parallel import DataParallel
from cysinga._distributed.process_group import ProcessGroup
from cysinga._engine.pytree import tree_leaves
from cysinga._model.objective import Means, Objective, Totals
from cysinga.opt import DistOpt, Optimizer


def team_of(optimizer: Optimizer | None) -> DataParallel | None:
    return optimizer._team if isinstance(optimizer, DistOpt) else None


def weighted_loss(team: DataParallel, objective: Objective, means: Means) -> Tensor:
    """The loss to go back from. The library's own see to their weights themselves."""
    weight = objective.loss_weight(means, 0)
    loss: Tensor = means[0]
    if isinstance(weight, Tensor) and not team.has_rebalanced:
        return team.rebalanced(loss, weight)
    return loss


def prepare_share(optimizer: Optimizer, batch: Any) -> None:
    """For a batch that the caller has cut, with `shard` or in another way."""
    if not isinstance(optimizer, DistOpt) or (team := optimizer._team) is None:
        return
    optimizer._keep_in_step()
    shapes = [part.shape for part in tree_leaves(batch) if isinstance(part, Tensor) and part.ndim]
    count = shapes[0][0] if shapes else 1
    team.shard.note_counts(team.group.call("train_on_batch", count), team.group.rank)


def pooled_means(job: ProcessGroup | None, totals: Totals) -> dict[str, float]:
    if job is None:
        return totals.means()
    return totals.means(
        [each for sums in job.gather("the metrics", totals.sums()) for each in sums]
    )


def pooled_loss(job: ProcessGroup, objective: Objective, means: Means, count: int) -> Tensor:
    """The whole batch's loss."""
    weight = float(objective.loss_weight(means, count)) if count else 0.0
    parts = job.gather("the loss", (means[0].item() * weight if weight else 0.0, weight))
    total, weight = map(sum, zip(*parts, strict=True))
    return tensor.full((), total / (weight or 1), means[0].dtype, device=means[0].device)


def pool_remainders(team: DataParallel, optimizer: DistOpt) -> dict[str, Tensor]:
    """What compression has held back on all ranks, by the parameter's place.

    Each rank keeps an equal part, so that this sum is all that a checkpoint needs.
    """
    pooled = {}
    for place, own in _remainders(optimizer).items():
        total = AllReduce(team.group, own.size, own.dtype, own.device)
        pooled[place] = total.values.reshape(own.shape)
        launch("copy", (pooled[place],), (own,))
        team.exchange("the remainders", total)
    spread_remainders(team, optimizer, pooled)
    return pooled


def spread_remainders(team: DataParallel, optimizer: DistOpt, pooled: dict[str, Tensor]) -> None:
    for place, own in _remainders(optimizer).items():
        if place in pooled and pooled[place].shape == own.shape:
            launch("copy", (own,), (pooled[place].clone(own.device) / team.group.size,))


def _remainders(optimizer: DistOpt) -> dict[str, Tensor]:
    held = optimizer._arranged_buckets().remainders()
    return {str(place): held[p] for place, p in enumerate(optimizer._parameters()) if p in held}
