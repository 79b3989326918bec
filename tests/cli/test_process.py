"""The command as a process: closed streams, SIGTERM, and what its environment says."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from processes import run_python

COMMAND = [sys.executable, "-P", "-m", "cysinga"]
TRAIN = [*COMMAND, "train", "mlp", "--out", "run", "--epochs"]
RESUME = "cysinga: terminated; to continue, run: cysinga train --out run --resume\n"


def test_training_goes_on_without_a_reader():
    with subprocess.Popen([*TRAIN, "2"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as job:
        job.stdout.close()
    assert job.returncode == 0
    assert Path("run/history.json").read_text().count('"epoch"') == 2


@pytest.mark.posix
def test_training_goes_on_with_closed_streams():
    subprocess.run(["sh", "-c", '"$@" >&- 2>&-', "sh", *TRAIN, "2"], check=True)
    assert Path("run/history.json").read_text().count('"epoch"') == 2


def test_a_request_to_end_says_how_to_resume():
    """A thread sends it, since Ctrl-Break from another process needs a console."""
    code = """
        import os, sys, threading, time
        from cysinga._cli import main
        from cysinga._utils import system

        def end():
            while not os.path.exists("run/history.json"):
                time.sleep(0.01)
            system.signal_main_thread(system.TERMINATE)

        threading.Thread(target=end, daemon=True).start()
        sys.exit(main("train mlp --out run --epochs 100000".split()))
    """
    done = run_python(code)
    assert done.stderr == RESUME
    assert done.returncode == 143


@pytest.mark.posix
def test_sigterm_says_how_to_resume():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*TRAIN, "100000"], **pipes) as process:
        next(line for line in process.stdout if line.startswith("epoch"))
        process.send_signal(signal.SIGTERM)
        _, said = process.communicate(timeout=60)
    assert said == RESUME
    assert process.returncode == 143


def test_a_killed_run_lets_go_of_its_folder(run, refusal):
    with subprocess.Popen([*TRAIN, "100000"], stdout=subprocess.PIPE, text=True) as process:
        next(line for line in process.stdout if line.startswith("epoch      2/"))
        assert "another run is using it" in refusal("train mlp --epochs 1 --out run --overwrite")
        process.kill()
        process.stdout.read()  # on Windows, a launcher's child ends after it
    run("train mlp --epochs 1 --out run --overwrite")
    assert not [name for name in os.listdir("run") if name.startswith(".")]


def test_csv_through_a_pipe_is_utf8_with_one_line_ending(run):
    Path("t.csv").write_text("x,y\n" + "0,猫\n1,犬\n" * 20, encoding="utf-8")
    run("train mlp --data t.csv --epochs 1 --out run")
    printed = subprocess.check_output([*COMMAND, "predict", "run", "t.csv", "--csv"])
    assert printed.count(b"\r\n") == printed.count(b"\r") == printed.count(b"\n") == 41
    assert {"猫", "犬"} & set(printed.decode())


def test_an_answer_that_nobody_reads_ends_quietly(run):
    Path("t.csv").write_text("x,y\n" + "0,a\n1,b\n" * 20)
    run("train mlp --data t.csv --epochs 1 --out run")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*COMMAND, "predict", "run", "t.csv", "--csv"], **pipes) as job:
        job.stdout.close()
        assert job.stderr.read() == b""
    assert job.returncode == 141


def test_a_task_of_srun_does_its_own_work(refusal, monkeypatch):
    monkeypatch.setenv("SLURM_PROCID", "3")
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "8")
    assert "absent" in refusal("info absent")


def test_a_bad_variable_is_one_line():
    variables = os.environ | {"CYSINGA_SIMD": "mmx"}
    done = subprocess.run([*COMMAND, "info", "x"], env=variables, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert done.stderr.startswith("cysinga: CYSINGA_SIMD=mmx")
