"""Running seeded cases within bounds on memory and time. FUZZ_ROUNDS multiplies their number,
and FUZZ_SEED is the first seed."""

import os
import random
import signal
import traceback
import tracemalloc
import warnings
from contextlib import contextmanager, nullcontext
from pathlib import Path

import pytest

import cysinga as cs

ROUNDS = float(os.environ.get("FUZZ_ROUNDS", "1"))
_FIRST_SEED = int(os.environ.get("FUZZ_SEED", "0"))
MOST_BYTES = 40 << 20  # the readers work in pieces of 16 MiB
_MOST_ADDRESS_SPACE = 1 << 30
_MOST_CPU_SECONDS = 10


class Hang(BaseException):
    """No reader may take it for damage to its file."""


def campaign(count, case):
    """Call `case(rng, log)` for each seed. Show the first seed and log of each kind of fault."""
    cs.set_num_threads(1)
    faults = {}
    for seed in range(_FIRST_SEED, _FIRST_SEED + max(round(count * ROUNDS), 1)):
        log = []
        cs.seed(seed)
        try:
            with guarded(), warnings.catch_warnings(action="ignore"):
                case(random.Random(seed), log)
        except (KeyboardInterrupt, pytest.skip.Exception):
            raise
        except BaseException as error:  # a panic in Rust is no Exception
            frames = traceback.extract_tb(error.__traceback__)
            ours = [frame for frame in frames if f"cysinga{os.sep}" in frame.filename] or frames
            place = f"{Path(ours[-1].filename).name}:{ours[-1].lineno}"
            lines = [f"seed {seed}, at {place}: {type(error).__name__}: {error!s:.500}", *log]
            faults.setdefault((type(error), place), "\n    ".join(lines))
    if faults:
        pytest.fail("\n".join(faults.values()), pytrace=False)


@contextmanager
def guarded():
    """A case that runs away fails, and does not take the machine with it. Windows has no bounds."""
    if os.name == "nt":
        yield
        return
    import resource

    def stop(*_):
        raise Hang

    handler, limits = signal.signal(signal.SIGPROF, stop), resource.getrlimit(resource.RLIMIT_AS)
    signal.setitimer(signal.ITIMER_PROF, _MOST_CPU_SECONDS)
    if (status := Path("/proc/self/statm")).exists() and limits[0] == resource.RLIM_INFINITY:
        used = int(status.read_bytes().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + _MOST_ADDRESS_SPACE, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)


@contextmanager
def little_memory(most=MOST_BYTES):
    """It sees what Python and NumPy allocate, touched or not."""
    tracemalloc.start()
    try:
        yield
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < most, f"it allocated {peak:,} bytes"


def accepts(read, path, *, traced=True):
    """Whether `read` succeeds. If not, it must raise a ValueError or OSError that names `path`.

    Tracing memory slows Python down. Without it, a campaign's own bound remains.
    """
    with little_memory() if traced else nullcontext():
        try:
            read()
        except (ValueError, OSError) as error:
            if str(path) not in f"{error} {getattr(error, 'filename', '')}":
                raise
            return False
    return True
