"""What predict carries through, and how it fits its inputs and outputs to their ends."""

import sys
from pathlib import Path

import numpy as np
import onnx
from importing import model_of
from PIL import Image

import cysinga as cs
from cysinga import layer


def test_columns_are_carried_through(houses, run, refusal):
    run("train --data houses.csv --target size --ignore price --epochs 1 --out run")
    Path("new.csv").write_text("ref,town,area,debt\n007,Ayr,50,-2\n\n=A1,Ely,150,3\n")
    out, err = run("predict run new.csv --csv --keep REF --keep debt")
    assert "a ' is put before '=A1'" in err
    assert [line.split(",")[:3] for line in out.splitlines()] == [
        ["row", "REF", "debt"], ["1", "007", "-2"], ["2", "'=A1", "3"],
    ]  # fmt: skip
    assert "no column 'id'" in refusal("predict run new.csv --keep id")


def test_large_numbers_have_no_exponent(run, refusal):
    net = cs.FeedForwardNet([layer.Linear(1, 1, bias=False)])
    net.load_state_dict({"0.weight": np.float32([[1]])})
    net.save("same.safetensors")
    Path("new.csv").write_text("x\n1035645.5\n-20000000\n0.25\n")
    lines = run("predict same.safetensors new.csv --csv").out.splitlines()[1:]
    assert [line.split(",")[-1] for line in lines] == ["1035645.5", "-20000000.0", "0.25"]
    assert "the model comes first" in refusal("predict new.csv same.safetensors")


def test_an_onnx_model_with_its_channels_last(run):
    pixels = np.zeros((1, 6, 4, 3), np.uint8)
    pixels[0, 5, 0, 2] = 200
    onnx.save(model_of("y = Flatten (x)", {"x": pixels.astype("f")}), "net.onnx")
    Image.fromarray(pixels[0]).save("dot.png"), np.save("dot.npy", pixels)
    for name in ("dot.png", "dot.npy"):
        assert f",{pixels.argmax()}," in run(f"predict net.onnx {name} --top 1 --csv").out


def test_a_terminal_gets_no_codes_from_a_model(run, monkeypatch):
    Path("log.txt").write_text("\x1b]0;\a\n" * 99)
    run("train --data log.txt --epochs 1 --out run")
    assert "\x1b" in run("predict run --prompt 0 --length 40").out
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert run("predict run --prompt 0 --length 40").out.replace("\n", "").isprintable()


def test_a_very_long_key_is_refused(refusal):
    Path("net.toml").write_text("[" + ' . "k"'.join("a" + " " * 200) + "]")
    assert "net.toml: it has a key of more than 100 parts" in refusal("train net.toml")
