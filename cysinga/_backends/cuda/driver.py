"""One GPU, as CuPy shows it: memory, a stream, transfers, graphs, and a record of faults."""

import collections
import ctypes
from collections.abc import Callable
from typing import Any, cast

from cysinga._backends.cuda import libraries
from cysinga._backends.cuda.bridge import DeviceLock
from cysinga._backends.cuda.compiler import compiled_file
from cysinga._backends.cuda.requirements import import_cupy, require_gpu

STAGE_BYTES = 1 << 25  # of one pinned buffer
MOST_STAGES = 8  # so that the host runs ahead of the GPU, but not without bound


class Driver(DeviceLock):
    """All work is queued on one stream, within ``with driver:``, which threads take in turn."""

    def __init__(self, index: int) -> None:
        cupy = import_cupy()
        require_gpu(cupy, index)
        libraries.load_nvrtc(cupy)
        self.index = index
        self._cupy, self._cuda, self._runtime = cupy, cupy.cuda, cupy.cuda.runtime
        self._pool = cupy.get_default_memory_pool()
        self._modules: dict[str, Any] = {}
        self._stages: collections.deque[tuple[Any, Any]] = collections.deque()
        earlier, gpu = self._runtime.getDevice(), cupy.cuda.Device(index)
        self._runtime.setDevice(index)
        # CUDA orders a blocking stream with the default one, which CuPy and PyTorch work on.
        # Otherwise either side could reuse shared memory that the other has yet to read.
        self._stream = cupy.cuda.Stream(non_blocking=False)
        self._capture_stream = cupy.cuda.Stream(non_blocking=True)
        self._architecture = int(gpu.compute_capability)
        self.has_tensor_cores = self._architecture >= 80  # with TF32 and bfloat16
        self.shared_bytes: int = gpu.attributes["MaxSharedMemoryPerBlockOptin"]
        if libraries.has_context(earlier):
            self._runtime.setDevice(earlier)
        super().__init__(self._runtime, index, self._stream, libraries.has_context)
        self.stream: int = self._stream.ptr
        with self:
            self.faults = self.allocate(16)  # a plan's ticket, and the value that it met
            self._clear_faults()
        self.may_have_faulted = False

    @property
    def current_stream(self) -> int:
        """Where work goes now, which during `capture` is not `stream`."""
        return int(self._cuda.get_current_stream().ptr)

    def facts(self) -> dict[str, str]:
        name = self._runtime.getDeviceProperties(self.index)["name"].decode()
        driver = self._runtime.driverGetVersion()
        return {
            "GPU": f"{name}, sm_{self._architecture}, {self.most_bytes() / 1e9:.0f} GB",
            "tensor cores": "used" if self.has_tensor_cores else "not used, before sm_80",
            "driver": f"for CUDA {driver // 1000}.{driver % 1000 // 10}",
            "CuPy": self._cupy.__version__,
            "NVRTC": ".".join(map(str, self._cuda.nvrtc.getVersion())),
        }

    def allocate(self, nbytes: int) -> Any:
        """Memory at ``.ptr``. It may be dropped while queued work still uses it."""
        try:
            return self._pool.malloc(max(nbytes, 1))
        except MemoryError:
            free, total = self._runtime.memGetInfo()
            raise MemoryError(
                f"cuda:{self.index}: cannot allocate {nbytes / 1e6:,.1f} MB, with "
                f"{free / 1e6:,.0f} of the GPU's {total / 1e6:,.0f} MB free; try a smaller batch"
            ) from None

    def cached_bytes(self) -> int:
        return int(self._pool.free_bytes())

    def free_bytes(self) -> int:
        limit = self._pool.get_limit()
        free = self._runtime.memGetInfo()[0] + self.cached_bytes()
        return int(min(free, limit - self._pool.used_bytes()) if limit else free)

    def most_bytes(self) -> int:
        return int(self._pool.get_limit() or self._runtime.memGetInfo()[1])

    def empty_cache(self) -> None:
        self._pool.free_all_blocks()

    def function(self, source: str, name: str, shared: int = 0) -> Callable[..., None]:
        """A RawKernel. It checks nothing, so only the launcher calls it."""
        if source not in self._modules:
            with compiled_file(self._cuda.nvrtc, source, self._architecture) as path:
                module = self._cupy.RawModule(path=str(path))
                module.compile()
            self._modules[source] = module
        function = self._modules[source].get_function(name)
        if shared and shared > function.max_dynamic_shared_size_bytes:
            function.max_dynamic_shared_size_bytes = shared
        return cast(Callable[..., None], function)

    def upload(self, to: int, source: int, nbytes: int) -> None:
        """Through pinned memory, so that the caller neither waits nor has to keep `source`."""
        for done in range(0, nbytes, STAGE_BYTES):
            count = min(STAGE_BYTES, nbytes - done)
            self._retire_stages(count)
            stage = self._cuda.alloc_pinned_memory(count)
            ctypes.memmove(stage.ptr, source + done, count)
            self._copy(to + done, stage.ptr, count, self._runtime.memcpyHostToDevice)
            self._stages.append((self._mark(), stage))

    def _retire_stages(self, coming: int) -> None:
        stages = self._stages
        while stages and stages[0][0].done:
            stages.popleft()
        while stages and sum(s.size() for _, s in stages) + coming > MOST_STAGES * STAGE_BYTES:
            stages[0][0].synchronize()
            stages.popleft()

    def download(self, to: int, source: int, nbytes: int) -> None:
        try:
            self._copy(to, source, nbytes, self._runtime.memcpyDeviceToHost)
        finally:
            self.synchronize()

    def _copy(self, to: int, source: int, nbytes: int, direction: int) -> None:
        self._runtime.memcpyAsync(to, source, nbytes, direction, self.stream)

    def synchronize(self) -> None:
        self._stream.synchronize()

    def take_fault(self) -> tuple[int, int]:
        """A ticket, which is 0 if no kernel has reported anything since last time, and a value."""
        record = (ctypes.c_int64 * 2)()
        if self.may_have_faulted:
            self.download(ctypes.addressof(record), self.faults.ptr, 16)
            self.may_have_faulted = False
        if record[0]:
            self._clear_faults()
        return record[0], record[1]

    def _clear_faults(self) -> None:
        zeros = (ctypes.c_int64 * 2)()
        self.upload(self.faults.ptr, ctypes.addressof(zeros), 16)

    def _mark(self) -> Any:
        event = self._cuda.Event(disable_timing=True)
        event.record(self._stream)
        return event

    def hold_back(self, stream: int) -> None:
        """Make another library's stream wait for what has been queued here."""
        event = self._mark()
        self._runtime.streamWaitEvent(stream, event.ptr)

    def follow(self, stream: int) -> None:
        """The other way round."""
        event = self._cuda.Event(disable_timing=True)
        self._runtime.eventRecord(event.ptr, stream)
        self._runtime.streamWaitEvent(self.stream, event.ptr)

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """What `work` queues, as a CUDA graph that is launched by calling it. Nothing runs now."""
        with self._capture_stream:
            try:
                self._capture_stream.begin_capture()
                work()
            finally:
                graph = self._capture_stream.end_capture()
        return lambda: graph.launch(self._stream)
