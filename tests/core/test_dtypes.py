"""The table of dtypes, against the libraries whose codes it holds."""

import itertools
import json

import numpy as np
import pytest
import safetensors.numpy

from cysinga import tensor
from cysinga._core import DTYPES, compute_dtype, is_float, promote_types
from cysinga._dtypes import TABLE, promotions


@pytest.mark.parametrize("row", TABLE, ids=lambda row: row.name)
def test_a_row_agrees_with_numpy_safetensors_and_onnx(row):
    array = np.ones(2, row.name)
    x = tensor.from_numpy(array)
    assert (x.strides, x._is_float) == ((row.size,), array.dtype.kind in "fV")
    assert (is_float(row.name), x._is_integer) == (x._is_float, array.dtype.kind in "iu")
    assert compute_dtype(row.name) == row.compute
    if row.name != "bfloat16":  # which NumPy's DLPack lacks
        assert np.from_dlpack(x).dtype == tensor.from_dlpack(array).dtype == array.dtype
    content = safetensors.numpy.save({"x": array})
    assert json.loads(content[8 : -array.nbytes])["x"]["dtype"] == row.safetensors
    assert pytest.importorskip("onnx").helper.np_dtype_to_tensor_dtype(array.dtype) == row.onnx


def test_python_and_the_operations_promote_alike():
    chain = ["bool", "uint8", "int8", "int32", "int64", "float16", "bfloat16", "float32", "float64"]
    for a, b in itertools.product(DTYPES, repeat=2):
        expected = max(a.name, b.name, key=chain.index)
        expected = "float32" if {a.name, b.name} == {"float16", "bfloat16"} else expected
        expected = "int32" if {a.name, b.name} == {"uint8", "int8"} else expected
        assert promote_types(a, b) == (tensor.ones(1, a) + tensor.ones(1, b)).dtype == expected


def test_dtypes_that_neither_holds_the_other_meet_above_both():
    table = [
        TABLE[0]._replace(name=name, above=tuple(above.split()))
        for name, above in {"top": "", "left": "top", "low": "left right", "right": "top"}.items()
    ]
    assert promotions(table) == [[0, 0, 0, 0], [0, 1, 1, 0], [0, 1, 2, 3], [0, 0, 3, 3]]
