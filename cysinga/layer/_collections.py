"""A list and a dict of layers that are layers themselves, and so can be frozen, moved or saved."""

from collections.abc import Iterable, Iterator, Mapping, MutableMapping, MutableSequence
from typing import Any, overload

from cysinga.layer._base import Layer


def checked_layer(owner: Layer, layer: Layer) -> Layer:
    if not isinstance(layer, Layer):
        raise TypeError(f"{owner._title}: expected a layer, not {layer!r}")
    return layer


class ModuleList(Layer, MutableSequence[Any]):
    """A list of layers, with no `forward`. Their parameters have the names that a plain list gives.

    Example:
        >>> blocks = layer.ModuleList(layer.Linear(4, 4, bias=False) for _ in range(2))
        >>> list(blocks.freeze().state_dict())
        ['0.weight', '1.weight']
    """

    def __init__(self, layers: Iterable[Layer] = (), *, name: str | None = None) -> None:
        super().__init__(name=name)
        self._length = 0
        self._hold(list(layers))

    def _hold(self, layers: list[Layer]) -> None:
        layers = [checked_layer(self, layer) for layer in layers]
        for place in range(self._length):
            delattr(self, str(place))
        for place, layer in enumerate(layers):
            setattr(self, str(place), layer)
        self._length = len(layers)

    def insert(self, index: int, value: Layer) -> None:
        """Put a layer before `index`."""
        self[index:index] = [value]

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return (getattr(self, str(place)) for place in range(self._length))

    @overload
    def __getitem__(self, index: int) -> Any: ...
    @overload
    def __getitem__(self, index: slice) -> "ModuleList": ...
    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return ModuleList(list(self)[index])
        if not -len(self) <= index < len(self):
            raise IndexError(f"{self._title}: there is no layer {index} among {len(self)}")
        return getattr(self, str(index % len(self)))

    def __setitem__(self, index: Any, value: Any) -> None:
        layers = list(self)
        layers[index] = value
        self._hold(layers)

    def __delitem__(self, index: int | slice) -> None:
        layers = list(self)
        del layers[index]
        self._hold(layers)


class ModuleDict(Layer, MutableMapping[str, Any]):
    """A dict of layers, with no `forward`. Each is also the attribute of its key.

    Example:
        >>> heads = layer.ModuleDict({"age": layer.Linear(4, 1, bias=False)})
        >>> heads.age is heads["age"], list(heads.state_dict())
        (True, ['age.weight'])
    """

    __hash__, __eq__ = Layer.__hash__, Layer.__eq__

    def __init__(
        self,
        layers: Mapping[str, Layer] | Iterable[tuple[str, Layer]] = (),
        *,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self.update(layers)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __iter__(self) -> Iterator[str]:
        return iter([key for key, value in vars(self).items() if isinstance(value, Layer)])

    def __getitem__(self, key: str) -> Any:
        if not isinstance(found := vars(self).get(key), Layer):
            raise KeyError(key)
        return found

    def __setitem__(self, key: str, value: Layer) -> None:
        if not isinstance(key, str) or "." in key or hasattr(type(self), key):
            raise ValueError(f"{self._title}: {key!r} cannot be the name of a layer in it")
        setattr(self, key, checked_layer(self, value))

    def __delitem__(self, key: str) -> None:
        self[key]  # raises if it is not a layer's
        delattr(self, key)
