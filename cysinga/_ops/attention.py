"""Scaled dot-product attention.

Two kernels compute it without storing the scores, with the int (causal,) and the reals (scale, p):

    attention: y <- query, key, value, mask, generator
    attention_gradient: dquery, dkey, dvalue <- query, key, value, mask, generator, dy

The operands are batches of matrices, none empty, with the same leading axes. They have a unit
stride along the last axis, and any strides along the others. `mask` is added to the scores, and
is (..., queries, keys) or None. A weight is dropped where a uniform fill of that shape would be
below p. Each kernel draws that from `generator`, and leaves it as it is. It is None if p is 0. A
query that sees no key has weights of 0.
"""

import math
from typing import Any, NamedTuple

from cysinga._core import Tensor, compute_dtype, empty, launch
from cysinga._engine.autograd import is_grad_enabled
from cysinga._engine.op import Op, composite
from cysinga._ops import reductions, table
from cysinga._ops.arguments import (
    DType,
    bool_,
    broadcast_shapes,
    broadcasts_to,
    require_floats,
    require_tensor,
)
from cysinga._ops.classification import softmax
from cysinga._ops.copies import as_type, contiguous
from cysinga._ops.creation import count_up, zeros
from cysinga._ops.pointwise import where
from cysinga._ops.random import dropout, noise_from, skip_noise
from cysinga._ops.views import broadcast_to, transpose
from cysinga._utils.validate import real_number

_NAME = "scaled_dot_product_attention"


def with_dense_rows(x: Tensor) -> Tensor:
    return x if x.shape[-1] == 1 or x._strides[-1] == 1 else contiguous(x)


def empty_rows_like(x: Tensor, length: int) -> Tensor:
    """Rows of `length` in the order of those of `x`, so that joining heads is a view."""
    order = sorted(range(x.ndim - 1), key=lambda axis: -abs(x._strides[axis]))
    result = empty((*(x.shape[axis] for axis in order), length), x.dtype, x.device)
    return transpose(result, (*map(order.index, range(x.ndim - 1)), -1))


class Settings(NamedTuple):
    causal: bool
    scale: float
    p: float


def kernel_inputs(
    query: Tensor, key: Tensor, value: Tensor, mask: Any, generator: Any
) -> tuple[Any, ...]:
    scores = (*query.shape[:-1], key.shape[-2])
    if mask is not None:
        mask = with_dense_rows(broadcast_to(mask, (*mask.shape[:-1], scores[-1])))
        mask = broadcast_to(mask, scores)
    return *map(with_dense_rows, (query, key, value)), mask, generator


def _forward(
    context: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    generator: Any,
    settings: Settings,
) -> Tensor:
    inputs = kernel_inputs(query, key, value, mask, generator)
    y = empty_rows_like(query, value.shape[-1])
    context.settings = settings[:1], settings[1:]
    launch("attention", (y,), inputs, settings[:1], settings[1:])
    context.save_for_backward(*inputs)
    return y


def attention_gradients(
    dy: Tensor, inputs: tuple[Any, ...], numbers: Any, kernel: str = "attention_gradient"
) -> tuple[Tensor, ...]:
    """`numbers` are the kernel's ints and reals."""
    gradients = tuple(empty_rows_like(x, x.shape[-1]) for x in inputs[:3])
    launch(kernel, gradients, (*inputs, with_dense_rows(dy)), *numbers)
    return gradients


def _supports(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *_: object) -> bool:
    learns_mask = mask is not None and mask.requires_grad and is_grad_enabled()
    return bool(query.size and key.size and value.size) and not learns_mask


def _composite(
    query: Tensor, key: Tensor, value: Tensor, mask: Any, generator: Any, settings: Settings
) -> Tensor:
    weights = attention_weights(query, key, mask, settings.causal, settings.scale, 0)
    if generator is not None:
        blank = empty(weights.shape, compute_dtype(weights.dtype), weights.device)
        weights = table.drop(weights, noise_from(generator, blank), settings.p)
    return weights @ value


ATTENTION = Op(
    "attention",
    _forward,
    lambda context, dy: attention_gradients(dy, context.saved_tensors, context.settings),
    composite=_composite,
    upcast=(0, 1, 2),
    supports=_supports,
    activations=(0, 1, 2),
    autocasts=True,
)


def as_addend(name: str, role: str, mask: Tensor, dtype: DType, *, hides: bool) -> Tensor:
    """A mask as what it adds to the scores. Of a boolean one, the value `hides` gives -inf."""
    require_tensor(name, mask, role)
    if mask._is_float:
        return as_type(mask, dtype)
    if mask.dtype is not bool_:
        raise TypeError(f"{name}: {role} must be boolean or float, not {mask.dtype}")
    nothing = zeros((), dtype, device=mask.device)
    return where(mask, -math.inf, nothing) if hides else where(mask, nothing, -math.inf)


@composite("attention_weights", upcast=(0, 1))
def attention_weights(
    query: Tensor, key: Tensor, mask: Tensor | None, causal: bool, scale: float, p: float
) -> Tensor:
    """The weights themselves, from operands that have been checked, and a mask that is added."""
    scores = (query * scale) @ key.mT
    if causal:
        rows, columns = (count_up(length, scores.device) for length in scores.shape[-2:])
        seen = zeros((), scores.dtype, device=scores.device) if mask is None else mask
        mask = where(columns <= rows[:, None], seen, -math.inf)
    if mask is None:
        return dropout(softmax(scores), p)
    mask = mask if mask.ndim else mask[None]
    fully_masked = reductions.all(mask == -math.inf, -1, keepdims=True)
    return dropout(where(fully_masked, 0, softmax(scores + where(fully_masked, 0, mask))), p)


def in_groups(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """With the heads as (groups, heads of a group), so that the keys broadcast without a copy."""
    heads, groups, others = (x.shape[-3] if x.ndim > 2 else 0 for x in (query, key, value))
    if not (heads and groups) or heads % groups or groups != others:
        raise ValueError(
            f"{_NAME}: the heads of query {query.shape} do not divide among those of key "
            f"{key.shape} and value {value.shape}"
        )

    def grouped(x: Tensor) -> Tensor:
        if x.shape[-3] != heads:
            return x[..., None, :, :]
        return x.reshape(*x.shape[:-3], groups, heads // groups, *x.shape[-2:])

    if isinstance(mask, Tensor) and mask.ndim > 2:
        if mask.shape[-3] not in (1, heads):
            raise ValueError(f"{_NAME}: attn_mask {mask.shape} does not suit {heads} heads")
        mask = grouped(mask)
    return grouped(query), grouped(key), grouped(value), mask


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """``softmax(query @ key.mT * scale + attn_mask) @ value``, as in PyTorch.

    `query` is (..., L, E), `key` (..., S, E) and `value` (..., S, V); the result is (..., L, V).
    `scale` is ``1 / sqrt(E)`` unless given. `attn_mask` broadcasts to (..., L, S); a boolean one is
    True where a query may attend. With `is_causal`, query i also sees no key after i. A query that
    sees no key at all gives zeros. `dropout_p` always applies: pass 0 outside training.

    With `enable_gqa`, axis -3 holds the heads, and `key` and `value` may have fewer than `query`:
    each then serves that many consecutive heads of it.

    Example:
        >>> query, key = tensor.randn((2, 8, 5, 16)), tensor.randn((2, 8, 7, 16))  # 8 heads
        >>> value = tensor.randn((2, 8, 7, 32))
        >>> functional.scaled_dot_product_attention(query, key, value, is_causal=True).shape
        (2, 8, 5, 32)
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
    if enable_gqa and key.shape[-3:-2] != query.shape[-3:-2]:
        grouped = in_groups(query, key, value, attn_mask)
        y = scaled_dot_product_attention(*grouped, dropout_p, is_causal, scale=scale)
        return y.flatten(-4, -3)
    batch = broadcast_shapes(_NAME, *(x.shape[:-2] for x in operands))
    p = real_number(_NAME, "dropout_p", dropout_p)
    if not 0 <= p <= 1:
        raise ValueError(f"{_NAME}: dropout_p must be from 0 to 1, not {dropout_p}")
    if scale is None:
        scale = max(query.shape[-1], 1) ** -0.5
    settings = Settings(bool(is_causal), real_number(_NAME, "scale", scale), p)
    q, k, v = (
        x if x.shape[:-2] == batch else broadcast_to(x, batch + x.shape[-2:]) for x in operands
    )
    mask, scores, dtype = None, (*batch, q.shape[-2], k.shape[-2]), compute_dtype(q.dtype)
    if attn_mask is not None:
        mask = as_addend(_NAME, "attn_mask", attn_mask, dtype, hides=False)
        if not broadcasts_to(mask.shape, scores):
            raise ValueError(f"{_NAME}: attn_mask {mask.shape} does not broadcast to {scores}")
    generator = skip_noise(math.prod(scores) * dtype.itemsize, q.device) if p else None
    return ATTENTION(q, k, v, mask, generator, settings)
