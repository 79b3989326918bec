"""A model file that also holds all that `fit` needs to carry on, bit for bit."""

from __future__ import annotations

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
from cysinga._io.state import checked_state
from cysinga._model import fileformat, run_record, settings, together
from cysinga._model.fitting import Run
from cysinga._utils.files import check_writable
from cysinga.device import Device
from cysinga.opt import DistOpt
from cysinga.opt._schedules import Schedule
from cysinga.tensor import Tensor

_T = TypeVar("_T")


class Checkpoint:
    """The file of one run. Among several ranks, only rank 0 touches it.

    Attributes:
        epoch: The last epoch that the file holds, or None while there is no file.
    """

    def __init__(self, path: str | os.PathLike[str], run: Run, *, resume: bool) -> None:
        self.path, self._run = os.fspath(path), run
        self.epoch: int | None = None
        self._on_root(lambda: check_writable(self.path))
        if self._on_root(lambda: os.path.exists(self.path)) and not resume:
            raise FileExistsError(
                f"{self.path}: it holds an earlier run; pass resume=True to continue that, or "
                "choose another path, or delete it"
            )
        self._undrawn = run_record.shared_generators()
        run.model._description()  # what cannot be saved should not cost an epoch
        self._data = settings.of_data(run)
        self._at_start = self._settings()

    def _on_root(self, action: Callable[[], _T]) -> _T:
        group = self._run.group
        return action() if group is None else group.broadcast_from_root("the checkpoint", action)

    def write(self) -> None:
        self._on_root(self._write)
        self.epoch = self._run.optimizer.epoch

    def _write(self) -> None:
        run = self._run
        if self.epoch is None and os.path.exists(self.path):
            raise FileExistsError(f"{self.path}: another run has written it since this one began")
        weights = run.model._named_tensors("fit")
        extras = _prefixed("optimizer", run.optimizer._named_state())
        extras |= _prefixed("outside", self._extra_parameters())
        extras |= _prefixed("remainder", run.residuals)
        run.require_finite(weights | extras)
        extras |= {
            f"random/{name}": device._random_state
            for name, device in self._devices().items()
            if device._random_state is not None
        }
        plain_states = []
        for index, callback in enumerate(settings.stateful_callbacks(run)):
            state = callback.state_dict()
            tensors = {key: value for key, value in state.items() if isinstance(value, Tensor)}
            extras |= _prefixed(f"callback{index}", tensors)
            plain_states.append({key: value for key, value in state.items() if key not in tensors})
        progress = {
            "history": run.history,
            "stopped": run.stopped,
            "settings_at_start": self._at_start,
            "settings": self._settings(),
            "callbacks": plain_states,
            "generators": {
                name: state
                for name, state in run_record.shared_generators().items()
                if state != self._undrawn.get(name)
            },
        }
        # As text of its own, since a metric may be NaN, which the description's JSON cannot hold.
        description = run.model._description() | {
            "checkpoint": json.dumps(progress, default=_as_number)
        }
        fileformat.write(self.path, weights, description, extras)

    def resume(self, epochs: int) -> bool:
        """Put the run where the file left off, if there is a file."""
        if not self._on_root(lambda: os.path.exists(self.path)):
            return False
        if self._run.group is None:
            self._resume_from(self.path, epochs)
            return True
        with tempfile.NamedTemporaryFile(prefix="cysinga-") as copy:
            copy.write(self._on_root(Path(self.path).read_bytes))
            copy.flush()
            try:
                self._resume_from(copy.name, epochs)
            except ValueError as error:
                raise ValueError(str(error).replace(copy.name, self.path)) from None
        return True

    def _resume_from(self, path: str, epochs: int) -> None:
        with fileformat.opened(path) as contents:
            progress = run_record.read(contents)
            with run_record.as_damage():
                self._require_same_run(progress, epochs)
                self._restore(contents, progress)
            extras = {
                name: tensor.from_numpy(np.asarray(value), self._run.model._input_device())
                for name, value in contents.extras.items()
                if not name.startswith("optimizer/")
            }
        if self._run.ddp is not None and isinstance(optimizer := self._run.optimizer, DistOpt):
            optimizer._sync_if_changed()
            together.split_residuals(self._run.ddp, optimizer, _under("remainder", extras))
        self._run.start_callbacks()
        callbacks = settings.stateful_callbacks(self._run)
        with fileformat.naming(path), run_record.as_damage():
            if len(callbacks) != len(progress["callbacks"]):
                raise ValueError(run_record.DAMAGED)
            for index, plain in enumerate(progress["callbacks"]):
                callbacks[index].load_state_dict(plain | _under(f"callback{index}", extras))
        self._require_caught_up(progress["settings"])
        # Last, since building layers draws random numbers, and callbacks may.
        for name, device in self._devices().items():
            if (state := extras.get(f"random/{name}")) is not None:
                if device._random_state is None:
                    device._random_state = state.clone(device)
                else:  # in place, for the recordings that use it
                    device._random_state.set_value(state.clone(device))
        drawn = progress.get("generators", {})
        run_record.set_shared_generators(drawn)
        self._undrawn = {name: it for name, it in self._undrawn.items() if name not in drawn}

    def _require_same_run(self, progress: Mapping[str, Any], epochs: int) -> None:
        """Callbacks may change settings, so those at the start and the latest are both right."""
        first, latest, given = progress["settings_at_start"], progress["settings"], self._at_start
        problems = [
            settings.difference(name, first.get(name), given.get(name))
            for name in first | given
            if given.get(name) not in (first.get(name), latest.get(name))
            and (name in first or name.startswith("layer "))  # not one of a later release
            and not (name in ("frozen", "untrained") and not given[name])
            and (name in given or not name.startswith("parameter "))  # its size is not known yet
        ]
        lr = self._run.optimizer.lr
        is_function = callable(lr) and not isinstance(lr, Schedule)
        if is_function and first.get("lr") == latest.get("lr") == given["lr"]:
            assert callable(lr)
            if any(lr(record["epoch"] - 1) != record["lr"] for record in progress["history"]):
                problems.append("the function for lr gives other rates than it did")
        if problems:
            raise ValueError(
                f"it cannot be resumed with other settings: {'; '.join(problems)}. To train on "
                "from its weights, use cysinga.load and another checkpoint"
            )
        if len(progress["history"]) > epochs:
            raise ValueError(
                f"it holds {len(progress['history'])} epochs, more than the {epochs} asked for"
            )

    def _require_caught_up(self, latest: Mapping[str, Any]) -> None:
        """A file cannot repeat every change that a callback made, such as a new kind of layer."""
        if problems := settings.unmatched(self._settings(), latest):
            raise ValueError(
                f"{self.path}: settings changed during the run; make them as they were when it "
                f"stopped, and pass that again: {'; '.join(problems)}"
            )

    def _restore(self, contents: fileformat.Contents, progress: Mapping[str, Any]) -> None:
        run, latest = self._run, progress["settings"]
        run.model.load_state_dict(contents.weights)
        settings.restore(run, self._at_start, latest)
        run.optimizer.load_state_dict(_under("optimizer", contents.extras))
        extra_parameters = self._extra_parameters()
        for name, value in checked_state(
            _under("outside", contents.extras), extra_parameters
        ).items():
            extra_parameters[name].set_value(value)
        run.history[:], run.stopped = progress["history"], progress["stopped"]
        self.epoch, self._at_start = run.optimizer.epoch, progress["settings_at_start"]

    def _settings(self) -> dict[str, Any]:
        return settings.of_training(self._run) | self._data

    def _extra_parameters(self) -> dict[str, Tensor]:
        """What the optimizer trains besides the model, such as a weight of the loss."""
        inside = set(self._run.model._live_parameters())
        trained = enumerate(self._run.optimizer._parameters())
        return {str(index): parameter for index, parameter in trained if parameter not in inside}

    def _devices(self) -> dict[str, Device]:
        """Those that draw for this run. A GPU goes by its role, as its number may change."""
        host, device = host_device(), self._run.model._input_device()
        return {"host": host} if device is host else {"host": host, "device": device}


def _prefixed(part: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{part}/{name}": value for name, value in tensors.items()}


def _under(part: str, entries: Mapping[str, Any]) -> dict[str, Any]:
    prefix = f"{part}/"
    return {n.removeprefix(prefix): value for n, value in entries.items() if n.startswith(prefix)}


def _as_number(value: object) -> object:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Real):
        return float(value)
    raise TypeError(
        f"fit: a checkpoint cannot hold the {type(value).__name__} in the history or in a "
        "callback's state_dict"
    )
