"""Starting a real MPI job on this host, with a time limit."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HELPERS = Path(__file__).parent
SECONDS = 150


def run_ranks(count, *arguments, folder, **variables):
    """Python with these arguments on each rank. Returns the status and all of the output."""
    if sys.platform == "win32":
        pytest.skip("MPICH has no build for Windows")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    mpiexec = shutil.which("mpiexec", path=path)
    assert mpiexec, "these tests need an MPI: pip install mpi4py mpich"
    environment = os.environ | {"PYTHONPATH": str(HELPERS), "CYSINGA_NUM_THREADS": "1"}
    if (library := Path(mpiexec).parents[1] / "lib/libmpi.so.12").exists():
        environment.setdefault("MPI4PY_LIBMPI", str(library))
    command = [mpiexec, "-n", str(count), sys.executable, "-P", *map(str, arguments)]
    with subprocess.Popen(
        command,
        cwd=folder,
        env=environment | variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as job:
        try:
            output = job.communicate(timeout=SECONDS)[0]
        except subprocess.TimeoutExpired:
            job.terminate()  # it takes its ranks with it
            pytest.fail(f"the job hung:\n{job.communicate()[0]}")
        finally:
            job.terminate()
    return job.returncode, output


def run_checks(namespace):
    """On a rank: call each function named check_..., or those that the command line names."""
    for name in sys.argv[1:] or [name for name in namespace if name.startswith("check_")]:
        namespace[name]()
    print("all checks passed", flush=True)
