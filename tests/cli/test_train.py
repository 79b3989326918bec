"""Training on each kind of data."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import cysinga as cs
from cysinga import data
from cysinga._cli import main, pictures
from cysinga._cli.recipes import RECIPES, Length


def history_in(folder):
    return json.loads(Path(folder, "history.json").read_text())


def error_line(arguments, status, capsys):
    with pytest.raises(SystemExit) as caught:
        sys.exit(main(arguments.split()))
    assert caught.value.code == status
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("cysinga: ")
    return line


def test_the_default_run_learns_the_digits():
    result = subprocess.run(
        [sys.executable, "-m", "cysinga", "train"], capture_output=True, check=True
    )
    history = history_in("runs/convnet-1")
    assert history[-1]["val_accuracy"] >= 0.97
    assert " ".join(history[0]) == "epoch lr loss accuracy val_loss val_accuracy seconds"
    assert result.stderr == b""
    assert b"\r" not in result.stdout.replace(os.linesep.encode(), b"")
    assert result.stdout.count(b"\nepoch ") == len(history)

    net, (x, y) = cs.load("runs/convnet-1/model.safetensors"), data.load_digits().test
    assert (net.predict(x).argmax(1) == y).mean() == pytest.approx(history[-1]["val_accuracy"])
    assert net.class_names == list("0123456789")


def test_runs_are_kept_apart_and_a_seed_repeats_its_file():
    for seed in ([], ["--seed", "0"], ["--seed", "1"]):
        assert main(["train", "--epochs", "1", *seed]) == 0
    files = [Path(f"runs/convnet-{n}/model.safetensors").read_bytes() for n in (1, 2, 3)]
    assert files[0] == files[1] != files[2]


def test_alexnet_on_a_cifar_folder(cifar_folder, capsys):
    arguments = ["train", "alexnet", "--data", str(cifar_folder), "--out", "a/b"]
    assert main([*arguments, "--epochs", "5"]) == 0
    assert [record["lr"] for record in history_in("a/b")] == [1e-3] * 4 + [1e-4]
    preprocessing = cs.load("a/b/model.safetensors").preprocessing
    assert_allclose(preprocessing.mean, data.load_cifar10(cifar_folder).train[0].mean(0))
    assert preprocessing.scale is None

    assert main([*arguments, "--epochs", "1"]) == 1
    assert "earlier run" in capsys.readouterr().err
    assert len(history_in("a/b")) == 5
    assert main([*arguments, "--epochs", "1", "--lr", "2e-3", "--overwrite"]) == 0
    assert [record["lr"] for record in history_in("a/b")] == [2e-3]


def test_the_full_alexnet_schedule():
    recipe = RECIPES["alexnet"]
    schedule = recipe.schedule(recipe.lr, Length(recipe.epochs, 500))
    assert [schedule(n) for n in range(140)] == [1e-3] * 121 + [1e-4] * 10 + [1e-5] * 9


def test_photos_get_a_convnet_a_split_and_pictures(photos, run):
    out, err = run("train --data photos --epochs 12 --out run")
    assert "model: convnet" in out
    assert "6 samples, split off at random as 20% of each class (seed 0)" in out
    assert err == ""
    assert history_in("run")[-1]["val_accuracy"] == 1
    assert cs.load("run/model.safetensors").class_names == ["=red", "blue", "green $x$"]
    assert sorted(path.name for path in Path("run").iterdir()) == [
        "checkpoint.safetensors", "confusion.png", "curves.png", "history.json",
        "model.safetensors", "run.json",
    ]  # fmt: skip
    assert min(Image.open("run/confusion.png").size) > 400


def test_regression_is_in_the_targets_units_and_has_pictures(houses, run):
    assert "regression of 'price'" in run("train --data houses.csv --epochs 25 --out run").out
    last = history_in("run")[-1]
    assert last["val_r2"] > 0.98
    assert 100 < last["val_mae"] < 15_000
    assert Path("run/predictions.png").exists()


def test_pictures_are_skipped_without_matplotlib(houses, run, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert 'pip install "cysinga[plot]"' in run("train --data houses.csv --epochs 1 --out run").out
    assert not list(Path("run").glob("*.png"))


def test_pictures_count_each_pair_and_draw_odd_names(recwarn):
    names = ["$a_{$", "x" * 200, "\U0010fffd", "\u0436\n"]
    figure = pictures.confusion(np.array([0, 0, 0, 1, 3]), np.array([0, 2, 2, 1, 0]), names, "test")
    figure.savefig("confusion.png")
    axes = figure.axes[0]
    cells = {text.get_position(): text.get_text() for text in axes.texts}
    assert cells == {(0, 0): "1", (2, 0): "2", (1, 1): "1", (0, 3): "1"}
    labels = [label.get_text() for label in axes.get_yticklabels()]
    assert (labels[0], len(labels[1]), *labels[2:]) == ("$a_{$", 28, "class 2", "\u0436\\n")
    assert not [each for each in recwarn if "Glyph" in str(each.message)]


def test_pictures_of_many_classes_show_the_worst():
    true = np.arange(300)
    predicted = np.where(true == 250, 299, true)
    axes = pictures.confusion(true, predicted, list(map(str, true)), "test").axes[0]
    assert [label.get_text() for label in axes.get_yticklabels()][-3:] == ["97", "250", "299"]
    assert axes.images[0].get_array()[98, 99] == 1


def test_a_text_gets_a_model_that_continues_it(run, refusal):
    Path("rhyme.txt").write_text("one two three four five.\n" * 26)
    assert "last 20% of the text" in run("train --data rhyme.txt --epochs 30 --out run").out
    run("export run")
    for model in ("run", "run/model.onnx"):
        out, _ = run(f"predict {model} --prompt 'one two th' --length 13 --temperature 0")
        assert out == "one two three four five\n"
    drawn = [run(f"predict run --prompt o --length 20 --temperature 5 --seed {n}") for n in "001"]
    assert drawn[0] == drawn[1] != drawn[2]
    assert "'Z' is not in the vocabulary" in refusal("predict run --prompt Z")
    assert "--prompt" in refusal("predict run rhyme.txt")
    assert json.loads(run("evaluate run --json").out)["accuracy"] > 0.9


def test_patience_keeps_the_best_epoch(run):
    rng = np.random.default_rng(0)
    np.savez("noise.npz", x=rng.normal(size=(100, 30)), y=rng.integers(0, 2, 100))
    run("train --data noise.npz --epochs 100 --patience 3 --out run")
    losses = [record["val_loss"] for record in history_in("run")]
    assert len(losses) == np.argmin(losses) + 4
    assert json.loads(run("evaluate run --json").out)["loss"] == pytest.approx(min(losses))


def test_the_choices_of_validation_data(make_photos, run, refusal):
    make_photos("set/train")
    make_photos("set/test", count=2)
    make_photos("other", {"blue": (0, 0, 255)}, count=4)
    train = "train --data set --epochs 1"
    assert "validation: 6 samples, the data's test part" in run(train).out
    out, _ = run(f"{train} --validation 0.5")
    assert "validation: 15 samples" in out
    assert "test, on 6 samples" in out
    assert "validation: 4 samples, from " in run(f"{train} --validation other").out
    run(f"{train} --validation 0 --out none")
    assert "val_loss" not in history_in("none")[0]
    assert "needs validation data" in refusal(f"{train} --validation 0 --patience 2")


@pytest.mark.parametrize("model", ["alexnet", "mlp", "quicknet"])
def test_nets_adapt_to_arrays_of_another_size(model, run):
    rng = np.random.default_rng(0)
    x = rng.integers(0, 256, (21, 9, 14, 3), dtype=np.uint8)
    np.savez("set.npz", x=x, y=np.arange(21) % 5)
    out, _ = run(f"train {model} --data set.npz --image-size 12x10 --epochs 1 --out run")
    assert "17 images of 3 x 12 x 10" in out
    assert cs.load("run/model.safetensors").predict(x.transpose(0, 3, 1, 2)).shape == (21, 5)


def test_batch_normalization_is_not_left_one_sample(photos, run):
    out, _ = run("train --data photos --image-size 4 --batch-size 23 --epochs 1")
    assert "in batches of 24" in out


def test_augmentation_is_used_and_seeded(photos, run):
    for name, augment in (("a", "flip,zoom"), ("b", "zoom,flip"), ("c", "none")):
        run(f"train --data photos --epochs 1 --augment {augment} --out {name}")
    a, b, c = (np.asarray(cs.load(f"{name}/model.safetensors")[0].weight) for name in "abc")
    assert_array_equal(a, b)
    assert not np.array_equal(a, c)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (
            "convnet --data houses.csv",
            1,
            "convnet is for images, and the data are rows; try tabular",
        ),
        ("houses.csv", 2, "data go after --data"),
        ("--data houses.csv --target prize", 1, "no column 'prize'"),
        ("--data houses.csv --augment flip", 1, "augmentation is for images"),
        ("--data houses.csv --image-size 8", 1, "houses.csv"),
        ("--data houses.csv --validation 0.001", 1, "--validation 0 to go without"),
        ("--data photos --target x", 1, "target does not apply"),
        ("--data one", 1, "needs two or more"),
        ("--augment blur", 2, "flip,crop"),
        ("--freeze", 1, "needs --weights"),
        ("--device gpu", 2, "cuda:N"),
        ("--device cuda:99", 1, "cysinga: "),
        ("--validation 20", 2, "fraction"),
        ("lenet", 2, "alexnet"),
        ("--epochs 0", 2, "--epochs"),
        ("--lr nan", 2, "--lr"),
        ("--batch-size many", 2, "--batch-size"),
        ("--data nowhere", 1, "nowhere: No such file"),
        ("--data cifar-10-batches-bin", 1, "data_batch_2.bin: it is cut off"),
        ("--out cifar-10-batches-bin/test_batch.bin", 1, "must be a folder"),
        ("--lr 1e30 --batch-size 500", 1, "loss became"),
    ],
)
@pytest.mark.usefixtures("houses")
def test_mistakes_take_one_line_and_leave_nothing(
    arguments, status, message, make_photos, cifar_folder, capsys
):
    make_photos(count=2)
    make_photos("one", {"blue": (0, 0, 255)}, count=2)
    (cifar_folder / "data_batch_2.bin").write_bytes(b"cut")
    for out in ("", "--out run"):
        assert message in error_line(f"train {out} {arguments}", status, capsys)
        assert not list(Path().glob("runs/*"))
        assert not Path("run").exists()


def test_a_command_is_needed(capsys):
    assert "COMMAND" in error_line("", 2, capsys)
    assert not list(Path().glob("runs/*"))
