"""What the library's losses and metrics share."""

from collections.abc import Sequence
from typing import TypeAlias

from cysinga import tensor
from cysinga._core import dtype_code, launch
from cysinga._io.config import Configurable
from cysinga._utils import validate
from cysinga.tensor import Tensor

Sums: TypeAlias = tuple[Tensor, ...]

_IN_FLOAT64 = (dtype_code(tensor.float64),)


class BuiltInCriterion(Configurable):
    """A function of (outputs, targets).

    Its value for a whole set is the mean of its values for the batches, weighted by their sizes.
    Where that would be wrong, it also gives `Sums`: tensors without history, which add up over
    batches and processes, and from whose totals `_from_sums` makes the value.
    """

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self._with_sums(outputs, targets)[0]

    def _with_sums(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Sums]:
        if not isinstance(outputs, Tensor) or not isinstance(targets, Tensor):
            raise TypeError(
                f"{self._title}: expected two Tensors, not {type(outputs).__name__} and "
                f"{type(targets).__name__}"
            )
        return self._compute(outputs if outputs._is_float else outputs.as_type("float32"), targets)

    def _compute(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Sums]:
        raise NotImplementedError

    @staticmethod
    def _accumulate(totals: Sequence[Tensor], terms: Sequence[Tensor]) -> None:
        """Take more `Sums` into float64 totals, which start as zeros."""
        for total, term in zip(totals, terms, strict=True):
            launch("add", (total,), (total, term), _IN_FLOAT64)  # without the checks of +=

    @staticmethod
    def _from_sums(*sums: Tensor) -> Tensor:
        total, weight = sums
        return total / weight

    @property
    def _title(self) -> str:
        return type(self).__name__


def count_of(count: int, like: Tensor) -> Tensor:
    """A count that can be one of the `Sums`."""
    return tensor.full((), count, tensor.float64, device=like.device)


def class_settings(owner: str, **settings: int | None) -> list[int | None]:
    """Each is None or an integer of either sign, as an axis and an ignored index are."""
    return [
        None if value is None else validate.integer(owner, name, value, minimum=None)
        for name, value in settings.items()
    ]
