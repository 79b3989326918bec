import pytest
from hypothesis import HealthCheck, settings

import cysinga as cs
from cysinga._backends.cpu import runtime

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(params=runtime.runnable_variants())
def variant(request):
    """Runs a test once on each instruction set that this machine has."""
    previous = runtime.current_variant()
    runtime.use_variant(request.param)
    yield request.param
    runtime.use_variant(previous)


@pytest.fixture(autouse=True)
def _same_start_for_every_test():
    threads = cs.get_num_threads()
    cs.seed(0)
    yield
    cs.set_num_threads(threads)
    cs.set_winograd(True)
