"""A function that records its calls and replays them."""

import itertools
import os
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from cysinga._autograd import is_grad_enabled
from cysinga._core import Tensor, host_device, observer
from cysinga._graph.compiler import compile_recording
from cysinga._graph.observer import observed_by
from cysinga._graph.recorder import Recorder
from cysinga._graph.recording import Recording, describe, map_leaves, rebuild, stand_in
from cysinga._graph.snapshot import Snapshot

MOST_RECORDINGS = 12
# Recording costs several eager calls, so it is paid for out of a credit that replays earn back.
REPLAY_CREDIT, EAGER_CREDIT = 1 / 8, 1 / 256

enabled = os.environ.get("CYSINGA_GRAPH") != "0"
settings_changes = 0  # counts the changes that make a device choose other kernels

_PLACEHOLDER = Tensor()
_PLAIN_RESULTS = (type(None), bool, int, float, str, Tensor)


class EagerWarning(UserWarning):
    """A step that was meant to be replayed is running eagerly: correctly, but more slowly."""


class Entry(NamedTuple):
    key: object
    recording: Recording | None  # None for a call that has to run eagerly
    template: Any  # of the result
    arguments: Any  # keeps alive the objects that the key names by identity


class Replayer:
    def __init__(self, function: Callable[..., Any], name: str, origin: object = None) -> None:
        """`origin` is the function that the user asked to have replayed. If they did not ask, only
        the library's own code is recorded, and running eagerly is no cause for a warning."""
        self._function, self._name, self._origin = function, name, origin
        self._entries: list[Entry] = []  # the most recently used first
        self._credit: float = MOST_RECORDINGS
        self._warned = False

    def __call__(self, *arguments: Any) -> Any:
        if not enabled or isinstance(observer(), Recorder):
            return self._function(*arguments)
        tensors: list[Tensor] = []
        key = describe(arguments, tensors), is_grad_enabled(), settings_changes
        entries = self._entries
        for entry in entries:
            recording = entry.recording
            if entry.key != key or (recording is not None and not recording.applies()):
                continue
            if entry is not entries[0]:
                self._entries = [entry, *(other for other in entries if other is not entry)]
            if recording is None or not recording.can_take(tensors):
                return self._function(*arguments)
            if self._credit < MOST_RECORDINGS:
                self._credit += REPLAY_CREDIT
            return rebuild(entry.template, iter(recording.replay(tensors)))
        if self._credit >= 1:
            self._credit -= 1
            return self._record(key, arguments, tensors)
        self._credit += EAGER_CREDIT
        self._warn("keeps changing its shapes, or changes Python state that it depends on")
        return self._function(*arguments)

    def _record(self, key: object, arguments: tuple[Any, ...], tensors: list[Tensor]) -> Any:
        snapshot = Snapshot()
        for root in (self._origin, *_leaves(arguments)):
            snapshot.add(root)
        kept = rebuild(arguments, itertools.repeat(_PLACEHOLDER))
        if snapshot.has_users_code and self._origin is None:
            self._remember(Entry(key, None, None, kept))
            return self._function(*arguments)
        recorder = Recorder(snapshot)
        stand_ins = [stand_in(tensor) for tensor in tensors]
        given = [recorder.give(tensor) for tensor in stand_ins]
        try:
            with observed_by(recorder):
                result = self._function(*rebuild(arguments, iter(stand_ins)))
                if not recorder.obstacle and (obstacle := _obstacle(recorder, result, tensors)):
                    recorder.cannot_replay(obstacle)
        except BaseException:
            recorder.run_eagerly()
            raise
        finally:
            for tensor, used in zip(tensors, stand_ins, strict=True):
                tensor._memory._version += used._memory._version
        if recorder.obstacle:
            self._remember(Entry(key, None, None, kept))
            self._warn(recorder.obstacle)
            return result

        places = [recorder.place_of(leaf) for leaf in _leaves(result) if isinstance(leaf, Tensor)]
        template = map_leaves(lambda x: _PLACEHOLDER if isinstance(x, Tensor) else x, result)
        del result
        device = tensors[0].device if tensors else host_device()
        recording, lasting = compile_recording(recorder, given, places, device)
        device.empty_cache()  # the pool now holds a block for every value of the step
        if lasting:
            self._remember(Entry(key, recording, template, kept))
        return rebuild(template, iter(recording.replay(tensors)))

    def _remember(self, entry: Entry) -> None:
        self._entries = [entry, *self._entries[: MOST_RECORDINGS - 1]]

    def _warn(self, reason: str) -> None:
        if self._origin is not None and not self._warned:
            self._warned = True
            warnings.warn(f"{self._name} runs eagerly, because it {reason}", EagerWarning, 4)


def _leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, value)
    return found


def _obstacle(recorder: Recorder, result: Any, arguments: list[Tensor]) -> str:
    for leaf in _leaves(result):
        if not isinstance(leaf, _PLAIN_RESULTS):
            return f"returns a {type(leaf).__name__}"
        if isinstance(leaf, Tensor) and leaf._has_history and not recorder.went_backward:
            return "returns a result that backward has yet to be called on; use no_grad"
    written = {buffer for step in recorder.steps for buffer in step.written()}
    blocks = [argument._memory for argument in arguments]
    writes_argument = any(buffer.role == "given" for buffer in written)
    for block in blocks:
        other = recorder.buffers.get(block)
        if other in written or (writes_argument and (other or blocks.count(block) > 1)):
            return "changes memory that it also gets as an argument"
    return ""
