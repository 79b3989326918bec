"""The process group of an MPI job: collectives, waiting for them, and aborting.

Each collective includes a check, in which every rank says which collective it is at. So ranks that
have taken different paths get an error, and not each other's bytes. A rank that fails or exits
tells the others how many checks it has started, so that none waits for a later one.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import pickle
import stat
import sys
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, NoReturn, TypeVar

import numpy as np
from numpy.typing import NDArray

from cysinga._backends import settings
from cysinga._backends.cpu import cores
from cysinga._distributed.exit_hook import abort_job_on_failure
from cysinga._utils import system
from cysinga._utils.launchers import Launch, claim, launch_of, variable_of

_T = TypeVar("_T")

_SPIN_SECONDS, _SLEEP_SECONDS = 0.05, 0.0005  # a long wait stops taking a core
_POLL_SECONDS = 0.001  # between two polls of transfers that run behind the kernels
_REPORT_SECONDS = 0.3  # for the launcher to pass a message on before the job is ended
_CHUNK_BYTES = 1 << 30  # MPI counts in 32 bits
_LONGEST_SHOWN = 200


class _StopMessage(NamedTuple):
    rank: int
    checks: int
    reason: str
    status: int
    is_final: bool


@functools.cache
def current() -> ProcessGroup | None:
    """The process group, which the first call joins. None in a process that is alone."""
    launch = launch_of()
    if launch is None and "mpi4py.MPI" not in sys.modules:
        return None
    is_cut_off = "PMI_FD" in os.environ and _launchers_socket() is None
    if launch is not None and is_cut_off and "mpi4py.MPI" not in sys.modules:  # MPI would abort
        raise OSError(
            f"distributed: this process has the variables of rank {launch.rank}, but not its "
            f"connection to {launch.launcher}, as a program in between has closed it. Launch it "
            f"directly or, to run alone, unset {variable_of(launch)}"
        )
    mpi = _import_mpi(launch)
    size = mpi.COMM_WORLD.size
    if launch is not None and (size < (launch.size or launch.rank + 1)):
        library = mpi.Get_library_version().splitlines()[0]
        raise OSError(
            f"distributed: {launch.launcher} started several ranks, but MPI sees {size}. mpi4py "
            f"uses {' '.join(library.split())}, which must be the launcher's own MPI; under srun, "
            f"choose its interface with --mpi. To run alone, unset {variable_of(launch)}"
        )
    if launch is not None:
        claim()
    return ProcessGroup(mpi) if size > 1 else None


def joined() -> ProcessGroup | None:
    """The process group, if this process is already in one."""
    return current() if current.cache_info().currsize else None


def local_rank() -> int:
    """Among the ranks on this host. It joins the group only if the launcher does not tell."""
    launch = launch_of()
    if launch is not None and launch.local_rank is not None:
        return launch.local_rank
    return 0 if (group := current()) is None else group.local_rank


def _before_exit(process: int) -> None:
    """MPICH's mpiexec overlooks a rank that fails before it has joined, while the others wait."""
    has_joined = "mpi4py.MPI" in sys.modules
    if process == os.getpid() and not has_joined and (socket := _launchers_socket()) is not None:
        abort_job_on_failure(socket)


def _launchers_socket() -> int | None:
    """MPICH's. A subprocess inherits its number, but finds it closed."""
    with contextlib.suppress(KeyError, ValueError, OSError):
        socket = int(os.environ["PMI_FD"])
        if stat.S_ISSOCK(os.fstat(socket).st_mode):
            return socket
    return None


if launch_of() is not None:
    atexit.register(_before_exit, os.getpid())


def _import_mpi(launch: Launch | None) -> Any:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise ImportError(
            f"distributed: {launch and launch.launcher} started several ranks, which needs mpi4py "
            f"and an MPI library: pip install mpi4py mpich ({str(error).splitlines()[0]})"
        ) from None
    return MPI


class ProcessGroup:
    """Every rank must call the methods that communicate, in the same order.

    Attributes:
        comm: The communicator for transfers that go with a collective check.
        bytes_sent: How many bytes of gradients this rank has contributed.
    """

    def __init__(self, mpi: Any) -> None:
        self.mpi, world = mpi, mpi.COMM_WORLD
        self.rank: int = world.rank
        self.size: int = world.size
        self.bytes_sent = 0
        self._pid, self._checks, self._status = os.getpid(), 0, 1
        self._stops: list[_StopMessage] = []
        self._own_failures: set[int] = set()
        self._sent: list[Any] = []
        self._old_excepthook, sys.excepthook = sys.excepthook, self._excepthook
        self.comm, self._check_comm, self._stop_comm = world.Dup(), world.Dup(), world.Dup()
        atexit.register(self._finalize)

        host = world.Split_type(mpi.COMM_TYPE_SHARED, key=self.rank)
        self.local_rank: int = host.rank
        self.is_on_one_host: bool = host.size == self.size
        settings.set_default_threads(cores.share_of_cores(host.allgather(system.allowed_cpus())))
        host.Free()

        self._pending: list[Any] = []
        self._pending_lock, self._has_work = threading.Lock(), threading.Event()
        self._poller: threading.Thread | None = None

    # Collectives.

    def check(
        self, what: str, number: int = 0, meanwhile: Callable[[], object] = lambda: None
    ) -> list[int]:
        """Abort unless every rank is at the same collective. Returns each rank's number."""
        if os.getpid() != self._pid:
            raise RuntimeError(
                f"distributed: a process forked from rank {self.rank} cannot take part in {what}"
            )
        rows = np.zeros((self.size, 2), np.int64)
        rows[self.rank] = zlib.crc32(what.encode()), number
        self._checks += 1
        request = self._check_comm.Iallgather(self.mpi.IN_PLACE, rows)
        meanwhile()
        self.wait(request)
        tags, numbers = rows.T.tolist()
        if len(set(tags)) > 1:
            other = next(r for r, it in enumerate(tags) if it != tags[self.rank])
            self.abort(
                f"distributed: rank {self.rank} is at {what}, and rank {other} is not. Every "
                "rank must run the same steps, on the same model"
            )
        return list(numbers)

    def all_agree(self, what: str, checksum: int) -> bool:
        return len(set(self.check(what, checksum))) == 1

    def all_gather(self, what: str, value: _T) -> list[_T]:
        """Each rank's value, on every rank."""
        content = pickle.dumps(value)
        sizes = self.check(what, len(content))
        joined = np.empty(sum(sizes), np.uint8)
        self.wait(self.comm.Iallgatherv(content, (joined, sizes)))
        return [pickle.loads(part.data) for part in np.split(joined, np.cumsum(sizes)[:-1])]

    def broadcast_from_root(self, what: str, make: Callable[[], _T]) -> _T:
        """Only rank 0 calls `make`. Every rank gets the result, or the error."""
        result: Any = None
        failure: Exception | None = None
        if self.rank == 0:
            try:
                result = make()
            except (OSError, ValueError, TypeError) as error:
                failure = error
        content = pickle.dumps((result, failure)) if self.rank == 0 else b""
        size = self.check(what, len(content))[0]
        array = np.frombuffer(content, np.uint8) if self.rank == 0 else np.empty(size, np.uint8)
        self.broadcast(array)
        if self.rank:
            result, failure = pickle.loads(array.data)
        if failure is not None:
            raise failure
        return result  # type: ignore[no-any-return]

    def broadcast(self, array: NDArray[Any]) -> None:
        """Overwrite a contiguous array with rank 0's. A collective check has settled its size."""
        content = array.reshape(-1).view(np.uint8)
        for start in range(0, content.size, _CHUNK_BYTES):
            self.wait(self.comm.Ibcast(content[start : start + _CHUNK_BYTES]))

    def require_same(self, caller: str, settings: Mapping[str, Any]) -> None:
        """Raise on every rank, unless all have these settings."""
        what = f"{caller}'s comparison of the ranks"
        if self.all_agree(what, zlib.crc32(repr(settings).encode())):
            return
        first, *others = self.all_gather(what, settings)
        for rank, theirs in enumerate(others, 1):
            for name in {**first, **theirs}:
                if repr(ours := first.get(name)) != repr(other := theirs.get(name)):
                    detail = f": {ours} and {other}"
                    raise ValueError(
                        f"{caller}: ranks 0 and {rank} differ in {name}"
                        + (detail if len(detail) < _LONGEST_SHOWN else "")
                    )

    # Waiting.

    def wait(self, request: Any) -> None:
        """MPI's own wait would miss Ctrl-C, and keep the core from a rank that shares it."""
        if self._pending:
            with self._pending_lock:
                self._pending = []
        started = time.perf_counter()
        while not request.Test():
            if time.perf_counter() - started < _SPIN_SECONDS:
                system.yield_core()
            else:
                self._check_peers()
                time.sleep(_SLEEP_SECONDS)

    def poll_in_background(self, request: Any) -> None:
        """Most MPIs only transfer while they are being called, so a thread calls until `wait`."""
        if self.mpi.Query_thread() < self.mpi.THREAD_MULTIPLE:
            return
        if self._poller is None:
            self._poller = threading.Thread(target=self._poll, name="cysinga-mpi", daemon=True)
            self._poller.start()
        with self._pending_lock:
            self._pending.append(request)
            self._has_work.set()

    def _poll(self) -> None:
        while self._has_work.wait():
            time.sleep(_POLL_SECONDS)
            with self._pending_lock:
                self._pending = [request for request in self._pending if not request.Test()]
                if not self._pending:
                    self._has_work.clear()

    # Ending.

    @contextlib.contextmanager
    def reporting_failure(self) -> Iterator[None]:
        """The caller may catch an error. That is only safe if every rank met it."""
        try:
            yield
        except BaseException as error:
            if isinstance(error, SystemExit) and isinstance(error.code, int):
                self._status = error.code or 1
            self._own_failures.add(self._checks)
            self._send_stop(f"stopped with {type(error).__name__}: {error}", is_final=False)
            raise

    def abort(self, message: str, status: int = 1) -> NoReturn:
        self.abort_after(lambda: print(message, file=sys.stderr), status)

    def abort_after(self, report: Callable[[], object], status: int) -> NoReturn:
        """End every rank. If they all have the same to report, rank 0 is the one to do so."""
        try:
            time.sleep(2 * _REPORT_SECONDS if self.rank else 0)
            report()
            for stream in (sys.stdout, sys.stderr):
                stream.flush()
            time.sleep(_REPORT_SECONDS)
        finally:
            if not self.mpi.Is_finalized():
                self.mpi.COMM_WORLD.Abort(status)
            os._exit(status)

    def _send_stop(self, reason: str, *, is_final: bool) -> None:
        stop = _StopMessage(self.rank, self._checks, reason[:4000], self._status, is_final)
        others = (rank for rank in range(self.size) if rank != self.rank)
        self._sent += [self._stop_comm.isend(stop, rank) for rank in others]

    def _receive_stops(self) -> None:
        while message := self._stop_comm.improbe():
            self._stops.append(message.recv())

    def _check_peers(self) -> None:
        self._receive_stops()
        for stop in self._stops:
            is_shared = not stop.is_final and stop.checks in self._own_failures
            if stop.checks < self._checks and not is_shared:
                time.sleep(5 * _REPORT_SECONDS)  # it may be about to report the error itself
                self.abort(
                    f"distributed: rank {stop.rank} {stop.reason}, while rank {self.rank} "
                    "waits for it",
                    stop.status,
                )

    def _excepthook(self, kind: type[BaseException], error: BaseException, traceback: Any) -> None:
        if os.getpid() != self._pid:  # a forked child is no rank
            self._old_excepthook(kind, error, traceback)
            return
        error.add_note(f"This was rank {self.rank} of {self.size}, which ends the job.")
        status = 130 if isinstance(error, KeyboardInterrupt) else 1
        self.abort_after(lambda: self._old_excepthook(kind, error, traceback), status)

    def _finalize(self) -> None:
        """Python does not show SystemExit to any hook, so it is the others who notice one."""
        if os.getpid() != self._pid or self.mpi.Is_finalized():
            return
        try:
            with self._pending_lock:
                self._pending = []
            self._send_stop("has exited", is_final=True)
            while sum(stop.is_final for stop in self._stops) < self.size - 1:
                time.sleep(10 * _SLEEP_SECONDS)
                self._receive_stops()
            self.mpi.Request.Waitall(self._sent)
        except KeyboardInterrupt:
            self.abort("distributed: interrupted", 130)
