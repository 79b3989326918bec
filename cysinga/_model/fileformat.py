"""The model file: safetensors that hold the state dict, with the rest in their metadata."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from cysinga._io import tensor_file
from cysinga._io.config import NotSaveableError, encode, is_saveable
from cysinga._io.tensor_file import StoredTensor
from cysinga._model.objective import Objective
from cysinga.data._encodings import Columns, Vocabulary
from cysinga.data._preprocessing import Preprocessing
from cysinga.data._tokenizer import Tokenizer
from cysinga.layer import Layer
from cysinga.layer._tree import walk
from cysinga.tensor import Tensor

# A file has the lowest version whose readers get it right. They skip the keys they do not know.
VERSION, CHECKPOINT_VERSION, MID_EPOCH_VERSION = 1, 2, 3
_KEY = "cysinga"
_EXTRA = "checkpoint/"


def describe(
    model: Layer,
    preprocessing: Preprocessing | None,
    class_names: Sequence[str] | None,
    objective: Objective | None,
) -> dict[str, Any]:
    """Everything about a model but its weights, as plain data."""
    if type(preprocessing) not in (type(None), Preprocessing, Columns, Vocabulary, Tokenizer):
        raise TypeError(f"save: preprocessing must be a Preprocessing, not {preprocessing!r}")
    description = {
        "format_version": VERSION,
        "preprocessing": encode(preprocessing),
        "class_names": checked_class_names(class_names),
    }
    try:
        for name, member in walk(model):
            if getattr(member, "preprocessing", None) is not None:
                raise ValueError(f"save: {name} has preprocessing; move it to the outermost model")
        description["architecture"] = model.to_config()
    except NotSaveableError as error:
        description["architecture"] = None
        description["why_no_architecture"] = str(error)
    if objective and all(map(is_saveable, [objective.loss, *objective.metrics.values()])):
        description["loss"] = encode(objective.loss)
        description["metrics"] = encode(list(objective.metrics.items()))
    return description


def checked_class_names(names: Any) -> list[str] | None:
    if names is None:
        return None
    ordered = isinstance(names, list | tuple | np.ndarray)
    if not ordered or not all(isinstance(name, str) for name in names):
        raise TypeError(f"class_names must be a list of strings, not {names!r}")
    return list(map(str, names))


def write(
    path: str | os.PathLike[str],
    weights: Mapping[str, Tensor],
    description: Mapping[str, Any],
    extras: Mapping[str, Tensor] | None = None,
) -> None:
    """`extras` are the tensors that make it a checkpoint."""
    tensors = dict(weights)
    if extras is not None:
        tensors |= {_EXTRA + name: value for name, value in extras.items()}
    text = json.dumps(description, separators=(",", ":"), allow_nan=False)
    tensor_file.write(path, tensors, {_KEY: text})


class Contents(NamedTuple):
    weights: dict[str, StoredTensor]
    extras: dict[str, StoredTensor]
    description: dict[str, Any] | None  # None in another library's file


@contextmanager
def opened(path: str, shown_as: str | None = None) -> Iterator[Contents]:
    """Whatever is found wrong within the ``with`` block is a ValueError that names the file."""
    with naming(shown_as or path), tensor_file.opened(path) as (entries, metadata):
        description = _description(metadata[_KEY]) if _KEY in metadata else None
        names = [name for name in entries if description and name.startswith(_EXTRA)]
        extras = {name.removeprefix(_EXTRA): entries.pop(name) for name in names}
        yield Contents(entries, extras, description)


@contextmanager
def naming(path: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        message = str(error).removeprefix("load_state_dict: ").removeprefix(f"{path}: ")
        named = ValueError(f"{path}: {message}")
        for note in getattr(error, "__notes__", ()):
            named.add_note(note)
        raise named from error.__cause__


def _description(text: str) -> dict[str, Any]:
    try:
        description: dict[str, Any] = json.loads(text)
        version = description["format_version"]
    except (ValueError, TypeError, KeyError, RecursionError):
        raise ValueError("its description of the model is damaged") from None
    if version not in (VERSION, CHECKPOINT_VERSION, MID_EPOCH_VERSION):
        raise ValueError(
            f"it has format version {version!r}, and this cysinga reads up to version "
            f"{MID_EPOCH_VERSION}; upgrade cysinga"
        )
    return description
