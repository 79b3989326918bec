"""Matrix products, through the tiles, the dot products and cuBLAS."""

import functools
import itertools

import nn_reference as reference
import numpy as np
import pytest
from hypothesis import given, settings
from nn_cases import check_product, dtypes, operand, products

from cysinga import functional, tensor
from cysinga._backends.cuda import cublas, libraries
from cysinga._backends.cuda.kernels import matmul

EACH_WAY_ROUND = list(itertools.product([False, True], repeat=2))


@pytest.fixture(params=["own", "cublas"])
def route(request, monkeypatch, fresh_plans, emulated):
    """Sends products of any size one way."""
    if request.param == "cublas" and not cublas.is_available():
        pytest.skip("cuBLAS does not load")
    monkeypatch.setattr(matmul, "LARGE_PRODUCTS", 0 if request.param == "cublas" else 1 << 62)
    if emulated:
        emulated.launched.discard("cublas")
    yield
    assert not emulated or ("cublas" in emulated.launched) == (request.param == "cublas")


@settings(max_examples=30)
@given(products, dtypes)
def test_any_shape(gpu, route, problem, dtype):
    check_product(*problem, dtype, gpu)


@pytest.mark.parametrize("shape", [(132, 72, 40), (131, 67, 35), (20, 12, 1500), (5, 8, 1)])
def test_every_tile(gpu, tile, shape):
    for transposed in EACH_WAY_ROUND:
        check_product(*shape, transposed, device=gpu)


@pytest.mark.parametrize("shape", [(1, 1, 9), (1, 70, 9000), (70, 1, 9000), (300, 1, 3)])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_vectors(gpu, shape, dtype):
    for transposed in EACH_WAY_ROUND:
        check_product(*shape, transposed, dtype, gpu)


@pytest.mark.parametrize("layout", reference.LAYOUTS)
def test_linear_and_its_gradients(gpu, route, layout):
    def in_numpy(x, w, b):
        return x @ w.T + b, lambda dy: (dy @ w, dy.T @ x, dy.sum(0))

    random = np.random.default_rng(0)
    for rows, inputs, outputs in [(20, 12, 40), (9, 1024, 10), (1, 8, 8), (8, 5000, 1)]:
        arrays = [random.standard_normal(s) for s in ((rows, inputs), (outputs, inputs), outputs)]
        reference.check(functional.linear, in_numpy, arrays, "float32", layout, gpu)


@pytest.mark.parametrize(
    "views",
    [
        lambda a, b: (a, b),
        lambda a, b: (a[:, :1], b[:1]),
        lambda a, b: (a[:, :, 1:, 1:9], b[:, :, 4:, 3:]),
        lambda a, b: (a.transpose((2, 0, 1, 3)), b.transpose((2, 0, 3, 1))),
        lambda a, b: (a[..., :1], b[..., :1, :]),
    ],
)
def test_batches_of_views(gpu, route, views):
    (a, a_values), (b, b_values) = (operand((2, 3, 12, 12), t, "float32", gpu) for t in (0, 1))
    expected = np.matmul(*views(a_values, b_values))
    assert reference.relative_error(tensor.matmul(*views(a, b)), expected) < 2e-6
    backwards = tensor.matmul(*(x.flip(0) for x in views(a, b)))
    assert reference.relative_error(backwards, expected[::-1]) < 2e-6


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize(("m", "n", "k"), [(70, 33, 20), (4, 4, 3000), (1, 5, 3000)])
def test_integers_are_exact_and_wrap(gpu, dtype, m, n, k):
    random, most = np.random.default_rng(0), np.iinfo(dtype).max
    a, b = (random.integers(-most, most, shape, dtype) for shape in ((m, k), (k, n)))
    found = tensor.from_numpy(a, gpu) @ tensor.from_numpy(b, gpu)
    np.testing.assert_array_equal(tensor.to_numpy(found), a @ b, strict=True)


def test_an_infinity_reaches_only_its_own_row(gpu, route):
    a = tensor.ones((5, 7), device=gpu)
    a[2, 0] = np.inf
    assert (a @ tensor.ones((7, 3), device=gpu))[:, 0].tolist() == [7, 7, np.inf, 7, 7]


def test_a_long_dot_product_does_not_stall(gpu):
    terms = tensor.ones(200_001, device=gpu)
    terms[0] = 2**12  # whose square is too large for float32 to add 1 to
    assert (terms @ terms).item() == pytest.approx(2**24 + 200_000, abs=16)


def test_without_cublas_there_is_one_warning(gpu, monkeypatch, fresh_plans):
    def refuse(cupy):
        raise OSError("libcublas.so: no such file")

    monkeypatch.setattr(libraries, "open_cublas", refuse)
    monkeypatch.setattr(cublas, "_functions", functools.cache(cublas._functions.__wrapped__))
    with pytest.warns(RuntimeWarning, match="cuBLAS does not load .*no such file") as caught:  # noqa: PT031
        for rows in (257, 258):
            check_product(rows, 256, 256, (False, True), device=gpu)
    assert len(caught) == 1
