"""Values that change as training goes on, counted in steps or in epochs."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from typing import Literal, TypeVar

from cysinga import _validate
from cysinga._config import Configurable, saveable

__all__ = ["Cosine", "Piecewise", "Schedule"]

_T = TypeVar("_T")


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


@saveable
class Cosine(Schedule):
    """Half a cosine wave over so many `steps` or `epochs`, from `initial` to `final` for good."""

    def __init__(
        self,
        initial: float,
        *,
        steps: int | None = None,
        epochs: int | None = None,
        final: float = 0.0,
    ) -> None:
        length = self._choose_unit(steps, epochs)
        self._length = _validate.integer("Cosine", self.unit, length)
        self.initial = _validate.real("Cosine", "initial", initial)
        self.final = _validate.real("Cosine", "final", final)

    def __call__(self, completed: int) -> float:
        share = (1 + math.cos(math.pi * min(completed / self._length, 1))) / 2
        return share * self.initial + (1 - share) * self.final

    def _arguments(self) -> dict[str, object]:
        return {**super()._arguments(), self.unit: self._length}


@saveable
class Piecewise(Schedule):
    """Each of `values` in turn, moving to the next when so many `steps` or `epochs` are complete.

    ``Piecewise([0.1, 0.01], epochs=[30])`` is 0.1 for 30 epochs, and 0.01 from then on.
    """

    def __init__(
        self,
        values: Sequence[float],
        *,
        steps: Sequence[int] | None = None,
        epochs: Sequence[int] | None = None,
    ) -> None:
        changes = self._choose_unit(steps, epochs)
        self.values = [_validate.real("Piecewise", "a value", value) for value in values]
        self._changes = [_validate.integer("Piecewise", self.unit, n, minimum=0) for n in changes]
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
