"""The node cases that the onnx package generates: each is either right or refused."""

import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

from cysinga.onnx import backend
from cysinga.onnx._operators import OPERATORS
from cysinga.onnx._reader import NEWEST_OPSET

MANUAL = Path(__file__).parents[2] / "docs" / "onnx.md"
# Their masks are NumPy's random numbers.
RANDOM = {f"test_training_dropout{end}" for end in ("", "_mask", "_default", "_default_mask")}


def as_array(value):
    return (
        numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)
    )


def outcome(case):
    try:
        prepared = backend.prepare(case.model)
    except ValueError as error:
        return "refused" if str(error).startswith("cysinga does not support") else repr(error)
    for inputs, outputs in case.data_sets:
        results = prepared.run(list(map(as_array, inputs)))
        for ours, theirs in zip(results, map(as_array, outputs), strict=True):
            if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
                return f"{ours.dtype} {ours.shape} instead of {theirs.dtype} {theirs.shape}"
            if case.name in RANDOM:
                continue
            rtol, atol = (case.rtol, case.atol) if ours.dtype.kind == "f" else (0, 0)
            if ours.dtype.name == "bfloat16":  # as ONNX's own runner compares it
                ours, theirs = ours.astype("float32"), theirs.astype("float32")
                rtol, atol = max(case.rtol, 2**-6), case.atol
            if not np.allclose(ours, theirs, rtol, atol, equal_nan=True):
                return "wrong values"
    return "random" if case.name in RANDOM else "right"


def test_every_case_is_right_or_refused_and_the_manual_has_the_count():
    with warnings.catch_warnings(action="ignore"):
        outcomes = {case.name: outcome(case) for case in collect_testcases(None)}
    expected = ("right", "refused", "random")
    assert {name: found for name, found in outcomes.items() if found not in expected} == {}
    claimed = re.search(r"([\d,]+) of the ([\d,]+) node cases", MANUAL.read_text("utf-8"))
    right, total = (int(number.replace(",", "")) for number in claimed.groups())
    assert list(outcomes.values()).count("right") >= right > 1600
    if onnx.__version__.startswith("1.24."):
        assert (list(outcomes.values()).count("right"), len(outcomes)) == (right, total)


def test_the_manual_lists_the_table():
    section = MANUAL.read_text("utf-8").partition("### Operators")[2].partition("\n#")[0]
    rows = " ".join(line.split("|")[2] for line in section.splitlines() if line.startswith("| "))
    assert set(re.findall(r"`(\w+)`", rows)) == {*OPERATORS, "CastLike", "Constant", "Identity"}


@pytest.mark.parametrize("name", OPERATORS)
def test_a_mapping_asks_for_nothing_that_some_opset_lacks(name):
    supplied = {"version", "outputs", "result_type", "device", "training", "updates_stats"}
    needed = {
        parameter.name
        for parameter in OPERATORS[name].parameters.values()
        if parameter.kind is parameter.KEYWORD_ONLY and parameter.default is parameter.empty
    }
    for opset in range(7, NEWEST_OPSET + 1):
        if onnx.defs.has(name, opset):
            schema = onnx.defs.get_schema(name, opset)
            always = {k for k, v in schema.attributes.items() if v.required or v.default_value.type}
            assert schema.since_version < OPERATORS[name].since or needed - supplied <= always, (
                opset
            )
