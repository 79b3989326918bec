import pytest
from mixed_precision_checks import *  # noqa: F403


@pytest.fixture(params=["gpu", "older_gpu"])
def place(request):
    return request.getfixturevalue(request.param)
