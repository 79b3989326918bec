"""Parameters that have some of an optimizer's settings to themselves."""

import inspect
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

from cysinga.opt._gradients import ClipGlobalNorm
from cysinga.tensor import Tensor


class ParamGroup:
    """Its `optimizer` is one of the same kind as the owner, which only holds settings and rates."""

    _unwatched = ("own", "members", "parameters")
    optimizer: Any

    def __init__(self, owner: Any, given: Any) -> None:
        if not isinstance(given, Mapping) or "params" not in given:
            raise TypeError(f'{owner._title}: each group must be a dict with "params" in it')
        self.own = dict(given)
        listed = self.own.pop("params")
        listed = [listed] if isinstance(listed, Tensor) else list(listed)
        self.parameters: list[Tensor] = owner._checked(listed) if listed else []
        self.members = set(self.parameters)
        self.labels = {"name": self.own.pop("name")} if "name" in self.own else {}

    def start(self, owner: Any) -> None:
        # A subclass of the user's may have a constructor of its own.
        kind = next(it for it in type(owner).__mro__ if it.__module__.startswith("cysinga."))
        _, *names = inspect.signature(kind).parameters
        for name in self.own.keys() - set(names):
            raise TypeError(
                f"{owner._title}: a group has no setting {name!r}; it has {', '.join(names)}"
            )
        if isinstance(self.own.get("constraint"), ClipGlobalNorm):
            raise ValueError(f"{owner._title}: ClipGlobalNorm is for all the groups together")
        self.own = {name: value for name, value in self.own.items() if value is not None}
        self.optimizer = kind(None, **{name: getattr(owner, name) for name in names} | self.own)
        self.optimizer._write_rates()

    def inherit(self, name: str, value: Any) -> None:
        if name not in self.own:
            setattr(self.optimizer, name, value)

    def assign(self, owner: Any, name: str, value: Any) -> None:
        """None goes back to following the owner."""
        setattr(self.optimizer, name, getattr(owner, name) if value is None else value)
        self.own = {key: it for key, it in (self.own | {name: value}).items() if it is not None}


class GroupView(MutableMapping[str, Any]):
    """An entry of `param_groups`. With no `group`, it stands for the whole optimizer."""

    def __init__(self, owner: Any, group: ParamGroup | None) -> None:
        self._owner, self._group = owner, group

    def _entries(self) -> dict[str, Any]:
        if self._group is None:
            return {"params": list(self._owner._parameters()), **self._owner._settings()}
        settings = self._group.optimizer._settings()
        return {"params": list(self._group.parameters), **self._group.labels, **settings}

    def __getitem__(self, name: str) -> Any:
        return self._entries()[name]

    def __setitem__(self, name: str, value: Any) -> None:
        if name not in (settings := self._owner._settings()):
            raise KeyError(f"{self._owner._title}: {name!r} is not one of {', '.join(settings)}")
        if self._group is None:
            setattr(self._owner, name, value)
        else:
            self._group.assign(self._owner, name, value)

    def __delitem__(self, name: str) -> None:
        raise TypeError(f"{self._owner._title}: assign None to have {name!r} follow the optimizer")

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries())

    def __len__(self) -> int:
        return len(self._entries())

    def __repr__(self) -> str:
        return repr(self._entries() | {"params": f"<{len(self['params'])} parameters>"})
