"""SINGA's conveniences, written over the general operations."""

from collections.abc import Iterable

from cysinga._core import Tensor
from cysinga._ops import reductions
from cysinga._ops.arguments import Axes, float_for, method, require_tensor
from cysinga._ops.copies import as_type, assign, clone
from cysinga._ops.creation import zeros_like
from cysinga._ops.joining import concatenate
from cysinga._ops.pointwise import store_result
from cysinga._ops.products import matmul
from cysinga._ops.views import expand_dims, flatten, narrow, reshape
from cysinga._utils.validate import whole_number


def mult(
    A: Tensor, B: Tensor, C: Tensor | None = None, alpha: float = 1, beta: float = 0
) -> Tensor:
    """``alpha * A @ B + beta * C``, stored in `C` if there is one.

    `B` may be a vector. Transposed operands go to BLAS as they lie. With ``beta=0`` the old values
    of `C` are ignored, even NaN.
    """
    if C is not None:
        require_tensor("mult", C, "C")
        A, B = (clone(x) if isinstance(x, Tensor) and x._shares_block(C) else x for x in (A, B))
    result = matmul(A, B)
    result = result if alpha == 1 else result * alpha
    if C is None:
        return result
    if C.shape != result.shape:
        raise ValueError(f"mult: C has shape {C.shape}, and the product {result.shape}")
    return store_result("mult", C, result if beta == 0 else result + C * beta)


def axpy(alpha: float, x: Tensor, y: Tensor) -> Tensor:
    """``y += alpha * x``, for tensors of one shape. Returns `y`."""
    require_tensor("axpy", x, "x")
    require_tensor("axpy", y, "y")
    if x.shape != y.shape:
        raise ValueError(f"axpy: shapes {x.shape} and {y.shape} differ")
    y += x * alpha
    return y


def scale(alpha: float, x: Tensor) -> Tensor:
    """``x *= alpha``. Returns `x`."""
    require_tensor("scale", x, "x, the second argument,")
    x *= alpha
    return x


def threshold(x: Tensor, alpha: float) -> Tensor:
    """1 where ``x < alpha`` and 0 elsewhere, in the dtype of `x`."""
    require_tensor("threshold", x)
    return as_type(x < alpha, x.dtype)


def sum_all(x: Tensor) -> Tensor:
    """The sum of all elements, as a 0-d tensor that stays on the device."""
    return reductions.sum(x)


def average(x: Tensor, axis: Axes = None) -> Tensor:
    """The mean."""
    return reductions.mean(x, axis)


def _mean_norm(name: str, x: Tensor, order: int) -> Tensor:
    require_tensor(name, x)
    dtype = float_for(x.dtype)
    total = reductions.vector_norm(as_type(x, dtype), order, tuple(range(x.ndim)))
    return as_type(reshape(total, ()) / x.size, dtype)


@method
def l1(x: Tensor) -> Tensor:
    """The sum of the absolute values, divided by the number of elements."""
    return _mean_norm("l1", x, 1)


@method
def l2(x: Tensor) -> Tensor:
    """The Euclidean norm, divided by the number of elements."""
    return _mean_norm("l2", x, 2)


def _matrix(name: str, x: Tensor) -> Tensor:
    require_tensor(name, x)
    if x.ndim != 2:
        raise ValueError(f"{name}: expected a matrix first, not shape {x.shape}")
    return x


def row_max(x: Tensor) -> Tensor:
    """The maximum of each row of a matrix."""
    return reductions.max(_matrix("row_max", x), 1)


def sum_rows(x: Tensor) -> Tensor:
    """The rows of a matrix added up: one sum for each column."""
    return reductions.sum(_matrix("sum_rows", x), 0)


def sum_columns(x: Tensor) -> Tensor:
    """The columns of a matrix added up: one sum for each row."""
    return reductions.sum(_matrix("sum_columns", x), 1)


def _line(name: str, x: Tensor, vector: Tensor, axis: int) -> Tensor:
    """`vector`, lying along an axis of the matrix `x`."""
    length = _matrix(name, x).shape[axis]
    require_tensor(name, vector, "the vector")
    if vector.shape not in ((length,), (length, 1), (1, length)):
        raise ValueError(f"{name}: shape {x.shape} needs a vector of {length}, not {vector.shape}")
    return expand_dims(flatten(vector), 1 - axis)


@method
def add_row(x: Tensor, vector: Tensor) -> Tensor:
    """Add a vector to each row of a matrix, in place. Returns `x`."""
    x += _line("add_row", x, vector, 1)
    return x


@method
def sub_row(x: Tensor, vector: Tensor) -> Tensor:
    """Subtract a vector from each row of a matrix, in place. Returns `x`."""
    x -= _line("sub_row", x, vector, 1)
    return x


@method
def mult_row(x: Tensor, vector: Tensor) -> Tensor:
    """Multiply each row of a matrix by a vector, in place. Returns `x`."""
    x *= _line("mult_row", x, vector, 1)
    return x


@method
def div_row(x: Tensor, vector: Tensor) -> Tensor:
    """Divide each row of a matrix by a vector, in place. Returns `x`."""
    x /= _line("div_row", x, vector, 1)
    return x


@method
def add_column(x: Tensor, vector: Tensor) -> Tensor:
    """Add a vector to each column of a matrix, in place. Returns `x`."""
    x += _line("add_column", x, vector, 0)
    return x


@method
def sub_column(x: Tensor, vector: Tensor) -> Tensor:
    """Subtract a vector from each column of a matrix, in place. Returns `x`."""
    x -= _line("sub_column", x, vector, 0)
    return x


@method
def mult_column(x: Tensor, vector: Tensor) -> Tensor:
    """Multiply each column of a matrix by a vector, in place. Returns `x`."""
    x *= _line("mult_column", x, vector, 0)
    return x


@method
def div_column(x: Tensor, vector: Tensor) -> Tensor:
    """Divide each column of a matrix by a vector, in place. Returns `x`."""
    x /= _line("div_column", x, vector, 0)
    return x


def _range(name: str, x: Tensor, axis: int, start: int, end: int) -> Tensor:
    require_tensor(name, x)
    if x.ndim <= axis:
        raise ValueError(f"{name}: shape {x.shape} has no {('rows', 'columns')[axis]}")
    start, end = whole_number(name, "start", start), whole_number(name, "end", end)
    if not 0 <= start <= end <= x.shape[axis]:
        raise IndexError(f"{name}: {start} to {end} is not within axis {axis} of shape {x.shape}")
    return narrow(x, axis, start, end - start)


def slice_rows(x: Tensor, start: int, end: int) -> Tensor:
    """Rows `start` to `end`, exclusive, as a view that keeps the memory alive."""
    return _range("slice_rows", x, 0, start, end)


def copy_rows(x: Tensor, start: int, end: int) -> Tensor:
    """A copy of rows `start` to `end`, exclusive."""
    return clone(_range("copy_rows", x, 0, start, end))


def copy_columns(x: Tensor, start: int, end: int) -> Tensor:
    """A copy of columns `start` to `end`, exclusive."""
    return clone(_range("copy_columns", x, 1, start, end))


def concatenate_rows(tensors: Iterable[Tensor]) -> Tensor:
    """The tensors, one below the other."""
    return concatenate(tensors, 0)


def concatenate_columns(tensors: Iterable[Tensor]) -> Tensor:
    """The tensors, side by side."""
    return concatenate(tensors, 1)


def copy_data_to_from(
    dst: Tensor, src: Tensor, size: int, dst_offset: int = 0, src_offset: int = 0
) -> None:
    """Copy `size` elements from `src` to `dst`, in row-major order whatever the strides."""
    name = "copy_data_to_from"

    def run_of(x: Tensor, role: str, offset: int) -> slice:
        require_tensor(name, x, role)
        start = whole_number(name, f"{role}_offset", offset)
        if not 0 <= start <= start + whole_number(name, "size", size) <= x.size:
            raise IndexError(
                f"{name}: {size} elements from {start} do not fit {role}, which has {x.size}"
            )
        return slice(start, start + size)

    written, read = run_of(dst, "dst", dst_offset), run_of(src, "src", src_offset)
    flat = flatten(dst)
    assign(name, flat[written], flatten(src)[read], initializing=True)
    if not flat._shares_block(dst):
        assign(name, dst, reshape(flat, dst.shape), initializing=True)


@method
def reset_like(x: Tensor, like: Tensor) -> Tensor:
    """Give `x` new memory, of zeros, with the shape, dtype and device of `like`. Returns `x`."""
    require_tensor("reset_like", x)
    require_tensor("reset_like", like, "the model")
    if x._has_history:
        raise ValueError("reset_like: this tensor has a recorded history; use zeros_like")
    x._take_memory(zeros_like(like))
    return x
