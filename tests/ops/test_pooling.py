import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from nn_cases import check_average_pooling, check_max_pooling, pools

from cysinga import functional, tensor


@given(pools())
def test_max_pooling(variant, problem):
    check_max_pooling(problem)


@given(pools(), st.booleans())
def test_average_pooling(variant, problem, count_padding):
    check_average_pooling(problem, count_padding)


def test_the_average_leaves_padding_out_by_default():
    y = functional.avg_pool2d(tensor.ones((1, 1, 4, 4)), 3, 2, 1)
    np.testing.assert_allclose(y, np.ones((1, 1, 2, 2)), rtol=1e-6)


def test_max_pooling_keeps_nan_and_copes_with_minus_infinity(variant):
    x = tensor.from_numpy([[[[np.nan, 1, -np.inf, -np.inf]]]], requires_grad=True)
    y = functional.max_pool2d(x, (1, 2))
    y.backward(tensor.ones_like(y))
    np.testing.assert_array_equal(y, [[[[np.nan, -np.inf]]]])
    assert x.grad.tolist() == [[[[1, 0, 1, 0]]]]


@pytest.mark.parametrize("pool", [functional.max_pool2d, functional.avg_pool2d])
@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((8, 8), (2,), "x must be"),
        ((1, 3, 2, 8), (3,), "does not fit"),
        ((1, 3, 8, 8), (0,), "kernel_size"),
        ((1, 3, 8, 8), (2, 0), "stride"),
        ((1, 3, 8, 8), (3, 1, 2), "more than half"),
    ],
)
def test_bad_shapes_are_named(pool, shape, options, message):
    with pytest.raises(ValueError, match=f"{pool.__name__}: .*{message}"):
        pool(tensor.zeros(shape), *options)
