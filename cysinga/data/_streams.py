"""Data that comes already in batches, and telling it from data that comes in rows."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from itertools import islice
from typing import Any

import numpy as np

from cysinga._distributed.process_group import ProcessGroup
from cysinga._utils import validate
from cysinga.data._batches import Batches
from cysinga.data._samples import Epoch, Samples, is_lazy
from cysinga.device import Device


class Stream:
    """An iterable of (x, y) batches. Where no targets are wanted, x alone will do."""

    def __init__(self, caller: str, source: Iterable[Any], *, targets: bool) -> None:
        self._caller, self._source, self._targets = caller, source, targets

    def batch_count(self, size: int) -> int | None:
        try:
            return len(self._source) if isinstance(self._source, Sized) else None
        except TypeError:  # a loader whose own source has no length
            return None

    def require_passes(self, count: int) -> None:
        if count > 1 and isinstance(self._source, Iterator):
            raise ValueError(
                f"{self._caller}: a {type(self._source).__name__} is used up after one epoch, and "
                f"{count} are wanted; pass a list, or an object whose __iter__ starts afresh"
            )

    def set_epoch(self, completed: int) -> None:
        if isinstance(self._source, Batches):
            self._source._epochs = completed

    def batches(
        self, size: int, device: Device, group: ProcessGroup | None = None, skip: int = 0
    ) -> Epoch:
        """Whatever random numbers the skipped batches take are drawn before this returns."""
        source = self._source
        # Batches makes only the shards that are wanted, but a subclass may have its own __iter__.
        if (group is not None or skip) and type(source) is Batches:
            place = (0, 1) if group is None else (group.rank, group.size)
            shards = source._prefetched_shards(*place, skip)
            return ((n, Samples(self._caller, *batch).whole(device)) for n, batch in shards)
        batches = self._as_given(device, group)
        if (found := sum(1 for _ in islice(batches, skip))) < skip:
            raise ValueError(
                f"{self._caller}: the run stopped after {skip} batches of an epoch, and the "
                f"iterable now gives only {found}"
            )
        return batches

    def _as_given(self, device: Device, group: ProcessGroup | None) -> Epoch:
        samples = None
        for columns in map(self._columns, self._source):
            samples = Samples(self._caller, *columns)
            if group is not None:  # not the inputs, which each rank may augment in its own way
                labels = Samples(self._caller, columns[1]).fingerprint()
                self._require_same(group, zlib.crc32(repr(labels).encode()))
            yield len(samples), samples.whole(device, group)
        if group is not None:
            self._require_same(group, -1)
        elif samples is None:
            raise ValueError(f"{self._caller}: the iterable gave no batches; it may be used up")

    def _require_same(self, group: ProcessGroup, checksum: int) -> None:
        if not group.all_agree("the next batch", checksum):
            raise ValueError(
                f"{self._caller}: the ranks have different batches. Each must give the same whole "
                "batches in the same order, and fit takes its shard; seed whatever shuffles them"
            )

    def fingerprint(self) -> Any:
        """What can be told of the data without drawing a batch from it."""
        source = self._source
        if isinstance(source, list | tuple):
            return [Samples(self._caller, *self._columns(b)).fingerprint() for b in _ends(source)]
        if isinstance(source, Batches):
            return source._fingerprint()
        return [type(source).__name__, self.batch_count(0)]

    def _columns(self, batch: Any) -> Sequence[Any]:
        if self._targets:
            if not isinstance(batch, tuple | list) or len(batch) != 2:
                found = f" of {len(batch)}" if isinstance(batch, tuple | list) else ""
                raise TypeError(
                    f"{self._caller}: without y, x must give (x, y) batches, but it gave a "
                    f"{type(batch).__name__}{found}"
                )
            return tuple(batch)
        if _is_batch(batch) and len(batch) <= 2:
            return (batch[0],)
        return (batch,)


BatchSource = Samples | Stream


def labelled_source(caller: str, x: Any, y: Any) -> BatchSource:
    if y is not None:
        if is_stream(x):
            raise TypeError(f"{caller}: an iterable of batches brings its own targets; leave y out")
        return Samples(caller, x, y)
    if is_stream(x) or (isinstance(x, list | tuple) and all(map(_is_batch, _ends(x)))):
        return Stream(caller, x, targets=True)
    raise TypeError(f"{caller}: give y too, or pass an iterable of (x, y) batches as x")


def input_source(caller: str, x: Any) -> BatchSource:
    if isinstance(x, Samples):
        return x
    is_list_of_batches = isinstance(x, list) and x and all(map(_is_batch, _ends(x)))
    if is_stream(x) or (is_list_of_batches and isinstance(x[0], tuple)):
        return Stream(caller, x, targets=False)
    return Samples(caller, x)


def with_validation(
    training: BatchSource, validation: Any
) -> tuple[BatchSource, BatchSource | None]:
    """What to train on, and what to validate on."""
    if validation is None:
        return training, None
    if isinstance(validation, float | np.floating):
        if not isinstance(training, Samples):
            raise TypeError("fit: a fraction cannot be held out of batches; give validation data")
        return training.split(validate.real("fit", "validation", validation, high=1))
    is_list = isinstance(validation, list) and all(map(_is_batch, _ends(validation)))
    if is_stream(validation) or is_list:
        return training, Stream("fit: validation", validation, targets=True)
    if isinstance(validation, tuple | list) and len(validation) == 2:
        return training, Samples("fit: validation", *validation)
    raise TypeError(
        "fit: validation must be batches, an (x, y) pair or a fraction, not a "
        f"{type(validation).__name__}"
    )


def is_stream(value: object) -> bool:
    if isinstance(value, str | bytes | list | tuple | range | Mapping):
        return False
    return isinstance(value, Iterable) and not hasattr(value, "__array__") and not is_lazy(value)


def _is_batch(value: object) -> bool:
    """Whether it is a tuple or list that starts with inputs, as opposed to a row of numbers."""
    if not isinstance(value, tuple | list) or not value:
        return False
    first = value[0]
    if isinstance(value, list) and isinstance(first, list):
        return False
    return isinstance(first, tuple | list | Mapping) or bool(getattr(first, "shape", ()))


def _ends(items: Sequence[Any]) -> list[Any]:
    return [*items[:1], *items[-1:]]
