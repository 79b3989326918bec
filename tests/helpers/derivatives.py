"""Checking gradients of gradients against central differences."""

import numpy as np
from operands import leaves

import cysinga as cs
from cysinga import autograd, tensor


def differentiated(function):
    """A function of the same inputs, which gives the gradients of a curved sum of the results."""

    def gradients(*inputs, create_graph=True):
        inputs = [x if x.requires_grad or x.dtype != np.float64 else tracked(x) for x in inputs]
        cs.seed(0)
        with autograd.enable_grad():
            outputs = [y for y in leaves(function(*inputs), tensor.Tensor) if y.requires_grad]
            if not outputs:
                return [x * 0 for x in inputs if x.requires_grad]
            phases = [tensor.arange(y.size, device=y.device).reshape(y.shape) for y in outputs]
            total = sum((y / 4 + n).sin().sum() for y, n in zip(outputs, phases, strict=True))
            wanted = [x for x in inputs if x.requires_grad]
            found = autograd.grad(total, wanted, create_graph=create_graph, allow_unused=True)
        return [x * 0 if dx is None else dx for x, dx in zip(wanted, found, strict=True)]

    return gradients


def tracked(x):
    x = x.detach()
    x.requires_grad = True
    return x


def check_second_derivatives(function, inputs):
    gradients = differentiated(function)
    for ours, plain in zip(gradients(*inputs), gradients(*inputs, create_graph=False), strict=True):
        np.testing.assert_allclose(ours.detach(), plain.detach(), 1e-9, 1e-11)
    autograd.gradcheck(gradients, inputs, rtol=1e-4, atol=1e-6)
