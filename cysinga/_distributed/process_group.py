"""The ranks of an MPI job: meeting, waiting, and ending together.

Whatever the ranks do together includes a *roll call*, in which each says what it is doing. So
ranks that have taken different paths get an error, and not each other's bytes. A rank that fails
or leaves tells the others how many calls it has answered, so that none waits for a later one.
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
from cysinga._utils.launchers import Launch, claim, launch_of, variable_of

_T = TypeVar("_T")

_SPIN_SECONDS, _NAP_SECONDS = 0.05, 0.0005  # a long wait stops taking a core
_LOOK_SECONDS = 0.001  # between two nudges to transfers that run behind the kernels
_REPORT_SECONDS = 0.3  # for the launcher to pass a message on before the job is ended
_PIECE_BYTES = 1 << 30  # MPI counts in 32 bits
_LONGEST_SHOWN = 200


class _Notice(NamedTuple):
    rank: int
    calls: int
    reason: str
    status: int
    is_final: bool


class Call(NamedTuple):
    """A roll call that has been started."""

    what: str
    request: Any
    answers: NDArray[np.int64]  # for each rank: a checksum of `what`, and its number


@functools.cache
def current() -> ProcessGroup | None:
    """The job, which the first call joins. None in a process that is alone."""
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
    """The job, if this process is already in one."""
    return current() if current.cache_info().currsize else None


def local_rank() -> int:
    """Among the ranks on this host. It joins the job only if the launcher does not tell."""
    launch = launch_of()
    if launch is not None and launch.local_rank is not None:
        return launch.local_rank
    return 0 if (job := current()) is None else job.local_rank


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
        data: The communicator for transfers that go with a roll call.
        bytes_given: How many bytes of gradients this rank has handed over.
    """

    def __init__(self, mpi: Any) -> None:
        self.mpi, world = mpi, mpi.COMM_WORLD
        self.rank: int = world.rank
        self.size: int = world.size
        self.bytes_given = 0
        self._process, self._calls, self._status = os.getpid(), 0, 1
        self._notices: list[_Notice] = []
        self._own_failures: set[int] = set()
        self._sent: list[Any] = []
        self._report, sys.excepthook = sys.excepthook, self._end_with
        self.data, self._roll, self._post = world.Dup(), world.Dup(), world.Dup()
        atexit.register(self._leave)

        host = world.Split_type(mpi.COMM_TYPE_SHARED, key=self.rank)
        self.local_rank: int = host.rank
        self.is_on_one_host: bool = host.size == self.size
        settings.set_default_threads(cores.share_of_cores(host.allgather(cores.allowed_cpus())))
        host.Free()

        self._behind: list[Any] = []
        self._testing, self._has_work = threading.Lock(), threading.Event()
        self._nudger: threading.Thread | None = None

    # Meeting.

    def start_call(self, what: str, number: int = 0) -> Call:
        if os.getpid() != self._process:
            raise RuntimeError(
                f"distributed: a process forked from rank {self.rank} cannot take part in {what}"
            )
        answers = np.zeros((self.size, 2), np.int64)
        answers[self.rank] = zlib.crc32(what.encode()), number
        self._calls += 1
        return Call(what, self._roll.Iallgather(self.mpi.IN_PLACE, answers), answers)

    def end_call(self, call: Call) -> list[int]:
        """Each rank's number."""
        self.wait(call.request)
        subjects, numbers = call.answers.T.tolist()
        if len(set(subjects)) > 1:
            other = next(r for r, it in enumerate(subjects) if it != subjects[self.rank])
            self.end(
                f"distributed: rank {self.rank} is at {call.what}, and rank {other} is not. Every "
                "rank must run the same steps, on the same model"
            )
        return list(numbers)

    def call(self, what: str, number: int = 0) -> list[int]:
        return self.end_call(self.start_call(what, number))

    def gather(self, what: str, value: _T) -> list[_T]:
        """Each rank's value, on every rank."""
        content = pickle.dumps(value)
        sizes = self.call(what, len(content))
        joined = np.empty(sum(sizes), np.uint8)
        self.wait(self.data.Iallgatherv(content, (joined, sizes)))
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
        size = self.call(what, len(content))[0]
        array = np.frombuffer(content, np.uint8) if self.rank == 0 else np.empty(size, np.uint8)
        self.broadcast(array)
        if self.rank:
            result, failure = pickle.loads(array.data)
        if failure is not None:
            raise failure
        return result  # type: ignore[no-any-return]

    def broadcast(self, array: NDArray[Any]) -> None:
        """Overwrite a contiguous array with rank 0's. A roll call has settled its size."""
        content = array.reshape(-1).view(np.uint8)
        for start in range(0, content.size, _PIECE_BYTES):
            self.wait(self.data.Ibcast(content[start : start + _PIECE_BYTES]))

    def require_same(self, caller: str, settings: Mapping[str, Any]) -> None:
        """Raise on every rank, unless all have these settings."""
        what = f"{caller}'s comparison of the ranks"
        if len(set(self.call(what, zlib.crc32(repr(settings).encode())))) == 1:
            return
        first, *others = self.gather(what, settings)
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
        if self._behind:
            with self._testing:
                self._behind = []
        started = time.perf_counter()
        while not request.Test():
            if time.perf_counter() - started < _SPIN_SECONDS:
                os.sched_yield()
            else:
                self._require_others()
                time.sleep(_NAP_SECONDS)

    def keep_moving(self, request: Any) -> None:
        """Most MPIs only transfer while they are being called, so a thread calls until `wait`."""
        if self.mpi.Query_thread() < self.mpi.THREAD_MULTIPLE:
            return
        if self._nudger is None:
            self._nudger = threading.Thread(target=self._nudge, name="cysinga-mpi", daemon=True)
            self._nudger.start()
        with self._testing:
            self._behind.append(request)
            self._has_work.set()

    def _nudge(self) -> None:
        while self._has_work.wait():
            time.sleep(_LOOK_SECONDS)
            with self._testing:
                self._behind = [request for request in self._behind if not request.Test()]
                if not self._behind:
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
            self._own_failures.add(self._calls)
            self._tell(f"stopped with {type(error).__name__}: {error}", is_final=False)
            raise

    def end(self, message: str, status: int = 1) -> NoReturn:
        self.end_after(lambda: print(message, file=sys.stderr), status)

    def end_after(self, report: Callable[[], object], status: int) -> NoReturn:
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

    def _tell(self, reason: str, *, is_final: bool) -> None:
        notice = _Notice(self.rank, self._calls, reason[:4000], self._status, is_final)
        others = (rank for rank in range(self.size) if rank != self.rank)
        self._sent += [self._post.isend(notice, rank) for rank in others]

    def _collect_notices(self) -> None:
        while message := self._post.improbe():
            self._notices.append(message.recv())

    def _require_others(self) -> None:
        self._collect_notices()
        for notice in self._notices:
            is_shared = not notice.is_final and notice.calls in self._own_failures
            if notice.calls < self._calls and not is_shared:
                time.sleep(5 * _REPORT_SECONDS)  # it may be about to give its own account
                self.end(
                    f"distributed: rank {notice.rank} {notice.reason}, while rank {self.rank} "
                    "waits for it",
                    notice.status,
                )

    def _end_with(self, kind: type[BaseException], error: BaseException, traceback: Any) -> None:
        if os.getpid() != self._process:  # a forked child is no rank
            self._report(kind, error, traceback)
            return
        error.add_note(f"This was rank {self.rank} of {self.size}, which ends the job.")
        status = 130 if isinstance(error, KeyboardInterrupt) else 1
        self.end_after(lambda: self._report(kind, error, traceback), status)

    def _leave(self) -> None:
        """Python does not show SystemExit to any hook, so it is the others who notice one."""
        if os.getpid() != self._process or self.mpi.Is_finalized():
            return
        try:
            with self._testing:
                self._behind = []
            self._tell("has exited", is_final=True)
            while sum(notice.is_final for notice in self._notices) < self.size - 1:
                time.sleep(10 * _NAP_SECONDS)
                self._collect_notices()
            self.mpi.Request.Waitall(self._sent)
        except KeyboardInterrupt:
            self.end("distributed: interrupted", 130)
