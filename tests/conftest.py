import sys

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import cysinga as cs
from cysinga._backends.cpu import runtime

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if sys.platform == "win32" and item.get_closest_marker("posix"):
        pytest.skip("it needs POSIX")


@pytest.fixture(params=runtime.runnable_variants())
def variant(request):
    """Runs a test once on each instruction set that this machine has."""
    previous = runtime.current_variant()
    runtime.use_variant(request.param)
    yield request.param
    runtime.use_variant(previous)


@pytest.fixture(autouse=True)
def _same_start_for_every_test():
    threads = cs.get_num_threads()
    cs.seed(0)
    yield
    cs.set_num_threads(threads)
    cs.set_winograd(True)
    cs.set_matmul_precision("highest")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def weights_of():
    """A function that gives a layer's state as arrays."""
    return lambda net: {name: np.asarray(t) for name, t in net.state_dict().items()}


@pytest.fixture
def cifar_folder(tmp_path, rng):
    """A small set in CIFAR-10's binary layout: 20 random images in each file."""
    folder = tmp_path / "cifar-10-batches-bin"
    folder.mkdir()
    for name in [*(f"data_batch_{n}.bin" for n in range(1, 6)), "test_batch.bin"]:
        records = rng.integers(0, 256, (20, 3073), dtype=np.uint8)
        records[:, 0] = rng.integers(0, 10, 20)
        records.tofile(folder / name)
    (folder / "batches.meta.txt").write_text("\n".join("abcdefghij") + "\n\n")
    return folder
