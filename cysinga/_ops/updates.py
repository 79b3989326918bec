"""The optimizers' fused updates."""

from cysinga._core import Tensor, empty_like, launch
from cysinga._ops.arguments import float16, float32


def sgd_update(
    value: Tensor,
    gradient: Tensor,
    velocity: Tensor | None,
    rates: Tensor,
    lr_mult: float,
    decay: float,
) -> None:
    """``v = momentum * v + gradient + decay * value``, then ``value -= lr * lr_mult * v``.

    `rates` holds lr and momentum, as float64. With no `velocity` there is no momentum.
    """
    for other in (gradient, velocity):
        if other is not None and other.shape != value.shape:
            raise ValueError(f"sgd: shape {other.shape} is not the parameter's {value.shape}")
    working = _laid_out(value, None)
    moving = None if velocity is None else _laid_out(velocity, working)
    launch(
        "sgd_update", (working, moving), (_laid_out(gradient, working), rates), (), (lr_mult, decay)
    )
    for original, updated in ((value, working), (velocity, moving)):
        if updated is not original:
            launch("copy", (original,), (updated,))


def _laid_out(x: Tensor, like: Tensor | None) -> Tensor:
    """`x` or a copy, as the kernels want it: dense, not float16, and lying as `like` does."""
    if like is None:
        if x._is_dense and x.dtype is not float16:
            return x
        result = empty_like(x, float32 if x.dtype is float16 else x.dtype)
    elif x.dtype is like.dtype and x._same_layout(like):
        return x
    else:
        result = empty_like(like)
    launch("copy", (result,), (x,))
    return result
