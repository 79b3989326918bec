"""Callbacks, the history's plot, and summary."""

import json
import sys

import numpy as np
import pytest
from numpy.testing import assert_equal

import cysinga as cs
from cysinga import callback, layer, loss, metric, opt


class Scripted(callback.Callback):
    """Adds a score to each record, and notes the weights that it goes with."""

    def __init__(self, scores):
        self.scores, self.weights = scores, []

    def on_epoch_end(self, model, history):
        history[-1]["score"] = self.scores[len(history) - 1]
        self.weights.append(np.array(model[0].weight))


@pytest.fixture
def linear_net():
    linear_net = cs.FeedForwardNet([layer.Linear(3)])
    return linear_net.compile(opt.SGD(lr=0.1), loss.SoftmaxCrossEntropy(), metric.Accuracy())


@pytest.fixture
def problem(rng):
    return rng.normal(size=(20, 4)), rng.integers(0, 3, 20)


def test_the_order_of_calls(linear_net, problem):
    calls = []

    class Spy(callback.Callback):
        def on_fit_start(self, model):
            calls.append("start")

        def on_batch_end(self, model, loss):
            calls.append(loss.item())

        def on_epoch_end(self, model, history):
            calls.append("epoch")
            model.optimizer.lr /= 2
            return len(history) == 2

        def on_fit_end(self, model, history):
            calls.append("end")

    history = linear_net.fit(*problem, epochs=5, batch_size=10, callbacks=[Spy()])
    assert [calls[place] for place in (0, 3, 6, 7)] == ["start", "epoch", "epoch", "end"]
    assert [r["loss"] for r in history] == [sum(calls[1:3]) / 2, sum(calls[4:6]) / 2]
    assert [r["lr"] for r in history] == [0.1, 0.05]
    assert json.loads(json.dumps(history)) == history


@pytest.mark.parametrize(
    ("scores", "mode", "min_delta", "epochs", "best"),
    [
        ([5, 3, 4, 2, 2, 6, 0], "min", 0, 6, 4),
        ([1, 3, 2, 2, 9, 9, 9], "max", 0, 4, 2),
        ([5, 4.9, 4.8, 0, 0, 0, 0], "min", 0.5, 3, 3),
        ([np.nan, 1, np.nan, np.nan, 0, 0, 0], "min", 0, 4, 2),
    ],
)
def test_early_stopping_and_keeping_the_best(
    scores, mode, min_delta, epochs, best, linear_net, problem
):
    stop = callback.EarlyStopping("score", patience=2, min_delta=min_delta, mode=mode)
    keep = callback.KeepBest("score", mode=mode)
    for earlier in (0, epochs):  # a callback starts afresh in each fit
        script = Scripted(scores)
        assert len(linear_net.fit(*problem, epochs=7, callbacks=[script, stop, keep])) == epochs
        assert (keep.best, keep.best_epoch) == (scores[best - 1], earlier + best)
        assert_equal(np.asarray(linear_net[0].weight), script.weights[best - 1])


def test_what_to_monitor(linear_net, problem):
    names = ("val_loss", "val_top5_accuracy", "rmse", "val_r2")
    assert [callback.KeepBest(name).mode for name in names] == ["min", "max", "min", "max"]
    with pytest.raises(ValueError, match="mode='min' or 'max'"):
        callback.KeepBest("score")
    with pytest.raises(ValueError, match="need validation data"):
        linear_net.fit(*problem, callbacks=callback.EarlyStopping())
    with pytest.raises(TypeError, match="instance of callback"):
        linear_net.fit(*problem, callbacks=[callback.EarlyStopping])


def test_the_history_plots_itself(linear_net, problem, tmp_path, monkeypatch):
    history = linear_net.fit(*problem, epochs=3, validation=0.25)
    losses, accuracies, rates = history.plot(tmp_path / "curves.png").axes
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert [list(line.get_ydata()) for line in losses.lines] == [
        [record[name] for record in history] for name in ("loss", "val_loss")
    ]
    assert (accuracies.get_title(), list(rates.lines[0].get_xdata())) == ("accuracy", [1, 2, 3])
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(ImportError, match=r'pip install "cysinga\[plot\]"'):
        history.plot()


def test_summary(capsys):
    tied = layer.Linear(8, 8)
    body = cs.FeedForwardNet([layer.Conv2d(2, 3), layer.BatchNorm2d()], name="body").freeze()
    linear_net = cs.FeedForwardNet([body, layer.Flatten(), tied, tied])
    with pytest.raises(ValueError, match=r"summary: .* not known yet"):
        linear_net.summary()
    linear_net.summary((None, 1, 4, 4))
    assert capsys.readouterr().out.splitlines() == [
        "layer   type                 output        weights            parameters",
        "body.0  Conv2d, frozen       (1, 2, 2, 2)  (2, 1, 3, 3) (2,)          20",
        "body.1  BatchNorm2d, frozen  (1, 2, 2, 2)  (2,) (2,)                   4",
        "1       Flatten              (1, 8)                                    0",
        "2       Linear               (1, 8)        (8, 8) (8,)                72",
        "3       Linear               (1, 8)        (8, 8) (8,)            shared",
        "96 parameters, 72 trainable, 408 bytes",
    ]
    linear_net.summary()
    assert "output" not in capsys.readouterr().out
    assert "forward" not in vars(tied)


def calling(hook, action):
    return type("Mine", (callback.Callback,), {hook: lambda _, model, __: action(model)})()


def test_a_callback_that_leaves_evaluation_mode_on_does_not_end_training_mode(net, fit):
    fit(net.eval(), callbacks=calling("on_batch_end", lambda model: model.eval()))
    assert net[1].num_batches_tracked.item() == 3
    assert not net.training


def test_a_callback_cannot_replace_the_optimizer(net, fit):
    swap = calling("on_epoch_end", lambda model: setattr(model, "optimizer", opt.SGD()))
    with pytest.raises(ValueError, match="cannot compile the model or replace"):
        fit(net, epochs=2, callbacks=swap)


def test_only_true_stops_training(net, fit):
    assert len(fit(net, epochs=2, callbacks=calling("on_epoch_end", lambda _: np.True_))) == 1
    assert len(fit(net, epochs=2, callbacks=None)) == 2
    with pytest.raises(TypeError, match="must return True to stop"):
        fit(net, epochs=2, callbacks=calling("on_epoch_end", lambda _: {"loss": 1}))


@pytest.mark.parametrize("hook", ["on_train_begin", "on_epoch_start", "on_train_batch_end"])
def test_a_hook_that_would_never_be_called(hook):
    with pytest.raises(TypeError, match=f"never call {hook}; it calls on_fit_start"):
        calling(hook, print)
