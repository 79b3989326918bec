"""What decides a run's course, as plain data, so that resuming can notice a change."""

import inspect
import json
import warnings
import zlib
from collections.abc import Iterable
from numbers import Real
from typing import Any

from cysinga._backends.settings import get_matmul_precision, set_matmul_precision
from cysinga._io.config import Configurable, decode, is_saveable
from cysinga._model.fileformat import checked_class_names
from cysinga._model.state import TrainState
from cysinga.data._samples import Samples
from cysinga.layer import Layer, Parameter

Settings = dict[str, Any]

# Checkpoints hold these keys and prefixes, so they cannot change. Errors show them too.
_OPTIMIZER, _LOSS, _METRICS = "the optimizer", "the loss", "the metrics"
_CALLBACKS, _PREPROCESSING = "the callbacks", "the preprocessing"
_TRAINING_DATA, _VALIDATION_DATA = "the training data", "the validation data"
_MODEL, _LAYER, _PARAMETER, _USERS = "the model", "layer ", "parameter ", "your own "

_OF_ANY_RELEASE = _LAYER, "mixed_", "the size of group"  # a file that lacks these had none
_LONGEST_SHOWN = 160


def of_data(state: TrainState) -> Settings:
    sums = {
        _TRAINING_DATA: _checksum(state.training.fingerprint()),
        _VALIDATION_DATA: _checksum(state.validation and state.validation.fingerprint()),
    }
    if isinstance(state.training, Samples):
        sums |= {"batch_size": state.batch_size, "shuffle": state.shuffle}
    return sums


def of_training(state: TrainState) -> Settings:
    parts = state.model._named_members()
    layers = [(name, part) for name, part in parts if isinstance(part, Layer)]
    found = {
        _OPTIMIZER: type(getattr(state.optimizer, "optimizer", state.optimizer)).__name__,
        **{name: _plain(value) for name, value in _of_optimizer(state).items()},
        _LOSS: _plain(state.objective.loss),
        _METRICS: list(state.objective.metrics),
        _CALLBACKS: list(map(_plain, state.stateful_callbacks)),
        "class_names": _plain(checked_class_names(state.model.class_names)),
        _PREPROCESSING: _checksum(_plain(state.model.preprocessing)),
        "precision": get_matmul_precision(),
        "mixed_precision": state.objective.mixed_precision,
        "frozen": [name for name, layer in layers if layer._frozen],
        "untrained": [n for n, p in parts if isinstance(p, Parameter) and not p.requires_grad],
        **{_layer_key(name): _layer_settings(layer) for name, layer in layers},
        **{_PARAMETER + n: _spec_of(p) for n, p in parts if isinstance(p, Parameter)},
    }
    plain: Settings = json.loads(json.dumps(found))  # as it will be read back
    return plain


def _of_optimizer(state: TrainState) -> Settings:
    return state.optimizer._settings() | state.optimizer._group_settings()


def conflicts(first: Settings, latest: Settings, given: Settings) -> list[str]:
    """Callbacks may change settings, so those at the start and the latest are both right."""
    return [
        _difference(name, first.get(name), given.get(name))
        for name in first | given
        if given.get(name) not in (first.get(name), latest.get(name))
        and (name in first or name.startswith(_OF_ANY_RELEASE))
        and name != "precision"  # `restore` sets it
        and not (name in ("frozen", "untrained") and not given[name])
        and (name in given or not name.startswith(_PARAMETER))  # its size is not known yet
    ]


def restore(state: TrainState, given: Settings, latest: Settings) -> None:
    """Repeat the changes that callbacks made to plain settings. `given` is what they are now."""
    for name, part in state.model._named_members():
        if isinstance(part, Parameter):
            part.requires_grad = name not in latest["untrained"]
            if (spec := latest.get(_PARAMETER + name)) is not None:
                _assign(part, _spec_of(part), spec, _defaults(Parameter))
        elif isinstance(part, Layer):
            part._frozen = name in latest["frozen"]
            found = latest.get(_layer_key(name), {})
            if found.get("type") == type(part).__name__:
                defaults = _defaults(type(part)) if is_saveable(part) else {}
                _assign(part, _layer_settings(part), found, defaults)
    if (precision := latest.get("precision", "highest")) != given["precision"]:
        set_matmul_precision(precision)
        warnings.warn(f"fit: the run goes on at its own precision, {precision!r}", stacklevel=2)
    for name in _of_optimizer(state):
        if name in latest and latest[name] != given[name] and not _is_users(latest[name]):
            state.optimizer._restore_setting(name, decode(latest[name], object))


def _assign(part: object, now: Settings, wanted: Settings, defaults: Settings) -> None:
    """`wanted` leaves out what is at its default."""
    for key in wanted.keys() | (now.keys() & defaults.keys()):
        value = wanted.get(key, defaults.get(key))
        if value == now.get(key) or isinstance(value, list) or _is_users(value):
            continue
        # Such as a method or a sub-layer, which a file has no business replacing.
        is_other = callable(vars(part).get(key, getattr(type(part), key, None)))
        if key == "constraint" or not (is_other or key.startswith("_") or key.endswith("_spec")):
            setattr(part, key, decode(value, object))


def unmatched(now: Settings, latest: Settings) -> list[str]:
    """How the settings still differ after `restore`."""
    found = []
    for name, then in latest.items():
        value = now.get(name)
        if is_layer(name) and value and value["type"] == then["type"]:
            value = {key: value.get(key) for key in then}  # a number may have become a tensor
        if json.dumps(then, sort_keys=True) != json.dumps(value, sort_keys=True):
            found.append(_difference(name, then, value))
    return found


def shared_by_ranks(state: TrainState, asked: Settings) -> Settings:
    found = of_training(state) | of_data(state)
    for name, part in state.model._named_members():
        if isinstance(part, Layer) and not is_saveable(part):  # it may note its rank
            found[_layer_key(name)] = type(part).__name__
    return {**found, **asked, "batch_size": state.batch_size}


def _is_users(value: Any) -> bool:
    """Whether a setting stands for code that the file does not hold."""
    if isinstance(value, list):
        return any(map(_is_users, value))
    return isinstance(value, str) and value.startswith(_USERS)


def _difference(name: str, then: Any, now: Any) -> str:
    is_checksum = name in (_TRAINING_DATA, _VALIDATION_DATA, _PREPROCESSING)
    if is_checksum or len(f"{then}{now}") > 2 * _LONGEST_SHOWN:
        return f"{name} changed"
    return f"{name} was {_shown(then)} and is now {_shown(now)}"


def is_layer(key: str) -> bool:
    return key == _MODEL or key.startswith(_LAYER)


def _layer_key(name: str) -> str:
    return _LAYER + name if name else _MODEL


def _checksum(value: Any) -> Any:
    return value and zlib.crc32(json.dumps(value).encode())


def _spec_of(parameter: Parameter) -> Settings:
    return {key: _plain(value) for key, value in parameter.spec.items() if key != "initializer"}


def _defaults(kind: type) -> Settings:
    return {name: it.default for name, it in inspect.signature(kind).parameters.items()}


def _shown(value: Any) -> str:
    if isinstance(value, dict) and "type" in value:
        given = (f"{k}={_shown(v)}" for k, v in value.items() if k != "type")
        return f"{value['type']}({', '.join(given)})"
    return f"[{', '.join(map(_shown, value))}]" if isinstance(value, list) else str(value)


def _plain(value: Any) -> Any:
    if type(value) is float:  # a mean image has thousands
        return value
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, Real) and not isinstance(value, int):
        return float(value)
    if value is None or isinstance(value, str | int):
        return value
    if not is_saveable(value):
        return _USERS + type(value).__name__
    return {"type": type(value).__name__.lstrip("_"), **_plain(_non_defaults(value))}


def _non_defaults(value: Configurable) -> Settings:
    """Without the defaults, so that a release that adds an argument can resume older runs."""
    defaults = _defaults(type(value))
    return {
        name: given
        for name, given in value._arguments().items()
        if name not in defaults or _plain(given) != _plain(defaults[name])
    }


def _layer_settings(layer: Layer) -> Settings:
    """A layer's own settings. They must be the same before and after it learns its input size."""
    found: Settings = {"type": type(layer).__name__}
    simple: Settings
    if not is_saveable(layer):
        own = vars(layer).items()
        simple = {key: value for key, value in own if isinstance(value, bool | int | float | str)}
    elif isinstance(layer, Iterable) or not layer._is_as_made():  # its parts tell the rest
        return found
    else:
        simple = _non_defaults(layer)
    skipped = ("training", "use_graph", "name", getattr(layer, "_size_name", None))
    for key, value in simple.items():
        if isinstance(value, dict) and key.endswith("_spec"):
            defaults = ("lr_mult", 1), ("decay_mult", 1)
            value = {
                k: v for k, v in value.items() if k != "initializer" and (k, v) not in defaults
            }
        if isinstance(value, Layer):  # it has an entry of its own
            continue
        if key not in skipped and not key.startswith("_") and value not in (None, {}):
            found[key] = _plain(value)
    return found
