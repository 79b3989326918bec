"""Runs that are stopped, and folders that are in use."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import cysinga as cs
from cysinga._cli import main
from cysinga._cli.folder import RunFolder

COMMAND = [sys.executable, "-m", "cysinga"]
TRAIN = "train --data photos --epochs 24 --batch-size 8 --augment flip,crop"


def outcome(folder):
    history = json.loads(Path(folder, "history.json").read_text())
    figures = [record | {"seconds": 0} for record in history]
    return Path(folder, "model.safetensors").read_bytes(), figures


def stop_at_write(monkeypatch, epoch, error):
    write = RunFolder.write_results

    def stopping(self, model, history, *rest):
        if len(history) == epoch:
            monkeypatch.setattr(RunFolder, "write_results", write)
            raise error
        write(self, model, history, *rest)

    monkeypatch.setattr(RunFolder, "write_results", stopping)


def test_a_killed_run_resumes_to_the_same_bytes(photos, run, refusal):
    run(f"{TRAIN} --out whole")
    # Once before there is a checkpoint, and twice among the writes that follow an epoch's line.
    sittings = [(TRAIN, b"data:", 0), ("train", b"epoch  3/", 0.002), ("train", b"epoch 12/", 0)]
    for arguments, cue, delay in sittings:
        line = [*COMMAND, *arguments.split(), "--out", "run", "--resume"]
        with subprocess.Popen(line, stdout=subprocess.PIPE) as process:
            try:
                assert any(printed.startswith(cue) for printed in process.stdout)
                time.sleep(delay)
            finally:
                process.kill()
    assert "resuming" in run("train --out run --resume").out
    assert outcome("run") == outcome("whole")
    assert not list(Path("run").glob(".*"))

    run("train --out run --resume")  # there is nothing left to do
    assert outcome("run") == outcome("whole")
    assert "--resume" in refusal(f"{TRAIN} --out run")


def test_a_run_keeps_its_precision(houses, run, refusal, monkeypatch):
    train = "train --data houses.csv --epochs 4 --patience 4 --precision high"
    assert "at high precision" in run(f"{train} --out whole").out
    stop_at_write(monkeypatch, 2, KeyboardInterrupt)
    assert main([*train.split(), "--out", "run"]) == 130
    assert "--precision" in refusal("train --out run --resume --precision highest")
    resumed = run("train --out run --resume")
    assert "at high precision" in resumed.out
    assert "warning" not in resumed.err
    assert outcome("run") == outcome("whole")
    run("evaluate run --precision high")
    assert cs.get_matmul_precision() == "highest"
    assert "highest" in refusal(f"{train} --precision low")


@pytest.mark.parametrize("epoch", [1, 3])
@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError(errno.ENOSPC, "No space", "file")])
def test_ctrl_c_and_a_full_disk_say_how_to_resume(epoch, error, houses, run, monkeypatch, capsys):
    train = "train --data houses.csv --epochs 4 --patience 4"
    run(f"{train} --out whole")
    stop_at_write(monkeypatch, epoch, error if error is KeyboardInterrupt else OSError(*error.args))
    assert main([*train.split(), "--out", "my run"]) == (130 if error is KeyboardInterrupt else 1)
    (line,) = capsys.readouterr().err.splitlines()
    run(line.partition("to continue, run: cysinga ")[2])
    assert outcome("my run") == outcome("whole")


@pytest.mark.posix
def test_a_terminal_gets_a_bar_and_ctrl_c_leaves_a_model():
    import termios

    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    with subprocess.Popen(
        [*COMMAND, "train", "--epochs", "10000", "--out", "run"],
        stdout=theirs,
        stderr=theirs,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # jobs may ignore it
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
    assert len(outcome("run")[1]) >= 2
    assert cs.load("run/model.safetensors").predict(np.zeros((1, 1, 8, 8))).shape == (1, 10)
    assert sorted(os.listdir("run")) == [
        "checkpoint.safetensors", "history.json", "model.safetensors", "run.json",
    ]  # fmt: skip


def test_other_settings_are_refused(houses, run, refusal, monkeypatch):
    stop_at_write(monkeypatch, 2, KeyboardInterrupt)
    assert main(["train", "--data", "houses.csv", "--epochs", "3", "--out", "run"]) == 130
    message = refusal("train --out run --resume --epochs 5 --lr 0.5 --patience 2")
    assert "--epochs was 3 and is now 5; --lr was 0.004 and is now 0.5; --patience" in message
    assert "MODEL was tabular and is now convnet" in refusal("train convnet --out run --resume")

    os.mkdir("elsewhere")
    shutil.move("houses.csv", "elsewhere")
    assert "No such file" in refusal("train --out run --resume")
    Path("other.csv").write_text(Path("elsewhere/houses.csv").read_text().replace("Ely", "Alton"))
    assert "changed" in refusal("train --out run --resume --data other.csv")
    monkeypatch.chdir("elsewhere")
    run("train tabular --out ../run --resume --data houses.csv --seed 0 --lr 0.004")
    assert len(outcome("../run")[1]) == 3


def test_there_must_be_a_run_to_resume(refusal):
    assert "needs --out" in refusal("train --resume")
    assert "no run in it" in refusal("train --resume --out run")
    os.mkdir("run")
    Path("run/model.safetensors").write_text("precious")
    assert "no run.json" in refusal("train --resume --out run --epochs 1")
    assert os.listdir("run") == ["model.safetensors"]


def test_two_live_runs_cannot_share_a_folder(refusal):
    with RunFolder(Path("run")).claimed():
        for flag in ("", "--resume", "--overwrite"):
            assert "another run is using it" in refusal(f"train --epochs 1 --out run {flag}")


def test_overwriting_waits_until_the_new_run_can_start(houses, run, refusal):
    run("train --data houses.csv --epochs 2 --out run")
    before = {path: path.read_bytes() for path in Path("run").iterdir()}
    assert "No such file" in refusal("train --data nowhere --out run --overwrite")
    assert "replace --weights" in refusal("train --weights run --out run --overwrite")
    assert {path: path.read_bytes() for path in Path("run").iterdir()} == before
    run("train --data houses.csv --epochs 1 --out run --overwrite")
    assert len(outcome("run")[1]) == 1


def test_mixed_precision_is_one_of_a_runs_settings(run, refusal, houses):
    said = run(
        "train --data houses.csv --target price --epochs 2 --mixed-precision float16 --out mixed"
    )
    assert "with activations in float16" in said.out
    run("train --out mixed --resume")
    message = refusal("train --out mixed --resume --mixed-precision bfloat16")
    assert "--mixed-precision was float16 and is now bfloat16" in message


def test_a_run_goes_on_by_the_rules_that_it_began_with(run, monkeypatch):
    rows = (f"{n % 7},{'1' * (n % 2)},{'uvw'[n % 3]},{n % 5 + 0.5}\n" for n in range(60))
    Path("t.csv").write_text("a,box,kind,y\n" + "".join(rows))
    with monkeypatch.context() as earlier:
        earlier.setattr("cysinga.data._column_kinds._is_ticked", lambda _: False)
        run("train --data t.csv --epochs 3 --out whole")
        stop_at_write(earlier, 2, KeyboardInterrupt)
        assert main(["train", "--data", "t.csv", "--epochs", "3", "--out", "run"]) == 130
    run("train --out run --resume")
    assert outcome("run") == outcome("whole")
