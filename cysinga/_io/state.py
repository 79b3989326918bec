"""State dicts: nesting them by prefix, and checking a whole one before any of it is loaded."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cysinga import tensor
from cysinga._io.tensor_file import StoredTensor
from cysinga.tensor import Tensor


def shape_of(value: Any) -> tuple[int, ...]:
    return tuple(value.shape if hasattr(value, "shape") else np.shape(value))


def add_prefix(prefix: str, state: Mapping[str, Any]) -> dict[str, Any]:
    return {prefix + name: value for name, value in state.items()}


def under_prefix(prefix: str, state: Mapping[str, Any]) -> dict[str, Any]:
    """The entries whose names have this prefix, without it."""
    return {name.removeprefix(prefix): it for name, it in state.items() if name.startswith(prefix)}


def checked_state(state: Mapping[str, Any], targets: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """A copy of each entry, with its target's dtype and device."""
    problems = {
        "missing": [name for name in targets if name not in state],
        "unexpected": [str(name) for name in state if name not in targets],
        "wrong shape": [
            f"{name} is {shape_of(state[name])} but should be {target.shape}"
            for name, target in targets.items()
            if name in state and shape_of(state[name]) != target.shape
        ],
    }
    if problems["missing"] and problems["unexpected"]:
        prefix = problems["unexpected"][0].partition(".")[0] + "."
        if all(prefix + name in state for name in problems["missing"]):
            raise ValueError(
                f"load_state_dict: the names have the prefix {prefix!r}, as a wrapper such as "
                "DataParallel gives them; remove it"
            )
    if any(problems.values()):
        found = (f"{kind}: {', '.join(names)}" for kind, names in problems.items() if names)
        raise ValueError(f"load_state_dict: {'; '.join(found)}")
    return _Checked(state, targets)


class _Checked(Mapping[str, Tensor]):
    """An entry of a file is read once to check it and again to use it, so that only one is in
    memory at a time. Any other is copied at once, since it may itself be among the targets."""

    def __init__(self, state: Mapping[str, Any], targets: Mapping[str, Tensor]) -> None:
        self._state, self._targets = state, targets
        self._copies: dict[str, Tensor] = {}
        for name, target in targets.items():
            if isinstance(state[name], StoredTensor):
                _converted(name, state[name], target)
            else:
                self._copies[name] = self[name]

    def __getitem__(self, name: str) -> Tensor:
        if name in self._copies:
            return self._copies[name]
        target = self._targets[name]
        return tensor.from_numpy(_converted(name, self._state[name], target), device=target.device)

    def __iter__(self) -> Iterator[str]:
        return iter(self._targets)

    def __len__(self) -> int:
        return len(self._targets)


def _converted(name: str, value: Any, target: Tensor) -> NDArray[Any]:
    array = tensor.to_numpy(value) if isinstance(value, Tensor) else np.asarray(value)
    if not np.can_cast(array.dtype, target.dtype, "same_kind"):
        raise TypeError(f"load_state_dict: {name} is {array.dtype} but should be {target.dtype}")
    with np.errstate(over="ignore"):
        converted = array.astype(target.dtype, copy=False)
    if not np.can_cast(array.dtype, target.dtype):
        overflowed = np.isinf(converted) & ~np.isinf(array)
        if np.any(overflowed if target._is_float else converted != array):
            raise ValueError(f"load_state_dict: {name} has values too large for {target.dtype}")
    return converted
