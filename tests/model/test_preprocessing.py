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
    ],
)
def test_mistakes_are_named(settings, shape, message):
    with pytest.raises(ValueError, match=message):
        applied(np.ones(shape), **settings)
