from collections.abc import Callable, Iterator
from typing import Any

from cysinga._core import Block, Device, Tensor
from cysinga._graph.snapshot import Snapshot
from cysinga._graph.steps import Buffer, Place, Step

class Plan:
    arena_size: int
    steps: list[Step]
    def __init__(
        self,
        device: Device,
        program: Any,
        arena_size: int,
        buffers: list[Buffer],
        steps: list[Step],
    ) -> None: ...

class Recording:
    plan: Plan
    preparation: Plan | None
    def __init__(
        self,
        snapshot: Snapshot,
        plan: Plan,
        preparation: Plan | None,
        arguments: list[Buffer],
        gradients: list[tuple[Tensor, bool, Place | None, Place | None]],
        results: list[Place],
        signatures: dict[Block, int],
        written: set[Buffer],
    ) -> None: ...
    def applies(self) -> bool: ...
    def can_take(self, arguments: list[Tensor]) -> bool: ...
    def replay(self, arguments: list[Tensor]) -> list[Tensor]: ...

def stand_in(argument: Tensor) -> Tensor: ...
def describe(value: object, tensors: list[Tensor]) -> Any: ...
def map_leaves(function: Callable[[Any], Any], value: Any) -> Any: ...
def rebuild(template: Any, tensors: Iterator[Tensor]) -> Any: ...
