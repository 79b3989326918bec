"""Write a saved model as an ONNX file that takes raw inputs, in batches of any size."""

import argparse
from pathlib import Path

import numpy as np

from cysinga import onnx
from cysinga._cli import console, options
from cysinga._cli.saved import is_onnx, open_model
from cysinga._cli.tasks import task_of

SUMMARY = "write a saved model as an ONNX file"
_SAMPLES = 2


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


def run(given: argparse.Namespace) -> None:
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
    modality = task_of(saved.expects, saved.shape, saved.classifies).modality
    batch = (_SAMPLES, *modality.input_shape(saved, given.input_shape))
    example = modality.example(saved, batch, np.random.default_rng(0))
    onnx.export(saved.model, example, out)
    if isinstance(example, dict):
        inputs = f"{', '.join(example)}, each int64 of batch x length"
    else:
        inputs = f"{example.dtype} of {console.shape(('batch', *example.shape[1:]))}"
    console.say(f"wrote {out}, which takes {inputs}")
