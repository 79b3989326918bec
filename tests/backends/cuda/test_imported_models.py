"""A model from an ONNX file moves to the GPU, and trains there as it does on the CPU."""

import copy

import numpy as np
from importing import loaded, model_of, normal

from cysinga import loss, opt
from cysinga.onnx import backend

NET = """
    centred = Sub (x, pixel_mean)
    c = Conv (centred, filters)
    n = BatchNormalization (c, gain, gain, gain, variance)
    batch = Shape <end=1> (n)
    shape = Concat <axis=0> (batch, rest)
    flat = Reshape (n, shape)
    picked = Gather <axis=1> (flat, places)
    halved = Mul (picked, half)
    m = MatMul (halved, w)
    y = Add (m, b)"""
WEIGHTS = {"pixel_mean": normal(3, 1, 1), "filters": normal(2, 3, 3, 3), "gain": normal(2)}
WEIGHTS |= {"variance": np.float32([2, 3]), "w": normal(3, 4), "b": normal(4)}
WEIGHTS |= {"rest": [-1], "places": [5, 0, -1], "half": 0.5}
X, LABELS = normal(4, 3, 5, 5), np.arange(4)


def test_it_trains_and_predicts_as_on_the_cpu(gpu, tmp_path):
    here = loaded(model_of(NET, {"x": X}, WEIGHTS), tmp_path)
    there = copy.deepcopy(here).to_device(gpu)
    for model in (here, there):
        model.compile(opt.SGD(lr=0.1), loss.SoftmaxCrossEntropy())
        for _ in range(3):
            model.train_on_batch(X, LABELS)
    assert there.filters.device is gpu
    np.testing.assert_allclose(there.predict(X), here.predict(X), 1e-4, 1e-4)


def test_the_backend_runs_on_it(gpu):
    proto = model_of(NET, {"x": X}, WEIGHTS)
    assert backend.supports_device("CUDA")
    expected = backend.run_model(proto, X)[0]
    np.testing.assert_allclose(backend.run_model(proto, X, "CUDA")[0], expected, 1e-4, 1e-4)
