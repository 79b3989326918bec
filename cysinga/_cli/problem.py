"""What a net is to learn: the task, and the data as they are split for training."""

import os
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cysinga import data
from cysinga._cli import console, options
from cysinga._cli.settings import NAMED_DATA, Settings
from cysinga._cli.tasks import Task, task_of
from cysinga.data import Columns, Dataset
from cysinga.data._array_files import naming
from cysinga.data._dataset import Part
from cysinga.data._load import holds_image_files
from cysinga.data._preprocessing import Preprocessing

_DEFAULT_FRACTION = 0.2


class Problem(NamedTuple):
    """The parts of the data, and how they are prepared.

    Attributes:
        validation: What is evaluated after each epoch, and `origin` where it comes from.
        is_split_off: Whether that was split off the training part.
        test: A further part, which is evaluated once at the end.
        augment: The augmentations of the training part.
    """

    task: Task
    train: Part
    validation: Part | None
    origin: str
    is_split_off: bool
    test: Part | None
    class_names: list[str] | None
    preprocessing: Preprocessing
    sample_weight: Any = None
    augment: tuple[str, ...] = ()

    @property
    def shape(self) -> tuple[Any, ...]:
        return self.task.modality.sample_shape(self.train[0], self.preprocessing)

    @property
    def outputs(self) -> int:
        return len(self.class_names) if self.class_names else int(self.train[1].shape[-1])

    def checksum(self) -> str:
        """Of the targets, as they are split. Unlike inputs, they do not vary with --image-size."""
        targets = (np.asarray(part[1]) for part in (self.train, self.validation) if part)
        sums = [zlib.crc32(y.reshape(len(y), -1)[:, 0].astype(float).tobytes()) for y in targets]
        return f"{zlib.crc32(repr(sums).encode()):08x}"

    def describe(self) -> str:
        (modality, target), column = self.task, getattr(self.preprocessing, "target", None)
        inputs = f"{len(self.train[0]):,} {modality.describe(self.shape)}"
        return inputs + target.describe(self.class_names or (), column)

    def with_preprocessing(self, **changes: Any) -> "Problem":
        return self._replace(preprocessing=self.preprocessing.replace(**changes))

    def relabelled(self, names: Sequence[str]) -> "Problem":
        """With the same classes in another order."""
        places = {name: label for label, name in enumerate(names)}
        labels = np.array([places[name] for name in self.class_names or ()])
        parts: dict[str, Any] = {
            role: (part[0], labels[part[1]])
            for role in ("train", "validation", "test")
            if (part := getattr(self, role)) is not None
        }
        return self._replace(**parts, class_names=list(names))


def count(part: Part) -> str:
    return f"{len(part[0]):,} sample{'' if len(part[0]) == 1 else 's'}"


def read_dataset(source: str, **arguments: Any) -> Dataset:
    """As `data.load`, which see. The source may also be the name of a well-known set."""
    if source not in NAMED_DATA:
        return data.load(source, **arguments)
    if unused := [name for name in arguments if name not in ("preprocessing", "class_names")]:
        raise ValueError(
            f"--{unused[0].replace('_', '-')} does not apply to {source}; give the files with "
            "--data"
        )
    dataset = data.load_digits() if source == "digits" else data.load_cifar10(None)
    if (names := arguments.get("class_names")) is not None and list(names) != dataset.class_names:
        raise ValueError(f"{source}: its classes are not the model's: {console.listed(names)}")
    return dataset


def read_problem(settings: Settings, preprocessing: Preprocessing | None = None) -> Problem:
    """With a `preprocessing`, the files are read as it expects."""
    source, reading = settings.data or "digits", options.reading(settings)
    size = (settings.image_size[0], settings.image_size[1]) if settings.image_size else None
    resizing = Preprocessing(resize=size, crop=size) if size else None
    if isinstance(preprocessing, Columns) and settings.target not in (None, preprocessing.target):
        # Another target need not be of the kind that the columns were learnt for.
        is_numeric = read_dataset(source, **reading).class_names is None
        reading["task"] = "regression" if is_numeric else "classification"
    how: dict[str, Any] = {"preprocessing": preprocessing or resizing}
    is_new = preprocessing is None and source not in NAMED_DATA and not reading
    if size and is_new and holds_image_files(source):
        how = {"size": size}  # which leaves the reader to learn the rest, such as their bit depth
    how |= {"sample_weight": settings.sample_weight} if settings.sample_weight else {}
    dataset = read_dataset(source, **how, **reading)
    _check_targets(source, dataset)
    with naming(source):
        learnt = dataset.preprocessing
    task = task_of(learnt, dataset.train[0].shape[1:], bool(dataset.class_names))

    def read_like(other: str, trained_on: Dataset) -> Dataset:
        expected = preprocessing or trained_on.preprocessing
        like = {"preprocessing": expected, "class_names": trained_on.class_names}
        return read_dataset(other, **like, **reading)

    wanted, test, is_split_off = settings.validation, dataset.test, False
    validation: Part | None
    if isinstance(wanted, str):
        other = read_like(wanted, dataset)
        validation, origin = other.validation or other.test or other.train, f"from {wanted}"
        if validation is other.train and os.path.realpath(wanted) == os.path.realpath(source):
            raise ValueError(f"{wanted}: --validation is the training data; give a fraction of it")
    elif wanted == 0:
        validation, origin = None, ""
    elif wanted is None and dataset.validation is not None:
        validation, origin = dataset.validation, "the data's validation part"
    elif wanted is None and test is not None:
        validation, origin, test = test, "the data's test part", None
    else:
        dataset, origin = _split(dataset, task, wanted or _DEFAULT_FRACTION, settings.seed or 0)
        validation, is_split_off = dataset.test, True
        if test is None:
            origin += ", as the data have no test part"
        elif task.modality.is_encoded_by_split:
            test = read_like(source, dataset).test
    train, names, own = dataset.train, dataset.class_names, dataset.preprocessing
    problem = Problem(
        task, train, validation, origin, is_split_off, test, names, own, dataset.sample_weight
    )
    changes = task.modality.size_arguments(source, size) if size else {}
    # Arrays of images come at their own size.
    return problem.with_preprocessing(**changes) if size and preprocessing is None else problem


def _split(dataset: Dataset, task: Task, fraction: float, seed: int) -> tuple[Dataset, str]:
    try:
        divided = dataset.split(fraction, seed=seed)
    except ValueError as error:
        error.add_note("give more data, another --validation, or --validation 0 to go without")
        raise
    return divided, f"split off {task.target.split}".format(share=f"{fraction * 100:g}%", seed=seed)


def _check_targets(source: str, dataset: Dataset) -> None:
    (x, y), names = dataset.train, dataset.class_names
    if names is not None and len(names) < 2:
        raise ValueError(f"{source}: it has only the class {names[0]!r}, and needs two or more")
    is_per_position = names is not None and x.shape == y.shape and x.dtype.kind in "iu"
    if not is_per_position and y.ndim != (2 if names is None else 1):
        raise ValueError(
            f"{source}: its targets have shape {y.shape}; the command learns one class or one row "
            "of numbers for each sample, and Model.fit the rest"
        )
