"""Stochastic gradient descent."""

from collections.abc import Callable, Iterable

from cysinga import tensor
from cysinga._graph.observer import cannot_replay, unobserved
from cysinga._ops.updates import sgd_update
from cysinga.opt._optimizer import Optimizer, Rate
from cysinga.tensor import Tensor

__all__ = ["SGD"]


class SGD(Optimizer):
    """Gradient descent with momentum and weight decay, step for step as in PyTorch::

        g = constraint(gradient) + weight_decay * decay_mult * value
        velocity = momentum * velocity + g
        value -= lr * lr_mult * velocity

    Args:
        parameters: What to train. If left out, `Model.compile` supplies the model's.
        lr: A number, a schedule, or a function of the epoch, which counts from 0.
        momentum: Likewise.
        weight_decay: The L2 coefficient, for parameters with no regularizer of their own.
        constraint: Such as `ClipNorm`, for parameters with none of their own.
    """

    _unwatched = (*Optimizer._unwatched, "_momentum")

    def __init__(
        self,
        parameters: Iterable[Tensor] | None = None,
        lr: Rate = 1e-3,
        momentum: Rate = 0.0,
        *,
        weight_decay: float = 0.0,
        constraint: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        super().__init__(parameters, lr, weight_decay, constraint)
        self.momentum = momentum
        for name, rate in (("lr", lr), ("momentum", momentum)):
            if not callable(rate):
                self._value_of(name, rate)

    @property
    def momentum(self) -> Rate:
        cannot_replay("uses an optimizer's momentum")
        return self._momentum

    @momentum.setter
    def momentum(self, momentum: Rate) -> None:
        cannot_replay("uses an optimizer's momentum")
        self._momentum, self._has_velocity = momentum, bool(momentum)

    def _current_rates(self) -> tuple[float, ...]:
        if (self._lr, self._momentum) == self._rates:  # numbers that have been checked before
            return self._rates
        return self._value_of("lr", self._lr), self._value_of("momentum", self._momentum)

    def _state_of(self, parameter: Tensor) -> dict[str, Tensor]:
        if not self._has_velocity:
            return {}
        state = self._state.get(parameter)
        if state is None:
            with unobserved():
                state = self._state[parameter] = {"velocity": tensor.zeros_like(parameter)}
        return state

    def _update(self, parameter: Tensor, gradient: Tensor, lr_mult: float, decay: float) -> None:
        velocity = self._state_of(parameter).get("velocity")
        sgd_update(parameter, gradient, velocity, self._rates_on(parameter.device), lr_mult, decay)
