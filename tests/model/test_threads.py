"""Threads that share a model or a layer each get the mode that they asked for."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cysinga as cs
from cysinga import layer, loss, opt, tensor

X = np.ones((2, 3), np.float32)


class Mode(layer.Layer):
    def forward(self, x):
        return x * float(self.training)


def during_predict(model, action):
    """What `action` gives if it starts between two batches, and what is predicted."""
    with ThreadPoolExecutor(1) as pool:
        started = []

        def batches():
            yield X
            started.append(pool.submit(action))
            threading.Event().wait(0.1)
            yield X

        predicted = model.predict(batches())
    return started[0].result(), predicted


def test_a_plain_call_waits_for_its_mode():
    net = cs.FeedForwardNet([Mode()])
    called, predicted = during_predict(net, lambda: net(tensor.ones(1)).item())
    assert (called, predicted.max()) == (1, 0)


def test_a_model_trains_while_another_with_its_layer_predicts():
    shared = Mode()
    student = cs.FeedForwardNet([layer.Linear(3), shared])
    student.compile(opt.SGD(), loss.MSE(), lambda y, _: y.abs().max())
    (_, largest), predicted = during_predict(
        cs.FeedForwardNet([shared]), lambda: student.train_on_batch(X, X)
    )
    assert largest.item() > predicted.max() == 0


@pytest.mark.parametrize("is_shared", [False, True])
def test_models_that_agree_on_the_mode_do_not_wait(is_shared):
    part = Mode().eval()
    first, second = cs.FeedForwardNet([part]), cs.FeedForwardNet([part if is_shared else Mode()])
    with ThreadPoolExecutor(1) as pool:
        made = (pool.submit(second.predict, X).result(30) for _ in range(2))
        assert first.predict(made).shape == (4, 3)


def test_forward_may_hand_a_part_to_another_thread():
    class Parallel(cs.Model):
        def __init__(self):
            super().__init__()
            self.part = cs.FeedForwardNet([Mode()])

        def forward(self, x):
            return pool.submit(self.part, x).result(30)

    with ThreadPoolExecutor(1) as pool:
        assert Parallel().predict(X).max() == 0


class Generated:
    shape, dtype = (8, 3), np.float32

    def __init__(self, model):
        self.model, self.seen = model, []

    def __len__(self):
        return 8

    def __getitem__(self, rows):
        self.seen.append(self.model.predict(X).max())
        return np.ones(self.shape, np.float32)[rows]


@pytest.mark.parametrize("is_whole", [False, True])
def test_a_lazy_source_may_predict_with_the_model_that_it_feeds(is_whole):
    part = cs.FeedForwardNet([Mode()])
    net = cs.FeedForwardNet([layer.Linear(3, 3), part])
    net.compile(opt.SGD(), loss.MSE(), {"mode": lambda y, _: (y != 0).as_type("float32").max()})
    source, y = Generated(net if is_whole else part), np.ones((8, 3), np.float32)
    for record in net.fit(
        source, y, epochs=20, batch_size=2, validation=(source, y), verbose=False
    ):
        assert (record["mode"], record["val_mode"]) == (1, 0)
    assert set(source.seen) == {0}


@pytest.mark.parametrize("training", [False, True])
def test_forward_may_have_its_members_predict_in_a_pool(training):
    class Ensemble(cs.Model):
        def __init__(self):
            super().__init__()
            self.members, self.out = [cs.FeedForwardNet([Mode()]) for _ in "ab"], layer.Linear(3)

        def forward(self, x):
            seen.extend(pool.map(lambda member: member.predict(X).max(), self.members, timeout=30))
            return self.out(x)

    seen, net = [], Ensemble().compile(opt.SGD(), loss.MSE())
    with ThreadPoolExecutor(2) as pool:
        net.train_on_batch(X, X) if training else net.predict(X)
    assert set(seen) == {0}
    assert all(member.training for member in net.members)


def test_a_callback_may_call_the_model_on_another_thread():
    class Look(cs.callback.Callback):
        def on_batch_end(self, model, loss):
            shapes.append(pool.submit(model, tensor.from_numpy(X)).result(30).shape)

    shapes, net = [], cs.FeedForwardNet([layer.Linear(3)]).compile(opt.SGD(), loss.MSE()).eval()
    with ThreadPoolExecutor(1) as pool:
        net.fit(X, X, callbacks=Look(), verbose=False)
    assert (shapes, net.training) == ([(2, 3)], False)
