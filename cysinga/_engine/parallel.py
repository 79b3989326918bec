"""Where operations, layers and optimizers learn that ranks train together."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from cysinga._core import Device, Tensor


class DataParallel(Protocol):
    """What the parts below `_distributed` use of its class of this name."""

    group: Any
    shard: Any
    per_rank_rng: bool

    def generator_on(self, device: Device) -> Tensor: ...
    def rebalanced(self, mean: Tensor, weight: Tensor) -> Tensor: ...
    def warn_if_unsummed(self, caller: str, parameters: Sequence[Tensor]) -> None: ...
    def spans_ranks(self, x: Tensor, *owned: Tensor | None) -> bool: ...
    def batch_gradients(self, part: Tensor, *own: Tensor) -> list[Tensor]: ...
    def batch_statistics(
        self, x: Tensor, running: Sequence[Tensor], momentum: float, eps: float
    ) -> tuple[Tensor, Tensor, Tensor]: ...


active: DataParallel | None = None  # once one of several ranks has made a DistOpt or a shard


@contextlib.contextmanager
def rng(*, per_rank: bool) -> Iterator[None]:
    """The noise of a forward pass must differ between the ranks, and new weights must not."""
    if active is None:
        yield
        return
    before, active.per_rank_rng = active.per_rank_rng, per_rank
    try:
        yield
    finally:
        active.per_rank_rng = before
