"""Convolutions and their transposes."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from cysinga import layer, tensor


def test_convolution_bias_lies_along_the_channels():
    """SINGA once laid it along the width, which goes unnoticed where the two are equally long."""
    convolution = layer.Conv2d(4, 4, 1)
    convolution.load_state_dict({"weight": np.zeros((4, 4, 1, 1)), "bias": [1, 2, 3, 4]})
    y = convolution(tensor.ones((2, 4, 4, 4)))
    assert_array_equal(y, np.broadcast_to(np.arange(1, 5).reshape(4, 1, 1), y.shape))
    y[:, 1].sum().backward()
    assert_array_equal(convolution.bias.grad, [0, 32, 0, 0])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: layer.Conv2d(3, 8, 5, 2), TypeError, "keyword-only"),
        (lambda: layer.Conv2d(8), TypeError, "out_channels, kernel_size"),
        (lambda: layer.Conv2d(3, 8, 1, groups=2), ValueError, "multiple of groups"),
        (lambda: layer.Conv2d(3, 8, 1, name="c").build((1, 4, 2, 2)), ValueError, "Conv2d 'c'"),
        (lambda: layer.Conv2d(8, 3, stride=2, padding="same"), ValueError, "a stride of 1"),
        (lambda: layer.Conv2d(8, 3, padding="full"), ValueError, "'same', 'valid' or"),
        (lambda: layer.Conv1d(8, (3, 3)), ValueError, "kernel_size must be one integer"),
        (lambda: layer.Conv1d(8, 3).build((1, 2, 5, 5)), ValueError, "channels, length"),
        (lambda: layer.ConvTranspose2d(8, 3, output_padding=1), ValueError, "less than the stride"),
        (lambda: layer.ConvTranspose2d(8, 3, padding="same"), TypeError, "must be an integer"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
