"""What the layers for sequences share."""

from typing import Any

from cysinga._utils import validate
from cysinga.layer._base import Layer


class SequenceLayer(Layer):
    """A layer whose input has an axis for the steps and one for the batch, in either order.

    Left unsaid, the order is PyTorch's: steps first. But a Model cuts its batches along axis 0, and
    taking samples for steps would train without complaint, so there it has to be said.
    """

    batch_first: bool | None

    def _set_batch_first(self, batch_first: Any) -> None:
        if batch_first is not None:
            batch_first = validate.flag(self._title, "batch_first", batch_first)
        self.batch_first = batch_first

    def _check_batching(self) -> None:
        if self.batch_first is None:
            raise ValueError(
                f"{self._title}: a model cuts batches along axis 0, but this layer takes (steps, "
                "batch, features) by default. Pass batch_first=True, or batch_first=False if its "
                "input has been transposed"
            )

    def _layout(self) -> str:
        axes = "batch, steps" if self.batch_first else "steps, batch"
        return f"({axes}, features) or (steps, features)"
