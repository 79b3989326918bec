"""Batch, group, instance, layer and RMS normalization."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import cysinga as cs
from cysinga import layer, loss, opt, tensor

IMAGES = (3, 4, 7, 6)


def run(module, x):
    return tensor.to_numpy(module(tensor.from_numpy(x)))


def test_batch_norm_tracks_statistics_unless_frozen(rng):
    norm, x = layer.BatchNorm2d(), rng.normal(3, 2, IMAGES)
    y = run(norm, x)
    assert_allclose(y.mean((0, 2, 3)), 0, atol=1e-5)
    assert_allclose(y.std((0, 2, 3)), 1, atol=1e-4)
    mean, variance = 0.1 * x.mean((0, 2, 3)), 0.9 + 0.1 * x.var((0, 2, 3), ddof=1)
    y = run(norm.freeze(), x)
    assert_allclose(y.T, (x.T - mean[:, None]) / np.sqrt(variance[:, None] + 1e-5), atol=1e-5)
    assert_allclose(norm.running_mean, mean, rtol=1e-5)
    assert_allclose(norm.running_var, variance, rtol=1e-5)
    assert norm.num_batches_tracked.item() == 1


def test_a_lone_last_sample_is_trained_on_with_the_running_statistics(rng):
    net = cs.FeedForwardNet([layer.Linear(3), layer.BatchNorm1d()])
    net.compile(opt.SGD(lr=0.1), loss.MSE())
    x, y = rng.normal(size=(9, 2)), rng.normal(size=(9, 3))
    with pytest.raises(ValueError, match="more than one value per channel"):
        net.fit(x, y, batch_size=1, verbose=False)
    net.fit(x, y, batch_size=4, verbose=False)
    assert net[1].num_batches_tracked.item() == 2
    expected, before = net.evaluate(x[:1], y[:1])["loss"], tensor.to_numpy(net[0].weight)
    assert net.train_on_batch(x[:1], y[:1])[0].item() == pytest.approx(expected)
    assert (np.asarray(net[0].weight) != before).all()


@pytest.mark.parametrize("settings", [{}, {"bias": False}, {"elementwise_affine": False}])
@pytest.mark.parametrize("shape", [8, (5, 8)])
def test_layer_norm_against_pytorch(shape, settings, compare, rng):
    compare("LayerNorm", (shape,), settings, rng.normal(size=(3, 5, 8)), infer=shape == 8)


@pytest.mark.parametrize("settings", [{}, {"eps": 0.1}, {"elementwise_affine": False}])
@pytest.mark.parametrize("shape", [8, (5, 8)])
def test_rms_norm_against_pytorch(shape, settings, compare, rng):
    compare("RMSNorm", (shape,), settings, rng.normal(size=(3, 5, 8)), infer=shape == 8)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: layer.BatchNorm2d().build((4, 2, 2)), ValueError, "batch, channels"),
        (lambda: layer.BatchNorm1d().build((2, 2, 2, 2)), ValueError, r"channels\) or"),
        (lambda: layer.GroupNorm(3, 8), ValueError, "multiple of num_groups"),
        (lambda: layer.GroupNorm(3, affine=False).build((1, 8)), ValueError, "into 3 groups"),
        (lambda: layer.InstanceNorm2d(3).build((1, 4, 2, 2)), ValueError, "num_features is 3"),
        (lambda: layer.LayerNorm(3)(tensor.zeros((5, 3, 4))), ValueError, "does not end in"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
