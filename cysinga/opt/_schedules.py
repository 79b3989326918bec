"""Values that change as training goes on, counted in steps or in epochs."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from typing import Literal, TypeVar

from cysinga._io.config import Configurable, saveable
from cysinga._utils import validate
from cysinga._utils.monitor import Mode, mode_of

_T = TypeVar("_T")
_WORST = 1e300  # a checkpoint takes an infinity to mean that the run has diverged


class Schedule(Configurable):
    """A function of how many steps or epochs, as `unit` says, have been completed."""

    unit: Literal["steps", "epochs"]

    def __call__(self, completed: int) -> float:
        raise NotImplementedError

    def _choose_unit(self, steps: _T | None, epochs: _T | None) -> _T:
        if steps is not None and epochs is None:
            self.unit = "steps"
            return steps
        if epochs is not None and steps is None:
            self.unit = "epochs"
            return epochs
        raise TypeError(f"{type(self).__name__}: give either steps or epochs")


class _WithLength(Schedule):
    """A schedule with one length, in steps or in epochs."""

    def __init__(self, steps: int | None, epochs: int | None) -> None:
        length = self._choose_unit(steps, epochs)
        self._length = validate.integer(type(self).__name__, self.unit, length)

    def _real(self, name: str, value: float, low: float = 0, high: float = math.inf) -> float:
        return validate.real(type(self).__name__, name, value, low, high)

    def _arguments(self) -> dict[str, object]:
        return {**super()._arguments(), self.unit: self._length}


class _Geometric(_WithLength):
    def __init__(
        self,
        initial: float,
        gamma: float = 0.1,
        *,
        steps: int | None = None,
        epochs: int | None = None,
    ) -> None:
        super().__init__(steps, epochs)
        self.initial, self.gamma = self._real("initial", initial), self._real("gamma", gamma)


@saveable
class Step(_Geometric):
    """`initial`, multiplied by `gamma` after every so many `steps` or `epochs`.

    After n of them it is ``initial * gamma ** (n // length)``, for that `length`.

    Example:
        >>> schedule = opt.Step(0.4, gamma=0.5, epochs=2)
        >>> [schedule(epoch) for epoch in range(6)]
        [0.4, 0.4, 0.2, 0.2, 0.1, 0.1]
        >>> sgd = opt.SGD(lr=schedule)  # the optimizer evaluates it
    """

    def __call__(self, completed: int) -> float:
        return self.initial * self.gamma ** (completed // self._length)


@saveable
class Exponential(_Geometric):
    """`initial`, multiplied smoothly by `gamma` over every so many `steps` or `epochs`.

    After n of them it is ``initial * gamma ** (n / length)``, for that `length`.

    Example:
        >>> schedule = opt.Exponential(0.4, gamma=0.25, steps=100)
        >>> [round(schedule(step), 3) for step in (0, 50, 100, 200)]
        [0.4, 0.2, 0.1, 0.025]
    """

    def __call__(self, completed: int) -> float:
        return self.initial * math.pow(self.gamma, completed / self._length)


@saveable
class Cosine(_WithLength):
    """Half a cosine wave over so many `steps` or `epochs`, from `initial` to `final` for good.

    A fraction p of the way, it is ``final + (initial - final) * (1 + cos(pi * p)) / 2``.

    Args:
        warmup: The first so many rise instead, in a line from ``initial / (warmup + 1)``. The wave
            takes the rest.

    Example:
        >>> schedule = opt.Cosine(0.6, epochs=6, warmup=2)
        >>> [round(schedule(epoch), 3) for epoch in range(8)]
        [0.2, 0.4, 0.6, 0.512, 0.3, 0.088, 0.0, 0.0]
    """

    def __init__(
        self,
        initial: float,
        *,
        steps: int | None = None,
        epochs: int | None = None,
        final: float = 0.0,
        warmup: int = 0,
    ) -> None:
        super().__init__(steps, epochs)
        self.initial, self.final = self._real("initial", initial), self._real("final", final)
        self.warmup = validate.integer("Cosine", "warmup", warmup, minimum=0)
        if self.warmup >= self._length:
            raise ValueError(
                f"Cosine: a warmup of {warmup} leaves none of the {self._length} {self.unit}"
            )

    def __call__(self, completed: int) -> float:
        if completed < self.warmup:
            return self.initial * (completed + 1) / (self.warmup + 1)
        progress = (completed - self.warmup) / (self._length - self.warmup)
        return _anneal(self.initial, self.final, progress, "cos")


@saveable
class OneCycle(_WithLength):
    """Up to `max_lr` and down again, over so many `steps` or `epochs`.

    Args:
        pct_start: The fraction of them that is spent rising.
        anneal_strategy: "cos" or "linear", the shape of both slopes.
        div_factor: It starts at ``max_lr / div_factor``,
        final_div_factor: and ends, for good, this many times lower than that.

    Example:
        >>> schedule = opt.OneCycle(1.0, steps=100)
        >>> [round(schedule(step), 3) for step in (0, 29, 64, 99)]
        [0.04, 1.0, 0.5, 0.0]
    """

    def __init__(
        self,
        max_lr: float,
        *,
        steps: int | None = None,
        epochs: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: Literal["cos", "linear"] = "cos",
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
    ) -> None:
        super().__init__(steps, epochs)
        if anneal_strategy not in ("cos", "linear"):
            raise ValueError(
                f"OneCycle: anneal_strategy must be 'cos' or 'linear', not {anneal_strategy!r}"
            )
        self.max_lr = self._real("max_lr", max_lr)
        self.pct_start = self._real("pct_start", pct_start, high=1)
        self.anneal_strategy = anneal_strategy
        self.div_factor = self._real("div_factor", div_factor, low=1e-30)
        self.final_div_factor = self._real("final_div_factor", final_div_factor, low=1e-30)

    def __call__(self, completed: int) -> float:
        start = self.max_lr / self.div_factor
        return self._value_at(completed, start, self.max_lr, start / self.final_div_factor)

    def momentum(self, base_momentum: float = 0.85, max_momentum: float = 0.95) -> Schedule:
        """The schedule for momentum, or Adam's first beta, that dips as this one peaks.

        Example:
            >>> cycle = opt.OneCycle(1.0, steps=100)
            >>> sgd = opt.SGD(lr=cycle, momentum=cycle.momentum())
            >>> [round(sgd.momentum(step), 3) for step in (0, 29, 99)]
            [0.95, 0.85, 0.95]
        """
        return _OneCycleMomentum(self, base_momentum, max_momentum)

    def _value_at(self, completed: int, start: float, middle: float, end: float) -> float:
        turn, last = self.pct_start * self._length - 1, self._length - 1
        if completed < turn:
            return _anneal(start, middle, completed / turn, self.anneal_strategy)
        if last == turn:
            return middle
        return _anneal(middle, end, (completed - turn) / (last - turn), self.anneal_strategy)


@saveable
class _OneCycleMomentum(Schedule):
    def __init__(self, cycle: OneCycle, base_momentum: float, max_momentum: float) -> None:
        self.cycle, self.unit = cycle, cycle.unit
        self.base_momentum = validate.real("OneCycle", "base_momentum", base_momentum)
        self.max_momentum = validate.real("OneCycle", "max_momentum", max_momentum)

    def __call__(self, completed: int) -> float:
        high = self.max_momentum
        return self.cycle._value_at(completed, high, self.base_momentum, high)


@saveable
class Piecewise(Schedule):
    """Each of `values` in turn, moving to the next when so many `steps` or `epochs` are complete.

    Args:
        values: One more than there are changes.
        steps: The steps at which it changes, in order. Give these or `epochs`.

    Example:
        >>> schedule = opt.Piecewise([0.1, 0.01, 0.001], epochs=[30, 60])
        >>> [schedule(epoch) for epoch in (0, 29, 30, 60)]
        [0.1, 0.1, 0.01, 0.001]
    """

    def __init__(
        self,
        values: Sequence[float],
        *,
        steps: Sequence[int] | None = None,
        epochs: Sequence[int] | None = None,
    ) -> None:
        changes = self._choose_unit(steps, epochs)
        self.values = [validate.real("Piecewise", "a value", value) for value in values]
        self._changes = [validate.integer("Piecewise", self.unit, n, minimum=0) for n in changes]
        if len(self.values) != len(self._changes) + 1:
            raise ValueError(
                f"Piecewise: {len(changes)} changes need {len(changes) + 1} values, "
                f"not {len(values)}"
            )
        if self._changes != sorted(self._changes):
            raise ValueError(f"Piecewise: {self.unit} must be in order, unlike {self._changes}")

    def __call__(self, completed: int) -> float:
        return self.values[bisect_right(self._changes, completed)]

    def _arguments(self) -> dict[str, object]:
        return {**super()._arguments(), self.unit: self._changes}


@saveable
class Plateau(Schedule):
    """`initial`, multiplied by `factor` whenever over `patience` epochs in a row bring no new best.

    `fit` gives it each epoch's `monitor`, and a loop of your own calls `step`. How far it has got
    is part of the optimizer's state.

    Args:
        mode: "min" or "max". It is known for the names of the usual losses and metrics.
        threshold: The fraction by which a new best must beat the last.
        cooldown: The epochs after a drop that do not count towards the next.
        min_lr: It drops no further than this.

    Example:
        >>> schedule = opt.Plateau(0.4, factor=0.5, patience=1)
        >>> [schedule.step(value) for value in (3.0, 2.0, 2.5, 2.0, 1.0)]
        [0.4, 0.4, 0.4, 0.2, 0.2]
    """

    unit = "epochs"
    _unwatched = ("_state",)

    def __init__(
        self,
        initial: float,
        factor: float = 0.1,
        *,
        patience: int = 10,
        monitor: str = "val_loss",
        mode: Mode | None = None,
        threshold: float = 1e-4,
        cooldown: int = 0,
        min_lr: float = 0.0,
    ) -> None:
        self.initial = validate.real("Plateau", "initial", initial)
        self.factor = validate.real("Plateau", "factor", factor, high=1)
        self.patience = validate.integer("Plateau", "patience", patience, minimum=0)
        self.monitor, self.mode = monitor, mode_of("Plateau", monitor, mode)
        self.threshold = validate.real("Plateau", "threshold", threshold)
        self.cooldown = validate.integer("Plateau", "cooldown", cooldown, minimum=0)
        self.min_lr = validate.real("Plateau", "min_lr", min_lr)
        # The drops, the best (with lower better), the epochs since it, and those left to cool.
        self._state = [0.0, _WORST, 0.0, 0.0]

    def __call__(self, completed: int) -> float:
        dropped = self.initial * math.pow(self.factor, self._state[0])
        return max(dropped, min(self.min_lr, self.initial))

    def step(self, value: float) -> float:
        """Take in an epoch's figure. Returns the rate from now on."""
        drops, best, waited, cooling = self._state
        value = float(value) if self.mode == "min" else -float(value)
        best, waited = (
            (value, 0) if value < best - self.threshold * abs(best) else (best, waited + 1)
        )
        if cooling:
            waited, cooling = 0, cooling - 1
        if waited > self.patience:
            drops, waited, cooling = drops + 1, 0, self.cooldown
        self._state = [drops, best, float(waited), float(cooling)]
        return self(0)


def _anneal(start: float, end: float, progress: float, shape: str) -> float:
    progress = min(progress, 1)
    weight = (1 + math.cos(math.pi * progress)) / 2 if shape == "cos" else 1 - progress
    return weight * start + (1 - weight) * end
