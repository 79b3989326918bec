"""Promotion, exactness and accuracy."""

import itertools
from pathlib import Path

import numpy as np
import pytest
from operands import DTYPES
from reference import assert_matches
from scipy import special

import cysinga as cs
from cysinga import functional, tensor


def of(values, dtype=np.float32, **options):
    return tensor.from_numpy(np.array(values, dtype), **options)


@pytest.mark.parametrize(
    ("dtype", "other", "expected"),
    [
        ("bool", True, "bool"), ("bool", 1, "int64"), ("uint8", 1, "uint8"),
        ("int32", np.int64(1), "int32"), ("int32", 0.5, "float32"), ("int64", 0.5, "float32"),
        ("int64", np.float64(1), "float32"), ("float16", 0.5, "float16"),
        ("float16", np.float64(1), "float16"), ("float32", np.float64(1), "float32"),
        ("float32", 2**70, "float32"), ("float64", [0.1], "float64"), ("float32", [0.1], "float32"),
        ("float32", np.ones(1), "float64"), ("int64", of([1]), "float32"),
        ("uint8", of([1], "int32"), "int32"), ("float16", of([1], "int64"), "float16"),
    ],
)  # fmt: skip
def test_promotion(dtype, other, expected):
    x = tensor.ones(1, dtype)
    assert (x + other).dtype == (other * x).dtype == expected
    assert (x < other).dtype == tensor.bool
    assert (x / other).dtype == (expected if "float" in expected else "float32")


def test_integers_never_pass_through_floats(variant):
    assert (of(16777217, "int32") + 1).item() == 16777218
    big = 2**53 + 1
    x = of([big, 2], "int64")
    for result, expected in (
        (x.sum(), big + 2), (x.prod(), big * 2), (x.max(), big), (x @ of([1, 1], "int32"), big + 2),
        (x.cumsum()[1], big + 2), ((x // 1)[0], big), ((x % (big - 1))[0], 1), ((x**1)[0], big),
        (x.clip(0, None)[0], big), (x.round()[0], big), (tensor.where(x > 2, x, 0)[0], big),
        (of([big - 1, big], "int64").argmax(), 1), (of([big, big - 1], "int64").argsort()[0], 1),
        (tensor.arange(big, big + 1), big), (tensor.full(1, big), big), (x[0] == big - 1, False),
        (x.scatter_add([0], 2, 0)[0], big + 2), (tensor.pad(x, 1, constant_values=big)[0], big),
        (tensor.einsum("i,i", x, of([1, 1], "int64")), big + 2), (of(3, "int64") ** 39, 3**39),
        (of(16777217, "int32") > 16777216.0, True),
    ):  # fmt: skip
        assert result.item() == expected


def test_singas_integer_arithmetic():
    a, b = np.arange(-30, 30, dtype="int32").reshape(3, 4, 5), np.full((4, 5), 7, "int32")
    assert_matches(tensor.from_numpy(a) - tensor.from_numpy(b), a - b)
    assert_matches(tensor.div(tensor.from_numpy(a), 7, "trunc"), np.fix(a / 7).astype("int32"))


def test_long_float32_sums_do_not_stall():
    ones = tensor.ones((20_000_000, 3))
    assert ones.mean(0).tolist() == ones.T.mean(1).tolist() == [1, 1, 1]
    assert (ones.sum().item(), ones.l1().item(), ones[:, 0].cumsum()[-1].item()) == (6e7, 1, 2e7)
    assert (ones[:, 1] @ ones[:, 2]).item() == 2e7
    bias = tensor.zeros(3, requires_grad=True)
    (bias.broadcast_to(ones.shape)).backward(ones)
    assert bias.grad.tolist() == [2e7] * 3
    del ones
    cs.device.get_default_device().empty_cache()


@pytest.mark.parametrize("shape", [(500_000, 2), (2, 500_000), (5000, 200), (100, 100, 100)])
def test_sums_are_accurate_and_do_not_depend_on_the_threads(shape, variant):
    array = np.random.default_rng(0).uniform(1000, 1001, shape).astype(np.float32)
    x = tensor.from_numpy(array)
    for axis in (None, 0, -1):
        cs.set_num_threads(1)
        alone = x.sum(axis), x.var(axis)
        cs.set_num_threads(3)
        assert_matches((x.sum(axis), x.var(axis)), tuple(map(np.asarray, alone)))
        assert_matches(alone[0], array.sum(axis, float).astype(np.float32), ulps=3)
        np.testing.assert_allclose(alone[1], array.var(axis, float), rtol=1e-6, atol=2e-8)


def test_float16_computes_in_float32():
    x = tensor.full(100_000, 300, tensor.float16)
    assert (x.mean().item(), x.var().item(), x.l1().item()) == (300, 0, 300)
    assert (x[:4].norm().item(), (x[:2] @ of([300, -300], "float16")).item()) == (600, 0)


def test_conversions_to_and_from_float16_round_as_numpy_does(variant):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    for dtype in (np.float32, np.float64):
        assert_matches(tensor.from_numpy(halves).as_type(dtype), halves.astype(dtype))
        exact = np.sort(halves[np.isfinite(halves)].astype(dtype))
        ties = np.append((exact[1:] + exact[:-1]) / 2, dtype(65520))
        values = np.concatenate([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
        with np.errstate(over="ignore"):
            assert_matches(tensor.from_numpy(values).as_type("float16"), values.astype("float16"))


@pytest.mark.parametrize("dtype", DTYPES[-2:], ids=str)
def test_exponentials_do_not_overflow(dtype, variant):
    x, expected = of([10000, 10001, 10002, 10003], dtype), [0.0321, 0.0871, 0.2369, 0.6439]
    for found in (x.softmax(), (-x).flip().softmax(), tensor.stack([x, x], 1).softmax(0)[:, 1]):
        np.testing.assert_allclose(found, expected, atol=5e-5)
    np.testing.assert_allclose(x.log_softmax().exp(), expected, atol=5e-5)
    assert x.logsumexp().item() == pytest.approx(10003.4402, abs=1e-3)
    assert tensor.logaddexp(x, -x).tolist() == x.softplus().tolist() == x.tolist()
    assert x.sigmoid().tolist() == x.tanh().tolist() == (1 - (-x).sigmoid()).tolist() == [1] * 4
    assert of([0, -np.inf, -20000], dtype).log_softmax().tolist() == [0, -np.inf, -20000]


def test_two_routes_to_cross_entropy_agree():
    target = of([[1, 0]])
    for route in (
        lambda x: functional.softmax_cross_entropy(x, target),
        lambda x: functional.softmax_cross_entropy(x, [0]),
        lambda x: -tensor.sum_all(target * x.softmax().log()),
    ):
        logits = of([[0, 0]], requires_grad=True)
        loss = route(logits)
        loss.backward()
        assert (loss.shape, loss.item()) == ((), pytest.approx(0.6931, abs=1e-4))
        assert logits.grad.tolist() == [[-0.5, 0.5]]


def test_the_upstream_gradient_counts():
    a, b = of([1, 5], requires_grad=True), of([2, 3], requires_grad=True)
    tensor.minimum(a, b).backward(of([10, 20]))
    assert (a.grad.tolist(), b.grad.tolist()) == ([10, 0], [0, 20])


@pytest.mark.parametrize("side", [2, 300])
def test_overlapping_memory(side):
    array = np.arange(side * side, dtype=float).reshape(side, side) % 7 + 1
    sources = (lambda a: a.T, lambda a: a[::-1], lambda a: a[0], lambda a: a[:, :1], lambda a: a)
    for update, source in itertools.product(("add", "sub", "mul", "truediv", "pow"), sources):
        x = tensor.from_numpy(array)
        getattr(x, f"__i{update}__")(source(x))
        assert_matches(x, getattr(array, f"__{update}__")(source(array)), ulps=1)
    x = tensor.from_numpy(array)
    assert_matches(tensor.mult(x, x.T, x, beta=1), array @ array.T + array)
    x = tensor.from_numpy(array)
    assert_matches(x.add_row(x[0]), array + array[0])


def test_mult_ignores_the_old_values_when_beta_is_zero():
    assert tensor.mult(of([[2]]), of([3]), of([np.nan])).tolist() == [6]
    assert tensor.mult(of([[2]]), of([[3]]), alpha=2).tolist() == [[12]]


@pytest.mark.parametrize("dtype", DTYPES[-3:], ids=str)
def test_odd_functions_keep_the_sign_of_zero(dtype, variant):
    zeros = of([0.0, -0.0] * 20, dtype)
    names = "sqrt expm1 log1p sin tan tanh erf sinh arcsin arctan round trunc ceil"
    for name in names.split():
        assert np.signbit(getattr(tensor, name)(zeros)).tolist() == [False, True] * 20, name


# The reference, where the function is not flat, and the largest error in units in the last place
# for float32 and for float64. docs/tensors.md states these.
ERRORS = {
    "exp": (np.exp, (-745, 709), 1.1, 1.1),
    "expm1": (np.expm1, (-40, 90), 2, 2),
    "log": (np.log, (0, 4), 1, 1),
    "log1p": (np.log1p, (-1, 4), 1.5, 1.5),
    "log2": (np.log2, (0, 4), 1, 1),
    "log10": (np.log10, (0, 4), 1, 2),
    "tanh": (np.tanh, (-20, 20), 3, 3),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), (-100, 20), 3, 3),
    "softplus": (lambda x: np.logaddexp(x, 0), (-100, 20), 3, 3),
    "erf": (None, (-6, 6), 1.5, 2),
    "sin": (np.sin, (-1e6, 1e6), 2, 1),
    "cos": (np.cos, (-1e6, 1e6), 2, 1),
    "tan": (np.tan, (-1e6, 1e6), 4, 1),
}


def long_erf(x):
    """By a series of positive terms, which keeps the precision of a long double."""
    x = np.clip(x, -6.5, 6.5)
    term, total = x, x
    for n in range(1, 150):
        term = term * (2 * x * x) / (2 * n + 1)
        total = total + term
    return total * np.exp(-x * x) / np.sqrt(np.arctan(np.longdouble(1)))


def largest_error(name, values):
    reference = ERRORS[name][0] or (special.erf if values.dtype == np.float32 else long_erf)
    with np.errstate(all="ignore"):
        exact = reference(values.astype(float if values.dtype == np.float32 else np.longdouble))
        found, rounded = np.asarray(getattr(tensor, name)(values)), exact.astype(values.dtype)
        finite = np.isfinite(rounded)
        np.testing.assert_array_equal(found[~finite], rounded[~finite])
        return float((abs(found - exact) / abs(np.spacing(rounded)))[finite].max())


@pytest.mark.parametrize("name", ERRORS)
@pytest.mark.parametrize("dtype", DTYPES[-2:], ids=str)
def test_the_error_of_the_math_functions(name, dtype, variant):
    if dtype == np.float64 and np.finfo(np.longdouble).nmant < 60:
        pytest.skip("no wider float to compare with")
    random, count = np.random.default_rng(0), 50_000 if dtype == np.float32 else 5000
    any_bits = np.frombuffer(random.bytes(count * dtype.itemsize), dtype)
    spread = random.uniform(*ERRORS[name][1], count), random.standard_normal(count)
    values = np.concatenate([any_bits, *(part.astype(dtype) for part in spread)])
    assert largest_error(name, values) <= ERRORS[name][2 + (dtype == np.float64)]


def test_the_manual_states_these_errors():
    manual = (Path(__file__).parents[2] / "docs" / "tensors.md").read_text()
    for name, (_, _, single, double) in ERRORS.items():
        assert f"| `{name}` | {single} | {double} |" in manual


def test_many_additions_to_one_place_do_not_drift():
    table = tensor.ones((2, 2), requires_grad=True)
    table[tensor.zeros(1_000_000, tensor.int32)].mean().backward()
    np.testing.assert_allclose(table.grad, [[0.5, 0.5], [0, 0]], rtol=1e-6)
    total = tensor.full(1, 2.0**24).scatter_add(tensor.zeros(5000, tensor.int32), 1.0, 0)
    assert total.item() == 2**24 + 5000


def test_the_frobenius_norm_by_name(rng):
    x = rng.normal(size=(2, 3, 4))
    found = tensor.from_numpy(x).norm("fro", (2, 0))
    np.testing.assert_allclose(found, np.linalg.norm(x, "fro", (2, 0)))
