from collections.abc import Callable
from typing import Any

from cysinga._core import Block, Device, Tensor
from cysinga._graph.gradients import GradientUse
from cysinga._graph.guards import Guards
from cysinga._graph.nodes import Buffer, BufferView, Node

class Plan:
    device: Device
    arena_size: int
    nodes: list[Node]
    def __init__(
        self,
        device: Device,
        program: Any,
        arena_size: int,
        buffers: list[Buffer],
        nodes: list[Node],
        kept: dict[Buffer, int],
    ) -> None: ...

class Recording:
    plan: Plan
    preparation: Plan | None
    def __init__(
        self,
        plan: Plan,
        preparation: Plan | None,
        arguments: list[Buffer],
        gradients: list[GradientUse],
        results: list[BufferView],
        signatures: dict[Block, int],
        written: set[Buffer],
    ) -> None: ...
    def replay(self, arguments: list[Tensor]) -> list[Tensor]: ...

class RecordingCache:
    function: Callable[..., Any]
    hits: int
    def __init__(self, function: Callable[..., Any], capacity: int) -> None: ...
    def __call__(self, *arguments: Any) -> Any: ...
    def remember(
        self,
        key: object,
        owners: list[Callable[[], object]],
        guards: Guards,
        recording: Recording | None,
        template: Any,
    ) -> None: ...

def placeholder(argument: Tensor) -> Tensor: ...
def adopt(argument: Tensor, used: Tensor, block: Block) -> None: ...
def set_enabled(wanted: bool) -> None: ...
def release_arena() -> None: ...
def forget_recordings() -> None: ...
def use_precision(name: str) -> None: ...
