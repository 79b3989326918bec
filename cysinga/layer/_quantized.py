"""Layers whose weights are int8."""

import math
from collections.abc import Sequence
from typing import Any

from cysinga import tensor
from cysinga._ops.quantized import (
    QUANTIZED,
    Window,
    dequantized,
    packed_shape,
    quantized,
    quantized_rows,
)
from cysinga._ops.spatial import is_unbatched
from cysinga._utils.validate import per_axis
from cysinga.layer._base import Layer
from cysinga.layer._composed import composed
from cysinga.layer._convolution import Conv2d
from cysinga.layer._linear import Embedding, Linear
from cysinga.layer._parameter import Buffer
from cysinga.tensor import Tensor


class _Quantized(Layer):
    def _create(self, outputs: int, depth: int, has_bias: bool) -> None:
        self._depth = depth
        self.integers = Buffer(tensor.zeros(packed_shape(outputs, depth), tensor.int8))
        self.scale = Buffer(tensor.zeros(outputs))
        self.bias = Buffer(tensor.zeros(outputs)) if has_bias else None

    @property
    def weight(self) -> Tensor:
        """In float32, for code that reads it directly."""
        return dequantized(self.integers, self.scale, self._depth)

    def _product(self, x: Tensor, axis: int, length: int, window: Window | None = None) -> Tensor:
        x = self._floats(x)
        if x.ndim < 1 or (window and x.ndim != 4) or x.shape[axis] != length:
            raise ValueError(f"{self._title}: expected {length} along axis {axis}, not {x.shape}")
        y: Tensor = QUANTIZED(x.as_type("float32"), self.integers, self.scale, self.bias, window)
        return y


@composed
class QuantizedLinear(_Quantized):
    in_features: int
    out_features: int
    has_bias: bool

    def __post_init__(self) -> None:
        self._create(self.out_features, self.in_features, self.has_bias)

    def forward(self, x: Tensor) -> Tensor:
        return self._product(x, -1, self.in_features)


@composed
class QuantizedEmbedding(_Quantized):
    num_embeddings: int
    embedding_dim: int

    def __post_init__(self) -> None:
        self._create(self.num_embeddings, self.embedding_dim, has_bias=False)

    def forward(self, ids: Tensor) -> Tensor:
        self._require_tensors(ids)
        if not ids._is_integer:
            raise TypeError(f"{self._title}: ids must be integers, not {ids.dtype}")
        return quantized_rows(self.integers, self.scale, self.embedding_dim, ids)

    def scores(self, x: Tensor) -> Tensor:
        """``x @ weight.T``, for a language model whose last layer shares the table."""
        return self._product(x, -1, self.embedding_dim)


@composed
class QuantizedConv2d(_Quantized):
    in_channels: int
    out_channels: int
    kernel_size: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    has_bias: bool

    def __post_init__(self) -> None:
        pairs: Any = (
            per_axis(self._title, name, getattr(self, name), int(name != "padding"), 2)
            for name in Window._fields
        )
        self._window = Window(*pairs)
        depth = self.in_channels * math.prod(self._window.kernel_size)
        self._create(self.out_channels, depth, self.has_bias)

    @property
    def weight(self) -> Tensor:
        shape = self.out_channels, *self.kernel_size, self.in_channels
        return super().weight.reshape(shape).transpose(0, 3, 1, 2)

    def forward(self, x: Tensor) -> Tensor:
        if is_unbatched(x, 2):
            return self.forward(x[None])[0]
        return self._product(x, 1, self.in_channels, self._window)


def in_int8(layer: Any) -> Layer | None:
    """None for a layer that stays as it is."""
    result: _Quantized
    if type(layer) not in (Linear, Embedding, Conv2d):
        return None
    weight, bias = layer.weight.detach(), getattr(layer, "bias", None)
    if type(layer) is Embedding:
        result = QuantizedEmbedding(num_embeddings=len(weight), embedding_dim=weight.shape[1])
    elif type(layer) is Linear:
        result = QuantizedLinear(
            in_features=weight.shape[1], out_features=len(weight), has_bias=bias is not None
        )
    else:
        padding = _even_padding(layer)
        if layer.groups > 1 or layer.padding_mode != "zeros" or padding is None:
            return None
        names = "in_channels", "out_channels", "kernel_size", "stride", "dilation"
        sizes = {name: getattr(layer, name) for name in names}
        result = QuantizedConv2d(**sizes, padding=padding, has_bias=bias is not None)
        weight = weight.transpose(0, 2, 3, 1).flatten(1)
    if not weight.isfinite().all():
        raise ValueError(f"quantize: the weight of {layer._title} has NaN or infinite values")
    result.to_device(weight.device).name = layer.name
    for target, value in zip((result.integers, result.scale), quantized(weight), strict=True):
        target.set_value(value)
    if result.bias is not None and bias is not None:
        result.bias.set_value(bias.detach())
    return result


def _even_padding(layer: Any) -> Sequence[int] | None:
    if not isinstance(layer.padding, str):
        return tuple(layer.padding)
    spans = [gap * (taps - 1) for gap, taps in zip(layer.dilation, layer.kernel_size, strict=True)]
    if layer.padding == "valid":
        return 0, 0
    return None if any(span % 2 for span in spans) else [span // 2 for span in spans]
