"""Limited-memory BFGS."""

import math
import warnings
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from cysinga import tensor
from cysinga._core import compute_dtype, promote_types
from cysinga._engine.autocast import autocast
from cysinga._engine.autograd import check_writable
from cysinga._engine.function import enable_grad, no_grad
from cysinga._engine.observer import graph_break
from cysinga._utils import validate
from cysinga._utils.hints import init_with_hints
from cysinga.opt._loss_scale import LossScale
from cysinga.opt._optimizer import Optimizer, Parameters, Rate
from cysinga.tensor import Tensor

_T = TypeVar("_T")
_MOST_TRIES = 25
_STATE = "moves", "changes", "products", "move", "gradient", "counts"


@init_with_hints
class LBFGS(Optimizer):
    """A quasi-Newton method, for a smooth loss over the whole data, such as a physical model's.

    A step takes several iterations, each of which computes the loss afresh: `step` needs a function
    for that, and `fit` wants one batch. It keeps ``2 * history_size`` copies of the parameters.

    Args:
        lr: The length that an iteration tries first. A group's own rate and `lr_mult` scale their
            part of it. Groups may also differ in `weight_decay`, and in nothing else.
        max_iter: The most iterations in a step.
        max_eval: The calls of the function after which a step ends: by default 1.25 for each.
        tolerance_grad: A step ends once no element of the gradient is larger,
        tolerance_change: or once the loss or the parameters move by less.
        line_search_fn: "strong_wolfe" finds each iteration's length with SciPy's search, which is
            far safer than always taking `lr`.

    Example:
        >>> x = tensor.zeros(2, tensor.float64, requires_grad=True)
        >>> lbfgs = opt.LBFGS([x], max_iter=50, line_search_fn="strong_wolfe")
        >>> def rosenbrock():
        ...     lbfgs.zero_grad()
        ...     value = (1 - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2
        ...     value.backward()
        ...     return value
        >>> lbfgs.step(rosenbrock).item(), tensor.to_numpy(x).round(3).tolist()
        (1.0, [1.0, 1.0])
    """

    def __init__(
        self,
        parameters: Parameters = None,
        lr: Rate = 1.0,
        *,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: Literal["strong_wolfe"] | None = None,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(parameters, lr, weight_decay, None)
        if line_search_fn not in (None, "strong_wolfe"):
            raise ValueError(f"LBFGS: there is no line_search_fn {line_search_fn!r}")
        self.max_iter = validate.integer("LBFGS", "max_iter", max_iter)
        self.max_eval = (
            None if max_eval is None else validate.integer("LBFGS", "max_eval", max_eval)
        )
        self.tolerance_grad = validate.real("LBFGS", "tolerance_grad", tolerance_grad)
        self.tolerance_change = validate.real("LBFGS", "tolerance_change", tolerance_change)
        self.history_size = validate.integer("LBFGS", "history_size", history_size)
        self.line_search_fn = line_search_fn
        self._start_groups()
        for name in {name for group in self._groups for name in group.own} - {"lr", "weight_decay"}:
            raise ValueError(f"LBFGS: it searches for all groups together, so they share {name}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "constraint" and value is None:  # which the base class sets
            vars(self)[name] = value
        else:
            super().__setattr__(name, value)

    def step(self, closure: Callable[[], Tensor]) -> Tensor:  # type: ignore[override]
        """`closure` clears the gradients, calls ``backward`` on the loss, and returns it.

        Returns the loss from before the step.
        """
        if not callable(closure):
            raise TypeError(f"LBFGS: step needs a function that computes the loss, not {closure!r}")
        return self._step_around(closure)

    def _launch(self, loss_scale: LossScale | None = None) -> None:
        """So a model's training step only finds the gradients, and serves as the closure."""

    def _step_around(self, launch: Callable[..., _T], *arguments: Any) -> _T:
        graph_break("takes a step of LBFGS, which decides on the host; replay just its closure")
        results: list[Any] = []

        def loss() -> float:
            with enable_grad():
                found: Any = launch(*arguments)
            results[:] = results or [found]
            if not isinstance(value := found[0] if type(found) is list else found, Tensor | float):
                raise TypeError(f"LBFGS: the closure must return the loss, not {found!r}")
            return float(value)

        first = loss()  # which may build layers
        self._prepare()
        with no_grad(), autocast(None):
            self._iterate(_Flat(self, loss), first)
        self._steps += 1
        return results[0]  # type: ignore[no-any-return]

    def _current_rates(self) -> tuple[float, ...]:
        return (self._value_of("lr", self._lr),)

    def _trained(self) -> list[Tensor]:
        return [parameter for parameter in self._parameters() if parameter.requires_grad]

    def _state_names(self, parameter: Tensor) -> tuple[str, ...]:
        return ()

    def _new_state(self, parameter: Tensor) -> dict[str, Tensor]:
        """The first parameter has the state of them all."""
        trained = self._trained()
        if not trained or parameter is not trained[0]:
            return {}
        size, count = sum(each.size for each in trained), self.history_size
        dtype = compute_dtype(promote_types(*(each.dtype for each in trained)))
        shapes = (count, size), (count, size), (count, count), (size,), (size,), (3,)
        return {
            name: tensor.zeros(
                shape, "float64" if name in _STATE[2::3] else dtype, device=parameter.device
            )
            for name, shape in zip(_STATE, shapes, strict=True)
        }

    def _state_of(self, parameter: Tensor) -> dict[str, Tensor]:
        """It starts afresh when layers are frozen or added."""
        trained, state = self._trained(), self._state.get(parameter)
        shape = self.history_size, sum(each.size for each in trained)
        if not (state and parameter is trained[0] and state["moves"].shape == shape):
            state = self._state[parameter] = self._new_state(parameter)
        return {name: value.to_device(parameter.device) for name, value in state.items()}

    def _iterate(self, flat: "_Flat", first: float) -> None:
        history, lr = _History(self._state_of(flat.parameters[0])), self._current_rates()[0]
        value, gradient = flat.measured(first)
        most_calls = self.max_eval or self.max_iter * 5 // 4
        for iteration in range(1, self.max_iter + 1):
            if not abs(gradient).max().item() > self.tolerance_grad:
                return
            is_first, direction = history.direction(gradient)
            length = lr * min(1, 1 / abs(gradient).sum().item()) if is_first else lr
            history.note(direction * length, gradient)
            if (slope := (gradient @ direction).item()) > -self.tolerance_change:
                return
            before, move = value, direction * length
            if self.line_search_fn:
                move, value, found = _search(flat, move, value, gradient, slope * length)
                history.note(move, gradient)
                gradient = found
            else:
                flat.place(flat.values() + flat.scaled(move))
                if iteration < self.max_iter:
                    value, gradient = flat.measured()
            change = min(abs(move).max().item(), abs(value - before))
            if flat.calls >= most_calls or change <= self.tolerance_change:
                return


class _Flat:
    """The trained parameters as one vector, in units that give each its own learning rate."""

    def __init__(self, optimizer: LBFGS, loss: Callable[[], float]) -> None:
        self.parameters, self._loss, self.calls = optimizer._trained(), loss, 0
        if not self.parameters:
            raise ValueError("LBFGS: all of its parameters are frozen")
        lr, self._decays, units = optimizer._current_rates()[0], [], []
        for parameter in self.parameters:
            check_writable("LBFGS", parameter, initializing=True)
            lr_mult, decay = optimizer._multipliers(parameter)
            own = optimizer._member_for(parameter)._current_rates()[0]
            units.append(math.sqrt(lr_mult * (own / lr if lr else 1)))
            self._decays.append(decay)
        pairs = zip(self.parameters, units, strict=True)
        is_even = set(units) == {1}
        self._units = None if is_even else _joined([tensor.full_like(*pair) for pair in pairs])

    def values(self) -> Tensor:
        return _joined(self.parameters)

    def scaled(self, vector: Tensor) -> Tensor:
        return vector if self._units is None else vector * self._units

    def place(self, values: Tensor) -> None:
        start = 0
        for parameter in self.parameters:
            parameter.set_value(values[start : start + parameter.size].reshape(parameter.shape))
            start += parameter.size

    def measured(self, loss: float | None = None) -> tuple[float, Tensor]:
        """The loss with the weight decay's part, and its gradient."""
        loss, parts = self._loss() if loss is None else loss, []
        self.calls += 1
        for parameter, decay in zip(self.parameters, self._decays, strict=True):
            gradient = tensor.zeros_like(parameter) if parameter.grad is None else parameter.grad
            parts.append(gradient + decay * parameter if decay else gradient)
            loss += decay / 2 * parameter.square().sum().item() if decay else 0
        return loss, self.scaled(_joined(parts))


def _joined(parts: list[Tensor]) -> Tensor:
    joined = tensor.concatenate(parts, None)
    return joined.as_type(compute_dtype(joined.dtype))


class _History:
    """The latest moves and the changes of gradient that they brought, in rings of rows.

    With their products at hand, the two loops of the recursion are two small triangular systems.
    """

    def __init__(self, state: dict[str, Tensor]) -> None:
        self._state = state

    def note(self, move: Tensor, gradient: Tensor) -> None:
        self._state["move"][...], self._state["gradient"][...] = move, gradient

    def direction(self, gradient: Tensor) -> tuple[bool, Tensor]:
        """Whether it is the very first, and minus the inverse Hessian's estimate times it."""
        from scipy.linalg import solve_triangular

        moves, changes, products, move, before, counts = (self._state[name] for name in _STATE)
        iterations, pairs, scale = counts.tolist()
        change, pairs = gradient - before, int(pairs)
        if iterations and (curvature := (change @ move).item()) > 1e-10:
            row, pairs = pairs % len(moves), pairs + 1
            moves[row], changes[row], scale = move, change, curvature / (change @ change).item()
            products[:pairs, row] = moves[:pairs] @ change
        counts[...] = [iterations + 1, pairs, scale]
        if not pairs:
            return not iterations, -gradient
        moves, changes = moves[:pairs], changes[:pairs]
        order = np.roll(np.arange(len(moves)), -pairs)  # oldest first
        upper = tensor.to_numpy(products)[np.ix_(order, order)]

        def along(rows: Tensor, vector: Tensor) -> NDArray[Any]:
            return tensor.to_numpy(rows @ vector)[order].astype(float)

        def combined(weights: NDArray[Any], rows: Tensor) -> Tensor:
            return tensor.matmul(weights[np.argsort(order)].astype(rows.dtype), rows)

        first = solve_triangular(upper, along(moves, gradient), check_finite=False)
        rest = (gradient - combined(first, changes)) * scale
        known = upper.diagonal() * first - along(changes, rest)
        second = solve_triangular(upper, known, trans=1, check_finite=False)
        return False, -(rest + combined(second, moves))


def _search(
    flat: _Flat, move: Tensor, value: float, gradient: Tensor, slope: float
) -> tuple[Tensor, float, Tensor]:
    """The multiple of `move` that is taken, and the loss and the gradient there."""
    from scipy.optimize import line_search

    start, tried = flat.values(), {0.0: (value, gradient, slope)}

    def at(lengths: NDArray[Any]) -> tuple[float, Tensor, float]:
        if (length := float(lengths[0])) not in tried:
            flat.place(start + flat.scaled(move) * length)
            loss, found = flat.measured()
            tried[length] = loss if loss < math.inf else math.inf, found, (found @ move).item()
        return tried[length]

    with warnings.catch_warnings(action="ignore"):  # where it fails, the best that it saw will do
        length = line_search(
            lambda it: at(it)[0],
            lambda it: np.array([at(it)[2]]),
            np.zeros(1),
            np.ones(1),
            maxiter=_MOST_TRIES,
        )[0]
    # After a flat stretch, the move may be too long by many orders of magnitude.
    for power in range(1, _MOST_TRIES if length not in tried else 0):
        if min(loss for loss, _, _ in tried.values()) < value:
            break
        at(np.array([0.1**power]))
    length = min(tried, key=lambda it: tried[it][0]) if length not in tried else length
    flat.place(start + flat.scaled(move) * length)
    return move * length, *tried[length][:2]
