import numpy as np
import pytest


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
