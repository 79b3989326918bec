import numpy as np
import pytest
from numpy.testing import assert_allclose

import cysinga as cs
from cysinga import data, layer

TARGET = {"target_mean": 100, "target_scale": 0.1}


def table():
    columns = {"names": ["a", "b"], "categories": [None, ["x", "y"]], "fill": [2, -1]}
    return data.Columns(**columns, **TARGET), np.array([[1, 0], [np.nan, 1], [3, -1]])


def images():
    pixels = np.random.default_rng(0).integers(0, 256, (3, 3, 6, 9), np.uint8)
    return cs.Preprocessing(crop=3, channels=1, scale=1 / 255, **TARGET), pixels


@pytest.mark.parametrize("make", [table, images])
def test_preprocessing_follows_its_model(make, gpu):
    net = cs.FeedForwardNet([layer.PReLU(), layer.Flatten()])
    net.preprocessing, x = make()
    expected = net.predict(x)
    net.to_device(gpu)
    assert_allclose(net.predict(x), expected, rtol=1e-5)
