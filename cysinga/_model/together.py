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


def data_parallel_of(optimizer: Optimizer | None) -> DataParallel | None:
    return optimizer._ddp if isinstance(optimizer, DistOpt) else None


def weighted_loss(ddp: DataParallel, objective: Objective, means: Means) -> Tensor:
    """The loss to go back from. The library's own see to their weights themselves."""
    weight = objective.loss_weight(means, 0)
    loss: Tensor = means[0]
    if isinstance(weight, Tensor) and not ddp.has_rebalanced:
        return ddp.rebalanced(loss, weight)
    return loss


def prepare_shard(optimizer: Optimizer, batch: Any) -> None:
    """For a batch that the caller has cut, with `shard` or in another way."""
    if not isinstance(optimizer, DistOpt) or (ddp := optimizer._ddp) is None:
        return
    optimizer._sync_if_changed()
    shapes = [part.shape for part in tree_leaves(batch) if isinstance(part, Tensor) and part.ndim]
    count = shapes[0][0] if shapes else 1
    ddp.shard.set_counts(ddp.group.check("train_on_batch", count), ddp.group.rank)


def reduced_means(group: ProcessGroup | None, totals: Totals) -> dict[str, float]:
    if group is None:
        return totals.means()
    return totals.means(
        [each for sums in group.gather("the metrics", totals.sums()) for each in sums]
    )


def reduced_loss(group: ProcessGroup, objective: Objective, means: Means, count: int) -> Tensor:
    """The whole batch's loss."""
    weight = float(objective.loss_weight(means, count)) if count else 0.0
    parts = group.gather("the loss", (means[0].item() * weight if weight else 0.0, weight))
    total, weight = map(sum, zip(*parts, strict=True))
    return tensor.full((), total / (weight or 1), means[0].dtype, device=means[0].device)


def reduce_residuals(ddp: DataParallel, optimizer: DistOpt) -> dict[str, Tensor]:
    """What compression has held back on all ranks, by the parameter's place.

    Each rank keeps an equal part, so that this sum is all that a checkpoint needs.
    """
    totals = {}
    for index, own in _residuals(optimizer).items():
        totals[index] = tensor.zeros(own.shape, own.dtype, device=own.device)
        launch("copy", (totals[index],), (own,))
        AllReduce(ddp.group, totals[index]).run("the residuals")
    split_residuals(ddp, optimizer, totals)
    return totals


def split_residuals(ddp: DataParallel, optimizer: DistOpt, totals: dict[str, Tensor]) -> None:
    for index, own in _residuals(optimizer).items():
        if index in totals and totals[index].shape == own.shape:
            launch("copy", (own,), (totals[index].clone(own.device) / ddp.group.size,))


def _residuals(optimizer: DistOpt) -> dict[str, Tensor]:
    residuals = optimizer._current_buckets().residuals()
    return {
        str(index): residuals[p]
        for index, p in enumerate(optimizer._parameters())
        if p in residuals
    }
