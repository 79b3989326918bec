import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cysinga as cs
from cysinga import layer, loss, opt, tensor


def applied(x, **settings):
    return tensor.to_numpy(cs.Preprocessing(**settings)(tensor.from_numpy(x)))


def test_pixels_are_unsigned():
    """SINGA once read 200 as -56."""
    assert_array_equal(applied(np.uint8([[200, 3]]), mean=100, scale=0.5), [[50, -48.5]])


def test_a_vector_goes_by_channel_even_where_the_width_would_fit(rng):
    x = rng.integers(0, 256, (3, 3, 3, 3), dtype=np.uint8)
    mean, scale = rng.normal(size=(3, 3, 3)), np.array([1, 2, 4])
    found = applied(x, mean=mean, scale=scale)
    assert found.dtype == np.float32
    assert_allclose(found, (x - mean) * scale[:, None, None], rtol=1e-5)


def test_resize_interpolates_between_pixel_centres():
    row = np.float32([0, 4]).reshape(1, 1, 1, 2)
    assert_allclose(applied(row, resize=(2, 4))[0, 0], [[0, 1, 3, 4]] * 2)
    stripes = np.tile(np.float32([0, 0, 0, 8]), (1, 1, 1, 4))
    assert_allclose(applied(stripes, resize=(1, 4))[0, 0, 0, 1:3], [2, 2])


@pytest.mark.parametrize("size", [(4, 5), (20, 31), (11, 3)])
def test_resize_matches_pytorch(size, rng):
    torch = pytest.importorskip("torch")
    x = rng.random((2, 3, 11, 13), dtype=np.float32)
    peer = torch.nn.functional.interpolate(torch.tensor(x), size, mode="bilinear", antialias=True)
    assert_allclose(applied(x, resize=size), peer, atol=1e-5)


def test_every_way_in_applies_it(rng):
    raw, y = rng.integers(0, 256, (6, 4), dtype=np.uint8), rng.normal(size=(6, 2))
    results = []
    for x, preprocessing in ((raw, cs.Preprocessing(mean=128, scale=1 / 64)), (raw / 64 - 2, None)):
        cs.seed(0)
        net = cs.FeedForwardNet([layer.Linear(2)]).compile(opt.SGD(lr=0.1), loss.MSE())
        net.preprocessing = preprocessing
        net.fit(x, y)
        net.train_on_batch(x, y)
        results.append((net.evaluate(x, y), net.predict(x), net(tensor.from_numpy(x)).detach()))
    assert results[0][0] == results[1][0]
    assert_array_equal(results[0][1:], results[1][1:])


@pytest.mark.parametrize(
    ("settings", "shape", "message"),
    [
        ({"mean": [1, 2, 3]}, (2, 1, 3, 3), r"mean of shape \(3,\) does not fit"),
        ({"scale": np.ones((3, 4, 4))}, (2, 3, 5, 5), "scale of shape"),
        ({"mean": np.ones((1, 4))}, (2, 4), "does not fit"),
        ({"scale": np.inf}, (2, 4), "finite"),
        ({"resize": 4}, (2, 4), "resize needs"),
        ({"resize": 4, "crop": 5}, (1, 1, 9, 9), "larger than resize"),
        ({"crop": 5}, (1, 1, 4, 9), "larger than an image"),
        ({"channels": 3}, (1, 9, 9, 3), "1 or 3 channels"),
        ({"target_scale": 0}, (2, 4), "not be zero"),
    ],
)
def test_mistakes_are_named(settings, shape, message):
    with pytest.raises(ValueError, match=message):
        applied(np.ones(shape), **settings)


def test_crop_takes_the_centre_and_keeps_proportions():
    x = np.indices((8, 16), np.float32)[None]
    assert_array_equal(applied(x, crop=(2, 4)), x[:, :, 3:5, 6:10])
    assert_allclose(applied(x, resize=4, crop=2)[0], [[[2.5] * 2, [4.5] * 2], [[6.5, 8.5]] * 2])
    assert_array_equal(applied(x, resize=32, crop=(8, 16)), x)


def test_resize_and_crop_match_pytorch(rng):
    torch = pytest.importorskip("torch")
    x = rng.random((2, 3, 50, 37), dtype=np.float32)
    peer = torch.nn.functional.interpolate(
        torch.tensor(x), (21, 16), mode="bilinear", antialias=True
    )
    assert_allclose(applied(x, resize=16, crop=14), peer[:, :, 4:18, 1:15], atol=1e-5)


def test_channels():
    assert_allclose(applied(np.uint8([100, 0, 200]).reshape(1, 3, 1, 1), channels=1), 52.7, 1e-6)
    assert_array_equal(applied(np.full((1, 1, 2, 2), 7), channels=3), np.full((1, 3, 2, 2), 7))


def test_every_setting_is_saved(tmp_path):
    net = cs.FeedForwardNet([layer.Flatten(), layer.Linear(2)]).build((1, 1, 2, 2))
    base = cs.Preprocessing(resize=3, crop=2, channels=1, mean=4, scale=5)
    net.preprocessing = base.replace(target_mean=[10, 20], target_scale=0.5)
    net.save(tmp_path / "model")
    x, net.preprocessing = np.arange(60).reshape(1, 3, 4, 5), base
    assert_allclose(cs.load(tmp_path / "model").predict(x), net.predict(x) * 2 + [10, 20], 1e-6)
