"""Low-rank adaptation (Hu and others, 2021)."""

import copy
from typing import Any

from cysinga.initializer import Constant
from cysinga.layer._base import Layer
from cysinga.layer._composed import composed
from cysinga.layer._convolution import Conv2d
from cysinga.layer._linear import Linear
from cysinga.layer._quantized import QuantizedLinear
from cysinga.tensor import Tensor


@composed
class LoRA(Layer):
    """``base(x) + up(down(x) * scale)``, where `down` has few outputs."""

    base: Any
    down: Any
    up: Any
    scale: float

    def forward(self, x: Tensor) -> Any:
        return self.base(x) + self.up(self.down(x) * self.scale)

    def merged(self) -> Any:
        """A single layer that computes the same."""
        if isinstance(self.base, QuantizedLinear):
            raise ValueError("merge_lora: int8 weights cannot take up the adapters' changes")
        merged, up, down = copy.deepcopy(self.base), self.up.weight, self.down.weight
        change = up.detach().flatten(1) @ down.detach().flatten(1) * self.scale
        merged.weight.set_value(merged.weight.detach() + change.reshape(merged.weight.shape))
        return merged


def adapted(base: Any, rank: int, scale: float) -> LoRA | None:
    """It starts as `base` is. None for a kind of layer that takes no adapter."""
    zero: Any = {"bias": False, "weight_spec": {"initializer": Constant(0)}}
    down: Layer
    up: Layer
    if type(base) in (Linear, QuantizedLinear):
        down, up = (
            Linear(base.in_features, rank, bias=False),
            Linear(rank, base.out_features, **zero),
        )
    elif type(base) is Conv2d and base.groups == 1:
        window = {name: getattr(base, name) for name in ("stride", "padding", "dilation")}
        down = Conv2d(base.in_channels, rank, base.kernel_size, bias=False, **window)
        up = Conv2d(rank, base.out_channels, 1, **zero)
    else:
        return None
    return (
        LoRA(base=base, down=down, up=up, scale=scale)
        .to_device(base._input_device())
        .train(base.training)
    )
