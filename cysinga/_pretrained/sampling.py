"""From scores to tokens, and from tokens to text as it comes."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cysinga import tensor
from cysinga._utils import validate
from cysinga.data._tokenizer import Tokenizer


class Sampler:
    def __init__(
        self, temperature: float, top_k: int | None, top_p: float, seed: int | None
    ) -> None:
        self._temperature = validate.real("generate", "temperature", temperature)
        self._top_k = top_k if top_k is None else validate.integer("generate", "top_k", top_k)
        self._top_p = validate.real("generate", "top_p", top_p, high=1)
        if seed is None:
            seed = int(tensor.randint(0, 2**31, 1).item()) if self._temperature else 0
        self._random = np.random.default_rng(validate.integer("generate", "seed", seed, minimum=0))

    def draw(self, scores: NDArray[Any]) -> int:
        best = int(scores.argmax())
        if not np.isfinite(scores[best]):
            raise ValueError("generate: the model's output is NaN or infinite")
        if not self._temperature:
            return best
        ids = np.arange(len(scores))
        if self._top_k is not None and self._top_k < len(ids):
            ids = np.sort(np.argpartition(-scores, self._top_k - 1)[: self._top_k])
        weights = np.exp((scores[ids].astype(float) - scores[best]) / self._temperature)
        if self._top_p < 1:
            falling = np.sort(weights)[::-1]
            totals = falling.cumsum()
            weights[weights < falling[np.searchsorted(totals, self._top_p * totals[-1])]] = 0
        totals = weights.cumsum()
        return int(ids[np.searchsorted(totals, self._random.random() * totals[-1], "right")])


def until_stop(
    tokens: Iterable[int], before: list[int], tokenizer: Tokenizer, stops: Sequence[str]
) -> Iterator[str]:
    """The text of the tokens, in pieces. Those `before` them decide whether it starts with a space.

    What may be part of a character or of a stop is held back until that is known.
    """
    ids, text, given = list(before), "", 0
    start = len(tokenizer.decode(ids))
    for token in tokens:
        ids.append(token)
        text = tokenizer.decode(ids)[start:]
        if found := [text.index(stop) for stop in stops if stop in text]:
            text = text[: min(found)]
            break
        sure = len(text.rstrip("\ufffd"))
        begun = (n for stop in stops for n in range(len(stop)) if text[:sure].endswith(stop[:n]))
        if (sure := sure - max(begun, default=0)) > given:
            yield text[given:sure]
            given = sure
    if text[given:]:
        yield text[given:]
