"""Matrix products and tensor contractions."""

import math
from collections.abc import Sequence
from typing import Any

from cysinga._core import Tensor, bind, compute_dtype, empty, launch, promote_types
from cysinga._engine.autograd import is_grad_enabled
from cysinga._engine.op import ALL, Op, composite
from cysinga._ops.arguments import (
    DType,
    Operand,
    Shape,
    broadcast_shapes,
    float32,
    float64,
    int32,
    int64,
    method,
    require_floats,
    some_axes,
)
from cysinga._ops.copies import as_type, clone, contiguous
from cysinga._ops.exchange import as_tensor
from cysinga._ops.pointwise import store_result
from cysinga._ops.views import broadcast_to, expand_dims, flatten, reshape, transpose
from cysinga._utils.validate import whole_number

_BLAS_LIMIT = 2**31 - 1
_KERNEL_DTYPES = frozenset((int32, int64, float32, float64))


def _flipped(x: Tensor) -> Tensor:
    """The last two axes exchanged, with no history."""
    shape, strides = x.shape, x._strides
    return x._view((*shape[:-2], shape[-1], shape[-2]), (*strides[:-2], strides[-1], strides[-2]))


def _is_row_major(x: Tensor) -> bool:
    (rows, columns), (down, across) = x.shape[-2:], x._strides[-2:]
    return (columns == 1 or across == 1) and (rows == 1 or columns <= down <= _BLAS_LIMIT)


def _for_blas(x: Tensor) -> Tensor:
    if x.is_contiguous() or _is_row_major(x) or _is_row_major(_flipped(x)):
        return x
    return contiguous(x)


def product(a: Tensor, b: Tensor, bias: Tensor | None = None, dtype: DType | None = None) -> Tensor:
    """a @ b + bias, for matrices or batches of dtypes that the kernels have. Records nothing."""
    *a_batch, rows, inner = a.shape
    *b_batch, _, columns = b.shape
    if max(rows, inner, columns) > _BLAS_LIMIT:
        raise ValueError(f"matmul: BLAS takes no axis over 2**31 - 1, as in {a.shape} @ {b.shape}")
    batch = broadcast_shapes("matmul", tuple(a_batch), tuple(b_batch)) if a_batch or b_batch else ()
    result = empty((*batch, rows, columns), dtype or a.dtype, a.device)
    if inner == 0:
        launch("copy", (result,), (0 if bias is None else bias,))
    else:
        a, b = _for_blas(a), _for_blas(b)
        if batch:
            a, b = broadcast_to(a, (*batch, rows, inner)), broadcast_to(b, (*batch, inner, columns))
        launch("matmul", (result,), (a, b, None if bias is None else contiguous(bias)))
    return result


def _product_in_order(row_major: bool, a: Tensor, b: Tensor) -> Tensor:
    """A gradient with its tensor's layout needs no copy to become that tensor's ``grad``."""
    return product(a, b) if row_major else _flipped(product(_flipped(b), _flipped(a)))


def _bmm_forward(context: Any, a: Tensor, b: Tensor) -> Tensor:
    wants_a, wants_b = context.needs_input_grad
    context.save_for_backward(a if wants_b else None, b if wants_a else None)
    context.row_major = wants_a and _is_row_major(a), wants_b and _is_row_major(b)
    return product(a, b)


def _bmm_backward(context: Any, dy: Tensor) -> tuple[Tensor | None, Tensor | None]:
    (a, b), (wants_a, wants_b) = context.saved_tensors, context.needs_input_grad
    if is_grad_enabled():
        return BMM(dy, b.mT) if wants_a else None, BMM(a.mT, dy) if wants_b else None
    return (
        _product_in_order(context.row_major[0], dy, _flipped(b)) if wants_a else None,
        _product_in_order(context.row_major[1], _flipped(a), dy) if wants_b else None,
    )


_PRODUCT: Any = {"upcast": ALL, "autocasts": True, "backward_is_ops": True}
BMM = Op("matmul", _bmm_forward, _bmm_backward, activations=(0, 1), **_PRODUCT)


def _pair(name: str, a: Operand, b: Operand) -> tuple[Tensor, Tensor]:
    known = a if isinstance(a, Tensor) else b if isinstance(b, Tensor) else None
    device = None if known is None else known.device
    floats = known.dtype if known is not None and known._is_float else float32
    return as_tensor(name, a, device, floats), as_tensor(name, b, device, floats)


def _are_ready(a: Tensor, b: Tensor) -> bool:
    """Whether a product needs no more than its launch. With a vector, the rest would show."""
    alike = a.dtype is b.dtype and a.dtype in _KERNEL_DTYPES and 0 < a.size <= _BLAS_LIMIT
    recorded = a.requires_grad or b.requires_grad
    return alike and not recorded and a.is_contiguous() and b.is_contiguous()


def _as_column(vector: Tensor) -> Tensor:
    return vector._view((len(vector), 1), (1, 1))


@method
def matmul(a: Operand, b: Operand) -> Tensor:
    """``a @ b``, with NumPy's rules for vectors and batches. Integers are exact.

    (..., m, k) and (..., k, n) give (..., m, n). The leading axes broadcast.

    Example:
        >>> (tensor.ones((8, 2, 3)) @ tensor.ones((3, 5))).shape
        (8, 2, 5)
    """
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        a, b = _pair("matmul", a, b)
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-2 if b.ndim > 1 else 0]:
        raise ValueError(f"matmul: shapes {a.shape} and {b.shape} do not match")
    return MATMUL(a, b)


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    if a.ndim == 2 and b.ndim == 1 and _are_ready(a, b):
        result = empty(len(a), a.dtype, a.device)
        launch("matmul", (_as_column(result),), (a, _as_column(b), None))
        return result
    if b.ndim == 1:
        return reshape(_matmul(a, b[:, None]), a.shape[:-1])
    if a.ndim == 1:
        return reshape(_matmul(a[None], b), b.shape[:-2] + b.shape[-1:])
    if a.ndim > 2 and b.ndim == 2:  # one large product, and no sum over the batch going back
        return reshape(_matmul(flatten(a, 0, -2), b), (*a.shape[:-1], b.shape[1]))
    if a.dtype is b.dtype and a.dtype in _KERNEL_DTYPES:
        return BMM(a, b)
    if a._is_float and b._is_float and compute_dtype(a.dtype) is compute_dtype(b.dtype):
        return BMM(a, b)
    dtype = promote_types(a.dtype, b.dtype)
    working = promote_types(compute_dtype(dtype), int32)
    return as_type(BMM(as_type(a, working), as_type(b, working)), dtype)


MATMUL = composite("matmul_nd")(_matmul)


def _matmul_in_place(a: Tensor, b: Operand) -> Tensor:
    shared = isinstance(b, Tensor) and b._shares_block(a)
    return store_result("matmul", a, matmul(clone(a), clone(b) if shared else b))  # type: ignore[arg-type]


def tensordot(a: Operand, b: Operand, axes: int | Sequence[Any] = 2) -> Tensor:
    """Sum products over the last `axes` axes of `a` and the first of `b`, or over two lists."""
    a, b = _pair("tensordot", a, b)
    if not isinstance(axes, Sequence):
        count = whole_number("tensordot", "axes", axes, least=0)
        axes = range(-count, 0), range(count)
    if len(axes) != 2:
        raise ValueError(f"tensordot: axes must be a number or two lists, not {axes}")
    a_summed, b_summed = (
        some_axes("tensordot", axes[0], a.ndim),
        some_axes("tensordot", axes[1], b.ndim),
    )
    lengths = [a.shape[axis] for axis in a_summed]
    if lengths != [b.shape[axis] for axis in b_summed]:
        raise ValueError(
            f"tensordot: shapes {a.shape} and {b.shape} differ on axes {a_summed} and {b_summed}"
        )
    a = transpose(a, [axis for axis in range(a.ndim) if axis not in a_summed] + [*a_summed])
    b = transpose(b, [*b_summed] + [axis for axis in range(b.ndim) if axis not in b_summed])
    rows, columns, inner = (
        a.shape[: a.ndim - len(lengths)],
        b.shape[len(lengths) :],
        math.prod(lengths),
    )
    result = matmul(reshape(a, math.prod(rows), inner), reshape(b, inner, math.prod(columns)))
    return reshape(result, rows + columns)


@method
def dot(a: Operand, b: Operand) -> Tensor:
    """NumPy's ``dot``. Two vectors give a 0-d tensor, which stays on the device."""
    a, b = _pair("dot", a, b)
    if not a.ndim or not b.ndim:
        return a * b
    if a.shape[-1] != b.shape[-min(2, b.ndim)]:
        raise ValueError(f"dot: shapes {a.shape} and {b.shape} do not match")
    return matmul(a, b) if b.ndim <= 2 else tensordot(a, b, (-1, -2))


def outer(a: Operand, b: Operand) -> Tensor:
    """Every element of `a` times every element of `b`, as a matrix."""
    a, b = _pair("outer", a, b)
    return expand_dims(flatten(a), 1) * flatten(b)


def _as_matrix(x: Tensor) -> Tensor:
    return x if x.ndim == 2 else reshape(x, math.prod(x.shape[:-1]), x.shape[-1])


def _with_batch(matrix: Tensor, batch: Shape) -> Tensor:
    return matrix if len(batch) == 1 else reshape(matrix, (*batch, matrix.shape[1]))


def _linear_forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    rows, (wants_x, wants_weight, _) = _as_matrix(x), context.needs_input_grad
    context.save_for_backward(rows if wants_weight else None, weight if wants_x else None)
    return _with_batch(product(rows, _flipped(weight), bias), x.shape[:-1])


def _linear_backward(context: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    (x, weight), rows, batch = context.saved_tensors, _as_matrix(dy), dy.shape[:-1]
    wants_x, wants_weight, _ = context.needs_input_grad
    if is_grad_enabled():
        x = _as_matrix(context._as_input(0, _with_batch(x, batch))) if wants_weight else None
        return LINEAR(dy, weight.T, None) if wants_x else None, x if x is None else rows.T @ x, rows
    return (
        _with_batch(product(rows, weight), batch) if wants_x else None,
        product(_flipped(rows), x, None, compute_dtype(x.dtype)) if wants_weight else None,
        rows,
    )


LINEAR = Op("linear", _linear_forward, _linear_backward, activations=(0,), **_PRODUCT)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """``x @ weight.T + bias``, for `x` of shape (..., in), `weight` (out, in) and `bias` (out,).

    The result is (..., out).

    Example:
        >>> x, weight = tensor.ones((4, 7, 3)), tensor.ones((2, 3))
        >>> y = functional.linear(x, weight, tensor.arange(2.0))
        >>> y.shape, y[0, 0].tolist()
        ((4, 7, 2), [3.0, 4.0])
    """
    require_floats("linear", x=x, weight=weight, bias=bias)
    if weight.ndim != 2 or x.shape[-1:] != weight.shape[1:]:
        raise ValueError(
            f"linear: x of shape {x.shape} does not match weight (out, in) {weight.shape}"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"linear: bias of shape {bias.shape} does not match weight {weight.shape}")
    return LINEAR(x, weight, bias)


bind("__matmul__", matmul)
bind("__imatmul__", _matmul_in_place)
