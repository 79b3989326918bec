"""Tests of mixed precision for any device, which a `place` fixture gives."""

import numpy as np
import pytest
from replaying import arrays, assert_same, same_both_ways

import cysinga as cs
from cysinga import layer, loss, opt
from cysinga.opt import _loss_scale

each_dtype = pytest.mark.parametrize("dtype", ["bfloat16", "float16"])


class Spy(layer.Layer):
    def __init__(self):
        super().__init__()
        self.seen = []

    def forward(self, x):
        self.seen.append(x.dtype.name)
        return x


def small_convnet(place, optimizer, dtype, *more):
    cs.seed(0)
    layers = [layer.Conv2d(8, 3), layer.BatchNorm2d(), layer.ReLU(), layer.MaxPool2d(2), *more]
    net = cs.FeedForwardNet([*layers, layer.Flatten(), layer.Dropout(0.1), layer.Linear(2)])
    net.build((1, 1, 6, 6)).to_device(place)
    return net.compile(optimizer, loss.SoftmaxCrossEntropy(), mixed_precision=dtype)


def images():
    x = np.random.default_rng(0).standard_normal((16, 1, 6, 6), "float32")
    return x + np.arange(16, dtype="float32").reshape(-1, 1, 1, 1) % 2, np.arange(16) % 2


def linear(place, optimizer, cost):
    net = cs.FeedForwardNet([layer.Linear(2, 1, bias=False)]).to_device(place)
    net[0].weight.set_value(1)
    return net.compile(optimizer, cost, mixed_precision="float16")


@each_dtype
def test_only_the_activations_of_training_have_16_bits(place, dtype):
    net = small_convnet(place, opt.Adam(lr=0.02), dtype, spy := Spy())
    spy.seen.clear()
    history = net.fit(*images(), epochs=12, batch_size=16, verbose=False)
    assert history[-1]["loss"] < history[0]["loss"] / 3
    assert (net.predict(images()[0]).dtype, spy.seen) == ("float32", [dtype] * 12 + ["float32"])
    assert {x.dtype.name for p in net.parameters() for x in (p, p.grad)} == {"float32"}


@each_dtype
def test_a_run_resumes_to_the_same_bits(place, dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(_loss_scale, "GROWTH_INTERVAL", 3)

    def state_after(*lengths):
        for epochs in lengths:
            net = small_convnet(place, opt.Adam(lr=0.02), dtype)
            path = tmp_path / str(len(lengths))
            net.fit(
                *images(), epochs=epochs, batch_size=8, checkpoint=path, resume=True, verbose=False
            )
        return arrays([net.state_dict(), net.optimizer.state_dict()])

    assert_same(state_after(2, 4), state_after(4))
    with pytest.raises(ValueError, match="mixed_precision"):
        small_convnet(place, opt.Adam(lr=0.02), None).fit(
            *images(), epochs=5, batch_size=8, checkpoint=tmp_path / "1", resume=True
        )


def test_scaling_saves_a_gradient_that_float16_cannot_hold(place):
    net = linear(place, opt.SGD(lr=2.0**29), lambda y, _: y.sum() * 2.0**-30)
    net.train_on_batch(np.float32([[1, 3]]), np.zeros(1))
    assert net[0].weight.grad.tolist() == [[2.0**-30, 3 * 2.0**-30]]
    assert net[0].weight.tolist() == [[0.5, -0.5]]


@pytest.mark.parametrize("constraint", [None, opt.ClipGlobalNorm(1), opt.ClipValue(1)])
@pytest.mark.parametrize("kind", [opt.SGD, opt.AdamW])
def test_a_step_that_overflows_is_skipped_whole(place, kind, constraint, monkeypatch):
    monkeypatch.setattr(_loss_scale, "GROWTH_INTERVAL", 2)

    def scenario():
        optimizer = kind(lr=0.1, weight_decay=0.1, constraint=constraint)
        net = linear(place, optimizer, lambda y, _: y.sum() * 2)
        net.use_graph, weights, scales = True, [], []
        for _ in range(6):  # the gradient, of twice the scale, fits from 2**14 down
            net.train_on_batch(np.float32([[1, 1]]), np.zeros(1))
            weights.append(net[0].weight[0, 0].item())
            scales.append(optimizer.state_dict()["loss_scale"].item())
        assert np.log2(scales).tolist() == [15, 14, 14, 15, 14, 14]
        assert (np.diff([1, *weights]) < 0).tolist() == [False, False, True, True, False, True]
        assert np.isfinite(weights).all()
        if kind is opt.AdamW:
            assert optimizer.state_dict()["0.step"].item() == 3
        yield weights

    same_both_ways(scenario)


def test_a_gradient_that_no_scale_can_save_shows(place):
    net = linear(place, opt.SGD(), lambda y, _: (y * 0).sum().sqrt())
    with pytest.raises(ValueError, match="became nan"):
        net.fit(np.ones((20, 2), "float32"), np.zeros(20), batch_size=1, verbose=False)
