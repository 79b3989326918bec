"""Summing gradients over the ranks, a bucket at a time, while backward goes on."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from cysinga import tensor
from cysinga._core import Tensor, dtype_code, empty_like, host_device, launch, observer
from cysinga._distributed.all_reduce import AllReduce, SparseAllReduce
from cysinga._distributed.process_group import ProcessGroup
from cysinga._engine.observer import on_host, unobserved
from cysinga._utils import validate

# A model makes about this many buckets, within these sizes. Each costs a message's latency.
BUCKETS, LEAST_BYTES, MOST_BYTES = 4, 1 << 17, 25 << 20
_NEVER = 2**63  # beyond the number of any recorded step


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
    """The gradients of some parameters, end to end, each lying as its parameter does."""

    def __init__(
        self, job: ProcessGroup, parameters: list[Tensor], compression: Compression
    ) -> None:
        self.parameters, self._job = parameters, job
        size, device = sum(p.size for p in parameters), parameters[0].device
        dtype = _summed_as(parameters[0])
        half, top_k, threshold = compression
        sent_as = tensor.float16 if half else dtype
        self.remainder: Tensor | None = None
        self._rounds = half and top_k is threshold is None
        if top_k is threshold is None:
            self.sum = AllReduce(job, size, sent_as, device)
            if half:
                self.remainder = tensor.zeros(size, dtype, device=device)
        else:
            self.sum = SparseAllReduce(
                job, size, dtype, device, sent_as=sent_as, top_k=top_k, threshold=threshold
            )
            self.remainder = self.sum.remainder
        self.sums = self._parts(self.sum.values)
        self.remainders = {} if self.remainder is None else self._parts(self.remainder)

    def _parts(self, whole: Tensor) -> dict[Tensor, Tensor]:
        parts, start = {}, 0
        for parameter in self.parameters:
            parts[parameter] = whole._view(parameter.shape, empty_like(parameter)._strides, start)
            start += parameter.size
        return parts

    def send(self, gradients: Mapping[Tensor, Tensor]) -> None:
        if self._rounds:
            assert self.remainder is not None
            exactly = (dtype_code(self.remainder.dtype),)
            for parameter, part in self.remainders.items():
                launch("add", (part,), (part, gradients.get(parameter, 0)), exactly)
            launch("copy", (self.sum.values,), (self.remainder,))
            launch("subtract", (self.remainder,), (self.remainder, self.sum.values), exactly)
        else:
            for parameter, part in self.sums.items():
                launch("copy", (part,), (gradients.get(parameter, 0),))
        on_host(self._start)

    def _start(self) -> None:
        self.sum.start()
        self._job.bytes_given += self.sum.nbytes


class Buckets:
    """Those of one optimizer. They depend on its parameters alone, and the last come first."""

    def __init__(self, job: ProcessGroup, compression: Compression) -> None:
        self._job, self._compression = job, compression
        self._made_for: list[object] = []
        self.buckets: list[Bucket] = []
        self.outline = ""  # what has to be the same on every rank

    def arrange(self, parameters: Sequence[Tensor]) -> None:
        trained = [p for p in reversed(parameters) if p.requires_grad and p.size]
        key: list[object] = [(id(p), p._memory) for p in trained]
        if key == self._made_for:
            return
        with unobserved():
            carried = self.remainders()
            self.buckets = [Bucket(self._job, run, self._compression) for run in _runs(trained)]
            for parameter, part in self.remainders().items():
                if parameter in carried and carried[parameter].shape == part.shape:
                    launch("copy", (part,), (carried[parameter],))
        self._made_for = key
        places = [place for place, p in enumerate(parameters) if p.requires_grad]
        layouts = [(p.shape, p._strides, p.dtype, p.device is host_device()) for p in trained]
        checksum = zlib.crc32(repr((places, layouts, self._compression)).encode())
        self.outline = f"{len(trained)} parameters ({checksum:08x})"

    def remainders(self) -> dict[Tensor, Tensor]:
        """What compression has held back of each parameter's gradients."""
        return {p: part for bucket in self.buckets for p, part in bucket.remainders.items()}


def _summed_as(parameter: Tensor) -> Any:
    return tensor.float32 if parameter.dtype is tensor.float16 else parameter.dtype


def _runs(parameters: list[Tensor]) -> Iterator[list[Tensor]]:
    sizes = [p.size * p.dtype.itemsize for p in parameters]
    limit = min(max(sum(sizes) // BUCKETS, LEAST_BYTES), MOST_BYTES)
    run: list[Tensor] = []
    filled = 0
    for parameter, size in zip(parameters, sizes, strict=True):
        kind = parameter.device, _summed_as(parameter)
        if run and (filled >= limit or kind != (run[0].device, _summed_as(run[0]))):
            yield run
            run, filled = [], 0
        run.append(parameter)
        filled += size
    if run:
        yield run


class Reducer:
    """Follows one backward pass. A bucket goes when it and those before it are complete.

    Args:
        first_uses: For each leaf of the pass, the number of the earliest step that used it.
    """

    def __init__(
        self, job: ProcessGroup, sets: list[Buckets], first_uses: Mapping[Tensor, int]
    ) -> None:
        self._job = job
        self._buckets = [bucket for each in sets for bucket in each.buckets]
        self._what = f"backward through {' and '.join(each.outline for each in sets)}"
        self._waiting = [
            (min(first_uses.get(p, _NEVER) for p in bucket.parameters), bucket)
            for bucket in reversed(self._buckets)
        ]

    def reached(self, step: int, gradients: Mapping[Tensor, Tensor]) -> int:
        """The steps after `step` are done. Returns the step below which to call again."""
        waiting = self._waiting
        while waiting and waiting[-1][0] > step:
            waiting.pop()[1].send(gradients)
        return waiting[-1][0] if waiting else 0

    def finish(self, gradients: dict[Tensor, Tensor]) -> None:
        """Replace this rank's gradients by the sums. What no rank has used gets none."""
        self.reached(-1, gradients)
        parts = [pair for bucket in self._buckets for pair in bucket.sums.items()]
        used = bytearray(parameter in gradients for parameter, _ in parts)
        is_recorded = observer() is not None and observer().defers
        on_host(functools.partial(_wait, self._job, self._what, self._buckets, used, is_recorded))
        for (parameter, part), is_used in zip(parts, used, strict=True):
            if is_used:
                gradients[parameter] = empty_like(parameter)
                launch("copy", (gradients[parameter],), (part,))


def _wait(
    job: ProcessGroup, what: str, buckets: list[Bucket], used: bytearray, is_recorded: bool
) -> None:
    """`used` becomes true of the parameters that any rank has a gradient for."""
    is_unanimous = len(set(job.call(what, zlib.crc32(used)))) == 1
    for bucket in buckets:
        bucket.sum.finish()
    if is_unanimous:
        return
    anywhere = bytes(map(any, zip(*job.gather(what, used), strict=True)))
    if is_recorded and anywhere != used:
        raise ValueError(
            "backward: other ranks used parameters that this rank's recorded step does not; such "
            "a model has to run eagerly"
        )
    used[:] = anywhere
