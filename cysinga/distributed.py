"""For loops of your own, on the ranks that ``mpiexec`` or ``srun`` starts. See `opt.DistOpt`.

In a process that is alone, it is rank 0 of 1, and none of this needs MPI.
"""

import functools
from typing import Any

import numpy as np

from cysinga import tensor
from cysinga._distributed import data_parallel, process_group, shards
from cysinga._engine.autograd import is_grad_enabled
from cysinga._engine.observer import host_read, on_host
from cysinga._engine.pytree import tree_leaves, tree_map
from cysinga.tensor import Tensor

__all__ = ["barrier", "mean", "rank", "shard", "size"]


def rank() -> int:
    """This process's number, from 0."""
    return 0 if (ranks := process_group.current()) is None else ranks.rank


def size() -> int:
    """How many ranks there are."""
    return 1 if (ranks := process_group.current()) is None else ranks.size


def barrier() -> None:
    """Wait until every rank has called this, such as before reading what rank 0 has saved."""
    if (ranks := process_group.current()) is not None:
        on_host(functools.partial(ranks.call, "a barrier"))


def shard(*batch: Any) -> Any:
    """This rank's rows of a batch that every rank has: ``x, y = shard(x, y)``.

    Each argument is an array or a Tensor, or a tuple or dict of them. The next `backward` is
    weighted by the size of the share, so the loss should be the mean over it. If there are fewer
    samples than ranks, a rank with none gets the first, with a weight of zero.
    """
    shapes = [tuple(getattr(part, "shape", ())) for part in tree_leaves(batch)]
    if () in shapes or len({shape[0] for shape in shapes}) != 1 or not shapes[0][0]:
        raise ValueError(
            "shard: expected arrays with one row per sample, but their shapes are "
            f"{', '.join(map(str, shapes)) or 'missing'}"
        )
    if (ranks := process_group.current()) is not None:
        place = shapes[0][0], ranks.rank, ranks.size
        share, count = data_parallel.team_in(ranks).shard, shards.count_of(*place)
        on_host(functools.partial(share.note_shard, count, place[0], is_grad_enabled()))
        share.is_lone = place[0] == 1  # a step that is being recorded asks now
        rows = shards.rows_of(*place)
        batch = tree_map(lambda part: part[rows], batch, data=True)
    return batch[0] if len(batch) == 1 else batch


def mean(value: Tensor | float) -> float:
    """The whole batch's value, from each rank's mean over its share of the latest `shard`.

    The ranks count by their samples, whatever class weights or ignored labels a loss has.
    """
    host_read()
    number = float(
        np.asarray(tensor.to_numpy(value) if isinstance(value, Tensor) else value).item()
    )
    if (ranks := process_group.current()) is None:
        return number
    share = data_parallel.share_in(ranks)
    share.note_mean()
    return float(sum(ranks.gather("a mean", number * share.fraction if share.fraction else 0.0)))
