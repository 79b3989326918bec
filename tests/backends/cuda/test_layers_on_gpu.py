"""Pooling, resizing, normalization, embeddings and classification."""

import nn_cases as cases
import nn_reference as reference
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cysinga import functional, tensor
from cysinga._backends.cuda.launcher import Launch, Options, Plan, View
from cysinga._ops.classification import top_k_hits

some = settings(max_examples=40)


@some
@given(cases.pools())
def test_max_pooling(gpu, problem):
    cases.check_max_pooling(problem, gpu)


@some
@given(cases.pools(), st.booleans())
def test_average_pooling(gpu, problem, count_padding):
    cases.check_average_pooling(problem, count_padding, gpu)


def test_max_pooling_keeps_nan_and_copes_with_minus_infinity(gpu):
    x = tensor.from_numpy([[[[np.nan, 1, -np.inf, -np.inf]]]], gpu, requires_grad=True)
    y = functional.max_pool2d(x, (1, 2))
    y.backward(tensor.ones_like(y))
    for pooled in (y, functional.max_pool2d(x.detach(), (1, 2))):
        np.testing.assert_array_equal(tensor.to_numpy(pooled), [[[[np.nan, -np.inf]]]])
    assert x.grad.tolist() == [[[[1, 0, 1, 0]]]]


@some
@given(cases.responses)
def test_lrn(gpu, problem):
    cases.check_lrn(*problem, gpu)


def test_lrn_with_a_window_wider_than_a_block(gpu):
    cases.check_lrn((2, 700), 600, 0.75, "float32", "row-major", gpu)


@some
@given(cases.batch_norms)
def test_batch_norm(gpu, problem):
    cases.check_batch_norm(*problem, gpu)


@some
@given(cases.group_norms)
def test_group_norm(gpu, problem):
    cases.check_group_norm(*problem, gpu)


def test_group_norm_of_samples_that_are_summed_in_parts(gpu):
    cases.check_group_norm(2, (4, 8), (40, 30), "float32", "channels-last", gpu)


@some
@given(cases.resizings)
def test_resizing(gpu, problem):
    cases.check_resizing(*problem, gpu)


@some
@given(cases.embeddings)
def test_embedding(gpu, problem):
    cases.check_embedding(*problem, gpu)


def test_embedding_of_no_ids_or_of_bad_ones(gpu):
    weight = tensor.ones((3, 2), device=gpu, requires_grad=True)
    functional.embedding(np.zeros(0, int), weight).sum().backward()
    assert weight.grad.tolist() == [[0, 0]] * 3
    with pytest.raises(IndexError, match="embedding: id 7"):  # noqa: PT012
        functional.embedding([0, 7], weight).sum().backward()
        weight.grad.tolist()


@pytest.mark.parametrize("layout", ["channels-last", "misaligned"])
def test_each_width_of_load(gpu, layout):
    shape, how = (6, 40, 12, 12), ("float32", layout)
    pool = np.random.default_rng(0).standard_normal(shape), ((3, 3), (2, 2), (1, 1), False), how
    cases.check_max_pooling(pool, gpu)
    cases.check_average_pooling(pool, False, gpu)
    cases.check_batch_norm(shape, True, *how, gpu)


@pytest.mark.parametrize("groups", [None, 2])
def test_values_whose_squares_overflow_are_normalized(gpu, groups):
    def normalized(values):
        x = tensor.from_numpy(values, gpu)
        y = (
            functional.group_norm(x, groups)
            if groups
            else functional.batch_norm(x, None, None, training=True)
        )
        return tensor.to_numpy(y)

    x = np.random.default_rng(0).standard_normal((3, 4, 12, 12), "float32") * 1e25
    np.testing.assert_allclose(normalized(x), normalized(x.astype("float64")), atol=1e-6)


def test_a_large_mean_does_not_cancel_the_variance(gpu):
    x = (np.random.default_rng(0).standard_normal((64, 5, 40, 40)) + 1e4).astype("float32")
    x[0, :, 0, 0] = 0
    mean, var = tensor.zeros(5, device=gpu), tensor.zeros(5, device=gpu)
    functional.batch_norm(tensor.from_numpy(x, gpu), mean, var, training=True, momentum=1)
    np.testing.assert_allclose(var.tolist(), x.astype("float64").var((0, 2, 3), ddof=1), rtol=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "shape", [(70, 3, 1), (9, 100, 1), (3, 700, 1), (2, 5000, 1), (3, 300, 5), (2, 70, 45)]
)
def test_softmax(gpu, shape, dtype):
    x = 5 * np.random.default_rng(0).standard_normal(shape).astype(dtype)
    x[0, 1], x[1, 2, 0], x[-1, 0, -1] = -np.inf, np.nan, np.inf
    with np.errstate(invalid="ignore"):
        shifted = x.astype("float64") - x.max(1, keepdims=True)
    logarithms = shifted - np.log(np.exp(shifted).sum(1, keepdims=True))
    x, tolerance = tensor.from_numpy(x, gpu), 50 * np.finfo(dtype).eps
    np.testing.assert_allclose(tensor.to_numpy(x.softmax(1)), np.exp(logarithms), tolerance)
    np.testing.assert_allclose(tensor.to_numpy(x.log_softmax(1)), logarithms, tolerance, tolerance)


@some
@given(cases.cross_entropies)
def test_softmax_cross_entropy(gpu, problem):
    cases.check_cross_entropy(*problem, gpu)


def test_many_classes_and_extreme_logits(gpu):
    cases.check_cross_entropy(5, 3000, False, "float32", reference.LAYOUTS[0], gpu)
    logits = tensor.from_numpy(np.float32([[10001, 10000, -np.inf]]), gpu, requires_grad=True)
    loss = functional.softmax_cross_entropy(logits, [1])
    loss.backward()
    assert loss.item() == pytest.approx(np.log1p(np.e))
    np.testing.assert_allclose(logits.grad.tolist(), [[0.7310586, -0.7310586, 0]], rtol=1e-6)


@pytest.mark.parametrize("label", [10, -1, 2**40])
def test_a_label_out_of_range_is_an_error(gpu, label):
    scores, labels = tensor.zeros((3, 10), device=gpu), tensor.from_numpy([0, label, 1], gpu)
    with pytest.raises(ValueError, match=f"softmax_cross_entropy: label {label} .* 0 to 9"):
        functional.softmax_cross_entropy(scores, labels).item()
    with pytest.raises(ValueError, match=f"accuracy: label {label} "):
        top_k_hits(scores, labels, 1).tolist()


@pytest.mark.parametrize(("classes", "k"), [(3, 1), (10, 5), (900, 400)])
def test_hits_equal_the_cpus_with_ties_and_nan(gpu, classes, k):
    random = np.random.default_rng(0)
    scores, labels = (
        random.standard_normal((40, classes)).round(),
        random.integers(classes, size=40),
    )
    scores[::7, 1] = np.nan
    found, expected = (
        top_k_hits(tensor.from_numpy(scores, device), tensor.from_numpy(labels, device), k).tolist()
        for device in (gpu, None)
    )
    assert found == expected
    assert 0 < sum(found) < 40


@pytest.mark.parametrize("kernel", ["lrn", "avg_pool2d"])
def test_too_many_channels_are_refused(kernel):
    y, x = (View(slot, 0, (1, 2**31 + 4, 1, 1), (1,) * 4, np.dtype("float32")) for slot in (0, 1))
    settings = ((3,), (1.0, 0.75, 1.0)) if kernel == "lrn" else ((1, 1, 0, 0, 1, 1, 0),)
    with pytest.raises(ValueError, match="too large for the GPU"):
        Plan(Launch(kernel, [y], [x], *settings), Options())
