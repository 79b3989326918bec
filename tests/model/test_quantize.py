"""Weights of int8: the kernel against float64, and whole models against their originals."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cysinga as cs
from cysinga import autograd, functional, layer, loss, opt, tensor, zoo


def small(part):
    return cs.quantize(cs.FeedForwardNet([part]))


@pytest.mark.parametrize("rows", [1, 2, 3, 7, 8, 50, 301])
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (7, 5), (64, 33), (577, 130)])
def test_a_product_is_that_of_the_rounded_weights(rows, inputs, outputs, variant, rng):
    dense = layer.Linear(inputs, outputs)
    net, x = (
        small(dense),
        rng.normal(size=(rows, inputs)) * 10.0 ** rng.integers(-20, 20, (rows, 1)),
    )
    weight, x = np.asarray(net[0].weight, float), x.astype("float32")
    assert (abs(weight - dense.weight.tolist()).max(1) <= abs(weight).max(1) / 253).all()
    cs.set_num_threads(1)
    found, expected = net.predict(x, batch_size=rows), x @ weight.T + np.asarray(dense.bias)
    bound = abs(x).max(1, keepdims=True) / 32767 * abs(weight).sum(1) + 1e-6 * abs(expected) + 1e-7
    assert (abs(found - expected) <= bound).all()
    cs.set_num_threads(3)
    assert_array_equal(net.predict(x, batch_size=rows), found)


def test_no_sum_overflows_and_a_nan_stays_in_its_row(variant):
    dense, x = layer.Linear(9001, 20, bias=False), np.full((8, 9001), -3, "float32")
    dense.weight.set_value(-2)
    x[1, 5], x[2, -1], x[3] = np.nan, np.inf, 0
    expected = np.array([54006, np.nan, np.nan, 0, *[54006] * 4])
    assert_allclose(small(dense).predict(x), expected[:, None].repeat(20, 1), 1e-3)


@pytest.mark.parametrize("rows", [2, 11])
@pytest.mark.parametrize("depth", [1, 2, 3, 4, 5, 250])
def test_sums_of_integers_are_exact(rows, depth, variant, rng):
    """With the largest of each range in every row, both scales are 1."""
    x = rng.choice([32767, 32640, 32639, 256, 255, 128, 127, 1, 0], (rows, depth))
    x, weight = x * rng.choice([-1, 1], x.shape), rng.integers(-127, 128, (21, depth))
    x[:, 0], weight[:, -1] = rng.choice([-32767, 32767], rows), rng.choice([-127, 127], 21)
    dense = layer.Linear(depth, 21, bias=False)
    dense.load_state_dict({"weight": weight.astype("float32")})
    assert_array_equal(small(dense).predict(x.astype("float32")), (x @ weight.T).astype("float32"))


@pytest.mark.parametrize(
    "options",
    [{}, {"stride": (2, 1), "padding": (1, 3), "bias": False}, {"dilation": 2, "padding": "same"}],
)
@pytest.mark.parametrize("size", [1, (3, 5)])
def test_a_convolution_is_that_of_the_rounded_weights(size, options, variant, rng):
    conv, x = layer.Conv2d(5, 19, size, **options), rng.normal(size=(3, 5, 9, 11)).astype("float32")
    net = small(conv)
    settings = conv.bias, conv.stride, conv.padding, conv.dilation
    expected = functional.conv2d(tensor.from_numpy(x), net[0].weight, *settings).detach()
    assert net[0].integers.dtype == tensor.int8
    assert_allclose(net.predict(x), expected, atol=3e-4)


def test_an_embedding_gives_its_rounded_rows():
    net, ids = small(layer.Embedding(35, 7)), np.array([[0, 34], [17, 0]])
    assert_array_equal(net.predict(ids), np.asarray(net[0].weight)[ids])
    with pytest.raises(IndexError, match="id 35"):
        net.predict(ids + 1)


def test_a_trained_net_keeps_its_accuracy_in_a_smaller_file(tmp_path):
    digits, net = cs.data.load_digits(), zoo.convnet()
    net.compile(opt.Adam(), loss.SoftmaxCrossEntropy(), cs.metric.Accuracy())
    net.fit(*digits.train, epochs=3, verbose=False)
    before, quantized = net.evaluate(*digits.test), cs.quantize(net)
    net.save(tmp_path / "whole"), quantized.save(tmp_path / "small")
    assert cs.load(tmp_path / "small").evaluate(*digits.test) == pytest.approx(before, abs=0.01)
    assert (tmp_path / "small").stat().st_size < (tmp_path / "whole").stat().st_size / 3
    assert net.evaluate(*digits.test) == before
    assert net.optimizer is not None


def test_the_input_has_its_gradient():
    net, x = small(layer.Linear(4, 3)), tensor.ones((1, 4), requires_grad=True)
    assert_allclose(autograd.grad(net(x).sum(), x)[0][0], net[0].weight.sum(0), 1e-6)


def test_what_cannot_be_quantized_is_refused():
    with pytest.raises(ValueError, match="has no Linear, Embedding or Conv2d"):
        small(layer.ReLU())
    (dense := layer.Linear(2, 2)).weight.set_value(np.nan)
    with pytest.raises(ValueError, match="NaN or infinite"):
        small(dense)
