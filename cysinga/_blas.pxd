# Row-major BLAS over SciPy's, for float and double. Callers keep every size within blas_int.
from cython cimport floating
from libc.stdint cimport int64_t
from scipy.linalg.cython_blas cimport ddot, dgemm, dgemv, sdot, sgemm, sgemv

ctypedef int blas_int


# A matrix as it lies: element (i, j) is at i * step + j or, if transposed, at j * step + i.
cdef struct Lie:
    int64_t step
    bint transposed


cdef inline void gemm(
    blas_int m, blas_int n, blas_int k, floating alpha, const floating* a, Lie a_lie,
    const floating* b, Lie b_lie, floating beta, floating* c, blas_int c_step
) noexcept nogil:
    """c = alpha * a @ b + beta * c, where a is m x k and b is k x n."""
    # Column-major BLAS sees every matrix transposed, so it is asked for c' = b' a'.
    cdef char a_flag = b"T" if a_lie.transposed else b"N"
    cdef char b_flag = b"T" if b_lie.transposed else b"N"
    cdef blas_int a_step = <blas_int>a_lie.step, b_step = <blas_int>b_lie.step
    if floating is float:
        sgemm(&b_flag, &a_flag, &n, &m, &k, &alpha, <float*>b, &b_step, <float*>a, &a_step,
              &beta, c, &c_step)
    else:
        dgemm(&b_flag, &a_flag, &n, &m, &k, &alpha, <double*>b, &b_step, <double*>a, &a_step,
              &beta, c, &c_step)


cdef inline void gemv(
    blas_int m, blas_int k, floating alpha, const floating* a, Lie a_lie,
    const floating* x, blas_int x_step, floating beta, floating* y, blas_int y_step
) noexcept nogil:
    """y = alpha * a @ x + beta * y, where a is m x k."""
    cdef char flag = b"N" if a_lie.transposed else b"T"
    cdef blas_int rows = m if a_lie.transposed else k, columns = k if a_lie.transposed else m
    cdef blas_int step = <blas_int>a_lie.step
    if floating is float:
        sgemv(&flag, &rows, &columns, &alpha, <float*>a, &step, <float*>x, &x_step,
              &beta, y, &y_step)
    else:
        dgemv(&flag, &rows, &columns, &alpha, <double*>a, &step, <double*>x, &x_step,
              &beta, y, &y_step)


cdef inline floating dot(
    blas_int count, const floating* x, blas_int x_step, const floating* y, blas_int y_step
) noexcept nogil:
    if floating is float:
        return sdot(&count, <float*>x, &x_step, <float*>y, &y_step)
    else:
        return ddot(&count, <double*>x, &x_step, <double*>y, &y_step)
