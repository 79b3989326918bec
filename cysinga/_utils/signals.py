"""Putting off Ctrl-C and a request to end, until the work so far has been saved."""

import os
import signal
import threading
from typing import Any, Self

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class DeferredSignals:
    """Within the block, a signal waits for `deliver` or the end. A second one acts at once."""

    def __init__(self) -> None:
        self.pending: int | None = None
        self._handlers: dict[int, Any] = {}
        self._process = os.getpid()

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                # None is a handler in C, which could not be put back.
                if (handler := signal.getsignal(number)) not in (None, signal.SIG_IGN):
                    self._handlers[number] = handler
                    signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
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

    def _note(self, number: int, _: object) -> None:
        # A forked worker inherits the handler, and has nothing to save.
        can_wait = self.pending is None and os.getpid() == self._process
        self.pending = number
        if not can_wait:
            self.deliver()
