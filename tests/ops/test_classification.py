import nn_reference as reference
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from nn_cases import check_cross_entropy, cross_entropies

from cysinga import functional, tensor
from cysinga._ops.classification import top_k_hits


@given(cross_entropies)
def test_softmax_cross_entropy(variant, problem):
    check_cross_entropy(*problem)


@pytest.mark.parametrize("labels", [[0], [[1.0, 0.0]]])
def test_indices_and_probabilities_agree(labels):
    logits = tensor.zeros((1, 2), requires_grad=True)
    loss = functional.softmax_cross_entropy(logits, labels)
    loss.backward()
    assert loss.shape == ()
    assert loss.item() == pytest.approx(np.log(2))
    assert logits.grad.tolist() == [[-0.5, 0.5]]


@pytest.mark.parametrize("labels", [[1], [[0.0, 1.0, 0.0]]])
def test_extreme_logits(labels):
    logits = tensor.from_numpy(np.float32([[10001, 10000, -np.inf]]), requires_grad=True)
    loss = functional.softmax_cross_entropy(logits, labels)
    loss.backward()
    assert loss.item() == pytest.approx(np.log1p(np.e))
    np.testing.assert_allclose(logits.grad, [[0.7310586, -0.7310586, 0]], rtol=1e-6)


@pytest.mark.parametrize("label", [10, -1, 2**40])
def test_a_label_out_of_range_is_an_error(label):
    scores, labels = tensor.zeros((3, 10)), tensor.from_numpy([0, label, 1])
    with pytest.raises(ValueError, match=f"softmax_cross_entropy: label {label} .* 0 to 9"):
        functional.softmax_cross_entropy(scores, labels)
    with pytest.raises(ValueError, match=f"accuracy: label {label} "):
        top_k_hits(scores, labels, 1)


@pytest.mark.parametrize(
    ("labels", "error"),
    [([0, 1], ValueError), ([[0], [1], [2]], ValueError), ([0.0, 1.0, 2.0], TypeError)],
)
def test_labels_of_the_wrong_shape_or_dtype(labels, error):
    with pytest.raises(error, match="softmax_cross_entropy: "):
        functional.softmax_cross_entropy(tensor.zeros((3, 10)), labels)


def test_ties_go_to_the_first_class_and_nan_is_never_a_hit():
    scores = tensor.from_numpy([[1, 1, 0], [1, 1, 0], [np.nan, 0, 0], [5, np.nan, 0]])
    labels = tensor.from_numpy([0, 1, 0, 0])
    assert top_k_hits(scores, labels, 1).tolist() == [1, 0, 0, 0]
    assert top_k_hits(scores, labels, 2).tolist() == [1, 1, 0, 0]


@given(st.lists(st.integers(1, 9), max_size=2), st.integers(1, 40), st.integers(1, 40))
def test_linear(batch, inputs, outputs):
    def in_numpy(x, w, b):
        def gradients(dy):
            rows = dy.reshape(-1, outputs)
            return dy @ w, rows.T @ x.reshape(-1, inputs), rows.sum(0)

        return x @ w.T + b, gradients

    random = np.random.default_rng(0)
    arrays = [random.standard_normal(s) for s in ((*batch, inputs), (outputs, inputs), outputs)]
    reference.check(functional.linear, in_numpy, arrays)


def test_dropout_keeps_the_mean_and_masks_the_gradient_alike():
    x = tensor.ones(100_000, requires_grad=True)
    y = functional.dropout(x, 0.25)
    y.sum().backward()
    assert set(y.tolist()) == {0, float(np.float32(4 / 3))}
    assert y.mean().item() == pytest.approx(1, abs=0.01)
    assert x.grad.tolist() == y.tolist()
    assert functional.dropout(x, 0.25, training=False) is x
    assert not functional.dropout(x, 1).any()
