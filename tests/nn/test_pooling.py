import nn_reference as reference
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from cysinga import functional, tensor


@st.composite
def problems(draw):
    size, window, stride = ([draw(st.integers(1, most)) for _ in "hw"] for most in (13, 5, 4))
    padding = [draw(st.integers(0, reach // 2)) for reach in window]
    assume(all(size[i] + 2 * padding[i] >= window[i] for i in (0, 1)))
    shape = (draw(st.integers(1, 5)), draw(st.integers(1, 90)), *size)
    # Rounded, so that maxima tie.
    x = np.random.default_rng(0).standard_normal(shape).round(1)
    how = draw(st.sampled_from(["float32", "float64"])), draw(st.sampled_from(reference.LAYOUTS))
    return x, (window, stride, padding, draw(st.booleans())), how


@given(problems())
def test_max_pooling(variant, problem):
    x, options, how = problem
    reference.check(
        lambda x: functional.max_pool2d(x, *options),
        lambda x: reference.max_pool2d(x, *options),
        [x],
        *how,
    )


@given(problems(), st.booleans())
def test_average_pooling(variant, problem, count_padding):
    x, options, how = problem
    reference.check(
        lambda x: functional.avg_pool2d(x, *options, count_padding),
        lambda x: reference.avg_pool2d(x, *options, count_padding),
        [x],
        *how,
    )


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
        ((3, 8, 8), (2,), "x must be"),
        ((1, 3, 2, 8), (3,), "does not fit"),
        ((1, 3, 8, 8), (0,), "kernel_size"),
        ((1, 3, 8, 8), (2, 0), "stride"),
        ((1, 3, 8, 8), (3, 1, 2), "more than half"),
    ],
)
def test_bad_shapes_are_named(pool, shape, options, message):
    with pytest.raises(ValueError, match=f"{pool.__name__}: .*{message}"):
        pool(tensor.zeros(shape), *options)
