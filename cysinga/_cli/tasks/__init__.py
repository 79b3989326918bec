"""A task is a kind of input and a kind of target. The commands ask it, and test for neither."""

from typing import NamedTuple

from cysinga import data
from cysinga._cli.saved import Shape
from cysinga._cli.tasks.modalities import Images, Modality, Table, Text
from cysinga._cli.tasks.targets import Classes, NextToken, Numbers, Target
from cysinga._cli.tasks.texts import Continuation, Texts, Tokens
from cysinga.data._preprocessing import Preprocessing


class Task(NamedTuple):
    modality: Modality
    target: Target


def task_of(preprocessing: Preprocessing | None, shape: Shape | None, has_classes: bool) -> Task:
    """That of a dataset or of a saved model, whose samples have this `shape`."""
    if isinstance(preprocessing, data.Vocabulary):
        return Task(Text(), NextToken())
    target = Classes() if has_classes else Numbers()
    if isinstance(preprocessing, data.Tokenizer):
        return Task(Tokens(), Continuation()) if shape else Task(Texts(), target)
    if isinstance(preprocessing, data.Columns):
        return Task(Table(), target)
    return Task(Images() if len(shape or ()) == 3 else Modality(), target)
