import warnings

import pytest

from cysinga.graph import EagerWarning


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch = pytest.importorskip("torch")
    threads = torch.get_num_threads()
    torch.compiler.reset()
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("error", EagerWarning)  # or PyTorch would hide a broken rule
        yield
    torch.set_num_threads(threads)
    torch.set_float32_matmul_precision("highest")
