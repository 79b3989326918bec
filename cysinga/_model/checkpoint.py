"""A model file that also holds all that `fit` needs to carry on, bit for bit."""

import json
import os
import tempfile
from collections.abc import Callable, Mapping
from numbers import Real
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from cysinga import tensor
from cysinga._core import host_device
from cysinga._io.config import encode
from cysinga._io.state import add_prefix, checked_state, under_prefix
from cysinga._model import fileformat, run_record, settings
from cysinga._model.state import EpochProgress, TrainState
from cysinga._ops.random import random_state
from cysinga._utils.files import check_writable
from cysinga.data._encodings import Columns
from cysinga.device import Device
from cysinga.opt import DistOpt
from cysinga.opt._schedules import Schedule
from cysinga.tensor import Tensor

_T = TypeVar("_T")
_Check = Callable[[Mapping[str, Tensor]], None]
_Saved = tuple[dict[str, Any], dict[str, Tensor]]  # the record of the run, and its tensors
_EXTRA_PARAMETERS, _RESIDUALS = "outside/", "remainder/"  # as the file names them


class Checkpoint:
    """The file of one run. Among several ranks, only rank 0 touches it.

    Attributes:
        position: What the file holds, such as "epoch 3", or None while there is no file.
    """

    def __init__(self, path: str | os.PathLike[str], state: TrainState, *, resume: bool) -> None:
        self.path, self._state = os.fspath(path), state
        self.position: str | None = None
        self._on_root(lambda: check_writable(self.path))
        if self._on_root(lambda: os.path.exists(self.path)) and not resume:
            raise FileExistsError(
                f"{self.path}: it holds an earlier run; pass resume=True to continue that, or "
                "choose another path, or delete it"
            )
        self._undrawn = run_record.shared_generators()
        state.model._description()  # what cannot be saved should not cost an epoch
        self._data = settings.of_data(state)
        self._at_start = self._settings()

    def _on_root(self, action: Callable[[], _T]) -> _T:
        group = self._state.group
        return action() if group is None else group.broadcast_from_root("the checkpoint", action)

    def write(self, require_finite: _Check) -> None:
        self._on_root(lambda: self._write(require_finite))
        self.position = self._position()

    def _position(self) -> str:
        epoch, progress = self._state.optimizer.epoch, self._state.progress
        return f"step {progress.steps} of epoch {epoch + 1}" if progress else f"epoch {epoch}"

    def generators(self) -> dict[str, Any]:
        """The states of all that may decide the order of the batches, as plain data."""
        own = {name: random_state(device).tolist() for name, device in self._devices().items()}
        return own | run_record.shared_generators()

    def set_generators(self, states: Mapping[str, Any]) -> None:
        for name, device in self._devices().items():
            if name in states:  # in place, for the recordings that use it
                random_state(device).set_value(tensor.from_numpy(np.int64(states[name]), device))
        run_record.set_shared_generators(states)

    def _write(self, require_finite: _Check) -> None:
        state = self._state
        if self.position is None and os.path.exists(self.path):
            raise FileExistsError(f"{self.path}: another run has written it since this one began")
        weights = state.model._named_tensors("fit")
        extras = add_prefix("optimizer/", state.optimizer._named_state())
        extras |= add_prefix(_EXTRA_PARAMETERS, self._extra_parameters())
        extras |= add_prefix(_RESIDUALS, state.residuals)
        require_finite(weights | extras)
        extras |= {
            f"random/{name}": device._random_state
            for name, device in self._devices().items()
            if device._random_state is not None
        }
        plain_states = []
        for index, callback in enumerate(state.stateful_callbacks):
            saved = callback.state_dict()
            tensors = {key: value for key, value in saved.items() if isinstance(value, Tensor)}
            extras |= add_prefix(f"callback{index}/", tensors)
            plain_states.append({key: value for key, value in saved.items() if key not in tensors})
        shared = run_record.shared_generators().items()
        record = {
            "history": state.history,
            "stopped": state.stopped,
            "settings_at_start": self._at_start,
            "settings": self._settings(),
            "callbacks": plain_states,
            "generators": {name: it for name, it in shared if it != self._undrawn.get(name)},
        }
        version = fileformat.CHECKPOINT_VERSION
        if state.progress is not None:
            record["progress"], version = vars(state.progress), fileformat.MID_EPOCH_VERSION
        # As text of its own, since a metric may be NaN, which the description's JSON cannot hold.
        text = json.dumps(record, default=_as_number)
        description = state.model._description() | {"checkpoint": text, "format_version": version}
        fileformat.write(self.path, weights, description, extras)

    def restore_training(self, epochs: int) -> _Saved | None:
        """The first half of resuming. Returns the arguments of the second, if there is a file."""
        if not self._on_root(lambda: os.path.exists(self.path)):
            return None
        if self._state.group is None:
            return self._restore_from(self.path, epochs)
        with tempfile.TemporaryDirectory(prefix="cysinga-") as folder:
            copy = Path(folder, "checkpoint")
            copy.write_bytes(self._on_root(Path(self.path).read_bytes))
            return self._restore_from(str(copy), epochs)

    def _restore_from(self, path: str, epochs: int) -> _Saved:
        state = self._state
        with fileformat.opened(path, shown_as=self.path) as contents:
            record = run_record.read(contents)
            with run_record.as_damage():
                self._keep_older_scaling(contents)
                self._require_same_run(record, epochs)
                self._restore(contents, record)
            extras = {
                name: tensor.from_numpy(np.asarray(value), state.model._input_device())
                for name, value in contents.extras.items()
                if not name.startswith("optimizer/")
            }
        if state.group is not None and isinstance(state.optimizer, DistOpt):
            state.optimizer._sync_if_changed()
            state.optimizer._split_residuals(under_prefix(_RESIDUALS, extras))
        return record, extras

    def restore_callbacks_and_rng(self, record: dict[str, Any], extras: dict[str, Tensor]) -> None:
        """The second half, for when the callbacks have started."""
        callbacks = self._state.stateful_callbacks
        with fileformat.naming(self.path), run_record.as_damage():
            if len(callbacks) != len(record["callbacks"]):
                raise ValueError(run_record.DAMAGED)
            for index, plain in enumerate(record["callbacks"]):
                callbacks[index].load_state_dict(plain | under_prefix(f"callback{index}/", extras))
        # A file cannot repeat every change that a callback made, such as a new kind of layer.
        if problems := settings.unmatched(self._settings(), record["settings"]):
            raise ValueError(
                f"{self.path}: settings changed during the run; make them as they were when it "
                f"stopped, and pass that again: {'; '.join(problems)}"
            )
        # Last, since building layers draws random numbers, and callbacks may.
        own = {name: it.tolist() for name, it in under_prefix("random/", extras).items()}
        drawn = record.get("generators", {})
        self.set_generators(own | drawn)
        self._undrawn = {name: it for name, it in self._undrawn.items() if name not in drawn}

    def _keep_older_scaling(self, contents: fileformat.Contents) -> None:
        """Older releases gave a table's constant columns a scale of 1, where it is now 0."""
        model = self._state.model
        if isinstance(columns := model.preprocessing, Columns) and columns.scale is not None:
            older = columns.replace(scale=np.where(columns.scale, columns.scale, 1))
            if encode(columns) != encode(older) == (contents.description or {})["preprocessing"]:
                model.preprocessing = older
                self._at_start = self._settings()

    def _require_same_run(self, record: Mapping[str, Any], epochs: int) -> None:
        first, latest, given = record["settings_at_start"], record["settings"], self._at_start
        problems, lr = settings.conflicts(first, latest, given), self._state.optimizer.lr
        if callable(lr) and not isinstance(lr, Schedule):
            seems_same = first.get("lr") == latest.get("lr") == given["lr"]
            if seems_same and any(lr(row["epoch"] - 1) != row["lr"] for row in record["history"]):
                problems.append("the function for lr gives other rates than it did")
        if problems:
            raise ValueError(
                f"it cannot be resumed with other settings: {'; '.join(problems)}. To train on "
                "from its weights, use cysinga.load and another checkpoint"
            )
        done, is_mid_epoch = len(record["history"]), "progress" in record
        if done + is_mid_epoch > epochs:
            part = " and part of the next" * is_mid_epoch
            raise ValueError(f"it holds {done} epochs{part}, more than the {epochs} asked for")

    def _restore(self, contents: fileformat.Contents, record: Mapping[str, Any]) -> None:
        state, latest = self._state, record["settings"]
        state.model.load_state_dict(contents.weights)
        settings.restore(state, self._at_start, latest)
        state.optimizer.load_state_dict(under_prefix("optimizer/", contents.extras))
        targets = self._extra_parameters()
        for name, value in checked_state(
            under_prefix(_EXTRA_PARAMETERS, contents.extras), targets
        ).items():
            targets[name].set_value(value)
        state.history[:], state.stopped = record["history"], record["stopped"]
        state.progress = EpochProgress(**record["progress"]) if "progress" in record else None
        self.position, self._at_start = self._position(), record["settings_at_start"]

    def _settings(self) -> dict[str, Any]:
        return settings.of_training(self._state) | self._data

    def _extra_parameters(self) -> dict[str, Tensor]:
        """What the optimizer trains besides the model, such as a weight of the loss."""
        inside = set(self._state.model._cached_tree().parameters)
        trained = enumerate(self._state.optimizer._parameters())
        return {str(index): parameter for index, parameter in trained if parameter not in inside}

    def _devices(self) -> dict[str, Device]:
        """Those that draw for this run. A GPU goes by its role, as its number may change."""
        host, device = host_device(), self._state.model._input_device()
        return {"host": host} if device is host else {"host": host, "device": device}


def _as_number(value: object) -> object:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Real):
        return float(value)
    raise TypeError(
        f"fit: a checkpoint cannot hold the {type(value).__name__} in the history or in a "
        "callback's state_dict"
    )
