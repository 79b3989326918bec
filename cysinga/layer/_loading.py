"""Checking a whole state against the tensors it is meant for, before any is overwritten."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from cysinga import tensor
from cysinga.tensor import Tensor

__all__ = ["checked_state", "shape_of"]


def shape_of(value: Any) -> tuple[int, ...]:
    return tuple(value.shape if hasattr(value, "shape") else np.shape(value))


def checked_state(state: Mapping[str, Any], targets: Mapping[str, Tensor]) -> dict[str, Tensor]:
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
    if any(problems.values()):
        found = (f"{kind}: {', '.join(names)}" for kind, names in problems.items() if names)
        raise ValueError(f"load_state_dict: {'; '.join(found)}")
    return {name: _converted(name, state[name], target) for name, target in targets.items()}


def _converted(name: str, value: Any, target: Tensor) -> Tensor:
    array = tensor.to_numpy(value) if isinstance(value, Tensor) else np.asarray(value)
    if not np.can_cast(array.dtype, target.dtype, "same_kind"):
        raise TypeError(f"load_state_dict: {name} is {array.dtype} but should be {target.dtype}")
    with np.errstate(over="ignore"):
        converted = array.astype(target.dtype, copy=False)
    if converted is not array:
        overflowed = np.isinf(converted) & ~np.isinf(array)
        if np.any(overflowed if target._is_float else converted != array):
            raise ValueError(f"load_state_dict: {name} has values too large for {target.dtype}")
    return tensor.from_numpy(converted, device=target.device)
