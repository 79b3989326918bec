"""Which dtype this thread's products are made in. Dispatch does the casting."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from cysinga._engine.op import set_autocast_dtype

AUTOCAST_DTYPES = ("bfloat16", "float16")


def checked_name(role: str, dtype: Any) -> str | None:
    name = np.dtype(dtype).name if isinstance(dtype, np.dtype | type) else dtype
    if name is not None and (not isinstance(name, str) or name not in AUTOCAST_DTYPES):
        raise ValueError(f"{role} must be 'bfloat16', 'float16' or None, not {dtype!r}")
    return name


@contextmanager
def autocast(dtype: Any) -> Iterator[None]:
    """Within ``with``, compute this thread's float32 products and convolutions in 16 bits.

    `Model.compile` does so for the whole of `forward`, given `mixed_precision`.

    Args:
        dtype: "bfloat16" or "float16", or None to keep a part of a model in float32.

    Example:
        >>> x = tensor.ones((2, 3))
        >>> with cs.autocast("bfloat16"):
        ...     with cs.autocast(None):
        ...         exact = x @ x.T
        ...     print((x @ x.T).dtype, exact.dtype)
        bfloat16 float32
    """
    name = checked_name("autocast: dtype", dtype)
    before = set_autocast_dtype(None if name is None else np.dtype(name))
    try:
        yield
    finally:
        set_autocast_dtype(before)
