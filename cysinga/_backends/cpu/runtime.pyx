"""The CPU's kernels by name, the instruction set that they use, and the threads that run them."""

cimport cython
from libc.stdint cimport uint64_t

from cysinga._dtypes import TABLE


cdef extern from "cysinga/_backends/cpu/kernel.h" nogil:
    void cs_parallel(int threads, int64_t count, cs_task task, void* job)
    ctypedef struct cs_team:
        void* parallel
        void* thread_number
        int threads
    void cs_use_team(cs_team team)
    uint64_t cs_flush_denormals()
    void cs_set_float_mode(uint64_t mode)
    bint cs_takes_dtypes(const cs_kernel* kernel, const cs_launch* launch)
    const cs_variant* cs_runnable_variant(int index)
    void cs_start_followers(cs_followers* followers)
    void cs_end_followers(cs_followers* followers, int threads)

cdef extern from *:
    "static _Thread_local int cs_local_threads, cs_local_precision;"
    int local_threads "cs_local_threads"  # 0 unless this thread has settings of its own
    int local_precision "cs_local_precision"


@cython.final
cdef class Candidate:
    cdef cs_kernel kernel
    cdef bytes name
    cdef Candidate fallback


cdef const cs_variant* variant = cs_runnable_variant(0)
cdef list portable = []  # the kernels written in Cython, which serve every variant
cdef dict tables = {}  # variant -> name -> Candidate. Never dropped: a thread may be using one
cdef dict candidates = {}
cdef int threads = 1
cdef int precision = 0


cdef const cs_variant* simd() noexcept nogil:
    return variant


cdef void parallel(int threads, int64_t count, cs_task task, void* job) noexcept nogil:
    cs_parallel(threads, count, task, job)


cdef void execute(const cs_kernel* kernel, cs_launch* launch) noexcept nogil:
    cdef uint64_t mode
    if kernel.flags & CS_FLUSHES_DENORMALS:
        mode = cs_flush_denormals()
        kernel.run(launch)
        cs_set_float_mode(mode)
    else:
        kernel.run(launch)


cdef void execute_with(
    const cs_kernel* kernel, cs_launch* launch, cs_followers* followers
) noexcept nogil:
    """With no kernel, the followers run by themselves."""
    cs_start_followers(followers)
    if kernel != NULL:
        launch.followers = followers
        execute(kernel, launch)
    cs_end_followers(followers, launch.threads)


cdef int register(
    bytes name, Runner run, const char* signature, dtypes=None, Planner plan=NULL, int flags=0,
    size_t table=0, const cs_blockwise* blockwise=NULL,
) except -1:
    """`dtypes` are those that the first output may have: by default, any."""
    cdef Candidate candidate
    for dtype in dtypes or [CS_ANY_DTYPE]:
        candidate = Candidate()
        candidate.name = name
        candidate.kernel = cs_kernel(
            name, dtype, flags, plan, run, <void*>table, signature, blockwise
        )
        portable.append(candidate)
    return 0


cdef int put_first(dict table, cs_kernel kernel) except -1:
    cdef Candidate candidate = Candidate()
    name = kernel.name.decode()
    candidate.kernel, candidate.fallback = kernel, table.get(name)
    table[name] = candidate
    return 0


cdef dict build_table(const cs_variant* chosen):
    cdef dict table = {}
    cdef const cs_row* row = chosen.rows
    cdef const cs_kernel* kernel
    cdef int group = 0
    for candidate in portable:
        put_first(table, (<Candidate>candidate).kernel)
    cdef cs_kernel driver = (<Candidate>table["chain"]).kernel  # it also runs a single row
    while row.name != NULL:
        driver.name, driver.table = row.name, row
        put_first(table, driver)
        row += 1
    while chosen.kernels[group] != NULL:
        kernel = chosen.kernels[group]
        while kernel.name != NULL:
            put_first(table, kernel[0])
            kernel += 1
        group += 1
    return table


cdef const cs_kernel* choose_kernel(str name, cs_launch* launch, int64_t* workspace) except NULL:
    cdef Candidate candidate = candidates.get(name)
    launch.threads = local_threads or threads
    launch.precision = local_precision if local_threads else precision
    launch.workspace, launch.followers = NULL, NULL
    while candidate is not None:
        if cs_takes_dtypes(&candidate.kernel, launch):
            launch.table = candidate.kernel.table
            workspace[0] = candidate.kernel.plan(launch) if candidate.kernel.plan != NULL else 0
            if workspace[0] != CS_DECLINE:
                return &candidate.kernel
        candidate = candidate.fallback
    dtypes = [TABLE[view.dtype].name for view in launch.views[:launch.operands] if view.data]
    raise TypeError(f"{name}: the CPU has no kernel for operands of {', '.join(dtypes)}")


def row_numbers():
    """The index of each row in the elementwise table."""
    numbers = {}
    while variant.rows[len(numbers)].name != NULL:
        name = variant.rows[len(numbers)].name.decode()
        numbers[name] = len(numbers)
    return numbers


def runnable_variants():
    """The instruction sets that both this build and this processor have, the default last."""
    names = []
    while cs_runnable_variant(len(names)) != NULL:
        names.append(cs_runnable_variant(len(names)).name.decode())
    return names


def use_variant(str name):
    global variant, candidates
    variant = cs_runnable_variant(runnable_variants().index(name))
    if name not in tables:
        tables[name] = build_table(variant)
    candidates = tables[name]


def kernel_names():
    return set(candidates)


def current_variant():
    return variant.name.decode()


def set_threads(count):
    global threads
    threads = max(1, min(count, CS_MAX_THREADS))


def get_threads():
    return threads


FLOAT32_PRODUCTS, INT16_IF_QUICKER, INT16_ALWAYS = range(3)  # as in kernel.h


def set_precision(int allowed):
    global precision
    precision = allowed


def set_local(int count, int allowed, size_t gomp_parallel, size_t omp_get_thread_num):
    """Give this thread its own settings, and the team of an OpenMP runtime. Zeros undo that."""
    global local_threads, local_precision
    cdef cs_team team
    local_threads, local_precision, team.threads = min(count, CS_MAX_THREADS), allowed, count
    team.parallel, team.thread_number = <void*>gomp_parallel, <void*>omp_get_thread_num
    cs_use_team(team)
