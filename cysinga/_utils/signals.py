"""Putting off Ctrl-C and a request to end, until the work so far has been saved."""

import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self, TypeVar

from cysinga._utils import system

_PATIENCE = 5.0  # seconds
_Item = TypeVar("_Item")


class DeferredSignals:
    """Within the block, a signal waits for `deliver` or the end. A second one acts at once."""

    def __init__(self) -> None:
        self.pending: int | None = None
        self._handlers: dict[int, Any] = {}
        self._process = os.getpid()
        self._is_waiting, self._delivered = False, threading.Event()

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in system.STOP_SIGNALS:
                # None is a handler in C, which could not be put back.
                if (handler := signal.getsignal(number)) not in (None, signal.SIG_IGN):
                    self._handlers[number] = handler
                    signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        self._delivered.set()
        while self._handlers:
            number, handler = self._handlers.popitem()
            if signal.getsignal(number) == self._note:
                signal.signal(number, handler)
        pending, self.pending = self.pending, None
        if pending is not None:
            signal.raise_signal(pending)

    def deliver(self) -> None:
        """It returns if there is no signal, or if the program's own handler lets it carry on."""
        if self.pending is not None:
            self.__exit__()
            self.__enter__()

    def interruptible(self, items: Iterable[_Item], save: Callable[[], None]) -> Iterator[_Item]:
        """The same items. A signal may end the workers that make them, so it cannot wait long."""
        try:
            self._is_waiting = True
            for item in items:
                self._is_waiting = False
                yield item
                self._is_waiting = True
        except BaseException:
            was_waiting, self._is_waiting = self._is_waiting, False
            if was_waiting and self.pending is not None:
                save()
                self.deliver()
            raise
        self._is_waiting = False

    def _note(self, number: int, _: object) -> None:
        is_first, self.pending = self.pending is None, number
        is_fatal = self._handlers.get(number) in (signal.SIG_DFL, signal.default_int_handler)
        if os.getpid() != self._process:  # a forked worker inherits this, and has nothing to save
            self.deliver()
        elif is_first:
            self._delivered = threading.Event()
            if is_fatal:
                threading.Thread(target=self._repeat, args=[number], daemon=True).start()
        elif self._is_waiting and is_fatal:
            raise _GaveUp
        else:
            self.deliver()

    def _repeat(self, number: int) -> None:
        delivered = self._delivered
        while not delivered.wait(_PATIENCE):
            if self._is_waiting:
                system.signal_main_thread(number)


class _GaveUp(BaseException):
    """Ends the wait for an item."""
