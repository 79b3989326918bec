"""Checking a state against a layer's tensors, with the allowances that PyTorch's files need."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from cysinga import tensor
from cysinga._io.state import checked_state, shape_of
from cysinga.tensor import Tensor


def checked_layer_state(
    state: Mapping[str, Any], targets: Mapping[str, Tensor]
) -> Mapping[str, Tensor]:
    """A copy of each entry, with its target's dtype and device."""
    entries = dict(state)
    given = {id(target): name for name, target in targets.items() if name in state}
    for name, target in targets.items():
        if name not in state and id(target) in given:  # tied weights may be stored once
            entries[name] = state[given[id(target)]]
        elif name.rpartition(".")[2] == "num_batches_tracked":
            entries[name] = _batch_count(state.get(name, target))
    return checked_state(entries, targets)


def _batch_count(value: Any) -> Any:
    """Nothing is computed from it. Old files lack it, and files cast to float16 have a float."""
    if shape_of(value) not in ((), (1,)):
        return value
    count = (tensor.to_numpy(value) if isinstance(value, Tensor) else np.asarray(value)).reshape(())
    if count.dtype.kind in "fV":
        return np.where(np.isfinite(count), count, 0).astype(np.int64)
    return count
