"""Write a saved model as an ONNX file that takes raw inputs, in batches of any size."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import cysinga
from cysinga import data
from cysinga._cli import console, options
from cysinga._cli.saved import Saved, is_onnx, open_model

SUMMARY = "write a saved model as an ONNX file"
_SAMPLES, _DEFAULT_WINDOW = 2, 64


def declare(parser: argparse.ArgumentParser) -> None:
    """Give the parser this command's options."""
    add = parser.add_argument
    add("model", metavar="MODEL", help="a run's folder or a .safetensors file")
    add("--out", type=Path, metavar="FILE", help="(default: beside the model, ending in .onnx)")
    add(
        "--input-shape",
        type=options.lengths,
        metavar="SHAPE",
        help="that of one sample, such as 3x32x32 (default: what the model was trained on)",
    )
    add("--overwrite", action="store_true", help="replace the file if it exists")
    parser.set_defaults(run=_run)


def _run(given: argparse.Namespace) -> None:
    saved = open_model(given.model)
    if is_onnx(saved.path):
        raise ValueError(f"{saved.path}: it is an ONNX file already")
    out = saved.path.with_suffix(".onnx") if given.out is None else given.out.expanduser()
    if out.is_dir():
        out /= saved.path.with_suffix(".onnx").name
    if not is_onnx(out):
        raise ValueError(f"{out}: the name of an ONNX file ends in .onnx")
    if out.exists() and not given.overwrite:
        raise FileExistsError(f"{out}: it exists; choose another --out, or add --overwrite")
    example = _example(saved, given.input_shape)
    cysinga.onnx.export(saved.model, example, out)
    shape = console.shape(("batch", *example.shape[1:]))
    console.say(f"wrote {out}, which takes {example.dtype} of {shape}")


def _example(saved: Saved, asked: list[int] | None) -> NDArray[Any]:
    """A batch that is like real inputs, since the export is checked on it."""
    expects, rng = saved.expects, np.random.default_rng(0)
    known = asked or saved.shape
    if isinstance(expects, data.Vocabulary):
        window = (known or (None,))[0] or _DEFAULT_WINDOW
        return rng.integers(0, len(expects), (_SAMPLES, window))
    if known is None or None in known:
        raise ValueError(
            f"{saved.path}: it does not say what size its inputs are; give --input-shape, such as "
            "3x32x32"
        )
    shape = (_SAMPLES, *filter(None, known))
    if isinstance(expects, data.Columns):
        assert expects.fill is not None
        rows = expects.fill + rng.normal(size=shape) / (
            1 if expects.scale is None else expects.scale
        )
        for place, categories in enumerate(expects.categories):
            if categories is not None:
                rows[:, place] = rng.integers(0, len(categories), _SAMPLES)
        # float32 cannot tell apart numbers that are far from 0 for their spread, such as times.
        is_coarse = expects.scale is not None and (abs(expects.fill * expects.scale) > 1000).any()
        return rows.astype(np.float64 if is_coarse else np.float32)
    are_pixels = saved.kind == "images" and saved.model.preprocessing is not None
    return (rng.random(shape) * (255 if are_pixels else 1)).astype(np.float32)
