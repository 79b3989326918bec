"""Matrix products: BLAS for floats, split among the pool's threads; exact loops for integers."""

from cython cimport floating
from libc.stdint cimport int32_t, int64_t

from cysinga._blas cimport Layout, dot, gemm, gemv
from cysinga._backends.cpu.runtime cimport CS_CALLS_BLAS, CS_DECLINE, parallel, register
from cysinga._launch cimport (
    CS_FLOAT32,
    CS_FLOAT64,
    CS_INT32,
    CS_INT64,
    cs_ceil_div,
    cs_itemsize,
    cs_launch,
    cs_max,
    cs_min,
    cs_round_up,
    cs_view,
)

ctypedef fused integer:
    int32_t
    int64_t

cdef enum:
    C, A, B, BIAS
cdef enum:
    TASK_PRODUCTS = 1 << 19  # multiplications worth handing to another thread
    VECTOR_COST = 8  # a product with a vector waits on memory, so it is worth sharing sooner
    PIECE_ALIGNMENT = 16
    DOT_BLOCK = 4096  # BLAS sums this many terms; the blocks are added in double
    DOT_PARTS = 64


cdef struct Job:
    const cs_view* views
    int64_t m, n, k, batch
    int64_t piece_rows, piece_columns, row_pieces, column_pieces, pieces_per_task
    double dot_parts[DOT_PARTS]


cdef inline int64_t row_stride(const cs_view* view) noexcept nogil:
    return view.strides[view.ndim - 2]


cdef inline int64_t column_stride(const cs_view* view) noexcept nogil:
    return view.strides[view.ndim - 1]


cdef inline Layout layout_of(const cs_view* view) noexcept nogil:
    cdef int64_t rows = view.shape[view.ndim - 2], columns = view.shape[view.ndim - 1]
    if (columns == 1 or column_stride(view) == 1) and (rows == 1 or row_stride(view) >= columns):
        return Layout(row_stride(view) if rows > 1 else columns, False)
    return Layout(column_stride(view) if columns > 1 else rows, True)


cdef inline Layout flipped(Layout layout) noexcept nogil:
    return Layout(layout.stride, not layout.transposed)


cdef inline int64_t stride_down(Layout layout) noexcept nogil:
    return 1 if layout.transposed else layout.stride


cdef inline int64_t stride_across(Layout layout) noexcept nogil:
    return layout.stride if layout.transposed else 1


cdef char* corner(const cs_view* view, int64_t matrix, int64_t row, int64_t column) noexcept nogil:
    cdef int64_t offset = row * row_stride(view) + column * column_stride(view)
    cdef int axis
    for axis in range(view.ndim - 3, -1, -1):
        offset += matrix % view.shape[axis] * view.strides[axis]
        matrix //= view.shape[axis]
    return view.data + offset * cs_itemsize(view.dtype)


cdef double blocked_dot(
    const Job* job, const floating* a, const floating* b, int64_t start, int64_t end
) noexcept nogil:
    cdef int64_t a_stride = stride_across(layout_of(&job.views[A]))
    cdef int64_t b_stride = stride_down(layout_of(&job.views[B]))
    cdef double total = 0
    cdef int64_t count
    while start < end:
        count = cs_min(DOT_BLOCK, end - start)
        total += dot(count, a + start * a_stride, a_stride, b + start * b_stride, b_stride)
        start += DOT_BLOCK
    return total


cdef inline void store_dot(const Job* job, floating* c, double total) noexcept nogil:
    c[0] = total + ((<const floating*>job.views[BIAS].data)[0] if job.views[BIAS].data else 0)


cdef void multiply_floats(
    const Job* job, floating* c, const floating* a, const floating* b, int64_t m, int64_t n,
    int64_t column
) noexcept nogil:
    cdef Layout a_layout = layout_of(&job.views[A]), b_layout = layout_of(&job.views[B])
    cdef int64_t c_stride = layout_of(&job.views[C]).stride, i, j
    cdef const floating* bias = <const floating*>job.views[BIAS].data
    # Some gemv kernels scale the old values even by 0, and so keep a NaN among them.
    cdef floating one = 1, beta = bias != NULL or job.m == 1 or job.n == 1
    for i in range(m if beta else 0):
        for j in range(n):
            c[i * c_stride + j] = 0 if bias == NULL else bias[column + j]
    if job.m == 1 and job.n == 1:
        store_dot(job, c, blocked_dot(job, a, b, 0, job.k))
    elif job.n == 1:
        gemv(m, job.k, one, a, a_layout, b, stride_down(b_layout), beta, c, c_stride)
    elif job.m == 1:
        gemv(n, job.k, one, b, flipped(b_layout), a, stride_across(a_layout), beta, c, 1)
    else:
        gemm(m, n, job.k, one, a, a_layout, b, b_layout, beta, c, c_stride)


cdef void multiply_integers(
    const Job* job, integer* c, const integer* a, const integer* b, int64_t m, int64_t n
) noexcept nogil:
    cdef Layout a_layout = layout_of(&job.views[A]), b_layout = layout_of(&job.views[B])
    cdef int64_t a_stride = stride_across(a_layout), j, p
    cdef integer value
    for _ in range(m):
        if b_layout.transposed:
            for j in range(n):
                value = 0
                for p in range(job.k):
                    value += a[p * a_stride] * b[j * b_layout.stride + p]
                c[j] = value
        else:
            for j in range(n):
                c[j] = 0
            for p in range(job.k):
                value = a[p * a_stride]
                for j in range(n):
                    c[j] += value * b[p * b_layout.stride + j]
        a += stride_down(a_layout)
        c += row_stride(&job.views[C])


cdef void multiply_pieces(void* data, int64_t task, int thread) noexcept nogil:
    cdef Job* job = <Job*>data
    cdef int64_t pieces = job.row_pieces * job.column_pieces, first = task * job.pieces_per_task
    cdef int64_t piece, row, column, m, n
    cdef int dtype = job.views[C].dtype
    cdef char* a
    cdef char* b
    cdef char* c
    for piece in range(first, cs_min(first + job.pieces_per_task, job.batch * pieces)):
        row = piece % pieces // job.column_pieces * job.piece_rows
        column = piece % job.column_pieces * job.piece_columns
        m, n = cs_min(job.piece_rows, job.m - row), cs_min(job.piece_columns, job.n - column)
        a = corner(&job.views[A], piece // pieces, row, 0)
        b = corner(&job.views[B], piece // pieces, 0, column)
        c = corner(&job.views[C], piece // pieces, row, column)
        if dtype == CS_FLOAT32:
            multiply_floats(job, <float*>c, <const float*>a, <const float*>b, m, n, column)
        elif dtype == CS_FLOAT64:
            multiply_floats(job, <double*>c, <const double*>a, <const double*>b, m, n, column)
        elif dtype == CS_INT32:
            multiply_integers(job, <int32_t*>c, <const int32_t*>a, <const int32_t*>b, m, n)
        else:
            multiply_integers(job, <int64_t*>c, <const int64_t*>a, <const int64_t*>b, m, n)


cdef void dot_part(void* data, int64_t part, int thread) noexcept nogil:
    cdef Job* job = <Job*>data
    cdef int64_t length = cs_round_up(cs_ceil_div(job.k, DOT_PARTS), DOT_BLOCK)
    cdef int64_t start = part * length, end = cs_min(start + length, job.k)
    cdef char* a = job.views[A].data
    cdef char* b = job.views[B].data
    if job.views[C].dtype == CS_FLOAT32:
        job.dot_parts[part] = blocked_dot(job, <const float*>a, <const float*>b, start, end)
    else:
        job.dot_parts[part] = blocked_dot(job, <const double*>a, <const double*>b, start, end)


cdef void long_dot(Job* job, int threads) noexcept nogil:
    cdef double total = 0
    cdef int part
    parallel(threads, DOT_PARTS, dot_part, job)
    for part in range(DOT_PARTS):
        total += job.dot_parts[part]
    if job.views[C].dtype == CS_FLOAT32:
        store_dot(job, <float*>job.views[C].data, total)
    else:
        store_dot(job, <double*>job.views[C].data, total)


cdef void cut_pieces(Job* job, int threads) noexcept nogil:
    """One piece a thread, as square as can be, since each piece packs its operands afresh."""
    cdef double cost = <double>job.m * job.n * job.k
    cost *= VECTOR_COST if min(job.m, job.n) == 1 else 1
    cdef int64_t pieces = <int64_t>max(1, min(cost / TASK_PRODUCTS, threads)), down, best = 1
    if job.batch % threads == 0 or job.batch >= 4 * threads:
        pieces = 1
    for down in range(2, pieces + 1):
        if pieces % down == 0 and (
            job.m // down + job.n * down // pieces <= job.m // best + job.n * best // pieces
        ):
            best = down
    job.piece_rows = cs_round_up(cs_ceil_div(job.m, best), PIECE_ALIGNMENT)
    job.piece_columns = cs_round_up(cs_ceil_div(job.n, pieces // best), PIECE_ALIGNMENT)
    job.row_pieces = cs_ceil_div(job.m, job.piece_rows)
    job.column_pieces = cs_ceil_div(job.n, job.piece_columns)
    job.pieces_per_task = 1 if pieces > 1 else cs_max(1, <int64_t>(TASK_PRODUCTS / (cost + 4096)))


cdef void run_matmul(cs_launch* launch) noexcept nogil:
    """c <- a, b over equal batch axes, and a contiguous bias for the columns (floats only) or None.

    Each matrix has a unit stride along one axis, c along its last. The inner size is not 0.
    """
    cdef Job job
    cdef int axis, ndim = launch.views[C].ndim
    job.views = launch.views
    job.m, job.n = launch.views[C].shape[ndim - 2], launch.views[C].shape[ndim - 1]
    job.k, job.batch = launch.views[A].shape[ndim - 1], 1
    for axis in range(ndim - 2):
        job.batch *= launch.views[C].shape[axis]
    if job.batch * job.m * job.n == 1 and job.k > 16 * DOT_BLOCK:
        if launch.views[C].dtype in (CS_FLOAT32, CS_FLOAT64):
            long_dot(&job, launch.threads)
            return
    cut_pieces(&job, launch.threads)
    parallel(
        launch.threads,
        cs_ceil_div(job.batch * job.row_pieces * job.column_pieces, job.pieces_per_task),
        multiply_pieces,
        &job,
    )


cdef int64_t plan_matmul(const cs_launch* launch) noexcept nogil:
    return CS_DECLINE if launch.operands > BIAS + 1 else 0  # it has no epilogue


dtypes = CS_INT32, CS_INT64, CS_FLOAT64, CS_FLOAT32
register(b"matmul", run_matmul, NULL, dtypes, plan_matmul, CS_CALLS_BLAS)
