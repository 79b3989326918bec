"""Each layer against NumPy, and against PyTorch where it is installed."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from cysinga import initializer, layer, tensor

IMAGES = (3, 4, 7, 6)


def run(module, x):
    return tensor.to_numpy(module(tensor.from_numpy(x)))


@pytest.mark.parametrize(
    ("module", "reference"),
    [
        (layer.ReLU(), lambda x: np.maximum(x, 0)),
        (layer.Sigmoid(), lambda x: 1 / (1 + np.exp(-x))),
        (layer.Tanh(), np.tanh),
        (layer.Softmax(axis=1), lambda x: np.exp(x) / np.exp(x).sum(1, keepdims=True)),
        (layer.Flatten(), lambda x: x.reshape(3, -1)),
        (layer.GlobalAvgPool2d(), lambda x: x.mean((2, 3))),
        (layer.MaxPool2d((1, 2)), lambda x: x.reshape(3, 4, 7, 3, 2).max(-1)),
        (layer.AvgPool2d((1, 3)), lambda x: x.reshape(3, 4, 7, 2, 3).mean(-1)),
        (layer.LRN(1, alpha=0.5, beta=2, k=3), lambda x: x / (3 + 0.5 * x**2) ** 2),
        (layer.Dropout().eval(), lambda x: x),
    ],
    ids=lambda value: type(value).__name__,
)
def test_stateless_layers(module, reference, rng):
    x = rng.normal(size=IMAGES)
    assert_allclose(run(module, x), reference(x), rtol=1e-9)
    pixels = rng.integers(0, 9, IMAGES, dtype=np.uint8)
    assert_allclose(run(module, pixels), reference(pixels.astype(float)), rtol=1e-5)


PEERS = [
    ("Linear", (6, 5), {}),
    ("Linear", (6, 5), {"bias": False}),
    ("Conv2d", (4, 6, 3), {"padding": 1}),
    ("Conv2d", (4, 6, (3, 2)), {"stride": (2, 1), "dilation": 2, "groups": 2, "bias": False}),
    ("MaxPool2d", (3, 2, 1), {"ceil_mode": True}),
    ("AvgPool2d", (3, 2, 1), {"count_include_pad": True}),
    ("AvgPool2d", (3, 2, 1), {"count_include_pad": False, "ceil_mode": True}),
    ("BatchNorm2d", (4,), {}),
    ("BatchNorm2d", (4,), {"affine": False, "momentum": 0.3, "eps": 0.1}),
]


@pytest.mark.parametrize(("kind", "sizes", "options"), PEERS)
def test_same_arguments_state_and_gradients_as_pytorch(kind, sizes, options, rng):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    peer = getattr(torch.nn, kind)(*sizes, **options)
    module = layer.from_config(getattr(layer, kind)(*sizes, **options).to_config())
    module.load_state_dict(peer.state_dict())
    for training in (True, False):
        values = rng.normal(size=IMAGES).astype(np.float32)
        x, peer_x = tensor.from_numpy(values, requires_grad=True), torch.tensor(values)
        y, peer_y = module.train(training)(x), peer.train(training)(peer_x.requires_grad_())
        upstream = rng.normal(size=y.shape).astype(np.float32)
        y.backward(tensor.from_numpy(upstream))
        peer_y.backward(torch.tensor(upstream))
        ours = [y, *(t.grad for t in [x, *module.parameters()]), *module.state_dict().values()]
        theirs = [peer_y, *(t.grad for t in [peer_x, *peer.parameters()])]
        for found, expected in zip(ours, [*theirs, *peer.state_dict().values()], strict=True):
            assert_allclose(found, expected.detach(), rtol=1e-4, atol=1e-4, strict=True)


def test_linear_casts_to_its_own_dtype(rng):
    dense = layer.Linear(3)
    x = rng.integers(0, 256, (2, 5, 4), dtype=np.uint8)
    y = run(dense, x)
    assert y.dtype == np.float32
    assert_allclose(y, x @ np.asarray(dense.weight, float).T + np.asarray(dense.bias), atol=1e-4)
    assert run(layer.Linear(3, dtype=tensor.float64), x).dtype == np.float64


def test_convolution_bias_lies_along_the_channels():
    """SINGA once laid it along the width, which goes unnoticed where the two are equally long."""
    convolution = layer.Conv2d(4, 4, 1)
    convolution.load_state_dict({"weight": np.zeros((4, 4, 1, 1)), "bias": [1, 2, 3, 4]})
    y = convolution(tensor.ones((2, 4, 4, 4)))
    assert_array_equal(y, np.broadcast_to(np.arange(1, 5).reshape(4, 1, 1), y.shape))
    y[:, 1].sum().backward()
    assert_array_equal(convolution.bias.grad, [0, 32, 0, 0])


def test_batch_norm_tracks_statistics_unless_frozen(rng):
    norm, x = layer.BatchNorm2d(), rng.normal(3, 2, IMAGES)
    y = run(norm, x)
    assert_allclose(y.mean((0, 2, 3)), 0, atol=1e-5)
    assert_allclose(y.std((0, 2, 3)), 1, atol=1e-4)
    mean, variance = 0.1 * x.mean((0, 2, 3)), 0.9 + 0.1 * x.var((0, 2, 3), ddof=1)
    y = run(norm.freeze(), x)
    assert_allclose(y.T, (x.T - mean[:, None]) / np.sqrt(variance[:, None] + 1e-5), atol=1e-5)
    assert_allclose(norm.running_mean, mean, rtol=1e-5)
    assert_allclose(norm.running_var, variance, rtol=1e-5)
    assert norm.num_batches_tracked.item() == 1


def test_dropout_in_training():
    y = run(layer.Dropout(0.75), np.ones((100, 100), np.float32))
    assert set(np.unique(y)) == {0, 4}
    assert y.mean() == pytest.approx(1, abs=0.06)


@pytest.mark.parametrize(
    "convolution",
    [
        lambda: layer.Conv2d(3, 8, 5),
        lambda: layer.Conv2d(8, 5),
        lambda: layer.Conv2d(3, 8, kernel_size=5),
        lambda: layer.Conv2d(8, kernel_size=5),
        lambda: layer.Conv2d(3, out_channels=8, kernel_size=(5, 5)),
        lambda: layer.Conv2d(in_channels=3, out_channels=8, kernel_size=5),
    ],
)
def test_ways_to_write_the_sizes(convolution):
    assert convolution().build((1, 3, 5, 5)).weight.shape == (8, 3, 5, 5)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: layer.Conv2d(3, 8, 5, 2), TypeError, "keyword-only"),
        (lambda: layer.Conv2d(8), TypeError, "out_channels, kernel_size"),
        (lambda: layer.Conv2d(3, 8, 1, groups=2), ValueError, "multiple of groups"),
        (lambda: layer.Linear(0), ValueError, "out_features must be at least 1"),
        (lambda: layer.Linear(3, True), TypeError, "must be an integer"),
        (lambda: layer.Linear(3, bias="false"), TypeError, "True or False"),
        (lambda: layer.Linear(3, dtype=tensor.int32), TypeError, "dtype"),
        (lambda: layer.Dropout(1.5), ValueError, "p must be from 0 to 1"),
        (lambda: layer.Linear(3, 2).build((1, 4)), ValueError, r"in_features is 3.*\(1, 4\)"),
        (lambda: layer.Conv2d(3, 8, 1, name="c").build((1, 4, 2, 2)), ValueError, "Conv2d 'c'"),
        (lambda: layer.BatchNorm2d().build((4, 2, 2)), ValueError, "batch, channels"),
        (lambda: layer.ReLU()(np.ones(2)), TypeError, "expected a Tensor"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


FAN_IN, FAN_OUT = 30 * 9, 50 * 9


@pytest.mark.parametrize(
    ("given", "mean", "deviation", "bounded"),
    [
        (None, 0, math.sqrt(1 / FAN_IN / 3), True),
        ("Xavier", 0, math.sqrt(6 / (FAN_IN + FAN_OUT) / 3), True),
        ("msra", 0, math.sqrt(2 / FAN_IN), False),
        ("GAUSSIAN", 0, 1, False),
        ("constant", 0, 0, True),
        (initializer.Gaussian(2, 0.5), 2, 0.5, False),
        (initializer.Uniform(1, 4), 2.5, math.sqrt(0.75), True),
        (initializer.Constant(3), 3, 0, True),
    ],
)
def test_initializers(given, mean, deviation, bounded):
    weight = np.asarray(layer.Conv2d(30, 50, 3, weight_spec={"initializer": given}).weight, float)
    assert weight.mean() == pytest.approx(mean, abs=0.04 * deviation)
    assert weight.std() == pytest.approx(deviation, rel=0.03)
    assert (abs(weight - mean).max() <= 1.0001 * math.sqrt(3) * deviation) == bounded
