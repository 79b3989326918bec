"""Summing gradients over the ranks, a bucket at a time, while backward goes on."""

from __future__ import annotations

import functools
import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from cysinga import tensor
from cysinga._core import (
    Tensor,
    compute_dtype,
    dtype_code,
    empty_like,
    host_device,
    launch,
    observer,
)
from cysinga._distributed.all_reduce import AllReduce, SparseAllReduce
from cysinga._distributed.process_group import ProcessGroup
from cysinga._engine.observer import on_host, unobserved
from cysinga._utils import validate

# A model makes about this many buckets, within these sizes. Each costs a message's latency.
BUCKETS, LEAST_BYTES, MOST_BYTES = 4, 1 << 17, 25 << 20
_NEVER = 2**63  # beyond the number of any autograd node


class Compression(NamedTuple):
    float16: bool = False
    top_k: float | None = None
    threshold: float | None = None

    @staticmethod
    def checked(
        float16: bool = False, top_k: float | None = None, threshold: float | None = None
    ) -> Compression:
        if top_k is not None and threshold is not None:
            raise ValueError("DistOpt: give top_k or threshold, not both")
        if top_k is not None and not (top_k := validate.real("DistOpt", "top_k", top_k, high=1)):
            raise ValueError("DistOpt: top_k must be a fraction above 0")
        if threshold is not None:
            threshold = validate.real("DistOpt", "threshold", threshold)
        return Compression(validate.flag("DistOpt", "float16", float16), top_k, threshold)


class Bucket:
    """The gradients of some parameters, end to end, each in its parameter's layout."""

    def __init__(
        self, group: ProcessGroup, parameters: list[Tensor], compression: Compression
    ) -> None:
        self.parameters, self._group = parameters, group
        size, device = sum(p.size for p in parameters), parameters[0].device
        dtype = compute_dtype(parameters[0].dtype)
        half, top_k, threshold = compression
        sent_as = tensor.float16 if half else dtype
        self._rounding_error: Tensor | None = None
        if top_k is threshold is None:
            self.all_reduce = AllReduce(group, tensor.zeros(size, sent_as, device=device))
            kept = self._rounding_error = tensor.zeros(size, dtype, device=device) if half else None
        else:
            values, k = tensor.zeros(size, dtype, device=device), math.ceil((top_k or 0) * size)
            self.all_reduce = SparseAllReduce(group, values, sent_as, k, threshold)
            kept = self.all_reduce.residual
        self.sums = self._parts(self.all_reduce.values)
        self.residuals = {} if kept is None else self._parts(kept)

    def _parts(self, whole: Tensor) -> dict[Tensor, Tensor]:
        parts, start = {}, 0
        for parameter in self.parameters:
            parts[parameter] = whole._view(parameter.shape, empty_like(parameter)._strides, start)
            start += parameter.size
        return parts

    def send(self, gradients: Mapping[Tensor, Tensor]) -> None:
        if (error := self._rounding_error) is not None:
            exactly = (dtype_code(error.dtype),)
            for parameter, part in self.residuals.items():
                launch("add", (part,), (part, gradients.get(parameter, 0)), exactly)
            launch("copy", (self.all_reduce.values,), (error,))
            launch("subtract", (error,), (error, self.all_reduce.values), exactly)
        else:
            for parameter, part in self.sums.items():
                launch("copy", (part,), (gradients.get(parameter, 0),))
        on_host(self._start)

    def _start(self) -> None:
        self.all_reduce.start()
        self._group.bytes_sent += self.all_reduce.nbytes


class Buckets:
    """Those of one optimizer. They depend on its parameters alone, and the last come first."""

    def __init__(self, group: ProcessGroup, compression: Compression) -> None:
        self._group, self._compression = group, compression
        self._key: list[object] = []
        self.buckets: list[Bucket] = []
        self.signature = ""  # what has to be the same on every rank

    def rebuild(self, parameters: Sequence[Tensor]) -> None:
        trained = [p for p in reversed(parameters) if p.requires_grad and p.size]
        key: list[object] = [(id(p), p._memory) for p in trained]
        if key == self._key:
            return
        with unobserved():
            previous = self.residuals()
            self.buckets = [
                Bucket(self._group, ps, self._compression) for ps in _partition(trained)
            ]
            for parameter, part in self.residuals().items():
                if parameter in previous and previous[parameter].shape == part.shape:
                    launch("copy", (part,), (previous[parameter],))
        self._key = key
        indices = [index for index, p in enumerate(parameters) if p.requires_grad]
        layouts = [(p.shape, p._strides, p.dtype, p.device is host_device()) for p in trained]
        checksum = zlib.crc32(repr((indices, layouts, self._compression)).encode())
        self.signature = f"{len(trained)} parameters ({checksum:08x})"

    def residuals(self) -> dict[Tensor, Tensor]:
        """What compression has held back of each parameter's gradients."""
        return {p: part for bucket in self.buckets for p, part in bucket.residuals.items()}


def _bucket_key(parameter: Tensor) -> tuple[object, object]:
    return parameter.device, compute_dtype(parameter.dtype)


def _partition(parameters: list[Tensor]) -> Iterator[list[Tensor]]:
    sizes = [p.size * p.dtype.itemsize for p in parameters]
    limit = min(max(sum(sizes) // BUCKETS, LEAST_BYTES), MOST_BYTES)
    members: list[Tensor] = []
    filled = 0
    for parameter, size in zip(parameters, sizes, strict=True):
        if members and (filled >= limit or _bucket_key(parameter) != _bucket_key(members[0])):
            yield members
            members, filled = [], 0
        members.append(parameter)
        filled += size
    if members:
        yield members


class Reducer:
    """Reduces one backward pass. A bucket is sent when it and those before it are complete.

    Args:
        first_uses: For each leaf of the pass, the number of the earliest node that used it.
    """

    def __init__(
        self, group: ProcessGroup, sets: list[Buckets], first_uses: Mapping[Tensor, int]
    ) -> None:
        self._group = group
        self._buckets = [bucket for each in sets for bucket in each.buckets]
        self._what = f"backward through {' and '.join(each.signature for each in sets)}"
        self._waiting = [
            (min(first_uses.get(p, _NEVER) for p in bucket.parameters), bucket)
            for bucket in reversed(self._buckets)
        ]

    def reached(self, node: int, gradients: Mapping[Tensor, Tensor]) -> int:
        """The nodes after `node` are done. Returns the node below which to call again."""
        waiting = self._waiting
        while waiting and waiting[-1][0] > node:
            waiting.pop()[1].send(gradients)
        return waiting[-1][0] if waiting else 0

    def finish(self, gradients: dict[Tensor, Tensor]) -> None:
        """Replace this rank's gradients by the sums. What no rank has used gets none."""
        self.reached(-1, gradients)
        parts = [pair for bucket in self._buckets for pair in bucket.sums.items()]
        used = bytearray(parameter in gradients for parameter, _ in parts)
        is_recorded = observer() is not None and observer().defers
        on_host(functools.partial(_wait, self._group, self._what, self._buckets, used, is_recorded))
        for (parameter, part), is_used in zip(parts, used, strict=True):
            if is_used:
                gradients[parameter] = empty_like(parameter)
                launch("copy", (gradients[parameter],), (part,))


def _wait(
    group: ProcessGroup, what: str, buckets: list[Bucket], used: bytearray, is_recorded: bool
) -> None:
    """`used` becomes true of the parameters that any rank has a gradient for."""
    is_unanimous = group.all_agree(what, zlib.crc32(used))
    for bucket in buckets:
        bucket.all_reduce.finish()
    if is_unanimous:
        return
    anywhere = bytes(map(any, zip(*group.all_gather(what, used), strict=True)))
    if is_recorded and anywhere != used:
        raise ValueError(
            "backward: other ranks used parameters that this rank's recorded step does not; such "
            "a model has to run eagerly"
        )
    used[:] = anywhere
