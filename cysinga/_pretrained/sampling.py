"""From scores to tokens, and from tokens to text as it comes."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from cysinga import tensor
from cysinga._core import Device, Tensor, host_device
from cysinga._utils import validate
from cysinga.data._tokenizer import Tokenizer

TOKENS_PER_WAIT = 8
_CHUNK = 32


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

    def uniforms(self, count: int, device: Device) -> Tensor:
        """A row for each of the next draws. They are the same on every device."""
        return tensor.from_numpy(self._random.random((count, 1)), device)

    def draw(self, scores: Tensor, uniform: Tensor) -> Tensor:
        """A token of shape (1,), or -1 if the scores are not finite. Nothing waits for a GPU."""
        best = scores.max(keepdims=True)
        if not self._temperature:
            token = scores.argmax(keepdims=True)
        elif self._top_k is not None and self._top_k < len(scores):
            ids = _likeliest(scores, self._top_k)
            token = ids[self._sample(scores[ids], best, uniform)]
        else:
            token = self._sample(scores, best, uniform)
        return tensor.where(tensor.isfinite(best), token, -1)

    def _sample(self, scores: Tensor, best: Tensor, uniform: Tensor) -> Tensor:
        def weights_of(scores: Tensor) -> Tensor:
            return tensor.exp((scores.as_type("float64") - best) / self._temperature)

        weights = weights_of(scores)
        if self._top_p < 1:
            falling = weights_of(scores.sort(descending=True))  # float32 is quicker to sort
            totals = falling.cumsum()
            least = falling[(totals < self._top_p * totals[-1]).sum(keepdims=True)]
            weights = tensor.where(weights < least, 0, weights)
        totals = weights.cumsum()
        return (totals <= uniform * totals[-1]).sum(keepdims=True)


def _likeliest(scores: Tensor, count: int) -> Tensor:
    """Their ids, in order. They lie in the chunks with the best maxima, so little is sorted."""
    chunks = tensor.pad(scores, [(0, -len(scores) % _CHUNK)], constant_values=-np.inf)
    chunks = chunks.reshape(-1, _CHUNK)
    kept = chunks.max(1).topk(min(count, len(chunks)))[1].sort()
    places = chunks[kept].flatten().topk(count)[1].sort()
    return kept[places // _CHUNK] * _CHUNK + places % _CHUNK


def read_tokens(drawn: Iterator[Tensor], device: Device) -> Iterator[int]:
    """Reading waits for a GPU, so that runs ahead, perhaps past the end of the text."""
    count = 1 if device is host_device() else TOKENS_PER_WAIT
    while tokens := list(itertools.islice(drawn, count)):
        for token in tensor.concatenate(tokens).tolist():
            if token < 0:
                raise ValueError("generate: the model's output is NaN or infinite")
            yield token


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
