"""The transformer block, which every family of text and of vision transformer is made of."""

from typing import Any, NamedTuple

from cysinga import functional, tensor
from cysinga._ops.attention import Settings
from cysinga._ops.rotary import Rotation, rotated
from cysinga._ops.varlen_attention import CACHED_ATTENTION, varlen_attention
from cysinga._utils import validate
from cysinga.layer import Layer, Parameter
from cysinga.layer._composed import composed
from cysinga.tensor import Tensor


class Layout(NamedTuple):
    """How the tokens of a batch belong together. They are (batch, length, width), or packed."""

    mask: Tensor | None = None  # added to the scores
    offsets: Tensor | None = None  # of sequences that are packed as (tokens, width)
    longest: int = 0
    rotation: Rotation | None = None
    cache: Tensor | None = None  # one sequence's (2, heads, capacity, depth) keys and values
    position: Tensor | None = None  # in the cache, if there is one new token


@composed
class SelfAttention(Layer):
    query: Any
    key: Any
    value: Any
    output: Any
    depth: int  # of a head
    dropout: float = 0.0
    is_causal: bool = False
    query_norm: Any = None
    key_norm: Any = None

    def __post_init__(self) -> None:
        validate.real("SelfAttention", "dropout", self.dropout, high=1)

    def forward(self, x: Tensor, layout: Layout) -> Any:
        def heads(projection: Any, norm: Any = None) -> Tensor:
            y = projection(x)
            y = y.reshape(*y.shape[:-1], y.shape[-1] // self.depth, self.depth)
            found: Tensor = (y if norm is None else norm(y)).swapaxes(-2, -3)
            return found

        q, k, v = (
            heads(self.query, self.query_norm),
            heads(self.key, self.key_norm),
            heads(self.value),
        )
        if layout.rotation is not None:
            q, k = rotated(q, layout.rotation), rotated(k, layout.rotation)
        return self.output(self._attend(q, k, v, layout).swapaxes(-2, -3).flatten(-2))

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, layout: Layout) -> Tensor:
        settings = Settings(self.is_causal, self.depth**-0.5, self.dropout * self.training)
        if layout.offsets is not None:
            return varlen_attention(q, k, v, layout.offsets, layout.longest, settings)
        if layout.cache is not None:
            keys, values = layout.cache
            places = slice(k.shape[2]) if layout.position is None else layout.position
            keys[:, places], values[:, places] = k[0], v[0]
            if layout.position is not None:
                grouped = q.reshape(len(keys), -1, self.depth)
                y: Tensor = CACHED_ATTENTION(grouped, keys, values, layout.position, settings.scale)
                return y.reshape(q.shape)
        return functional.scaled_dot_product_attention(
            q, k, v, layout.mask, settings.p, self.is_causal, enable_gqa=True
        )


@composed
class GatedMLP(Layer):
    gate: Any
    activation: Any
    up: Any
    down: Any

    def forward(self, x: Tensor) -> Any:
        return self.down(self.activation(self.gate(x)) * self.up(x))


@composed
class TransformerBlock(Layer):
    attention: Any
    attention_norm: Any
    mlp: Any
    mlp_norm: Any
    norm_first: bool

    def forward(self, x: Tensor, layout: Layout) -> Any:
        if self.norm_first:
            x = x + self.attention(self.attention_norm(x), layout)
            return x + self.mlp(self.mlp_norm(x))
        x = self.attention_norm(x + self.attention(x, layout))
        return self.mlp_norm(x + self.mlp(x))


@composed
class LayerScale(Layer):
    """A learnt factor for each feature."""

    features: int

    def __post_init__(self) -> None:
        self.weight = Parameter(tensor.ones(self.features))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.weight
