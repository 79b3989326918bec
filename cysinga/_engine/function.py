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

    Attributes:
        backward_is_ops: Set it to allow ``create_graph``. `backward` must then use only operations
            on tensors, and each float tensor that it saved must be an argument or a result.
    """

    backward_is_ops: ClassVar[bool] = False

    # Each subclass has its own arguments, so these are declared and not defined.
    forward: ClassVar[Any]
    backward: ClassVar[Any]

    apply: ClassVar[Callable[..., Tensor]] = classmethod(apply)  # type: ignore[assignment]


@contextlib.contextmanager
def no_grad() -> Iterator[None]:
    """Record nothing on this thread, within a ``with`` block or a decorated function."""
    yield from _recording(False)


@contextlib.contextmanager
def enable_grad() -> Iterator[None]:
    """Record again inside `no_grad`, as a `forward` must that takes gradients of its own.

    Example:
        >>> x = tensor.ones(1, requires_grad=True)
        >>> with autograd.no_grad(), autograd.enable_grad():
        ...     (x * 2).requires_grad
        True
    """
    yield from _recording(True)


def _recording(enabled: bool) -> Iterator[None]:
    previous = set_grad_enabled(enabled)
    try:
        yield
    finally:
        set_grad_enabled(previous)
