"""The autograd methods of Tensor."""

from cysinga._core import Tensor, alias, copy_of, empty_like, launch
from cysinga._engine.autograd import GradientError, accumulate_gradients
from cysinga._engine.op import Op
from cysinga._ops.arguments import Operand, method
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
    return dy if dy.dtype is y.dtype else copy_of(dy, y.dtype)


@method
def backward(y: Tensor, dy: Operand | None = None, *, retain_graph: bool = False) -> None:
    """Add the gradient of ``(y * dy).sum()`` to the ``grad`` of each leaf that it depends on.

    `dy` may be left out if `y` has one element. What the recorded calls saved is freed along the
    way, unless `retain_graph` keeps it for another call.

    Example:
        >>> x = tensor.from_numpy([1.0, 2.0], requires_grad=True)
        >>> (x * x).sum().backward()
        >>> x.grad.tolist()
        [2.0, 4.0]
    """
    accumulate_gradients([y], [starting_gradient("backward", y, dy)], retain_graph)


DETACH = Op("detach", alias, kind="view")


@method
def detach(x: Tensor) -> Tensor:
    """The same memory, with no history."""
    return DETACH(x)
