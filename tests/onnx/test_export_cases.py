"""Every operation of the case list, exported and run in ONNX Runtime."""

import numpy as np
import pytest
from cases import CASES
from exporting import Calling, Exported
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernel
from operands import as_tensors, leaves

from cysinga import tensor
from cysinga._engine.pytree import tree_map
from cysinga._ops.elementwise import KERNELS
from cysinga.onnx._export import exporter, rules

EXAMPLES = 3


def ordinary(value, narrow):
    """NaN, infinities and overflow are the runtime's to define."""
    if not isinstance(value, np.ndarray) or value.dtype.kind == "b":
        return value
    if value.dtype.kind != "f":
        return np.array(np.where(abs(value.astype(float)) > 99, 1, value), value.dtype)
    usual = (abs(value) < 50) & ((abs(value) > 1e-4) | (value == 0))
    return np.array(np.where(usual, value, 0.75), narrow.get(value.dtype.name, value.dtype))


def exported_and_expected(case, call, folder, narrow):
    arguments = tree_map(lambda value: ordinary(value, narrow), call.arguments)
    arrays = leaves(arguments, np.ndarray)

    def function(_, *tensors):
        given = iter(tensors)
        filled = tree_map(lambda x: next(given) if isinstance(x, np.ndarray) else x, arguments)
        return case.function(*filled, **call.options)

    inputs = np.zeros(1, "float32"), *arrays
    expected = leaves(function(*as_tensors(inputs)), tensor.Tensor)
    if not expected:
        return [], []
    exported = Exported(Calling(function), as_tensors(inputs), folder, fixed_batch=True)
    return exported(*inputs), [tensor.to_numpy(x) for x in expected]


@pytest.mark.parametrize("case", [c for c in CASES if not c.reads_values], ids=lambda c: c.name)
def test_an_operation_gives_the_same_in_onnx_runtime(case, tmp_path, monkeypatch):
    monkeypatch.setattr(exporter, "_verify", lambda *_: "")  # this test does the running
    monkeypatch.setattr("os.fsync", lambda _: None)
    for call in case.examples(EXAMPLES):
        try:
            outcome = exported_and_expected(case, call, tmp_path, {})
        except NoKernel:  # it lacks many for float64
            outcome = exported_and_expected(case, call, tmp_path, {"float64": "float32"})
        for found, expected in zip(*outcome, strict=True):
            assert (found.shape, found.dtype) == (expected.shape, expected.dtype), call
            if expected.dtype.kind == "f":
                slack = 4e-3 if expected.dtype == np.float16 else 1e-5
                np.testing.assert_allclose(found, expected, slack, slack / 5, err_msg=repr(call))
            else:
                np.testing.assert_array_equal(found, expected, repr(call))


@pytest.mark.parametrize("case", [c for c in CASES if c.reads_values], ids=lambda c: c.name)
def test_an_operation_whose_shape_depends_on_values_is_refused(case, tmp_path):
    call = next(call for call in case.examples(20) if call.arguments[0].size > 1)
    with pytest.raises(ValueError, match="reads values that depend on the input"):
        exported_and_expected(case, call, tmp_path, {})


def test_every_row_of_the_table_has_a_rule():
    assert {name for name in KERNELS if "_gradient_" not in name} <= set(rules.KERNELS)
