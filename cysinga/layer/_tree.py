"""Finding the layers, parameters and buffers among a layer's attributes."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Iterator
from operator import is_
from typing import Any, ClassVar

from cysinga.layer._parameter import Buffer, Parameter
from cysinga.tensor import Tensor


class Node:
    """An object whose attributes are searched. Any change to them makes every TreeCache stale."""

    _last_edit: ClassVar[list[object]] = [object()]  # a token, so that no update can be lost

    def __setattr__(self, name: str, value: Any) -> None:
        old = self.__dict__.get(name)
        if isinstance(old, Parameter) and not isinstance(value, Parameter | None):
            raise TypeError(
                f"{type(self).__name__}: {name} is a Parameter, and a {type(value).__name__} in "
                f"its place would not be trained; assign a Parameter, or write to {name}[...]"
            )
        if isinstance(old, Buffer) and not isinstance(value, Buffer | Parameter | None):
            value = Buffer(value)
        super().__setattr__(name, value)
        if name != "training" and value is not old:
            self._last_edit[0] = object()

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        self._last_edit[0] = object()


def members(node: Node, containers: list[Any] | None = None) -> Iterator[tuple[str, Any]]:
    """The node's own sub-layers, parameters and buffers, by dotted name.

    The lists and dicts that were searched are appended to `containers`.
    """
    for name, value in list(vars(node).items()):
        yield from _search(name, value, containers)


def _search(name: str, value: object, containers: list[Any] | None) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Node | Parameter | Buffer):
        yield name, value
    elif isinstance(value, list | tuple | dict | deque) and not _is_plain_data(_contents(value)):
        if containers is not None and not isinstance(value, tuple):
            containers.append(value)
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _search(f"{name}.{key}", item, containers)
    elif isinstance(value, set | frozenset) and any(isinstance(x, Node | Parameter) for x in value):
        raise TypeError(f"Layer: {name} is a set, which gives its layers no names; use a list")


def _contents(container: Collection[Any]) -> Collection[Any]:
    return container.values() if isinstance(container, dict) else container


def _is_plain_data(items: Collection[Any]) -> bool:
    """A vocabulary or a shape, which is not worth watching for new layers."""
    return len(items) > 0 and all(isinstance(item, str | int | float) for item in items)


def walk(
    node: Node, containers: list[Any] | None = None, prefix: str = "", above: tuple[Node, ...] = ()
) -> Iterator[tuple[str, Any]]:
    """Everything below `node`, in order. What is shared comes once under each of its names."""
    above = (*above, node)
    for name, member in members(node, containers):
        if not isinstance(member, Node):
            yield prefix + name, member
        elif not any(member is owner for owner in above):  # a layer may refer back to its owner
            yield prefix + name, member
            yield from walk(member, containers, f"{prefix}{name}.", above)


class TreeCache:
    """The result of one walk, for code that needs it at every step. Each thing is listed once."""

    def __init__(self, root: Node) -> None:
        self._edit = Node._last_edit[0]
        containers: list[Any] = []
        found = list({id(member): member for _, member in walk(root, containers)}.values())
        self.layers: list[Any] = [member for member in found if isinstance(member, Node)]
        self.tensors: list[Tensor] = [member for member in found if not isinstance(member, Node)]
        self.parameters = [member for member in found if isinstance(member, Parameter)]
        self._watched = [(container, tuple(_contents(container))) for container in containers]

    def is_current(self) -> bool:
        """Whether no attribute of any layer, and no list of layers, has changed since the walk."""
        for container, seen in self._watched:
            if len(container) != len(seen) or not all(map(is_, _contents(container), seen)):
                return False
        return self._edit is Node._last_edit[0]
