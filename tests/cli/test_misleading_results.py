"""Commands whose figures would look right, and be wrong."""

import io
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import cysinga as cs
from cysinga import layer, loss
from cysinga._cli import main


@pytest.mark.parametrize(("trained", "other"), [("bytes", "unit"), ("unit", "bytes")])
def test_pixels_of_another_range_get_a_warning(trained, other, run):
    pixels = np.random.default_rng(0).integers(0, 256, (20, 6, 7, 3), np.uint8)
    for name, x in {"bytes": pixels, "unit": pixels / 255}.items():
        np.savez(name, x=x, y=np.arange(20) % 2)
    Image.fromarray(pixels[0]).save("one.png")
    run(f"train mlp --data {trained}.npz --epochs 1 --out run")
    for command in ("predict run", "evaluate run --data", "train --weights run --epochs 1 --data"):
        assert "scaled alike" in run(f"{command} {other}.npz").err
        assert "scaled alike" not in run(f"{command} {trained}.npz").err
    assert ("scaled alike" in run("predict run one.png").err) == (trained == "unit")


def test_training_samples_do_not_pass_for_validation(photos, run, refusal):
    train = "train --data photos --epochs 1"
    assert "is the training data" in refusal(f"{train} --validation ./photos/")
    run(f"{train} mlp --seed 3 --out run")
    assert "--seed 3" in run(f"{train} --weights run").err
    assert "flatter" in run(f"{train} --weights run --seed 3 --validation 0.5").err
    assert not run(f"{train} --weights run --seed 3").err
    run("evaluate run")
    shutil.copy("photos/blue/0.png", "photos/blue/00.png")
    assert "changed since the run" in refusal("evaluate run")


def test_the_split_of_a_text_is_recognised(run):
    Path("text.txt").write_text("the quick brown fox jumps over the lazy dog. " * 10)
    run("train --data text.txt --epochs 1 --out run")
    (record,) = json.loads(Path("run/history.json").read_text())
    measured = json.loads(run("evaluate run --json").out)
    assert measured["loss"] == pytest.approx(record["val_loss"], rel=1e-4)


def test_options_that_cannot_apply_are_refused(houses, run, refusal):
    run("train --data houses.csv --epochs 1 --out run")
    assert "needs --data" in refusal("evaluate run --target size")
    assert "cannot be the target" in refusal("evaluate run --data houses.csv --target area")
    assert "cannot be ignored" in refusal("train --weights run --data houses.csv --ignore town")


def test_logits_that_sum_to_one_are_still_logits(run):
    net = cs.FeedForwardNet([layer.Linear(2, 2, bias=False)])
    net.load_state_dict({"0.weight": np.eye(2, dtype=np.float32)})
    net.compile(None, loss.SoftmaxCrossEntropy())
    net.save("net.safetensors")
    np.save("x.npy", [[0.0, 1.0]])
    assert "0.7311" in run("predict net.safetensors x.npy").out


@pytest.mark.parametrize(("flags", "shown"), [([], rb"\u732b"), (["--csv"], "猫".encode())])
def test_names_survive_the_c_locale(flags, shown, run, monkeypatch):
    rows = "".join(f"{n / 4},猫{n % 2}\n" for n in range(10))
    Path("pets.csv").write_text(f"weight,kind\n{rows}", "utf-8")
    run("train --data pets.csv --epochs 1 --out run")
    written = io.BytesIO()
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written, "ascii", "surrogateescape"))
    assert main(["predict", "run", "pets.csv", *flags]) == 0
    assert shown in written.getvalue()


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


@pytest.mark.parametrize("file", ["net.safetensors", "net.onnx", "again.safetensors"])
@pytest.mark.parametrize("outputs", [1, 3])
@pytest.mark.parametrize("ending", ["binary logits", "sigmoid", "bare"])
def test_a_classifier_without_a_softmax_is_not_given_one(ending, outputs, file, run):
    if file != "net.safetensors":
        pytest.importorskip("onnx")
    x = np.random.default_rng(0).normal(size=(40, 4)).astype("float32")
    tags, names = (x[:, :outputs] > 0).astype("float32"), list("abc"[: max(outputs, 2)])
    net = cs.FeedForwardNet([layer.Linear(outputs), *[layer.Sigmoid()] * (ending == "sigmoid")])
    is_raw = ending == "binary logits"
    net.compile(cs.opt.SGD(lr=0.1), loss.BinaryCrossEntropyWithLogits() if is_raw else loss.MSE())
    net.class_names = names
    net.fit(x, tags, epochs=5, verbose=False)
    net.save("net.safetensors")
    if file != "net.safetensors":
        run("export net.safetensors")
        cs.onnx.load("net.onnx").save("again.safetensors")
    chances = sigmoid(net.predict(x)) if is_raw else net.predict(x)

    np.savez("data", x=x, y=tags if outputs > 1 else tags[:, 0].astype(int))
    figures = json.loads(run(f"evaluate {file} --data data.npz --json").out)
    assert figures["loss"] == pytest.approx(net.evaluate(x, tags)["loss"], rel=1e-5)
    assert figures["binary_accuracy"] == pytest.approx(((chances > 0.5) == tags).mean())

    chances = chances if outputs > 1 else np.hstack([1 - chances, chances])
    rows = [line.split(",") for line in run(f"predict {file} data.npz --csv").out.split()[1:]]
    assert [row[1] for row in rows] == [names[best] for best in chances.argmax(1)]
    np.testing.assert_allclose([float(row[2]) for row in rows], chances.max(1), rtol=1e-4)


@pytest.mark.parametrize("outputs", [1, 3])
def test_a_label_that_no_output_stands_for(outputs, refusal):
    net = cs.FeedForwardNet([layer.Linear(outputs)]).build((1, 4))
    net.compile(None, loss.BinaryCrossEntropyWithLogits()).save("net.safetensors")
    np.savez("data", x=np.ones((12, 4), "float32"), y=np.arange(12) % 4)
    assert "the data have others" in refusal("evaluate net.safetensors --data data.npz")


def test_an_export_of_an_overwritten_run_is_pointed_out(run):
    run("train mlp --epochs 1 --out run")
    Path("run/model.onnx").touch()
    assert "earlier model's" in run("train mlp --epochs 1 --out run --overwrite").err


def test_a_class_that_is_never_found_is_named(run):
    Path("t.csv").write_text("dose,label\n" + ("1,usual\n2,usual\n" * 12 + "1,rare\n") * 10)
    assert (
        "recall is 0 for 'rare': the model never predicts"
        in run("train --data t.csv --epochs 10").err
    )


def test_what_is_filled_in_or_ignored_is_said(run):
    rows = (f"{n if n % 5 else ''},7,{n * 1.5}\n" for n in range(20))
    Path("t.csv").write_text("age,fee,y\n" + "".join(rows))
    out = run("train mlp --data t.csv --epochs 1 --validation 0").out
    assert "missing: 4 numbers of age, for which the median" in out
    assert "constant, and so ignored: fee" in out


def test_an_infinite_input_is_blamed_on_its_file(refusal):
    np.savez("probe.npz", x=[[1.0], [-np.inf]] * 5, y=[0, 1] * 5)
    assert "probe.npz: the training samples" in refusal("train --data probe.npz")
