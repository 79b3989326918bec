"""Making a model from its file."""

import os
from collections.abc import Mapping
from typing import Any, TypeVar, overload

from cysinga._config import Configurable, decode
from cysinga._model import fileformat
from cysinga._model.model import Model
from cysinga._model.objective import Objective
from cysinga._model.preprocessing import Preprocessing

__all__ = ["load"]

_Model = TypeVar("_Model", bound=Model)


@overload
def load(path: str | os.PathLike[str]) -> Model: ...
@overload
def load(path: str | os.PathLike[str], *, into: _Model) -> _Model: ...
def load(path: str | os.PathLike[str], *, into: Model | None = None) -> Model:
    """The model that `Model.save` wrote, in evaluation mode. No code from the file is run.

    Args:
        into: The model to fill and return, in the mode it is in. It is needed for classes of
            your own, and for another library's safetensors. If the file does not fit, it is
            left unchanged.
    """
    if not isinstance(into, Model | None):
        raise TypeError(f"load: into must be an instance of a Model, not {into!r}")
    name = os.fspath(path)
    try:
        return _load(name, into)
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"{name}: {str(error).removeprefix('load_state_dict: ')}") from None


def _load(path: str, into: Model | None) -> Model:
    state, description = fileformat.read(path)
    if description is None:
        if into is None:
            raise ValueError("it holds only weights; call load(path, into=model)")
        return into.load_state_dict(state)

    model = _new_model(description) if into is None else into
    config = description.get("preprocessing")
    preprocessing = None if config is None else decode(config, Preprocessing)
    class_names = fileformat.checked_class_names(description.get("class_names"))
    objective = model._objective or _objective(description)

    model.load_state_dict(state)  # the last thing that can fail, and the first to change the model
    model.preprocessing, model.class_names, model._objective = preprocessing, class_names, objective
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
