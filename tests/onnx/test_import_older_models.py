"""Operators of older files and of scikit-learn, against ONNX Runtime, and models within models."""

import numpy as np
import pytest
from importing import by_runtime, check, loaded, model_of, normal
from numpy.testing import assert_allclose
from onnx import helper

import cysinga as cs


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(
    ("op", "opset", "scales"),
    [("Upsample", 7, (2.0, 3.0)), ("Upsample", 9, (1.5, 2.5)), ("Resize", 10, (0.6, 1.7))],
)
def test_older_resizing(op, opset, scales, mode):
    scales, x = [1.0, 1.0, *scales], {"x": normal(2, 3, 7, 5)}
    if opset == 7:
        check(f'y = {op} <mode="{mode}", scales={scales}> (x)', x, opset=opset)
    else:
        check(f'y = {op} <mode="{mode}"> (x, s)', x, {"s": np.float32(scales)}, opset=opset)


LINEAR = "coefficients=[1.0, -2.0, 0.5, 0.0, 3.0, -1.0], intercepts=[0.5, -0.5]"


def of_ml(body, x, outputs="y"):
    proto = model_of(body, {"x": x}, {"i": np.int64([2, 0])}, outputs=outputs, opset=8)
    proto.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    return proto


@pytest.mark.parametrize(
    "body",
    [
        "y = ai.onnx.ml.Scaler <offset=[1.0, 2.0, 3.0], scale=[0.5, 2.0, 4.0]> (x)",
        *(f'y = ai.onnx.ml.Normalizer <norm="{norm}"> (x)' for norm in ("MAX", "L1", "L2")),
        f"y = ai.onnx.ml.LinearRegressor <{LINEAR}, targets=2> (x)",
        *(
            f"y, z = ai.onnx.ml.LinearClassifier <{LINEAR}, classlabels_ints=[7, 4], "
            f'post_transform="{name}"> (x)'
            for name in ("NONE", "LOGISTIC", "SOFTMAX")
        ),
        "y = ai.onnx.ml.ArrayFeatureExtractor (x, i)",
        "y = ImageScaler <scale=0.25, bias=[1.0, 2.0, 3.0]> (x)",
    ],
)
def test_operators_defined_by_others(body, tmp_path):
    x = normal(9, 3, 2, 2) if "Image" in body else normal(9, 3)
    x[0] = 0
    proto = of_ml(body, x, body.partition(" =")[0])
    found = loaded(proto, tmp_path).predict(x)
    found = found if isinstance(found, tuple) else (found,)
    for ours, theirs in zip(found, by_runtime(proto, {"x": x}), strict=True):
        assert_allclose(ours, theirs, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ('classlabels_strings=["a", "b"]', "classlabels_strings"),
        ('classlabels_ints=[0, 1], post_transform="PROBIT"', "with PROBIT"),
        ("classlabels_ints=[0, 1, 2]", "number of scores"),
    ],
)
def test_other_classifiers_are_refused(settings, cause, tmp_path):
    proto = of_ml(f"y, z = ai.onnx.ml.LinearClassifier <{LINEAR}, {settings}> (x)", normal(1, 3))
    with pytest.raises(ValueError, match=f"not support operator .*LinearClassifier .*{cause}"):
        loaded(proto, tmp_path)


def test_an_imported_model_is_saved_within_a_net_and_keeps_its_normalization(tmp_path):
    body = "c = Sub (x, mean)\n n = Mul (inverse, c)\n h = MatMul (n, w)\n y = Mul (h, gain)"
    x, weights = normal(5, 3), {name: normal(3) for name in ("mean", "inverse", "gain")}
    trunk = loaded(model_of(body, {"x": x}, weights | {"w": normal(3, 3)}), tmp_path)
    assert sorted(name for name, _ in trunk.named_parameters()) == ["gain", "w"]
    net = cs.FeedForwardNet([cs.layer.Residual(trunk), cs.layer.Linear(3, 2)])
    net.save(tmp_path / "net")
    assert_allclose(cs.load(tmp_path / "net").predict(x), net.predict(x), rtol=0)
