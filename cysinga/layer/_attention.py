"""Multi-head attention."""

import math
import sys
from collections.abc import Mapping
from typing import Any

from cysinga import functional, initializer, tensor
from cysinga._core import compute_dtype
from cysinga._engine.op import autocast
from cysinga._io.config import saveable
from cysinga._ops.attention import as_addend, attention_weights
from cysinga._utils import validate
from cysinga.device import Device
from cysinga.layer._lazy import LazyLayer, bind_sizes
from cysinga.layer._linear import Linear
from cysinga.layer._parameter import Parameter, Spec
from cysinga.layer._sequence import SequenceLayer
from cysinga.tensor import Tensor


@saveable
class MultiheadAttention(LazyLayer, SequenceLayer):
    """Scaled dot-product attention in `num_heads` heads, between projections in and out.

    Each head computes ``softmax(q @ k.T / sqrt(embed_dim / num_heads) + mask) @ v`` from its part
    of the projected query, key and value. The heads are concatenated and projected again.

    Write ``MultiheadAttention(256, 8)``, or ``MultiheadAttention(8)`` to take `embed_dim` from the
    first query. The parameters are `in_proj_weight` (3 * embed_dim, embed_dim), `in_proj_bias` and
    the Linear `out_proj`.

    Args:
        dropout: In training, the probability of zeroing each attention weight.
        add_bias_kv: Attend to one more key and value, the parameters `bias_k` and `bias_v`.
        add_zero_attn: Attend to one more key and value, which are zeros.
        kdim: The features of the keys, if not `embed_dim`. With this or `vdim`, `q_proj_weight`,
            `k_proj_weight` and `v_proj_weight` take the place of `in_proj_weight`.
        vdim: The same for the values.
        batch_first: As for `LSTM`.

    Example:
        >>> attend = layer.MultiheadAttention(16, 4, batch_first=True)
        >>> query, memory = tensor.randn((2, 5, 16)), tensor.randn((2, 7, 16))
        >>> output, weights = attend(query, memory, memory)
        >>> output.shape, weights.shape
        ((2, 5, 16), (2, 5, 7))
        >>> _, weights = attend(query, query, query, is_causal=True)
        >>> (weights[0, 1] > 0).tolist()  # the second step sees the first two
        [True, True, False, False, False]
    """

    _size_name = "embed_dim"
    embed_dim: int | None
    in_proj_weight: Parameter | None
    in_proj_bias: Parameter | None

    def __init__(
        self,
        *sizes: int | None,
        embed_dim: int | None = None,
        num_heads: int | None = None,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool | None = None,
        weight_spec: Spec | None = None,
        bias_spec: Spec | None = None,
        dtype: Any = tensor.float32,
        name: str | None = None,
    ) -> None:
        super().__init__(weight_spec=weight_spec, bias_spec=bias_spec, dtype=dtype, name=name)
        title = self._title
        embed_dim, num_heads = bind_sizes(title, sizes, embed_dim=embed_dim, num_heads=num_heads)
        self.num_heads = validate.integer(title, "num_heads", num_heads)
        self.dropout = validate.real(title, "dropout", dropout, high=1)
        self.bias = validate.flag(title, "bias", bias)
        self.add_bias_kv = validate.flag(title, "add_bias_kv", add_bias_kv)
        self.add_zero_attn = validate.flag(title, "add_zero_attn", add_zero_attn)
        self.kdim = None if kdim is None else validate.integer(title, "kdim", kdim)
        self.vdim = None if vdim is None else validate.integer(title, "vdim", vdim)
        self._set_batch_first(batch_first)
        self._materialize(embed_dim)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """The output, shaped like `query`, and the attention weights, (batch, L, S).

        A boolean mask is True where attention is *not* allowed, and a float one is added to the
        scores. A query that is allowed no key has weights of 0.

        Args:
            query: L steps, laid out as `batch_first` says, or one sequence with no batch axis.
            key: S steps, and so is `value`.
            key_padding_mask: (batch, S).
            need_weights: If False the weights are None, which is quicker and saves memory.
            attn_mask: (L, S), or (batch * num_heads, L, S).
            average_attn_weights: If False the weights are (batch, num_heads, L, S).
            is_causal: Also hide from each query the keys after its own position.
        """
        inputs = self._checked(query, key, value)
        q, k, v = map(self._heads, map(functional.linear, inputs, *self._projections()))
        mask = self._mask(attn_mask, key_padding_mask, q, k, batched=query.ndim == 3)
        if self.add_bias_kv or self.add_zero_attn:
            k, v, mask = self._with_extra_keys(q, k, v, mask, is_causal)
            is_causal = False
        p, weights = self.dropout if self.training else 0.0, None
        if need_weights:
            weights = attention_weights(q, k, mask, is_causal, q.shape[-1] ** -0.5, p)
            weights = weights.as_type(self.dtype)
            y = weights @ v
            weights = weights.mean(1) if average_attn_weights else weights
            weights = weights if query.ndim == 3 else weights[0]
        else:
            y = functional.scaled_dot_product_attention(q, k, v, mask, p, is_causal)
        y = y.transpose((0, 2, 1, 3) if self.batch_first else (2, 0, 1, 3))
        return self.out_proj(y.reshape(query.shape)), weights

    def _checked(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        self._require_tensors(query, key, value)
        shapes = f"query {query.shape}, key {key.shape} and value {value.shape}"
        if not 2 <= query.ndim == key.ndim == value.ndim <= 3:
            raise ValueError(f"{self._title}: {shapes} must all be {self._layout()}")
        axis = 0 if self.batch_first else 1
        if key.shape[:-1] != value.shape[:-1] or (
            query.ndim == 3 and query.shape[axis] != key.shape[axis]
        ):
            raise ValueError(f"{self._title}: {shapes} do not match as {self._layout()}")
        query = self._input(query, -1, self._layout())
        wanted = self.kdim or self.embed_dim, self.vdim or self.embed_dim
        if (key.shape[-1], value.shape[-1]) != wanted:
            raise ValueError(f"{self._title}: kdim and vdim are {wanted}, unlike {shapes}")
        # An input that is given twice is laid out once.
        ready = {id(x): x for x in (query, key, value)}
        ready = {number: autocast(self._cast(x)).contiguous() for number, x in ready.items()}
        return [ready[id(x)] for x in (query, key, value)]

    def _projections(self) -> tuple[list[Any], list[Any]]:
        biases: list[Any] = [None] * 3 if self.in_proj_bias is None else self.in_proj_bias.split(3)
        if self.in_proj_weight is None:
            return [getattr(self, f"{role}_proj_weight") for role in "qkv"], biases
        return self.in_proj_weight.split(3), biases

    def _heads(self, x: Tensor) -> Tensor:
        """A view as (batch, heads, steps, features of a head)."""
        x = x.reshape(*x.shape[:-1], self.num_heads, x.shape[-1] // self.num_heads)
        if x.ndim == 3:
            return x.swapaxes(0, 1)[None]
        return x.transpose((0, 2, 1, 3) if self.batch_first else (1, 2, 0, 3))

    def _mask(
        self, by_pair: Tensor | None, by_key: Tensor | None, q: Tensor, k: Tensor, *, batched: bool
    ) -> Tensor | None:
        """What the two masks together add to the scores."""
        (batch, heads, queries, _), keys = q.shape, k.shape[2]
        dtype, pairs = compute_dtype(self.dtype), (queries, keys)

        def addend(role: str, mask: Tensor, *shapes: tuple[int, ...]) -> Tensor:
            mask = as_addend(self._title, role, mask, dtype, hides=True)
            if mask.shape not in shapes:
                allowed = " or ".join(map(str, shapes))
                raise ValueError(f"{self._title}: {role} must be {allowed}, not {mask.shape}")
            return mask

        if by_pair is not None:
            by_pair = addend("attn_mask", by_pair, pairs, (batch * heads, *pairs))
            by_pair = by_pair if by_pair.ndim == 2 else by_pair.reshape(batch, heads, *pairs)
        if by_key is None:
            return by_pair
        by_key = addend("key_padding_mask", by_key, (batch, keys) if batched else (keys,))
        by_key = by_key.reshape(batch, 1, 1, keys)
        return by_key if by_pair is None else by_key + by_pair

    def _with_extra_keys(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Append the learned and the zero key and value, which no mask hides."""
        if is_causal:
            shape, dtype = (q.shape[2], k.shape[2]), compute_dtype(self.dtype)
            later = tensor.full(shape, -math.inf, dtype, device=q.device).triu(1)
            mask = later if mask is None else mask + later

        def extended(x: Tensor, role: str) -> Tensor:
            parts, step = [x], (*x.shape[:2], 1, x.shape[3])
            if self.add_bias_kv:
                parts.append(self._heads(getattr(self, role)).broadcast_to(step))
            if self.add_zero_attn:
                parts.append(tensor.zeros(step, x.dtype, device=x.device))
            return tensor.concatenate(parts, 2)

        if mask is not None:
            added = self.add_bias_kv + self.add_zero_attn
            mask = tensor.pad(mask, [(0, 0)] * (mask.ndim - 1) + [(0, added)])
        return extended(k, "bias_k"), extended(v, "bias_v"), mask

    def _create(self, size: int, device: Device | None) -> None:
        if size % self.num_heads:
            raise ValueError(
                f"{self._title}: embed_dim {size} does not divide into {self.num_heads} heads"
            )
        xavier, zero = initializer.Xavier(), initializer.Constant(0)
        features = size, self.kdim or size, self.vdim or size
        self.in_proj_weight = None
        if len(set(features)) == 1:
            self.in_proj_weight = self._parameter("weight", (3 * size, size), device, xavier)
        else:
            for role, length in zip("qkv", features, strict=True):
                weight = self._parameter("weight", (size, length), device, xavier)
                setattr(self, f"{role}_proj_weight", weight)
        self.in_proj_bias = (
            self._parameter("bias", (3 * size,), device, zero) if self.bias else None
        )
        for role in ("bias_k", "bias_v") if self.add_bias_kv else ():
            normal = initializer.Gaussian(0, 1 / math.sqrt(size))
            setattr(self, role, self._parameter("bias", (1, 1, size), device, normal))
        weight_spec, bias_spec = self._specs.weight, self._specs.bias
        if bias_spec.get("initializer") is None:
            bias_spec = bias_spec | {"initializer": zero}
        self.out_proj = Linear(
            size, bias=self.bias, weight_spec=weight_spec, bias_spec=bias_spec, dtype=self.dtype
        )
        self.out_proj._frozen = self._frozen
        self.out_proj._materialize(size, device)

    def _size_from(self, shapes: Mapping[str, tuple[int, ...]]) -> int | None:
        size, *_ = shapes.get("out_proj.weight") or (0,)
        return size if size and size % self.num_heads == 0 else self.num_heads


def __getattr__(name: str) -> Any:
    """Older pickles look for this here."""
    if name != "TransformerEncoderLayer":
        raise AttributeError(name)
    return getattr(sys.modules[__package__], name)
