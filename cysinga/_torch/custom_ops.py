"""Attention and dropout as single operations, where tracing would take them apart.

Each is given the state of a generator, which PyTorch draws. So it is a pure function, it follows
``torch.manual_seed``, and its gradient draws the same noise again in place of saving a mask.
"""

from collections.abc import Callable
from typing import Any

import torch

from cysinga._ops.copies import clone
from cysinga._torch import internals
from cysinga._torch.aten import RULES
from cysinga._torch.sharing import borrow, lend, traced

aten = torch.ops.aten
_ATTENTION = (
    "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? generator, float p, "
    "bool is_causal, float? scale"
)


def _define(name: str, schema: str, fake: Callable[..., Any]) -> Any:
    def run(*arguments: Any) -> Any:
        """For when PyTorch has to run the segment."""
        dtype = arguments[0].dtype
        working = torch.promote_types(dtype, torch.float32)
        given = [x.to(working) if getattr(x, "dtype", None) == dtype else x for x in arguments]
        result = RULES[name].function(*map(borrow, given))
        if isinstance(result, list):
            return tuple(lend(clone(x)).to(dtype) for x in result)
        return lend(clone(result)).to(dtype)

    op = torch.library.custom_op(name, run, mutates_args=(), schema=schema)
    op.register_fake(fake)
    return op


def _fake_attention(query: Any, key: Any, value: Any, mask: Any, _: Any, *settings: Any) -> Any:
    """With eager mode's strides, on which the views that follow it were traced."""
    p, is_causal, scale = settings
    options = {"scale": scale, "enable_gqa": bool(key.shape[-3] != query.shape[-3])}
    op = aten.scaled_dot_product_attention.default
    y = internals.as_in_eager_mode(op, query, key, value, mask, p, is_causal, **options)
    return torch.empty_like(y)


_dropout = _define(
    "cysinga::dropout",
    "(Tensor x, Tensor generator, float p) -> Tensor",
    lambda x, *_: torch.empty_like(x),
)
_attention = _define("cysinga::attention", f"({_ATTENTION}) -> Tensor", _fake_attention)
_attention_backward = _define(
    "cysinga::attention_backward",
    f"(Tensor g, {_ATTENTION}) -> (Tensor, Tensor, Tensor)",
    lambda _, *inputs: tuple(torch.empty_like(x) for x in inputs[:3]),
)


def _saving(tensors: slice) -> Callable[..., None]:
    def save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.save_for_backward(*inputs[tensors])
        ctx.settings = inputs[tensors.stop :]

    return save


_dropout.register_autograd(
    lambda ctx, g: (_dropout(g, *ctx.saved_tensors, *ctx.settings), None, None),
    setup_context=_saving(slice(1, 2)),
)
_attention.register_autograd(
    lambda ctx, g: (*_attention_backward(g, *ctx.saved_tensors, *ctx.settings), *[None] * 5),
    setup_context=_saving(slice(5)),
)


def _generator() -> Any:
    return torch.randint(2**62, (2,), device="cpu")


def _can_take(x: Any) -> bool:
    found = traced(x) if internals.is_plain(x) else None
    return found is not None and 0 not in found.shape


def _whole_dropout(x: Any, p: float, train: bool) -> Any:
    if not train or p == 0:
        return x
    if not (isinstance(p, float) and 0 < p < 1 and _can_take(x) and x.is_floating_point()):
        return NotImplemented
    return _dropout(x, _generator(), p)


def _whole_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    masks = [] if attn_mask is None else [attn_mask]
    if not (
        all(map(_can_take, (query, key, value, *masks)))
        and query.ndim == key.ndim == value.ndim > 2
        and query.shape[: -2 - enable_gqa] == key.shape[: -2 - enable_gqa]
        and key.shape[:-1] == value.shape[:-1]
        and not any(mask.requires_grad or mask.ndim == 0 for mask in masks)
        and not any(map(internals.is_symbolic, (dropout_p, scale)))
    ):
        return NotImplemented
    generator = _generator() if dropout_p else None
    return _attention(query, key, value, attn_mask, generator, dropout_p, is_causal, scale)


KERNELS: dict[Any, Any] = {
    aten.dropout.default: _whole_dropout,
    aten.scaled_dot_product_attention.default: _whole_attention,
}
