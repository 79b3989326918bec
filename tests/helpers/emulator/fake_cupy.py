"""The parts of CuPy that the back end calls, with the habits that its documentation gives them."""

import ctypes
import itertools
import threading
from types import SimpleNamespace

import numpy as np

from emulator import compiling
from emulator.gpu import GPU

HOST_TO_DEVICE, DEVICE_TO_HOST = 1, 2
MOST_ARGUMENT_BYTES = 4096
MOST_SHARED_BYTES = 227 << 10

_current = threading.local()
STREAMS = {}
UNFINISHED = {}  # by stream: work that has no effect until that stream is followed
_handles = itertools.count(1000)


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"CUDA error {status}")
        self.status = status


class Device:
    compute_capability = "90"

    def __init__(self, index):
        self.id, self.pci_bus_id = index, f"0000:{index:02x}:00.0"
        self.attributes = {"MaxSharedMemoryPerBlockOptin": MOST_SHARED_BYTES}


def _set_device(index):
    """Since CUDA 12, this makes a context at once."""
    _current.device = index
    GPU.contexts.add(index)


def _context_state(index, flags, is_active):
    is_active._obj.value = index in GPU.contexts


DRIVER = SimpleNamespace(cuDevicePrimaryCtxGetState=_context_state)


class Stream:
    """All share the GPU's one queue."""

    def __init__(self, non_blocking=False):
        self.ptr, self.captured = next(_handles), None
        self.is_non_blocking = non_blocking
        STREAMS[self.ptr] = self

    def __enter__(self):
        vars(_current).setdefault("streams", []).append(self)
        return self

    def __exit__(self, *_):
        _current.streams.pop()

    def enqueue(self, work):
        if self.captured is None:
            GPU.counts["launches"] += 1
            GPU.enqueue(work)
        elif GPU.refuses_capture:
            raise CUDARuntimeError(900)
        else:
            self.captured.append(work)

    def synchronize(self):
        _refuse_during_capture()
        GPU.counts["waits"] += 1
        GPU.run_until(GPU.queued)

    def begin_capture(self):
        self.captured = []

    def end_capture(self):
        captured, self.captured = self.captured, None
        return Graph(captured)


def get_current_stream():
    assert getattr(_current, "streams", None), "work went to the default stream"
    return _current.streams[-1]


def _refuse_during_capture():
    assert all(stream.captured is None for stream in getattr(_current, "streams", ()))


class Graph:
    def __init__(self, captured):
        self._captured = captured

    def launch(self, stream):
        GPU.counts["graphs"] += 1
        GPU.enqueue(lambda: [work() for work in self._captured])


class Event:
    def __init__(self, disable_timing=False):
        self.ptr = next(_handles)

    def record(self, stream):
        self._after = GPU.queued

    @property
    def done(self):
        return GPU.finished >= self._after

    def synchronize(self):
        GPU.counts["waits"] += 1
        GPU.run_until(self._after)


class Memory:
    ptr = 0

    def __init__(self, size):
        self.ptr = GPU.allocate(size)

    def __del__(self, gpu=GPU):  # the module's names may be gone by then
        if self.ptr:
            gpu.free(self.ptr)


class MemoryPool:
    def malloc(self, size):
        _refuse_during_capture()  # a graph would not keep the memory
        get_current_stream()  # CuPy has a pool for each
        return Memory(size)

    def used_bytes(self):
        return GPU.used

    def free_bytes(self):
        return 0

    def get_limit(self):
        return 0

    def free_all_blocks(self):
        GPU.counts["trims"] += 1  # each cudaFree waits for the GPU


class PinnedMemory:
    def __init__(self, size):
        self._bytes = np.empty(size, np.uint8)
        self.ptr = self._bytes.ctypes.data

    def size(self):
        return self._bytes.size

    def __del__(self):
        self._bytes[:] = 0xFF


def _memcpy(to, source, size, kind, stream):
    _refuse_during_capture()
    GPU.counts["uploads" if kind == HOST_TO_DEVICE else "downloads"] += 1
    if kind == HOST_TO_DEVICE:
        to = GPU.array(to, size, np.uint8).ctypes.data
    else:
        source = GPU.array(source, size, np.uint8).ctypes.data
    GPU.enqueue(lambda: ctypes.memmove(to, source, size))


def _wait_for_event(stream, event):
    GPU.counts[f"stream {stream} held back"] += 1


def _record_event(event, stream):
    GPU.counts[f"stream {stream} followed"] += 1
    for work in UNFINISHED.pop(stream, ()):
        GPU.enqueue(work)


class RawModule:
    def __init__(self, *, path):
        self._path = path

    def compile(self):
        self._threads = compiling.threads_library()
        self._library, self._kernels = ctypes.CDLL(self._path), {}

    def get_function(self, name):
        return self._kernels.setdefault(name, RawKernel(self._threads, self._library, name))


class RawKernel:
    max_dynamic_shared_size_bytes = 40 << 10  # 48 KB, less what is static

    def __init__(self, threads, library, name):
        self._name, self._launch = name, threads.emulate_launch
        self._run, self._spoil = library[f"run_{name}"], library.spoil_shared_memory
        sizes = library[f"sizes_{name}"]
        sizes.restype = ctypes.POINTER(ctypes.c_int)
        self._sizes = list(itertools.takewhile(bool, sizes()))

    def __call__(self, grid, block, arguments, *, shared_mem=0):
        assert shared_mem <= self.max_dynamic_shared_size_bytes <= MOST_SHARED_BYTES
        # CuPy takes ten times as long over an array with fields.
        assert not any(isinstance(x, np.ndarray) and x.dtype.names for x in arguments)
        assert type(grid) is type(block) is tuple
        assert min(grid) > 0
        (threads,) = block
        assert 0 < threads <= 1024
        values = [np.array(x, np.int64 if type(x) is int else x.dtype) for x in arguments]
        assert [value.nbytes for value in values] == self._sizes
        assert sum(self._sizes) <= MOST_ARGUMENT_BYTES
        GPU.launched.add(self._name)

        def run():
            pointers = (ctypes.c_void_p * len(values))(*[value.ctypes.data for value in values])
            shape = *(*grid, 1, 1)[:3], threads, shared_mem
            failure = self._launch(self._run, self._spoil, pointers, *shape)
            assert not failure, f"{self._name}: {failure.decode()}"

        get_current_stream().enqueue(run)


def _ndarray(shape, dtype, memptr):
    """NumPy stands in for CuPy's own kernels, once the stream has got that far."""
    get_current_stream().synchronize()
    return GPU.array(memptr, int(np.prod(shape)), dtype).reshape(shape)


def _without_errors(function):
    def call(*arrays):
        try:
            return function(*arrays)
        except np.linalg.LinAlgError:
            return np.full_like(arrays[-1], np.nan)

    return call


_pool = MemoryPool()
linalg = SimpleNamespace(
    **{name: getattr(np.linalg, name) for name in ("det", "slogdet", "qr", "svd", "eigh")},
    **{name: _without_errors(getattr(np.linalg, name)) for name in ("solve", "cholesky")},
)

nvrtc = SimpleNamespace(
    NVRTCError=CUDARuntimeError,
    getVersion=compiling.nvrtc.getVersion,
    getSupportedArchs=lambda: compiling.ARCHITECTURES,
    createProgram=lambda source, name, headers, names: source,
    compileProgram=lambda program, options: None,
    getCUBIN=compiling.compile_for_cpu,
    destroyProgram=lambda program: None,
)
runtime = SimpleNamespace(
    CUDARuntimeError=CUDARuntimeError,
    getDeviceCount=lambda: 2,
    getDeviceProperties=lambda index: {"name": b"emulated"},
    getDevice=lambda: getattr(_current, "device", 0),
    setDevice=_set_device,
    driverGetVersion=lambda: 13000,
    runtimeGetVersion=lambda: 13000,
    memGetInfo=lambda: (GPU.capacity - GPU.used, GPU.capacity),
    pointerGetAttributes=lambda address: SimpleNamespace(device=0),
    memcpyAsync=_memcpy,
    memcpyHostToDevice=HOST_TO_DEVICE,
    memcpyDeviceToHost=DEVICE_TO_HOST,
    eventRecord=_record_event,
    streamWaitEvent=_wait_for_event,
)
MODULE = SimpleNamespace(
    __version__=compiling.cupy.__version__,
    RawModule=RawModule,
    ndarray=_ndarray,
    linalg=linalg,
    isfinite=np.isfinite,
    tril=np.tril,
    triu=np.triu,
    get_default_memory_pool=lambda: _pool,
    cuda=SimpleNamespace(
        Device=Device,
        Event=Event,
        UnownedMemory=lambda address, size, owner: address,
        MemoryPointer=lambda memory, offset: memory + offset,
        Stream=Stream,
        alloc_pinned_memory=PinnedMemory,
        get_current_stream=get_current_stream,
        nvrtc=nvrtc,
        runtime=runtime,
    ),
)
