"""The files that Apache SINGA's ``Model.save_states`` writes."""

import io
import json
import os
import zipfile
from typing import IO, Any

from numpy.typing import NDArray

from cysinga.data._array_files import _npy_header, _streamed, naming, open_member
from cysinga.data._paths import warn
from cysinga.layer import Embedding, Layer, Linear
from cysinga.layer._tree import walk

_ARRAYS, _ATTRIBUTES = "tensor_dict.npz", "states_attr.json"
_MODEL_STATE = 0  # the others are the caller's own, such as an epoch or an optimizer's state
_ALWAYS_READ, _MOST_GROWTH = 2**27, 100  # bytes, and times
_NAMES = {"W": "weight", "b": "bias", "scale": "weight"}


def read_singa_states(
    path: str | os.PathLike[str], model: Layer | None = None
) -> dict[str, NDArray[Any]]:
    """The weights in a file from SINGA's ``save_states``, for `load_state_dict`. No pickle is read.

    ``W`` and ``scale`` become ``weight``, and ``b`` becomes ``bias``.
    Auxiliary states are left out.

    Args:
        model: The one that they are meant for. The file does not tell a Linear's ``W``, which is
            transposed, from another layer's, which is not. Without a model, every matrix is taken
            for a Linear's.
    """
    if not isinstance(model, Layer | None):
        raise TypeError(f"read_singa_states: model must be a Layer, not {model!r}")
    members = {} if model is None else dict([("", model), *walk(model)])
    state = {}
    with naming(os.fspath(path)):
        for name, array in _model_states(path).items():
            owner, dot, role = name.rpartition(".")
            if role == "W" and array.ndim == 2 and _is_transposed(name, array, members.get(owner)):
                array = array.T.copy()
            elif role == "b" and array.ndim == 2 and len(array) == 1:
                array = array[0]
            renamed = owner + dot + _NAMES.get(role, role)
            if renamed in state:
                raise ValueError(f"two of its states would both be {renamed}")
            state[renamed] = array
    return state


def _is_transposed(name: str, matrix: NDArray[Any], owner: object) -> bool:
    if owner is None or isinstance(owner, Linear | Embedding):
        return not isinstance(owner, Embedding)
    if matrix.shape[0] == matrix.shape[1]:
        warn(f"read_singa_states: {name} is not a Linear's, so it is not transposed")
    return getattr(getattr(owner, "weight", None), "shape", None) != matrix.shape


def _opened(archive: zipfile.ZipFile, name: str) -> IO[bytes]:
    """SINGA compresses nothing, and weights that are zipped again do not shrink much."""
    entry = archive.getinfo(name)
    if entry.file_size > max(_ALWAYS_READ, _MOST_GROWTH * entry.compress_size):
        raise ValueError(
            f"its {name} would grow from {entry.compress_size} to {entry.file_size} bytes"
        )
    return open_member(archive, name)


def _member(archive: zipfile.ZipFile, name: str) -> bytes:
    with _opened(archive, name) as member:
        return member.read(archive.getinfo(name).file_size + 1)


def _model_states(path: str | os.PathLike[str]) -> dict[str, NDArray[Any]]:
    with zipfile.ZipFile(path) as outer:
        if missing := sorted({_ARRAYS, _ATTRIBUTES}.difference(outer.namelist())):
            raise ValueError(
                f"it is not from SINGA's save_states: it has no {' or '.join(missing)}"
            )
        attributes, content = _member(outer, _ATTRIBUTES), _member(outer, _ARRAYS)
    try:
        listed = json.loads(attributes)
        wanted = {
            name: tuple(entry["shape"])
            for name, entry in listed.items()
            if entry["state_type"] == _MODEL_STATE
        }
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise ValueError(f"its {_ATTRIBUTES} is damaged") from None

    states = {}
    with zipfile.ZipFile(io.BytesIO(content)) as arrays:
        stored = set(arrays.namelist())
        if unlisted := stored - {f"{name}.npy" for name in listed}:
            raise ValueError(f"it holds {min(unlisted)}, which its {_ATTRIBUTES} does not list")
        for name, shape in wanted.items():
            if f"{name}.npy" not in stored:
                raise ValueError(f"it lists the state {name}, but does not hold it")
            with naming(name), _opened(arrays, f"{name}.npy") as member:
                array = states[name] = _streamed(member, *_npy_header(member))
                if array.dtype.kind not in "biuf" or array.shape != shape:
                    raise ValueError(f"it is {array.dtype} {array.shape}, not numbers of {shape}")
    return states
