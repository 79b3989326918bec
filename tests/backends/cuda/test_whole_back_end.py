"""Nothing is left out. By its name, this file comes last."""

import re
from pathlib import Path

import numpy as np
import pytest

import cysinga
from cysinga._backends.cuda.kernels.elementwise import TABLE, kernel_for
from cysinga._backends.cuda.launcher import PLANNERS
from cysinga._engine.op import OPS
from cysinga._ops.row import KINDS, variables_in

PACKAGE = Path(__file__).parents[3] / "cysinga"
DTYPES = {"b": ["bool"], "i": ["uint8", "int32", "int64"], "f": ["float32", "float64"]}


def test_every_kernel_of_the_cpu_has_one_on_the_gpu_or_a_composite():
    names = cysinga._backends.cpu.runtime.kernel_names()
    assert {"conv2d", "add", "take"} <= names
    optional = {name for name, op in OPS.items() if op.composite} - PLANNERS.keys()
    missing = {n for n in names - PLANNERS.keys() if n.removesuffix("_gradient") not in optional}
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


def test_every_kernel_has_been_run(emulated, counts, request):
    files = {item.path for item in request.session.items}
    if request.config.option.keyword or files != set(Path(__file__).parent.glob("test_*.py")):
        pytest.skip("only after all the other tests")
    text = "".join(path.read_text() for path in PACKAGE.glob("_backends/cuda/kernels/*.cu*"))
    assert set(re.findall(r"^KERNEL\(\w+\)\s+(\w+)", text, re.M)) - emulated.launched == set()


def test_only_the_back_end_imports_cupy():
    importers = [
        p for p in PACKAGE.rglob("*.py") if re.search(r"(import|from) cupy\b", p.read_text())
    ]
    assert {path.parent.name for path in importers} == {"cuda"}
