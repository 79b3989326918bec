"""The attention kernels against the formula, computed by other operations in float64."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from nn_reference import relative_error

import cysinga as cs
from cysinga import autograd, tensor
from cysinga.functional import scaled_dot_product_attention as attention


def plainly(q, k, v, allowed, addend=0, kept=1):
    scores = q @ k.mT / np.sqrt(q.shape[-1]) + addend
    weights = tensor.where(allowed, scores, -1e30).softmax() * allowed
    return (weights * kept) @ v


def values_and_gradients(function, arrays, dtype):
    inputs = [tensor.from_numpy(a.astype(dtype), requires_grad=True) for a in arrays]
    y = function(*inputs)
    y.backward(np.random.default_rng(1).standard_normal(y.shape))
    return [tensor.to_numpy(t) for t in (y, *(x.grad for x in inputs))]


def assert_alike(ours, plain, arrays, dtype="float64", tolerance=1e-11):
    found = values_and_gradients(ours, arrays, dtype)
    for a, b in zip(found, values_and_gradients(plain, arrays, "float64"), strict=True):
        assert a.dtype == dtype
        assert np.abs(a - b).max() < tolerance * max(np.abs(b).max(), 1)


def operands(batch, queries, keys, depth, value_depth):
    shapes = (queries, depth), (keys, depth), (keys, value_depth)
    return [np.random.default_rng(n).standard_normal(batch + s) for n, s in enumerate(shapes)]


lengths, depths = st.sampled_from([1, 5, 16, 50, 107, 300]), st.sampled_from([1, 7, 32, 70])


@settings(max_examples=40)
@given(
    st.tuples(st.sampled_from([(), (3,), (2, 2)]), lengths, lengths, depths, depths),
    st.sampled_from([None, "pairs", "keys", "queries"]),
    st.booleans(),
    st.sampled_from([("float32", 1e-5), ("float64", 1e-12)]),
    st.integers(1, 3),
)
def test_values_and_gradients(variant, sizes, masking, causal, precision, threads):
    cs.set_num_threads(threads)
    batch, queries, keys, *_ = sizes
    shapes = {"pairs": (*batch, queries, keys), "keys": (keys,), "queries": (queries, 1)}
    allowed, mask = np.ones((queries, keys), bool), None
    if masking:
        allowed = np.random.default_rng(2).random(shapes[masking]) < 0.7
        mask = tensor.from_numpy(allowed)
    allowed = allowed & np.tri(queries, keys, dtype=bool) if causal else allowed
    ours = partial(attention, attn_mask=mask, is_causal=causal)
    assert_alike(ours, partial(plainly, allowed=allowed), operands(*sizes), *precision)


def test_broadcast_and_strided_operands():
    q, k, v = operands((2, 3), 6, 9, 4, 5)

    def views(function):
        return lambda q, k, v: function(q.swapaxes(0, 1).flip(2), k.mT, v[:, 1:2].flip(3)[:1])

    arrays = [q.swapaxes(0, 1).copy(), k[0].swapaxes(1, 2).copy(), v]
    assert_alike(views(attention), views(partial(plainly, allowed=np.True_)), arrays)


def test_a_float_mask_can_be_learned():
    arrays = [*operands((2,), 5, 7, 3, 4), np.random.default_rng(3).standard_normal((5, 7))]
    allowed = np.tri(5, 7, dtype=bool)
    ours = partial(attention, is_causal=True)
    assert_alike(ours, lambda q, k, v, addend: plainly(q, k, v, allowed, addend), arrays)


@pytest.mark.parametrize("learned", [False, True])
def test_a_query_that_sees_nothing_gives_zeros(learned):
    mask = tensor.from_numpy(np.array([[0, -np.inf], [-np.inf, -np.inf]]), requires_grad=learned)
    arrays = operands((), 2, 2, 3, 3)
    y, dq, dk, dv = values_and_gradients(partial(attention, attn_mask=mask), arrays, "float64")
    np.testing.assert_allclose(y, [arrays[2][0], [0, 0, 0]])
    assert not dq[1].any()
    assert np.isfinite([dq, dk, dv]).all()


def test_large_scores_do_not_overflow_and_nan_is_not_hidden():
    q, k, v = (tensor.from_numpy(a.astype("float32")) for a in operands((), 3, 20, 4, 4))
    best = np.asarray(q @ k.T).argmax(1)
    np.testing.assert_allclose(attention(q, k, v, scale=1e6), np.asarray(v)[best])
    q[1, 2] = np.nan
    assert np.isnan(attention(q, k, v)).all(1).tolist() == [False, True, False]


def test_dropout_scales_what_it_keeps_and_has_the_same_mask_going_back():
    arrays = operands((2,), 60, 70, 4, 5)

    def dropping(q, k, v):
        cs.seed(5)
        return attention(q, k, v, dropout_p=0.25)

    q, k, _ = map(tensor.from_numpy, arrays)
    kept = np.asarray(dropping(q, k, tensor.eye(70, dtype="float64"))) > 0
    assert kept.mean() == pytest.approx(0.75, abs=0.02)
    assert_alike(dropping, partial(plainly, allowed=np.True_, kept=kept / 0.75), arrays)


def test_gradients_by_finite_differences():
    inputs = [tensor.from_numpy(a, requires_grad=True) for a in operands((2,), 3, 4, 2, 3)]
    assert autograd.gradcheck(partial(attention, is_causal=True), inputs)


def test_float16_and_empty_operands():
    arrays = operands((2,), 3, 4, 8, 8)
    half = attention(*(tensor.from_numpy(a.astype("float16")) for a in arrays))
    assert half.dtype == "float16"
    assert relative_error(half, np.asarray(attention(*map(tensor.from_numpy, arrays)))) < 3e-3
    assert attention(*map(tensor.from_numpy, operands((), 2, 0, 3, 1))).tolist() == [[0], [0]]
    assert attention(*map(tensor.from_numpy, operands((0,), 2, 2, 3, 1))).shape == (0, 2, 1)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"key": tensor.zeros((5, 3))}, ValueError, r"key \(5, 3\)"),
        ({"attn_mask": tensor.zeros((5, 2))}, ValueError, "does not broadcast"),
        ({"attn_mask": tensor.zeros((2, 5), "int64")}, TypeError, "boolean or float"),
        ({"dropout_p": 1.5}, ValueError, "dropout_p"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    keys = tensor.zeros((5, 4))
    with pytest.raises(error, match=f"scaled_dot_product_attention: .*{message}"):
        attention(**{"query": tensor.zeros((2, 4)), "key": keys, "value": keys} | change)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("is_causal", [False, True])
def test_dropout_draws_what_dropout_of_the_weights_would_and_keeps_none(dtype, is_causal):
    x = tensor.randn((3, 601, 4), dtype, requires_grad=True)
    identity, stats = tensor.eye(601, dtype=dtype), x.device.memory_stats
    cs.seed(2)
    expected = cs.functional.dropout(attention(x, x, identity, is_causal=is_causal), 0.3)
    expected, following = expected.detach(), tensor.rand(()).item()
    cs.seed(2)
    before = stats()["in_use"]
    found = attention(x, x, identity, None, 0.3, is_causal)
    assert stats()["in_use"] - before < 1.5 * found.size * found.dtype.itemsize
    assert relative_error(found.detach(), np.asarray(expected)) < 1e-5
    assert tensor.rand(()).item() == following
