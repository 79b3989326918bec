"""Factorizations on SciPy's LAPACK. `_ops/linalg.py` describes the launches."""

from cython cimport floating
from libc.math cimport fabs, frexp, isfinite, ldexp, log
from libc.stdint cimport int64_t
from libc.string cimport memcpy
from scipy.linalg cimport cython_lapack as la

from cysinga._backends.cpu.runtime cimport CS_CALLS_BLAS, parallel, register
from cysinga._launch cimport (
    CS_FLOAT32,
    CS_FLOAT64,
    cs_ceil_div,
    cs_itemsize,
    cs_launch,
    cs_max,
    cs_min,
    cs_round_up,
    cs_size,
    cs_view,
)

cdef enum:
    SOLVE, DETERMINANT, CHOLESKY, QR, SVD, EIGH
cdef enum:
    TASK_PRODUCTS = 1 << 15


cdef struct Job:
    cs_launch* launch
    int kind, m, n, room  # the rows and columns of a, and the elements of LAPACK's workspace
    int64_t batch, per_task, scratch  # the last is in bytes, for each thread
    int64_t failed  # one more than the number of a matrix that could not be factorized


cdef inline char* matrix(const cs_view* view, int64_t index) noexcept nogil:
    if view.data == NULL:
        return NULL
    return view.data + index * (cs_size(view) // view.shape[0]) * cs_itemsize(view.dtype)


cdef int factorize(Job* job, int64_t index, floating* a, floating* work, int* ints) noexcept nogil:
    """`a` is a copy. With a `room` of -1, LAPACK only writes the room that it wants to `work`."""
    cdef const cs_view* views = job.launch.views
    cdef floating* first = <floating*>matrix(&views[0], index)
    cdef floating* second = <floating*>matrix(&views[1], index)
    cdef floating* third = <floating*>matrix(&views[2], index) if job.launch.operands > 2 else NULL
    cdef int m = job.m, n = job.n, k = min(m, n), room = job.room, info = 0, count, power, total = 0
    cdef int64_t i, j
    cdef double product = 1
    cdef char flag, no = b"N"
    if job.kind == SOLVE:
        count = views[0].shape[1]
        memcpy(first, third, <int64_t>count * n * sizeof(floating))
        if job.launch.ints[0]:
            flag = b"L" if job.launch.ints[0] < 0 else b"U"
            if floating is float:
                la.strtrs(&flag, &no, &no, &n, &count, a, &n, first, &n, &info)
            else:
                la.dtrtrs(&flag, &no, &no, &n, &count, a, &n, first, &n, &info)
        elif floating is float:
            la.sgesv(&n, &count, a, &n, ints, first, &n, &info)
        else:
            la.dgesv(&n, &count, a, &n, ints, first, &n, &info)
    elif job.kind == DETERMINANT:
        if floating is float:
            la.sgetrf(&n, &n, a, &n, ints, &info)
        else:
            la.dgetrf(&n, &n, a, &n, ints, &info)
        for i in range(n):  # the exponent is kept apart, as it may overflow
            product = frexp(product * a[i * n + i] * (1 if ints[i] == i + 1 else -1), &power)
            total += power
        first[0] = ldexp(product, total) + 0.0
        second[0] = product if product != product else (product > 0) - (product < 0)
        third[0], info = log(fabs(product)) + total * log(2), 0
    elif job.kind == CHOLESKY:
        flag = b"L"
        if floating is float:
            la.spotrf(&flag, &n, a, &n, &info)
        else:
            la.dpotrf(&flag, &n, a, &n, &info)
        for j in range(n):
            for i in range(n):
                first[j * n + i] = a[j * n + i] if i >= j else 0
    elif job.kind == QR:
        if floating is float:
            la.sgeqrf(&m, &n, a, &m, <float*>ints, work, &room, &info)
        else:
            la.dgeqrf(&m, &n, a, &m, <double*>ints, work, &room, &info)
        if room < 0:
            return 0
        for j in range(n):
            for i in range(k):
                second[j * k + i] = a[j * m + i] if i <= j else 0
        memcpy(first, a, <int64_t>m * k * sizeof(floating))
        if floating is float:
            la.sorgqr(&m, &k, &k, first, &m, <float*>ints, work, &room, &info)
        else:
            la.dorgqr(&m, &k, &k, first, &m, <double*>ints, work, &room, &info)
    elif job.kind == SVD:
        flag = b"N" if views[1].ndim < 0 else b"A" if job.launch.ints[0] else b"S"
        count = n if job.launch.ints[0] else k
        if floating is float:
            la.sgesdd(&flag, &m, &n, a, &m, first, second, &m, third, &count, work, &room, ints,
                      &info)
        else:
            la.dgesdd(&flag, &m, &n, a, &m, first, second, &m, third, &count, work, &room, ints,
                      &info)
    else:
        flag, no, count = b"L", b"V", 8 * n + 8
        if floating is float:
            la.ssyevd(&no, &flag, &n, a, &n, first, work, &room, ints, &count, &info)
        else:
            la.dsyevd(&no, &flag, &n, a, &n, first, work, &room, ints, &count, &info)
        if room >= 0:
            memcpy(second, a, <int64_t>n * n * sizeof(floating))
    return info


cdef void factorize_some(Job* job, int64_t task, floating* a) noexcept nogil:
    cdef const cs_view* given = &job.launch.views[job.launch.outputs]
    cdef int64_t index, i, size = <int64_t>job.m * job.n, first = task * job.per_task
    cdef floating* work = a + cs_round_up(size, 16)
    cdef bint is_finite = True
    for index in range(first, cs_min(first + job.per_task, job.batch)):
        memcpy(a, matrix(given, index), size * sizeof(floating))
        for i in range(size if job.kind >= SVD else 0):  # these iterate, and may never end
            is_finite &= isfinite(a[i]) != 0
        if not is_finite or factorize(job, index, a, work, <int*>(work + job.room)):
            job.failed = index + 1
            return


cdef void run_task(void* data, int64_t task, int thread) noexcept nogil:
    cdef Job* job = <Job*>data
    cdef char* scratch = job.launch.workspace + thread * job.scratch
    if job.launch.views[0].dtype == CS_FLOAT32:
        factorize_some(job, task, <float*>scratch)
    else:
        factorize_some(job, task, <double*>scratch)


cdef int lay_out(Job* job, const cs_launch* launch) noexcept nogil:
    """Returns the number of threads."""
    cdef const int64_t* shape = launch.views[launch.outputs].shape
    cdef double wanted[2]
    cdef int unused[2]
    job.launch, job.kind, job.failed = <cs_launch*>launch, <int><size_t>launch.table, 0
    job.batch, job.n, job.m, job.room = shape[0], shape[1], shape[2], -1
    wanted[0] = 0
    if job.kind >= QR:  # float64's answer is exact, and as good for float32
        factorize(job, 0, wanted, wanted, unused)
    job.room = <int>cs_min(cs_round_up(<int64_t>wanted[0], 16), 0x7FFFFFF0)
    cdef int64_t size = shape[1] * shape[2], items = cs_round_up(size, 16) + job.room
    job.scratch = cs_round_up(items * cs_itemsize(launch.views[0].dtype), 64)
    job.scratch += 64 * cs_min(job.m, job.n) + 4096  # pivots, or the reflectors' factors
    job.per_task = cs_max(1, TASK_PRODUCTS // (size * cs_min(job.m, job.n) + 256))
    return 1 if job.per_task >= job.batch else launch.threads


cdef int64_t plan(const cs_launch* launch) noexcept nogil:
    cdef Job job
    cdef int threads = lay_out(&job, launch)
    return threads * job.scratch


cdef void run(cs_launch* launch) noexcept nogil:
    cdef Job job
    cdef int threads = lay_out(&job, launch)
    parallel(threads, cs_ceil_div(job.batch, job.per_task), run_task, &job)
    launch.faulted, launch.fault_value = job.failed > 0, job.failed - 1


for kind, name in enumerate([b"solve", b"determinant", b"cholesky", b"qr", b"svd", b"eigh"]):
    register(name, run, NULL, (CS_FLOAT32, CS_FLOAT64), plan, CS_CALLS_BLAS, kind)
