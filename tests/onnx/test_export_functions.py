"""Each function of the networks exports and gives the same, or is refused by name."""

import numpy as np
import onnx
import pytest
from exporting import Calling
from network_calls import CALLS
from onnx.reference import ReferenceEvaluator

import cysinga as cs
from cysinga import layer, tensor
from cysinga.onnx._export.values import ExportError

NO_FORM = ["solve", "inv", "det", "slogdet", "cholesky", "eigh", "qr", "svd", "singular"]


@pytest.mark.parametrize("call", [it for it in CALLS if it.peer], ids=lambda call: call.name)
def test_a_function(call, tmp_path):
    path, model = tmp_path / "model.onnx", Calling(call.function)
    x = tuple(tensor.to_numpy(each) for each in call.operands("float32"))
    if call.name.split()[0].split("_t")[0] in NO_FORM:
        with pytest.raises(ExportError, match="no ONNX form"):
            cs.onnx.export(model, x, path, fixed_batch=True)
        return
    cs.onnx.export(model, x, path, fixed_batch=True)
    found = cs.onnx.backend.prepare(onnx.load(path)).run(list(x))[0]
    np.testing.assert_allclose(found, call.function(*map(tensor.from_numpy, x)), 1e-4, 1e-5)


def test_bfloat16_and_int8_go_out_and_come_back(rng, tmp_path):
    parts = layer.Conv1d(2, 3, 2, dtype="bfloat16"), layer.GELU(), layer.Linear(4, dtype="bfloat16")
    net = cs.FeedForwardNet([*parts, layer.Softmax()])
    x, path = rng.integers(-3, 3, (3, 2, 6)).astype("int8"), tmp_path / "model.onnx"
    expected = net.predict(x)
    cs.onnx.export(net, tensor.from_numpy(x), path)
    proto = onnx.load(path)
    assert onnx.TensorProto.BFLOAT16 in {it.data_type for it in proto.graph.initializer}
    (by_reference,) = ReferenceEvaluator(proto).run(None, {proto.graph.input[0].name: x})
    for found in by_reference, cs.onnx.load(path).predict(x):
        assert found.dtype == expected.dtype == tensor.bfloat16
        np.testing.assert_allclose(found.astype(float), expected.astype(float), 0, 0.02)


@pytest.mark.parametrize("form", ["dynamic", "QOperator", "QDQ"])
def test_what_onnx_runtime_quantizes(form, rng, tmp_path):
    import onnxruntime
    from onnxruntime import quantization

    net = cs.FeedForwardNet([layer.Conv2d(4, 3), layer.ReLU(), layer.Conv2d(3, 2)])
    x, plain, small = rng.standard_normal((5, 2, 6, 6), np.float32), tmp_path / "a", tmp_path / "b"
    cs.onnx.export(Calling(lambda x: net(x) @ tensor.eye(3)), x, plain)
    name = onnx.load(plain).graph.input[0].name
    if form == "dynamic":
        quantization.quantize_dynamic(plain, small, weight_type=quantization.QuantType.QUInt8)
    else:
        batches = iter([{name: x}])
        reader = type("Reader", (), {"get_next": lambda _: next(batches, None)})()
        quantization.quantize_static(plain, small, reader, quantization.QuantFormat[form])
    options = onnxruntime.SessionOptions()  # its fused kernels saturate where there is no VNNI
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    (expected,) = onnxruntime.InferenceSession(small, options).run(None, {name: x})
    np.testing.assert_allclose(
        cs.onnx.load(small).predict(x), expected, 0, abs(expected).max() / 60
    )
