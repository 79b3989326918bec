"""For loops of your own, on the ranks that ``mpiexec`` or ``srun`` starts. See `opt.DistOpt`.

In a process that is alone, it is rank 0 of 1, and none of this needs MPI.
"""

import functools
from typing import Any

import numpy as np

from cysinga import tensor
from cysinga._distributed import data_parallel, process_group, shards
from cysinga._engine import parallel
from cysinga._engine.autograd import is_grad_enabled
from cysinga._engine.observer import host_read, on_host
from cysinga._engine.pytree import tree_leaves, tree_map
from cysinga.tensor import Tensor

__all__ = ["barrier", "mean", "rank", "shard", "size"]


def rank() -> int:
    """This process's number, from 0."""
    return 0 if (group := process_group.current()) is None else group.rank


def size() -> int:
    """How many ranks there are."""
    return 1 if (group := process_group.current()) is None else group.size


def barrier() -> None:
    """Wait until every rank has called this, such as before reading what rank 0 has saved."""
    if (group := process_group.current()) is not None:
        on_host(functools.partial(group.check, "a barrier"))


def shard(*batch: Any) -> Any:
    """This rank's rows of a batch that every rank has: ``x, y = shard(x, y)``.

    Each argument is an array or a Tensor, or a tuple or dict of them. The next `backward` is
    weighted by the size of the shard, so the loss should be the mean over it. If there are fewer
    samples than ranks, a rank with none gets the first, with a weight of zero.
    """
    shapes = [tuple(getattr(part, "shape", ())) for part in tree_leaves(batch)]
    if () in shapes or len({shape[0] for shape in shapes}) != 1 or not shapes[0][0]:
        raise ValueError(
            "shard: expected arrays with one row per sample, but their shapes are "
            f"{', '.join(map(str, shapes)) or 'missing'}"
        )
    if (group := process_group.current()) is not None:
        total, current = shapes[0][0], data_parallel.activate(group).shard
        count = shards.count_of(total, group.rank, group.size)
        on_host(functools.partial(current.on_shard, count, total, is_grad_enabled()))
        current.is_single = total == 1  # a step that is being recorded asks now
        rows = shards.rows_of(total, group.rank, group.size)
        batch = tree_map(lambda part: part[rows], batch, data=True)
    return batch[0] if len(batch) == 1 else batch


def mean(value: Tensor | float) -> float:
    """The whole batch's value, from each rank's mean over its rows of the latest `shard`.

    The ranks count by their samples, whatever class weights or ignored labels a loss has.
    """
    host_read()
    array = tensor.to_numpy(value) if isinstance(value, Tensor) else np.asarray(value)
    number = float(array.item())
    if (group := process_group.current()) is None:
        return number
    current = shards.Shard(group.size) if parallel.active is None else parallel.active.shard
    current.on_mean()
    weighted = number * current.fraction if current.fraction else 0.0
    return float(sum(group.all_gather("a mean", weighted)))
