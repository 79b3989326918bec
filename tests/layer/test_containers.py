"""Residual blocks, branches, and lists of layers in a model of one's own."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from replaying import same_both_ways

import cysinga as cs
from cysinga import layer, loss, opt, tensor


def convolution(channels, size, **more):
    return {"type": "Conv2d", "out_channels": channels, "kernel_size": size, **more}


SMALL_NET = {
    "type": "FeedForwardNet",
    "layers": [
        {
            "type": "Concatenate",
            "branches": [
                {"type": "Identity"},
                [convolution(2, 3, padding="same"), {"type": "SiLU"}],
            ],
        },
        {"type": "Residual", "layers": [convolution(3, 1)]},
        {
            "type": "Residual",
            "layers": [convolution(4, 3, stride=2, padding=1, name="wide"), {"type": "ReLU"}],
            "shortcut": [convolution(4, 1, stride=2, bias=False)],
            "activation": {"type": "PReLU"},
        },
        {"type": "GlobalAvgPool2d"},
    ],
}


def test_a_residual_net_from_a_configuration(rng, tmp_path):
    x, y = rng.normal(size=(8, 1, 6, 6)), rng.integers(0, 4, 8)

    def scenario():
        net = layer.from_config(SMALL_NET).compile(opt.SGD(lr=0.1), loss.SoftmaxCrossEntropy())
        history = net.fit(x, y, epochs=3, verbose=False)
        assert history[-1]["loss"] < history[0]["loss"]
        yield net.state_dict()
        assert [name for name in net.state_dict() if name.endswith("weight")] == [
            f"{place}.weight"
            for place in ("0.1.0", "1.0", "2.wide", "2.shortcut.0", "2.activation")
        ]
        net.save(tmp_path / "net")
        loaded = cs.load(tmp_path / "net")
        assert_array_equal(loaded.predict(x), net.predict(x))
        assert loaded.to_config() == json.loads(json.dumps(net.to_config()))

    same_both_ways(scenario)


def test_what_they_compute(rng):
    values = rng.normal(size=(3, 4))
    x = tensor.from_numpy(values)
    block = layer.Residual([layer.ReLU(), layer.Tanh()])
    assert_allclose(block(x), np.tanh(np.maximum(values, 0)) + values)
    block = layer.Residual([], shortcut=layer.Tanh(name="side"), activation=layer.ReLU())
    assert_allclose(block(x), np.maximum(values + np.tanh(values), 0))
    assert isinstance(layer.from_config(block.to_config()).side, layer.Tanh)
    joined = layer.Concatenate([layer.Identity(), [layer.Tanh(), layer.ReLU()]], axis=-1)
    assert_allclose(joined(x), np.hstack([values, np.maximum(np.tanh(values), 0)]))


def test_a_residual_sum_never_broadcasts():
    with pytest.raises(ValueError, match=r"give shape \(2, 1\), but the shortcut gives \(2, 4\)"):
        layer.Residual(layer.Linear(1)).build((2, 4))


def test_a_shortcut_cannot_take_the_name_of_a_layer():
    with pytest.raises(ValueError, match="'shortcut' is taken"):
        layer.Residual([layer.ReLU(name="shortcut")], shortcut=layer.ReLU())


def test_the_resnet_blocks_of_older_files_still_load():
    norm = {"type": "BatchNorm2d", "name": None}
    config = {"type": "BasicBlock", "bn1": norm, "bn2": norm, "name": None}
    config |= {"conv1": convolution(2, 1), "conv2": convolution(2, 1)}
    config["downsample"] = {"type": "FeedForwardNet", "layers": [convolution(2, 1)]}
    block, x = layer.from_config(config).eval(), tensor.randn((2, 3, 4, 4))
    y = block(x)
    inner = block.bn2(block.conv2(block.bn1(block.conv1(x)).relu()))
    assert_array_equal(y, (inner + block.downsample[0](x)).relu())


def test_lazy_layers_in_a_plain_list_are_trained_and_loaded(rng, tmp_path):
    class Tower(cs.Model):
        def __init__(self):
            super().__init__()
            self.floors = [layer.Linear(4), layer.GroupNorm(2), layer.Linear(1)]

        def forward(self, x):
            for floor in self.floors:
                x = floor(x)
            return x

    x, y = rng.normal(size=(8, 3)), rng.normal(size=(8, 1))
    tower = Tower().build(x.shape).compile(opt.SGD(lr=0.1), loss.MSE())
    before = tower.state_dict()
    tower.fit(x, y, verbose=False)
    assert all((t != before[name]).any() for name, t in tower.state_dict().items())
    assert list(before)[2] == "floors.1.weight"
    tower.save(tmp_path / "tower")
    assert_array_equal(cs.load(tmp_path / "tower", into=Tower()).predict(x), tower.predict(x))
