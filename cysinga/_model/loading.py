"""Making a model from its file."""

import errno
import math
import os
from collections.abc import Mapping
from typing import Any, TypeVar, overload

from cysinga._core import Block, launch
from cysinga._engine.observer import Observer, observed_by
from cysinga._io.config import Configurable, decode
from cysinga._io.tensor_file import StoredTensor
from cysinga._model import fileformat
from cysinga._model.model import Model
from cysinga._model.objective import Objective
from cysinga.data._preprocessing import Preprocessing

_Model = TypeVar("_Model", bound=Model)
# Making and filling a weight takes a few temporaries, which may be float64.
_BYTES_PER_NUMBER, _BYTES_PER_ENTRY, _SPARE_BYTES = 96, 1 << 20, 1 << 28
_LEAST_BLOCK = 1 << 15  # so that countless tiny layers are stopped too


@overload
def load(path: str | os.PathLike[str]) -> Model: ...
@overload
def load(path: str | os.PathLike[str], *, into: _Model) -> _Model: ...
def load(path: str | os.PathLike[str], *, into: Model | None = None) -> Model:
    """The model of a saved file or a checkpoint, in evaluation mode. No code from it is run.

    Args:
        path: A file that `Model.save` or `Model.fit` has written.
        into: The model to fill and return, in the mode it is in. It is needed for classes of
            your own, and for another library's safetensors. If the file does not fit, it is
            left unchanged.

    Raises:
        ValueError: If the file is damaged, does not fit `into`, or needs `into`.

    Example:
        >>> net, x = cs.FeedForwardNet([layer.Linear(4, 2)]), np.ones((3, 4), np.float32)
        >>> net.save("net.safetensors")
        >>> np.array_equal(cs.load("net.safetensors").predict(x), net.predict(x))
        True
    """
    if not isinstance(into, Model | None):
        raise TypeError(f"load: into must be an instance of a Model, not {into!r}")
    if os.path.isdir(path):
        raise IsADirectoryError(
            errno.EISDIR, "Expected a file such as model.safetensors, not a folder", os.fspath(path)
        )
    with fileformat.opened(os.fspath(path)) as (state, _, description):
        if into is not None:
            return _load(state, description, into)
        try:
            with observed_by(_MemoryLimit(state)):
                return _load(state, description, None)
        except MemoryError:
            raise ValueError(
                "its architecture is far larger than the memory that is free"
            ) from None


class _MemoryLimit(Observer):
    """Stops an architecture from filling memory with more weights than its file could hold."""

    def __init__(self, state: Mapping[str, StoredTensor]) -> None:
        super().__init__()
        self._numbers = sum(math.prod(entry.shape) for entry in state.values())
        self._bytes_left = _SPARE_BYTES + _BYTES_PER_NUMBER * self._numbers
        self._bytes_left += _BYTES_PER_ENTRY * len(state)

    def allocated(self, block: Block) -> None:
        self._bytes_left -= max(block.size, _LEAST_BLOCK)

    def launch(self, kernel: str, outputs: Any, inputs: Any, *arguments: Any) -> None:
        if self._bytes_left < 0:
            raise ValueError(
                f"its architecture is far larger than the {self._numbers:,} numbers that it holds"
            )
        with observed_by(self.outer):
            launch(kernel, outputs, inputs, *arguments)


def _load(
    state: Mapping[str, StoredTensor], description: Mapping[str, Any] | None, into: Model | None
) -> Model:
    if description is None:
        if into is None:
            raise ValueError("it holds only weights; call load(path, into=model)")
        return into.load_state_dict(state)

    model = _new_model(description) if into is None else into
    config = description.get("preprocessing")
    preprocessing = None if config is None else decode(config, Preprocessing)
    class_names = fileformat.checked_class_names(description.get("class_names"))
    column_names = fileformat.checked_class_names(description.get("column_names"))
    objective = model._objective or _objective(description)

    model.load_state_dict(state)  # the last thing that can fail, and the first to change the model
    model.preprocessing, model.class_names, model._objective = preprocessing, class_names, objective
    model._column_names = column_names
    if preprocessing is not None:
        preprocessing._follow(model._input_device())
    return model


def _new_model(description: Mapping[str, Any]) -> Model:
    if description.get("architecture") is None:
        reason = description.get("why_no_architecture", "it holds no architecture")
        raise ValueError(f"{reason}; make the model, and call load(path, into=model)")
    return decode(description["architecture"], Model).eval()


def _objective(description: Mapping[str, Any]) -> Objective | None:
    if description.get("loss") is None:
        return None
    loss: Any = decode(description["loss"], Configurable)
    metrics: dict[str, Any] = {
        str(name): decode(config, Configurable) for name, config in description.get("metrics", [])
    }
    return Objective(loss, metrics)
