"""Reading data sets into arrays that a model takes as they are, and cutting them into batches."""

from cysinga.data._arrays import load_idx, load_numpy
from cysinga.data._batches import Batches
from cysinga.data._cifar import load_cifar10, load_cifar100
from cysinga.data._dataset import Dataset
from cysinga.data._digits import load_digits
from cysinga.data._encodings import Columns, Vocabulary
from cysinga.data._images import load_images, read_images
from cysinga.data._load import load
from cysinga.data._paths import DataWarning
from cysinga.data._table import load_csv, read_rows
from cysinga.data._text import load_text
from cysinga.data._tokenizer import Tokenizer

__all__ = [
    "Batches",
    "Columns",
    "DataWarning",
    "Dataset",
    "Tokenizer",
    "Vocabulary",
    "load",
    "load_cifar10",
    "load_cifar100",
    "load_csv",
    "load_digits",
    "load_idx",
    "load_images",
    "load_numpy",
    "load_text",
    "read_images",
    "read_rows",
]
