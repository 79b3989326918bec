"""Regularizers and constraints. The constraint comes first, so it never scales the decay."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from cysinga import tensor
from cysinga._io.config import Configurable, saveable
from cysinga._ops.shapes import reduce
from cysinga._utils import validate
from cysinga.device import Device
from cysinga.tensor import Tensor


@saveable
class L2(Configurable):
    """One parameter's own weight decay: ``gradient += coefficient * decay_mult * value``.

    As a parameter's `regularizer`, it replaces the optimizer's `weight_decay`.

    Example:
        >>> weight = layer.Parameter(tensor.ones((1,)), regularizer=opt.L2(0.25))
        >>> weight.grad = tensor.zeros((1,))
        >>> opt.SGD([weight], lr=1, weight_decay=0.5).step()
        >>> weight.item()
        0.75
    """

    def __init__(self, coefficient: float) -> None:
        self.coefficient = validate.real("L2", "coefficient", coefficient)


@saveable
class ClipNorm(Configurable):
    """Scales each parameter's gradient down to a Euclidean norm of at most `max_norm`.

    It is a `constraint`, of an optimizer or of one parameter.

    Example:
        >>> opt.ClipNorm(5)(tensor.from_numpy([6.0, 8.0])).tolist()
        [3.0, 4.0]
        >>> opt.ClipNorm(5)(tensor.from_numpy([1.0, 2.0])).tolist()
        [1.0, 2.0]
    """

    def __init__(self, max_norm: float) -> None:
        self.max_norm = _limit("ClipNorm", "max_norm", max_norm)

    def __call__(self, gradient: Tensor) -> Tensor:
        norm = tensor.sqrt(_sum_of_squares(gradient))
        factor = self.max_norm / tensor.maximum(norm, self.max_norm)
        return gradient * factor.as_type(gradient.dtype)


@saveable
class ClipValue(Configurable):
    """Keeps each element of a gradient from ``-clip_value`` to `clip_value`.

    It is a `constraint`, of an optimizer or of one parameter.

    Example:
        >>> opt.ClipValue(1)(tensor.from_numpy([-6.0, 0.5, 8.0])).tolist()
        [-1.0, 0.5, 1.0]
    """

    def __init__(self, clip_value: float) -> None:
        self.clip_value = _limit("ClipValue", "clip_value", clip_value)

    def __call__(self, gradient: Tensor) -> Tensor:
        return tensor.clip(gradient, -self.clip_value, self.clip_value)


@saveable
class ClipGlobalNorm(Configurable):
    """Scales all gradients by one factor, so that their joint norm is at most `max_norm`.

    It is PyTorch's ``clip_grad_norm_``, as an optimizer's `constraint`. Parameters with a
    constraint of their own are left out.

    Example:
        >>> a, b = layer.Parameter(tensor.zeros((1,))), layer.Parameter(tensor.zeros((1,)))
        >>> (3 * a + 4 * b).sum().backward()  # a joint norm of 5
        >>> opt.SGD([a, b], lr=1, constraint=opt.ClipGlobalNorm(1)).step()
        >>> round(a.item(), 3), round(b.item(), 3)
        (-0.6, -0.8)
    """

    def __init__(self, max_norm: float) -> None:
        self.max_norm = _limit("ClipGlobalNorm", "max_norm", max_norm)

    def _factors(self, gradients: Sequence[Tensor]) -> dict[Device, Tensor]:
        """The float64 factor on each of their devices. An update applies it as it reads them."""
        device = gradients[0].device
        norm = tensor.sqrt(joint_squares(gradients))
        factor = tensor.minimum(self.max_norm / (norm + 1e-6), 1)
        devices = dict.fromkeys(gradient.device for gradient in gradients)
        return {each: factor if each is device else factor.clone(each) for each in devices}


Constraint = Callable[[Tensor], Tensor] | ClipGlobalNorm


class Scaling(NamedTuple):
    """The `factor` and `is_taken` of the fused updates."""

    factor: Tensor | None
    is_taken: Tensor | None

    @classmethod
    def on(cls, device: Device, factor: Tensor | None, is_taken: Tensor | None) -> "Scaling":
        if is_taken is None:
            return cls(factor, None)
        is_taken = is_taken if is_taken.device is device else is_taken.clone(device)
        factor = tensor.ones((), tensor.float64, device=device) if factor is None else factor
        return cls(tensor.where(is_taken, factor, -1), is_taken)


def joint_squares(gradients: Sequence[Tensor]) -> Tensor:
    """On the device of the first."""
    device, squares = gradients[0].device, map(_sum_of_squares, gradients)
    first, *others = [part if part.device is device else part.clone(device) for part in squares]
    return sum(others, first)


def _sum_of_squares(gradient: Tensor) -> Tensor:
    """In float64: the gradients that most need clipping are those whose squares overflow."""
    axes = tuple(range(gradient.ndim))
    return reduce("sum_squares", gradient, axes, tensor.float64, keepdims=False)


def _limit(owner: str, name: str, value: float) -> float:
    limit = validate.real(owner, name, value)
    if limit == 0:
        raise ValueError(f"{owner}: {name} must be above 0")
    return limit
