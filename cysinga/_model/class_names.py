"""Class names, tied to the layer whose outputs they name."""

import warnings
from collections.abc import Sequence, Sized
from typing import Any

from cysinga.layer import Layer


class ClassNames:
    """It is no container, so the layer that it holds does not count as the model's."""

    def __init__(self, names: Sequence[str] | None, model: Layer) -> None:
        self._names = names
        self._head: Layer | None = None
        self._was_last = False
        self.of(model)

    def of(self, model: Layer) -> Sequence[str] | None:
        """The names, unless their layer has been replaced or had another put after it."""
        if not isinstance(self._names, Sized):
            return self._names  # None, or a mistake that saving will name
        heads = [layer for layer in model._layers() if _width(layer) is not None]
        if self._head is None:  # the names may come before the layer does
            widths = (1, 2) if len(self._names) == 2 else (len(self._names),)
            self._head = next((layer for layer in heads[::-1] if _width(layer) in widths), None)
            self._was_last = self._head is not None and self._head is heads[-1]
        elif self._head not in (heads[-1:] if self._was_last else heads):
            self._names = self._head = None
            warnings.warn(
                "class_names were dropped, as the layer that they named no longer gives the "
                "outputs; assign class_names after changing the layers",
                stacklevel=3,
            )
        return self._names


def _width(layer: Layer) -> Any:
    return vars(layer).get("out_features", vars(layer).get("out_channels"))
