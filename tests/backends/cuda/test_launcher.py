"""The launcher's checks, the messages for what is missing, and the emulator's own vigilance."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest

from cysinga import tensor
from cysinga._backends.cuda import compiler, libraries, requirements
from cysinga._backends.cuda.launcher import Launch, Options, Plan, View
from cysinga._backends.cuda.source import Source, source

FLOAT = np.dtype("float32")
COMMON = source("spans").text.partition("/* Many unrelated")[0]
PROBE = Source(
    COMMON
    + """
struct Settings {
    bool on;
    double scale;
    Divisor by[2];
    int rows[2][3], last;
};

KERNEL(32)
probe(float *out, const float *x, int count, float factor, const Settings settings) {
    int extra = settings.rows[1][2] + settings.last;
    FOR_EACH (i, count) out[i] = x[i] * factor * settings.scale + extra;
}

KERNEL(64)
racy(float *out) {
    __shared__ float values[64];
    values[threadIdx.x] = 1;
    out[threadIdx.x] = values[63 - threadIdx.x];
}

KERNEL(64)
stuck(float *out) {
    if (threadIdx.x) __syncthreads();
}
"""
)
OUT, X = View(0, 0, (64,), (1,), FLOAT), View(1, 0, (64,), (1,), FLOAT)
SETTINGS = {"on": True, "scale": 10, "by": [], "rows": [[], [0, 0, 4]], "last": 3}


def run(gpu, name, *arguments, blocks=1, out=None):
    out, x = tensor.zeros(64, device=gpu) if out is None else out, tensor.ones(64, device=gpu)
    plan = Plan(Launch("copy", [None], []), Options())
    plan.launch(PROBE[name], blocks, *arguments)
    with gpu._driver:
        plan.run(gpu._driver, [out._address, x._address])
    return tensor.to_numpy(out)


def test_numbers_are_cast_to_the_declared_types(gpu):
    assert run(gpu, "probe", OUT, X, np.int64(2), 2, SETTINGS)[:3].tolist() == [27, 27, 0]
    assert not run(gpu, "probe", OUT, X, 2, 2.0, SETTINGS, blocks=0).any()


@pytest.mark.parametrize(
    ("error", "message", "arguments"),
    [
        (TypeError, "takes 5 arguments, not 4", (OUT, X, 2, 2.0)),
        (TypeError, "count", (OUT, X, 2.0, 2.0, SETTINGS)),
        (ValueError, "too large", (OUT, X, 2**31, 2.0, SETTINGS)),
        (TypeError, "x is a pointer", (OUT, 5, 2, 2.0, SETTINGS)),
        (TypeError, "not int32", (OUT, X._replace(dtype=np.dtype("int32")), 2, 2.0, SETTINGS)),
        (TypeError, "out is an input", (X, X, 2, 2.0, SETTINGS)),
        (TypeError, "a dict of on, scale", (OUT, X, 2, 2.0, {"on": True})),
        (TypeError, "array of 3", (OUT, X, 2, 2.0, SETTINGS | {"rows": [[1, 2, 3, 4]]})),
    ],
)
def test_a_wrong_argument_is_refused(gpu, error, message, arguments):
    with pytest.raises(error, match=message):
        run(gpu, "probe", *arguments)


def test_kernels_compile_where_the_cache_cannot_be_written(gpu, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CYSINGA_KERNEL_CACHE", str(tmp_path / "file"))
    with gpu._driver:
        assert gpu._driver.function(f"{PROBE['probe'].source}\n", "probe")


def test_a_gpu_newer_than_the_compiler_gets_ptx_and_an_older_one_a_message():
    nvrtc = SimpleNamespace(getSupportedArchs=lambda: (75, 80, 90))
    assert [compiler._target(nvrtc, gpu) for gpu in (80, 120)] == ["sm_80", "compute_90"]
    with pytest.raises(OSError, match=r"6\.1.*cuda12"):
        compiler._target(nvrtc, 61)


def test_the_libraries_are_those_of_cupys_version_whatever_else_is_installed(counts):
    for version in (12, 13):
        assert libraries.open_nvrtc(version)._name.endswith(f"libnvrtc.so.{version}")
    runtime = SimpleNamespace(runtimeGetVersion=lambda: 12090, driverGetVersion=lambda: 12040)
    cupy = SimpleNamespace(cuda=SimpleNamespace(runtime=runtime))
    cupy.cuda.nvrtc = SimpleNamespace(getVersion=lambda: (13, 0))
    with pytest.raises(OSError, match="for CUDA 12 but has loaded the NVRTC of CUDA 13"):
        libraries.load_nvrtc(cupy)


def test_missing_cupy_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(OSError, match=r"CuPy is not installed.*cuda13"):
        requirements.import_cupy()


@pytest.mark.parametrize(
    ("status", "driver", "message"),
    [
        (35, 0, "no NVIDIA driver"),
        (35, 12040, "driver is for CUDA 12 and CuPy for CUDA 13"),
        (100, 13000, "finds no GPU"),
        (803, 13000, "does not start"),
    ],
)
def test_a_missing_driver_or_gpu_is_named(status, driver, message):
    class Failure(RuntimeError):
        pass

    def count():
        Failure.status = status
        raise Failure

    runtime = SimpleNamespace(
        CUDARuntimeError=Failure,
        getDeviceCount=count,
        driverGetVersion=lambda: driver,
        runtimeGetVersion=lambda: 13000,
    )
    with pytest.raises(OSError, match=message):
        requirements.require_gpu(SimpleNamespace(cuda=SimpleNamespace(runtime=runtime)), 0)


def test_the_emulator_shows_a_missing_barrier_a_deadlock_and_a_stray_pointer(gpu, counts):
    assert np.isnan(run(gpu, "racy", OUT)).sum() == 32
    with pytest.raises(AssertionError, match="do not reach"):
        run(gpu, "stuck", OUT)
    on_host = tensor.zeros(64)
    run(gpu, "racy", OUT, out=on_host)
    with pytest.raises(AssertionError, match="the host's"):
        gpu.synchronize()


def test_the_emulator_shows_a_write_past_the_end(gpu, counts):
    run(gpu, "probe", OUT, X, 64, 1.0, SETTINGS, out=tensor.zeros(63, device=gpu))
    with pytest.raises(AssertionError, match="outside a block of 252 bytes"):
        gpu.synchronize()


def test_nvrtc_shows_a_misread_declaration(counts):
    from emulator import compiling

    code = Source(f"{COMMON}\n#define float double\nKERNEL(1)\nsly(float x) {{}}")
    with pytest.raises(AssertionError):
        compiling.check_with_nvrtc(code, 13, 80)


def test_the_stand_in_has_only_what_cupy_has(counts):
    from emulator import compiling, fake_cupy

    def compare(fake, real):
        for name, part in vars(fake).items():
            if isinstance(part, SimpleNamespace):
                compare(part, getattr(real, name))
            elif isinstance(part, int | str):
                assert part == getattr(real, name)
            elif name != "nccl":  # which test_ranks_on_gpu.py compares
                assert callable(getattr(real, name))

    cupy = compiling.cupy
    compare(fake_cupy.MODULE, cupy)
    classes = {name: getattr(cupy.cuda, name) for name in ("Device", "Stream", "Event", "Graph")}
    classes |= {"MemoryPool": cupy.cuda.MemoryPool, "RawModule": cupy.RawModule}
    classes |= {"PinnedMemory": cupy.cuda.PinnedMemoryPointer}
    for name, real in classes.items():
        used = {member for member in vars(getattr(fake_cupy, name)) if member[0] != "_"}
        assert used - {"enqueue"} <= set(dir(real))
