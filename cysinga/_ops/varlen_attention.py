"""Attention over sequences whose lengths are data, so that one recording serves for them all.

Sequences that are packed end to end have kernels like those of `attention.py`, whose mask gives way
to `offsets`, and whose ints are (causal, longest):

    varlen_attention: y <- query, key, value, offsets, generator
    varlen_attention_gradient: dquery, dkey, dvalue <- query, key, value, offsets, generator, dy

Sequence i has the tokens from ``offsets[i]`` to ``offsets[i + 1]``. The results of those after the
last are 0. In a head's (tokens, longest) noise, a sequence's square starts at its first row.

One new token attends to those that a cache has up to its `position`, with the real (scale,):

    cached_attention: y <- query, keys, values, position

`query` and `y` are (groups, heads of a group, depth), and the cache (groups, capacity, depth).
"""

import math
from typing import Any

from cysinga._core import Tensor, compute_dtype, empty, launch
from cysinga._engine.op import Op
from cysinga._ops import reductions, table
from cysinga._ops.attention import (
    Settings,
    attention_gradients,
    attention_weights,
    empty_rows_like,
    scaled_dot_product_attention,
    with_dense_rows,
)
from cysinga._ops.copies import as_type, contiguous
from cysinga._ops.creation import count_up
from cysinga._ops.pointwise import clip, where
from cysinga._ops.random import noise_from, skip_noise
from cysinga._ops.selection import take
from cysinga._ops.views import broadcast_to, reshape


def membership(offsets: Tensor, tokens: int) -> Tensor:
    """(sequences, tokens), true where the token is of that sequence."""
    places = count_up(tokens, offsets.device)
    return (offsets[:-1, None] <= places) & (places < offsets[1:, None])


def _forward(context: Any, *operands: Any) -> Tensor:
    *matrices, offsets, generator, settings, longest = operands
    inputs = *map(with_dense_rows, matrices), contiguous(offsets), generator
    y = empty_rows_like(inputs[0], inputs[2].shape[-1])
    context.settings = numbers = (settings.causal, longest), settings[1:]
    launch("varlen_attention", (y,), inputs, *numbers)
    context.save_for_backward(*inputs)
    return y


def _composite(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    offsets: Tensor,
    generator: Any,
    settings: Settings,
    longest: int,
) -> Tensor:
    tokens, dtype = query.shape[-2], compute_dtype(query.dtype)
    within, places = membership(offsets, tokens), count_up(tokens, query.device)
    first, end = (reductions.sum(within * it[:, None], 0) for it in (offsets[:-1], offsets[1:]))
    is_seen = (first[:, None] <= places) & (places < end[:, None])
    mask = as_type(where(is_seen, 0, -math.inf), dtype)
    weights = attention_weights(query, key, mask, settings.causal, settings.scale, 0)
    if generator is not None:
        noise = noise_from(
            generator, empty((*query.shape[:-2], tokens * longest), dtype, key.device)
        )
        rows = first * (longest - 1) + (places - first) * (end - first)
        drawn = take(noise, clip(rows[:, None] + places, 0, tokens * longest - 1), -1)
        weights = table.drop(weights, drawn, settings.p)
    return weights @ value


VARLEN_ATTENTION = Op(
    "varlen_attention",
    _forward,
    lambda context, dy: attention_gradients(
        dy, context.saved_tensors, context.settings, "varlen_attention_gradient"
    ),
    composite=_composite,
    upcast=(0, 1, 2),
)


def varlen_attention(
    query: Tensor, key: Tensor, value: Tensor, offsets: Tensor, longest: int, settings: Settings
) -> Tensor:
    """Of (heads, tokens, depth), where no sequence is longer than `longest`.

    `key` and `value` may have fewer heads, each of which serves several of the query's.
    """
    operands, shape = [query, key, value], query.shape
    if len(key) != len(query):
        grouped = (len(key), len(query) // len(key), shape[1])
        others = (broadcast_to(x[:, None], (*grouped, x.shape[-1])) for x in (key, value))
        operands = [reshape(query, *grouped, -1), *others]
    count = math.prod(shape[:-1]) * longest * compute_dtype(query.dtype).itemsize
    generator = skip_noise(count, query.device) if settings.p else None
    return reshape(
        VARLEN_ATTENTION(*operands, offsets, generator, settings, longest), *shape[:2], -1
    )


def _attend_to_cache(
    query: Tensor, keys: Tensor, values: Tensor, position: Tensor, scale: float
) -> Tensor:
    y = empty(query.shape, query.dtype, query.device)
    inputs = *map(with_dense_rows, (query, keys, values)), position
    launch("cached_attention", (y,), inputs, (), (scale,))
    return y


def _masking_the_rest(
    query: Tensor, keys: Tensor, values: Tensor, position: Tensor, scale: float
) -> Tensor:
    is_seen = count_up(keys.shape[1], keys.device) <= position
    return scaled_dot_product_attention(query, keys, values, is_seen, scale=scale)


CACHED_ATTENTION = Op(
    "cached_attention",
    _attend_to_cache,
    composite=_masking_the_rest,
    upcast=(0, 1, 2),
    supports=lambda *operands: not any(x.requires_grad for x in operands[:3]),
)
