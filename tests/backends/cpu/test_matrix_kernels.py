"""Products on both sides of the line between the SIMD kernel and BLAS, cut among threads."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from nn_cases import check_product, operand, products
from nn_reference import relative_error

import cysinga as cs
from cysinga import functional, tensor


@given(products, st.integers(1, 5))
def test_small_float32_products(variant, problem, threads):
    cs.set_num_threads(threads)
    check_product(*problem)


@pytest.mark.parametrize("threads", [1, 2, 6])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-6), ("float64", 1e-14)])
@pytest.mark.parametrize(
    ("m", "n", "k"), [(430, 390, 410), (101, 601, 530), (1, 900, 700), (900, 1, 700)]
)
def test_large_and_thin_products(variant, threads, dtype, tolerance, m, n, k):
    cs.set_num_threads(threads)
    (x, x_values), (w, w_values) = operand((m, k), True, dtype), operand((n, k), False, dtype)
    bias = np.linspace(-9, 9, n, dtype=dtype)
    y = functional.linear(x, w, tensor.from_numpy(bias))
    assert relative_error(y, x_values @ w_values.T + bias) < tolerance


def test_a_transposed_operand_is_not_copied():
    a = tensor.randn((300, 200), "float64")
    with cs.profile() as profile:
        a.T @ a[:, 5:150]
    assert [row["name"] for row in profile.rows("operation")] == ["matmul"]


def test_a_long_dot_product_does_not_stall():
    ones = tensor.ones(20_000_002)
    assert (ones @ ones).item() == 20_000_002


def test_an_axis_that_blas_cannot_take_is_refused():
    long = tensor.ones(1).broadcast_to(2**31)
    with pytest.raises(ValueError, match="matmul: BLAS takes no axis over"):
        long @ long
