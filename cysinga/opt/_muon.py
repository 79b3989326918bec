"""Muon: momentum, orthogonalized by Newton-Schulz steps."""

import math
from collections.abc import Sequence
from typing import Literal

from cysinga import tensor
from cysinga._engine.autocast import autocast
from cysinga._engine.function import no_grad
from cysinga._ops.table import multiply_add
from cysinga._ops.updates import ADAM, adaptive_update, sgd_update
from cysinga._utils import validate
from cysinga._utils.hints import init_with_hints
from cysinga.opt._adaptive import below_one
from cysinga.opt._gradients import Constraint, Scaling
from cysinga.opt._optimizer import HostValue, Optimizer, Parameters, Rate
from cysinga.tensor import Tensor

_COEFFICIENTS = 3.4445, -4.775, 2.0315
_LEAST_NORM = 1e-7


@init_with_hints
class Muon(Optimizer):
    """Steps whose singular values are all near 1, for matrices, and `AdamW` for the rest.

    A convolution's filters count as a matrix of (filters, the rest). As in PyTorch::

        velocity = momentum * velocity + (1 - momentum) * gradient
        value *= 1 - lr * weight_decay
        value -= lr * scale * orthogonalized(momentum * velocity + (1 - momentum) * gradient)

    Args:
        nesterov: If False, it is the velocity itself that is orthogonalized.
        ns_steps: The Newton-Schulz steps. They are made at the precision of other products.
        adjust_lr_fn: `scale` is ``sqrt(max(1, rows / columns))`` for "original". For
            "match_rms_adamw" it is ``0.2 * sqrt(max(rows, columns))``, and AdamW's rates suit it.
        orthogonalize: False, for a group, gives it AdamW. That suits embeddings and the last layer.
        betas: AdamW's, and so is `eps`.

    Example:
        >>> weight = layer.Parameter(tensor.zeros((2, 2)))
        >>> weight.grad = tensor.diag(tensor.from_numpy(np.float32([1, 30])))
        >>> opt.Muon([weight], lr=1).step()
        >>> (abs(weight.diagonal() + 1) < 0.35).tolist()  # about as far along both
        [True, True]
    """

    momentum = HostValue[Rate]()
    betas = HostValue[Sequence[Rate]]()
    _unwatched = (*Optimizer._unwatched, "_momentum", "_betas")

    def __init__(
        self,
        parameters: Parameters = None,
        lr: Rate = 1e-3,
        *,
        weight_decay: float = 0.1,
        momentum: Rate = 0.95,
        nesterov: bool = True,
        ns_steps: int = 5,
        adjust_lr_fn: Literal["original", "match_rms_adamw"] = "original",
        orthogonalize: bool = True,
        betas: Sequence[Rate] = (0.9, 0.999),
        eps: float = 1e-8,
        constraint: Constraint | None = None,
    ) -> None:
        super().__init__(parameters, lr, weight_decay, constraint)
        if adjust_lr_fn not in ("original", "match_rms_adamw"):
            raise ValueError(f"Muon: there is no adjust_lr_fn {adjust_lr_fn!r}")
        if not isinstance(betas, Sequence) or len(betas) != 2:
            raise TypeError(f"Muon: betas must be a pair, not {betas!r}")
        self._momentum, self._betas, self.adjust_lr_fn = momentum, tuple(betas), adjust_lr_fn
        self.nesterov = validate.flag("Muon", "nesterov", nesterov)
        self.ns_steps = validate.integer("Muon", "ns_steps", ns_steps)
        self.orthogonalize = validate.flag("Muon", "orthogonalize", orthogonalize)
        self.eps = validate.real("Muon", "eps", eps)
        self._current_rates()
        self._start_groups()

    def _current_rates(self) -> tuple[float, ...]:
        betas = [below_one(self, "a beta", beta) for beta in self._betas]
        return self._value_of("lr", self._lr), *betas, below_one(self, "momentum", self._momentum)

    def _state_names(self, parameter: Tensor) -> tuple[str, ...]:
        is_matrix = self.orthogonalize and parameter.ndim > 1 and parameter.size
        return ("velocity",) if is_matrix else ("squares", "velocity", "step")

    def _update(
        self,
        parameter: Tensor,
        gradient: Tensor,
        state: dict[str, Tensor],
        scaling: Scaling,
        lr_mult: float,
        decay: float,
    ) -> None:
        rates, velocity = self._rates_on(parameter.device), state["velocity"]
        if "squares" in state:
            adaptive_update(
                ADAM, parameter, gradient, state["squares"], velocity, None, state["step"], rates,
                lr_mult=lr_mult, eps=self.eps, decoupled_decay=decay, **scaling._asdict(),
            )  # fmt: skip
            return
        with no_grad(), autocast(None):
            momentum, gradient = rates[3].as_type(velocity.dtype), gradient.as_type(velocity.dtype)
            if scaling.factor is not None:
                gradient = gradient * scaling.factor.as_type(velocity.dtype)
            moved = multiply_add(velocity - gradient, momentum, gradient)
            is_taken = scaling.is_taken
            velocity[...] = moved if is_taken is None else tensor.where(is_taken, moved, velocity)
            update = multiply_add(moved - gradient, momentum, gradient) if self.nesterov else moved
            update = self._orthogonalized(update.flatten(1)).reshape(parameter.shape)
        skips = Scaling.on(parameter.device, None, is_taken).factor
        sgd_update(parameter, update, None, rates, lr_mult, decay, False, skips)

    def _orthogonalized(self, update: Tensor) -> Tensor:
        (rows, columns), (a, b, c) = update.shape, _COEFFICIENTS
        x = update.T if rows > columns else update
        x = x / x.norm().clip(_LEAST_NORM)
        for _ in range(self.ns_steps):
            gram = x @ x.T
            x = multiply_add(x, a, multiply_add(gram @ gram, c, gram * b) @ x)
        is_original = self.adjust_lr_fn == "original"
        scale = math.sqrt(max(1, rows / columns) if is_original else 0.04 * max(rows, columns))
        return (x.T if rows > columns else x) * scale
