import warnings

import pytest

from cysinga import data


@pytest.fixture(autouse=True)
def _no_unexpected_warnings():
    with warnings.catch_warnings():
        warnings.simplefilter("error", data.DataWarning)
        yield
