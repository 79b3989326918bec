"""Telling classes from numbers, and numbering the classes."""

import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cysinga.data._dataset import Dataset, Part
from cysinga.data._paths import warn

_MOST_NUMBERED_CLASSES = 20
_NAMED_AS_CLASSES = re.compile(r"(?i)(?<![a-z])(labels?|class(es)?|category)(?![a-z])")


def check_task(task: str | None) -> None:
    if task not in (None, "classification", "regression"):
        raise ValueError(f"task must be 'classification' or 'regression', not {task!r}")


def likely_task(source: object, name: str, values: NDArray[Any]) -> str:
    """For numbers, one to a sample, in the column or array of that name. Close calls warn."""
    distinct = np.unique(values).astype(np.float64)
    if not (distinct == np.round(distinct)).all():
        return "regression"
    count, low, high = len(distinct), distinct[0], distinct[-1]
    repeated = count <= max(len(values) // 2, 2)
    named = _NAMED_AS_CLASSES.search(name) and (repeated or 0 <= low <= high < 1000)
    if named and (low <= 1 or count <= _MOST_NUMBERED_CLASSES):
        return "classification"
    if named or (repeated and count <= _MOST_NUMBERED_CLASSES):
        if named or (count > 2 and high - low > 10 * count):
            warn(
                f"{source}: {name!r} is taken as {count} classes, from {low:g} to {high:g}; if it "
                "is a quantity, give the task as regression"
            )
        return "classification"
    if repeated and low in (0, 1) and high - low + 1 == count:
        warn(
            f"{source}: {name!r} is taken as a quantity, from {low:g} to {high:g}; if it numbers "
            "classes, give the task as classification"
        )
    return "regression"


def _number_name(value: float) -> str:
    """One spelling for 1, 1.0 and 1,00."""
    return str(int(value)) if value == int(value) else repr(float(value))


def dataset_of(source: object, parts: Mapping[str, Part], task: str | None, name: str) -> Dataset:
    """From inputs and raw targets, by the names of `Dataset`'s parts. `name` is the targets'."""
    check_task(task)
    for role, (x, y) in parts.items():
        if not x.shape or not y.shape or len(x) != len(y) or not len(x):
            raise ValueError(
                f"{source}: the {role} part needs a target for each of its samples, but the inputs "
                f"have shape {x.shape} and the targets {y.shape}"
            )
        if 0 in x.shape:
            raise ValueError(f"{source}: the samples of the {role} part are empty: {x.shape}")
        if 0 in y.shape:
            raise ValueError(f"{source}: the targets of the {role} part are empty: {y.shape}")
        if y.dtype.kind not in ("biuf" if task == "regression" else "biufSU"):
            raise ValueError(f"{source}: the targets must be numbers, not {y.dtype}")
        for side, ours, first in zip(("samples", "targets"), (x, y), parts["train"], strict=True):
            if ours.shape[1:] != first.shape[1:]:
                raise ValueError(
                    f"{source}: the {side} have shape {first.shape[1:]} in the train part, and "
                    f"{ours.shape[1:]} in the {role} part"
                )
    joined = np.concatenate([_decoded(source, y) for _, y in parts.values()])
    targets, names = _numbered(source, name, joined, task)
    pieces = np.split(targets, np.cumsum([len(y) for _, y in parts.values()])[:-1])
    pairs = {role: (x, y) for (role, (x, _)), y in zip(parts.items(), pieces, strict=True)}
    return Dataset(**pairs, class_names=names)


def _decoded(source: object, y: NDArray[Any]) -> NDArray[Any]:
    """Bytes as str. A file's text may have any bits, which NumPy does not check."""
    if y.dtype.kind == "S":
        with suppress(UnicodeDecodeError):
            return np.char.decode(y, "utf-8")
    elif y.dtype.kind != "U" or y.ravel().view(f"{y.dtype.byteorder}u4").max() <= sys.maxunicode:
        return y
    raise ValueError(f"{source}: the targets are text, but not UTF-8 or Unicode")


def _warn_if_coarse(source: object, name: str, y: NDArray[Any], rounded: NDArray[Any]) -> None:
    errors, spreads = np.abs(y - rounded.astype(np.float64)).max(0), y.std(0)
    if np.any((errors > spreads / 100) & (y.min(0) < y.max(0))):
        warn(
            f"{source}: {name!r} lies around {y.mean():.6g}, where float32's seven digits round it "
            f"by up to {errors.max():.3g}, which is much of its spread; subtract a round number"
        )


def _numbered(
    source: object, name: str, y: NDArray[Any], task: str | None
) -> tuple[NDArray[Any], list[str] | None]:
    is_text, is_told = y.dtype.kind == "U", task is not None
    if y.dtype.kind == "f" and (wrong := np.argwhere(~np.isfinite(y))).size:
        raise ValueError(f"{source}: the target at index {wrong[0, 0]} is NaN or infinite")
    if y.shape[1:] == (1,):
        y = y[:, 0]
    one_hot = y.ndim == 2 and not is_text and np.isin(y, (0, 1)).all() and (y.sum(1) == 1).all()
    if one_hot and task != "regression":
        return y.argmax(1), [str(label) for label in range(y.shape[1])]
    if task is None and not is_text:
        # Integers may be any number of labels, so long as they count from 0 or 1.
        labels = y.dtype.kind in "biu" and 0 <= y.min() <= 1 and y.max() < max(y.size // 2, 256)
        task = "regression" if y.ndim > 1 else None if labels else likely_task(source, name, y)
    if task == "regression":
        if (largest := float(np.abs(y).max(initial=0))) > float(np.finfo(np.float32).max):
            raise ValueError(f"{source}: a target of {largest:g} is too large for float32")
        rounded = y.astype(np.float32)
        if y.dtype.itemsize > 2 and y.dtype != np.float32:
            _warn_if_coarse(source, name, y, rounded)
        return rounded[:, None] if y.ndim == 1 else rounded, None
    if y.dtype.kind in "iu" and 0 <= y.min() <= y.max() < max(y.size, 1000):
        if not is_told and (absent := np.setdiff1d(np.arange(int(y.max())), y)).size:
            warn(
                f"{source}: {name!r} is taken as the classes 0 to {y.max()}, though no sample has "
                f"{', '.join(map(str, absent[:5]))}{' and others' * (absent.size > 5)}; if it is a "
                "quantity, give the task as regression"
            )
        return y.astype(np.int64), [str(label) for label in range(int(y.max()) + 1)]
    values, places = np.unique(y, return_inverse=True)
    names = [v if isinstance(v, str) else _number_name(v) for v in values.tolist()]
    return places.reshape(y.shape).astype(np.int64), names
