"""The layers that rearrange. test_catalogue.py has their values."""

import pytest

from cysinga import layer


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: layer.Reshape((-1, -1)), ValueError, "one -1"),
        (lambda: layer.Reshape((4, -1)).build((2, 6)), ValueError, r"\(6,\) cannot become"),
        (lambda: layer.Transpose((1, 2)), ValueError, "each axis once"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
