"""Two ranks of a real MPI job, each with a GPU."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from ranks import run_ranks

from cysinga import tensor
from cysinga._backends.cuda.collectives import _import_nccl
from cysinga._backends.cuda.requirements import gpu_count


def test_two_gpus_train_as_one_process_does(emulated, tmp_path):
    if emulated is None and gpu_count() < 2:
        pytest.skip("NCCL needs a GPU for each rank")
    script = Path(__file__).with_name("on_ranks_with_gpus.py")
    variables = {} if emulated is None else {"EMULATED": "1"}
    status, output = run_ranks(2, script, folder=tmp_path, **variables)
    assert (status, output.count("all checks passed")) == (0, 2), output


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "float64"])
def test_nccl_itself_in_a_world_of_one(gpu, emulated, dtype):
    if emulated is not None or _import_nccl() is None:
        pytest.skip("needs a GPU and NCCL")
    group = SimpleNamespace(rank=0, size=1, all_gather=lambda _, value: [value])
    group.broadcast_from_root = lambda _, make: make()
    communicator, x = gpu._communicator(group), tensor.full(1 << 20, 3, dtype, device=gpu) + 1
    communicator.start_sum(x)
    communicator.finish_sums()
    assert ((x + 1).min().item(), x.max().item()) == (5, 4)


def test_the_fake_nccl_has_the_names_of_cupy():
    """CuPy's module only loads beside NCCL itself, so its names are looked for in its file."""
    from emulator import fake_nccl

    program = "import cupy; cupy.cuda.Device.pci_bus_id; print(cupy.__path__[0])"
    folder = Path(subprocess.check_output([sys.executable, "-c", program], text=True).strip())
    (library,) = folder.parent.glob("cupy_backends/cuda/libs/nccl.*.so")
    content = library.read_bytes() + (folder / "cuda/nccl.py").read_bytes()
    names = [name for name in vars(fake_nccl) if name.lower().startswith("nccl")]
    names += ["available", "get_unique_id", "allReduce", "check_async_error"]
    assert [name for name in names if name.encode() not in content] == []
