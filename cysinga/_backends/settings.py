"""Process-wide settings."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, get_args

from cysinga._backends.cpu import runtime
from cysinga._engine.observer import graph_break
from cysinga._graph import compiler
from cysinga._graph.recording import forget_recordings, use_precision
from cysinga._ops import convolution
from cysinga._utils.validate import whole_number

_threads_are_chosen = bool(os.environ.get("CYSINGA_NUM_THREADS"))

Precision = Literal["highest", "high", "medium"]
PRECISIONS: tuple[Precision, ...] = get_args(Precision)
_precision: Precision = "highest"


def set_num_threads(count: int) -> None:
    """Set how many threads the CPU's kernels use. The default is every usable core."""
    global _threads_are_chosen
    _use_threads(whole_number("set_num_threads", "count", count, least=1))
    _threads_are_chosen = True


def set_default_threads(count: int) -> None:
    if not _threads_are_chosen:
        _use_threads(count)


def _use_threads(count: int) -> None:
    with compiler.planning:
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


def set_matmul_precision(precision: Precision) -> None:
    """Allow float32 products and convolutions, forward and backward, to trade digits for speed.

    It is a permission: where the device or the shape has no quicker way, float32 is used.

    Args:
        precision: "highest", the default, is float32 throughout. With "high", the product of a
            row `a` and a column `b` is within ``5e-4 * norm(a) * norm(b)`` at any scale, and a
            NaN or an infinity makes its own row or column not finite. On a GPU it is TF32, whose
            worst case is twice that. "medium" allows operands as coarse as bfloat16.

    Example:
        >>> cs.set_matmul_precision("high")
        >>> y = tensor.ones((200, 300)) @ tensor.ones((300, 200))
        >>> round(y[0, 0].item())
        300
        >>> cs.set_matmul_precision("highest")
    """
    global _precision
    if not isinstance(precision, str) or precision not in PRECISIONS:
        raise ValueError(
            "set_matmul_precision: precision must be 'highest', 'high' or 'medium', "
            f"not {precision!r}"
        )
    if precision != _precision:
        graph_break("changes the precision of products")
    is_exact = precision == "highest"
    with compiler.planning:
        runtime.set_precision(runtime.FLOAT32_PRODUCTS if is_exact else runtime.INT16_IF_QUICKER)
        use_precision(str(precision))
        _precision = precision


def get_matmul_precision() -> Precision:
    """What `set_matmul_precision` was last given.

    Example:
        >>> cs.get_matmul_precision()
        'highest'
    """
    return _precision


@contextmanager
def restoring_precision() -> Iterator[None]:
    before = _precision
    try:
        yield
    finally:
        set_matmul_precision(before)
