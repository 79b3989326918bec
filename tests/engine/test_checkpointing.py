"""Activation checkpointing gives the plain run's bits, in less memory."""

import numpy as np
import pytest
from derivatives import check_second_derivatives

import cysinga as cs
from cysinga import autograd, layer, tensor


class Blocks(cs.Model):
    def __init__(self, run):
        super().__init__()
        self.run = run
        self.blocks = [
            cs.FeedForwardNet(
                [
                    layer.Conv2d(4, 4, 3, padding=1),
                    layer.BatchNorm2d(4),
                    layer.Dropout(),
                    layer.GELU(),
                ]
            )
            for _ in range(4)
        ]

    def forward(self, x):
        x = self.run(lambda x: self.run(self.blocks[1], self.blocks[0](x)), x)
        for block in self.blocks[2:]:
            x = x + self.run(block, x)
        return x.mean((2, 3))


def plainly(function, *inputs):
    return function(*inputs)


@pytest.mark.parametrize("use_graph", [False, True])
@pytest.mark.parametrize("mixed_precision", [None, "bfloat16"])
@pytest.mark.filterwarnings("error")
def test_training_has_the_same_bits(use_graph, mixed_precision, rng):
    x, states = rng.standard_normal((6, 4, 5, 5), np.float32), []
    for run in plainly, autograd.checkpoint:
        cs.seed(0)
        net = Blocks(run)
        net.compile(cs.opt.Adam(), cs.loss.SoftmaxCrossEntropy(), mixed_precision=mixed_precision)
        net.use_graph = use_graph
        net.fit(x, np.arange(6) % 4, epochs=3, batch_size=3, verbose=False)
        states.append({name: value.tolist() for name, value in net.state_dict().items()})
    assert states[0] == states[1]


def test_it_saves_memory():
    def block(x):
        for _ in range(8):
            x = x.sin()
        return x

    peaks, cpu = [], cs.device.get_default_device()
    for run in plainly, autograd.checkpoint:
        y = tensor.ones(1 << 18, requires_grad=True)
        cpu.empty_cache()
        before = cpu.memory_stats()["in_use"]
        for _ in range(8):
            y = run(block, y)
        y.sum().backward()
        peaks.append(cpu.memory_stats()["peak"] - before)
    assert peaks[1] < peaks[0] / 3


def test_layers_that_are_built_within_it_keep_their_dropout():
    net = cs.FeedForwardNet([layer.Linear(50), layer.Dropout()])
    y = autograd.checkpoint(net, tensor.ones((1, 3)))
    y.sum().backward()
    assert (net[0].bias.grad != 0).tolist() == (y[0] != 0).tolist()


def test_gradients_of_gradients():
    x, w = (tensor.randn((3, 3), tensor.float64, requires_grad=True) for _ in "xw")
    check_second_derivatives(
        lambda x, w: autograd.checkpoint(lambda x: cs.functional.layer_norm(x @ w, 3).exp(), x),
        [x, w],
    )


@pytest.mark.parametrize("change", ["input", "weight", "constant", "path"])
def test_a_second_run_that_would_differ_is_an_error(change):
    values = {
        name: tensor.ones(2, requires_grad=name == "weight")
        for name in ("input", "weight", "constant")
    }
    steps = [tensor.sin]
    y = autograd.checkpoint(
        lambda x: steps[0]((x + values["weight"]) * values["constant"]), values["input"]
    )
    if change == "path":
        steps[0] = tensor.cos
    else:
        values[change].set_value(2)
    with pytest.raises(autograd.GradientError, match="checkpoint: "):
        y.sum().backward()
