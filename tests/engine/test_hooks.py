"""Hooks on layers and on gradients fire at every call, in graph mode too."""

import copy

import numpy as np
import pytest

import cysinga as cs
from cysinga import autograd, layer, tensor

X, Y = np.ones((4, 3), np.float32), np.arange(4) % 2


def test_hooks_run_in_order_and_may_replace_values():
    relu, seen = layer.ReLU(), []
    relu.register_forward_pre_hook(lambda _, inputs: (inputs[0] - 3,))
    relu.register_forward_pre_hook(lambda _, inputs: -inputs[0])
    relu.register_forward_hook(lambda *given: seen.append((given[0], given[1][0].item())))
    with relu.register_forward_hook(lambda _, inputs, y: y * 10):
        assert relu(tensor.ones(1)).item() == 20
    assert (relu(tensor.ones(1)).item(), seen) == (2, [(relu, 2)] * 2)
    assert copy.deepcopy(relu)(tensor.ones(1)).item() == 2
    with pytest.raises(TypeError, match="register_forward_hook: expected a function"):
        relu.register_forward_hook(3)


@pytest.mark.parametrize("use_graph", [None, True, False])
@pytest.mark.parametrize("kind", ["after", "before", "model", "gradient"])
@pytest.mark.filterwarnings("ignore::cysinga.graph.EagerWarning")
def test_they_fire_at_every_step_between_registering_and_removing(use_graph, kind):
    net = cs.FeedForwardNet([layer.Linear(3, 5), layer.ReLU(), layer.Linear(5, 2)])
    net.compile(cs.opt.SGD(), cs.loss.SoftmaxCrossEntropy()).use_graph, seen = use_graph, []
    register = {
        "after": net[1].register_forward_hook,
        "before": net[1].register_forward_pre_hook,
        "model": net.register_forward_hook,
        "gradient": net[0].weight.register_hook,
    }[kind]
    for count in (3, 6):
        net.fit(X, Y, epochs=3, verbose=False)
        with register(lambda *given: seen.append(given)):
            net.fit(X, Y, epochs=3, verbose=False)
        assert len(seen) == count


@pytest.mark.filterwarnings("ignore::cysinga.graph.EagerWarning")
def test_a_hook_that_a_replayed_function_registers():
    w, seen = tensor.ones(2, requires_grad=True), []

    @cs.graph.replay
    def step(x):
        y = w * x
        y.register_hook(print_to(seen))
        y.square().sum().backward()

    for value in (1.0, 2.0, 3.0):
        step(tensor.full(2, value))
    assert seen == [[2, 2], [4, 4], [6, 6]]


def print_to(seen):
    return lambda gradient: seen.append(gradient.tolist())


def test_a_gradient_hook_sees_the_total_once_and_changes_only_its_own():
    a, b, seen = tensor.ones(2, requires_grad=True), tensor.ones(2, requires_grad=True), []
    a.register_hook(lambda gradient: gradient.set_value(0))
    b.register_hook(print_to(seen))
    (a + b + b).sum().backward()
    assert (a.grad.tolist(), b.grad.tolist(), seen) == ([0, 0], [2, 2], [[2, 2]])


def test_grad_gives_what_the_hook_returns_with_its_history():
    x = tensor.from_numpy([3.0], requires_grad=True)
    y = x * x
    y.register_hook(lambda gradient: gradient * 2)
    dy, dx = autograd.grad(y * y, [y, x], create_graph=True)
    assert (dy.item(), dx.item(), dx.requires_grad) == (36, 216, True)


def test_bad_gradient_hooks():
    x = tensor.ones(2, requires_grad=True)
    with pytest.raises(autograd.GradientError, match="gets no gradient"):
        x.detach().register_hook(print)
    with x.register_hook(lambda g: g[:1]), pytest.raises(autograd.GradientError, match=r"\(1,\)"):
        x.sum().backward()
    with x.register_hook(lambda g: 3), pytest.raises(TypeError, match="Tensor or None"):
        x.sum().backward()
    assert x.grad is None
