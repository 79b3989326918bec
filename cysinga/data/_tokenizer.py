"""The preprocessing of a published model of text."""

import json
import re
import time
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cysinga import tensor
from cysinga._io.config import saveable
from cysinga._utils import validate
from cysinga._utils.extras import imported
from cysinga.data._paths import library_errors, warn
from cysinga.data._preprocessing import Preprocessing
from cysinga.tensor import Tensor

Ids = NDArray[np.int32]
Messages = Sequence[Mapping[str, Any]]

_TEXTS_AT_ONCE = 1024  # an encoding takes far more memory than its ids


@saveable
class Tokenizer(Preprocessing):
    """How a model of `zoo.pretrained` turns text into token ids. It is saved with the model.

    Args:
        definition: The contents of a ``tokenizer.json``.
        max_length: The most tokens in a sample. An encoder cuts a longer text, with a warning, and
            a language model learns from it in pieces. Change it with `replace`.
        truncation_side: Which end is cut off, "right" or "left".
        chat_template: The Jinja template of a conversation. It runs in a sandbox.
        special_tokens: Those that the template may name, such as "eos_token".
        columns: The columns of a table that hold the text, and `target` the one that is predicted.
    """

    _takes = "texts"
    _unwatched = ("_definition", "_backend", "_cutting")

    def __init__(
        self,
        *,
        definition: str,
        max_length: int,
        truncation_side: str = "right",
        chat_template: str | None = None,
        special_tokens: Mapping[str, str] | None = None,
        columns: Sequence[str] | None = None,
        target: str | None = None,
        target_mean: ArrayLike | None = None,
        target_scale: ArrayLike | None = None,
    ) -> None:
        super().__init__(target_mean=target_mean, target_scale=target_scale)
        self._definition, self._chat_template = definition, chat_template
        self._max_length = validate.integer("Tokenizer", "max_length", max_length, minimum=4)
        if truncation_side not in ("right", "left"):
            raise ValueError(f"Tokenizer: there is no truncation_side {truncation_side!r}")
        self._truncation_side = truncation_side
        self._special_tokens = dict(special_tokens or {})
        self._columns, self._target = tuple(columns) if columns else None, target
        texts = {
            "definition": [definition],
            "chat_template": [chat_template or ""],
            "special_tokens": self._special_tokens.values(),
            "columns": self._columns or (),
            "target": [target or ""],
        }
        for name, values in texts.items():
            for value in (it for it in values if not isinstance(it, str)):
                raise TypeError(f"Tokenizer: {name} takes text, not {value!r:.80}")

    @property
    def max_length(self) -> int:
        return self._max_length

    @property
    def columns(self) -> tuple[str, ...] | None:
        return self._columns

    @property
    def target(self) -> str | None:
        return self._target

    def encode(self, text: str | Messages) -> Ids:
        """The ids of a whole text, with the special tokens that the model expects.

        A conversation is a list of dicts of "role" and "content". Unless its last message is the
        assistant's, the ids end where the assistant's answer begins.
        """
        if isinstance(text, str):
            return np.array(self._encodings([text], special=True)[0].ids, np.int32)
        return np.array(self._encodings([self._rendered(text)], special=False)[0].ids, np.int32)

    def decode(self, ids: ArrayLike) -> str:
        """The text of a sequence of ids, without special tokens."""
        array = np.atleast_1d(tensor.to_numpy(ids) if isinstance(ids, Tensor) else ids)
        if array.ndim != 1 or (array.size and (array.dtype.kind not in "iu" or array.min() < 0)):
            raise ValueError(f"decode: expected a row of ids, not {array.dtype} {array.shape}")
        return str(self._backend.decode(array.tolist()))

    def __call__(self, x: Tensor) -> Tensor:
        return x

    def __repr__(self) -> str:
        return f"<Tokenizer: up to {self._max_length} tokens>"

    def __getstate__(self) -> dict[str, Any]:
        return {k: it for k, it in vars(self).items() if k not in ("_backend", "_cutting")}

    def _cut(self, caller: str, texts: Sequence[Any]) -> tuple[list[Ids], list[Ids]]:
        """The ids and the token types of each text or pair of texts, cut to `max_length`."""
        ids, types, cut = list[Ids](), list[Ids](), 0
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            some = texts[start : start + _TEXTS_AT_ONCE]
            for found in self._encodings(some, special=True, is_cut=True):
                if not len(found):
                    raise ValueError(f"{caller}: text {len(ids)} has no tokens")
                ids.append(np.array(found.ids, np.int32))
                types.append(np.array(found.type_ids, np.int32))
                cut += bool(found.overflowing)
        if cut:
            warn(f"{caller}: cut {cut:,} of {len(texts):,} texts to {self._max_length} tokens")
        return ids, types

    def _encodings(self, texts: Sequence[Any], *, special: bool, is_cut: bool = False) -> Any:
        for text in texts:
            for part in [text] if isinstance(text, str) else text:
                part.encode()  # half a surrogate pair gets a clearer error here
        backend = self._cutting if is_cut else self._backend
        with library_errors("the tokenizer fails on these texts"):
            return backend.encode_batch_fast(list(texts), add_special_tokens=special)

    def _new_backend(self) -> Any:
        tokenizers = imported("tokenizers", "hub")
        with library_errors("the tokenizer is damaged"):
            backend = tokenizers.Tokenizer.from_str(self._definition)
        backend.no_padding()
        backend.no_truncation()
        return backend

    @cached_property
    def _backend(self) -> Any:
        return self._new_backend()

    @cached_property
    def _cutting(self) -> Any:
        """Another, since truncation is a setting, and threads share them."""
        backend = self._new_backend()
        backend.enable_truncation(self._max_length, direction=self._truncation_side)
        return backend

    def _rendered(self, messages: Messages) -> str:
        is_listed = isinstance(messages, Sequence) and len(messages) > 0
        if not is_listed or not all(isinstance(it, Mapping) and "role" in it for it in messages):
            raise TypeError(
                f"expected a str, or a list of dicts of 'role' and 'content', not {messages!r:.80}"
            )
        if not self._chat_template:
            raise ValueError("the model has no chat template, so give it a str")
        sandbox = imported("jinja2.sandbox", "hub")
        environment = sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.globals |= {"raise_exception": _refuse, "strftime_now": time.strftime}
        environment.filters["tojson"] = lambda it, **how: json.dumps(it, ensure_ascii=False, **how)
        # These tags only mark the assistant's turns.
        source = re.sub(r"(\{%-?\s*(end)?)generation", r"\1with", self._chat_template)
        with library_errors("the chat template failed"):
            return str(
                environment.from_string(source).render(
                    messages=list(map(dict, messages)),
                    add_generation_prompt=messages[-1]["role"] != "assistant",
                    **self._special_tokens,
                )
            )

    def _arguments(self) -> dict[str, Any]:
        return {
            "definition": self._definition,
            "max_length": self._max_length,
            "truncation_side": self._truncation_side,
            "chat_template": self._chat_template,
            "special_tokens": self._special_tokens,
            "columns": self._columns,
            "target": self._target,
            **self._lists("target_mean", "target_scale"),
        }


def _refuse(message: str) -> NoReturn:
    raise ValueError(f"it refuses these messages: {message}")
