"""Stopping within an epoch: the steps taken are kept, and the run ends with the same bits."""

import json
import os
import signal
import time

import numpy as np
import pytest
import safetensors
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_equal
from processes import run_python

import cysinga as cs
from cysinga import callback, data, layer, loss, metric, opt, tensor
from cysinga._model import trainer
from cysinga._utils import signals

X = np.random.default_rng(0).normal(size=(22, 1, 4, 4)).astype(np.float32)
Y = np.arange(22) % 3


@pytest.fixture(autouse=True)
def _ctrl_c_is_not_ignored():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


class At(callback.Callback):
    def __init__(self, step=None, action=lambda: signal.raise_signal(signal.SIGINT)):
        self.step, self.action, self.taken = step, action, []

    def on_batch_end(self, model, loss):
        self.taken.append(model.optimizer.steps)
        if model.optimizer.steps == self.step:
            self.action()


class Jittered:
    def __iter__(self):
        for rows in np.array_split(np.random.permutation(22), 5):
            yield X[rows] + np.random.normal() + tensor.rand(()).item(), Y[rows]


SOURCES = {
    "arrays": lambda: (X, Y),
    "batches": lambda: (data.Batches(X, Y, 5, pad_crop=1, flip=True),),
    "iterable": lambda: (Jittered(),),
}


def fit(watcher, source="arrays", seed=0, epochs=3, use_graph=None, **options):
    cs.seed(seed), np.random.seed(seed)
    layers = [layer.Conv2d(2, 3), layer.BatchNorm2d(), layer.Dropout(0.3), layer.Flatten()]
    net = cs.FeedForwardNet([*layers, layer.Linear(3)])
    net.use_graph = use_graph
    metrics = {"plain": metric.Accuracy(), "summed": metric.Accuracy(ignore_index=2)}
    net.compile(opt.Adam(lr=opt.Cosine(0.05, steps=15)), loss.SoftmaxCrossEntropy(), metrics)
    options |= {"epochs": epochs, "batch_size": 5, "validation": (X, Y), "verbose": False}
    history = net.fit(*SOURCES[source](), callbacks=[callback.KeepBest(), watcher], **options)
    weights = {name: tensor.to_numpy(value) for name, value in net.state_dict().items()}
    return weights, [record | {"seconds": 0} for record in history]


@settings(max_examples=25, suppress_health_check=list(HealthCheck))
@given(
    stops=st.sets(st.integers(1, 15), min_size=1, max_size=3),
    source=st.sampled_from(list(SOURCES)),
    use_graph=st.sampled_from([None, False]),
)
def test_stops_at_any_steps_give_the_unbroken_run(stops, source, use_graph, tmp_path_factory):
    options = {"source": source, "use_graph": use_graph}
    expected, taken = fit(At(), **options), []
    options |= {"checkpoint": tmp_path_factory.mktemp("run") / "checkpoint", "resume": True}
    for seed, step in enumerate(sorted(stops)):
        with pytest.raises(KeyboardInterrupt):
            fit(watcher := At(step), seed=seed, **options)
        taken += watcher.taken
    assert_equal(fit(watcher := At(), seed=9, **options), expected)
    assert taken + watcher.taken == list(range(1, 16))


def test_a_long_epoch_is_saved_as_it_goes(tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "_SECONDS_BETWEEN_SAVES", 0)
    options = {"checkpoint": tmp_path / "run", "resume": True}
    with pytest.raises(ZeroDivisionError):
        fit(At(9, lambda: 1 / 0), **options)
    with safetensors.safe_open(tmp_path / "run", "numpy") as file:  # older readers refuse it
        assert json.loads(file.metadata()["cysinga"])["format_version"] == 3
    assert cs.load(tmp_path / "run").predict(X).shape == (22, 3)
    with pytest.raises(ValueError, match="1 epochs and part of the next, more than the 1"):
        fit(At(), epochs=1, **options)
    assert_equal(fit(watcher := At(), **options), fit(At()))
    assert watcher.taken[0] == 9


def test_a_second_signal_does_not_wait(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        fit(At(2, lambda: [At().action() for _ in "12"]), checkpoint=tmp_path / "run")
    assert not os.listdir(tmp_path)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_programs_own_handler_runs_after_the_save_and_may_carry_on(tmp_path):
    found = []
    signal.signal(signal.SIGINT, lambda *_: found.append(os.listdir(tmp_path)))
    assert_equal(fit(At(2), checkpoint=tmp_path / "run"), fit(At()))
    assert found == [["run"]]


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
@pytest.mark.posix
def test_a_request_to_end_is_obeyed_after_the_save_and_at_once_in_a_worker(name, tmp_path):
    code = f"""
        import os, signal, numpy as np, cysinga as cs
        class Stop(cs.callback.Callback):
            def on_batch_end(self, model, loss):
                print(model.optimizer.steps, flush=True)
                if model.optimizer.steps == 2:
                    if not os.fork():
                        signal.raise_signal(signal.{name})
                        os._exit(0)
                    assert os.wait()[1] == signal.{name}
                    signal.raise_signal(signal.{name})
        signal.signal(signal.{name}, signal.SIG_DFL)
        net = cs.FeedForwardNet([cs.layer.Linear(4)]).compile(cs.opt.SGD(), cs.loss.MSE())
        x, path = np.eye(4, dtype="f"), {str(tmp_path / "run")!r}
        net.fit(x, x, batch_size=1, callbacks=Stop(), checkpoint=path, resume=True, verbose=False)
    """
    runs = [run_python(code) for _ in range(2)]
    assert [(it.returncode, it.stdout.split()) for it in runs] == [
        (-getattr(signal, name), ["1", "2"]),
        (0, ["3", "4"]),
    ]


@pytest.mark.parametrize("workers", ["hang", "fail"])
def test_a_signal_that_ends_the_workers_still_saves(workers, tmp_path, monkeypatch):
    def batches():
        yield from [(X, Y)] * 2
        signal.raise_signal(signal.SIGINT)
        if workers == "fail":
            raise BrokenPipeError
        time.sleep(60)

    monkeypatch.setattr(signals, "_PATIENCE", 0.05)
    monkeypatch.setitem(SOURCES, "workers", lambda: (batches(),))
    with pytest.raises(KeyboardInterrupt):
        fit(At(), "workers", epochs=1, checkpoint=tmp_path / "run")
    with pytest.raises(ValueError, match="0 epochs and part of the next"):
        fit(At(), "workers", epochs=0, checkpoint=tmp_path / "run", resume=True)
