"""Language models: learning the next token, and writing with a cache of keys and values."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, Self, overload

import numpy as np
from numpy.typing import NDArray

from cysinga import autograd, functional, tensor
from cysinga._model import History
from cysinga._model.frames import from_frame
from cysinga._model.objective import Criterion, Metrics
from cysinga._pretrained.model import Pretrained, _kind_of_first
from cysinga._pretrained.sampling import Sampler, read_tokens, until_stop
from cysinga._pretrained.text import TextModel, layout_of, pooled, texts_of
from cysinga._utils import validate
from cysinga.data._paths import warn
from cysinga.data._sequences import IGNORED, Tokens, TokenTargets
from cysinga.data._tokenizer import Messages
from cysinga.layer._composed import composed
from cysinga.layer._quantized import QuantizedEmbedding
from cysinga.opt import Optimizer
from cysinga.tensor import Tensor

_LEAST_CAPACITY = 256


@composed
class LanguageModel(TextModel):
    """What `zoo.pretrained` gives for a model that predicts the next token.

    `fit` and `evaluate` take strings or conversations with no targets, and learn each token from
    those before it. `predict` gives the scores of the token after each string, as (samples,
    vocabulary). For ids of shape (samples, length) it gives those at every position.
    """

    stop_ids: Sequence[int] = ()

    def forward(self, *inputs: Any, **named: Any) -> Any:
        return self._scores(self.backbone(*inputs, **named))

    def compile(
        self, optimizer: Optimizer | None, loss: Criterion, metrics: Metrics = None, **options: Any
    ) -> Self:
        """As `Model.compile`. The library's losses and metrics are set to leave out the padding,
        whose target is -100."""
        listed: Any = metrics
        if isinstance(metrics, Mapping):
            listed = {name: _without_padding(it) for name, it in metrics.items()}
        elif isinstance(metrics, list | tuple):
            listed = list(map(_without_padding, metrics))
        return super().compile(
            optimizer, _without_padding(loss), _without_padding(listed), **options
        )

    def fit(self, x: Any, y: Any = None, *, batch_size: int = 8, **options: Any) -> History:
        if (pair := self._next_tokens("fit: validation", options.get("validation"))) is not None:
            options["validation"] = pair
        return super().fit(x, y, batch_size=batch_size, **options)

    def evaluate(self, x: Any, y: Any = None, *, batch_size: int = 8) -> dict[str, float]:
        return super().evaluate(x, y, batch_size=batch_size)

    def predict(self, x: Any, *, batch_size: int = 8) -> Any:
        if _texts_or_chats("predict", x) is None:
            return super().predict(x, batch_size=batch_size)
        inputs = self._inputs("predict", x)
        return self._outputs("predict", LanguageModel._last_scores_step, inputs, batch_size)

    @overload
    def generate(
        self, prompt: str | Messages, *, stream: Literal[True], **options: Any
    ) -> Iterator[str]: ...
    @overload
    def generate(
        self, prompt: str | Messages, max_new_tokens: int = ..., **options: Any
    ) -> str: ...
    def generate(  # type: ignore[misc]
        self,
        prompt: str | Messages,
        max_new_tokens: int = 100,
        *,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        stop: str | Sequence[str | int] = (),
        stream: bool = False,
    ) -> str | Iterator[str]:
        """The text that follows the prompt, up to the model's own end of text.

        Args:
            prompt: A str to continue, or a conversation to answer: a list of dicts of "role" and
                "content", which goes through the model's chat template.
            temperature: What the scores are divided by. 0 always takes the likeliest token.
            top_k: Draw only among this many of the likeliest tokens,
            top_p: and of those, among the fewest whose probabilities add up to this.
            seed: For the draws. By default they follow `cysinga.seed`.
            stop: Strings and token ids that end the text, and are not part of it.
            stream: Whether to give an iterator of pieces, as they become known.
        """
        tokenizer, context = self._tokenizer("generate"), self.backbone.context
        count = validate.integer("generate", "max_new_tokens", max_new_tokens, minimum=0)
        sampler = Sampler(temperature, top_k, top_p, seed)
        stops = [stop] if isinstance(stop, str | int) else list(stop)
        if not all(it != "" and isinstance(it, str | int | np.integer) for it in stops):
            raise TypeError(f"generate: stop takes strings and token ids, not {stop!r}")
        ids = tokenizer.encode(prompt).tolist() or list(self.stop_ids[:1])
        if not 0 < len(ids) < context:
            raise ValueError(
                f"generate: the prompt has {len(ids):,} tokens, and must have 1 to {context - 1:,}"
            )
        texts = [it for it in stops if isinstance(it, str)]
        # A special token leaves no text to be found.
        ends = {*self.stop_ids, *stops, *map(tokenizer._backend.token_to_id, texts)}
        tokens = self._tokens_after(ids, count, sampler, ends)
        pieces = until_stop(tokens, ids[-8:], tokenizer, texts)
        return pieces if validate.flag("generate", "stream", stream) else "".join(pieces)

    def _tokens_after(
        self, ids: list[int], count: int, sampler: Sampler, ends: Any
    ) -> Iterator[int]:
        context = self.backbone.context
        drawn = self._draws_after(ids, min(count, context - len(ids)), sampler)
        for token in read_tokens(drawn, self._input_device()):
            if token in ends:
                return
            yield token
        if len(ids) + count > context:
            warn(f"generate: stopped at the {context:,} tokens that the model takes")

    def _draws_after(self, ids: list[int], count: int, sampler: Sampler) -> Iterator[Tensor]:
        """Each token goes into the next step without leaving the device."""
        device, context, blocks = self._input_device(), self.backbone.context, self.backbone.blocks
        capacity = min(max(1 << (len(ids) + count - 1).bit_length(), _LEAST_CAPACITY), context)
        attention = blocks[0].attention
        heads = getattr(attention.key, "base", attention.key).out_features // attention.depth
        cache = tensor.zeros((len(blocks), 2, heads, capacity, attention.depth), device=device)
        tokens, uniforms = tensor.from_numpy(np.array(ids), device), sampler.uniforms(count, device)
        position = tensor.full(1, len(ids) - 1, "int64", device=device)
        for step in range(count):
            with self._mode(training=False), autograd.no_grad():
                if step:
                    position = position + 1
                    scores = self._run(LanguageModel._decode_step, tokens, position, cache)
                else:
                    scores = self._scores(self.backbone(tokens[None], cache=cache)[0, -1])
                tokens = sampler.draw(scores, uniforms[step])
            yield tokens

    def _decode_step(self, token: Tensor, position: Tensor, cache: Tensor) -> Tensor:
        ids = tensor.maximum(token, 0)[None]  # a GPU runs on past a draw that has failed
        return self._scores(self.backbone(ids, position_ids=position[None], cache=cache)[0, 0])

    def _last_scores_step(self, inputs: Any) -> Tensor:
        return self._scores(pooled(self._features_step(inputs), "last", *layout_of(inputs)))

    def _scores(self, features: Tensor) -> Tensor:
        table = self.backbone.tokens
        if self.head is not None:
            found: Tensor = self.head(features)
            return found
        if isinstance(table, QuantizedEmbedding):
            return table.scores(features)
        return functional.linear(features, table.weight)

    def _inputs(self, caller: str, x: Any) -> Any:
        if (texts := _texts_or_chats(caller, x)) is None:
            return x
        ids, most = list(map(self._tokenizer(caller).encode, texts)), self.backbone.context
        if cut := sum(len(it) > most for it in ids):
            warn(f"{caller}: cut {cut:,} of {len(ids):,} texts to their last {most} tokens")
        if not all(map(len, ids)):
            raise ValueError(f"{caller}: text {list(map(len, ids)).index(0)} has no tokens")
        return Tokens([it[-most:] for it in ids])

    def _labelled(self, caller: str, x: Any, y: Any, **options: Any) -> Any:
        x, _ = from_frame(self, caller, x, labelled=False)
        if (pair := self._next_tokens(caller, x)) is None:
            return super()._labelled(caller, x, y, **options)
        if y is not None:
            raise TypeError(
                f"{caller}: a language model learns from the texts alone; to classify them, give "
                "zoo.pretrained num_classes"
            )
        return pair

    def _next_tokens(self, caller: str, x: Any) -> tuple[Tokens, TokenTargets] | None:
        """Each text and its end, in pieces of at most `max_length`. None unless `x` is texts."""
        if (texts := _texts_or_chats(caller, x)) is None:
            return None
        tokenizer, pieces = self._tokenizer(caller), list[NDArray[np.int32]]()
        for text in texts:
            ids, step = tokenizer.encode(text), tokenizer.max_length
            if isinstance(text, str):
                ids = np.append(ids, np.array(self.stop_ids[:1], np.int32))
            pieces += [ids[start : start + step + 1] for start in range(0, len(ids) - 1, step)]
        return Tokens([it[:-1] for it in pieces]), TokenTargets([it[1:] for it in pieces])

    def _with_new_head(self, outputs: int) -> Any:
        self.backbone.pooling = ["last"]
        model = TextModel(backbone=self.backbone, width=self.width).train(self.training)
        model.preprocessing = self.preprocessing
        return Pretrained._with_new_head(model, outputs)


def _texts_or_chats(caller: str, x: Any) -> list[Any] | None:
    is_chat = _kind_of_first(x) is list and _kind_of_first(next(iter(x))) is dict
    return list(x) if is_chat else texts_of(caller, x)


def _without_padding(criterion: Any) -> Any:
    if getattr(criterion, "ignore_index", 0) is not None:
        return criterion
    criterion = copy.copy(criterion)
    criterion.ignore_index, criterion.axis = IGNORED, -1
    return criterion
