"""Pooling and upsampling. test_catalogue.py has their values."""

import pytest

from cysinga import layer


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: layer.Upsample(), ValueError, "either size or scale_factor"),
        (lambda: layer.Upsample(4, mode="cubic"), ValueError, "mode must be one of"),
        (lambda: layer.AdaptiveAvgPool2d(0), ValueError, "output_size"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
