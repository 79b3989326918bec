"""Data parallelism within a step: backward, and the operations that look across samples."""

from __future__ import annotations

import functools
import warnings
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Protocol

from cysinga import tensor
from cysinga._core import Device, Tensor, compute_dtype, empty, launch
from cysinga._distributed.all_reduce import AllReduce
from cysinga._distributed.buckets import Buckets, Reducer
from cysinga._distributed.process_group import ProcessGroup
from cysinga._distributed.shards import Shard
from cysinga._engine import autograd, parallel
from cysinga._engine.function import Function
from cysinga._engine.observer import on_host, unobserved
from cysinga._graph.recording import forget_recordings


class DistributedOptimizer(Protocol):
    """An optimizer whose gradients are summed."""

    def _managed_tensors(self) -> Collection[Tensor]: ...
    def _current_buckets(self) -> Buckets: ...


@functools.cache
def activate(group: ProcessGroup) -> DataParallel:
    ddp = parallel.active = DataParallel(group)
    autograd.set_backward_hook(ddp.backward_hook)
    return ddp


def register(group: ProcessGroup, optimizer: DistributedOptimizer) -> DataParallel:
    ddp = activate(group)
    ddp.optimizers = [weakref.ref(optimizer), *(other for other in ddp.optimizers if other())]
    forget_recordings()
    return ddp


class DataParallel:
    """There is one in a process, whatever the number of optimizers.

    Attributes:
        optimizers: The newest first. It manages the parameters that an older one has too.
        per_rank_rng: Whether every draw is this rank's own. Those of dropout always are.
        has_rebalanced: Whether `rebalanced` has weighted a mean since this was cleared.
    """

    def __init__(self, group: ProcessGroup) -> None:
        self.group, self.shard = group, Shard(group.size)
        self.optimizers: list[Callable[[], DistributedOptimizer | None]] = []
        self.per_rank_rng = self.has_rebalanced = False
        self._reducer: Callable[[], Reducer | None] = lambda: None
        self._unsummed: set[int] = set()  # the leaves whose latest gradient is only a shard's

    def _optimizers_of(self, tensors: Collection[Tensor]) -> list[DistributedOptimizer]:
        found, left = [], set(tensors)
        for optimizer in filter(None, (reference() for reference in self.optimizers)):
            if not left.isdisjoint(managed := optimizer._managed_tensors()):
                found.append(optimizer)
                left.difference_update(managed)
        return found

    def backward_hook(
        self, first_uses: Mapping[Tensor, int], gradients: Sequence[Tensor]
    ) -> tuple[Reducer | None, Sequence[Tensor]]:
        """The reducer of this pass, and the gradients to start from, weighted by the shard."""
        optimizers = self._optimizers_of(first_uses)
        self._unsummed = set(map(id, first_uses)) if optimizers or self.shard.is_fresh else set()
        for optimizer in optimizers:
            self._unsummed.difference_update(map(id, optimizer._managed_tensors()))
        if not optimizers:
            return None, gradients
        if self._reducer() is not None:
            raise autograd.GradientError(
                "backward: with DistOpt, it cannot be called within another backward"
            )
        on_host(self.shard.on_backward)
        sets = [optimizer._current_buckets() for optimizer in optimizers]
        weighted = [_scaled(g, self.shard.on(g.device)[0]) for g in gradients]
        reducer = Reducer(self.group, sets, first_uses)
        self._reducer = weakref.ref(reducer)
        return reducer, weighted

    def warn_if_unsummed(self, caller: str, parameters: Sequence[Tensor]) -> None:
        if self._unsummed and not self._unsummed.isdisjoint(map(id, parameters)):
            warnings.warn(
                f"{caller}: its gradients are those of this rank's shard alone, so the ranks' "
                "weights will differ; wrap it in opt.DistOpt",
                RuntimeWarning,
                stacklevel=5,
            )

    def all_reduce(self, what: str, parts: Sequence[Tensor]) -> list[Tensor]:
        """The sums over the ranks of vectors, in float64. The step waits for them."""
        lengths = [part.size for part in parts]
        with unobserved():
            total = tensor.zeros(sum(lengths), tensor.float64, device=parts[0].device)
        views = [total._view((n,), (1,), sum(lengths[:i])) for i, n in enumerate(lengths)]
        for view, part in zip(views, parts, strict=True):
            launch("copy", (view,), (part,))
        what = f"{what} ({total.size} values)"
        on_host(functools.partial(AllReduce(self.group, total).run, what))
        return views

    def rebalanced(self, mean: Tensor, weight: Tensor) -> Tensor:
        """A mean over `weight`, whose gradient is to count by that and not by its samples."""
        if not mean.requires_grad or not self._optimizers_of(autograd.first_uses([mean])):
            return mean
        self.has_rebalanced = True
        fraction, mask = self.shard.on(mean.device)
        own = weight.detach().as_type(tensor.float64) * mask
        whole = self.all_reduce("the weight of the loss", [own])[0][0]
        return _ScaleGradient.apply(mean, tensor.where(own == 0, 0, own / (whole * fraction)))

    def generator_on(self, device: Device) -> Tensor:
        """A state for one draw. The shared generator moves on equally, whatever its size."""
        state = empty(2, tensor.int64, device)
        launch("integers", (state, device._random_state), (), (0, 2**62))
        state[0] += self.group.rank
        return state

    # Batch normalization.

    def spans_ranks(self, x: Tensor, *owned: Tensor | None) -> bool:
        """Whether a normalization of `x` with this weight and these buffers is synchronized."""
        if self._optimizers_of([buffer for buffer in owned if buffer is not None]):
            return True
        if x.requires_grad:
            return bool(self._optimizers_of(autograd.first_uses([x])))
        return self.shard.is_fresh and owned[0] is None

    def batch_statistics(
        self, x: Tensor, running: Sequence[Tensor], momentum: float, eps: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The whole batch's mean and 1 / std, and the part of its values that are on this rank."""
        x, rows, dtype = x.detach(), x.size // x.shape[1], compute_dtype(x.dtype)
        # With a momentum of 1, the kernel's running variance becomes that of these rows.
        mean, *spare, unbiased = (
            tensor.zeros(x.shape[1], dtype, device=x.device) for _ in range(4)
        )
        launch("batch_statistics", (mean, *spare, unbiased), (x,), (1,), (1.0, 1.0))
        count = self.shard.on(x.device)[1] * rows
        mean = mean.as_type(tensor.float64)
        squares = mean * mean
        if rows > 1:
            squares = squares + unbiased.as_type(tensor.float64) * ((rows - 1) / rows)
        # The running values go along, so that they are rank 0's even if they began otherwise.
        from_root = running if self.group.rank == 0 else list(map(tensor.zeros_like, running))
        total, sums, square_sums, *before = self.all_reduce(
            "batch normalization", [count, mean * count, squares * count, *from_root]
        )
        mean = sums / total
        variance = tensor.maximum(square_sums / total - mean * mean, 0)
        latest = mean, variance * (total / (total - 1))
        for buffer, old, new in zip(running, before, latest, strict=False):
            launch("copy", (buffer,), (old * (1 - momentum) + new * momentum,))
        return mean.as_type(dtype), tensor.rsqrt(variance + eps).as_type(dtype), count / total

    def batch_gradients(self, part: Tensor, *own: Tensor) -> list[Tensor]:
        """The whole batch's sums, for a kernel that divides them by this rank's rows."""
        sums = self.all_reduce("the gradient of batch normalization", own)
        return [(total * part).as_type(own[0].dtype) for total in sums]


def _scaled(gradient: Tensor, factor: Tensor) -> Tensor:
    return (gradient.detach() * factor).as_type(gradient.dtype)


class _ScaleGradient(Function):
    @staticmethod
    def forward(context: Any, x: Tensor, factor: Tensor) -> Tensor:
        context.save_for_backward(factor)
        return x

    @staticmethod
    def backward(context: Any, dy: Tensor) -> Tensor:
        return _scaled(dy, *context.saved_tensors)
