"""Each layer against NumPy, and against PyTorch where it is installed."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import cysinga as cs
from cysinga import initializer, layer, loss, opt, tensor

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
        (layer.Dropout2d().eval(), lambda x: x),
        (layer.GlobalMaxPool2d(), lambda x: x.max((2, 3))),
        (layer.Reshape((-1, 14)), lambda x: x.reshape(3, 12, 14)),
        (layer.Transpose((0, 2, 3, 1)), lambda x: x.transpose(0, 2, 3, 1)),
        (layer.ReLU6(), lambda x: x.clip(0, 6)),
        (layer.LeakyReLU(0.2), lambda x: np.maximum(x, x / 5)),
        (layer.ELU(2), lambda x: np.where(x > 0, x, 2 * np.expm1(x))),
        (layer.GELU(), lambda x: x * special.ndtr(x)),
        (layer.Softplus(2), lambda x: np.log1p(np.exp(2 * x)) / 2),
        (layer.Hardtanh(-0.5, 2), lambda x: x.clip(-0.5, 2)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_stateless_layers(module, reference, rng):
    x = rng.normal(size=IMAGES)
    assert_allclose(run(module, x), reference(x), rtol=1e-9)
    pixels = rng.integers(0, 9, IMAGES, dtype=np.uint8)
    assert_allclose(run(module, pixels), reference(pixels.astype(float)), rtol=1e-5)


def test_log_softmax_of_large_scores(rng):
    x = 1000 * rng.normal(size=IMAGES)
    assert_allclose(run(layer.LogSoftmax(1), x), special.log_softmax(x, 1), atol=1e-12)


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
        (lambda: layer.Conv2d(8, 3, stride=2, padding="same"), ValueError, "a stride of 1"),
        (lambda: layer.Conv2d(8, 3, padding="full"), ValueError, "'same', 'valid' or"),
        (lambda: layer.Conv1d(8, (3, 3)), ValueError, "kernel_size must be one integer"),
        (lambda: layer.Conv1d(8, 3).build((1, 2, 5, 5)), ValueError, "channels, length"),
        (lambda: layer.ConvTranspose2d(8, 3, output_padding=1), ValueError, "less than the stride"),
        (lambda: layer.ConvTranspose2d(8, 3, padding="same"), TypeError, "must be an integer"),
        (lambda: layer.BatchNorm1d().build((2, 2, 2, 2)), ValueError, r"channels\) or"),
        (lambda: layer.GroupNorm(3, 8), ValueError, "multiple of num_groups"),
        (lambda: layer.GroupNorm(3, affine=False).build((1, 8)), ValueError, "into 3 groups"),
        (lambda: layer.InstanceNorm2d(3).build((1, 4, 2, 2)), ValueError, "num_features is 3"),
        (lambda: layer.PReLU(3).build((3,)), ValueError, "batch, channels"),
        (lambda: layer.GELU("yes"), ValueError, "'none' or 'tanh'"),
        (lambda: layer.Dropout2d().build((2, 2)), ValueError, "height, width"),
        (lambda: layer.Upsample(), ValueError, "either size or scale_factor"),
        (lambda: layer.Upsample(4, mode="cubic"), ValueError, "mode must be one of"),
        (lambda: layer.AdaptiveAvgPool2d(0), ValueError, "output_size"),
        (lambda: layer.Reshape((-1, -1)), ValueError, "one -1"),
        (lambda: layer.Reshape((4, -1)).build((2, 6)), ValueError, r"\(6,\) cannot become"),
        (lambda: layer.Transpose((1, 2)), ValueError, "each axis once"),
        (lambda: layer.Embedding(5, 2, padding_idx=5), ValueError, "not among the 5"),
        (lambda: layer.Embedding(5, 2).build((1, 3)), TypeError, "ids must be integers"),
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


@pytest.mark.parametrize(
    ("make", "deviation"),
    [
        (lambda: layer.Conv1d(40, 300, 3, groups=2), math.sqrt(1 / 60 / 3)),
        (lambda: layer.ConvTranspose2d(8, 300, 2, groups=2), math.sqrt(1 / 600 / 3)),
        (lambda: layer.Embedding(100, 50), 1),
    ],
)
def test_first_values_are_spread_as_in_pytorch(make, deviation):
    for parameter in make().parameters():
        assert np.asarray(parameter).std() == pytest.approx(deviation, rel=0.08)


def test_the_padding_embedding_stays_zero(rng, tmp_path):
    table = layer.Embedding(6, 3, padding_idx=-1, weight_spec={"initializer": "xavier"})
    layers = [table, layer.Transpose((0, 2, 1)), layer.GlobalAvgPool1d(), layer.Linear(2)]
    net = cs.FeedForwardNet(layers).compile(opt.SGD(lr=0.5), loss.SoftmaxCrossEntropy())
    ids, before = rng.integers(0, 6, (40, 5), dtype=np.uint8), tensor.to_numpy(table.weight)
    net.fit(ids, ids[:, 0] % 2, batch_size=8, verbose=False)
    assert (np.asarray(table.weight) != before).all(1).tolist() == [True] * 5 + [False]
    assert not table.weight[5].any()
    net.save(tmp_path / "net")
    assert_array_equal(cs.load(tmp_path / "net").predict(ids), net.predict(ids))
    with pytest.raises(IndexError, match="id 6 is not from 0 to 5"):  # also when replayed
        net.predict(ids + 1)


def test_a_lone_last_sample_is_trained_on_with_the_running_statistics(rng):
    net = cs.FeedForwardNet([layer.Linear(3), layer.BatchNorm1d()])
    net.compile(opt.SGD(lr=0.1), loss.MSE())
    x, y = rng.normal(size=(9, 2)), rng.normal(size=(9, 3))
    with pytest.raises(ValueError, match="more than one value per channel"):
        net.fit(x, y, batch_size=1, verbose=False)
    net.fit(x, y, batch_size=4, verbose=False)
    assert net[1].num_batches_tracked.item() == 2
    expected, before = net.evaluate(x[:1], y[:1])["loss"], tensor.to_numpy(net[0].weight)
    assert net.train_on_batch(x[:1], y[:1])[0].item() == pytest.approx(expected)
    assert (np.asarray(net[0].weight) != before).all()
