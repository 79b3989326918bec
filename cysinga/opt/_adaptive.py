"""The optimizers that divide a step by the size of past gradients. Each follows PyTorch's."""

from collections.abc import Sequence

from cysinga._ops.updates import ADAGRAD, ADAM, RMSPROP, adaptive_update
from cysinga._utils import validate
from cysinga._utils.hints import init_with_hints
from cysinga.opt._gradients import Constraint, Scaling
from cysinga.opt._optimizer import HostValue, MomentumOptimizer, Optimizer, Parameters, Rate
from cysinga.tensor import Tensor


class _Adaptive(Optimizer):
    eps: float
    _rule: int
    _decouples_decay = False

    def _update(
        self,
        parameter: Tensor,
        gradient: Tensor,
        state: dict[str, Tensor],
        scaling: Scaling,
        lr_mult: float,
        decay: float,
    ) -> None:
        adaptive_update(
            self._rule,
            parameter,
            gradient,
            state["squares"],
            state.get("velocity"),
            state.get("peak" if self._rule == ADAM else "mean"),
            state.get("step"),
            self._rates_on(parameter.device),
            factor=scaling.factor,
            is_taken=scaling.is_taken,
            lr_mult=lr_mult,
            eps=self.eps,
            decay=0.0 if self._decouples_decay else decay,
            decoupled_decay=decay if self._decouples_decay else 0.0,
        )


@init_with_hints
class AdaGrad(_Adaptive):
    """Steps that shrink as a weight's gradients add up.

    With `g` and the other arguments as in `SGD`::

        squares += g ** 2
        value -= lr * lr_mult * g / (sqrt(squares) + eps)

    Example:
        >>> weight = layer.Parameter(tensor.zeros((1,)))
        >>> adagrad = opt.AdaGrad([weight], lr=1)
        >>> weight.grad = tensor.ones((1,))
        >>> for _ in range(3):  # steps of 1, 1 / sqrt(2) and 1 / sqrt(3)
        ...     adagrad.step()
        ...     print(round(weight.item(), 3))
        -1.0
        -1.707
        -2.284
    """

    _rule = ADAGRAD

    def __init__(
        self,
        parameters: Parameters = None,
        lr: Rate = 1e-2,
        *,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        constraint: Constraint | None = None,
    ) -> None:
        super().__init__(parameters, lr, weight_decay, constraint)
        self.eps = validate.real(self._title, "eps", eps)
        self._start_groups()

    def _current_rates(self) -> tuple[float, ...]:
        return self._value_of("lr", self._lr), 0.0, 1.0

    def _state_names(self, parameter: Tensor) -> tuple[str, ...]:
        return ("squares",)


@init_with_hints
class RMSProp(MomentumOptimizer, _Adaptive):
    """Steps divided by the gradient's running root mean square.

    With `g` and the other arguments as in `SGD`::

        squares = alpha * squares + (1 - alpha) * g ** 2
        velocity = momentum * velocity + g / (sqrt(squares) + eps)
        value -= lr * lr_mult * velocity

    If `centered`, the square of a running mean of `g` is taken from `squares` under the root.

    Example:
        >>> weight = layer.Parameter(tensor.zeros((2,)))
        >>> weight.grad = tensor.from_numpy(np.float32([0.01, 100]))
        >>> opt.RMSProp([weight], lr=0.1, alpha=0.75).step()
        >>> [round(value, 3) for value in weight.tolist()]  # lr / sqrt(1 - alpha), for both
        [-0.2, -0.2]
    """

    _rule = RMSPROP
    alpha = HostValue[float]()
    _unwatched = (*MomentumOptimizer._unwatched, "_alpha")

    def __init__(
        self,
        parameters: Parameters = None,
        lr: Rate = 1e-2,
        alpha: float = 0.99,
        *,
        eps: float = 1e-8,
        momentum: Rate = 0.0,
        centered: bool = False,
        weight_decay: float = 0.0,
        constraint: Constraint | None = None,
    ) -> None:
        super().__init__(parameters, lr, weight_decay, constraint)
        self._alpha = below_one(self, "alpha", alpha)
        self.eps = validate.real(self._title, "eps", eps)
        self.momentum = momentum
        self.centered = validate.flag(self._title, "centered", centered)
        self._start_groups()

    def _current_rates(self) -> tuple[float, ...]:
        momentum = self._value_of("momentum", self._momentum)
        return self._value_of("lr", self._lr), momentum, below_one(self, "alpha", self._alpha)

    def _state_names(self, parameter: Tensor) -> tuple[str, ...]:
        return ("squares",) + ("velocity",) * self._has_velocity + ("mean",) * self.centered


@init_with_hints
class Adam(_Adaptive):
    """Running means of the gradient and of its square, corrected for having started at 0.

    With `g` and the other arguments as in `SGD`, at a parameter's own step `t`::

        velocity = beta1 * velocity + (1 - beta1) * g
        squares = beta2 * squares + (1 - beta2) * g ** 2
        divisor = sqrt(squares / (1 - beta2 ** t)) + eps
        value -= lr * lr_mult * velocity / (1 - beta1 ** t) / divisor

    Either of `betas` may be a schedule. With `amsgrad`, the divisor uses the largest `squares` so
    far.

    Example:
        >>> weight = layer.Parameter(tensor.zeros((2,)))
        >>> weight.grad = tensor.from_numpy(np.float32([0.01, -100]))
        >>> opt.Adam([weight], lr=0.1).step()
        >>> [round(value, 3) for value in weight.tolist()]  # the first step is lr, at any scale
        [-0.1, 0.1]
    """

    _rule = ADAM
    betas = HostValue[Sequence[Rate]]()
    _unwatched = (*Optimizer._unwatched, "_betas")

    def __init__(
        self,
        parameters: Parameters = None,
        lr: Rate = 1e-3,
        betas: Sequence[Rate] = (0.9, 0.999),
        *,
        eps: float = 1e-8,
        amsgrad: bool = False,
        weight_decay: float = 0.0,
        constraint: Constraint | None = None,
    ) -> None:
        super().__init__(parameters, lr, weight_decay, constraint)
        if not isinstance(betas, Sequence) or len(betas) != 2:
            raise TypeError(f"{self._title}: betas must be a pair, not {betas!r}")
        self._betas = tuple(b if callable(b) else below_one(self, "a beta", b) for b in betas)
        self.amsgrad = validate.flag(self._title, "amsgrad", amsgrad)
        self.eps = validate.real(self._title, "eps", eps)
        self._start_groups()

    def _current_rates(self) -> tuple[float, ...]:
        first, second = self._betas
        if (self._lr, first, second) == self._rates:  # numbers that have been checked before
            return self._rates
        lr = self._value_of("lr", self._lr)
        return lr, below_one(self, "a beta", first), below_one(self, "a beta", second)

    def _state_names(self, parameter: Tensor) -> tuple[str, ...]:
        return ("squares", "velocity", "step") + ("peak",) * self.amsgrad


@init_with_hints
class AdamW(Adam):
    """`Adam`, with weight decay kept out of `g`.

    Before each step, ``value *= 1 - lr * lr_mult * weight_decay * decay_mult``. The coefficient of
    a parameter's own regularizer is used in the same way.

    Example:
        >>> weight = layer.Parameter(tensor.ones((1,)))
        >>> weight.grad = tensor.zeros((1,))
        >>> opt.AdamW([weight], lr=0.1, weight_decay=0.5).step()
        >>> round(weight.item(), 3)  # the decay alone
        0.95
    """

    _decouples_decay = True

    def __init__(
        self,
        parameters: Parameters = None,
        lr: Rate = 1e-3,
        betas: Sequence[Rate] = (0.9, 0.999),
        *,
        eps: float = 1e-8,
        amsgrad: bool = False,
        weight_decay: float = 1e-2,
        constraint: Constraint | None = None,
    ) -> None:
        super().__init__(
            parameters,
            lr,
            betas,
            eps=eps,
            amsgrad=amsgrad,
            weight_decay=weight_decay,
            constraint=constraint,
        )


def below_one(optimizer: Optimizer, name: str, rate: Rate) -> float:
    value = optimizer._value_of(name, rate)
    if value >= 1:
        raise ValueError(f"{optimizer._title}: {name} must be below 1, not {value}")
    return value
