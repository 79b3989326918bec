"""Linear systems and factorizations, and their gradients.

The kernels take contiguous (batch, ...) operands that are not empty. Each matrix is column-major,
and so is given transposed. One that cannot be factorized is a fault.

    solve: x <- a, b; with an int that is -1 or 1 to read just the lower or upper triangle of a
    determinant: value, sign, logarithm <- a
    cholesky: lower <- a
    qr: q, r <- a
    svd: s, u, vh (both may be None) <- a; with an int that is 1 for square u and vh
    eigh: values, vectors <- a

A device that lacks them has a `_linalg` method, which does the same outside a recording.
"""

import math
from collections.abc import Sequence
from typing import Any

from numpy.linalg import LinAlgError

from cysinga._core import Tensor, empty, launch
from cysinga._engine.autocast import autocast
from cysinga._engine.autograd import GradientError
from cysinga._engine.observer import graph_break
from cysinga._engine.op import ALL, Op, primitive
from cysinga._ops import table
from cysinga._ops.arguments import Shape, finfo
from cysinga._ops.checks import require_none
from cysinga._ops.copies import contiguous
from cysinga._ops.creation import eye, full
from cysinga._ops.joining import concatenate, tril, triu
from cysinga._ops.pointwise import where
from cysinga._ops.views import broadcast_to, reshape

LOWER, WHOLE, UPPER = -1, 0, 1
_FAULTS = {
    "solve": "is singular",
    "cholesky": "is not positive definite",
    **dict.fromkeys(("svd", "eigh"), "has NaN or an infinity, or did not converge"),
}


def _run(
    kernel: str, name: str, inputs: Sequence[Tensor], shapes: Sequence[Shape | None], *ints: int
) -> Any:
    """`shapes` are those of the results for one matrix."""
    a, batch = inputs[0], inputs[0].shape[:-2]
    count = math.prod(batch)

    def fault(index: int) -> Exception:
        which = f"matrix {index} of the batch" if batch and index >= 0 else "the matrix"
        return LinAlgError(f"{name}: {which} {_FAULTS[kernel]}")

    def room_for(shape: Shape | None) -> Any:
        return shape if shape is None else empty((count, *shape[::-1]), a.dtype, a.device)

    outputs = tuple(map(room_for, shapes))
    operands = tuple([reshape(contiguous(x.mT), count, *x.shape[:-3:-1]) for x in inputs])
    if all(x.size for x in inputs) and kernel in a.device._kernels:
        launch(kernel, outputs, operands, ints, (), fault if kernel in _FAULTS else None)
    elif all(x.size for x in inputs):
        graph_break(f"calls {name}, which cannot be recorded on {a.device.name}")
        a.device._linalg(kernel, outputs, operands, ints, fault)
    found: list[Any] = [x if x is None else reshape(x, batch + x.shape[1:]) for x in outputs]
    return [
        x.mT if shape and len(shape) == 2 else x for x, shape in zip(found, shapes, strict=True)
    ]


def _op(name: str, forward: Any, backward: Any) -> Any:
    # A gradient's products keep the precision of the factorization.
    return Op(name, forward, autocast(None)(backward), upcast=ALL, backward_is_ops=True)


def identity_like(a: Tensor) -> Tensor:
    return eye(a.shape[-1], dtype=a.dtype, device=a.device)


def _quotient(a: Tensor, b: Tensor) -> Tensor:
    """0 / 0 is 0: equal eigenvalues do no harm where nothing depends on their vectors."""
    return a / where((a == 0) & (b == 0), 1, b)


def _solve_forward(context: Any, a: Tensor, b: Tensor, triangle: int, name: str) -> Any:
    (x,) = _run("solve", name, (a, b), [b.shape[-2:]], triangle)
    context.save_for_backward(a, x)
    context.triangle, context.name = triangle, name
    return x


def _solve_backward(context: Any, dx: Tensor) -> tuple[Tensor | None, Tensor]:
    (a, x), triangle = context.saved_tensors, context.triangle
    db = SOLVE(a.mT, dx, -triangle, context.name)
    if not context.needs_input_grad[0]:
        return None, db
    da = -db @ x.mT
    return da if triangle == WHOLE else tril(da) if triangle == LOWER else triu(da), db


SOLVE = _op("solve", _solve_forward, _solve_backward)


def _inverse_forward(context: Any, a: Tensor, name: str) -> Any:
    (y,) = _run("solve", name, (a, broadcast_to(identity_like(a), a.shape)), [a.shape[-2:]], WHOLE)
    context.save_for_backward(y)
    return y


def _inverse_backward(context: Any, dy: Tensor) -> Any:
    (y,) = context.saved_tensors
    return -(y.mT @ dy @ y.mT)


INVERSE = _op("inverse", _inverse_forward, _inverse_backward)


@primitive("determinant")
def _determinant(a: Tensor) -> Any:
    if a.shape[-1]:
        return _run("determinant", "det", [a], [()] * 3)
    return [full(a.shape[:-2], value, a.dtype, device=a.device) for value in (1, 1, 0)]


def _det_forward(context: Any, a: Tensor) -> Any:
    value, sign, _ = _determinant(a)
    context.save_for_backward(a, sign)
    return value


def _det_backward(context: Any, dy: Tensor) -> Any:
    """The cofactors. Those of a singular matrix are found from one that is as near as can be."""
    a, sign = context.saved_tensors
    if not a.size:
        return a * 0
    largest = table.abs(a.detach()).max((-2, -1))
    nudge = (largest + math.sqrt(finfo(a.dtype).tiny)) * (64 * float(finfo(a.dtype).eps))
    a = a + where(sign == 0, nudge, 0)[..., None, None] * identity_like(a)
    return (dy * DET(a))[..., None, None] * INVERSE(a, "det's gradient").mT


DET = _op("det", _det_forward, _det_backward)


def _slogdet_forward(context: Any, a: Tensor) -> Any:
    context.save_for_backward(a)
    return tuple(_determinant(a)[1:])


def _slogdet_backward(context: Any, _: Tensor, dy: Tensor) -> Any:
    return dy[..., None, None] * INVERSE(*context.saved_tensors, "slogdet's gradient").mT


SLOGDET = _op("slogdet", _slogdet_forward, _slogdet_backward)


def _cholesky_forward(context: Any, a: Tensor) -> Any:
    (lower,) = _run("cholesky", "cholesky", [a], [a.shape[-2:]])
    context.save_for_backward(lower)
    return lower


def _mirrored(x: Tensor) -> Tensor:
    """The symmetric matrix that has its lower triangle."""
    return tril(x) + tril(x, -1).mT


def _cholesky_backward(context: Any, dy: Tensor) -> Any:
    upper = context.saved_tensors[0].mT
    half = SOLVE(upper, _mirrored(upper @ dy) / 2, UPPER, "cholesky")
    return SOLVE(upper, half.mT, UPPER, "cholesky")


CHOLESKY = _op("cholesky", _cholesky_forward, _cholesky_backward)


def _qr_forward(context: Any, a: Tensor) -> Any:
    rows, columns = a.shape[-2:]
    q, r = _run("qr", "qr", [a], [(rows, k := min(rows, columns)), (k, columns)])
    context.save_for_backward(q, r)
    return q, r


def _qr_backward(context: Any, dq: Tensor, dr: Tensor) -> Any:
    q, r = context.saved_tensors
    k, rest = q.shape[-1], []
    if r.shape[-1] > k:  # the columns past the square are q.T times those of a
        dq, rest = dq + q @ r[..., k:] @ dr[..., k:].mT, [q @ dr[..., k:]]
        r, dr = r[..., :k], dr[..., :k]
    product = dq + q @ _mirrored(r @ dr.mT - dq.mT @ q)
    square = SOLVE(r, product.mT, UPPER, "qr's gradient").mT
    return concatenate([square, *rest], -1) if rest else square


QR = _op("qr", _qr_forward, _qr_backward)


def _svd_forward(context: Any, a: Tensor, is_full: bool) -> Any:
    (rows, columns), k = a.shape[-2:], min(a.shape[-2:])
    shapes = [(k,), (rows, rows if is_full else k), (columns if is_full else k, columns)]
    s, u, vh = _run("svd", "svd", [a], shapes, is_full)
    if is_full and not k:
        u, vh = (x.set_value(identity_like(x)) for x in (u, vh))
    context.save_for_backward(u, s, vh)
    return u, s, vh


def _svd_backward(context: Any, du: Tensor, ds: Tensor, dvh: Tensor) -> Any:
    u, s, vh = context.saved_tensors
    k, across, down = s.shape[-1], s[..., None, :], s[..., None]
    problem = "svd: the spare vectors have no gradient; pass full_matrices=False"
    for spare in du[..., k:], dvh[..., k:, :]:
        if spare.size:
            require_none(spare != 0, lambda _: GradientError(problem))
    u, du, vh, dvh = u[..., :k], du[..., :k], vh[..., :k, :], dvh[..., :k, :]
    left, right = u.mT @ du, vh @ dvh.mT
    turns = (left - left.mT) * across + down * (right - right.mT)
    is_diagonal = identity_like(left) != 0
    gaps = where(is_diagonal, 1, (across - down) * (across + down))
    inner = u @ where(is_diagonal, ds[..., None], _quotient(turns, gaps))
    if u.shape[-2] > k:
        inner = inner + _quotient(du - u @ left, across)
    da = inner @ vh
    return da + u @ _quotient(dvh - right.mT @ vh, down) if vh.shape[-1] > k else da


SVD = _op("svd", _svd_forward, _svd_backward)


@primitive("singular_values", upcast=ALL)
def singular_values(a: Tensor) -> Any:
    """With no gradient, which would need the vectors."""
    return _run("svd", "svd", [a.detach()], [(min(a.shape[-2:]),), None, None], False)[0]


def _eigh_forward(context: Any, a: Tensor) -> Any:
    values, vectors = _run("eigh", "eigh", [a], [a.shape[-1:], a.shape[-2:]])
    context.save_for_backward(values, vectors)
    return values, vectors


def _eigh_backward(context: Any, dvalues: Tensor, dvectors: Tensor) -> Any:
    values, vectors = context.saved_tensors
    turns, is_diagonal = vectors.mT @ dvectors, identity_like(vectors) != 0
    gaps = where(is_diagonal, 1, 2 * (values[..., None, :] - values[..., None]))
    inner = where(is_diagonal, dvalues[..., None], _quotient(turns - turns.mT, gaps))
    return vectors @ inner @ vectors.mT


EIGH = _op("eigh", _eigh_forward, _eigh_backward)
