"""These tests run on a GPU if there is one, and otherwise on the emulator."""

import dataclasses
import os

import pytest

from cysinga import device
from cysinga._backends.cuda.kernels import tiles

# The cases that call CUDA's math functions, by the error in ulps that CUDA documents.
MATH_ULPS = {
    1: "expm1 log log1p log2 elu selu",
    2: "exp log10 sin cos arcsin arccos arctan cosh tanh erf sigmoid silu gelu_tanh softmax",
    3: "arctan2 sinh arcsinh arctanh hypot softplus log_sigmoid logaddexp logistic_loss logsumexp "
    "log_softmax",
    4: "tan arccosh power pow __pow__ __rpow__ __ipow__",
    5: "gelu mish",
}


@pytest.fixture(scope="session")
def emulated():
    """The emulated GPU, with its counts, or None if there is a real one."""
    try:
        device.create_cuda_gpu()
    except OSError:
        if os.environ.get("REQUIRE_GPU"):
            raise
    else:
        return None
    import emulator

    os.environ["CYSINGA_KERNEL_CACHE"] = str(emulator.compiling.CACHE)
    emulator.install()
    return emulator.GPU


@pytest.fixture
def gpu(emulated):
    opened = device.create_cuda_gpu()
    yield opened
    opened.synchronize()


@pytest.fixture
def check(case, emulated):
    """`case.check`. Only a real GPU gets an allowance for the error of CUDA's math functions."""
    allowance = sum(ulps for ulps, names in MATH_ULPS.items() if case.name in names.split())
    return (case if emulated else dataclasses.replace(case, ulps=case.ulps + allowance)).check


@pytest.fixture
def counts(emulated):
    """How many launches, graphs, uploads, downloads and waits there have been since `clear`."""
    if emulated is None:
        pytest.skip("only the emulator counts")
    emulated.counts.clear()
    return emulated.counts


@pytest.fixture
def fresh_plans(gpu):
    """For a test that changes how launches are planned."""
    gpu._plans.clear()
    yield
    gpu.synchronize()
    gpu._plans.clear()


def _force(monkeypatch, tile, blocks):
    choose = tiles.choose

    def forced(problem, shared_bytes):
        is_its_kind = problem.kernel.startswith("mma") == bool(tile.stages)
        return tiles.Choice(tile, blocks) if is_its_kind else choose(problem, shared_bytes)

    monkeypatch.setattr(tiles, "choose", forced)


def _tiles(*, on_tensor_cores):
    found = sorted({tile for tile, _ in tiles.table().values()})
    chosen = [tile for tile in found if bool(tile.stages) == on_tensor_cores]
    return {"params": chosen, "ids": lambda tile: "-".join(map(str, tile))}


@pytest.fixture(**_tiles(on_tensor_cores=False))
def tile(request, monkeypatch, fresh_plans):
    """Runs a test once with each shape of tile, whichever would have been chosen."""
    _force(monkeypatch, request.param, 6)


@pytest.fixture(**_tiles(on_tensor_cores=True))
def mma_tile(request, monkeypatch, fresh_plans, tensor_cores):
    if request.param.shared_bytes > tensor_cores._driver.shared_bytes - (8 << 10):
        pytest.skip("this GPU has too little shared memory")
    _force(monkeypatch, request.param, 3)


@pytest.fixture
def whole_depth(monkeypatch, fresh_plans):
    """No product is cut into parts, and each tile is whole slabs."""
    choose = tiles.choose

    def forced(problem, shared_bytes):
        tile = choose(problem, shared_bytes).tile
        return tiles.Choice(tile if tile.rows >= 128 else tiles.Tile(128, 32), 0)

    monkeypatch.setattr(tiles, "choose", forced)


@pytest.fixture
def tensor_cores(gpu):
    if not gpu._has_16_bit_kernels:
        pytest.skip("needs tensor cores")
    return gpu


@pytest.fixture
def older_gpu(gpu, monkeypatch, fresh_plans):
    monkeypatch.setattr(gpu._driver, "has_tensor_cores", False)
    return gpu
