"""The CPU as a Device."""

cimport cython
from libc.stdint cimport int64_t
from posix.dlfcn cimport RTLD_LAZY, dlopen, dlsym

from cysinga._core cimport Device
from cysinga._cpu.allocator cimport acquire, release
from cysinga._cpu.runtime cimport CS_CALLS_BLAS, choose_kernel, cs_kernel, execute
from cysinga._launch cimport cs_launch, cs_size

import os

from scipy.linalg import cython_blas

from cysinga._cpu import allocator

# Below this many elements, a kernel ends sooner than the GIL could change hands.
cdef int64_t BRIEF = 4096

# The pool splits products among its own threads. Overlapping calls into a threaded OpenBLAS have
# returned wrong numbers, so BLAS is held to one thread while any of our kernels may call it. That
# setting is process-wide; the GIL guards the count.
ctypedef int (*ThreadGetter)() noexcept nogil
ctypedef void (*ThreadSetter)(int) noexcept nogil

cdef ThreadGetter get_blas_threads = NULL
cdef ThreadSetter set_blas_threads = NULL
cdef int blas_callers = 0, users_blas_threads = 1


cdef int find_blas_controls() except -1:
    global get_blas_threads, set_blas_threads
    cdef void* library = dlopen(os.fsencode(cython_blas.__file__), RTLD_LAZY)
    for prefix in (b"scipy_openblas", b"openblas", b"flexiblas"):
        if library != NULL and (get_blas_threads == NULL or set_blas_threads == NULL):
            get_blas_threads = <ThreadGetter>dlsym(library, prefix + b"_get_num_threads")
            set_blas_threads = <ThreadSetter>dlsym(library, prefix + b"_set_num_threads")
    return 0


find_blas_controls()


cdef void execute_with_blas(const cs_kernel* kernel, cs_launch* launch, bint brief) noexcept:
    global blas_callers, users_blas_threads
    if get_blas_threads == NULL or set_blas_threads == NULL:
        launch.threads = 1  # this BLAS keeps its own threads, so it gets one caller at a time
        execute(kernel, launch)
        return
    if blas_callers == 0:
        users_blas_threads = get_blas_threads()
        set_blas_threads(1)
    blas_callers += 1
    execute_politely(kernel, launch, brief)
    blas_callers -= 1
    if blas_callers == 0:
        set_blas_threads(users_blas_threads)


cdef inline void execute_politely(const cs_kernel* kernel, cs_launch* launch, bint brief) noexcept:
    if brief:
        execute(kernel, launch)
    else:
        with nogil:
            execute(kernel, launch)


@cython.final
@cython.auto_pickle(False)
cdef class CpuDevice(Device):
    def __init__(self):
        self.name = "cpu"

    cdef char* allocate(self, int64_t nbytes) except NULL:
        return acquire(nbytes)

    cdef void free(self, char* data, int64_t nbytes) noexcept:
        release(data, nbytes)

    cdef int run(self, str name, cs_launch* launch) except -1:
        cdef int64_t written = 0, largest = 0, size, workspace
        cdef int index
        for index in range(launch.operands):
            size = cs_size(&launch.views[index])
            largest = max(largest, size)
            written |= size if index < launch.outputs else 0
        if written == 0:
            return 0
        cdef const cs_kernel* kernel = choose_kernel(name, launch, &workspace)
        launch.workspace = acquire(workspace) if workspace else NULL
        if kernel.flags & CS_CALLS_BLAS:
            execute_with_blas(kernel, launch, largest < BRIEF)
        else:
            execute_politely(kernel, launch, largest < BRIEF)
        if workspace:
            release(launch.workspace, workspace)
        return 0

    def empty_cache(self):
        allocator.empty_cache()

    def memory_stats(self):
        return allocator.memory_stats()
