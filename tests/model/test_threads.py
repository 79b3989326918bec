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
