import math

import nn_reference as reference
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cysinga import functional, tensor


def normalized(x, weight, bias, eps=1e-5):
    axes = tuple(range(-weight.ndim, 0))
    centred = x - x.mean(axes, keepdims=True)
    return centred / ((centred * centred).mean(axes, keepdims=True) + eps) ** 0.5 * weight + bias


@settings(max_examples=25)
@given(
    st.sampled_from([(), (1,), (3, 5), (150,)]),
    st.sampled_from([(3,), (8,), (37,), (4, 9), (1100,)]),
    st.sampled_from([("float32", 1e-5), ("float64", 1e-12)]),
)
def test_values_and_gradients(variant, batch, shape, precision):
    random = np.random.default_rng(math.prod(shape))
    arrays = [random.standard_normal(batch + shape) + 2, *random.uniform(0.5, 2, (2, *shape))]
    dy = random.standard_normal(batch + shape)
    ours = [tensor.from_numpy(a.astype(precision[0]), requires_grad=True) for a in arrays]
    plain = [tensor.from_numpy(a, requires_grad=True) for a in arrays]
    y = functional.layer_norm(ours[0], shape, *ours[1:], eps=1e-3)
    assert reference.relative_error(y.detach(), normalized(*arrays, 1e-3)) < precision[1]
    y.backward(dy)
    normalized(*plain, 1e-3).backward(dy)
    for a, b in zip(ours, plain, strict=True):
        assert reference.relative_error(a.grad, np.asarray(b.grad)) < precision[1]


def test_a_large_mean_does_not_cancel_the_variance():
    x = (np.random.default_rng(0).standard_normal((3, 5000)) + 1e4).astype("float32")
    y = functional.layer_norm(tensor.from_numpy(x), 5000)
    np.testing.assert_allclose(y, normalized(x.astype("float64"), np.ones(5000), 0), atol=1e-3)


def test_an_empty_batch_gives_zero_gradients():
    weight = tensor.ones(4, requires_grad=True)
    functional.layer_norm(tensor.zeros((0, 4)), 4, weight).sum().backward()
    assert weight.grad.tolist() == [0] * 4


@pytest.mark.parametrize(
    ("shape", "weight", "message"),
    [((2,), 2, "does not end in"), ((3,), 2, "weight has shape"), ((), 3, "nothing to normalize")],
)
def test_bad_shapes_are_named(shape, weight, message):
    with pytest.raises(ValueError, match=f"layer_norm: .*{message}"):
        functional.layer_norm(tensor.zeros((2, 3)), shape, tensor.ones(weight))
