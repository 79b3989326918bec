"""Clipping gradients by their norm and by value."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from cysinga import layer, opt, tensor
from cysinga.tensor import from_numpy


def test_clipping_huge_and_zero_gradients():
    clip = opt.ClipNorm(5)
    assert_allclose(clip(from_numpy(np.float32([3e30, 4e30]))), [3, 4], rtol=1e-6)
    assert_array_equal(clip(tensor.zeros((2,))), [0, 0])


def test_clipping_by_global_norm_and_by_value():
    def moved(constraint, scale=1.0):
        parameters = [layer.Parameter(tensor.zeros((2,))) for _ in range(4)]
        for parameter, gradient in zip(parameters, ([3, 0], [0, -4], [9, 9], [9, 9]), strict=True):
            parameter.grad = from_numpy(np.float32(gradient) * np.float32(scale))
        parameters[2].requires_grad, parameters[3].constraint = False, opt.ClipValue(1e-9)
        opt.SGD(parameters, lr=1, constraint=constraint).step()
        return -np.concatenate(parameters[:2])

    assert_allclose(moved(opt.ClipGlobalNorm(1)), [0.6, 0, 0, -0.8], rtol=1e-6)
    assert_allclose(moved(opt.ClipGlobalNorm(1), 1e30), [0.6, 0, 0, -0.8], rtol=1e-6)
    assert_array_equal(moved(opt.ClipGlobalNorm(6)), [3, 0, 0, -4])
    assert_array_equal(moved(opt.ClipGlobalNorm(6), 0), [0, 0, 0, 0])
    assert_array_equal(moved(opt.ClipValue(3.5)), [3, 0, 0, -3.5])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: opt.ClipGlobalNorm(0), ValueError, "above 0"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
