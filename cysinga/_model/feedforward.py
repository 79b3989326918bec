"""The sequential model."""

import warnings
from collections.abc import Iterable, Iterator
from typing import Any, Self

from cysinga._config import NotSaveableError, encode, saveable
from cysinga._model.model import Model
from cysinga._model.objective import Measure, Metrics
from cysinga.layer import Layer, Softmax
from cysinga.layer._tree import members
from cysinga.loss import SoftmaxCrossEntropy
from cysinga.opt import Optimizer

__all__ = ["FeedForwardNet"]


@saveable
class FeedForwardNet(Model):
    """Layers applied one after another. It is a layer itself, so nets can be nested.

    ``net[i]`` reads or replaces a layer. One with a name is also the attribute of that name, and
    its parameters are "name.weight" where they would be "0.weight".
    """

    def __init__(self, layers: Iterable[Layer] = (), *, name: str | None = None) -> None:
        super().__init__(name=name)
        self._keys: tuple[str, ...] = ()
        for layer in layers:
            self.add(layer)

    def add(self, layer: Layer) -> Self:
        """Append a layer."""
        key = self._checked(layer).name or str(len(self._keys))
        if hasattr(self, key):
            raise ValueError(f"{self._title}: the name {key!r} is taken")
        setattr(self, key, layer)
        self._keys += (key,)
        return self

    def compile(self, optimizer: Optimizer | None, loss: Measure, metrics: Metrics = None) -> Self:
        if self._keys and isinstance(self[-1], Softmax) and isinstance(loss, SoftmaxCrossEntropy):
            warnings.warn(
                "compile: the net ends in Softmax, and SoftmaxCrossEntropy applies another; drop "
                "the layer, or use CrossEntropy",
                stacklevel=2,
            )
        return super().compile(optimizer, loss, metrics)

    def forward(self, x: Any) -> Any:
        layers = self.__dict__
        for key in self._keys:
            try:
                x = layers[key](x)
            except (ValueError, TypeError) as error:
                error.add_note(f"in layer {key} of {self._title}")
                raise
        return x

    def __len__(self) -> int:
        return len(self._keys)

    def __iter__(self) -> Iterator[Layer]:
        return (getattr(self, key) for key in self._keys)

    def __getitem__(self, index: int) -> Any:
        return getattr(self, self._key(index))

    def __setitem__(self, index: int, layer: Layer) -> None:
        setattr(self, self._key(index), self._checked(layer))

    def _key(self, index: int) -> str:
        if isinstance(index, slice):
            raise TypeError(f"{self._title}: for a part, write FeedForwardNet(list(net)[a:b])")
        if not -len(self) <= index < len(self):
            raise IndexError(f"{self._title}: there is no layer {index} among {len(self)}")
        return self._keys[index]

    def _checked(self, layer: Layer) -> Layer:
        if not isinstance(layer, Layer):
            raise TypeError(f"{self._title}: expected a layer, not {layer!r}")
        return layer

    def _arguments(self) -> dict[str, Any]:
        if strays := [name for name, _ in members(self) if name not in self._keys]:
            raise NotSaveableError(f"{', '.join(strays)} was assigned to the net, not added")
        layers = [
            # A layer that replaced another goes by the name of the place it took.
            {**encode(layer), "name": None if key.isdigit() else key}
            for key, layer in zip(self._keys, self, strict=True)
        ]
        return {"layers": layers, "name": self.name}
