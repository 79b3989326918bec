import numpy as np
import pytest
from hypothesis import given
from nn_cases import (
    batch_norms,
    check_batch_norm,
    check_group_norm,
    check_lrn,
    group_norms,
    responses,
)

from cysinga import functional, tensor


@given(responses)
def test_lrn(variant, problem):
    check_lrn(*problem)


@given(batch_norms)
def test_batch_norm(variant, problem):
    check_batch_norm(*problem)


@given(group_norms)
def test_group_norm(variant, problem):
    check_group_norm(*problem)


@pytest.mark.parametrize("groups_and_width", [(3, 1), (2, 3), (4, 8)])
def test_group_norm_of_samples_that_are_summed_in_parts(groups_and_width):
    check_group_norm(3, groups_and_width, (120, 100), "float32", "channels-last")


def test_nan_stays_within_its_group():
    x = np.random.default_rng(0).standard_normal((2, 6, 4, 4), "float32")
    x[1, 2, 0, 0] = np.nan
    spoilt = np.isnan(np.asarray(functional.group_norm(tensor.from_numpy(x), 3)))
    assert spoilt[1, 2:4].all()
    assert spoilt.sum() == 32


@pytest.mark.parametrize("shape", [(0, 4, 3), (2, 4, 0)])
def test_group_norm_of_nothing(shape):
    x, weight = tensor.zeros(shape, requires_grad=True), tensor.ones(4, requires_grad=True)
    functional.group_norm(x, 2, weight).sum().backward()
    assert (x.grad.shape, weight.grad.tolist()) == (shape, [0] * 4)


def test_a_large_mean_does_not_cancel_the_variance(variant):
    x = (np.random.default_rng(0).standard_normal((64, 5, 40, 40)) + 1e4).astype("float32")
    mean, var = tensor.zeros(5), tensor.zeros(5)
    functional.batch_norm(tensor.from_numpy(x), mean, var, training=True, momentum=1)
    np.testing.assert_allclose(var, x.astype("float64").var((0, 2, 3), ddof=1), rtol=1e-5)


@pytest.mark.parametrize(
    ("shape", "channels", "message"),
    [
        ((4,), 4, "x must be"),
        ((4, 3), 2, "does not match"),
        ((1, 3, 1, 1), 3, "more than one value"),
    ],
)
def test_bad_shapes_are_named(shape, channels, message):
    running = tensor.zeros(channels), tensor.ones(channels)
    with pytest.raises(ValueError, match=f"batch_norm: .*{message}"):
        functional.batch_norm(tensor.zeros(shape), *running, training=True)


@pytest.mark.parametrize("size", [1e7, 3e18, 1e30])
@pytest.mark.parametrize("groups", [None, 2])
def test_huge_inputs_are_normalised_as_small_ones_are(size, groups, rng):
    x, dy = rng.normal(size=(2, 3, 6, 5, 4))

    def results(dtype):
        given = tensor.from_numpy((x * size).astype(dtype), requires_grad=True)
        if groups:
            y = functional.group_norm(given, groups)
        else:
            y = functional.batch_norm(given, None, None, training=True)
        y.backward(tensor.from_numpy(dy.astype(dtype)))
        return tensor.to_numpy(y), tensor.to_numpy(given.grad) * size

    np.testing.assert_allclose(results(np.float32), results(np.float64), atol=1e-5)
