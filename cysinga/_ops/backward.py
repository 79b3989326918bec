"""The autograd methods of Tensor."""

from collections.abc import Callable

from cysinga._core import Tensor, alias, empty_like, launch
from cysinga._engine.autograd import GradientError, accumulate_gradients, gradient_hooks
from cysinga._engine.hooks import RemovableHandle
from cysinga._engine.op import Op
from cysinga._ops.arguments import Operand, method
from cysinga._ops.copies import as_type
from cysinga._ops.exchange import as_tensor


def starting_gradient(name: str, y: Tensor, dy: Operand | None) -> Tensor:
    if not y.requires_grad:
        raise GradientError(
            f"{name}: this tensor has no history. It was computed under no_grad, or from no tensor "
            "with requires_grad=True"
        )
    if dy is None:
        if y.size != 1:
            raise GradientError(
                f"{name}: a result of shape {y.shape} needs a gradient of that shape"
            )
        dy = empty_like(y)
        launch("copy", (dy,), (1,))
        return dy
    dy = as_tensor(name, dy, y.device, y.dtype)
    if dy.shape != y.shape:
        raise ValueError(f"{name}: the gradient has shape {dy.shape}, and the result {y.shape}")
    return as_type(dy, y.dtype)


@method
def backward(
    y: Tensor, dy: Operand | None = None, *, retain_graph: bool = False, create_graph: bool = False
) -> None:
    """Add the gradient of ``(y * dy).sum()`` to the ``grad`` of each leaf that it depends on.

    `dy` may be left out if `y` has one element. What the recorded calls saved is freed along the
    way, unless `retain_graph` keeps it for another call. With `create_graph` it is kept, and
    each ``grad`` has a history of its own.

    Example:
        >>> x = tensor.from_numpy([1.0, 2.0], requires_grad=True)
        >>> (x * x).sum().backward()
        >>> x.grad.tolist()
        [2.0, 4.0]
    """
    start = starting_gradient("backward", y, dy)
    accumulate_gradients([y], [start], retain_graph or create_graph, create_graph)


@method
def register_hook(x: Tensor, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
    """Call `hook` with the gradient of `x`, whenever one is computed. It may return another.

    Example:
        >>> x = tensor.ones(2, requires_grad=True)
        >>> y = x * 3
        >>> handle = y.register_hook(lambda dy: dy.clip(max=0.5))
        >>> y.sum().backward()
        >>> x.grad.tolist()
        [1.5, 1.5]
    """
    if not x.requires_grad:
        raise GradientError("register_hook: this tensor gets no gradient; see requires_grad")
    return RemovableHandle("register_hook", gradient_hooks(x), hook)


DETACH = Op("detach", alias, kind="view")


@method
def detach(x: Tensor) -> Tensor:
    """The same memory, with no history."""
    return DETACH(x)
