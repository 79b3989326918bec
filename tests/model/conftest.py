import pytest

import cysinga as cs
from cysinga import layer, loss, opt


@pytest.fixture
def net():
    layers = [layer.Linear(4, 5), layer.BatchNorm1d(5), layer.Linear(5, 3)]
    return cs.FeedForwardNet(layers).compile(opt.Adam(), loss.SoftmaxCrossEntropy())


@pytest.fixture
def fit(rng):
    x, y = rng.normal(size=(12, 4)), rng.integers(0, 3, 12)
    return lambda net, **options: net.fit(x, y, batch_size=4, verbose=False, **options)
