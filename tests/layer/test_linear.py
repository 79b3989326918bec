"""Linear and Embedding."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cysinga as cs
from cysinga import layer, loss, opt, tensor


def run(module, x):
    return tensor.to_numpy(module(tensor.from_numpy(x)))


def test_linear_casts_to_its_own_dtype(rng):
    dense = layer.Linear(3)
    x = rng.integers(0, 256, (2, 5, 4), dtype=np.uint8)
    y = run(dense, x)
    assert y.dtype == np.float32
    assert_allclose(y, x @ np.asarray(dense.weight, float).T + np.asarray(dense.bias), atol=1e-4)
    assert run(layer.Linear(3, dtype=tensor.float64), x).dtype == np.float64


def test_the_padding_embedding_stays_zero(rng, tmp_path):
    table = layer.Embedding(6, 3, padding_idx=-1, weight_spec={"initializer": "xavier"})
    layers = [table, layer.Transpose((0, 2, 1)), layer.GlobalAvgPool1d(), layer.Linear(2)]
    net = cs.FeedForwardNet(layers).compile(opt.SGD(lr=0.5), loss.SoftmaxCrossEntropy())
    ids, before = rng.integers(0, 6, (40, 5), dtype=np.uint8), tensor.to_numpy(table.weight)
    net.fit(ids, ids[:, 0] % 2, batch_size=8, verbose=False)
    assert (np.asarray(table.weight) != before).all(1).tolist() == [True] * 5 + [False]
    assert not table.weight[5].any()
    net.save(tmp_path / "net")
    assert_array_equal(cs.load(tmp_path / "net").predict(ids), net.predict(ids))
    with pytest.raises(IndexError, match="id 6 is not from 0 to 5"):  # also when replayed
        net.predict(ids + 1)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: layer.Linear(0), ValueError, "out_features must be at least 1"),
        (lambda: layer.Linear(3, True), TypeError, "must be an integer"),
        (lambda: layer.Linear(3, bias="false"), TypeError, "True or False"),
        (lambda: layer.Linear(3, dtype=tensor.int32), TypeError, "dtype"),
        (lambda: layer.Linear(3, 2).build((1, 4)), ValueError, r"in_features is 3.*\(1, 4\)"),
        (lambda: layer.Embedding(5, 2, padding_idx=5), ValueError, "not among the 5"),
        (lambda: layer.Embedding(5, 2).build((1, 3)), TypeError, "ids must be integers"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
