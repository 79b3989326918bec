"""Reductions, scans and softmax."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from cysinga import tensor
from cysinga._core import Tensor, compute_dtype
from cysinga._ops import table
from cysinga._ops.arguments import DType, Shape
from cysinga._ops.copies import as_type
from cysinga._ops.pointwise import where
from cysinga._ops.reductions import vector_norm
from cysinga._ops.views import reshape
from cysinga._torch.aten.table import Traced, gives_floats, rule

Dims = int | Sequence[int] | None


def _axes(x: Tensor, dims: Dims) -> Shape:
    """None and the empty list both mean every axis. A 0-d tensor may be given its axis 0."""
    dims = [dims] if isinstance(dims, int) else dims
    return tuple([dim % x.ndim for dim in dims] if dims and x.ndim else range(x.ndim))


def _reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, dims=None, keeps=False: function(x, _axes(x, dims), keepdims=keeps)


def _rounded(x: Tensor, dtype: DType) -> Tensor:
    """PyTorch casts the operand to the result's dtype, unless it can add that up as it is."""
    return x if x.dtype is compute_dtype(dtype) else as_type(x, dtype)


def _total(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def run(x: Tensor, dims: Dims = None, keeps: bool = False, *, dtype: DType) -> Tensor:
        x = _rounded(x, dtype) if x._is_float or dtype is not tensor.int64 else x
        return function(x, _axes(x, dims), keepdims=keeps)

    return run


rule("sum sum.dim_IntList")(_total(tensor.sum))
rule("mean mean.dim")(_total(tensor.mean))
rule("prod prod.dim_int")(_total(tensor.prod))
rule("amax max")(_reduction(tensor.max))
rule("amin min")(_reduction(tensor.min))
rule("argmax")(_reduction(tensor.argmax))
rule("argmin")(_reduction(tensor.argmin))
rule("any any.dim")(_reduction(tensor.any))
rule("all all.dim")(_reduction(tensor.all))
rule("logsumexp")(_reduction(tensor.logsumexp))
rule("max.dim")(lambda *given: [_reduction(f)(*given) for f in (tensor.max, tensor.argmax)])
rule("min.dim")(lambda *given: [_reduction(f)(*given) for f in (tensor.min, tensor.argmin)])


@rule("var.correction")
def _var(x: Tensor, dims: Dims, *, correction: float | None, keepdim: bool) -> Tensor:
    return x.var(_axes(x, dims), ddof=1 if correction is None else correction, keepdims=keepdim)


@rule("std.correction")
def _std(x: Tensor, dims: Dims, *, correction: float | None, keepdim: bool) -> Tensor:
    return table.sqrt(_var(x, dims, correction=correction, keepdim=keepdim))


@rule("var_mean.correction")
def _var_mean(x: Tensor, dims: Dims, *, correction: float | None, keepdim: bool) -> list[Tensor]:
    mean = x.mean(_axes(x, dims), keepdims=keepdim)
    return [_var(x, dims, correction=correction, keepdim=keepdim), mean]


@rule("linalg_vector_norm")
def _vector_norm(x: Tensor, order: float, dims: Dims, keeps: bool, *, dtype: DType) -> Tensor:
    axes = _axes(x, dims)
    norms = vector_norm(_rounded(x, dtype), order, axes)
    return norms if keeps else norms.squeeze(axes)


def _along_one(function: Callable[[Tensor, int], Tensor], x: Tensor, dim: int) -> Tensor:
    return function(x, dim) if x.ndim else reshape(function(reshape(x, 1), 0), ())


@rule("cumsum")
def _cumsum(x: Tensor, dim: int, *, dtype: DType) -> Tensor:
    return _along_one(tensor.cumsum, _rounded(x, dtype), dim)


rule("_softmax")(lambda x, dim, _: _along_one(tensor.softmax, x, dim))
rule("_log_softmax")(lambda x, dim, _: _along_one(tensor.log_softmax, x, dim))


def _keeps_dtype(self: Traced, result: Traced) -> bool:
    return gives_floats(result) and self.dtype is result.dtype


@rule("_safe_softmax", when=_keeps_dtype)
def _safe_softmax(x: Tensor, dim: int, _: object) -> Tensor:
    is_hidden = x.max(_axes(x, dim), keepdims=True) == -math.inf
    return where(is_hidden, 0, _along_one(tensor.softmax, x, dim))


@rule("_softmax_backward_data")
def _softmax_backward(g: Tensor, y: Tensor, dim: int, _: object) -> Any:
    return y * (g - (g * y).sum(_axes(y, dim), keepdims=True))


@rule("_log_softmax_backward_data")
def _log_softmax_backward(g: Tensor, y: Tensor, dim: int, _: object) -> Any:
    return g - table.exp(y) * g.sum(_axes(y, dim), keepdims=True)
