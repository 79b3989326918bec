"""Nothing is left out. By its name, this file comes last."""

import itertools
import re
from pathlib import Path

import numpy as np
import pytest

import cysinga
from cysinga._backends.cuda.kernels import tiles
from cysinga._backends.cuda.kernels.elementwise import TABLE, kernel_for
from cysinga._backends.cuda.launcher import PLANNERS, Launch, Options, Plan, View
from cysinga._engine.op import OPS
from cysinga._ops.row import KINDS, variables_in

PACKAGE = Path(__file__).parents[3] / "cysinga"
DTYPES = {"b": ["bool"], "i": ["uint8", "int8", "int32", "int64"], "f": ["float32", "float64"]}


def test_every_kernel_of_the_cpu_has_one_on_the_gpu_or_a_composite():
    names = cysinga._backends.cpu.runtime.kernel_names()
    assert {"conv2d", "add", "take"} <= names
    optional = {name for name, op in OPS.items() if op.composite} - PLANNERS.keys()
    missing = {n for n in names - PLANNERS.keys() if n.removesuffix("_gradient") not in optional}
    missing -= {"solve", "determinant", "cholesky", "qr", "svd", "eigh"}  # CuPy has its own
    missing -= {"put_add_float32"}  # without it, the values are widened for put_add
    # Graph mode does without packed weights and sparse gradients.
    assert {name for name in missing if not re.search("_prepare$|^sparse_", name)} == set()


@pytest.mark.parametrize("name", TABLE)
def test_every_row_compiles_for_every_dtype(gpu, name):
    row, gradient = TABLE[name]
    inputs = row.arity if gradient is None else max(len(variables_in(gradient)), 1)
    for kind in KINDS[row.rule] if gradient is None else "f":
        for dtype in map(np.dtype, DTYPES[kind]):
            kernel = kernel_for(((name, tuple(range(inputs))),), inputs, dtype)
            with gpu._driver:
                assert callable(gpu._driver.function(kernel.source, kernel.name))


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_hot_kernels_spill_no_registers(gpu, counts, dtype, architecture):
    from emulator import compiling

    dtype, plans = np.dtype(dtype), []
    rows = View(9, 0, (2, 256, 64), (256 * 64, 64, 1), dtype)
    generator = View(8, 0, (2,), (1,), np.dtype("int64"))
    mask = View(7, 0, (2, 256, 256), (256, 0, 1), np.dtype("float32"))
    extras = [None, None], [None, generator], [mask, generator]
    for precision, extra in itertools.product(("highest", "high"), extras):
        inputs = [rows, rows, rows, *extra]
        launch = Launch("attention", [rows._replace(slot=0)], inputs, (1,), (1, 0.1))
        plans.append(Plan(launch, Options(precision, has_tensor_cores=True)))
    texts = {plan.actions[0].kernel.source for plan in plans}
    for (file, itemsize, *_), (tile, _) in tiles.table().items():
        if itemsize == dtype.itemsize:
            result = np.dtype("float32") if "gradient" in file else dtype
            texts.add(tiles.Tiling(file, dtype, tile, 1, 1, 1, 1, 1).kernel(result).source)
    for text in texts:
        report = compiling.report_on(text, 13, architecture)
        assert set(re.findall(r"(\d+) bytes spill", report)) == {"0"}, report[-400:]


def test_every_kernel_has_been_run(emulated, counts, request):
    files = {item.path for item in request.session.items}
    if request.config.option.keyword or files != set(Path(__file__).parent.glob("test_*.py")):
        pytest.skip("only after all the other tests")
    text = "".join(path.read_text() for path in PACKAGE.glob("_backends/cuda/kernels/*.cu*"))
    assert set(re.findall(r"^KERNEL\([^)]+\)\s+(\w+)", text, re.M)) - emulated.launched == set()


def test_loops_are_unrolled_by_powers_of_two():
    """On an H200, NVRTC 13.0's code for pooling gave wrong results when it was unrolled by 3."""
    sources = "".join(path.read_text("utf-8") for path in PACKAGE.rglob("*.cu*"))
    assert {int(it).bit_count() for it in re.findall(r"unroll (\d+)", sources)} == {1}


def test_only_the_back_end_imports_cupy():
    importers = [
        p for p in PACKAGE.rglob("*.py") if re.search(r"(import|from) cupy\b", p.read_text())
    ]
    assert {path.parent.name for path in importers} == {"cuda"}
