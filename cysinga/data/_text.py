"""Text, cut into windows for predicting the next token."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from cysinga._utils import validate
from cysinga.data._array_files import naming
from cysinga.data._dataset import Dataset, Part
from cysinga.data._encodings import Vocabulary, tokens_of
from cysinga.data._paths import PathLike, entries, existing, part_named, read_text
from cysinga.data._preprocessing import Preprocessing, inputs_for
from cysinga.data._tokenizer import Tokenizer


def load_text(
    path: PathLike,
    window: int = 64,
    *,
    stride: int | None = None,
    unit: str = "character",
    encoding: str | None = None,
    preprocessing: Preprocessing | None = None,
) -> Dataset:
    """Windows of token ids, of shape (samples, window). The targets are the same, one token later.

    The result's `preprocessing` is a `Vocabulary` of every token in the text, sorted. The windows
    are read-only views of one int32 array, so overlapping ones take no more memory.

    Args:
        path: A text file, or a folder whose ``.txt`` files are joined in the order of their names.
            Beside a ``train.txt``, those named ``test`` and ``valid`` are held out.
        stride: The distance between the starts of two windows. The default is `window`.
        unit: ``"character"`` or ``"word"``.
        encoding: That of a file which is neither UTF-8 nor cp1252, and has no byte-order mark.
        preprocessing: A model's `Vocabulary` or `Tokenizer`, to use in place of a new one.

    Example:
        >>> from pathlib import Path
        >>> _ = Path("verse.txt").write_text("to be, or not to be")
        >>> verse = data.load_text("verse.txt", window=8)
        >>> (inputs, targets), vocabulary = verse.train, verse.preprocessing
        >>> inputs.shape
        (2, 8)
        >>> vocabulary.decode(inputs[0]), vocabulary.decode(targets[0])
        ('to be, o', 'o be, or')
    """
    window = validate.integer("load_text", "window", window)
    stride = window if stride is None else validate.integer("load_text", "stride", stride)
    if not isinstance(preprocessing, Vocabulary | Tokenizer | None):
        raise TypeError(
            f"{path}: text needs a Vocabulary, and the model takes {inputs_for(preprocessing)}"
        )
    texts = {
        role: "\n".join(read_text(file, encoding) for file in files)
        for role, files in _files(existing(path)).items()
    }
    if not texts["train"].strip():
        raise ValueError(f"{path}: there is no text in it")
    if (vocabulary := preprocessing) is None:
        tokens = {token for text in texts.values() for token in set(tokens_of(text, unit))}
        vocabulary = Vocabulary(tokens=sorted(tokens), unit=unit)
    parts: dict[str, Part] = {}
    for role, text in texts.items():
        with naming(path if len(texts) == 1 else f"{path}, {role} part"):
            ids = vocabulary.encode(text)
            if len(ids) <= window:
                units = f"{getattr(vocabulary, 'unit', 'token')}s"
                raise ValueError(
                    f"it has {len(ids)} {units}, and a window of {window} needs {window + 1}"
                )
        windows = sliding_window_view(ids, window + 1)[::stride]
        parts[role] = windows[:, :-1], windows[:, 1:]
    return _Corpus(
        **parts,
        class_names=list(vocabulary.tokens) if isinstance(vocabulary, Vocabulary) else None,
        _vocabulary=vocabulary,
        _overlapping=(window - 1) // stride,
    )


def _files(path: Path) -> dict[str, list[Path]]:
    """Those of each part."""
    if not path.is_dir():
        return {"train": [path]}
    files = [Path(e) for e in entries(path) if e.name.lower().endswith(".txt") and e.is_file()]
    roles = {file: part_named(file.stem.replace(".", " ")) for file in files}
    if "train" not in roles.values():
        return {"train": files}
    parts: dict[str, list[Path]] = {}
    for file, role in roles.items():
        parts.setdefault(role or "train", []).append(file)
    if "test" not in parts and "validation" in parts:
        parts["test"] = parts.pop("validation")
    return parts


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class _Corpus(Dataset):
    _vocabulary: Vocabulary | Tokenizer
    _overlapping: int  # how many of the next windows share a target with one

    def _learn(self) -> Preprocessing:
        return self._vocabulary

    def _held_out(self, fraction: float, seed: int) -> NDArray[np.bool_]:
        count = len(self.train[0])
        return np.arange(count) >= count - round(fraction * count)

    def _divided(self, held: NDArray[np.bool_]) -> Self:
        (x, y), start = self.train, int(held.argmax())
        stop = start - self._overlapping
        if stop < 1:
            raise ValueError("split: the text is too short: every window overlaps the test part")
        train, test = (x[:stop], y[:stop]), (x[start:], y[start:])
        return dataclasses.replace(self, train=train, test=test, validation=None)
