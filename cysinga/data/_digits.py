"""The handwritten digits that come with the package."""

import numpy as np

from cysinga.data._dataset import Dataset


def load_digits() -> Dataset:
    """1,797 handwritten digits of shape (1, 8, 8), with values from 0 to 16. It needs no network.

    Every fifth image of each digit is held out as the test set. They are from "Optical Recognition
    of Handwritten Digits" by E. Alpaydin and C. Kaynak, under CC BY 4.0: see ``digits-credit.txt``.

    Example:
        >>> digits = data.load_digits()
        >>> digits
        <Dataset: 1442 training and 355 test samples of shape (1, 8, 8), in 10 classes>
        >>> images, labels = digits.train
        >>> images.dtype, labels[:4].tolist()
        (dtype('uint8'), [0, 1, 2, 3])
    """
    from importlib.resources import files

    with files("cysinga.data").joinpath("digits.npz").open("rb") as file, np.load(file) as arrays:
        images, labels = arrays["images"], arrays["labels"].astype(np.int64)
    held_out = np.zeros(len(labels), bool)
    for digit in range(10):
        held_out[np.flatnonzero(labels == digit)[4::5]] = True
    return Dataset(
        train=(images[~held_out], labels[~held_out]),
        test=(images[held_out], labels[held_out]),
        class_names=list("0123456789"),
    )
