"""Scaled dot-product attention.

Two kernels compute it without storing the scores, with the int (causal,) and the reals (scale, p):

    attention: y <- query, key, value, mask, chances
    attention_gradient: dquery, dkey, dvalue <- query, key, value, mask, chances, dy

The operands are batches of matrices, none empty, with the same leading axes. They have a unit
stride along the last axis, and any strides along the others. `mask` is added to the scores. A
weight is dropped where `chances`, which is uniform in [0, 1), is below p. Both are (..., queries,
keys), or None. A query that sees no key has weights of 0.
"""

import math
from typing import Any

from cysinga._core import Tensor, empty, launch
from cysinga._engine.autograd import is_grad_enabled
from cysinga._engine.function import Function
from cysinga._ops import reductions
from cysinga._ops.arguments import (
    DType,
    broadcast_shapes,
    broadcasts_to,
    require_floats,
    require_tensor,
)
from cysinga._ops.classification import softmax
from cysinga._ops.copies import as_type, contiguous, widened
from cysinga._ops.creation import count_up, zeros
from cysinga._ops.pointwise import where
from cysinga._ops.random import dropout, rand
from cysinga._ops.views import broadcast_to, transpose
from cysinga._utils.validate import real_number

_NAME = "scaled_dot_product_attention"


def _by_rows(x: Tensor) -> Tensor:
    return x if x.shape[-1] == 1 or x._strides[-1] == 1 else contiguous(x)


def _lying_like(x: Tensor, length: int) -> Tensor:
    """Room for rows of `length` in the order of those of `x`, so that joining heads is a view."""
    order = sorted(range(x.ndim - 1), key=lambda axis: -abs(x._strides[axis]))
    room = empty((*(x.shape[axis] for axis in order), length), x.dtype, x.device)
    return transpose(room, (*map(order.index, range(x.ndim - 1)), -1))


class Attention(Function):
    @staticmethod
    def forward(
        context: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        causal: bool,
        scale: float,
        p: float,
    ) -> Tensor:
        scores = (*query.shape[:-1], key.shape[-2])
        if mask is not None:
            mask = broadcast_to(
                _by_rows(broadcast_to(mask, (*mask.shape[:-1], scores[-1]))), scores
            )
        chances = rand(scores, query.dtype, device=query.device) if p else None
        inputs = *map(_by_rows, (query, key, value)), mask, chances
        y = _lying_like(query, value.shape[-1])
        context.arguments = (causal,), (scale, p)
        launch("attention", (y,), inputs, *context.arguments)
        context.save_for_backward(*inputs)
        return y

    @staticmethod
    def backward(context: Any, dy: Tensor) -> tuple[Tensor, ...]:
        inputs = context.saved_tensors
        gradients = tuple(_lying_like(x, x.shape[-1]) for x in inputs[:3])
        launch("attention_gradient", gradients, (*inputs, _by_rows(dy)), *context.arguments)
        return gradients


def as_addend(name: str, role: str, mask: Tensor, dtype: DType, *, hides: bool) -> Tensor:
    """A mask as what it adds to the scores. Of a boolean one, the value `hides` gives -inf."""
    require_tensor(name, mask, role)
    if mask._is_float:
        return as_type(mask, dtype)
    if mask.dtype.kind != "b":
        raise TypeError(f"{name}: {role} must be boolean or float, not {mask.dtype}")
    nothing = zeros((), dtype, device=mask.device)
    return where(mask, -math.inf, nothing) if hides else where(mask, nothing, -math.inf)


def attention_weights(
    query: Tensor, key: Tensor, mask: Tensor | None, causal: bool, scale: float, p: float
) -> Tensor:
    """The weights themselves, from operands that have been checked, and a mask that is added."""
    scores = (widened(query) * scale) @ widened(key).mT
    if causal:
        rows, columns = (count_up(length, scores.device) for length in scores.shape[-2:])
        seen = zeros((), scores.dtype, device=scores.device) if mask is None else mask
        mask = where(columns <= rows[:, None], seen, -math.inf)
    if mask is None:
        return dropout(softmax(scores), p)
    mask = mask if mask.ndim else mask[None]
    blind = reductions.all(mask == -math.inf, -1, keepdims=True)
    return dropout(where(blind, 0, softmax(scores + where(blind, 0, mask))), p)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> Tensor:
    """``softmax(query @ key.mT * scale + attn_mask) @ value``, as in PyTorch.

    `query` is (..., L, E), `key` (..., S, E) and `value` (..., S, V); the result is (..., L, V).
    `scale` is ``1 / sqrt(E)`` unless given. `attn_mask` broadcasts to (..., L, S); a boolean one is
    True where a query may attend. With `is_causal`, query i also sees no key after i. A query that
    sees no key at all gives zeros. `dropout_p` always applies: pass 0 outside training.
    """
    require_floats(_NAME, query=query, key=key, value=value)
    operands = query, key, value
    if (
        min(x.ndim for x in operands) < 2
        or query.shape[-1] != key.shape[-1]
        or key.shape[-2] != value.shape[-2]
    ):
        raise ValueError(
            f"{_NAME}: query {query.shape}, key {key.shape} and value {value.shape} are not "
            "(..., L, E), (..., S, E) and (..., S, V)"
        )
    batch = broadcast_shapes(_NAME, *(x.shape[:-2] for x in operands))
    p = real_number(_NAME, "dropout_p", dropout_p)
    if not 0 <= p <= 1:
        raise ValueError(f"{_NAME}: dropout_p must be from 0 to 1, not {dropout_p}")
    if scale is None:
        scale = max(query.shape[-1], 1) ** -0.5
    settings = bool(is_causal), real_number(_NAME, "scale", scale), p
    q, k, v = (
        widened(x if x.shape[:-2] == batch else broadcast_to(x, batch + x.shape[-2:]))
        for x in operands
    )
    mask, scores = None, (*batch, query.shape[-2], key.shape[-2])
    if attn_mask is not None:
        mask = as_addend(_NAME, "attn_mask", attn_mask, q.dtype, hides=False)
        if not broadcasts_to(mask.shape, scores):
            raise ValueError(f"{_NAME}: attn_mask {mask.shape} does not broadcast to {scores}")
    learns_mask = mask is not None and mask.requires_grad and is_grad_enabled()
    if learns_mask or not (q.size and k.size and v.size):
        return as_type(attention_weights(q, k, mask, *settings) @ v, query.dtype)
    return as_type(Attention.apply(q, k, v, mask, *settings), query.dtype)
