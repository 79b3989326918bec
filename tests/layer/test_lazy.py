"""How a layer with parameters takes its sizes, and what they start as."""

import math

import numpy as np
import pytest

import cysinga as cs
from cysinga import initializer, layer

FAN_IN, FAN_OUT = 30 * 9, 50 * 9


@pytest.mark.parametrize(
    "convolution",
    [
        lambda: layer.Conv2d(3, 8, 5),
        lambda: layer.Conv2d(8, 5),
        lambda: layer.Conv2d(3, 8, kernel_size=5),
        lambda: layer.Conv2d(8, kernel_size=5),
        lambda: layer.Conv2d(3, out_channels=8, kernel_size=(5, 5)),
        lambda: layer.Conv2d(in_channels=3, out_channels=8, kernel_size=5),
    ],
)
def test_ways_to_write_the_sizes(convolution):
    assert convolution().build((1, 3, 5, 5)).weight.shape == (8, 3, 5, 5)


def test_saved_weights_give_the_sizes():
    for sized, unsized in [
        (layer.LSTM(3, 4), layer.LSTM(4)),
        (layer.MultiheadAttention(8, 2), layer.MultiheadAttention(2)),
        (layer.LayerNorm(5), layer.LayerNorm()),
        (layer.RMSNorm(5), layer.RMSNorm()),
    ]:
        with pytest.raises(ValueError, match="missing"):
            unsized.load_state_dict({})
        assert unsized.load_state_dict(sized.state_dict()).to_config() == sized.to_config()


@pytest.mark.parametrize(
    ("given", "mean", "deviation", "bounded"),
    [
        (None, 0, math.sqrt(1 / FAN_IN / 3), True),
        ("Xavier", 0, math.sqrt(6 / (FAN_IN + FAN_OUT) / 3), True),
        ("msra", 0, math.sqrt(2 / FAN_IN), False),
        ("GAUSSIAN", 0, 1, False),
        ("constant", 0, 0, True),
        (initializer.Gaussian(2, 0.5), 2, 0.5, False),
        (initializer.Uniform(1, 4), 2.5, math.sqrt(0.75), True),
        (initializer.Constant(3), 3, 0, True),
    ],
)
def test_initializers(given, mean, deviation, bounded):
    weight = np.asarray(layer.Conv2d(30, 50, 3, weight_spec={"initializer": given}).weight, float)
    assert weight.mean() == pytest.approx(mean, abs=0.04 * deviation)
    assert weight.std() == pytest.approx(deviation, rel=0.03)
    assert (abs(weight - mean).max() <= 1.0001 * math.sqrt(3) * deviation) == bounded


@pytest.mark.parametrize(
    ("make", "deviation"),
    [
        (lambda: layer.Conv1d(40, 300, 3, groups=2), math.sqrt(1 / 60 / 3)),
        (lambda: layer.ConvTranspose2d(8, 300, 2, groups=2), math.sqrt(1 / 600 / 3)),
        (lambda: layer.Embedding(100, 50), 1),
    ],
)
def test_first_values_are_spread_as_in_pytorch(make, deviation):
    for parameter in make().parameters():
        assert np.asarray(parameter).std() == pytest.approx(deviation, rel=0.08)


def test_each_layer_reads_only_its_own_entries_of_a_state():
    class Counted(dict):
        passes = 0

        def __iter__(self):
            self.passes += 1
            return super().__iter__()

        def items(self):
            return [(key, self[key]) for key in self]

    def passes(count):
        nets = [cs.FeedForwardNet([layer.Linear(n + 1) for n in range(count)]) for _ in "ab"]
        state = Counted(nets[0].build((1, 5)).state_dict())
        assert nets[1].load_state_dict(state)[-1].in_features == count - 1
        return state.passes

    assert passes(3) == passes(30)
