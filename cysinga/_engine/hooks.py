"""Functions that users ask to have called, and taking them off again."""

from collections.abc import Callable
from typing import Any, Self


class RemovableHandle:
    """What registering a hook returns. As a context manager, it removes the hook at the end."""

    def __init__(self, caller: str, hooks: dict[Any, Any], hook: Callable[..., Any]) -> None:
        if not callable(hook):
            raise TypeError(f"{caller}: expected a function, not {hook!r}")
        self._hooks, self._key = hooks, object()
        hooks[self._key] = hook

    def remove(self) -> None:
        """Stop calling the hook."""
        self._hooks.pop(self._key, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()
