"""Real MPI jobs on this host. Each launch is dear, so one holds many checks."""

import json
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from ranks import run_ranks

import cysinga as cs
from cysinga import distributed, opt
from cysinga._backends.cpu import cores
from cysinga._cli import main
from cysinga._utils.launchers import Launch, claim, launch_of

HERE = Path(__file__).parent
FAILING = HERE / "job_that_fails.py"


@pytest.mark.parametrize("count", [2, 3])
def test_ranks_train_as_one_process_does(count, tmp_path):
    status, output = run_ranks(count, HERE / "on_ranks.py", folder=tmp_path)
    assert (status, output.count("all checks passed")) == (0, count), output


def test_a_killed_rank_ends_the_job_and_any_number_resumes(tmp_path):
    assert run_ranks(2, FAILING, "SIGKILL", folder=tmp_path)[0] != 0
    shutil.copy(tmp_path / "checkpoint", tmp_path / "copy")
    status, output = run_ranks(3, FAILING, "not at all", folder=tmp_path)
    assert (status, output.count("resuming checkpoint after epoch 2")) == (0, 1), output

    train = runpy.run_path(str(FAILING))["train"]
    expected = train("not at all", tmp_path / "unbroken").state_dict()
    for net in (cs.load(tmp_path / "model"), train("not at all", tmp_path / "copy")):
        for name, weight in net.state_dict().items():
            assert_allclose(weight, expected[name], atol=1e-5)


@pytest.mark.parametrize(
    ("how", "expected", "message"),
    [
        ("error", 1, "KeyError: 'the cause'"),
        ("exit", 7, "rank 1 stopped with SystemExit"),
        ("SIGINT", 130, "KeyboardInterrupt"),
        ("astray", 1, "Every rank must run the same steps"),
        ("early", 1, "before joining"),
    ],
)
def test_one_failing_rank_ends_the_job(how, expected, message, tmp_path):
    status, output = run_ranks(2, FAILING, how, folder=tmp_path)
    assert message in output
    assert status == expected, output
    assert not (tmp_path / "model").exists()


def test_the_command_line_needs_no_change(tmp_path, monkeypatch):
    command = ["train", "mlp", "--epochs", "2", "--batch-size", "200", "--out"]
    status, output = run_ranks(2, "-m", "cysinga", *command, "two", folder=tmp_path)
    assert (status, output.count("epoch 2/2"), output.count("saved as")) == (0, 1, 1), output
    monkeypatch.chdir(tmp_path)
    assert main([*command, "one"]) == 0
    one, two = (json.loads(Path(run, "history.json").read_text())[-1] for run in ("one", "two"))
    assert two["val_loss"] == pytest.approx(one["val_loss"], rel=0.05)  # dropout's masks differ

    status, output = run_ranks(2, "-m", "cysinga", *command, "two", folder=tmp_path)
    assert (status, output.count("it holds an earlier run's")) == (1, 1), output


def test_ranks_that_are_given_different_commands_are_refused(tmp_path):
    program = """
import os, sys
from cysinga._cli import main
main(["info", "missing"])
sys.exit(main(["train", "mlp", "--seed", os.environ["PMI_RANK"]]))
"""
    status, output = run_ranks(2, "-c", program, folder=tmp_path)
    assert "info runs on rank 0" in output
    assert "differ in the option seed: 0 and 1" in output
    assert (status, os.listdir(tmp_path)) == (1, [])


def test_ranks_that_cannot_meet_are_refused():
    program = """
import os, sys, types, pytest
from cysinga import opt
assert "mpi4py" not in sys.modules
sys.modules["mpi4py"] = None
with pytest.raises(ImportError, match="srun started several ranks, which needs mpi4py"):
    opt.DistOpt(opt.SGD())
alone = types.SimpleNamespace(size=1, Get_library_version=lambda: "Other MPI 1.0")
alone.COMM_WORLD = alone.MPI = sys.modules["mpi4py"] = alone
with pytest.raises(OSError, match="MPI sees 1. mpi4py uses Other MPI 1.0"):
    opt.DistOpt(opt.SGD())
os.environ["PMI_FD"] = "999"
with pytest.raises(OSError, match="to run alone, unset SLURM_STEP_NUM_TASKS"):
    opt.DistOpt(opt.SGD())
"""
    step = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "2"}
    subprocess.run([sys.executable, "-P", "-c", program], env=os.environ | step, check=True)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", None),
        ("SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_LOCALID=0", None),  # a batch script
        ("PMI_RANK=0 PMI_SIZE=1 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2", None),
        ("PMI_RANK=3 PMI_SIZE=4 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2", ("mpiexec", 3, 4, 1, 2)),
        ("OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2", ("Open MPI", 1, 2, None, None)),
        ("PMIX_RANK=2", ("PMIx", 2, None, None, None)),
        (
            "SLURM_PROCID=9 SLURM_STEP_NUM_TASKS=11 SLURM_LOCALID=1 SLURM_NODEID=2 "
            "SLURM_STEP_TASKS_PER_NODE=4(x2),3",
            ("srun", 9, 11, 1, 3),
        ),
    ],
)
def test_launchers_are_told_from_the_environment(variables, expected):
    environment = dict(pair.split("=") for pair in variables.split())
    assert launch_of(environment) == (expected and Launch(*expected))


def test_a_job_that_a_rank_submits_has_ranks_of_its_own(monkeypatch):
    variables = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "2", "SLURM_JOB_ID": "7"}
    monkeypatch.setattr(os, "environ", variables)
    claim()
    assert launch_of(variables) is not None
    monkeypatch.setattr(os, "getpid", lambda: 0)
    assert launch_of(variables) is None
    assert launch_of(variables | {"SLURM_JOB_ID": "8"}) is not None


@pytest.mark.posix
def test_ranks_share_the_cores_that_they_are_not_bound_to(monkeypatch, tmp_path):
    own = set(range(8))
    monkeypatch.setattr(cores, "allowed_cpus", lambda: own)
    assert cores.share_of_cores([own] * 3, tmp_path) == 2
    assert cores.share_of_cores([own, set(range(8, 16))], tmp_path) == 8
    assert cores.share_of_cores([own] * 9, tmp_path) == 1


def test_a_process_that_is_alone_needs_no_mpi():
    x = np.arange(6)
    assert (distributed.rank(), distributed.size(), distributed.mean(2)) == (0, 1, 2)
    assert distributed.shard(x) is x
    assert "mpi4py.MPI" not in sys.modules
    optimizer = opt.DistOpt(opt.SGD(lr=0.5), top_k=0.1)
    optimizer.lr = 0.25
    assert optimizer.optimizer.lr == 0.25
    assert repr(optimizer).startswith("DistOpt(SGD(lr=0.25")


@pytest.mark.parametrize(
    "options", [{"top_k": 0}, {"top_k": 5}, {"threshold": -1}, {"top_k": 0.1, "threshold": 1}]
)
def test_bad_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        opt.DistOpt(opt.SGD(), **options)


def test_shard_wants_one_row_per_sample():
    with pytest.raises(ValueError, match=r"\(3,\), \(4,\)"):
        distributed.shard(np.ones(3), np.ones(4))
