"""What a run was asked to do. It is saved, so that resuming needs no other option."""

import argparse
import dataclasses
import json
import os
from dataclasses import dataclass
from math import inf
from types import UnionType
from typing import Any, Self, get_args, get_origin

from cysinga._backends.settings import PRECISIONS
from cysinga._engine.autocast import AUTOCAST_DTYPES
from cysinga._pretrained.hub import is_hub_name

NAMED_DATA = ("digits", "cifar10")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The options of `train`, by their names. None leaves one to its default."""

    model: str | None = None
    configuration: dict[str, Any] | None = None  # what the model's file holds, if it is one
    data: str | None = None
    weights: str | None = None
    epochs: int | None = None
    lr: float | None = None
    batch_size: int | None = None
    seed: int | None = None
    device: str | None = None
    precision: str | None = None
    mixed_precision: str | None = None
    validation: float | str | None = None
    patience: int | None = None
    class_weight: str | dict[str, float] | None = None
    sample_weight: str | None = None
    freeze: bool | None = None
    lora: int | None = None
    compress: dict[str, Any] | None = None  # the options of DistOpt
    image_size: list[int] | None = None
    augment: list[str] | None = None
    target: str | None = None
    task: str | None = None
    ignore: list[str] | None = None
    categorical: list[str] | None = None
    layout: str | None = None
    encoding: str | None = None
    separator: str | None = None
    decimal: str | None = None
    header: int | None = None
    split: str | None = None  # no option, but `Problem.checksum`, to tell that the data changed

    @classmethod
    def of(cls, options: argparse.Namespace, configuration: dict[str, Any] | None) -> Self:
        """Paths become absolute, so that a run resumes from any folder."""
        given: dict[str, Any] = {name: getattr(options, name, None) for name in vars(cls())}
        given["configuration"] = configuration
        target = given["target"] or ""
        is_path = {
            "model": configuration is not None,
            "data": given["data"] not in NAMED_DATA,
            "weights": not is_hub_name(str(given["weights"])),
            "validation": isinstance(given["validation"], str),
            "target": os.path.isfile(target) and target.endswith((".npy", ".gz", "ubyte")),
        }
        for name in is_path:
            if is_path[name] and given[name] is not None:
                given[name] = os.path.abspath(os.path.expanduser(str(given[name])))
        return cls(**given)

    @classmethod
    def from_json(cls, content: bytes) -> Self:
        """No parser of options has checked what a file holds."""
        settings = cls(**json.loads(content))
        for field in dataclasses.fields(cls):
            if not _is_of(getattr(settings, field.name), field.type):
                raise ValueError(f"{field.name} is not of {field.type}")
        if settings.precision not in (None, *PRECISIONS):
            raise ValueError("there is no such precision")
        if settings.mixed_precision not in (None, *AUTOCAST_DTYPES):
            raise ValueError("there is no such mixed precision")
        return settings

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def resumed_with(self, asked: "Settings", *, has_trained: bool) -> Self:
        """These saved settings, once `asked` is known to agree with them.

        The device and the compression may change, and so may the path of files that have moved.
        The checkpoint itself notices other data.
        """
        changes, conflicts = {}, []
        for name, value in asked.given().items():
            saved = getattr(self, name)
            if name == "precision" and has_trained:
                saved = saved or "highest"  # as in every run of a release that had no other
            if saved == value:
                continue
            is_path = name in ("data", "weights", "validation") and isinstance(saved, str)
            has_moved = is_path and os.path.isabs(saved) and not os.path.exists(saved)
            is_file = name == "model" and None not in (self.configuration, asked.configuration)
            is_open = name in ("device", "compress") or (saved is None and not has_trained)
            if is_open or has_moved or is_file:
                changes[name] = value
            elif name != "configuration":
                flag = "MODEL" if name == "model" else f"--{name.replace('_', '-')}"
                conflicts.append(f"{flag} was {_shown(saved)} and is now {_shown(value)}")
            elif saved is not None:
                conflicts.append(f"{asked.model} has changed")
        if conflicts:
            raise ValueError(
                f"the run cannot be resumed with other settings: {'; '.join(conflicts)}. Leave "
                "those out, or start a new run from its model with --weights"
            )
        return dataclasses.replace(self, **changes)


def _is_of(value: Any, kind: Any) -> bool:
    """No option takes a number below 0, or beyond 64 bits."""
    if isinstance(kind, UnionType):
        return any(_is_of(value, each) for each in get_args(kind))
    if kind in (int, float):
        return type(value) in (int, kind) and 0 <= value < (2**64 if type(value) is int else inf)
    if get_origin(kind) is list:
        return isinstance(value, list) and all(_is_of(item, *get_args(kind)) for item in value)
    return isinstance(value, get_origin(kind) or kind)


def _shown(value: object) -> str:
    if isinstance(value, list):
        return ",".join(map(str, value)) or "none"
    return "not given" if value is None else "given" if value is True else str(value)
