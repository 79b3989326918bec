"""Connectionist temporal classification.

The CPU has a kernel, on contiguous operands that have been checked, with the int (blank,):

    ctc: losses, dlog_probs (or None) <- log_probs, targets, input_lengths, target_lengths

A path's states are the labels with a blank before, between and after them.
"""

import math
from typing import Any

from cysinga._core import Tensor, empty, empty_like, launch
from cysinga._engine.op import ALL, Op
from cysinga._ops import table
from cysinga._ops.arguments import Operand, int64, require_floats
from cysinga._ops.checks import checked_ids, require_none
from cysinga._ops.copies import as_type, contiguous
from cysinga._ops.creation import count_up, full
from cysinga._ops.exchange import as_tensor
from cysinga._ops.joining import padded
from cysinga._ops.losses import Reduction, reduced
from cysinga._ops.pointwise import clip, where
from cysinga._ops.selection import gather, take
from cysinga._utils.validate import whole_number

_NAME = "ctc_loss"
_NEVER = -1e30  # in place of -inf, whose differences are NaN


def _forward(context: Any, log_probs: Tensor, *operands: Any) -> Tensor:
    *counts, blank = operands
    log_probs, losses = (
        contiguous(log_probs),
        empty(len(counts[0]), log_probs.dtype, log_probs.device),
    )
    gradient = empty_like(log_probs) if context.needs_input_grad[0] else None
    launch("ctc", (losses, gradient), (log_probs, *map(contiguous, counts)), (blank,))
    context.save_for_backward(gradient)
    return losses


def _backward(context: Any, dy: Tensor) -> Any:
    return context.saved_tensors[0] * dy[:, None]


def _composite(
    log_probs: Tensor, targets: Tensor, input_lengths: Tensor, target_lengths: Tensor, blank: int
) -> Tensor:
    def earlier(x: Tensor, by: int, filling: float) -> Tensor:
        return padded(x, [(0, 0), (by, 0)], "constant", filling)[:, :-by]

    batch, longest = targets.shape
    states = full((batch, 2 * longest + 1), blank, int64, device=targets.device)
    states[:, 1::2] = targets
    may_skip, places = states != earlier(states, 2, blank), count_up(2 * longest + 1, states.device)
    emitted = clip(gather(log_probs, states[None], 2), _NEVER)
    alpha = as_type(where(places == 0, 0, _NEVER).broadcast_to(states.shape), log_probs.dtype)
    for step, scores in enumerate(emitted):
        reached = table.logaddexp(alpha, earlier(alpha, 1, _NEVER))
        reached = where(may_skip, table.logaddexp(reached, earlier(alpha, 2, _NEVER)), reached)
        runs = step < input_lengths[:, None]
        alpha = where(runs, reached + where(runs, scores, 0), alpha)
    last = 2 * target_lengths[:, None]
    total = where((places == last) | (places == last - 1), alpha, _NEVER).logsumexp(1)
    return where(total < _NEVER / 2, math.inf, -total)


_CTC = Op(
    "ctc",
    _forward,
    _backward,
    composite=_composite,
    upcast=ALL,
    supports=lambda log_probs, targets, *_: bool(log_probs.size and targets.size),
)


def _integers(role: str, values: Operand, like: Tensor) -> Tensor:
    found = as_tensor(_NAME, values, like.device)
    if found.size and not found._is_integer:
        raise TypeError(f"{_NAME}: {role} must be integers, not {found.dtype}")
    return as_type(found, int64)


def _lengths(role: str, values: Operand, log_probs: Tensor, most: int) -> Tensor:
    found = _integers(role, values, log_probs).flatten()
    if found.shape != log_probs.shape[1:2]:
        raise ValueError(f"{_NAME}: {len(found)} {role} for log_probs of shape {log_probs.shape}")
    problem = f"{_NAME}: {role} must be from 0 to {most}, not"
    return checked_ids(found, most + 1, lambda length: ValueError(f"{problem} {length}"))


def ctc_loss(
    log_probs: Tensor,
    targets: Operand,
    input_lengths: Operand,
    target_lengths: Operand,
    blank: int = 0,
    reduction: Reduction = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """``-log`` of the probability of all paths that spell the target, once repeats and blanks go.

    Args:
        log_probs: (steps, batch, classes), as `log_softmax` gives, or (steps, classes) for one.
        targets: (batch, longest) labels, padded with anything, or all of them in one vector.
        input_lengths: The real steps of each sample, and `target_lengths` its real labels.
        reduction: "mean" first divides each loss by the length of its target.
        zero_infinity: Whether a target that is too long for its steps costs 0, and not infinity.
            It has no gradient either way.

    Example:
        >>> even = tensor.zeros((2, 1, 2)).log_softmax()  # 3 of the 4 paths spell [1]
        >>> round(functional.ctc_loss(even, [[1]], [2], [1]).item(), 3)
        0.288
    """
    require_floats(_NAME, log_probs=log_probs)
    if log_probs.ndim not in (2, 3):
        raise ValueError(
            f"{_NAME}: log_probs must be (steps, batch, classes), not {log_probs.shape}"
        )
    scores = log_probs if log_probs.ndim == 3 else log_probs[:, None]
    (steps, batch, classes), labels = scores.shape, _integers("targets", targets, scores)
    if not 0 <= (blank := whole_number(_NAME, "blank", blank)) < classes:
        raise ValueError(f"{_NAME}: blank {blank} is not one of the {classes} classes")
    if labels.ndim != 1 and (labels.ndim != 2 or len(labels) != batch):
        raise ValueError(f"{_NAME}: targets of shape {labels.shape} do not suit a batch of {batch}")
    inputs = _lengths("input_lengths", input_lengths, scores, steps)
    lengths = _lengths("target_lengths", target_lengths, scores, labels.shape[-1])
    if labels.ndim == 1:
        if (total := lengths.sum().item()) != len(labels) and log_probs.ndim == 3:
            raise ValueError(f"{_NAME}: target_lengths come to {total}, for {len(labels)} labels")
        places = count_up(lengths.max().item() if batch else 0, labels.device)
        labels = take(labels, clip((lengths.cumsum() - lengths)[:, None] + places, max=total - 1))
    is_real = count_up(labels.shape[1], labels.device) < lengths[:, None]
    is_label = (labels >= 0) & (labels < classes) & (labels != blank)
    problem = f"targets are not classes from 0 to {classes - 1} other than the blank"
    require_none(is_real & ~is_label, lambda count: ValueError(f"{_NAME}: {count} {problem}"))
    losses = _CTC(scores, where(is_real & is_label, labels, blank), inputs, lengths, blank)
    losses = where(table.isinf(losses), 0, losses) if zero_infinity else losses
    losses = losses / clip(lengths, 1) if reduction == "mean" else losses
    return reduced(_NAME, losses if log_probs.ndim == 3 else losses[0], reduction, log_probs)
