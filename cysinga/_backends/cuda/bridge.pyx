"""Where the core's C calls reach the Python of the CUDA device and its programs."""

import threading

cimport cython
from libc.stdint cimport int64_t, intptr_t
from libc.string cimport memcpy

from cysinga._core cimport Device, Program, Tensor, describe_number
from cysinga._launch cimport CS_MAX_DIMS, CS_MAX_OPERANDS, cs_view


@cython.auto_pickle(False)
cdef class DeviceLock:
    """Within ``with``, one thread has a GPU, and the GPU and its stream are CuPy's current ones.

    It is compiled so that Ctrl-C cannot land between the steps and leave the lock held.
    """

    cdef object lock, runtime, stream, has_context
    cdef int gpu
    cdef list earlier

    def __init__(self, runtime, int gpu, stream, has_context):
        self.lock, self.earlier = threading.RLock(), []
        self.runtime, self.gpu, self.stream, self.has_context = runtime, gpu, stream, has_context

    def __enter__(self):
        self.lock.acquire()
        try:
            earlier = self.runtime.getDevice()
            if earlier != self.gpu:
                self.runtime.setDevice(self.gpu)
            self.stream.__enter__()
            self.earlier.append(earlier)
        except BaseException:
            self.lock.release()
            raise

    def __exit__(self, *error):
        try:
            earlier = self.earlier.pop()
            self.stream.__exit__(*error)
            # Going back to a GPU that is not in use would take a context's memory on it.
            if earlier != self.gpu and self.has_context(earlier):
                self.runtime.setDevice(earlier)
        finally:
            self.lock.release()


@cython.auto_pickle(False)
cdef class DeviceBridge(Device):
    """A subclass supplies `_allocate` and `_run`."""

    cdef dict allocations
    cdef readonly int64_t _in_use
    cdef public int64_t _peak

    def __init__(self, str name):
        self.name, self.allocations = name, {}

    cdef char* allocate(self, int64_t nbytes) except NULL:
        memory = self._allocate(nbytes)
        cdef intptr_t address = memory.ptr
        self.allocations[address] = memory
        self._in_use += nbytes
        self._peak = max(self._peak, self._in_use)
        return <char*>address

    cdef void free(self, char* data, int64_t nbytes) noexcept:
        self._in_use -= nbytes
        self.allocations.pop(<intptr_t>data, None)

    def _enqueue(self, str kernel, tuple outputs, tuple inputs, tuple ints, tuple reals, fault):
        """Part the operands' addresses from all that a plan depends on."""
        cdef int64_t words[CS_MAX_OPERANDS * (2 + 2 * CS_MAX_DIMS)]
        cdef cs_view number
        cdef const cs_view* view
        cdef Py_ssize_t used = 0
        cdef list addresses = []
        for operand in outputs + inputs:
            if isinstance(operand, Tensor):
                view = &(<Tensor>operand).view
                memcpy(&words[used + 2], view.shape, 8 * view.ndim)
                memcpy(&words[used + 2 + view.ndim], view.strides, 8 * view.ndim)
                words[used] = view.dtype + 256 * (<size_t>view.data % 16)
                words[used + 1] = view.ndim
                used += 2 + 2 * view.ndim
                addresses.append(<intptr_t>view.data)
                continue
            number.integer = 0
            describe_number(operand, &number)
            if isinstance(operand, float):
                memcpy(&number.integer, &number.real, 8)
            words[used] = -1 if operand is None else -2 - number.dtype
            words[used + 1] = number.integer
            used += 2
            addresses.append(0)
        key = kernel, ints, reals, (<char*>words)[:8 * used]
        self._run(key, outputs, inputs, addresses, fault)


cdef class ProgramBridge(Program):
    """A subclass supplies `_run`, which gets the address of each slot."""

    cdef Py_ssize_t slots

    def __init__(self, slots):
        self.slots = slots

    cdef int run(self, char** slots, object stopwatch) except -1:
        self._run([<intptr_t>slots[slot] for slot in range(self.slots)], stopwatch)
        return 0
