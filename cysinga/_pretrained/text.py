"""Models of text: a transformer over token ids, and the pooling of its outputs."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

import numpy as np

from cysinga import tensor
from cysinga._ops.rotary import rotation
from cysinga._ops.varlen_attention import membership
from cysinga._pretrained.model import Pretrained, _kind_of_first
from cysinga._pretrained.transformer import Layout
from cysinga.data._sequences import Ids, Tokens, padded_inputs
from cysinga.data._tokenizer import Tokenizer
from cysinga.layer import Buffer, Layer
from cysinga.layer._composed import composed
from cysinga.tensor import Tensor


@composed
class TextTransformer(Layer):
    """From ids to the features of each token or, with `pooling`, of each sequence.

    The ids are (batch, length), or packed as (tokens,) with `offsets` and `position_ids`.
    """

    tokens: Any
    positions: Any = None
    token_types: Any = None
    embedding: Any  # what follows the sum of those
    blocks: Any
    norm: Any = None
    projection: Any = None  # of the pooled features
    context: int  # the most tokens in a sequence
    first_position: int = 0
    rates: Sequence[float] | None = None  # of rotary embeddings
    pooling: Sequence[Literal["cls", "last", "max", "mean", "mean_sqrt_len"]] | None = None

    def __post_init__(self) -> None:
        self._rates = Buffer(tensor.from_numpy(np.array(self.rates, float))) if self.rates else None

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        *,
        offsets: Tensor | None = None,
        cache: Tensor | None = None,
    ) -> Tensor:
        self._require_tensors(input_ids)
        if offsets is None and (input_ids.ndim != 2 or not input_ids.shape[1]):
            raise ValueError(f"input_ids must be (batch, length), not {input_ids.shape}")
        if attention_mask is not None and attention_mask.shape != input_ids.shape:
            raise ValueError(
                f"attention_mask {attention_mask.shape} is unlike the ids {input_ids.shape}"
            )
        length, x = input_ids.shape[-1], self.tokens(input_ids)
        if offsets is None and length > self.context and attention_mask is None:
            raise ValueError(f"{length} tokens are more than the model's {self.context}")
        layout = Layout(offsets=offsets, longest=min(length, self.context))
        if cache is not None and position_ids is not None:
            layout = layout._replace(position=position_ids[0])
        if position_ids is None:
            position_ids = tensor.arange(length, device=x.device)[None]
            if attention_mask is not None:  # padding may reach past the last position
                is_real = attention_mask != 0
                position_ids = (
                    is_real.cumsum(1) - 1 if self.first_position else position_ids
                ) * is_real
        if attention_mask is not None:
            layout = layout._replace(
                mask=tensor.where(attention_mask != 0, 0, -math.inf)[:, None, None]
            )
        if self.token_types is not None:
            types = (
                tensor.zeros(1, "int64", device=x.device)
                if token_type_ids is None
                else token_type_ids
            )
            x = x + self.token_types(types)
        if self.positions is not None:
            x = x + self.positions(position_ids + self.first_position)
        if self._rates is not None:
            places = position_ids if offsets is not None else position_ids[:, None]
            layout = layout._replace(rotation=rotation(places, self._rates, x.dtype))
        x = self.embedding(x)
        for number, block in enumerate(self.blocks):
            x = block(x, layout if cache is None else layout._replace(cache=cache[number]))
        x = x if self.norm is None else self.norm(x)
        if self.pooling:
            x = tensor.concatenate(
                [pooled(x, it, attention_mask, offsets) for it in self.pooling], 1
            )
        found: Tensor = x if self.projection is None else self.projection(x)
        return found


def pooled(x: Tensor, how: str, mask: Tensor | None, offsets: Tensor | None) -> Tensor:
    """A row for each sequence, from its real tokens."""
    if offsets is not None:
        if how in ("cls", "last"):
            return x.take(offsets[:-1] if how == "cls" else offsets[1:] - 1, 0)
        is_real = membership(offsets, len(x))
    else:
        if how == "cls":
            return x[:, 0]
        is_real = tensor.ones_like(x[..., 0].detach(), "bool") if mask is None else mask != 0
    if how == "last":
        last = (is_real * tensor.arange(x.shape[1], device=x.device)).max(1)
        return x.gather(last[:, None, None], 1)[:, 0]
    if how == "max" and offsets is not None:
        owners = (tensor.arange(len(x), device=x.device) >= offsets[1:, None]).sum(0)
        lowest = tensor.full((len(offsets), x.shape[1]), -math.inf, x.dtype, device=x.device)
        return lowest.scatter(owners[:, None], x, 0, reduce="amax")[:-1]
    if how == "max":
        return tensor.where(is_real[..., None], x, -math.inf).max(1)
    counts = is_real.sum(1, keepdims=True).clip(1)
    weights = (is_real / (counts if how == "mean" else counts.sqrt())).as_type(x.dtype)
    return weights @ x if offsets is not None else (weights[:, None] @ x)[:, 0]


@composed
class TextModel(Pretrained):
    def _inputs(self, caller: str, x: Any) -> Any:
        if (texts := texts_of(caller, x)) is None:
            return x
        ids, types = self._encoded(caller, texts)
        if self.backbone.pooling:
            return Tokens(ids, types)
        return padded_inputs(ids, types, max(map(len, ids)))  # each token has an output

    def _encoded(self, caller: str, texts: list[Any]) -> tuple[list[Ids], list[Ids] | None]:
        ids, types = self._tokenizer(caller)._cut(caller, texts)
        has_types = self.backbone.token_types is not None and any(it.any() for it in types)
        return ids, types if has_types else None

    def _tokenizer(self, caller: str) -> Tokenizer:
        if not isinstance(tokenizer := self.preprocessing, Tokenizer):
            raise ValueError(f"{caller}: the model came without a tokenizer, so give it token ids")
        if tokenizer.max_length > self.backbone.context:
            raise ValueError(
                f"{caller}: max_length is {tokenizer.max_length}, and the model takes at most "
                f"{self.backbone.context} tokens"
            )
        return tokenizer

    def _example(self, example: Any) -> Any:
        if (texts := texts_of("export", example)) is None:
            return example
        ids, types = self._tokenizer("export")._cut("export", texts)
        # As in the ONNX files of transformers, whether or not the example has pairs.
        has_types = getattr(self.backbone.token_types, "num_embeddings", 0) > 1
        return padded_inputs(ids, types if has_types else None, max(map(len, ids)))

    def _embed_step(self, inputs: Any) -> Tensor:
        features = self._features_step(inputs)
        if not self.backbone.pooling:
            features = pooled(features, "mean", *layout_of(inputs))
        return self._as_embedding(features)

    def _frozen_version(self) -> object:
        return super()._frozen_version() if self.backbone.pooling else None

    def _with_new_head(self, outputs: int) -> Self:
        self.backbone.pooling = self.backbone.pooling or ["mean"]
        return super()._with_new_head(outputs)


def layout_of(inputs: Any) -> tuple[Tensor | None, Tensor | None]:
    """The mask and the offsets among a model's inputs."""
    if isinstance(inputs, Mapping):
        return inputs.get("attention_mask"), inputs.get("offsets")
    return inputs[1] if isinstance(inputs, tuple) and len(inputs) > 1 else None, None


def texts_of(caller: str, x: Any) -> list[Any] | None:
    """Strings or pairs of them, from a list, an array or a column. None for anything else."""
    if isinstance(x, str):
        raise TypeError(f"{caller}: expected a list of strings; put a single one in a list too")
    kind = _kind_of_first(x)
    if kind in (tuple, list, np.ndarray):
        kind = _kind_of_first(next(iter(x)))
    is_empty = isinstance(x, list) and not x
    has_text = kind is str or getattr(x, "dtype", None) == np.dtype(object)
    if not has_text and not (isinstance(x, list) and any(isinstance(it, str) for it in x)):
        if is_empty:
            raise ValueError(f"{caller}: there are no samples")
        return None
    texts = [tuple(it) if isinstance(it, list | np.ndarray) else it for it in x]
    for place, text in enumerate(texts):
        is_pair = (
            isinstance(text, tuple) and len(text) == 2 and all(isinstance(t, str) for t in text)
        )
        if not (isinstance(text, str) or is_pair):
            raise TypeError(
                f"{caller}: sample {place} is {text!r:.60}, not a str or a pair of them"
            )
    return texts
