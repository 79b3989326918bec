"""The preprocessing of tables and of text: how their values become numbers."""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cysinga import tensor
from cysinga._io.config import saveable
from cysinga._utils import validate
from cysinga.data._dates import FORMATS
from cysinga.data._preprocessing import Preprocessing, _as_floats, _constants
from cysinga.tensor import Tensor

_WORD = re.compile(r"\w+(?:['\u2019]\w+)*|\S|\n")
TEXT = "text"
_SEASONS = (365.2425, 7, 1)  # in days


@saveable
class Columns(Preprocessing):
    """The preprocessing of a table, which `load_csv` learns.

    Its input has a number for each column: the value, a date's days since 1970, NaN for either
    if it is missing, or the index of the category, -1 if that is unknown. It fills in missing
    values, computes ``(x - mean) * scale``, and gives each category a one-hot column. For each
    date, six more columns come last: the sine and cosine of its time of year, of week and of day.

    Args:
        names: The input columns, in order.
        categories: For each column, its categories, or None if it holds numbers.
        fill: For each column, what stands in for a missing number.
        target: The name of the column that is predicted.
        formats: For each column, `strptime`'s format if it holds dates, "text" if it holds numbers
            that a DataFrame may have as text, or None.
        one_hot: If False, the indices of categories and missing values pass as they are, for a
            net that embeds them.

    Example:
        >>> columns = data.Columns(
        ...     names=["area", "town"], categories=[None, ["Bern", "Chur"]], fill=[50, -1]
        ... )
        >>> columns(tensor.from_numpy([[80, 1], [np.nan, -1]])).tolist()
        [[80.0, 0.0, 1.0], [50.0, 0.0, 0.0]]
    """

    _takes = "a table"

    # For pickles that were made without them.
    _formats: tuple[str | None, ...] = ()
    _one_hot: bool = True

    def __init__(
        self,
        *,
        names: Sequence[str],
        categories: Sequence[Sequence[str] | None],
        fill: ArrayLike,
        mean: ArrayLike | None = None,
        scale: ArrayLike | None = None,
        target: str | None = None,
        target_mean: ArrayLike | None = None,
        target_scale: ArrayLike | None = None,
        formats: Sequence[str | None] | None = None,
        one_hot: bool = True,
    ) -> None:
        super().__init__(mean=mean, scale=scale, target_mean=target_mean, target_scale=target_scale)
        self._names = _distinct("Columns", "names", names)
        self._categories = tuple(
            None if known is None else _distinct("Columns", "categories", known)
            for known in categories
        )
        if len(self._categories) != len(self._names):
            raise ValueError(f"Columns: {len(names)} names, but {len(categories)} categories")
        self._target = target
        self._constants |= _constants(fill=fill)
        self._formats, self._one_hot = (
            tuple(formats or ()),
            validate.flag("Columns", "one_hot", one_hot),
        )
        if len(self.formats) != len(names) or not set(self.formats) <= {None, TEXT, *FORMATS}:
            raise ValueError(f"Columns: each name needs a known format or None, unlike {formats}")
        if dates := [place for place, form in enumerate(self.formats) if form in FORMATS]:
            self._constants["dates"] = tensor.from_numpy(np.repeat(dates, 2 * len(_SEASONS)))
            periods = np.tile(np.repeat(_SEASONS, 2), len(dates))
            self._constants |= _constants(period=periods, phase=np.arange(len(periods)) % 2 / 4)
        if one_hot and any(known is not None for known in self._categories):
            # For each output: the column that it comes from, and its category or -1.
            codes = [[-1] if known is None else range(len(known)) for known in self._categories]
            source = np.repeat(np.arange(len(codes)), list(map(len, codes)))
            self._constants["source"] = tensor.from_numpy(source.astype(np.int64))
            self._constants |= _constants(code=[code for some in codes for code in some])

    @property
    def names(self) -> tuple[str, ...]:
        return self._names

    @property
    def categories(self) -> tuple[tuple[str, ...] | None, ...]:
        return self._categories

    @property
    def formats(self) -> tuple[str | None, ...]:
        return self._formats or (None,) * len(self._names)

    @property
    def fill(self) -> NDArray[np.float64] | None:
        return self._read("fill")

    @property
    def target(self) -> str | None:
        return self._target

    def __call__(self, x: Tensor) -> Tensor:
        x = _as_floats(x)
        if x.shape[1:] != (len(self._names),):
            raise ValueError(
                f"Columns: expected rows of {len(self._names)} values, not a batch of {x.shape}"
            )
        filled = tensor.where(tensor.isnan(x), self._aligned("fill", x), x) if self._one_hot else x
        if "dates" not in self._constants:
            return self._encoded(filled)
        days = tensor.take(filled, self._constant("dates", x), axis=1)
        period, phase = (self._constant(name, x).as_type(x.dtype) for name in ("period", "phase"))
        turns = days / period + phase
        seasons = tensor.sin((turns - tensor.floor(turns)) * (2 * math.pi))
        return tensor.concatenate([self._encoded(filled), seasons], axis=1)

    def _encoded(self, x: Tensor) -> Tensor:
        if "source" not in self._constants:
            return super().__call__(x)
        source, code = self._constant("source", x), self._constant("code", x).as_type(x.dtype)
        one_hot = (tensor.take(x, source, axis=1) == code).as_type(x.dtype)
        numbers = tensor.take(super().__call__(x), source, axis=1)
        return tensor.where(code >= 0, one_hot, numbers)

    def _require_order(self, caller: str, x: object) -> None:
        """For a table that is taken as an array, whose columns must be in their places."""
        given = list(getattr(x, "columns", ()))
        for name, ours in zip(given, self._names, strict=False):
            if name != ours and (name in self._names or ours in given):
                raise ValueError(
                    f"{caller}: the model takes {ours!r} where the column {name!r} is; pass "
                    "frame[list(model.preprocessing.names)]"
                )

    def __repr__(self) -> str:
        shown = [
            name + " (dates)" * (form in FORMATS)
            if known is None
            else f"{name} ({len(known)} categories)"
            for name, known, form in zip(self._names, self._categories, self.formats, strict=True)
        ]
        if len(shown) > 20:
            shown[20:] = [f"and {len(shown) - 20} more"]
        return f"<Columns: {', '.join(shown)}; target {self._target}>"

    def _arguments(self) -> dict[str, Any]:
        return {
            "names": self._names,
            "categories": self._categories,
            "target": self._target,
            **self._lists("fill", "mean", "scale", "target_mean", "target_scale"),
            **({"formats": self._formats} if any(self._formats) else {}),
            **({} if self._one_hot else {"one_hot": False}),
        }


@saveable
class Vocabulary(Preprocessing):
    """The tokens of a text, which `load_text` finds.

    As a model's `preprocessing` it is saved with the model, and lets token ids through unchanged.

    Args:
        tokens: The token that goes with each id.
        unit: ``"character"``, or ``"word"``, where a punctuation mark or line break is a word too.

    Example:
        >>> vocabulary = data.Vocabulary(tokens=["be", "not", "or", "to"], unit="word")
        >>> vocabulary.encode("to be or not to be").tolist()
        [3, 0, 2, 1, 3, 0]
        >>> vocabulary.decode([1, 3, 0])
        'not to be'
    """

    _takes = "plain text"

    def __init__(self, *, tokens: Sequence[str], unit: str = "character") -> None:
        super().__init__()
        if unit not in ("character", "word"):
            raise ValueError(f"Vocabulary: unit must be 'character' or 'word', not {unit!r}")
        self._tokens, self._unit = _distinct("Vocabulary", "tokens", tokens), unit

    @property
    def tokens(self) -> tuple[str, ...]:
        return self._tokens

    @property
    def unit(self) -> str:
        return self._unit

    def __len__(self) -> int:
        return len(self._tokens)

    def encode(self, text: str) -> NDArray[np.int32]:
        """The ids of the text's tokens. Its accents are composed or decomposed if need be."""
        ids = {token: index for index, token in enumerate(self._tokens)}
        unknown = []
        for form in (None, "NFC", "NFD"):
            spelt = text if form is None else unicodedata.normalize(form, text)
            try:
                return np.fromiter(map(ids.__getitem__, tokens_of(spelt, self._unit)), np.int32)
            except KeyError as error:
                unknown.append(error)
        raise ValueError(f"the {self._unit} {unknown[1]} is not in the vocabulary")

    def decode(self, ids: ArrayLike) -> str:
        """The text of a sequence of ids. Words are joined by spaces."""
        array = np.atleast_1d(tensor.to_numpy(ids) if isinstance(ids, Tensor) else ids)
        if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
            raise ValueError(f"decode: expected a row of integers, not {array.dtype} {array.shape}")
        if (wrong := array[(array < 0) | (array >= len(self))]).size:
            raise IndexError(f"decode: {wrong[0]} is not an id in a vocabulary of {len(self)}")
        tokens = [self._tokens[index] for index in array.tolist()]
        return (
            "".join(tokens)
            if self._unit == "character"
            else re.sub(" ?\n ?", "\n", " ".join(tokens))
        )

    def __call__(self, x: Tensor) -> Tensor:
        return x

    def __repr__(self) -> str:
        return f"<Vocabulary: {len(self)} {self._unit}s>"

    def _arguments(self) -> dict[str, Any]:
        return {"tokens": self._tokens, "unit": self._unit}


def tokens_of(text: str, unit: str) -> Iterable[str]:
    return text if unit == "character" else (match[0] for match in _WORD.finditer(text))


def _distinct(owner: str, role: str, values: Sequence[str]) -> tuple[str, ...]:
    if isinstance(values, str) or not all(isinstance(value, str) for value in values):
        raise TypeError(f"{owner}: {role} must be a list of strings, not {values!r}")
    if not len(values) or len(set(values)) != len(values):
        raise ValueError(f"{owner}: {role} must all differ, and be at least one")
    return tuple(map(str, values))
