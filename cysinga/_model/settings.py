"""What decides a run's course, as plain data, so that resuming can notice a change."""

import inspect
import json
import zlib
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

from cysinga._io.config import Configurable, decode, is_saveable
from cysinga._model.fileformat import checked_class_names
from cysinga._model.state import TrainState
from cysinga.data._samples import Samples
from cysinga.layer import Layer, Parameter

_USERS = "your own "
_LONGEST_SHOWN = 160


def of_data(state: TrainState) -> dict[str, Any]:
    found = {
        "the training data": state.training.fingerprint(),
        "the validation data": None if state.validation is None else state.validation.fingerprint(),
    }
    sums = {name: _checksum(value) for name, value in found.items()}
    if isinstance(state.training, Samples):
        sums |= {"batch_size": state.batch_size, "shuffle": state.shuffle}
    return sums


def of_training(state: TrainState) -> dict[str, Any]:
    parts = state.model._named_members()
    layers = [(name, part) for name, part in parts if isinstance(part, Layer)]
    found = {
        "the optimizer": type(getattr(state.optimizer, "optimizer", state.optimizer)).__name__,
        **{name: _plain(value) for name, value in state.optimizer._settings().items()},
        "the loss": _plain(state.objective.loss),
        "the metrics": list(state.objective.metrics),
        "the callbacks": list(map(_plain, state.stateful_callbacks)),
        "class_names": _plain(checked_class_names(state.model.class_names)),
        "the preprocessing": _checksum(_plain(state.model.preprocessing)),
        "frozen": [name for name, layer in layers if layer._frozen],
        "untrained": [n for n, p in parts if isinstance(p, Parameter) and not p.requires_grad],
        **{_heading(name): _outline(layer) for name, layer in layers},
        **{f"parameter {n}": _spec_of(p) for n, p in parts if isinstance(p, Parameter)},
    }
    plain: dict[str, Any] = json.loads(json.dumps(found))  # as it will be read back
    return plain


def restore(state: TrainState, given: Mapping[str, Any], latest: Mapping[str, Any]) -> None:
    """Repeat the changes that callbacks made to plain settings. `given` is what they are now."""
    for name, part in state.model._named_members():
        if isinstance(part, Parameter):
            part.requires_grad = name not in latest["untrained"]
            if (spec := latest.get(f"parameter {name}")) is not None:
                _assign(part, _spec_of(part), spec, _defaults(Parameter))
        elif isinstance(part, Layer):
            part._frozen = name in latest["frozen"]
            outline = latest.get(_heading(name), {})
            if outline.get("type") == type(part).__name__:
                defaults = _defaults(type(part)) if is_saveable(part) else {}
                _assign(part, _outline(part), outline, defaults)
    for name in state.optimizer._settings():
        if name in latest and latest[name] != given[name] and not _is_users(latest[name]):
            setattr(state.optimizer, name, decode(latest[name], object))


def _assign(
    part: object, now: Mapping[str, Any], wanted: Mapping[str, Any], defaults: Mapping[str, Any]
) -> None:
    """`wanted` leaves out what is at its default."""
    for key in wanted.keys() | (now.keys() & defaults.keys()):
        value = wanted.get(key, defaults.get(key))
        if value == now.get(key) or isinstance(value, list) or _is_users(value):
            continue
        # Such as a method or a sub-layer, which a file has no business replacing.
        is_other = callable(vars(part).get(key, getattr(type(part), key, None)))
        if key == "constraint" or not (is_other or key.startswith("_") or key.endswith("_spec")):
            setattr(part, key, decode(value, object))


def unmatched(now: Mapping[str, Any], latest: Mapping[str, Any]) -> list[str]:
    """How the settings still differ after `restore`."""
    found = []
    for name, then in latest.items():
        value = now.get(name)
        if name.startswith(("layer ", "the model")) and value and value["type"] == then["type"]:
            value = {key: value.get(key) for key in then}  # a number may have become a tensor
        if json.dumps(then, sort_keys=True) != json.dumps(value, sort_keys=True):
            found.append(difference(name, then, value))
    return found


def shared_by_ranks(state: TrainState, asked: Mapping[str, Any]) -> dict[str, Any]:
    found = of_training(state) | of_data(state)
    for name, part in state.model._named_members():
        if isinstance(part, Layer) and not is_saveable(part):  # it may note its rank
            found[_heading(name)] = type(part).__name__
    return {**found, **asked, "batch_size": state.batch_size}


def _is_users(value: Any) -> bool:
    """Whether a setting stands for code that the file does not hold."""
    if isinstance(value, list):
        return any(map(_is_users, value))
    return isinstance(value, str) and value.startswith(_USERS)


def difference(name: str, then: Any, now: Any) -> str:
    is_sum = name.endswith(("data", "preprocessing")) and name.startswith("the ")
    if is_sum or len(f"{then}{now}") > 2 * _LONGEST_SHOWN:
        return f"{name} changed"
    return f"{name} was {_shown(then)} and is now {_shown(now)}"


def _heading(name: str) -> str:
    return f"layer {name}" if name else "the model"


def _checksum(value: Any) -> Any:
    return value and zlib.crc32(json.dumps(value).encode())


def _spec_of(parameter: Parameter) -> dict[str, Any]:
    return {key: _plain(value) for key, value in parameter.spec.items() if key != "initializer"}


def _defaults(kind: type) -> dict[str, Any]:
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
    return {"type": type(value).__name__.lstrip("_"), **_plain(_chosen(value))}


def _chosen(value: Configurable) -> dict[str, Any]:
    """Without the defaults, so that a release that adds an argument can resume older runs."""
    defaults = _defaults(type(value))
    return {
        name: given
        for name, given in value._arguments().items()
        if name not in defaults or _plain(given) != _plain(defaults[name])
    }


def _outline(layer: Layer) -> dict[str, Any]:
    """A layer's own settings. They must be the same before and after it learns its input size."""
    outline: dict[str, Any] = {"type": type(layer).__name__}
    simple: dict[str, Any]
    if not is_saveable(layer):
        own = vars(layer).items()
        simple = {key: value for key, value in own if isinstance(value, bool | int | float | str)}
    elif isinstance(layer, Iterable) or not layer._is_as_made():  # its parts tell the rest
        return outline
    else:
        simple = _chosen(layer)
    skipped = ("training", "use_graph", "name", getattr(layer, "_size_name", None))
    for key, value in simple.items():
        if isinstance(value, dict) and key.endswith("_spec"):
            defaults = ("lr_mult", 1), ("decay_mult", 1)
            value = {
                k: v for k, v in value.items() if k != "initializer" and (k, v) not in defaults
            }
        if isinstance(value, Layer):  # it has an outline of its own
            continue
        if key not in skipped and not key.startswith("_") and value not in (None, {}):
            outline[key] = _plain(value)
    return outline
