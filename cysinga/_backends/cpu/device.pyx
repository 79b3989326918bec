"""The CPU as a Device."""

cimport cython
from libc.stdint cimport int64_t

from cysinga._core cimport Device
from cysinga._backends.cpu.allocator cimport acquire, release
from cysinga._backends.cpu.blas_threads cimport hold_blas, release_blas
from cysinga._backends.cpu.runtime cimport CS_CALLS_BLAS, choose_kernel, cs_kernel, execute
from cysinga._launch cimport cs_launch, cs_size

from cysinga._backends.cpu import allocator, program, runtime
from cysinga._graph.recording import release_arena

# Below this many elements, a kernel ends sooner than the GIL could change hands.
cdef int64_t BRIEF = 4096


@cython.final
@cython.auto_pickle(False)
cdef class CpuDevice(Device):
    _alignment = 64
    _borrows_arena = True

    def __init__(self):
        self.name, self._kernels = "cpu", runtime.kernel_names()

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
        cdef bint calls_blas = kernel.flags & CS_CALLS_BLAS
        if calls_blas and not hold_blas():
            launch.threads, largest = 1, 0
        if largest < BRIEF:
            execute(kernel, launch)
        else:
            with nogil:
                execute(kernel, launch)
        if calls_blas:
            release_blas()
        if workspace:
            release(launch.workspace, workspace)
        return 0

    def empty_cache(self):
        release_arena()
        allocator.empty_cache()

    def _empty_pool(self):
        allocator.empty_cache()

    def memory_stats(self):
        return allocator.memory_stats()

    def _workspace(self, node):
        return program.workspace_of(node)

    def _row_length(self, node):
        return program.row_length_of(node)

    def _program(self, nodes, addresses, arena_size):
        return program.CpuProgram(nodes, addresses), arena_size
