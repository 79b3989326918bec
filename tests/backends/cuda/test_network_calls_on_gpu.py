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


@pytest.mark.parametrize("call", CALLS[::4], ids=lambda call: call.name)
def test_second_derivatives_equal_the_cpus(gpu, call):
    def second(device):
        cs.seed(0)
        operands = call.operands("float64", device)
        outputs = call.function(*operands)
        for create_graph in (True, False):
            outputs = outputs if isinstance(outputs, tuple) else (outputs,)
            terms = [y.sin().sum() for y in outputs if y is not None and y.requires_grad]
            if not terms:
                return []
            outputs = cs.autograd.grad(
                sum(terms), operands, allow_unused=True, create_graph=create_graph
            )
        return [cs.tensor.to_numpy(y) for y in outputs if y is not None]

    for ours, theirs in zip(second(gpu), second(None), strict=True):
        np.testing.assert_allclose(ours, theirs, 0, 1e-8 * np.nanmax(abs(theirs), initial=1))
