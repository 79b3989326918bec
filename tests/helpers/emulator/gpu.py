"""The emulated GPU: its memory, its queue of work, and counts of what it was asked to do."""

import collections
import ctypes
import threading

import numpy as np

ON_DEVICE = 1 << 60
FENCE = 512
SPOILT = 0xFF  # NaN as a float, and -1 as an integer
LONGEST_QUEUE = 256


class Gpu:
    def __init__(self):
        self.capacity = 1 << 32
        self.used = 0
        self.counts = collections.Counter()  # launches, graphs, uploads, downloads and waits
        self.launched = set()  # the names of the kernels
        self.contexts = set()  # the GPUs that have one
        self.peak = 0
        self.refuses_capture = False
        self.queued = self.finished = 0
        self._queue = collections.deque()
        self._running = threading.RLock()
        self._busy = False
        self._allocations = {}

    def enqueue(self, work):
        with self._running:
            self._queue.append(work)
            self.queued += 1
            if len(self._queue) > LONGEST_QUEUE:
                self.run_until(self.queued - LONGEST_QUEUE // 2)

    def run_until(self, count):
        with self._running:
            if self._busy:  # the garbage collector has interrupted a launch
                return
            self._busy = True
            try:
                while self.finished < count:
                    self.finished += 1
                    self._queue.popleft()()
            finally:
                self._busy = False

    def allocate(self, size):
        if self.used + size > self.capacity:
            raise MemoryError
        memory = np.full(size + 3 * FENCE, SPOILT, np.uint8)
        start = FENCE + -memory.ctypes.data % FENCE
        address = ON_DEVICE + memory.ctypes.data + start
        self._allocations[address] = memory, start, size
        self.used += size
        self.peak = max(self.peak, self.used)
        return address

    def free(self, address):
        """As in CuPy's pool, work that is already queued may still use the memory."""
        memory, start, size = self._allocations[address]
        self.used -= size

        def release():
            del self._allocations[address]
            fences = np.concatenate([memory[:start], memory[start + size :]])
            memory[:] = SPOILT
            assert (fences == SPOILT).all(), f"a kernel wrote outside a block of {size} bytes"

        with self._running:
            self._queue.append(release)
            self.queued += 1

    def array(self, address, count, dtype):
        """Device memory as the GPU sees it."""
        assert address >> 56 == ON_DEVICE >> 56, "a pointer is the host's"
        nbytes = count * np.dtype(dtype).itemsize
        return np.frombuffer((ctypes.c_char * nbytes).from_address(address - ON_DEVICE), dtype)


GPU = Gpu()
