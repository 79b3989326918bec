"""Edges and errors of functions whose plain cases `network_calls.py` compares with PyTorch."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.spatial import distance

import cysinga as cs
from cysinga import autograd, linalg, tensor
from cysinga import functional as F
from cysinga.tensor import from_numpy, ones


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: F.normalize(tensor.arange(3), axis=0), TypeError, "normalize: .*int64"),
        (lambda: F.cosine_similarity(ones((2, 3)), ones((2, 4))), ValueError, r"\(2, 4\)"),
        (lambda: F.glu(ones((2, 3))), ValueError, r"glu: .*\(2, 3\)"),
        (lambda: tensor.cdist(ones((2, 3)), ones((2, 4))), ValueError, r"cdist: .*\(2, 4\)"),
        (lambda: ones(3).scatter([3], 1, 0), IndexError, "scatter: 3 is out of bounds"),
        (lambda: ones(3).scatter([0], 1, 0, reduce="max"), ValueError, "amax or amin, not 'max'"),
        (lambda: tensor.arange(3).index_add([0], [0.5], 0), TypeError, "index_add: floats"),
        (lambda: ones((3, 2)).index_add([0], ones((1, 3)), 0), ValueError, r"\(1, 3\)"),
        (lambda: tensor.bincount(from_numpy([1, -2])), ValueError, "bincount: .* -2"),
        (lambda: tensor.bincount(ones(2)), TypeError, "bincount: .*float32"),
        (lambda: ones(3).quantile(1.5), ValueError, "quantile: q must be"),
        (lambda: ones((0, 3)).quantile(0.5, 0), ValueError, r"quantile: .*\(0, 3\)"),
        (lambda: from_numpy([1.0, -1.0, 3.0]).multinomial(1), ValueError, "not negative"),
        (lambda: from_numpy([1.0, np.nan]).multinomial(1), ValueError, "finite"),
        (lambda: from_numpy([1.0, 0.0]).multinomial(2), ValueError, "at least 2 above 0"),
        (lambda: F.pixel_shuffle(ones((3, 2, 2)), 2), ValueError, r"\(3, 2, 2\)"),
        (lambda: F.pixel_unshuffle(ones((1, 3, 2)), 2), ValueError, r"\(1, 3, 2\)"),
        (lambda: F.unfold(ones((1, 1, 2, 2)), 3), ValueError, r"unfold: .*\(2, 2\)"),
        (lambda: F.fold(ones((1, 4, 3)), 3, 2), ValueError, r"fold: .* 4\), not \(1, 4, 3\)"),
        (lambda: F.grid_sample(ones((1, 1, 2, 2)), ones((1, 2, 2, 3))), ValueError, "a grid of"),
        (lambda: F.affine_grid(ones((1, 2, 2)), (1, 1, 2, 2)), ValueError, r"\(1, 2, 2\)"),
        (lambda: F.rotary_embedding(ones((2, 3))), ValueError, r"even E, not \(2, 3\)"),
        (lambda: F.rotary_embedding(ones((2, 4)), [0, 1, 2]), ValueError, r"\(3,\)"),
        (lambda: F.conv3d(ones((1, 2, 3, 3, 3)), ones((1, 2, 3, 3))), ValueError, "depth, height"),
        (lambda: F.max_pool3d(ones((1, 1, 1, 4, 4)), 2), ValueError, r"max_pool3d: .*1, 4, 4\)"),
        (lambda: F.binary_cross_entropy(ones(2) * 2, [0, 1]), ValueError, "probabilities must"),
        (lambda: F.kl_div(ones(2), ones(3)), ValueError, r"kl_div: .*\(3,\)"),
        (lambda: F.ctc_loss(ones((3, 1, 2)), [[0]], [3], [1]), ValueError, "other than the blank"),
        (lambda: F.ctc_loss(ones((3, 1, 2)), [[1]], [4], [1]), ValueError, "from 0 to 3, not 4"),
        (lambda: F.ctc_loss(ones((3, 1, 2)), [1, 1], [3], [1]), ValueError, "come to 1, for 2"),
        (lambda: linalg.inv(ones((2, 3))), ValueError, r"inv: .*\(2, 3\)"),
        (lambda: linalg.det(ones((2, 2), "int32")), TypeError, "det: .*int32"),
        (lambda: linalg.solve(tensor.eye(2), ones(3)), ValueError, r"solve: .*\(3,\)"),
        (lambda: linalg.inv(ones((2, 2))), linalg.LinAlgError, "inv: the matrix is singular"),
        (lambda: linalg.svd(ones((2, 2)) * np.nan), linalg.LinAlgError, "svd: .* NaN"),
        (lambda: linalg.eigh(ones((2, 2)) * np.inf), linalg.LinAlgError, "eigh: .* infinity"),
        (
            lambda: linalg.cholesky(tensor.stack([tensor.eye(2), -tensor.eye(2)])),
            linalg.LinAlgError,
            "cholesky: matrix 1 of the batch is not positive definite",
        ),
        (
            lambda: F.scaled_dot_product_attention(
                ones((4, 2, 2)), *[ones((3, 2, 2))] * 2, enable_gqa=True
            ),
            ValueError,
            "heads of query",
        ),
    ],
)
def test_errors_name_the_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(("count", "replacement"), [(1, False), (3, True), (2, False)])
def test_multinomial_draws_by_the_weights(count, replacement):
    weights = np.float32([0, 1, 4, 0, 2, 3, 0])
    step = cs.graph.replay(lambda rows: rows.multinomial(count, replacement))
    first, drawn = (np.asarray(step(np.tile(weights, (20_000, 1)))) for _ in range(2))
    assert (drawn.shape, drawn.dtype, (first == drawn).all()) == ((20_000, count), np.int64, False)
    chances = weights.astype(float) / 10
    if count == 2:
        assert (drawn[:, 0] != drawn[:, 1]).all()
        odds = chances / (1 - chances)
        chances = chances * (odds.sum() - odds)
    seen = np.bincount(drawn[:, -1], minlength=7)
    assert not seen[weights == 0].any()
    assert stats.chisquare(seen[weights > 0], 20_000 * chances[weights > 0]).pvalue > 1e-3


@settings(max_examples=60)
@given(
    st.sampled_from(["linear", "lower", "higher", "nearest", "midpoint"]),
    st.sampled_from([None, 0, -1]),
    st.sampled_from([0, 0.5, 1, [0.25, 0.75], [[0.1], [0.375]]]),
    st.booleans(),
    st.sampled_from(["float64", "int32", "nan"]),
)
def test_quantile_is_numpys(method, axis, q, keepdims, kind):
    x = np.random.default_rng(0).normal(size=(4, 5)) * 9
    x = np.where(x > 8, np.nan, x) if kind == "nan" else x.astype(kind)
    found = from_numpy(x).quantile(q, axis, method=method, keepdims=keepdims)
    expected = np.quantile(x, q, axis, method=method, keepdims=keepdims)
    assert found.shape == np.shape(expected)
    assert_allclose(found, expected, 1e-6)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int64", "float16", "float32"])
@pytest.mark.parametrize("reduce", ["sum", "prod", "amax", "amin"])
def test_scatter_in_each_dtype(dtype, reduce, rng):
    x, values = (rng.integers(-2, 3, size).astype(dtype) for size in ((50, 70), (40, 70)))
    index, expected = rng.integers(0, 50, (40, 1)), x.copy()
    join = {"sum": np.add, "prod": np.multiply, "amax": np.maximum, "amin": np.minimum}[reduce]
    join.at(expected, index[:, 0], values)
    assert_array_equal(
        from_numpy(x).scatter(index, values, 0, reduce=reduce), expected, strict=True
    )


def test_scatter_with_nan_ties_and_zeros():
    for reduce in ("amax", "amin"):
        assert np.isnan(ones(1).scatter([0, 0], [np.nan, 2], 0, reduce=reduce).item())
    values = from_numpy([2.0, 2.0, 0.0, 3.0, 0.0, 0.0], requires_grad=True)
    for reduce, expected in ("amax", [0.5, 0.5, 0, 1, 0.5, 0.5]), ("prod", [2, 2, 3, 0, 0, 0]):
        start, places = ones(3, "float64"), [0, 0, 1, 1, 2, 2]
        y = start.scatter(places, values, 0, reduce=reduce, include_self=False)
        assert autograd.grad(y.sum(), values)[0].tolist() == expected
    curvature = autograd.hessian(
        lambda v: start.scatter([0, 0], v, 0, reduce="prod")[0], values[2:4]
    )
    assert curvature.tolist() == [[0, 1], [1, 0]]


@pytest.mark.parametrize(("p", "metric"), [(0, "hamming"), (1, "cityblock"), (2, "euclidean")])
def test_cdist_of_many_rows_far_from_the_origin(p, metric, rng):
    a, b = ((rng.integers(0, 9, (rows, 40)) + 1e4).astype("float32") for rows in (300, 50))
    expected = distance.cdist(a, b, metric) * (1 if p else 40)
    assert_allclose(tensor.cdist(from_numpy(a), from_numpy(b), p), expected, 1e-5)
    assert not tensor.cdist(from_numpy(a), from_numpy(a), p, exact=True).diagonal().any()


def test_losses_at_their_ends():
    """The rows log_loss, divergence and log_divergence."""
    p = from_numpy([0.0, 1.0, 0.0, 1.0], requires_grad=True)
    each = F.binary_cross_entropy(p, [0, 1, 1, 0], reduction="none")
    assert each.tolist() == [0, 0, 100, 100]
    assert_allclose(autograd.grad(each.sum(), p)[0], [0, 0, -1e12, 1e12])
    certain = from_numpy([0.0, -np.inf])
    assert (
        F.kl_div(certain, [1.0, 0.0]).item()
        == F.kl_div(certain, certain, log_target=True).item()
        == 0
    )


@pytest.mark.parametrize("create_graph", [False, True])
def test_ctc_of_a_target_that_is_too_long(create_graph):
    scores = tensor.zeros((2, 2, 3), "float64", requires_grad=True)
    each = F.ctc_loss(scores.log_softmax(), [[1, 1], [2, 0]], [2, 2], [2, 1], reduction="none")
    assert_allclose(each.detach(), [np.inf, np.log(3)])
    (gradient,) = autograd.grad(each, scores, ones(2), create_graph=create_graph)
    assert (gradient[:, 0].any().item(), gradient[:, 1].any().item()) == (False, True)


def test_grid_sample_far_outside():
    x = ones((1, 2, 3, 3))
    grid = from_numpy(np.float32([[[[1e30, 0], [-np.inf, 0], [np.nan, 0], [0, 0]]]]))
    assert_array_equal(F.grid_sample(x, grid)[0, 0, 0], [0, np.nan, np.nan, 1])
    assert_array_equal(F.grid_sample(x, grid, padding_mode="border")[0, 0, 0], [1, 1, np.nan, 1])


@pytest.mark.parametrize("shape", [(0, 3, 3), (2, 0, 0), (1, 1), (700, 3, 3), (2, 150, 150)])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_factorizations_are_numpys_at_any_size(shape, dtype, rng):
    cs.set_num_threads(3)
    a = rng.normal(size=shape) / np.sqrt(shape[-1] + 1)
    a = (a @ a.mT + np.eye(shape[-1])).astype(dtype)
    for name in ("inv", "cholesky", "slogdet", "qr", "svd", "eigh"):
        ours, theirs = getattr(linalg, name)(from_numpy(a)), getattr(np.linalg, name)(a)
        pairs = zip(ours, theirs, strict=True) if isinstance(ours, tuple) else [(ours, theirs)]
        for found, expected in pairs:
            assert (found.shape, found.dtype) == (expected.shape, dtype)
            if name not in ("svd", "eigh") or found.ndim < a.ndim:  # vectors may differ in sign
                assert_allclose(found, expected, 1e-4, 1e-5)
    u, s, vh = linalg.svd(from_numpy(a))
    assert_allclose(u * s[..., None, :] @ vh, a, 0, 1e-4)


@pytest.mark.parametrize("shape", [(5, 2), (2, 5), (3, 0), (300, 40)])
def test_the_full_svd(shape):
    a = tensor.randn(shape, "float64", requires_grad=True)
    u, s, vh = linalg.svd(a)
    for square in u, vh:
        assert_allclose((square @ square.T).detach(), np.eye(len(square)), 0, 1e-12)
    if a.size:
        expected = u[:, : len(s)] @ vh[: len(s)]
        assert_allclose(
            autograd.grad(s.sum(), a, retain_graph=True)[0], expected.detach(), 0, 1e-12
        )
        with pytest.raises(autograd.GradientError, match="full_matrices=False"):
            (u.sum() + vh.sum()).backward()


def test_gradients_where_a_matrix_is_degenerate():
    singular = from_numpy([[1.0, 2.0], [2.0, 4.0]], requires_grad=True)
    assert_allclose(autograd.grad(linalg.det(singular), singular)[0], [[4, -2], [-2, 1]], 1e-9)
    same = from_numpy(np.eye(3), requires_grad=True)
    for values in linalg.eigh(same).eigenvalues, linalg.svd(same).S:
        assert_allclose(autograd.grad(values.sum(), same)[0], np.eye(3))
    assert linalg.det(1e-30 * tensor.eye(2) * from_numpy(np.float32([1, 1e30]))).item() > 0


@pytest.mark.filterwarnings("error")
def test_factorizations_are_replayed_and_still_raise():
    step = cs.graph.replay(lambda a: linalg.inv(linalg.cholesky(a)))
    assert [step(tensor.eye(2) * n)[0, 0].item() for n in (1, 4, 16)] == [1, 0.5, 0.25]
    with pytest.raises(linalg.LinAlgError, match="not positive definite"):
        step(-tensor.eye(2))


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_repeated_indices_keep_their_order_on_any_number_of_threads(threads, axis, rng):
    cs.set_num_threads(threads)
    values = rng.standard_normal((7, 30, 1100)).astype("float32")
    indices = rng.integers(0, 7, values.shape)
    places = list(np.indices(values.shape))
    places[axis] = indices
    written, summed = np.zeros_like(values), np.zeros(values.shape)
    np.put_along_axis(written, indices, values, axis)
    np.add.at(summed, tuple(places), values)
    x = tensor.zeros(values.shape)
    np.testing.assert_array_equal(x.scatter(indices, values, axis), written)
    np.testing.assert_allclose(x.scatter_add(indices, values, axis), summed, atol=1e-5)
