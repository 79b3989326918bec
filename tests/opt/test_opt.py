import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from cysinga import layer, opt, tensor
from cysinga.tensor import from_numpy


def stepped(optimizer, parameter, gradient):
    parameter.grad = from_numpy(np.array(gradient, parameter.dtype))
    optimizer.step()
    return tensor.to_numpy(parameter)


@pytest.mark.parametrize(
    ("spec", "lr_mult", "decay", "max_norm"),
    [
        ({}, 1, 0.1, 2),
        ({"lr_mult": 2, "decay_mult": 3}, 2, 0.3, 2),
        ({"decay_mult": 2, "regularizer": opt.L2(0.25)}, 1, 0.5, 2),
        ({"regularizer": opt.L2(0), "constraint": opt.ClipNorm(100)}, 1, 0, 100),
    ],
)
def test_the_update_rule(spec, lr_mult, decay, max_norm, rng):
    value, velocity = rng.normal(size=(3, 4)), 0
    parameter = layer.Parameter(from_numpy(value), **spec)
    sgd = opt.SGD(
        [parameter, parameter],
        lr=lambda epoch: 0.1 / (1 + epoch),
        momentum=lambda epoch: 0.2 * epoch,
        weight_decay=0.1,
        constraint=opt.ClipNorm(2),
    )
    for epoch in range(4):
        gradient = rng.normal(size=(3, 4))
        clipped = gradient * min(1, max_norm / np.linalg.norm(gradient))
        velocity = 0.2 * epoch * velocity + clipped + decay * value
        value = value - 0.1 / (1 + epoch) * lr_mult * velocity
        assert_allclose(stepped(sgd, parameter, gradient), value, rtol=1e-12)
        assert_array_equal(parameter.grad, gradient)
        sgd.epoch += 1


def test_step_for_step_with_pytorch(rng):
    torch = pytest.importorskip("torch")
    value = rng.normal(size=20).astype(np.float32)
    parameter, peer = from_numpy(value, requires_grad=True), torch.tensor(value, requires_grad=True)
    sgd = opt.SGD([parameter], opt.Cosine(0.1, steps=10), momentum=0.9, weight_decay=0.01)
    peer_sgd = torch.optim.SGD([peer], 0.1, momentum=0.9, weight_decay=0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(peer_sgd, 10)
    for _ in range(10):
        peer.grad = torch.tensor(rng.normal(size=20).astype(np.float32))
        peer_sgd.step()
        schedule.step()
        assert_allclose(stepped(sgd, parameter, peer.grad.numpy()), peer.detach(), atol=1e-6)


def test_gradients_accumulate_until_zero_grad():
    weight = layer.Parameter(tensor.zeros((1,)))
    sgd = opt.SGD([weight], lr=1, weight_decay=0.5)
    for _ in range(2):
        (3 * weight).sum().backward()
    sgd.step()
    sgd.zero_grad()
    sgd.step()  # without a gradient there is no decay either
    assert weight.item() == -6


def test_settings_can_change_between_steps():
    weight = layer.Parameter(tensor.zeros((1,)))
    sgd = opt.SGD([weight], lr=1)
    assert stepped(sgd, weight, [1]) == -1
    sgd.lr, sgd.momentum = 2, 0.5
    assert stepped(sgd, weight, [1]) == -3
    assert stepped(sgd, weight, [1]) == -6
    weight.requires_grad = False
    assert stepped(sgd, weight, [1]) == -6


def test_clipping_huge_and_zero_gradients():
    clip = opt.ClipNorm(5)
    assert_allclose(clip(from_numpy(np.float32([3e30, 4e30]))), [3, 4], rtol=1e-6)
    assert_array_equal(clip(tensor.zeros((2,))), [0, 0])


def test_schedules():
    cosine = opt.Cosine(0.5, epochs=4, final=0.1)
    assert [cosine(n) for n in (0, 2, 4, 9)] == pytest.approx([0.5, 0.3, 0.1, 0.1])
    steps = opt.Piecewise([3, 2, 1], steps=[2, 3])
    assert [steps(n) for n in range(5)] == [3, 3, 2, 1, 1]
    assert (cosine.unit, steps.unit) == ("epochs", "steps")
    assert repr(steps) == "Piecewise(values=[3.0, 2.0, 1.0], steps=[2, 3])"


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: opt.SGD(0.1), TypeError, "the learning rate is lr="),
        (lambda: opt.SGD([]), ValueError, "empty"),
        (lambda: opt.SGD([np.ones(2)]), TypeError, "float Tensors"),
        (lambda: opt.SGD([layer.Linear(1, 1).weight * 2]), ValueError, "result of an operation"),
        (lambda: opt.SGD(lr=-1.0), ValueError, "lr must be at least 0"),
        (lambda: opt.SGD(momentum=np.nan), ValueError, "momentum must be finite"),
        (lambda: opt.SGD().step(), ValueError, "no parameters"),
        (lambda: opt.SGD([tensor.ones(1)], lr=lambda _: None).step(), TypeError, "lr must be a"),
        (lambda: opt.Cosine(0.1), TypeError, "either steps or epochs"),
        (lambda: opt.Cosine(0.1, steps=1, epochs=1), TypeError, "either steps or epochs"),
        (lambda: opt.Piecewise([1, 2], epochs=[1, 2]), ValueError, "need 3 values"),
        (lambda: opt.Piecewise([1, 2, 3], epochs=[2, 1]), ValueError, "in order"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
