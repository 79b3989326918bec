"""Attention. Where tensor cores cannot do it, it is batched products around one softmax kernel,
and the scores live in the workspace."""

from typing import Any

from cysinga._backends.cuda.kernels import flash_attention
from cysinga._backends.cuda.kernels.elementwise import copy
from cysinga._backends.cuda.kernels.matmul import plan_matmul
from cysinga._backends.cuda.kernels.staging import staged
from cysinga._backends.cuda.kernels.thread_groups import summing_source, thread_groups
from cysinga._backends.cuda.launcher import Plan, View, planner
from cysinga._backends.cuda.strided_index import strided_index
from cysinga._core import compute_dtype


def _gathered(plan: Plan, x: View) -> View:
    """A contiguous copy, in which the samples and heads are one batch for the products."""
    return staged(plan, x, compute_dtype(x.dtype))


def _flipped(x: View) -> View:
    shape, strides = ((*each[:-2], each[-1], each[-2]) for each in (x.shape, x.strides))
    return x._replace(shape=shape, strides=strides)


def _product(plan: Plan, a: View, b: View) -> View:
    c = plan.scratch((*a.shape[:-1], b.shape[-1]), a.dtype)
    plan_matmul(plan, c, a, b, None)
    return c


def _weigh(
    plan: Plan, scores: View, dscores: View | None, mask: View | None, generator: View | None
) -> None:
    *rows, keys = shape = scores.shape
    indexer = strided_index(shape, [mask], range(len(rows)))
    scale, dropout = plan.reals
    given = {"queries": rows[-1], "causal": plan.ints[0], "scale": scale, "dropout": dropout}
    kernel = summing_source("attention", scores.dtype, OPERANDS=1)["weigh"]
    groups = thread_groups(indexer["size"], keys)
    plan.launch(kernel, *groups, indexer, given, scores, dscores, mask, generator)


@planner("attention", signature="aaaaTl")
def _attention(plan: Plan, y: View, *inputs: Any) -> None:
    if flash_attention.suits(plan, inputs[0], inputs[2]):
        flash_attention.attend(plan, y, *inputs)
        return
    query, key, value = (_gathered(plan, x) for x in inputs[:3])
    weights = _product(plan, query, _flipped(key))
    _weigh(plan, weights, None, *inputs[3:])
    copy(plan, y, _product(plan, weights, value))


@planner("attention_gradient", signature="aaaaaaTla")
def _gradient(plan: Plan, dquery: View, dkey: View, dvalue: View, *inputs: Any) -> None:
    if flash_attention.suits(plan, inputs[0], inputs[2]):
        flash_attention.differentiate(plan, dquery, dkey, dvalue, *inputs)
        return
    query, key, value, dy = (_gathered(plan, x) for x in (*inputs[:3], inputs[5]))
    weights, dscores = _product(plan, query, _flipped(key)), _product(plan, dy, _flipped(value))
    _weigh(plan, weights, dscores, *inputs[3:5])
    copy(plan, dquery, _product(plan, dscores, key))
    copy(plan, dkey, _product(plan, _flipped(dscores), query))
    copy(plan, dvalue, _product(plan, _flipped(weights), dy))
