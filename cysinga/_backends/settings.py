"""Process-wide settings."""

import os

from cysinga._backends.cpu import runtime
from cysinga._graph.recording import forget_recordings
from cysinga._ops import convolution
from cysinga._utils.validate import whole_number

_threads_are_chosen = bool(os.environ.get("CYSINGA_NUM_THREADS"))


def set_num_threads(count: int) -> None:
    """Set how many threads the CPU's kernels use. The default is every usable core."""
    global _threads_are_chosen
    _use_threads(whole_number("set_num_threads", "count", count, least=1))
    _threads_are_chosen = True


def set_default_threads(count: int) -> None:
    if not _threads_are_chosen:
        _use_threads(count)


def _use_threads(count: int) -> None:
    runtime.set_threads(count)
    forget_recordings()


def get_num_threads() -> int:
    """How many threads the CPU's kernels use."""
    return runtime.get_threads()


def set_winograd(enabled: bool) -> None:
    """Allow Winograd convolution (the default), or use the slower, direct kind everywhere.

    Winograd's rounding error is a few times larger, and it spreads a NaN or an infinity over a
    whole tile of outputs.
    """
    convolution.algorithms = convolution.DIRECT | (convolution.WINOGRAD if enabled else 0)
    forget_recordings()
