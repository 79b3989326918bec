"""Stochastic gradient descent."""

from cysinga._ops.updates import sgd_update
from cysinga._utils import validate
from cysinga._utils.hints import init_with_hints
from cysinga.opt._gradients import Constraint, Scaling
from cysinga.opt._optimizer import MomentumOptimizer, Parameters, Rate
from cysinga.tensor import Tensor


@init_with_hints
class SGD(MomentumOptimizer):
    """Gradient descent with momentum and weight decay, step for step as in PyTorch::

        g = constraint(gradient) + weight_decay * decay_mult * value
        velocity = momentum * velocity + g
        value -= lr * lr_mult * velocity

    Args:
        parameters: What to train. If left out, `Model.compile` supplies the model's. It may be
            groups: dicts of "params", and of any settings in which they differ from the rest.
        lr: A number, a schedule, or a function of the epoch, which counts from 0.
        momentum: Likewise.
        nesterov: Whether to step along ``g + momentum * velocity`` instead.
        weight_decay: The L2 coefficient, for parameters with no regularizer of their own.
        constraint: Such as `ClipGlobalNorm`, for parameters with none of their own.

    Example:
        >>> weight = layer.Parameter(tensor.zeros((1,)))
        >>> sgd = opt.SGD([weight], lr=0.5, momentum=0.5)
        >>> for _ in range(3):  # a gradient of 1, so the velocity is 1, 1.5 and 1.75
        ...     sgd.zero_grad()
        ...     weight.sum().backward()
        ...     sgd.step()
        ...     print(weight.item())
        -0.5
        -1.25
        -2.125
    """

    def __init__(
        self,
        parameters: Parameters = None,
        lr: Rate = 1e-3,
        momentum: Rate = 0.0,
        *,
        nesterov: bool = False,
        weight_decay: float = 0.0,
        constraint: Constraint | None = None,
    ) -> None:
        super().__init__(parameters, lr, weight_decay, constraint)
        self.momentum = momentum
        self.nesterov = validate.flag(self._title, "nesterov", nesterov)
        if nesterov and not momentum:
            raise ValueError(f"{self._title}: nesterov needs a momentum above 0")
        self._start_groups()

    def _current_rates(self) -> tuple[float, ...]:
        if (self._lr, self._momentum) == self._rates:  # numbers that have been checked before
            return self._rates
        return self._value_of("lr", self._lr), self._value_of("momentum", self._momentum)

    def _state_names(self, parameter: Tensor) -> tuple[str, ...]:
        return ("velocity",) if self._has_velocity else ()

    def _update(
        self,
        parameter: Tensor,
        gradient: Tensor,
        state: dict[str, Tensor],
        scaling: Scaling,
        lr_mult: float,
        decay: float,
    ) -> None:
        velocity = state.get("velocity")
        rates, factor = self._rates_on(parameter.device), scaling.factor
        sgd_update(parameter, gradient, velocity, rates, lr_mult, decay, self.nesterov, factor)
