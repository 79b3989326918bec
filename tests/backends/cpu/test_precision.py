"""Products in 16-bit integers. They are forced, since a processor may have no use for them."""

import nn_reference as reference
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from nn_cases import LARGE_CONVOLUTIONS, convolutions

import cysinga as cs
from cysinga import autograd, functional, graph, layer, tensor
from cysinga._backends.cpu import runtime

BOUND = 5e-4


def force_int16():
    cs.set_matmul_precision("high")
    runtime.set_precision(runtime.INT16_ALWAYS)


def values(kind, shape, random):
    x = random.standard_normal(shape)
    if kind == "one sign":
        return np.abs(x) + 3
    if kind == "constant":
        return np.full(shape, -1.0)
    if kind == "outliers":
        return x * np.where(random.random(shape) < 0.01, 1e5, 1)
    if kind == "one large":  # and the others just short of being rounded up from 0
        return np.where(np.arange(shape[1]) == 0, 1.0, 0.499 / 32767) * np.ones(shape)
    if kind == "zeros":
        return x * (random.random(shape) < 0.3) * (random.random((shape[0], 1)) < 0.7)
    if kind == "uneven":
        return x * 10.0 ** random.uniform(-6, 6, (shape[0], 1)) * np.logspace(-3, 3, shape[1])
    return x


def multiplied(a, b, transposed=(False, False)):
    pairs = zip((a, b), transposed, strict=True)
    left, right = (tensor.from_numpy(x.T.copy()).T if t else tensor.from_numpy(x) for x, t in pairs)
    return tensor.to_numpy(left @ right)


def within_bound(result, a, b):
    a, b = a.astype("float64"), b.astype("float64")
    norms = np.outer(np.linalg.norm(a, axis=1), np.linalg.norm(b, axis=0))
    return np.abs(result - a @ b) <= BOUND * norms


kinds = st.sampled_from(
    ["normal", "one sign", "constant", "outliers", "one large", "zeros", "uneven"]
)
sides = st.one_of(st.integers(2, 20), st.integers(21, 200))
shapes = st.tuples(sides, sides, st.one_of(st.integers(1, 40), st.integers(200, 1100)))
flags = st.tuples(st.booleans(), st.booleans())
powers = st.sampled_from([(0, 0), (-25, 25), (27, -27), (-10, -8), (8, 7), (-30, 12), (0, -18)])


@given(shapes, kinds, kinds, powers, flags, st.integers(1, 4))
def test_the_bound_holds(variant, shape, a_kind, b_kind, powers, transposed, threads):
    (m, n, k), random = shape, np.random.default_rng(shape)
    a = (values(a_kind, (m, k), random) * 10.0 ** powers[0]).astype("float32")
    b = (values(b_kind, (n, k), random).T * 10.0 ** powers[1]).astype("float32")
    force_int16()
    cs.set_num_threads(threads)
    assert within_bound(multiplied(a, b, transposed), a, b).all()


@pytest.mark.parametrize("scale", [1e-44, 1e-40, 3e38])
@pytest.mark.parametrize("transposed", [False, True])
def test_the_ends_of_float32(variant, rng, scale, transposed):
    a = (rng.uniform(-1, 1, (9, 300)) * scale).astype("float32")
    b = (rng.uniform(-1, 1, (300, 20)) * (1e-30 if scale > 1 else 1e30)).astype("float32")
    force_int16()
    assert within_bound(multiplied(a, b, (transposed, transposed)), a, b).all()
    assert within_bound(multiplied(b.T, a.T, (transposed, transposed)), b.T, a.T).all()


@given(shapes, st.sampled_from([np.nan, np.inf, -np.inf]), flags)
def test_what_is_not_finite_shows_in_its_own_row_or_column(variant, shape, bad, transposed):
    (m, n, k), random = shape, np.random.default_rng(shape)
    a, b = (random.standard_normal(size, "float32") for size in ((m, k), (k, n)))
    row, column = random.integers((m, n))
    spoilt_a, spoilt_b = a.copy(), b.copy()
    spoilt_a[row, random.integers(k)] = spoilt_b[random.integers(k), column] = bad
    force_int16()
    result = multiplied(spoilt_a, spoilt_b, transposed)
    spoilt = (np.arange(m) == row)[:, None] | (np.arange(n) == column)
    assert not np.isfinite(result[spoilt]).any()
    assert within_bound(result, a, b)[~spoilt].all()


@pytest.mark.parametrize("shape", [(700, 530, 2300), (24, 40, 9000), (3000, 33, 70)])
@pytest.mark.parametrize("int16", [False, True])
def test_threads_change_no_bit(variant, rng, shape, int16):
    m, n, k = shape
    a, b = rng.standard_normal((m, k), "float32"), rng.standard_normal((k, n), "float32")
    exact = multiplied(a, b)
    if int16:
        force_int16()
    elif variant != runtime.runnable_variants()[-1]:
        pytest.skip("BLAS may take it")
    results = []
    for threads in (1, 2, 7):
        cs.set_num_threads(threads)
        results.append(multiplied(a, b))
    assert within_bound(results[0], a, b).all()
    assert all(np.array_equal(results[0], other) for other in results)
    assert np.array_equal(results[0], exact) != int16


def check_convolution(x_shape, filters, window, layout="row-major", offset=0, **options):
    random = np.random.default_rng(0)
    w_shape = (filters, x_shape[1] // options.get("groups", 1), *window)
    arrays = [random.standard_normal(shape) for shape in (x_shape, w_shape)]
    results = []
    for dtype in ("float64", "float32"):
        x, w = (reference.laid_out(array.astype(dtype), layout) for array in arrays)
        x.requires_grad = w.requires_grad = True
        force_int16()
        y = functional.conv2d(x, w, **options)
        dy = tensor.from_numpy(np.random.default_rng(1).standard_normal(y.shape).astype(dtype))
        results.append([y, *autograd.grad(y, (x, w), dy)])
    for expected, found in zip(*results, strict=True):
        assert reference.relative_error(found, tensor.to_numpy(expected)) < 2 * BOUND


@given(convolutions())
def test_small_convolutions_and_their_gradients(variant, problem):
    check_convolution(**problem)


@pytest.mark.parametrize(("x_shape", "filters", "window", "options"), LARGE_CONVOLUTIONS)
def test_large_convolutions_and_their_gradients(variant, x_shape, filters, window, options):
    cs.set_winograd(False)
    check_convolution(x_shape, filters, window, **options)


def test_a_step_that_changes_the_precision_runs_eagerly():
    def step(x):
        cs.set_matmul_precision("highest")
        y = x @ x
        cs.set_matmul_precision("high")
        return y

    x = tensor.randn((300, 300))
    exact = x @ x
    cs.set_matmul_precision("high")
    with pytest.warns(graph.EagerWarning, match="precision"):
        assert graph.replay(step)(x).tolist() == exact.tolist()


def test_each_precision_has_its_own_recording(variant):
    net = cs.FeedForwardNet([layer.Conv2d(40, 1), layer.Flatten(), layer.Linear(50)])
    x = tensor.randn((6, 30, 3, 3))
    eager = autograd.no_grad()(net)
    step = autograd.no_grad()(graph.replay(net))
    exact = eager(x).tolist()
    for _ in range(2):
        cs.set_matmul_precision("highest")
        assert step(x).tolist() == step(x).tolist() == exact
        force_int16()
        assert step(x).tolist() == step(x).tolist() == eager(x).tolist() != exact


@pytest.mark.parametrize("precision", ["high", "medium"])
def test_the_setting_is_a_permission(rng, precision):
    a, b = rng.standard_normal((2, 400, 400), "float32")
    cs.set_matmul_precision(precision)
    assert cs.get_matmul_precision() == precision
    assert within_bound(multiplied(a, b), a, b).all()
    a, b = a.astype("float64"), b.astype("float64")
    np.testing.assert_allclose(multiplied(a, b), a @ b, atol=1e-11)


@pytest.mark.parametrize("precision", ["low", "HIGH", None, 1])
def test_an_unknown_precision_is_refused(precision):
    with pytest.raises(ValueError, match="precision must be 'highest', 'high' or 'medium'"):
        cs.set_matmul_precision(precision)
    assert cs.get_matmul_precision() == "highest"
