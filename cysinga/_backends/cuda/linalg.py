"""The launches of `_ops/linalg.py`, on CuPy's own routines. They cannot be captured in a graph."""

from collections.abc import Callable, Sequence
from typing import Any

from cysinga._backends.cuda.requirements import INSTALL, import_cupy
from cysinga._core import Tensor


def run(
    kernel: str,
    outputs: Sequence[Tensor | None],
    inputs: Sequence[Tensor],
    ints: Sequence[int],
    fault: Callable[[int], Exception],
) -> None:
    cupy = import_cupy()

    def array(x: Tensor) -> Any:
        memory = cupy.cuda.UnownedMemory(x._address, x.size * x.dtype.itemsize, x)
        found = cupy.ndarray(x.shape, x.dtype, cupy.cuda.MemoryPointer(memory, 0))
        return found.swapaxes(1, 2) if x.ndim == 3 else found

    operands = list(map(array, inputs))
    is_finite = cupy.isfinite(operands[0]).all()
    if kernel in ("svd", "eigh") and not is_finite:
        raise fault(-1)
    try:
        results = _results(cupy, kernel, operands, ints, outputs[-1] is not None)
    except ImportError as error:
        raise OSError(f"cuda: cuSOLVER does not load ({error}); run {INSTALL}") from None
    # Left to itself, CuPy answers with NaN or infinities where LAPACK reports a failure.
    is_checked = kernel in ("solve", "cholesky") and is_finite
    if is_checked and not cupy.isfinite(results[0]).all() and cupy.isfinite(operands[-1]).all():
        raise fault(-1)
    for output, result in zip(outputs, results, strict=False):
        if output is not None:
            array(output)[...] = result


def _results(
    cupy: Any, kernel: str, operands: list[Any], ints: Sequence[int], wants_all: bool
) -> Sequence[Any]:
    a, linalg = operands[0], cupy.linalg
    if kernel == "solve":
        a = a if not ints[0] else cupy.tril(a) if ints[0] < 0 else cupy.triu(a)
        return [linalg.solve(a, operands[1])]
    if kernel == "determinant":
        return [linalg.det(a), *linalg.slogdet(a)]
    if kernel == "svd":
        if not wants_all:
            return [linalg.svd(a, compute_uv=False)]
        u, s, vh = linalg.svd(a, bool(ints[0]))
        return [s, u, vh]
    if kernel == "qr":
        return list(linalg.qr(a))
    a = cupy.tril(a) + cupy.tril(a, -1).swapaxes(1, 2)
    return [linalg.cholesky(a)] if kernel == "cholesky" else list(linalg.eigh(a))
