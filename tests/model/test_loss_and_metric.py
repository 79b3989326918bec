import numpy as np
import pytest
from numpy.testing import assert_allclose

from cysinga import functional, loss, metric, tensor
from cysinga.tensor import from_numpy


def softmax(x):
    return np.exp(x) / np.exp(x).sum(1, keepdims=True)


@pytest.mark.parametrize(
    ("kind", "value", "slope"),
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
def test_values_and_gradients(kind, value, slope, rng):
    values, targets = softmax(rng.normal(size=(5, 4))), softmax(rng.normal(size=(5, 4)))
    x, upstream = from_numpy(values.astype(np.float32), requires_grad=True), rng.normal(size=5)
    each = kind(reduction="none")(x, from_numpy(targets))
    each.backward(from_numpy(upstream.astype(np.float32)))
    assert_allclose(each, value(values, targets), rtol=1e-5)
    assert_allclose(x.grad, slope(values, targets) * upstream[:, None], rtol=1e-4, atol=1e-6)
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


@pytest.mark.parametrize("kind", [loss.MSE, loss.SquaredError, loss.CrossEntropy])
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
