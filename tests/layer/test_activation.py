"""Activations and dropout."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

from cysinga import layer, tensor

IMAGES = (3, 4, 7, 6)


def run(module, x):
    return tensor.to_numpy(module(tensor.from_numpy(x)))


def test_log_softmax_of_large_scores(rng):
    x = 1000 * rng.normal(size=IMAGES)
    assert_allclose(run(layer.LogSoftmax(1), x), special.log_softmax(x, 1), atol=1e-12)


def test_dropout_in_training():
    y = run(layer.Dropout(0.75), np.ones((100, 100), np.float32))
    assert set(np.unique(y)) == {0, 4}
    assert y.mean() == pytest.approx(1, abs=0.06)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: layer.Dropout(1.5), ValueError, "p must be from 0 to 1"),
        (lambda: layer.PReLU(3).build((3,)), ValueError, "batch, channels"),
        (lambda: layer.GELU("yes"), ValueError, "'none' or 'tanh'"),
        (lambda: layer.Dropout2d().build((2, 2)), ValueError, "height, width"),
        (lambda: layer.ReLU()(np.ones(2)), TypeError, "expected a Tensor"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
