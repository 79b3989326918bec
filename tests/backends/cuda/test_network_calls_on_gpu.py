"""Whether the GPU has an op's kernel or runs its composite, it gives what the CPU does."""

import numpy as np
import pytest
from network_calls import CALLS

import cysinga as cs


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call.name)
def test_values_and_gradients_equal_the_cpus(gpu, call):
    cs.seed(0)
    expected = call.results("float32")
    for ours, theirs in zip(call.results("float32", gpu), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, 0, 2e-5 * abs(theirs).max(initial=1), strict=True)
