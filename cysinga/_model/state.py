"""The state of one call of `fit`, which the trainer advances and a checkpoint keeps."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from cysinga._distributed.process_group import ProcessGroup
from cysinga._model.history import History
from cysinga._model.objective import Means, Objective
from cysinga.callback import Callback
from cysinga.data._streams import BatchSource
from cysinga.device import Device
from cysinga.layer._mode import ModeSwitch
from cysinga.layer._tree import TreeCache
from cysinga.opt import DistOpt, Optimizer
from cysinga.tensor import Tensor


class Trainable(Protocol):
    """What the trainer and its checkpoint use of a `Model`."""

    training: bool
    preprocessing: Any
    class_names: Any

    def train(self) -> object: ...
    def load_state_dict(self, state: Mapping[str, Any]) -> object: ...
    def _mode(self, *, training: bool) -> ModeSwitch: ...
    def _input_device(self) -> Device: ...
    def _cached_tree(self) -> TreeCache: ...
    def _named_members(self) -> list[tuple[str, Any]]: ...
    def _named_tensors(self, caller: str) -> dict[str, Tensor]: ...
    def _description(self) -> dict[str, Any]: ...
    def _require_trainable(self, caller: str) -> tuple[Optimizer, Objective]: ...
    def _train_batch(self, optimizer: Optimizer, objective: Objective, x: Any, y: Any) -> Means: ...
    def _evaluate(self, source: BatchSource, size: int, group: Any) -> dict[str, float]: ...


@dataclass
class EpochProgress:
    """An epoch that is under way, as plain data."""

    lr: float  # at its first step
    generators: dict[str, Any]  # as it began. They decide the order of its batches
    steps: int = 0
    seconds: float = 0.0
    totals: list[dict[str, Any]] = field(default_factory=list)  # of each rank


@dataclass
class TrainState:
    """A model, its data and how far training has got."""

    model: Trainable
    optimizer: Optimizer
    objective: Objective
    training: BatchSource
    validation: BatchSource | None
    batch_size: int
    shuffle: bool
    callbacks: list[Callback]
    history: History = field(default_factory=History)
    stopped: bool = False
    progress: EpochProgress | None = None
    residuals: dict[str, Tensor] = field(default_factory=dict)  # as of the last epoch's end

    @property
    def group(self) -> ProcessGroup | None:
        """The ranks that train the model, if there are several."""
        ddp = self.optimizer._ddp if isinstance(self.optimizer, DistOpt) else None
        return None if ddp is None else ddp.group

    @property
    def stateful_callbacks(self) -> list[Callback]:
        """The others can come and go when a run is resumed."""
        return [it for it in self.callbacks if type(it).state_dict is not Callback.state_dict]
