"""The inputs and targets of a model that has a tokenizer."""

import os
import re
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np

from cysinga import zoo
from cysinga._cli import console
from cysinga._cli.saved import Saved, Shape
from cysinga._cli.tasks.modalities import Inputs, Modality, Text
from cysinga._cli.tasks.targets import Answers, NextToken
from cysinga.data import Tokenizer, _column_kinds
from cysinga.data._labelled_texts import (
    open_table,
    read_texts,
    text_files,
    texts_in,
    warn_of_documents,
)
from cysinga.data._load import TABLE_ENDINGS
from cysinga.data._paths import existing, read_text, warn
from cysinga.data._preprocessing import Preprocessing
from cysinga.data._rows import Rows

_LIKE_A_PATH = re.compile(r"\S*[/\\]\S*|\S+\.\w{2,7}")


class Texts(Modality):
    """A string for each sample."""

    name, input_heading = "texts", "text"
    takes_strings = True

    def describe(self, shape: Shape) -> str:
        return "texts"

    def cells(self, name: str, saved: Saved, reading: Mapping[str, Any], column: str) -> list[str]:
        table = open_table(name, cast(Tokenizer, saved.expects), **reading)
        return list(table.columns[_column_kinds.require(table, [column])[0]])

    def fine_tuning_arguments(self, trained: Preprocessing, new: Any, x: Rows) -> dict[str, Any]:
        return {"columns": new.columns, "target": new.target}

    def facts(self, saved: Saved) -> Iterator[tuple[str, str]]:
        tokenizer = cast(Tokenizer, saved.expects)
        source = f", from {console.listed(tokenizer.columns)}" if tokenizer.columns else ""
        yield "input", f"texts of up to {tokenizer.max_length} tokens{source}"
        if tokenizer.target:
            yield "target", tokenizer.target

    def input_shape(self, saved: Saved, asked: Sequence[int] | None = None) -> tuple[int, ...]:
        return (0,)  # the graph takes any

    def example(self, saved: Saved, shape: tuple[int, ...], rng: np.random.Generator) -> Any:
        return saved.model._example(["Is this an example?", "It is."])

    def read(self, name: str, saved: Saved, reading: Mapping[str, Any]) -> Iterator[Inputs]:
        """A table, a folder of texts, a file of one or of one a line, or else the text itself."""
        tokenizer, ending = cast(Tokenizer, saved.expects), name.lower().removesuffix(".gz")
        is_named = ending.endswith((*TABLE_ENDINGS, ".txt"))
        if not is_named and not os.path.exists(name):
            if _LIKE_A_PATH.fullmatch(name):
                warn(f"{name}: there is no such file or folder, so it is taken as the text itself")
            yield Inputs([name], [name], [""])
            return
        path, encoding = existing(name), reading.get("encoding")
        if path.is_dir():
            warn_of_documents(path)
        if ending.endswith(TABLE_ENDINGS):
            texts = dict(enumerate(read_texts(path, tokenizer, **reading), 1))
        elif tokenizer.columns and not path.is_dir():  # it has learnt from rows, and not files
            lines = enumerate(read_text(path, encoding).split("\n"), 1)
            texts = {number: line for number, line in lines if line.strip()}
        elif files := text_files(path) if path.is_dir() else [name]:
            yield Inputs(texts_in(files, encoding), files, [""] * len(files))
            return
        else:
            texts = {}
        if not texts:
            raise ValueError(f"{name}: there are no texts in it")
        yield Inputs(list(texts.values()), [name] * len(texts), list(map(str, texts)))


class Tokens(Text):
    def describe(self, shape: Shape) -> str:
        return f"windows of {console.shape(shape)} tokens"

    def example(self, saved: Saved, shape: tuple[int, ...], rng: np.random.Generator) -> Any:
        return rng.integers(0, cast(Tokenizer, saved.expects)._backend.get_vocab_size(), shape)


class Continuation(NextToken):
    def describe(self, class_names: Sequence[str], column: str | None) -> str:
        return ""

    def picture(self, answers: Answers, role: str) -> None:
        """It has too many tokens to draw."""

    def predict(self, saved: Saved, modality: Modality, given: Namespace) -> None:
        """The prompt and what follows it or, with --chat, the answer to it, as it is written."""
        prompts = [*given.inputs, *filter(None, [given.prompt])]
        if len(prompts) != 1 or given.csv or given.top or given.keep:
            raise ValueError(f"{saved.path}: it continues text, so give it just --prompt TEXT")
        pieces = cast(zoo.LanguageModel, saved.model).generate(
            [{"role": "user", "content": prompts[0]}] if given.chat else prompts[0],
            max_new_tokens=given.length,
            temperature=given.temperature,
            seed=given.seed,
            stream=True,
        )
        console.prose("" if given.chat else prompts[0], end="")
        for piece in pieces:
            console.prose(piece, end="")
        console.prose("")
