"""Each rank's part of a batch."""

import warnings
from collections.abc import Sequence

from cysinga import tensor
from cysinga._core import Device, Tensor, observer
from cysinga._engine.observer import unobserved


def rows_of(total: int, rank: int, size: int) -> slice:
    """Consecutive rows; the first ranks get one more. A rank with none gets the batch's first, as
    padding with a weight of zero, so that it runs the same steps as the others."""
    count = count_of(total, rank, size)
    start = rank * (total // size) + min(rank, total % size) if count else 0
    return slice(start, start + max(count, 1))


def count_of(total: int, rank: int, size: int) -> int:
    return total // size + (rank < total % size)


class Shard:
    """This rank's part of the current batch. It lives in tensors, so that a replay follows it.

    Attributes:
        count: The samples on this rank, which is 0 if it holds only padding.
        total: Those on all ranks, or 0 while it is not known and the shards are taken as equal.
        is_fresh: Whether `shard` has set it since the last backward pass.
    """

    _unwatched = ("count", "total", "is_fresh", "_size", "_totals", "_is_ambiguous", "_tensors")

    def __init__(self, size: int) -> None:
        self.count = self.total = 0
        self.is_single = self.is_fresh = self._is_ambiguous = False
        self._size = size
        self._totals: set[int] = set()
        self._tensors: dict[Device, tuple[Tensor, Tensor]] = {}

    @property
    def fraction(self) -> float:
        return self.count / self.total if self.total else 1 / self._size

    def set(self, count: int, total: int) -> None:
        """Whatever `shard` has cut before no longer matters."""
        self._is_ambiguous, self.is_single, self._totals = False, total == 1, set()
        if (count, total) != (self.count, self.total):
            self.count, self.total = count, total
            with unobserved():
                for fraction, mask in self._tensors.values():
                    fraction.set_value(self.fraction)
                    mask.set_value(self.fraction > 0)

    def on_shard(self, count: int, total: int, is_for_training: bool) -> None:
        earlier = self._totals
        self.set(count, total)
        self.is_fresh, self._totals = True, earlier | {total} if is_for_training else earlier

    def on_mean(self) -> None:
        """The latest batch may have been cut for that alone."""
        self._totals.discard(self.total)

    def set_counts(self, counts: Sequence[int], rank: int) -> None:
        """The rows that each rank has. They settle the shards, unless some are padding."""
        padded = {total for total in self._totals if total < self._size}
        if not (0 < self.total < self._size and max(counts) == 1):
            self.set(counts[rank], sum(counts))
        self._totals = padded

    def on_backward(self) -> None:
        """Batches that were cut ahead of time would all get the weight of the last."""
        if self.is_fresh:
            totals = {*self._totals, self.total}
            self._is_ambiguous = len(totals) > 1 and any(n % self._size for n in totals)
            if self._is_ambiguous:
                warnings.warn(
                    f"backward: shard has cut batches of {sorted(totals)} samples, and all of this "
                    "loss is weighted by the shards of the last; give each batch its own shard, "
                    "forward and backward, in that order",
                    RuntimeWarning,
                    stacklevel=2,
                )
        elif self._is_ambiguous:
            raise ValueError(
                "backward: shard has cut batches of several sizes, and it is not clear which this "
                "is; call shard just before each forward pass"
            )
        self.is_fresh = False
        self._totals.clear()

    def on(self, device: Device) -> tuple[Tensor, Tensor]:
        """The fraction of the batch that is here, and a mask: 1, or 0 for padding."""
        if device not in self._tensors:
            with unobserved():
                fraction = tensor.full((), self.fraction, tensor.float64, device=device)
                self._tensors[device] = fraction, tensor.full_like(fraction, self.fraction > 0)
        return self._tensors[device]

    def is_one_sample(self) -> bool:
        """Whether the whole batch is. A recording is only replayed while that stays so."""
        if observer() is not None:
            observer().watch(self)
        return self.is_single
