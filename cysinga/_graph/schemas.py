"""Names for the inputs and ints of the kernels that passes rewrite, in the order of a launch.

These kernels can finish a result before storing it. Such an epilogue adds `addend`, applies ReLU if
`relu` is set (or, if that is `CLAMP`, clamps between the two reals), and gives 0 wherever `mask` is
not positive. Only passes give the inputs from `addend` on. A kernel that gains an input or an int
is left alone by them until it is named here.
"""

from collections.abc import Sequence
from typing import Any

CLAMP = 2


class Schema:
    def __init__(self, inputs: str, ints: str = "_0 _1 _2 _3 _4 _5 _6 _7 relu") -> None:
        self.inputs, self.ints = inputs.split(), ints.split()
        self.own_inputs = self.inputs.index("addend")

    def bind(self, inputs: Sequence[Any], ints: Sequence[int]) -> dict[str, Any]:
        """An input that is left out is None, and an int 0."""
        given = (*zip(self.inputs, inputs, strict=False), *zip(self.ints, ints, strict=False))
        return dict.fromkeys(self.inputs) | dict.fromkeys(self.ints, 0) | dict(given)


_CONV = "stride_h stride_w pad_h pad_w dilation_h dilation_w groups algorithms relu"
_POOL = "stride_h stride_w pad_h pad_w window_h window_w count_padding _7 relu"

SCHEMAS = {
    "conv2d": Schema("x weight bias addend mask packed", _CONV),
    "conv2d_input_gradient": Schema("dy weight addend mask", _CONV),
    "batch_norm": Schema("x mean rstd weight bias addend mask"),
    "max_pool2d_gradient": Schema("dy argmax addend mask", _POOL),
    "avg_pool2d_gradient": Schema("dy addend mask", _POOL),
    "matmul": Schema("a b bias addend mask packed"),
}
