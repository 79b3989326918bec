"""Layers made of other layers, which a configuration can describe."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

from cysinga import tensor
from cysinga._io.config import NotSaveableError, encode, saveable
from cysinga._utils import validate
from cysinga.layer._base import Layer
from cysinga.layer._collections import checked_layer
from cysinga.layer._tree import members
from cysinga.tensor import Tensor

Branch = Layer | Sequence[Layer]


class Chain(Layer):
    """Layers in order, each the attribute of its name or, if it has none, of its position."""

    def __init__(self, layers: Iterable[Layer] = (), *, name: str | None = None) -> None:
        super().__init__(name=name)
        self._keys: tuple[str, ...] = ()
        if isinstance(layers, Mapping) or not isinstance(layers, Iterable):
            raise TypeError(
                f"{self._title}: expected a list of layers, not a {type(layers).__name__}"
            )
        for layer in layers:
            self.add(layer)

    def add(self, layer: Layer) -> Self:
        """Append a layer."""
        self._keys += (self._adopt(layer, str(len(self._keys))),)
        return self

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
        setattr(self, self._key(index), checked_layer(self, layer))

    def _key(self, index: int) -> str:
        if isinstance(index, slice):
            raise TypeError(
                f"{self._title}: for a part, write FeedForwardNet(list(net)[a:b]), and give it "
                "any preprocessing that it needs"
            )
        if isinstance(index, str):
            raise TypeError(f"{self._title}: a layer with a name is the attribute .{index}")
        if not -len(self) <= index < len(self):
            raise IndexError(f"{self._title}: there is no layer {index} among {len(self)}")
        return self._keys[index]

    def _adopt(self, layer: Layer, unnamed: str) -> str:
        """Make `layer` an attribute, and return the name of that."""
        key = checked_layer(self, layer).name or unnamed
        if hasattr(self, key):
            raise ValueError(f"{self._title}: the name {key!r} is taken")
        setattr(self, key, layer)
        return key

    def _described(self, key: str, unnamed: str) -> Any:
        layer = getattr(self, key)
        if type(layer) is Chain:
            return layer._arguments()["layers"]
        # A layer that replaced another goes by the name of the place it took.
        return {**encode(layer), "name": None if key == unnamed else key}

    def _arguments(self, *other_keys: str) -> dict[str, Any]:
        if strays := [name for name, _ in members(self) if name not in (*self._keys, *other_keys)]:
            raise NotSaveableError(f"{', '.join(strays)} was assigned to the net, not added")
        layers = [self._described(key, str(place)) for place, key in enumerate(self._keys)]
        return {"layers": layers, "name": self.name}


def _as_layer(branch: Branch) -> Any:
    return Chain(branch) if isinstance(branch, list | tuple) else branch


@saveable
class Residual(Chain):
    """``y = activation(layers(x) + shortcut(x))``. The two terms must have the same shape.

    Args:
        layers: A layer, or several that are applied one after another. They are named and indexed
            as in a FeedForwardNet.
        shortcut: A layer or a list of them. By default it is ``x`` itself. It is the attribute of
            its own name, or else "shortcut".
        activation: A layer, by default none. It is the attribute of its own name, or else
            "activation".

    Example:
        >>> block = layer.Residual(
        ...     [layer.Conv2d(16, 3, stride=2, padding=1), layer.BatchNorm2d()],
        ...     shortcut=layer.Conv2d(16, 1, stride=2),
        ...     activation=layer.ReLU(),
        ... )
        >>> block(tensor.randn((2, 8, 32, 32))).shape
        (2, 16, 16, 16)
    """

    def __init__(
        self,
        layers: Branch,
        *,
        shortcut: Branch | None = None,
        activation: Layer | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__([layers] if isinstance(layers, Layer) else layers, name=name)
        self._shortcut_key = self._activation_key = ""
        if shortcut is not None:
            self._shortcut_key = self._adopt(_as_layer(shortcut), "shortcut")
        if activation is not None:
            self._activation_key = self._adopt(activation, "activation")

    def forward(self, x: Tensor) -> Any:
        y = super().forward(x)
        passed = getattr(self, self._shortcut_key)(x) if self._shortcut_key else x
        self._require_tensors(y, passed)
        if y.shape != passed.shape:
            raise ValueError(
                f"{self._title}: the layers give shape {y.shape}, but the shortcut gives "
                f"{passed.shape}; pass a shortcut that makes them equal"
            )
        y = y + passed
        return getattr(self, self._activation_key)(y) if self._activation_key else y

    def _arguments(self, *other_keys: str) -> dict[str, Any]:
        keys = {"shortcut": self._shortcut_key, "activation": self._activation_key}
        described = {role: self._described(key, role) for role, key in keys.items() if key}
        return super()._arguments(*keys.values()) | described


@saveable
class Concatenate(Chain):
    """Gives its input to each of `branches`, and joins their outputs along `axis`.

    Args:
        branches: Each is a layer or a list of them. They are named and indexed as in a
            FeedForwardNet.
        axis: The one axis in which the outputs may differ. The default is that of the channels.

    Example:
        >>> narrow, wide = layer.Conv2d(4, 1), [layer.Conv2d(6, 3, padding=1), layer.ReLU()]
        >>> layer.Concatenate([narrow, wide])(tensor.randn((2, 3, 8, 8))).shape
        (2, 10, 8, 8)
    """

    def __init__(
        self, branches: Iterable[Branch], axis: int = 1, *, name: str | None = None
    ) -> None:
        super().__init__(map(_as_layer, branches), name=name)
        self.axis = validate.integer(self._title, "axis", axis, minimum=None)

    def forward(self, x: Any) -> Tensor:
        return tensor.concatenate([branch(x) for branch in self], self.axis)

    def _arguments(self, *other_keys: str) -> dict[str, Any]:
        branches = super()._arguments()["layers"]
        return {"branches": branches, "axis": self.axis, "name": self.name}
