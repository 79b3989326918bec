"""Switching layers between training and evaluation for a while, where threads share them."""

from __future__ import annotations

import os
import threading
from typing import Any

_lock = threading.Lock()
_released = threading.Condition(_lock)
_active: list[ModeSwitch] = []  # of all threads


def _forget_other_threads() -> None:
    """In a forked child, they will never let go."""
    global _lock, _released
    _lock = threading.Lock()
    _released = threading.Condition(_lock)
    _active[:] = [it for it in _active if it.thread == threading.get_ident()]


os.register_at_fork(after_in_child=_forget_other_threads)


class ModeSwitch:
    """Sets the mode within a ``with`` block, and afterwards gives each layer its own back.

    It first waits while another thread uses the same model, or uses a layer that one of the two
    switches. With a `training` of None, it only waits.
    """

    __slots__ = ("_training", "is_awaited", "layers", "root", "switched", "thread")

    def __init__(self, root: Any, training: bool | None) -> None:
        self.root, self._training = root, training
        self.layers: list[Any] = root._layers()
        self.thread, self.is_awaited = threading.get_ident(), False

    def __enter__(self) -> None:
        training = self._training
        with _lock:
            while True:
                others = () if training is None else self.layers
                self.switched = [layer for layer in others if layer.training != training]
                rival = next(filter(self._must_wait_for, _active), None) if _active else None
                if rival is None:
                    break
                rival.is_awaited = True
                _released.wait()
            _active.append(self)
            for layer in self.switched:
                vars(layer)["training"] = training

    def __exit__(self, *_: object) -> None:
        with _lock:
            _active.remove(self)
            for layer in self.switched:
                vars(layer)["training"] = not self._training
            if self.is_awaited:
                _released.notify_all()

    def _must_wait_for(self, other: ModeSwitch) -> bool:
        if other.thread == self.thread:
            return False
        if other.root is self.root and KeepMode not in (type(self), type(other)):
            return True
        return _overlap(self.switched, other.layers) or _overlap(other.switched, self.layers)


class KeepMode(ModeSwitch):
    """For a plain call of a model, which other threads may call at the same time."""

    __slots__ = ()

    def _must_wait_for(self, other: ModeSwitch) -> bool:
        # The other thread's forward may have handed a part to this one, and be waiting for it.
        is_part = other.root is not self.root and _overlap([self.root], other.layers)
        return not is_part and super()._must_wait_for(other)


def is_mode_held() -> bool:
    """Whether this thread is within such a block."""
    return bool(_active) and threading.get_ident() in [it.thread for it in _active.copy()]


def _overlap(some: list[Any], others: list[Any]) -> bool:
    return bool(some) and not set(map(id, some)).isdisjoint(map(id, others))
