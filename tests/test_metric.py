"""The metrics, of one batch and of a whole set."""

import numpy as np
import pytest

import cysinga as cs
from cysinga import loss, metric, tensor
from cysinga._model.objective import Objective, Totals
from cysinga.tensor import from_numpy


def passing_through(criterion, metrics):
    return cs.FeedForwardNet([]).compile(None, criterion, metrics)


@pytest.mark.parametrize("top_k", [1, 3])
def test_accuracy(top_k, rng):
    scores, labels = rng.normal(size=(70, 6)), rng.integers(0, 6, 70)
    expected = (np.argsort(-scores)[:, :top_k] == labels[:, None]).any(1).mean()
    for targets in (labels, np.eye(6)[labels]):
        found = metric.Accuracy(top_k)(from_numpy(scores), from_numpy(targets))
        assert found.item() == pytest.approx(expected, rel=1e-12)


def test_accuracy_is_not_flattered():
    labels = from_numpy(np.arange(4))
    assert metric.Accuracy()(tensor.full((4, 4), np.nan), labels).item() == 0
    assert metric.Accuracy()(tensor.zeros((4, 4)), labels).item() <= 0.25
    with pytest.raises(ValueError, match="two classes"):
        metric.Accuracy()(tensor.zeros((4, 1)), labels * 0)


def test_binary_accuracy():
    outputs, targets = from_numpy([-2, 0.3, 0.7, np.nan, np.nan]), from_numpy([0, 0, 1, 0, 1])
    assert metric.BinaryAccuracy()(outputs, targets).item() == 0.4
    assert metric.BinaryAccuracy(0.5)(outputs, targets).item() == 0.6


@pytest.mark.parametrize("shape", [(23,), (23, 3)])
def test_regression_reports_are_those_of_the_whole_set(shape, rng):
    t = np.sort(rng.normal(50, 3, shape), axis=0)
    x = t + rng.normal(size=shape)
    net = passing_through(loss.Huber(100), [metric.MAE(), metric.RMSE(), metric.R2()])
    expected = {
        "loss": ((x - t) ** 2).mean() / 2,
        "mae": abs(x - t).mean(),
        "rmse": np.sqrt(((x - t) ** 2).mean()),
        "r2": np.mean(1 - ((x - t) ** 2).mean(0) / t.var(0)),
    }
    for size in (1, 10, 100):
        assert net.evaluate(x, t, batch_size=size) == pytest.approx(expected, rel=1e-10)


def test_r2_of_constant_targets_and_of_nan():
    targets = tensor.full((7,), 0.1)
    assert metric.R2()(targets, targets).item() == 1
    assert metric.R2()(targets + 1, targets).item() == 0
    assert np.isnan(metric.R2()(targets * np.nan, targets).item())


def test_r2_needs_outputs_of_one_shape():
    objective = Objective(loss.MSE(), metric.R2())
    totals = Totals(objective)
    totals.add(objective.compute(tensor.ones((2, 3)), tensor.ones((2, 3))), 2)
    with pytest.raises(ValueError, match="r2 needs outputs of one shape"):
        totals.add(objective.compute(tensor.ones((2, 1)), tensor.ones((2, 1))), 2)


def test_a_subclass_with_its_own_call_is_called():
    class Doubled(metric.RMSE):
        def __call__(self, outputs, targets):
            return 2 * super().__call__(outputs, targets)

    assert passing_through(loss.MSE(), Doubled()).evaluate(np.ones(4), np.zeros(4))["rmse"] == 2


@pytest.mark.parametrize("batch_size", [1, 7, 100])
def test_r2_does_not_depend_on_where_zero_is(batch_size, rng):
    targets = np.sort(rng.normal(size=(50, 2)), 0)
    outputs = targets + rng.normal(0, 0.5, (50, 2))
    expected = 1 - np.mean(np.mean((outputs - targets) ** 2, 0) / targets.var(0))
    net = cs.FeedForwardNet([cs.layer.ReLU()]).compile(None, cs.loss.MSE(), metric.R2())
    found = net.evaluate(outputs + 1e10, targets + 1e10, batch_size=batch_size)
    assert found["r2"] == pytest.approx(expected, abs=1e-5)
