import json
import os
import signal
import subprocess
import sys
import termios
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import cysinga as cs
from cysinga import data
from cysinga._cli import main
from cysinga._cli.recipes import RECIPES, Length

COMMAND = [sys.executable, "-m", "cysinga", "train"]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def history_in(folder):
    return json.loads(Path(folder, "history.json").read_text())


def test_the_default_run_learns_the_digits():
    result = subprocess.run(COMMAND, capture_output=True, check=True)
    history = history_in("runs/convnet-1")
    assert history[-1]["val_accuracy"] >= 0.97
    assert " ".join(history[0]) == "epoch lr loss accuracy val_loss val_accuracy seconds"
    assert result.stderr == b""
    assert b"\r" not in result.stdout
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


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("", 2, "COMMAND"),
        ("train lenet", 2, "alexnet"),
        ("train --epochs 0", 2, "--epochs"),
        ("train --lr nan", 2, "--lr"),
        ("train --batch-size many", 2, "--batch-size"),
        ("train --data nowhere", 1, "nowhere: No such file"),
        ("train --data cifar-10-batches-bin", 1, "data_batch_2.bin: it is cut off"),
        ("train --out cifar-10-batches-bin/test_batch.bin", 1, "must be a folder"),
        ("train --lr 1e30 --batch-size 500", 1, "loss became"),
    ],
)
def test_errors_take_one_line(arguments, status, message, cifar_folder, capsys):
    (cifar_folder / "data_batch_2.bin").write_bytes(b"cut")
    with pytest.raises(SystemExit) as caught:
        sys.exit(main(arguments.split()))
    assert caught.value.code == status
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("cysinga: ")
    assert message in line
    assert not list(Path().glob("runs/*"))


def test_a_terminal_gets_a_bar_and_ctrl_c_leaves_a_model():
    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    with subprocess.Popen(
        [*COMMAND, "--epochs", "10000", "--out", "run"],
        stdout=theirs,
        stderr=theirs,
        preexec_fn=lambda: signal.signal(
            signal.SIGINT, signal.SIG_DFL
        ),  # background jobs ignore it
    ) as process:
        os.close(theirs)
        shown = b""
        try:
            while b"epoch 3/" not in shown:
                shown += os.read(ours, 4096)
            process.send_signal(signal.SIGINT)
            while b"interrupted; to continue, run: cysinga train --out run --resume" not in shown:
                shown += os.read(ours, 4096)
            assert process.wait(60) == 130
        finally:
            process.kill()
            os.close(ours)
    assert b"0/46 [" in shown
    assert b"Traceback" not in shown
    assert len(history_in("run")) >= 2
    assert cs.load("run/model.safetensors").predict(np.zeros((1, 1, 8, 8))).shape == (1, 10)
    assert sorted(os.listdir("run")) == [
        "checkpoint.safetensors", "history.json", "model.safetensors", "run.json",
    ]  # fmt: skip
