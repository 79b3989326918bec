"""Moving a program's arguments into its arena, and its results out."""

import itertools
from collections.abc import Iterable, Sequence

from cysinga._backends.cuda.launcher import Call, View, ceil_div
from cysinga._backends.cuda.source import Source, source


def slice_ends(code: Source, sizes: Iterable[int]) -> list[int]:
    """The `ends` of slices.cuh, for tensors of these sizes in bytes."""
    return [*itertools.accumulate(ceil_div(n, code.constants["SLICE_BYTES"]) for n in sizes)]


def copies_of(spans: Sequence[tuple[View, View]]) -> list[Call]:
    """Each span is a target and a source, as vectors of bytes."""
    code, calls = source("spans"), []
    most = code.constants["MOST_SPANS"]
    for start in range(0, len(spans), most):
        some = spans[start : start + most]
        sizes = [target.size for target, _ in some]
        ends = slice_ends(code, sizes)
        table = {"addresses": [*itertools.chain(*some)], "bytes": sizes, "ends": ends}
        calls.append(Call(code["copy_spans"], (ends[-1],), (len(some), table)))
    return calls
