"""Data sets, as NumPy arrays that a model takes as they are."""

from cysinga.data._cifar import load_cifar10
from cysinga.data._dataset import Dataset
from cysinga.data._digits import load_digits

__all__ = ["Dataset", "load_cifar10", "load_digits"]
