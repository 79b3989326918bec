"""Moving a program's arguments into its arena, and its results out."""

from collections.abc import Sequence

import numpy as np

from cysinga._backends.cuda.driver import Driver
from cysinga._backends.cuda.launcher import Call, View, ceil_div
from cysinga._backends.cuda.source import source

MOST_BLOCKS_PER_SPAN = 256
ARENA = View(0, 0, (), (), np.dtype("uint8"))

Span = tuple[int, int, int, int]  # a slot, an offset in it, an offset in the arena, and a size


class SpanCopier:
    def __init__(self, spans: Sequence[Span], *, inward: bool) -> None:
        code = source("spans")
        kernel, most = code["copy_spans"], code.constants["MOST_SPANS"]
        inner, outer = ("target", "source") if inward else ("source", "target")
        self._calls = []
        for start in range(0, len(spans), most):
            some = spans[start : start + most]
            sizes = [size for *_, size in some]
            blocks = min(ceil_div(max(sizes), 16 * kernel.threads), MOST_BLOCKS_PER_SPAN)
            described = {inner: [span[2] for span in some], outer: [], "bytes": sizes}
            call = Call(kernel, (blocks, len(some)), (described, ARENA))
            outside = call.values[0].view(kernel.parameters[0].dtype)[outer]
            self._calls.append((call, outside[0, : len(some)], some))

    def __call__(self, driver: Driver, slots: Sequence[int]) -> None:
        """Slot 0 is the arena."""
        for call, outside, spans in self._calls:
            outside[:] = [slots[slot] + offset - slots[0] for slot, offset, _, _ in spans]
            call(driver, slots)
