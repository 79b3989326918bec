"""The optimizers' fused updates. A float64 `factor` multiplies the gradient before all else.

If it is negative, the update changes nothing: that is how a step is skipped without the host.
"""

from typing import Any

from cysinga._core import Tensor, compute_dtype, dtype_code, empty_like, launch
from cysinga._ops.arguments import int64

ADAGRAD, RMSPROP, ADAM = range(3)
_IN_INT64 = (dtype_code(int64),)


def sgd_update(
    value: Tensor,
    gradient: Tensor,
    velocity: Tensor | None,
    rates: Tensor,
    lr_mult: float,
    decay: float,
    nesterov: bool,
    factor: Tensor | None = None,
) -> None:
    """``v = momentum * v + gradient + decay * value``, then ``value -= lr * lr_mult * v``.

    `rates` holds lr and momentum, as float64. With no `velocity` there is no momentum.
    """
    inputs = rates, factor
    _update("sgd_update", value, (velocity,), gradient, inputs, int(nesterov), (lr_mult, decay))


def adaptive_update(
    rule: int,
    value: Tensor,
    gradient: Tensor,
    squares: Tensor,
    velocity: Tensor | None,
    extra: Tensor | None,
    count: Tensor | None,
    rates: Tensor,
    *,
    lr_mult: float,
    eps: float,
    decay: float = 0.0,
    decoupled_decay: float = 0.0,
    factor: Tensor | None = None,
    is_taken: Tensor | None = None,
) -> None:
    """A step that is divided by the root of the gradient's accumulated `squares`.

    `rates` holds lr, momentum and the share of `squares` that is kept, as float64. Adam needs a
    `velocity`, and a `count` of its earlier steps, which is raised if the step `is_taken`. An
    `extra` is the largest `squares` so far for Adam, and the gradient's running mean for RMSProp.
    """
    if count is not None:
        launch("add", (count,), (count, 1 if is_taken is None else is_taken), _IN_INT64)
    reals = (lr_mult, decay, decoupled_decay, eps)
    state = squares, velocity, extra
    _update("adaptive_update", value, state, gradient, (rates, count, factor), rule, reals)


def _update(
    kernel: str,
    value: Tensor,
    state: tuple[Tensor | None, ...],
    gradient: Tensor,
    inputs: tuple[Any, ...],
    variant: int,
    reals: tuple[float, ...],
) -> None:
    for other in (gradient, *state):
        if other is not None and other.shape != value.shape:
            raise ValueError(f"step: shape {other.shape} is not the parameter's {value.shape}")
    working = _laid_out(value, None)
    outputs = (working, *[None if held is None else _laid_out(held, working) for held in state])
    launch(kernel, outputs, (_laid_out(gradient, working), *inputs), (variant,), reals)
    for original, updated in zip((value, *state), outputs, strict=True):
        if updated is not original:
            launch("copy", (original,), (updated,))


def _laid_out(x: Tensor, like: Tensor | None) -> Tensor:
    """`x` or a copy, as the kernels want it: dense, upcast, and with the layout of `like`."""
    if like is None:
        if x._is_dense and x.dtype is compute_dtype(x.dtype):
            return x
        result = empty_like(x, compute_dtype(x.dtype))
    elif x.dtype is like.dtype and x._same_layout(like):
        return x
    else:
        result = empty_like(like)
    launch("copy", (result,), (x,))
    return result
