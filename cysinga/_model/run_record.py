"""What a checkpoint records besides weights, checked before a run depends on it."""

import copy
import json
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from cysinga._model.fileformat import Contents
from cysinga._model.settings import is_layer
from cysinga._model.state import EpochProgress

DAMAGED = "its record of the run is damaged"
_KINDS = {
    "history": list, "stopped": bool, "settings_at_start": dict, "settings": dict,
    "callbacks": list,
}  # fmt: skip


@contextmanager
def as_damage() -> Iterator[None]:
    """For code that takes a record apart. That may be a user's, so the cause is kept."""
    try:
        yield
    except (LookupError, AttributeError) as error:
        raise ValueError(f"{DAMAGED} ({error!r})") from error


def read(contents: Contents) -> dict[str, Any]:
    if contents.description is None or "checkpoint" not in contents.description:
        raise ValueError("it holds a model but is not a checkpoint, so it cannot be resumed")
    try:
        record: dict[str, Any] = json.loads(contents.description["checkpoint"])
        states = [it for name, it in contents.extras.items() if name.startswith("random/")]
        layers = [it for key, it in record["settings"].items() if is_layer(key)]
        is_sound = (
            all(isinstance(record[name], kind) for name, kind in _KINDS.items())
            and all(isinstance(row["epoch"], int) for row in record["history"])
            and all(isinstance(it["type"], str) for it in layers)
            and all(it.shape == (2,) and np.asarray(it).dtype == np.int64 for it in states)
            and _are_generators(record.get("generators", {}))
            and ("progress" not in record or _is_progress(EpochProgress(**record["progress"])))
        )
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError):
        is_sound = False
    if not is_sound:
        raise ValueError(DAMAGED)
    return record


def _is_progress(progress: EpochProgress) -> bool:
    states = [progress.generators.get(name, (0, 0)) for name in ("host", "device")]
    return (
        isinstance(progress.steps, int)
        and progress.steps > 0
        and isinstance(progress.lr + progress.seconds, float)
        and np.array(states, np.int64).shape == (2, 2)
        and _are_generators(progress.generators)
    )


def _are_generators(states: Any) -> bool:
    """They are tried on spare ones. NumPy would read at any position, even outside its key."""
    position = states.get("numpy", {}).get("state", {}).get("pos", 0)
    spare = copy.deepcopy(np.random.get_bit_generator())  # type: ignore[attr-defined]
    set_shared_generators(states, random.Random(0), np.random.RandomState(spare))
    return bool(0 <= position <= 624)


def shared_generators() -> dict[str, Any]:
    """The states of Python's and NumPy's own generators, which a user's batches may draw from."""
    states = {"python": random.getstate(), "numpy": np.random.get_state(legacy=False)}
    plain: dict[str, Any] = json.loads(json.dumps(states, default=np.ndarray.tolist))
    return plain


def set_shared_generators(
    states: Mapping[str, Any], python: Any = random, numpy: Any = np.random
) -> None:
    if "python" in states:
        version, words, spare = states["python"]
        python.setstate((version, tuple(words), spare))
    if "numpy" in states:
        numpy.set_state(states["numpy"])
