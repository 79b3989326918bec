"""Linear algebra with gradients, with NumPy's meanings. Leading axes are a batch of matrices.

A matrix that cannot be factorized raises `LinAlgError`, which is NumPy's, and a ValueError.
"""

from typing import Literal, NamedTuple, overload

from numpy.linalg import LinAlgError

from cysinga._core import Tensor
from cysinga._engine.autograd import is_grad_enabled
from cysinga._ops import linalg as _ops
from cysinga._ops.arguments import broadcast_shapes, require_floats

__all__ = [
    "LinAlgError",
    "cholesky",
    "det",
    "eigh",
    "inv",
    "qr",
    "slogdet",
    "solve",
    "solve_triangular",
    "svd",
]


class SlogdetResult(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


class QRResult(NamedTuple):
    Q: Tensor
    R: Tensor


class SVDResult(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


class EighResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


def _matrices(name: str, a: Tensor, *, square: bool = True) -> Tensor:
    require_floats(name, a=a)
    if a.ndim < 2 or (square and a.shape[-1] != a.shape[-2]):
        raise ValueError(f"{name}: a must be (..., {'n' if square else 'm'}, n), not {a.shape}")
    if a.shape[-1] * a.shape[-2] > 2**28:
        raise ValueError(f"{name}: shape {a.shape} is too large for LAPACK's 32-bit workspace")
    return a


def _solve(name: str, a: Tensor, b: Tensor, triangle: int) -> Tensor:
    require_floats(name, a=_matrices(name, a), b=b)
    if not b.ndim or b.shape[-min(b.ndim, 2)] != a.shape[-1]:
        raise ValueError(f"{name}: b of shape {b.shape} is not (n,) or (..., n, k) for {a.shape}")
    if b.ndim == 1:
        return _solve(name, a, b[:, None], triangle)[..., 0]
    if a.ndim == 2 and b.ndim > 2:  # one factorization serves them all
        rows = b.mT.flatten(0, -2)
        return _solve(name, a, rows.T, triangle).T.reshape(b.mT.shape).mT
    batch = broadcast_shapes(name, a.shape[:-2], b.shape[:-2])
    x: Tensor = _ops.SOLVE(*(x.broadcast_to(batch + x.shape[-2:]) for x in (a, b)), triangle, name)
    return x


def solve(a: Tensor, b: Tensor) -> Tensor:
    """The x with ``a @ x == b``, for `a` of (..., n, n), and `b` of (n,) or (..., n, k).

    Example:
        >>> a = tensor.from_numpy([[2.0, 0.0], [1.0, 1.0]])
        >>> cs.linalg.solve(a, tensor.from_numpy([4.0, 5.0])).tolist()
        [2.0, 3.0]
    """
    return _solve("solve", a, b, _ops.WHOLE)


def solve_triangular(a: Tensor, b: Tensor, *, upper: bool) -> Tensor:
    """`solve`, which reads only the upper or the lower triangle of `a`, and is quicker.

    Example:
        >>> a = tensor.from_numpy([[2.0, 9.0], [1.0, 1.0]])
        >>> cs.linalg.solve_triangular(a, tensor.from_numpy([4.0, 5.0]), upper=False).tolist()
        [2.0, 3.0]
    """
    return _solve("solve_triangular", a, b, _ops.UPPER if upper else _ops.LOWER)


def inv(a: Tensor) -> Tensor:
    """The inverse of (..., n, n). To multiply by it, `solve` is quicker and more exact.

    Example:
        >>> cs.linalg.inv(tensor.from_numpy([[2.0, 0.0], [1.0, 1.0]])).tolist()
        [[0.5, 0.0], [-0.5, 1.0]]
    """
    y: Tensor = _ops.INVERSE(_matrices("inv", a), "inv")
    return y


def det(a: Tensor) -> Tensor:
    """The determinant, from (..., n, n) to (...). Second derivatives need it not to be 0.

    Example:
        >>> cs.linalg.det(tensor.from_numpy([[1.0, 2.0], [4.0, 4.0]])).item()
        -4.0
    """
    y: Tensor = _ops.DET(_matrices("det", a))
    return y


def slogdet(a: Tensor) -> SlogdetResult:
    """The determinant's sign, and the logarithm of its size, which does not overflow.

    Example:
        >>> sign, logarithm = cs.linalg.slogdet(10 * tensor.eye(100))
        >>> sign.item(), round(logarithm.item(), 1)
        (1.0, 230.3)
    """
    sign, logarithm = _ops.SLOGDET(_matrices("slogdet", a))
    return SlogdetResult(sign.detach(), logarithm)


def cholesky(a: Tensor, *, upper: bool = False) -> Tensor:
    """The lower triangular L with ``L @ L.mT == a``, or with `upper` its transpose.

    It reads only that triangle of (..., n, n). The gradient is symmetric, as in PyTorch.

    Example:
        >>> cs.linalg.cholesky(tensor.from_numpy([[4.0, 2.0], [2.0, 10.0]])).tolist()
        [[2.0, 0.0], [1.0, 3.0]]
    """
    a = _matrices("cholesky", a)
    lower: Tensor = _ops.CHOLESKY(a.mT if upper else a)
    return lower.mT if upper else lower


def qr(a: Tensor) -> QRResult:
    """Q (..., m, k) with orthonormal columns and upper triangular R (..., k, n), for k = min(m, n).

    Their product is `a`. The gradient needs its first k columns to be independent.

    Example:
        >>> q, r = cs.linalg.qr(tensor.randn((5, 3)))
        >>> q.shape, r.shape
        ((5, 3), (3, 3))
    """
    return QRResult(*_ops.QR(_matrices("qr", a, square=False)))


@overload
def svd(a: Tensor, full_matrices: bool = ..., *, compute_uv: Literal[True] = ...) -> SVDResult: ...
@overload
def svd(a: Tensor, full_matrices: bool = ..., *, compute_uv: Literal[False]) -> Tensor: ...
def svd(a: Tensor, full_matrices: bool = True, *, compute_uv: bool = True) -> SVDResult | Tensor:
    """U, S and Vh with ``U * S[..., None, :] @ Vh == a``. S is (..., k), largest first.

    A vector's sign is arbitrary, and it has a gradient only while its value is distinct.

    Args:
        a: (..., m, n), with k = min(m, n).
        full_matrices: Whether U and Vh are square, and not (..., m, k) and (..., k, n).
        compute_uv: If False, the result is just S.

    Example:
        >>> cs.linalg.svd(tensor.from_numpy([[0.0, -3.0], [2.0, 0.0]])).S.tolist()
        [3.0, 2.0]
    """
    a = _matrices("svd", a, square=False)
    if not compute_uv and not (a.requires_grad and is_grad_enabled()):
        values: Tensor = _ops.singular_values(a)
        return values
    found = SVDResult(*_ops.SVD(a, bool(full_matrices and compute_uv)))
    return found if compute_uv else found.S


def eigh(a: Tensor) -> EighResult:
    """The eigenvalues (..., n) of a symmetric matrix, smallest first, and their vectors as columns.

    It reads only the lower triangle. The gradient is symmetric, as in PyTorch. A vector's sign is
    arbitrary, and it has a gradient only while its value is distinct.

    Example:
        >>> values, vectors = cs.linalg.eigh(tensor.from_numpy([[2.0, 1.0], [1.0, 2.0]]))
        >>> tensor.to_numpy(values).round(3).tolist()
        [1.0, 3.0]
    """
    return EighResult(*_ops.EIGH(_matrices("eigh", a)))
