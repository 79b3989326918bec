import sys
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose

import cysinga as cs
from cysinga import data, layer, loss, metric, opt


def weights_after(criterion, x, y, **options):
    cs.seed(0)
    net = cs.FeedForwardNet([layer.Linear(3)]).compile(opt.SGD(lr=0.3), criterion)
    history = net.fit(x, y, epochs=3, batch_size=100, verbose=False, **options)
    return np.append(net[0].weight.detach(), history[-1]["loss"])


@pytest.mark.parametrize(
    ("criterion", "shape"),
    [
        (loss.SoftmaxCrossEntropy(label_smoothing=0.1), ()),
        (loss.SoftmaxCrossEntropy(axis=-1), (5,)),
        (loss.MSE(), (3,)),
        (loss.BinaryCrossEntropyWithLogits(), (3,)),
        (lambda x, y: (x - y).abs().sum(1), (3,)),
    ],
)
def test_a_weight_counts_as_repeats(rng, criterion, shape):
    x, counts = rng.normal(size=(12, *shape[: shape == (5,)], 4)), rng.integers(0, 4, 12)
    y = rng.random((12, 3)) if shape == (3,) else rng.integers(0, 3, (12, *shape))
    expected = weights_after(criterion, x.repeat(counts, 0), y.repeat(counts, 0))
    assert_allclose(weights_after(criterion, x, y, sample_weight=counts * 7.5), expected, atol=1e-5)


def test_equal_weights_change_nothing_beside_the_losss_own(rng):
    criterion = loss.SoftmaxCrossEntropy(weight=[1, 2, 5], ignore_index=1)
    x, y = rng.normal(size=(12, 4)), rng.integers(0, 3, 12)
    expected = weights_after(criterion, x, y)
    assert_allclose(weights_after(criterion, x, y, sample_weight=[3] * 12), expected, atol=1e-5)


@pytest.mark.parametrize("given", ["balanced", [1, 2, 6], {1: 2, 2: 6}])
def test_class_weights(rng, given):
    x, y, criterion = (
        rng.normal(size=(10, 4)),
        np.repeat([0, 1, 2], [6, 3, 1]),
        loss.SoftmaxCrossEntropy(),
    )
    expected = weights_after(loss.SoftmaxCrossEntropy(weight=[1, 2, 6]), x, y)
    assert_allclose(weights_after(criterion, x, y, class_weight=given), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sample_weight": [1, 2]}, r"shape \(4,\)"),
        ({"sample_weight": [1, -1, 1, 1]}, "not negative"),
        ({"sample_weight": [0] * 4}, "not all zero"),
        ({"class_weight": "even"}, "'balanced'"),
        ({"class_weight": {"cat": 2}}, "'cat', which is not among"),
    ],
)
def test_bad_weights(options, message):
    with pytest.raises(ValueError, match=message):
        weights_after(loss.SoftmaxCrossEntropy(), np.ones((4, 2)), np.arange(4) % 3, **options)


def passing_through(criterion):
    return cs.FeedForwardNet([layer.Identity()]).compile(None, criterion)


@pytest.mark.parametrize("classes", [2, 4])
def test_a_report_agrees_with_scikit_learn(rng, classes):
    metrics = pytest.importorskip("sklearn.metrics")
    y = rng.integers(0, classes, 300)
    scores = np.round(rng.normal(size=(300, classes)) + np.eye(classes)[y])  # with ties
    report = passing_through(loss.SoftmaxCrossEntropy()).report(scores, y)
    powers = np.exp(scores - scores.max(1, keepdims=True))
    probs = powers / powers.sum(1, keepdims=True)
    found = [
        [it[name] for it in report.classes.values()]
        for name in ("precision", "recall", "f1", "support")
    ]
    assert_allclose(found, metrics.precision_recall_fscore_support(y, scores.argmax(1)))
    assert report.scores["roc_auc"] == pytest.approx(
        metrics.roc_auc_score(np.eye(classes)[y], probs)
    )
    guess = np.full(300, np.bincount(y).argmax())
    expected = [metrics.accuracy_score(y, guess), metrics.f1_score(y, guess, average="macro"), 0.5]
    assert_allclose(list(report.baseline.values()), expected)


def test_a_class_that_is_never_predicted_is_warned_of():
    net = passing_through(loss.BinaryCrossEntropyWithLogits())
    net.class_names = ["fine", "<fraud>"]
    with pytest.warns(data.DataWarning, match='never predicts .<fraud>.*class_weight="balanced"'):
        report = net.report(np.float32([[-3], [-2], [-1]]), np.float32([[0], [0], [1]]))
    assert report.scores == pytest.approx({"accuracy": 2 / 3, "macro_f1": 0.4, "roc_auc": 1})
    assert "<td>&lt;fraud&gt;</td><td>-</td><td>0.0000</td>" in report._repr_html_()


def test_a_notebook_shows_a_bar_a_history_and_a_model(monkeypatch, capsys):
    pytest.importorskip("tqdm.auto")
    monkeypatch.setitem(
        sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: SimpleNamespace(kernel=1))
    )
    net = cs.FeedForwardNet([layer.Linear(2)]).compile(opt.SGD(), loss.MSE(), metric.MAE())
    assert net._repr_html_() is None  # its sizes are not known yet
    history = net.fit(np.ones((8, 2), np.float32), np.ones((8, 2), np.float32), epochs=100)
    assert "epoch 1/100:" in capsys.readouterr().err
    assert "<th>mae</th>" in history._repr_html_()
    assert "<td>100</td>" in history._repr_html_()
    assert "FeedForwardNet: 6 parameters" in net._repr_html_()
