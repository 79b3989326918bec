"""Values and gradients of the functions, on drawn settings, where PyTorch is installed."""

from functools import partial

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from network_calls import CALLS
from numpy.testing import assert_allclose

from cysinga import autograd, functional, tensor

torch = pytest.importorskip("torch")

some = settings(max_examples=60)
dtypes = st.sampled_from(["float32", "float64"])


def lengths(low, high, axes):
    return st.tuples(*[st.integers(low, high)] * axes)


def compare(name, *arguments, dtype="float64", peer=None, **options):
    """Lists of integers stand for random float arrays of that shape."""
    random = np.random.default_rng(0)
    values = [random.normal(size=a) if isinstance(a, list) else a for a in arguments]

    def converted(make, value, tracked):
        if not isinstance(value, np.ndarray):
            return value
        is_float = value.dtype.kind == "f"
        return make(value.astype(dtype) if is_float else value, requires_grad=is_float and tracked)

    def run(function, make):
        operands = [converted(make, value, True) for value in values]
        y = function(*operands, **{k: converted(make, v, False) for k, v in options.items()})
        y.backward(make(np.random.default_rng(1).normal(size=y.shape).astype(dtype)))
        return [y.detach(), *(x.grad for x in operands if getattr(x, "requires_grad", False))]

    found = run(getattr(functional, name), tensor.from_numpy)
    expected = run(peer or getattr(torch.nn.functional, name), torch.tensor)
    tolerance = 2e-5 if dtype == "float32" else 1e-11
    for ours, theirs in zip(found, map(np.asarray, expected), strict=True):
        scale = max(1, np.abs(theirs).max(initial=0))
        assert_allclose(ours, theirs, rtol=0, atol=tolerance * scale, strict=True)


@pytest.mark.parametrize(
    "call",
    [
        *[(name,) for name in ("gelu", "selu", "silu", "mish", "softsign", "logsigmoid", "relu6")],
        *[(name,) for name in ("hardsigmoid", "hardswish", "hardtanh", "elu", "leaky_relu")],
        ("leaky_relu", -0.3),
        ("elu", 0.4),
        ("softplus", 1.5),
        ("hardtanh", -3, 0.5),
    ],
    ids=str,
)
def test_activations_also_at_their_corners(call):
    # PyTorch's slope of hardsigmoid is a float32 sixth in any dtype.
    for dtype in ["float32"] if call[0] == "hardsigmoid" else ["float32", "float64"]:
        compare(call[0], np.arange(-12, 12, 0.125), *call[1:], dtype=dtype)


def test_gelu_by_tanh():
    compare("gelu", np.arange(-12, 12, 0.125), approximate="tanh")


@pytest.mark.parametrize(("x", "weight"), [([2, 3, 4, 5], [3]), ([4, 3], [3]), ([5], [1])])
def test_prelu(x, weight):
    compare("prelu", x, weight)


@st.composite
def convolutions(draw):
    axes, groups = draw(st.integers(1, 2)), draw(st.integers(1, 3))
    channels, filters = draw(st.sampled_from([(1, 1), (1, 2), (3, 5), (16, 24)]))
    x = [2, channels * groups, *draw(lengths(1, 14, axes))]
    options = {"dilation": draw(lengths(1, 3, axes)), "groups": groups}
    return axes, x, channels, filters, draw(lengths(1, 5, axes)), options


@some
@given(convolutions(), dtypes, st.data())
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_convolution(drawn, dtype, data):
    axes, x, channels, filters, window, options = drawn
    padding = data.draw(st.sampled_from(["same", "valid", 2, 6]))
    stride = 1 if padding == "same" else data.draw(lengths(1, 3, axes))
    margin = {"same": 99, "valid": 0}.get(padding, padding)
    spans = np.multiply(options["dilation"], np.subtract(window, 1))
    assume((spans < np.add(x[2:], 2 * margin)).all())
    filters *= options["groups"]
    weight = [filters, channels, *window]
    compare(f"conv{axes}d", x, weight, [filters], stride, padding, dtype=dtype, **options)


@settings(max_examples=150)
@given(convolutions(), dtypes, st.data())
def test_transposed_convolution(drawn, dtype, data):
    axes, x, _, filters, window, options = drawn
    stride, padding = data.draw(lengths(1, 3, axes)), data.draw(lengths(0, 3, axes))
    extra = [data.draw(st.integers(0, n - 1)) for n in np.maximum(stride, options["dilation"])]
    spans = np.multiply(options["dilation"], np.subtract(window, 1))
    assume((np.subtract(x[2:], 1) * stride + spans >= np.multiply(padding, 2)).all())
    operands = x, [x[1], filters, *window], [filters * options["groups"]]

    def peer(*arguments, **options):  # float64 keeps PyTorch on its plain kernels
        doubled = [a.double() if torch.is_tensor(a) else a for a in arguments]
        function = getattr(torch.nn.functional, name)
        return function(*doubled, **options).to(arguments[0].dtype)

    name = f"conv_transpose{axes}d"
    compare(name, *operands, stride, padding, tuple(extra), dtype=dtype, peer=peer, **options)


@pytest.mark.parametrize("ceil_mode", [False, True])
def test_pools_of_signals(ceil_mode):
    compare("max_pool1d", [2, 3, 12], 3, 2, 1, ceil_mode=ceil_mode)
    for counted in (False, True):
        compare("avg_pool1d", [2, 3, 12], 3, 2, 1, ceil_mode, counted)


@some
@given(st.sampled_from(["avg", "max"]), st.integers(1, 2), dtypes, st.data())
def test_adaptive_pools(kind, axes, dtype, data):
    shape, size = data.draw(lengths(1, 17, axes)), data.draw(lengths(1, 9, axes))
    with_ties = np.random.default_rng(0).integers(-4, 4, (2, 3, *shape)).astype(float)
    compare(f"adaptive_{kind}_pool{axes}d", with_ties, size, dtype=dtype)


@settings(max_examples=200)
@given(st.integers(1, 2), st.sampled_from(["nearest", "nearest-exact", False, True]), st.data())
def test_interpolate(axes, mode, data):
    shape = data.draw(lengths(1, 15, axes))
    options = {"size": data.draw(lengths(1, 40, axes))}
    if data.draw(st.booleans()):
        factors = data.draw(st.tuples(*[st.sampled_from([0.3, 0.5, 1, 1.5, 1.7, 2, 3])] * axes))
        assume(np.multiply(shape, factors).min() >= 1)
        options = {"scale_factor": factors}
    if isinstance(mode, bool):
        mode, options["align_corners"] = ("linear", "bilinear")[axes - 1], mode
    compare("interpolate", [2, 3, *shape], mode=mode, dtype="float32", **options)


@pytest.mark.parametrize("shape", [[5, 12], [3, 12, 7], [2, 12, 5, 6], [1, 12, 2, 3, 4]])
@pytest.mark.parametrize("groups", [1, 3])
def test_group_norm(shape, groups):
    compare("group_norm", shape, groups, [12], [12], 1e-3, dtype="float32")
    compare("group_norm", shape, groups)


def test_instance_norm():
    compare("instance_norm", [2, 3, 4, 5], weight=np.arange(3.0), bias=np.ones(3))


@pytest.mark.parametrize("shape", [(), (7,), (40, 30)])
@pytest.mark.parametrize("padding_idx", [None, 0, -2])
def test_embedding(shape, padding_idx):
    ids = np.asarray(np.random.default_rng(0).integers(0, 6, shape))
    compare("embedding", ids, [6, 5], padding_idx, dtype="float32")


@settings(max_examples=150)
@given(
    st.sampled_from([(9,), (4, 6), (2, 3, 4)]),
    st.booleans(),
    st.booleans(),
    st.sampled_from([None, -100, 1, "probabilities"]),
    st.sampled_from([0.0, 0.2]),
    st.sampled_from(["mean", "sum", "none"]),
)
def test_softmax_cross_entropy(places, classes_last, weighted, ignored, smoothing, reduction):
    random, axis = np.random.default_rng(0), -1 if classes_last else 1
    labels = random.integers(0, 5, places)
    options = {"label_smoothing": smoothing, "reduction": reduction}
    if weighted:
        options["weight"] = random.uniform(0, 3, 5)
    if ignored == "probabilities":
        labels, options["axis"] = np.moveaxis(random.dirichlet(np.ones(5), places), -1, axis), axis
    elif ignored is not None:
        labels.flat[::3] = options["ignore_index"] = ignored

    def peer(logits, labels, **options):
        options.pop("axis", None)
        labels = labels.movedim(axis, 1) if labels.is_floating_point() else labels
        return torch.nn.functional.cross_entropy(logits.movedim(axis, 1), labels, **options)

    logits = np.moveaxis(3 * random.normal(size=(*places, 5)), -1, axis)
    compare("softmax_cross_entropy", logits, labels, peer=peer, **options)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_losses_of_elements(reduction):
    for name, options in ("mse_loss", {}), ("l1_loss", {}), ("huber_loss", {"delta": 0.7}):
        compare(name, [4, 3, 2], [4, 3, 2], reduction=reduction, **options)
    random = np.random.default_rng(0)
    operands = 20 * random.normal(size=(6, 3)), random.uniform(size=(6, 3))
    name = "binary_cross_entropy_with_logits"
    compare(name, *operands, reduction=reduction)
    compare(name, *operands, reduction=reduction, pos_weight=np.array([0.5, 1, 4]))


def derivatives(function, operands, grad, weights_for):
    """The results, the gradients of a curved sum of them, and the gradients of one of those."""
    found = function(*operands)
    found = [list(found if isinstance(found, tuple) else [found])]
    for _ in range(2):
        total = sum((y / 4 + weights_for(y)).sin().sum() for y in found[-1] if y.requires_grad)
        try:
            gradients = grad(total, operands, create_graph=True, allow_unused=True)
        except RuntimeError as error:
            if len(found) == 2 and "not implemented" in str(error):  # PyTorch lacks a few
                break
            raise
        found.append(
            [x * 0 if dx is None else dx for x, dx in zip(operands, gradients, strict=True)]
        )
    return [np.asarray(y.detach()) for order in found for y in order]


@pytest.mark.parametrize("call", [it for it in CALLS if it.peer], ids=lambda call: call.name)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_values_and_two_derivatives(call):
    random = np.random.default_rng(0)
    arrays = [random.standard_normal(shape) for shape in call.shapes]

    def phases(y):
        return np.arange(np.prod(y.shape, dtype=int), dtype=float).reshape(y.shape)

    ours = [tensor.from_numpy(x, requires_grad=True) for x in arrays]
    ours = derivatives(call.function, ours, autograd.grad, phases)
    theirs = [torch.tensor(x, requires_grad=True) for x in arrays]
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        peer = partial(call.peer, torch)
        theirs = derivatives(peer, theirs, torch.autograd.grad, lambda y: torch.tensor(phases(y)))
    for found, expected in zip(ours[: len(theirs)], theirs, strict=True):
        assert_allclose(found, expected, 0, 1e-9 * np.abs(expected).max(initial=1), strict=True)
