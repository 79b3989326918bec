"""Reductions, cumulative sums, softmax and ranking."""

import math
from collections.abc import Callable
from functools import partial

from cysinga import tensor
from cysinga._ops.arguments import bounds, one_axis, replaced, some_axes
from cysinga._ops.reductions import vector_norm
from cysinga._ops.views import narrow
from cysinga.onnx._operators.shapes import flatten
from cysinga.onnx._operators.table import Number, Numbers, operator
from cysinga.tensor import Tensor

Axes = tuple[int, ...]


def _as_float(x: Tensor) -> Tensor:
    return x if x._is_float else x.as_type(tensor.float64)


def _sum(x: Tensor, axes: Axes) -> Tensor:
    return x.sum(axes, keepdims=True)


def _mean(x: Tensor, axes: Axes) -> Tensor:
    if x._is_float:
        return x.mean(axes, keepdims=True)
    return tensor.div(_sum(x, axes), math.prod(x.shape[axis] for axis in axes), "trunc")


def _extreme(x: Tensor, axes: Axes, *, largest: bool) -> Tensor:
    if x.size:
        return (tensor.max if largest else tensor.min)(x, axes, keepdims=True)
    return tensor.full_like(_sum(x, axes), bounds(x)[0 if largest else 1], x.dtype)


def _log_sum_exp(x: Tensor, axes: Axes) -> Tensor:
    return _as_float(x).logsumexp(axes, keepdims=True) if x.size else tensor.log(_sum(x, axes))


def _reduction(name: str, function: Callable[[Tensor, Axes], Tensor]) -> None:
    """The `function` keeps the axes."""

    @operator(name)
    def reduce(
        x: Tensor, axes: Numbers | None = None, *, keepdims: int, noop_with_empty_axes: int = 0
    ) -> Tensor:
        chosen = some_axes(name, axes or (() if noop_with_empty_axes else None), x.ndim)
        result = function(x, chosen)
        return result if keepdims else result.squeeze(chosen)


def _arg_reduction(name: str, find: Callable[..., Tensor]) -> None:
    @operator(name)
    def arg_reduce(x: Tensor, *, axis: int, keepdims: int, select_last_index: int = 0) -> Tensor:
        if select_last_index:
            return x.shape[axis] - 1 - find(x.flip(axis), axis, keepdims=bool(keepdims))
        return find(x, axis, keepdims=bool(keepdims))


def _cumulative(name: str, scan: Callable[[Tensor, int], Tensor], start: int) -> None:
    @operator(name)
    def accumulate(x: Tensor, axis: Number, *, exclusive: int, reverse: int) -> Tensor:
        axis = one_axis(name, axis, x.ndim)
        x = x.flip(axis) if reverse else x
        if exclusive and x.shape[axis]:
            first = tensor.full(replaced(x.shape, axis, 1), start, x.dtype, device=x.device)
            x = tensor.concatenate([first, narrow(x, axis, 0, x.shape[axis] - 1)], axis)
        return scan(x, axis).flip(axis) if reverse else scan(x, axis)


def _hardmax(x: Tensor, axis: int) -> Tensor:
    places = tensor.arange(x.shape[axis], device=x.device)
    return x.argmax(axis, keepdims=True) == places.reshape(-1, *[1] * (x.ndim - 1 - axis))


def log_softmax(x: Tensor, axis: int) -> Tensor:
    """ONNX wants the digits of a logarithm near 0, so the sum leaves out the maximum's 1."""
    if not x.size:
        return x
    shifted = x - x.detach().max(axis, keepdims=True)
    top = shifted == 0
    ties = top.sum(axis, keepdims=True) - 1
    return shifted - tensor.log1p((tensor.exp(shifted) - top).sum(axis, keepdims=True) + ties)


def _softmax_like(name: str, function: Callable[[Tensor, int], Tensor]) -> None:
    @operator(name)
    def normalize(x: Tensor, *, axis: int, version: int) -> Tensor:
        axis = one_axis(name, axis, x.ndim)
        if version < 13 and axis < x.ndim - 1:  # over all the axes from this one on
            return function(flatten(x, axis=axis), 1).reshape(x.shape)
        return function(x, axis)


_reduction("ReduceL1", lambda x, axes: _sum(abs(x), axes))
_reduction("ReduceL2", lambda x, axes: vector_norm(_as_float(x), 2, axes))
_reduction("ReduceLogSum", lambda x, axes: tensor.log(_sum(_as_float(x), axes)))
_reduction("ReduceLogSumExp", _log_sum_exp)
_reduction("ReduceMax", partial(_extreme, largest=True))
_reduction("ReduceMean", _mean)
_reduction("ReduceMin", partial(_extreme, largest=False))
_reduction("ReduceProd", lambda x, axes: x.prod(axes, keepdims=True))
_reduction("ReduceSum", _sum)
_reduction("ReduceSumSquare", lambda x, axes: _sum(tensor.square(x), axes))
_arg_reduction("ArgMax", tensor.argmax)
_arg_reduction("ArgMin", tensor.argmin)
_cumulative("CumSum", tensor.cumsum, 0)
_cumulative("CumProd", tensor.cumprod, 1)
_softmax_like("Softmax", tensor.softmax)
_softmax_like("LogSoftmax", log_softmax)
_softmax_like("Hardmax", _hardmax)


@operator("TopK", outputs=2, ignoring=("sorted",))
def top_k(x: Tensor, k: Number, *, axis: int, largest: int = 1) -> tuple[Tensor, Tensor]:
    return x.topk(k, axis, largest=bool(largest))
