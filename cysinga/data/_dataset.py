"""What the loaders return."""

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

__all__ = ["Dataset"]


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Dataset:
    """Samples to train on and samples to test on.

    Attributes:
        train: (inputs, labels). Images are uint8, of shape (samples, channels, height, width).
        test: Likewise.
        class_names: The name that goes with each label.
    """

    train: tuple[NDArray[Any], NDArray[Any]]
    test: tuple[NDArray[Any], NDArray[Any]]
    class_names: list[str]

    def __repr__(self) -> str:
        return (
            f"<Dataset: {len(self.train[0])} training and {len(self.test[0])} test samples of "
            f"shape {self.train[0].shape[1:]}, in {len(self.class_names)} classes>"
        )
