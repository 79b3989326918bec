import nn_reference as reference
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cysinga import functional, tensor

shapes = st.builds(
    lambda batch, channels, rest: (batch, channels, *rest),
    st.integers(4, 20),
    st.integers(1, 90),
    st.lists(st.integers(1, 9), max_size=2),
)
dtypes = st.sampled_from(["float32", "float64"])
layouts = st.sampled_from(reference.LAYOUTS)


@given(shapes, st.integers(1, 8), st.sampled_from([0.75, 0.5, 1.3]), dtypes, layouts)
def test_lrn(variant, shape, size, beta, dtype, layout):
    reference.check(
        lambda x: functional.lrn(x, size, 0.7, beta, 1.5),
        lambda x: reference.lrn(x, size, 0.7, beta, 1.5),
        [np.random.default_rng(0).standard_normal(shape)],
        dtype,
        layout,
    )


@given(shapes, st.booleans(), dtypes, layouts)
def test_batch_norm(variant, shape, training, dtype, layout):
    random = np.random.default_rng(0)
    x = random.standard_normal(shape) + 3
    weight, bias, mean, var = random.uniform(0.5, 2, (4, shape[1])).astype(dtype)
    running = [reference.laid_out(vector, layout) for vector in (mean, var)]
    statistics = None if training else (mean.astype("float64"), var.astype("float64"))
    reference.check(
        lambda x, weight, bias: functional.batch_norm(x, *running, weight, bias, training, 0.25),
        lambda x, weight, bias: reference.batch_norm(x, weight, bias, statistics),
        [x, weight, bias],
        dtype,
        layout,
    )
    axes, share = (0, *range(2, x.ndim)), 0.25 * training
    np.testing.assert_allclose(running[0], mean + share * (x.mean(axes) - mean), rtol=1e-5)
    np.testing.assert_allclose(running[1], var + share * (x.var(axes, ddof=1) - var), rtol=1e-5)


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
