"""Products, convolutions and attention on tensor cores, against NumPy in float64.

Small integers are exact at every precision, so they show any element that is out of place.
"""

import itertools

import nn_reference as reference
import numpy as np
import pytest
from hypothesis import given, settings
from nn_cases import LARGE_CONVOLUTIONS, convolutions
from numpy.testing import assert_array_equal

import cysinga as cs
from cysinga import functional, tensor
from cysinga._backends.cuda.kernels import matmul, staging
from cysinga._engine.observer import observed_by
from cysinga._graph.recorder import Recorder

# The bound on an operand's rounding, relative to it.
ROUNDING = {"high": 2.0**-11, "medium": 2.0**-8, "bfloat16": 2.0**-8, "float16": 2.0**-11}
each_mode = pytest.mark.parametrize("mode", ROUNDING)
pytestmark = pytest.mark.usefixtures("tensor_cores")


@pytest.fixture(autouse=True)
def _small_products_count_as_large(monkeypatch, fresh_plans):
    monkeypatch.setattr(staging, "WORTH_ROUNDING", 0)
    monkeypatch.setattr(matmul, "LARGE_PRODUCTS", 0)
    monkeypatch.setattr(matmul, "WORTH_PADDING", 20)


def results(function, arrays, dy, mode, layout, gpu):
    """The output and the gradients, in float64."""
    leaves = [reference.laid_out(x.astype("float32"), layout, gpu) for x in arrays]
    for leaf in leaves:
        leaf.requires_grad = True
    if mode.endswith("16"):
        with cs.autocast(mode):
            y = function(*leaves)
        assert y.dtype == mode
    else:
        cs.set_matmul_precision(mode)
        y = function(*leaves)
    y.backward(reference.laid_out(dy.astype(y.dtype), layout, gpu))
    return [tensor.to_numpy(x).astype("float64") for x in (y, *(leaf.grad for leaf in leaves))]


def check_exactly(function, in_numpy, shapes, mode, layout, gpu, activations=1):
    random = np.random.default_rng(0)
    arrays = [random.integers(-2, 3, shape).astype("float64") for shape in shapes]
    y, gradients = in_numpy(*arrays)
    dy = random.integers(-2, 3, y.shape).astype("float64")
    expected = [y, *gradients(dy)]
    for place in range(1 + activations) if mode.endswith("16") else ():
        expected[place] = expected[place].astype(mode).astype("float64")
    for ours, theirs in zip(
        results(function, arrays, dy, mode, layout, gpu), expected, strict=True
    ):
        assert_array_equal(ours, theirs)


def check_convolution(gpu, mode, x_shape, filters, window, layout="channels-last", **options):
    w_shape = (filters, x_shape[1] // options.get("groups", 1), *window)
    options.pop("offset", None)
    check_exactly(
        lambda x, w, b: functional.conv2d(x, w, b, **options),
        lambda x, w, b: reference.conv2d(x, w, b, **options),
        [x_shape, w_shape, filters],
        mode,
        layout,
        gpu,
    )


@pytest.mark.parametrize("mode", ["high", "bfloat16"])
@settings(max_examples=25)
@given(convolutions())
def test_any_geometry(gpu, mode, problem):
    check_convolution(gpu, mode, **problem)


@pytest.mark.parametrize("mode", ["high", "bfloat16"])
def test_every_tile(gpu, mma_tile, mode):
    check_convolution(gpu, mode, (2, 40, 9, 8), 72, (3, 3), padding=(1, 1))
    check_convolution(gpu, mode, (3, 8, 11, 11), 136, (1, 2), stride=(1, 2))


@each_mode
@pytest.mark.parametrize("layout", ["row-major", "misaligned"])
def test_padded_channels_and_groups(gpu, mode, layout):
    check_convolution(gpu, mode, (2, 3, 9, 9), 35, (5, 5), layout, padding=(2, 2))
    check_convolution(gpu, mode, (1, 16, 13, 11), 48, (3, 2), layout, stride=(2, 3), groups=2)
    check_convolution(gpu, mode, (2, 16, 6, 7), 16, (3, 3), layout, groups=16)


@each_mode
@pytest.mark.parametrize(("x_shape", "filters", "window", "options"), LARGE_CONVOLUTIONS)
def test_many_blocks(gpu, emulated, mode, x_shape, filters, window, options):
    if emulated:
        pytest.skip("too slow without a GPU")
    check_convolution(gpu, mode, x_shape, filters, window, **options)


def linear(x, w, b):
    return x @ w.T + b, lambda dy: (dy @ w, dy.T @ x, dy.sum(0))


@each_mode
@pytest.mark.parametrize("layout", reference.LAYOUTS)
def test_linear(gpu, mode, layout):
    for rows, inputs, outputs in [(24, 32, 40), (21, 37, 43), (5, 7, 3), (1, 8, 8), (8, 50, 1)]:
        shapes = (rows, inputs), (outputs, inputs), outputs
        check_exactly(functional.linear, linear, shapes, mode, layout, gpu)


@each_mode
@pytest.mark.parametrize("batch", [(3, 2), (1, 2), (3, 1)])
def test_batches_of_products(gpu, mode, batch):
    def in_numpy(a, b):
        axes = tuple(axis for axis, n in enumerate(batch) if n == 1)
        return a @ b, lambda dy: (dy @ b.mT, (a.mT @ dy).sum(axes, keepdims=True))

    for (m, k, n), layout in itertools.product([(21, 23, 26), (4, 8, 5)], reference.LAYOUTS):
        shapes = (3, 2, m, k), (*batch, k, n)
        check_exactly(tensor.matmul, in_numpy, shapes, mode, layout, gpu, activations=2)


@each_mode
def test_cublas_gets_whole_runs(gpu, emulated, counts, mode):
    emulated.launched -= {"cublas", "cublas, unaligned"}
    check_exactly(functional.linear, linear, [(21, 37), (43, 37), 43], mode, "misaligned", gpu)
    assert emulated.launched & {"cublas", "cublas, unaligned"} == {"cublas"}


@pytest.mark.parametrize("mode", ["high", "medium"])
@pytest.mark.parametrize("scale", [1e-15, 1, 1e15])
def test_operands_are_rounded_and_not_cut_off(gpu, mode, scale):
    """With operands of one sign, cutting would leave a bias of about one rounding."""
    random = np.random.default_rng(0)
    arrays = [scale * random.uniform(1, 2, shape) for shape in ((2, 32, 6, 6), (32, 32, 3, 3))]
    y, gradients = reference.conv2d(*arrays, np.zeros(32), padding=(1, 1))
    dy = random.uniform(1, 2, y.shape)
    found = results(
        lambda x, w: functional.conv2d(x, w, padding=1), arrays, dy, mode, "row-major", gpu
    )
    for ours, theirs in zip(found, (y, *gradients(dy)), strict=False):
        errors = (ours / theirs - 1) / ROUNDING[mode]
        assert abs(errors.mean()) < 0.1
        assert 0.02 < np.abs(errors).max() < 1


@each_mode
@pytest.mark.parametrize("bad", [np.inf, np.uint32(0x7FFFFFFF).view(np.float32)])
def test_what_is_not_finite_reaches_only_its_own_windows(gpu, mode, bad):
    x, w = np.ones((2, 6, 8, 8), np.float32), np.ones((6, 6, 3, 3))
    x[0, 0, 5, 5] = bad
    y, *_ = results(
        lambda x, w: functional.conv2d(x, w, padding=1), [x, w], x, mode, "row-major", gpu
    )
    assert (~np.isfinite(y)).sum() == 6 * 9


def test_a_change_of_precision_reaches_plans_and_recordings(gpu):
    x, w = (
        tensor.full((1, 8, 2, 2), 1 + 2.0**-9 + 2.0**-20, device=gpu),
        tensor.ones((8, 8, 1, 1), device=gpu),
    )
    expected = {"highest": 8 + 2.0**-6 + 2.0**-17, "high": 8 + 2.0**-6, "medium": 8}
    for convolve in (functional.conv2d, cs.graph.replay(functional.conv2d)):
        for precision in [*expected] * 2:
            cs.set_matmul_precision(precision)
            assert convolve(x, w)[0, 0, 0, 0].item() == pytest.approx(expected[precision], 2e-7)


def test_an_older_gpu_keeps_to_float32(older_gpu):
    for mode in ("medium", "bfloat16"):
        check_convolution(older_gpu, mode, (2, 8, 5, 5), 8, (3, 3))
    x = tensor.full((1, 8, 2, 2), 1 + 2.0**-20, device=older_gpu)
    assert functional.conv2d(x, tensor.ones((8, 8, 1, 1), device=older_gpu)).min().item() > 8


def attention(q, k, v, mask, is_causal):
    scale = q.shape[-1] ** -0.5
    scores = q @ k.mT * scale + mask
    if is_causal:
        scores = np.where(np.tri(*scores.shape[-2:], dtype=bool), scores, -np.inf)
    weights = np.exp(scores - np.maximum(scores.max(-1, keepdims=True), -1e300))
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1e-300)

    def gradients(dy):
        dweights = dy @ v.mT
        dscores = weights * (dweights - (weights * dweights).sum(-1, keepdims=True)) * scale
        return dscores @ k, dscores.mT @ q, weights.mT @ dy

    return weights @ v, gradients


@pytest.mark.parametrize("mode", ["highest", "high", "bfloat16", "float16"])
@pytest.mark.parametrize(
    ("queries", "keys", "depth", "width", "is_causal", "is_masked"),
    [
        (130, 130, 64, 64, True, False),
        (70, 150, 24, 32, False, False),
        (37, 70, 5, 3, True, True),
        (70, 33, 128, 72, True, False),
        (9, 11, 136, 8, False, True),
    ],
)
def test_attention(gpu, emulated, mode, queries, keys, depth, width, is_causal, is_masked):
    random, heads = np.random.default_rng(0), (1, 2) if emulated else (3, 5)
    shapes = (queries, depth), (keys, depth), (keys, width), (queries, width)
    *arrays, dy = (
        random.standard_normal((*heads, *s)).astype("bfloat16").astype(float) for s in shapes
    )
    mask = np.where(random.random((queries, keys)) < 0.3, -np.inf, random.random(keys))
    mask[3], mask[5] = -np.inf, np.finfo(np.float32).min
    given = tensor.from_numpy(mask.astype("float32"), gpu) if is_masked else None
    y, gradients = attention(*arrays, mask * 1 if is_masked else 0, is_causal)

    def attend(q, k, v):
        return functional.scaled_dot_product_attention(q, k, v, given, is_causal=is_causal)

    found = results(attend, arrays, dy, mode, "misaligned" if is_masked else "row-major", gpu)
    for ours, theirs in zip(found, (y, *gradients(dy)), strict=True):
        assert np.linalg.norm(ours - theirs) < ROUNDING.get(mode, 5e-7) * np.linalg.norm(theirs)


@pytest.mark.parametrize("dropout", [0, 0.1])
def test_attention_stores_no_scores(gpu, dropout):
    q = tensor.zeros((2, 4096, 64), device=gpu, requires_grad=True)
    recorder = Recorder(None)
    with observed_by(recorder):
        functional.scaled_dot_product_attention(q, q, q, dropout_p=dropout).sum().backward()
    workspaces = {node.kernel: gpu._workspace(node) for node in recorder.nodes}
    q.grad = None
    recorder.finish()
    assert (workspaces["attention"], workspaces["attention_gradient"]) == (0, 2 * 4096 * 16)
