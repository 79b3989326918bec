"""The transformer's blocks."""

from collections.abc import Callable
from typing import Any, ClassVar

from cysinga import functional, tensor
from cysinga._io.config import saveable
from cysinga._utils import validate
from cysinga.layer._activation import Dropout
from cysinga.layer._attention import MultiheadAttention
from cysinga.layer._layer_norm import LayerNorm
from cysinga.layer._linear import Linear
from cysinga.layer._sequence import SequenceLayer
from cysinga.tensor import Tensor


class _Block(SequenceLayer):
    _has_memory: ClassVar[bool]

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Callable[[Tensor], Tensor] = "relu",
        layer_norm_eps: float = 1e-5,
        batch_first: bool | None = None,
        norm_first: bool = False,
        bias: bool = True,
        *,
        dtype: Any = tensor.float32,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        title = self._title
        size = validate.integer(title, "d_model", d_model)
        hidden = validate.integer(title, "dim_feedforward", dim_feedforward)
        if not callable(activation) and activation not in ("relu", "gelu"):
            raise ValueError(
                f"{title}: activation must be 'relu', 'gelu' or callable, not {activation!r}"
            )
        self._set_batch_first(batch_first)
        self.norm_first = validate.flag(title, "norm_first", norm_first)
        shared: dict[str, Any] = {"bias": bias, "dtype": dtype}
        self.self_attn = MultiheadAttention(
            size, nhead, dropout=dropout, batch_first=batch_first, **shared
        )
        if self._has_memory:
            self.multihead_attn = MultiheadAttention(
                size, nhead, dropout=dropout, batch_first=batch_first, **shared
            )
        self.linear1 = Linear(size, hidden, **shared)
        self.dropout = Dropout(dropout)
        self.linear2 = Linear(hidden, size, **shared)
        self.norm1 = LayerNorm(size, eps=layer_norm_eps, **shared)
        self.norm2 = LayerNorm(size, eps=layer_norm_eps, **shared)
        self.dropout1, self.dropout2 = Dropout(dropout), Dropout(dropout)
        if self._has_memory:
            self.norm3 = LayerNorm(size, eps=layer_norm_eps, **shared)
            self.dropout3 = Dropout(dropout)
        known = (word for word in ("relu", "gelu") if getattr(functional, word) is activation)
        self.activation = next(known, activation)

    def _residual(
        self, x: Tensor, branch: Callable[[Tensor], Tensor], norm: LayerNorm, dropout: Dropout
    ) -> Tensor:
        return x + dropout(branch(norm(x))) if self.norm_first else norm(x + dropout(branch(x)))

    def _self_attention(
        self, x: Tensor, mask: Tensor | None, padding: Tensor | None, is_causal: bool
    ) -> Tensor:
        def attend(x: Tensor) -> Tensor:
            return self.self_attn(x, x, x, padding, False, mask, False, is_causal)[0]

        x = self._floats(x).as_type(self.linear1.dtype)
        return self._residual(x, attend, self.norm1, self.dropout1)

    def _feed_forward(self, x: Tensor) -> Tensor:
        chosen = self.activation
        activate = getattr(functional, chosen) if isinstance(chosen, str) else chosen
        return self.linear2(self.dropout(activate(self.linear1(x))))

    def _is_as_made(self) -> bool:
        def parts(*names: str) -> list[Any]:
            return [getattr(self, name) for name in names[: len(names) - 1 + self._has_memory]]

        attentions, norms = parts("self_attn", "multihead_attn"), parts("norm1", "norm2", "norm3")
        dropouts, first = parts("dropout", "dropout1", "dropout2", "dropout3"), self.self_attn
        kinds = {MultiheadAttention: attentions, LayerNorm: norms, Dropout: dropouts}
        return (
            all(type(part) is kind for kind, some in kinds.items() for part in some)
            and type(self.linear1) is type(self.linear2) is Linear
            and {(it.batch_first, it.num_heads, it.dropout) for it in attentions}
            == {(self.batch_first, first.num_heads, dropout.p) for dropout in dropouts}
            and not any(it.add_bias_kv or it.add_zero_attn for it in attentions)
            and len({norm.eps for norm in norms}) == len({it.p for it in dropouts}) == 1
        )

    def _arguments(self) -> dict[str, Any]:
        return super()._arguments() | {
            "d_model": self.self_attn.embed_dim,
            "nhead": self.self_attn.num_heads,
            "dim_feedforward": self.linear1.out_features,
            "dropout": self.dropout.p,
            "layer_norm_eps": self.norm1.eps,
            "bias": self.self_attn.bias,
            "dtype": self.linear1.dtype.name,
        }


@saveable
class TransformerEncoderLayer(_Block):
    """Self-attention and then a two-layer perceptron, each with a residual sum and a LayerNorm.

    It keeps the shape of its input. Dropout aside, it computes::

        x = norm1(x + self_attn(x, x, x))
        y = norm2(x + linear2(activation(linear1(x))))

    The parts have those names, which are PyTorch's.

    Args:
        d_model: The features of each step.
        nhead: The number of attention heads, which must divide `d_model`.
        dim_feedforward: The width of the perceptron's hidden layer.
        dropout: Of the attention weights, the hidden activations, and both branches' outputs.
        activation: "relu", "gelu", or a function or layer.
        batch_first: As for `LSTM`.
        norm_first: Normalize each branch's input, instead of the sum after it.

    Example:
        >>> block = layer.TransformerEncoderLayer(16, 4, dim_feedforward=32, batch_first=True)
        >>> lengths = tensor.from_numpy([5, 3])
        >>> padding = tensor.arange(5) >= lengths[:, None]  # True where attention is not allowed
        >>> block(tensor.randn((2, 5, 16)), src_key_padding_mask=padding).shape
        (2, 5, 16)
    """

    _has_memory = False

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        """A result of the shape of `src`. The masks are those of `MultiheadAttention`."""
        x = self._self_attention(src, src_mask, src_key_padding_mask, is_causal)
        return self._residual(x, self._feed_forward, self.norm2, self.dropout2)


@saveable
class TransformerDecoderLayer(_Block):
    """`TransformerEncoderLayer`, whose arguments it takes, with attention to a memory in between::

        x = norm1(x + self_attn(x, x, x))
        x = norm2(x + multihead_attn(x, memory, memory))
        y = norm3(x + linear2(activation(linear1(x))))

    Example:
        >>> block = layer.TransformerDecoderLayer(16, 4, dim_feedforward=32, batch_first=True)
        >>> block(tensor.randn((2, 5, 16)), tensor.randn((2, 9, 16)), tgt_is_causal=True).shape
        (2, 5, 16)
    """

    _has_memory = True

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Tensor:
        """A result of the shape of `tgt`. The masks are those of `MultiheadAttention`."""

        def attend(x: Tensor) -> Tensor:
            masks = memory_key_padding_mask, False, memory_mask, False, memory_is_causal
            return self.multihead_attn(x, memory, memory, *masks)[0]

        x = self._self_attention(tgt, tgt_mask, tgt_key_padding_mask, tgt_is_causal)
        x = self._residual(x, attend, self.norm2, self.dropout2)
        return self._residual(x, self._feed_forward, self.norm3, self.dropout3)
