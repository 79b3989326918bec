"""The arguments that a step gets while it is recorded, and passing on what it does to them."""

from collections.abc import Iterator
from typing import Any

from cysinga._core import Tensor
from cysinga._engine.pytree import describe, tree_map
from cysinga._graph.recording import adopt, placeholder


class Placeholders:
    """A copy of the arguments, whose tensors have the same elements under Blocks of their own.

    So the recorder can tell an argument from the same tensor reached in another way.
    """

    def __init__(self, arguments: tuple[Any, ...], tensors: list[Tensor]) -> None:
        self.tensors = [placeholder(tensor) for tensor in tensors]
        by_id = dict(zip(map(id, tensors), self.tensors, strict=True))
        self.arguments = tree_map(lambda leaf: by_id.get(id(leaf), leaf), arguments)
        self._blocks = [tensor._memory for tensor in self.tensors]
        self._outline = describe(self.arguments, [])
        self._pairs = list(zip(self.tensors, tensors, strict=True))
        self._containers = list(
            zip(_containers(self.arguments), _containers(arguments), strict=True)
        )

    def are_changed(self) -> bool:
        """Whether the step did more to them than to write elements."""
        tensors: list[Tensor] = []
        outline = describe(self.arguments, tensors)
        return outline != self._outline or [*map(id, tensors)] != [*map(id, self.tensors)]

    def pass_on(self, result: Any = None) -> Any:
        """Do to the real arguments what the step did to these. Returns `result` in their terms."""
        real = {id(copy): original for copy, original in self._pairs + self._containers}
        if self.are_changed():
            for copy, original in self._containers:
                if type(copy) is list:
                    original[:] = [real.get(id(part), part) for part in copy]
                else:
                    original.clear()
                    original.update({key: real.get(id(part), part) for key, part in copy.items()})
        for (used, tensor), block in zip(self._pairs, self._blocks, strict=True):
            adopt(tensor, used, block)
        return real.get(id(result), result)


def _containers(value: Any) -> Iterator[Any]:
    if type(value) in (list, dict):
        yield value
    if type(value) in (list, dict) or isinstance(value, tuple):
        for part in value.values() if type(value) is dict else value:
            yield from _containers(part)
