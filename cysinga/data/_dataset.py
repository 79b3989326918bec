"""What the loaders return."""

import dataclasses
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from cysinga._utils import validate
from cysinga.data._preprocessing import Preprocessing
from cysinga.data._rows import Rows, subset

Part = tuple[Rows, NDArray[Any]]

_SAMPLED_VALUES = 4_000_000


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Dataset:
    """Samples to train on, and perhaps samples to test on.

    Attributes:
        train: (inputs, targets). Images are of shape (samples, channels, height, width). Inputs
            that stay on disk are a memory map, or an object that is indexed like one.
        test: Likewise, or None. `split` makes one.
        validation: A third part, where the files have both that and a test part.
        class_names: The name that goes with each label, or None if the targets are numbers.
        sample_weight: How much each training sample counts, if a table's column says.

    Example:
        >>> x, y = np.array([[1.0, 10.0], [3.0, 50.0]]), np.array([0, 1])
        >>> dataset = data.Dataset(train=(x, y), class_names=["low", "high"])
        >>> dataset
        <Dataset: 2 training and no test samples of shape (2,), in 2 classes>
        >>> dataset.preprocessing
        Preprocessing(mean=[2.0, 30.0], scale=[1.0, 0.05])
    """

    train: Part
    test: Part | None = None
    validation: Part | None = None
    class_names: list[str] | None = None
    sample_weight: Any = None

    @cached_property
    def preprocessing(self) -> Preprocessing:
        """What a model of these data should have as its `preprocessing`.

        It is learnt from the training part alone. It gives each channel or column, and a numeric
        target, mean 0 and variance 1, and brings other images to the size and colours of these.
        """
        return self._learn()

    def split(self, fraction: float = 0.2, *, seed: int = 0) -> Self:
        """A Dataset whose test part is this fraction of the training samples, drawn at random.

        Each class is split in that proportion, and keeps at least one training sample. The parts
        that were held out before are dropped. Of a text, it is the end that is held out.

        Example:
            >>> labels = np.repeat([0, 1], [80, 20])
            >>> dataset = data.Dataset(train=(np.zeros((100, 3)), labels), class_names=["a", "b"])
            >>> np.bincount(dataset.split(0.25).test[1]).tolist()
            [20, 5]
        """
        fraction = validate.real("split", "fraction", fraction, high=1)
        seed = validate.integer("split", "seed", seed, minimum=0)
        held = self._held_out(fraction, seed)
        if not 0 < held.sum() < len(held):
            raise ValueError(
                f"split: {fraction} would hold out {held.sum()} of {len(held)} samples"
            )
        return self._divided(held)

    def __repr__(self) -> str:
        tested = "no" if self.test is None else len(self.test[0])
        targets = (
            f"in {len(self.class_names)} classes" if self.class_names else "with numeric targets"
        )
        return (
            f"<Dataset: {len(self.train[0])} training and {tested} test samples of "
            f"shape {self.train[0].shape[1:]}, {targets}>"
        )

    def _held_out(self, fraction: float, seed: int) -> NDArray[np.bool_]:
        labels = np.asarray(self.train[1]) if self.class_names else np.zeros(0)
        if labels.shape != (len(self.train[0]),):
            labels = np.zeros(len(self.train[0]), np.int64)
        # RandomState's stream is frozen, so a split outlasts an upgrade of NumPy.
        order = np.random.RandomState(np.random.MT19937(seed)).permutation(len(labels))
        order = order[np.argsort(labels[order], kind="stable")]
        _, starts, sizes = np.unique(labels[order], return_index=True, return_counts=True)
        quotas = np.minimum(np.floor(sizes * fraction).astype(np.int64), sizes - 1)
        # What rounding down left over goes to the classes that it cost the most.
        spare = np.flatnonzero(quotas < sizes - 1)
        spare = spare[np.argsort((quotas - sizes * fraction)[spare], kind="stable")]
        quotas[spare[: round(fraction * len(labels)) - quotas.sum()]] += 1
        held = np.zeros(len(labels), bool)
        held[order] = np.arange(len(labels)) < np.repeat(starts + quotas, sizes)
        return held | (fraction == 1)

    def _divided(self, held: NDArray[np.bool_]) -> Self:
        x, y = self.train
        kept, out = np.flatnonzero(~held), np.flatnonzero(held)
        return dataclasses.replace(
            self,
            train=(subset(x, kept), y[kept]),
            test=(subset(x, out), y[out]),
            validation=None,
            sample_weight=None if self.sample_weight is None else self.sample_weight[kept],
        )

    def _learn(self) -> Preprocessing:
        x, y = self.train
        sample_shape = x.shape[1:]
        # Evenly spaced samples tell the mean well enough, and spare reading all of a large set.
        count = min(len(x), max(_SAMPLED_VALUES // max(math.prod(sample_shape), 1), 100))
        values = np.asarray(x[np.arange(count) * len(x) // count])
        settings = {} if self.class_names else target_scaling(y)
        if len(sample_shape) == 3:
            mean, scale = mean_and_scale(values, (0, 2, 3))
            return self._framing().replace(mean=mean, scale=scale, **settings)
        if values.dtype == np.uint8 or not sample_shape:  # most likely pixels, in a row
            mean, scale = mean_and_scale(values, None)
        else:
            mean, scale = mean_and_scale(values, tuple(range(values.ndim - 1)))
            mean, scale = (v.reshape((1,) * (values.ndim - 2) + v.shape) for v in (mean, scale))
        return Preprocessing(mean=mean, scale=scale, **settings)

    def _framing(self) -> Preprocessing:
        channels, height, width = self.train[0].shape[1:]
        size = (height, width)
        return Preprocessing(
            resize=size, crop=size, channels=channels if channels in (1, 3) else None
        )


def mean_and_scale(
    values: NDArray[Any], axes: tuple[int, ...] | None, constant_scale: float = 1
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """What standardises the values. A constant, up to its rounding, is only centred."""
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        raise ValueError("the training samples have values that are NaN or infinite")
    mean, deviation = values.mean(axes, np.float64), values.std(axes, np.float64)
    low, high = (np.asarray(end, np.float64) for end in (values.min(axes), values.max(axes)))
    varies = high - low > 4 * np.spacing(np.abs(high))
    return np.asarray(mean), np.where(varies, 1 / np.where(varies, deviation, 1), constant_scale)


def target_scaling(targets: NDArray[Any]) -> dict[str, Any]:
    """`Preprocessing`'s arguments for numeric targets."""
    values = np.asarray(targets)
    if values.shape[1:] != (1,) and np.isin(values, (0, 1)).all():
        return {}  # tags or masks, which a binary cross-entropy needs as they are
    mean, scale = mean_and_scale(values, (0,) if values.ndim == 2 and values.shape[1] > 1 else None)
    return {"target_mean": mean, "target_scale": scale}
