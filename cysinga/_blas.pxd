# Row-major BLAS over SciPy's, for float and double. Callers keep every size within blas_int.
from cython cimport floating
from libc.stdint cimport int64_t
from scipy.linalg.cython_blas cimport ddot, dgemm, dgemv, sdot, sgemm, sgemv

ctypedef int blas_int


# Element (i, j) is at i * stride + j or, if transposed, at j * stride + i.
cdef struct Layout:
    int64_t stride
    bint transposed


cdef inline void gemm(
    blas_int m, blas_int n, blas_int k, floating alpha, const floating* a, Layout a_layout,
    const floating* b, Layout b_layout, floating beta, floating* c, blas_int c_stride
) noexcept nogil:
    """c = alpha * a @ b + beta * c, where a is m x k and b is k x n."""
    # Column-major BLAS sees every matrix transposed, so it is asked for c' = b' a'.
    cdef char a_flag = b"T" if a_layout.transposed else b"N"
    cdef char b_flag = b"T" if b_layout.transposed else b"N"
    cdef blas_int a_stride = <blas_int>a_layout.stride, b_stride = <blas_int>b_layout.stride
    if floating is float:
        sgemm(&b_flag, &a_flag, &n, &m, &k, &alpha, <float*>b, &b_stride, <float*>a, &a_stride,
              &beta, c, &c_stride)
    else:
        dgemm(&b_flag, &a_flag, &n, &m, &k, &alpha, <double*>b, &b_stride, <double*>a, &a_stride,
              &beta, c, &c_stride)


cdef inline void gemv(
    blas_int m, blas_int k, floating alpha, const floating* a, Layout a_layout,
    const floating* x, blas_int x_stride, floating beta, floating* y, blas_int y_stride
) noexcept nogil:
    """y = alpha * a @ x + beta * y, where a is m x k."""
    cdef char flag = b"N" if a_layout.transposed else b"T"
    cdef blas_int rows = m if a_layout.transposed else k, columns = k if a_layout.transposed else m
    cdef blas_int stride = <blas_int>a_layout.stride
    if floating is float:
        sgemv(&flag, &rows, &columns, &alpha, <float*>a, &stride, <float*>x, &x_stride,
              &beta, y, &y_stride)
    else:
        dgemv(&flag, &rows, &columns, &alpha, <double*>a, &stride, <double*>x, &x_stride,
              &beta, y, &y_stride)


cdef inline floating dot(
    blas_int count, const floating* x, blas_int x_stride, const floating* y, blas_int y_stride
) noexcept nogil:
    if floating is float:
        return sdot(&count, <float*>x, &x_stride, <float*>y, &y_stride)
    else:
        return ddot(&count, <double*>x, &x_stride, <double*>y, &y_stride)
