"""Resizing, embeddings and the functions built from others, against their definitions in NumPy."""

import functools
import math

import nn_cases as cases
import nn_reference as reference
import numpy as np
import pytest
from hypothesis import given
from numpy.testing import assert_allclose, assert_array_equal

import cysinga as cs
from cysinga import functional, tensor
from cysinga.tensor import from_numpy

IMAGES = np.random.default_rng(0).normal(size=(2, 4, 7, 5))


@pytest.mark.parametrize("taps", [3, 4])
def test_conv1d_with_same_padding(taps):
    x, kernel = np.sin(np.arange(9.0)), np.arange(taps) - 0.7
    y = functional.conv1d(from_numpy(x[None, None]), from_numpy(kernel[None, None]), padding="same")
    assert_allclose(y[0, 0], np.correlate(np.pad(x, ((taps - 1) // 2, taps // 2)), kernel))


@pytest.mark.parametrize(
    ("stride", "dilation", "extra"), [(1, 1, 0), (2, 1, 1), (3, 2, 2), (1, 3, 2)]
)
@pytest.mark.parametrize(("channels", "filters", "groups"), [(4, 3, 2), (4, 1, 4), (32, 32, 1)])
def test_conv_transpose2d_spreads_each_pixel(
    variant, stride, dilation, extra, channels, filters, groups
):
    random = np.random.default_rng(0)
    x, weight = (
        random.normal(size=(2, channels, 9, 8)),
        random.normal(size=(channels, filters, 3, 3)),
    )
    bias = random.normal(size=filters * groups)
    height, width = ((n - 1) * stride + 2 * dilation + 1 + extra for n in x.shape[2:])
    expected = np.zeros((2, filters * groups, height, width)) + bias[:, None, None]
    for channel, row, column in np.ndindex(channels, 3, 3):
        first = channel // (channels // groups) * filters
        window = expected[:, first:, row * dilation :: stride, column * dilation :: stride]
        window[:, :filters, :9, :8] += x[:, [channel]] * weight[channel, :, row, column, None, None]
    operands = (from_numpy(np.float32(array)) for array in (x, weight, bias))
    y = functional.conv_transpose2d(*operands, stride, 1, extra, groups, dilation)
    assert_allclose(y, expected[..., 1:-1, 1:-1], atol=2e-5 * abs(expected).max())


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("taps", "padding"), [(4, 0), (3, 1), (7, 2)])
def test_conv_transpose2d_of_a_single_pixel(taps, padding, dtype):
    random, kept = np.random.default_rng(0), slice(padding, taps - padding)

    def expected(x, weight):
        def gradients(dy):
            dy = np.pad(dy, [(0, 0), (0, 0), (padding, padding), (padding, padding)])
            dx = np.einsum("nfhw,cfhw->nc", dy, weight).reshape(x.shape)
            return dx, np.einsum("ncij,nfhw->cfhw", x, dy)

        return np.einsum("ncij,cfhw->nfhw", x, weight[..., kept, kept]), gradients

    arrays = random.normal(size=(5, 20, 1, 1)), random.normal(size=(20, 35, taps, taps))
    spread = functools.partial(functional.conv_transpose2d, padding=padding)
    reference.check(spread, expected, arrays, dtype)


@pytest.mark.parametrize("size", [(1, 1), (3, 2), (4, 3), (7, 5), np.array([10, 6])])
@pytest.mark.parametrize(("kind", "reduce"), [("avg", np.mean), ("max", np.max)])
def test_adaptive_pools(size, kind, reduce):
    x = IMAGES.copy()
    x[0, 0, 1, 1], x[1, 0, -1, -1] = np.inf, np.nan  # each reaches only its own windows
    rows, columns = (
        [slice(math.floor(i * n / m), math.ceil((i + 1) * n / m)) for i in range(m)]
        for n, m in zip(x.shape[2:], size, strict=True)
    )
    expected = [[reduce(x[..., row, column], (2, 3)) for column in columns] for row in rows]
    y = getattr(functional, f"adaptive_{kind}_pool2d")(from_numpy(x), size)
    assert_allclose(y, np.moveaxis(expected, (0, 1), (2, 3)))


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("size", [(14, 10), (3, 9), (1, 5)])
def test_bilinear(size, align_corners):
    expected = IMAGES
    for axis, new in enumerate(size, 2):
        old = IMAGES.shape[axis]
        centres = (np.arange(new) + 0.5) * old / new - 0.5
        places = np.linspace(0, old - 1, new) if align_corners else centres
        along = np.moveaxis(expected, axis, -1)
        lines = [np.interp(places, np.arange(old), line) for line in along.reshape(-1, old)]
        expected = np.moveaxis(np.reshape(lines, (*along.shape[:-1], new)), -1, axis)
    y = functional.interpolate(from_numpy(IMAGES), size, None, "bilinear", align_corners)
    assert_allclose(y, expected, atol=1e-12)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"scale_factor": 2}, [1, 1, 2, 2, 3, 3]),
        ({"size": 5}, [1, 1, 2, 2, 3]),
        ({"size": 5, "mode": "nearest-exact"}, [1, 1, 2, 3, 3]),
        ({"scale_factor": 0.7}, [1, 2]),
        ({"size": 3}, [1, 2, 3]),
    ],
)
def test_nearest_keeps_labels_as_they_are(options, expected):
    x = from_numpy(np.uint8([[[1, 2, 3]]]))
    y = functional.interpolate(x, **options)
    assert_array_equal(y, np.uint8([[expected]]), strict=True)
    assert not np.shares_memory(np.asarray(x), np.asarray(y))


@given(cases.resizings)
def test_resizing_and_its_gradient(variant, problem):
    cases.check_resizing(*problem)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_nearest_copies_every_bit(variant, dtype):
    x = np.array([-0.0, np.inf, np.finfo(dtype).smallest_subnormal, -np.inf, 0.1], dtype)
    y = functional.interpolate(from_numpy(x[None, None]), scale_factor=2)
    assert tensor.to_numpy(y).tobytes() == x.repeat(2).tobytes()


def test_a_pixel_of_no_weight_is_left_out():
    y = functional.interpolate(from_numpy([[[1, np.inf, 3]]]), 5, None, "linear", True)
    assert y.tolist() == [[[1, np.inf, np.inf, np.inf, 3]]]


def test_stretching_one_pixel_sums_its_gradient_without_drift():
    x = tensor.ones((1, 1, 1), requires_grad=True)
    functional.interpolate(x, 200_000).backward(tensor.full((1, 1, 200_000), 0.1))
    assert x.grad.item() == pytest.approx(2e4, rel=1e-6)


def test_threads_change_no_bit():
    table, ids = tensor.randn((500, 24), requires_grad=True), tensor.randint(0, 500, (3, 60, 50))

    def gradient(threads):
        cs.set_num_threads(threads)
        table.grad = None
        x = functional.group_norm(tensor.moveaxis(functional.embedding(ids, table), -1, 1), 4)
        x = functional.interpolate(x, (90, 70), mode="bilinear")
        (functional.adaptive_max_pool2d(x, 33) ** 3).sum().backward()
        return tensor.to_numpy(table.grad)

    assert_array_equal(gradient(1), gradient(3))


@pytest.mark.parametrize("groups", [1, 2, 4])
def test_group_norm_far_from_zero(groups):
    x, weight = np.float32(IMAGES + 100), np.float32([1, 2, 3, 4])
    runs = x.astype(float).reshape(2, groups, -1)
    normal = (runs - runs.mean(2, keepdims=True)) / np.sqrt(runs.var(2, keepdims=True) + 1e-5)
    expected = normal.reshape(x.shape) * weight[:, None, None] - weight[:, None, None]
    y = functional.group_norm(from_numpy(x), groups, from_numpy(weight), from_numpy(-weight))
    assert_allclose(y, expected, atol=1e-4)
    if groups == 4:
        assert_allclose(functional.instance_norm(from_numpy(x)), normal.reshape(x.shape), atol=3e-5)


def test_channel_dropout_takes_whole_channels():
    y = np.asarray(functional.dropout2d(tensor.ones((50, 40, 2, 3)), 0.75))
    assert (y == y[..., :1, :1]).all()
    assert set(np.unique(y)) == {0, 4}
    assert y.mean() == pytest.approx(1, abs=0.12)
    assert len(np.unique(y[:, :, 0, 0], axis=0)) == 50  # each sample has its own mask


@given(cases.embeddings)
def test_embedding(variant, problem):
    cases.check_embedding(*problem)


def test_embedding_of_no_ids():
    weight = tensor.ones((3, 2), requires_grad=True)
    functional.embedding(np.zeros((0, 4), int), weight).sum().backward()
    assert_array_equal(weight.grad, np.zeros((3, 2)))


def test_embedding_sums_many_gradients_without_drift():
    weight, ids = tensor.randn((3, 2), requires_grad=True), np.tile([[0, 2], [2, 1]], (100_000, 1))
    y = functional.embedding(ids, weight, padding_idx=1)
    assert_array_equal(y, np.asarray(weight)[ids])
    y.backward(tensor.full(y.shape, 0.1))
    assert_allclose(weight.grad, [[1e4] * 2, [0, 0], [2e4] * 2], rtol=1e-6)


@pytest.mark.parametrize("bad", [-1, 3, -(2**40), 2**40])
def test_ids_out_of_range(bad):
    with pytest.raises(IndexError, match=f"embedding: id {bad} is not from 0 to 2"):
        functional.embedding([0, bad], tensor.ones((3, 2)))
    with pytest.raises(IndexError, match=f"one_hot: label {bad} "):
        functional.one_hot(from_numpy([0, bad]), 3)


def test_one_hot():
    labels = np.int32([[2, 0], [1, 1]])
    found = functional.one_hot(from_numpy(labels), 4)
    assert_array_equal(found, np.eye(4, dtype=np.int64)[labels], strict=True)


X, SIGNAL = from_numpy(IMAGES), from_numpy(IMAGES[..., 0])


@pytest.mark.parametrize(
    ("name", "arguments", "error", "message"),
    [
        ("conv1d", (X, SIGNAL), ValueError, "x must be .batch, channels, length"),
        ("conv1d", (SIGNAL[..., :3], SIGNAL), ValueError, "do not fit"),
        ("conv2d", (X, X, None, True), TypeError, "stride must be an integer, not True"),
        ("conv_transpose2d", (X, X), ValueError, "does not match weight"),
        ("conv_transpose2d", (X[:, :2], X, None, 1, 9), ValueError, "leaves nothing"),
        ("conv_transpose2d", (X[:, :2], X, None, 2**20), ValueError, "is over 2"),
        ("max_pool1d", (SIGNAL, 8), ValueError, "does not fit"),
        ("adaptive_max_pool2d", (X, (1, 2, 3)), ValueError, "output_size"),
        ("interpolate", (X, 4, 2), ValueError, "either size or scale_factor"),
        ("interpolate", (X, None, 0.1), ValueError, "the scaled size"),
        ("interpolate", (X, None, math.nan), ValueError, "positive and finite"),
        ("interpolate", (X, 4, None, "linear"), ValueError, "channels, length"),
        ("interpolate", (X, 4, None, "nearest", True), ValueError, "linear and cubic modes"),
        ("group_norm", (X, 2, SIGNAL[0, 0]), ValueError, r"weight of shape \(7,\)"),
        ("instance_norm", (X[..., :1, :1],), ValueError, "more than one value"),
        ("prelu", (X, X[0, 0, 0]), ValueError, "does not match the channels"),
        ("embedding", ([0.5], SIGNAL[0]), TypeError, "ids must be integers"),
        ("hardtanh", (X, 1, 0), ValueError, "above max_val"),
        ("gelu", (IMAGES,), TypeError, "must be a Tensor"),
    ],
)
def test_mistakes_are_named(name, arguments, error, message):
    with pytest.raises(error, match=f"{name}: .*{message}"):
        getattr(functional, name)(*arguments)
