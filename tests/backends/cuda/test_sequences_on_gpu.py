"""The kernels for sequences give on the GPU what they give on the CPU."""

from functools import partial

import numpy as np
import pytest

import cysinga as cs
from cysinga import functional, layer, loss, opt, tensor
from cysinga._ops import recurrence

pytestmark = pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float32", 2e-5), ("float64", 1e-12)]
)


def assert_matches_cpu(function, shapes, gpu, dtype, tolerance):
    def results(device):
        random = np.random.default_rng(0)

        def normal(shape, **options):
            return tensor.from_numpy(random.normal(0, 0.5, shape).astype(dtype), device, **options)

        inputs = [normal(shape, requires_grad=True) for shape in shapes]
        cs.seed(1)
        outputs = function(*inputs)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        sum((y * normal(y.shape)).sum() for y in outputs).backward()
        return [tensor.to_numpy(t) for t in (*outputs, *(x.grad for x in inputs))]

    for found, expected in zip(results(gpu), results(None), strict=True):
        assert np.abs(found - expected).max() <= tolerance * max(np.abs(expected).max(), 1)


@pytest.mark.parametrize("shape", [(1, 1), (7, 37), (3, 2100), (700, 40)])
def test_layer_norm(gpu, shape, dtype, tolerance):
    def normalize(x, weight, bias):
        return functional.layer_norm(x, shape[1], weight, bias, 0.01)

    assert_matches_cpu(normalize, [shape, shape[1:], shape[1:]], gpu, dtype, tolerance)


@pytest.mark.parametrize(
    ("function", "gates"),
    [
        (recurrence.rnn, 1),
        (partial(recurrence.rnn, nonlinearity="relu"), 1),
        (recurrence.gru, 3),
        (recurrence.lstm, 4),
    ],
)
@pytest.mark.parametrize(
    ("batch", "options"), [(1, {}), (4, {"lengths": [3, 0, 4, 1], "reverse": True})]
)
def test_recurrence(gpu, function, gates, batch, options, dtype, tolerance):
    width, states = gates * 9, [(batch, 9)] * (1 + (gates == 4))
    shapes = [(4, batch, 5), (width, 5), (width, 9), (width,), (width,), *states]
    assert_matches_cpu(partial(function, **options), shapes, gpu, dtype, tolerance)


def test_a_bad_length_is_reported(gpu, dtype, tolerance):
    def run():
        layer.GRU(3, dtype=dtype)(tensor.zeros((4, 2, 5), device=gpu), lengths=[4, 5])
        gpu.synchronize()

    with pytest.raises(ValueError, match="not 5"):
        run()


@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (6, 9), (40, 300)])
@pytest.mark.parametrize("options", [{}, {"is_causal": True, "dropout_p": 0.3}])
def test_attention(gpu, queries, keys, options, dtype, tolerance):
    def attend(q, k, v):
        allowed = (
            tensor.arange(keys, device=q.device) < tensor.arange(2, device=q.device)[:, None] * 8
        )
        return functional.scaled_dot_product_attention(
            q.swapaxes(1, 2), k, v, allowed[:, None, None], **options
        )

    assert_matches_cpu(
        attend, [(2, queries, 3, 4), (3, keys, 4), (2, 3, keys, 5)], gpu, dtype, tolerance
    )


def test_attention_drops_the_cpus_weights_in_every_block(gpu, dtype, tolerance):
    def attend(q, k, v):
        return functional.scaled_dot_product_attention(q, k, v, dropout_p=0.3)

    assert_matches_cpu(attend, [(2, 130, 4), (2, 150, 4), (2, 150, 5)], gpu, dtype, tolerance)


def test_a_net_trains_alike(gpu, dtype, tolerance):
    def trained(device):
        cs.seed(0)
        shared = {"batch_first": True, "dtype": dtype}
        block = layer.TransformerEncoderLayer(4, 2, 8, 0.0, **shared)
        net = cs.FeedForwardNet([block, layer.LSTM(4, 3, returns="last", **shared)])
        net.to_device(device).compile(opt.SGD(lr=0.1), loss.SoftmaxCrossEntropy())
        x = np.random.default_rng(0).standard_normal((6, 5, 4))
        net.fit(x, np.arange(6) % 3, epochs=3, shuffle=False, verbose=False)
        return net.predict(x)

    np.testing.assert_allclose(trained(gpu), trained(cs.device.get_default_device()), 0, tolerance)
