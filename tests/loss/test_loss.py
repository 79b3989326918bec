"""The losses, and the checks and sums that the metrics have from them."""

import copy
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose
from replaying import operations, same_both_ways

import cysinga as cs
from cysinga import autograd, functional, layer, loss, metric, opt, tensor
from cysinga._model.objective import Objective, Totals
from cysinga.tensor import from_numpy


def softmax(x):
    return np.exp(x) / np.exp(x).sum(1, keepdims=True)


@pytest.mark.parametrize(
    ("kind", "value", "gradient"),
    [
        (loss.MSE, lambda x, t: ((x - t) ** 2).mean(1), lambda x, t: 2 * (x - t) / 4),
        (loss.SquaredError, lambda x, t: ((x - t) ** 2).sum(1) / 2, lambda x, t: x - t),
        (loss.CrossEntropy, lambda x, t: -(t * np.log(x)).sum(1), lambda x, t: -t / x),
        (
            loss.SoftmaxCrossEntropy,
            lambda x, t: -(t * np.log(softmax(x))).sum(1),
            lambda x, t: softmax(x) - t,
        ),
    ],
)
def test_values_and_gradients(kind, value, gradient, rng):
    values, targets = softmax(rng.normal(size=(5, 4))), softmax(rng.normal(size=(5, 4)))
    x, upstream = from_numpy(values.astype(np.float32), requires_grad=True), rng.normal(size=5)
    each = kind(reduction="none")(x, from_numpy(targets))
    each.backward(from_numpy(upstream.astype(np.float32)))
    assert_allclose(each, value(values, targets), rtol=1e-5)
    assert_allclose(x.grad, gradient(values, targets) * upstream[:, None], rtol=1e-4, atol=1e-6)
    mean = kind()(x, from_numpy(targets))
    assert (mean.shape, mean.dtype) == ((), np.float32)
    assert mean.item() == pytest.approx(value(values, targets).mean(), rel=1e-5)


@pytest.mark.parametrize("target", [[[1.0, 0.0]], [[1, 0]], [0]])
@pytest.mark.parametrize(
    "route",
    [loss.SoftmaxCrossEntropy(), lambda x, t: loss.CrossEntropy()(functional.softmax(x), t)],
)
def test_both_routes_to_cross_entropy_agree(route, target):
    logits = tensor.Tensor((1, 2), requires_grad=True)
    value = route(logits, from_numpy(np.array(target)))
    value.backward()
    assert value.item() == pytest.approx(np.log(2))
    assert_allclose(logits.grad, [[-0.5, 0.5]], rtol=1e-6)


def test_cross_entropy_at_zero_and_below():
    x = from_numpy(np.float32([[1, 0], [1, 0], [2, -1]]))
    each = np.asarray(loss.CrossEntropy(reduction="none")(x, from_numpy(np.array([0, 1, 0]))))
    assert_allclose(each, [0, -np.log(2.0**-126), np.nan], rtol=1e-6)


def test_squared_errors_of_images_vectors_and_bytes():
    assert loss.MSE()(tensor.ones((2, 3, 4)), tensor.zeros((2, 3, 4))).item() == 1
    assert loss.SquaredError()(tensor.ones((2, 3, 4)), tensor.zeros((2, 3, 4))).item() == 6
    assert loss.MSE()(from_numpy(np.uint8([0, 0])), from_numpy(np.uint8([200, 0]))).item() == 20000


@pytest.mark.parametrize(
    "kind",
    [
        *(getattr(loss, name) for name in loss.__all__),
        metric.MAE,
        metric.RMSE,
        metric.R2,
        metric.BinaryAccuracy,
    ],
)
@pytest.mark.parametrize(("left", "right"), [((2, 3), (2, 4)), ((8,), (8, 1)), ((4, 3), (1, 3))])
def test_a_loss_never_broadcasts(kind, left, right):
    with pytest.raises(ValueError, match=kind.__name__) as caught:
        kind()(tensor.ones(left), tensor.ones(right))
    assert str(left) in str(caught.value)
    assert str(right) in str(caught.value)


@pytest.mark.parametrize("kind", [loss.SoftmaxCrossEntropy, loss.CrossEntropy, metric.Accuracy])
def test_bad_labels(kind):
    scores = tensor.ones((2, 10))
    for label in (10, -1):
        with pytest.raises((ValueError, IndexError), match=f"label.*{label}"):
            kind()(scores, from_numpy(np.array([0, label])))
    with pytest.raises((TypeError, ValueError)):
        kind()(scores, from_numpy(np.array([0, 1.5])))
    with pytest.raises(ValueError, match=r"\(3,\)"):
        kind()(scores, from_numpy(np.array([0, 1, 2])))


def log_sigmoid(x):
    return -np.logaddexp(-x, 0)


@pytest.mark.parametrize(
    ("criterion", "each"),
    [
        (lambda **how: loss.L1(**how), lambda x, t: abs(x - t)),
        (
            lambda **how: loss.Huber(0.5, **how),
            lambda x, t: np.where(abs(x - t) < 0.5, (x - t) ** 2 / 2, (abs(x - t) - 0.25) / 2),
        ),
        (
            lambda **how: loss.BinaryCrossEntropyWithLogits(pos_weight=[1, 2, 0.5], **how),
            lambda x, t: -t * [1, 2, 0.5] * log_sigmoid(x) - (1 - t) * log_sigmoid(-x),
        ),
    ],
)
def test_losses_of_elements(criterion, each, rng):
    values, targets = rng.normal(size=(5, 2, 3)), rng.uniform(size=(5, 2, 3))
    x, t = from_numpy(values, requires_grad=True), from_numpy(targets)
    assert_allclose(criterion(reduction="none")(x, t), each(values, targets).mean((1, 2)))
    assert_allclose(criterion()(x, t), each(values, targets).mean())
    autograd.gradcheck(lambda x: criterion(reduction="none")(x, t), [x])


def test_binary_cross_entropy_of_extreme_logits_and_of_wrong_targets():
    logits, criterion = from_numpy(np.float32([1e4, -1e4, 1e4])), loss.BinaryCrossEntropyWithLogits
    assert criterion(reduction="none")(logits, from_numpy([1, 0, 0])).tolist() == [0, 0, 1e4]
    for kind in (criterion, metric.BinaryAccuracy):
        with pytest.raises(ValueError, match="from 0 to 1, unlike 2 of these"):
            kind()(logits, from_numpy([-1, 1, 255]))
    with pytest.raises(ValueError, match=r"pos_weight of shape \(3,\)"):
        criterion(pos_weight=[1, 2, 3])(logits, from_numpy([1, 0, 0]))


def entropy(logits, labels, weight=(1, 1, 1, 1), ignore_index=None, label_smoothing=0):
    """The weighted mean, for classes along the last axis."""
    kept = labels != ignore_index
    logs, labels, weight = np.log(softmax(logits[kept])), labels[kept], np.array(weight)
    targets = np.eye(4)[labels] * (1 - label_smoothing) + label_smoothing / 4
    return -(targets * weight * logs).sum() / weight[labels].sum()


SETTINGS = [
    {},
    {"weight": [0.2, 5, 0, 1]},
    {"ignore_index": 1},
    {"label_smoothing": 0.3},
    {"weight": [0.2, 5, 0, 1], "ignore_index": 3, "label_smoothing": 0.1},
]


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@pytest.mark.parametrize("positions", [(9,), (3, 5), (2, 3, 5)])
@pytest.mark.parametrize("axis", [1, -1])
def test_weights_smoothing_and_positions(settings, positions, axis, rng):
    values, labels = rng.normal(size=(*positions, 4)), rng.integers(0, 4, positions)
    x, t = from_numpy(np.moveaxis(values, -1, axis), requires_grad=True), from_numpy(labels)
    for route in (
        lambda x: loss.SoftmaxCrossEntropy(**settings)(x, t),
        lambda x: loss.CrossEntropy(**settings)(functional.softmax(x, axis), t),
        lambda x: functional.softmax_cross_entropy(x, labels, **settings),
    ):
        assert route(x).item() == pytest.approx(entropy(values, labels, **settings), rel=1e-12)
        autograd.gradcheck(route, [x])
    assert loss.SoftmaxCrossEntropy(reduction="none", **settings)(x, t).shape == positions


@pytest.mark.parametrize("kind", [loss.SoftmaxCrossEntropy, loss.CrossEntropy, metric.Accuracy])
def test_the_class_axis_is_never_guessed(kind, rng):
    scores, labels = from_numpy(rng.uniform(size=(2, 4, 4))), tensor.randint(0, 4, (2, 4))
    for targets in (labels, scores):
        with pytest.raises(ValueError, match=r"which axis.*axis=1.*axis=-1"):
            kind()(scores, targets)
    assert kind(axis=1)(scores, labels).item() == kind(axis=-1)(scores.mT, labels).item()
    with pytest.raises(ValueError, match=r"\(2, 4\) do not match .* \(2, 4, 3\)"):
        kind(axis=1)(scores[..., :3], labels)
    with pytest.raises(ValueError, match="axis 0 is the batch"):
        kind(axis=0)(scores, labels)


@pytest.mark.parametrize("settings", SETTINGS[1:], ids=str)
@pytest.mark.parametrize("label", [4, -1, -100])
def test_other_labels_out_of_range_stay_errors(settings, label):
    with pytest.raises(ValueError, match=f"label {label} is not a class from 0 to 3"):
        loss.SoftmaxCrossEntropy(**settings)(tensor.ones((2, 4)), from_numpy([0, label]))


def test_a_batch_of_ignored_labels_teaches_nothing():
    logits = tensor.randn((3, 4), requires_grad=True)
    value = loss.SoftmaxCrossEntropy(ignore_index=-1)(logits, tensor.full((3,), -1))
    value.backward()
    assert value.item() == 0
    assert not logits.grad.any()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: loss.SoftmaxCrossEntropy(weight=[1, -1]), ValueError, "not negative"),
        (lambda: loss.SoftmaxCrossEntropy(weight="balanced"), TypeError, "must be numbers"),
        (lambda: loss.SoftmaxCrossEntropy(label_smoothing=2), ValueError, "from 0 to 1"),
        (lambda: loss.SoftmaxCrossEntropy(ignore_index=True), TypeError, "an integer"),
        (lambda: loss.Huber(0), ValueError, "delta must be above 0"),
        (
            lambda: loss.SoftmaxCrossEntropy(weight=[1, 2])(tensor.ones((1, 3)), from_numpy([0])),
            ValueError,
            "does not match 3 classes",
        ),
        (
            lambda: loss.CrossEntropy(ignore_index=0)(tensor.ones((1, 3)), tensor.ones((1, 3))),
            ValueError,
            "needs class indices",
        ),
    ],
)
def test_bad_settings(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_the_plain_loss_is_one_kernel_and_a_mean():
    logits, labels = tensor.randn((8, 5)), tensor.randint(0, 5, 8)
    for criterion in (loss.SoftmaxCrossEntropy(), functional.softmax_cross_entropy):
        assert operations(partial(criterion, logits, labels)) == {"softmax_cross_entropy", "sum"}


def passing_through(criterion, metrics):
    return cs.FeedForwardNet([]).compile(None, criterion, metrics)


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@pytest.mark.parametrize("positions", [(23,), (23, 3)])
def test_class_reports_do_not_depend_on_the_batch_size(settings, positions, rng):
    scores, labels = rng.normal(size=(*positions, 4)), rng.integers(0, 4, positions)
    labels[:2], labels[2:4], labels[4:6] = 1, 2, 3  # batches of 2 in which nothing counts
    ignored = settings.get("ignore_index")
    net = passing_through(
        loss.SoftmaxCrossEntropy(**settings), metric.Accuracy(ignore_index=ignored)
    )
    expected = {
        "loss": entropy(scores, labels, **settings),
        "accuracy": (scores.argmax(-1) == labels)[labels != ignored].mean(),
    }
    for size in (2, 10, 100):
        assert net.evaluate(scores, labels, batch_size=size) == pytest.approx(expected, rel=1e-12)


def test_a_function_can_give_its_own_weight(rng):
    def masked_error(x, t):
        known = t > 0
        return (abs(x - t) * known).sum() / known.sum(), known.sum()

    x, t = rng.normal(size=(2, 11))
    found = passing_through(masked_error, None).evaluate(x, t, batch_size=2)
    assert found["loss"] == pytest.approx(abs(x - t)[t > 0].mean())


def test_totals_of_several_processes_add_up(rng):
    x, t = from_numpy(rng.normal(size=(9, 4))), tensor.randint(0, 4, 9)
    objective = Objective(loss.SoftmaxCrossEntropy(weight=[1, 2, 3, 4]), metric.Accuracy())
    ranks = [Totals(objective) for _ in range(3)]  # the last gets no batch
    for totals, part in zip(ranks, (slice(0, 2), slice(2, 9)), strict=False):
        means = objective.compute(x[part], t[part])
        totals.add(means, len(x[part]))
        assert objective.loss_weight(means, len(x[part])).item() == (t[part] + 1).sum().item()
    pooled = ranks[2].means([entry for totals in ranks for entry in totals.sums()])
    assert list(pooled.values()) == pytest.approx([m.item() for m in objective.compute(x, t)[:2]])


@pytest.mark.parametrize(
    ("criterion", "metrics", "binary"),
    [
        (loss.SoftmaxCrossEntropy(**SETTINGS[-1]), metric.Accuracy(2, ignore_index=3), False),
        (
            loss.BinaryCrossEntropyWithLogits(pos_weight=2),
            [metric.BinaryAccuracy(), metric.R2(), loss.Huber(0.3)],
            True,
        ),
    ],
)
def test_they_are_replayed_and_saved(criterion, metrics, binary, rng, tmp_path):
    x, labels = rng.normal(size=(21, 3, 5)), rng.integers(0, 4, (21, 3))
    y = np.eye(4)[labels] if binary else labels

    def scenario():
        net = cs.FeedForwardNet([layer.Linear(5, 4)])
        net.use_graph = True  # so that falling back would warn
        net.compile(opt.SGD(lr=0.1), copy.deepcopy(criterion), metrics)
        history = net.fit(x, y, epochs=2, batch_size=8, verbose=False)
        yield [{**record, "seconds": 0} for record in history], net.train_on_batch(x, y)
        net.save(tmp_path / "net")
        assert cs.load(tmp_path / "net").evaluate(x, y) == net.evaluate(x, y)

    same_both_ways(scenario)


def test_new_class_weights_reach_a_replayed_step(rng):
    scores, labels = rng.normal(size=(12, 4)), rng.integers(0, 4, 12)
    criterion = loss.SoftmaxCrossEntropy(weight=np.ones(4))
    net = passing_through(criterion, None)
    for change in (
        lambda: None,
        lambda: criterion.weight.__setitem__(0, 7.0),
        lambda: setattr(criterion, "weight", np.arange(4)),
    ):
        change()
        found = net.evaluate(scores, labels, batch_size=3)["loss"]
        assert found == pytest.approx(entropy(scores, labels, criterion.weight))


@pytest.mark.parametrize("name", loss.__all__)
def test_a_loss_keeps_nothing_when_evaluating(name):
    def cost():
        labels = tensor.from_numpy([1, 2, 1])
        operands = {
            "NLL": (x.log_softmax(), labels),
            "KLDivergence": (x.log_softmax(), tensor.eye(3)),
            "CTC": (x[:, None], labels[:, None]),
        }
        return getattr(loss, name)()(*operands.get(name, (x.sigmoid(), tensor.eye(3))))

    x = tensor.randn((3, 3), requires_grad=True)
    assert cost().requires_grad
    with autograd.no_grad():
        assert not cost().requires_grad
        assert cost().shape == ()
