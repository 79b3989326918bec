"""The command as a process: closed streams, SIGTERM, and what its environment says."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

COMMAND = [sys.executable, "-P", "-m", "cysinga"]
TRAIN = [*COMMAND, "train", "mlp", "--out", "run", "--epochs"]


@pytest.mark.parametrize("redirection", ["2>&1 | true", ">&- 2>&-"])
def test_training_goes_on_without_a_reader(redirection):
    script = f'{{ "$@"; echo $? > status; }} {redirection}'
    subprocess.run(["sh", "-c", script, "sh", *TRAIN, "2"], check=True)
    assert Path("status").read_text() == "0\n"
    assert Path("run/history.json").read_text().count('"epoch"') == 2


def test_sigterm_says_how_to_resume():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*TRAIN, "100000"], **pipes) as process:
        next(line for line in process.stdout if line.startswith("epoch"))
        process.send_signal(signal.SIGTERM)
        _, said = process.communicate(timeout=60)
    assert said == "cysinga: terminated; to continue, run: cysinga train --out run --resume\n"
    assert process.returncode == 143


def test_a_task_of_srun_does_its_own_work(refusal, monkeypatch):
    monkeypatch.setenv("SLURM_PROCID", "3")
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "8")
    assert "absent" in refusal("info absent")


def test_a_bad_variable_is_one_line():
    variables = os.environ | {"CYSINGA_SIMD": "mmx"}
    done = subprocess.run([*COMMAND, "info", "x"], env=variables, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert done.stderr.startswith("cysinga: CYSINGA_SIMD=mmx")
