import warnings

import pytest

import cysinga as cs


@pytest.fixture(autouse=True)
def _graph_mode_on_and_no_unexpected_fallback():
    cs.graph.set_enabled(True)
    cs.set_num_threads(1)
    with warnings.catch_warnings():
        warnings.simplefilter("error", cs.graph.EagerWarning)
        yield
    cs.graph.set_enabled(True)
