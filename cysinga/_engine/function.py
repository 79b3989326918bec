"""How an operation declares its gradient, and how recording is switched off."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

from cysinga._core import Tensor
from cysinga._engine.autograd import apply, set_grad_enabled


class Function:
    """An operation with a gradient of its own.

    A subclass has two static methods, and is called as ``Subclass.apply(*arguments)``:

    - ``forward(context, *arguments)`` returns a Tensor or a tuple. It runs under `no_grad`, and
      hands the tensors that backward needs to ``context.save_for_backward``.
    - ``backward(context, *gradients)`` gets a gradient for each result, and returns one for each
      argument, or None. It finds ``context.saved_tensors`` and ``context.needs_input_grad``, and
      must not change the gradients in place. Broadcasting is undone for it.
    """

    # Each subclass has its own arguments, so these are declared and not defined.
    forward: ClassVar[Any]
    backward: ClassVar[Any]

    apply: ClassVar[Callable[..., Tensor]] = classmethod(apply)  # type: ignore[assignment]


@contextlib.contextmanager
def no_grad() -> Iterator[None]:
    """Record nothing on this thread, within a ``with`` block or a decorated function."""
    previous = set_grad_enabled(False)
    try:
        yield
    finally:
        set_grad_enabled(previous)
