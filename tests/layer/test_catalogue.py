"""What every layer must do: have the right gradient, be saved, be replayed, and match PyTorch."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from replaying import same_both_ways
from scipy import special

import cysinga as cs
from cysinga import autograd, layer, loss, opt, tensor

ROWS, SIGNALS, IMAGES = (5, 4), (3, 4, 11), (3, 4, 7, 6)


SHARED = [
    *[(name, (), {}, IMAGES) for name in ("ReLU6", "SELU", "SiLU", "Mish", "Softsign", "GELU")],
    *[(name, (), {}, IMAGES) for name in ("Hardsigmoid", "Hardswish", "LogSigmoid", "PReLU")],
    ("Linear", (6, 5), {}, IMAGES),
    ("Linear", (6, 5), {"bias": False}, IMAGES),
    ("Conv2d", (4, 6, 3), {"padding": 1}, IMAGES),
    (
        "Conv2d",
        (4, 6, (3, 2)),
        {"stride": (2, 1), "dilation": 2, "groups": 2, "bias": False},
        IMAGES,
    ),
    ("MaxPool2d", (3, 2, 1), {"ceil_mode": True}, IMAGES),
    ("AvgPool2d", (3, 2, 1), {"count_include_pad": True}, IMAGES),
    ("AvgPool2d", (3, 2, 1), {"count_include_pad": False, "ceil_mode": True}, IMAGES),
    ("BatchNorm2d", (4,), {}, IMAGES),
    ("BatchNorm2d", (4,), {"affine": False, "momentum": 0.3, "eps": 0.1}, IMAGES),
    ("Identity", (), {}, ROWS),
    ("LeakyReLU", (0.2,), {}, ROWS),
    ("ELU", (0.5,), {}, ROWS),
    ("GELU", ("tanh",), {}, ROWS),
    ("Softplus", (2,), {}, ROWS),
    ("Hardtanh", (-0.5, 2), {}, ROWS),
    ("LogSoftmax", (1,), {}, SIGNALS),
    ("PReLU", (4, 0.1), {}, SIGNALS),
    ("Conv1d", (4, 6, 3), {"stride": 2, "padding": 1, "groups": 2}, SIGNALS),
    ("Conv1d", (4, 2, 4), {"padding": "same", "bias": False}, SIGNALS),
    ("Conv2d", (4, 2, (2, 3)), {"padding": "same", "dilation": 3}, IMAGES),
    ("ConvTranspose1d", (4, 3, 4), {"stride": 2, "padding": 1}, SIGNALS),
    ("ConvTranspose2d", (4, 6, 3), {"stride": 2, "output_padding": (1, 0), "groups": 2}, IMAGES),
    ("ConvTranspose2d", (4, 2, 2), {"dilation": 3, "output_padding": 2, "bias": False}, IMAGES),
    ("MaxPool1d", (3, 2, 1), {"ceil_mode": True}, SIGNALS),
    ("AvgPool1d", (3, 2, 1), {"count_include_pad": False}, SIGNALS),
    ("AdaptiveAvgPool1d", (4,), {}, SIGNALS),
    ("AdaptiveMaxPool1d", (4,), {}, SIGNALS),
    ("AdaptiveAvgPool2d", ((4, None),), {}, IMAGES),
    ("AdaptiveAvgPool2d", (1,), {}, IMAGES),
    ("AdaptiveMaxPool2d", ((3, 8),), {}, IMAGES),
    ("Upsample", (), {"scale_factor": 2}, IMAGES),
    ("Upsample", ((9, 4),), {}, IMAGES),
    ("Upsample", (), {"scale_factor": (1.5, 2), "mode": "bilinear"}, IMAGES),
    ("Upsample", (20,), {"mode": "linear", "align_corners": True}, SIGNALS),
    ("BatchNorm1d", (4,), {}, ROWS),
    ("BatchNorm1d", (4,), {"momentum": 0.3, "affine": False}, SIGNALS),
    ("GroupNorm", (2, 4), {}, IMAGES),
    ("GroupNorm", (1, 4), {"affine": False, "eps": 0.1}, ROWS),
    ("InstanceNorm1d", (4,), {"affine": True}, SIGNALS),
    ("InstanceNorm2d", (4,), {}, IMAGES),
]


OURS = [
    ("GlobalMaxPool2d", (), {}, IMAGES),
    ("GlobalMaxPool1d", (), {}, SIGNALS),
    ("GlobalAvgPool1d", (), {}, SIGNALS),
    ("Dropout1d", (0.3,), {}, SIGNALS),
    ("Dropout2d", (0.3,), {}, IMAGES),
    ("Reshape", ((2, -1),), {}, IMAGES),
    ("Transpose", ((0, 2, 1),), {}, SIGNALS),
    ("PReLU", (None,), {}, ROWS),
    ("Conv1d", (2, 3), {}, SIGNALS),
    ("ConvTranspose2d", (6, 3), {"groups": 2}, IMAGES),
    ("BatchNorm1d", (), {}, SIGNALS),
    ("GroupNorm", (2,), {}, SIGNALS),
    ("GroupNorm", (2,), {"affine": False}, SIGNALS),
    ("InstanceNorm2d", (), {}, IMAGES),
]


def each(entries):
    names = [entry[0] for entry in entries]
    return pytest.mark.parametrize(("kind", "sizes", "options", "shape"), entries, ids=names)


@each(SHARED)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_same_state_and_gradients_as_pytorch(kind, sizes, options, shape, rng):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    peer = getattr(torch.nn, kind)(*sizes, **options)
    module = layer.from_config(getattr(layer, kind)(*sizes, **options).to_config())
    assert list(module.state_dict()) == list(peer.state_dict())
    for parameter in peer.parameters():
        parameter.data.normal_()
    module.load_state_dict(peer.state_dict())
    for training in (True, False):
        values = 3 * rng.normal(size=shape).astype(np.float32)
        x, peer_x = tensor.from_numpy(values, requires_grad=True), torch.tensor(values)
        y, peer_y = module.train(training)(x), peer.train(training)(peer_x.requires_grad_())
        upstream = rng.normal(size=y.shape).astype(np.float32)
        y.backward(tensor.from_numpy(upstream))
        peer_y.backward(torch.tensor(upstream))
        ours = [y, *(t.grad for t in [x, *module.parameters()]), *module.state_dict().values()]
        theirs = [peer_y, *(t.grad for t in [peer_x, *peer.parameters()])]
        for found, expected in zip(ours, [*theirs, *peer.state_dict().values()], strict=True):
            assert_allclose(found, expected.detach(), rtol=1e-4, atol=1e-4, strict=True)


@each(SHARED + OURS)
def test_gradients_by_differences(kind, sizes, options, shape, rng):
    module = getattr(layer, kind)(*sizes, **options)
    if hasattr(module, "dtype"):
        module = getattr(layer, kind)(*sizes, **options, dtype="float64").build(shape)

    x = tensor.from_numpy(2 * rng.normal(size=shape), requires_grad=True)
    names = [name for name, _ in module.named_parameters()]

    def with_parameters(x, *parameters):
        vars(module).update(zip(names, parameters, strict=True))
        cs.seed(0)
        return module(x)

    autograd.gradcheck(with_parameters, [x, *module.parameters()])


@each(SHARED + OURS)
def test_training_is_replayed_and_the_result_loads(kind, sizes, options, shape, rng, tmp_path):
    x, y = rng.normal(size=shape), rng.normal(size=(shape[0], 2))

    def make():
        subject = getattr(layer, kind)(*sizes, **options)
        return cs.FeedForwardNet([layer.PReLU(), subject, layer.Flatten(), layer.Linear(2)])

    def scenario():
        net = make().compile(opt.SGD(lr=0.01), loss.MSE())
        net.use_graph = True  # so that falling back would warn
        yield [net.train_on_batch(x + step, y)[0] for step in range(3)], net.state_dict()
        net.save(tmp_path / "net")
        unbuilt = layer.from_config(json.loads(json.dumps(make().to_config())))
        for twin in (cs.load(tmp_path / "net"), unbuilt.load_state_dict(net.state_dict())):
            assert twin.to_config() == net.to_config()
            assert_array_equal(twin.predict(x), net.predict(x))

    same_both_ways(scenario)


@each(SHARED + OURS)
def test_half_precision_and_empty_batches(kind, sizes, options, shape, rng):
    full = half = getattr(layer, kind)(*sizes, **options).build(shape).eval()
    if hasattr(full, "dtype"):
        half = getattr(layer, kind)(*sizes, **options, dtype="float16").eval()
        half.load_state_dict(full.state_dict())
    x = tensor.from_numpy(rng.normal(size=shape).astype(np.float16), requires_grad=True)
    y = half(x)
    y.sum().backward()
    assert y.dtype == x.grad.dtype == np.float16
    assert_allclose(y, full(x.as_type("float32")), atol=5e-3)

    nothing = tensor.zeros((0, *shape[1:]), requires_grad=True)
    full(nothing).sum().backward()
    assert (full(nothing).shape, nothing.grad.shape) == ((0, *y.shape[1:]), nothing.shape)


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
