"""Random fills: their distributions, their ranges and their seeds."""

import numpy as np
import pytest
from scipy import stats

import cysinga as cs
from cysinga import tensor

FLOATS = [tensor.float16, tensor.float32, tensor.float64]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_distributions(dtype, variant):
    count = 50_001
    for values, distribution in (
        (tensor.rand(count, dtype), stats.uniform()),
        (tensor.randn(count, dtype), stats.norm()),
        (tensor.zeros(count, dtype).uniform(-3, 5), stats.uniform(-3, 8)),
        (tensor.zeros(count, dtype).gaussian(2, 3), stats.norm(2, 3)),
    ):
        assert values.dtype == dtype
        values = np.asarray(values, float)
        assert stats.kstest(values, distribution.cdf).pvalue > 1e-3
        for lag in (1, 64, 128, 256):
            assert abs(np.corrcoef(values[lag:], values[:-lag])[0, 1]) < 0.02


def test_discrete_distributions():
    counts = np.bincount(np.asarray(tensor.randint(-2, 5, 70_000)) + 2)
    assert len(counts) == 7
    assert stats.chisquare(counts).pvalue > 1e-3
    for dtype in (tensor.bool, tensor.int32, tensor.float16):
        assert abs(tensor.zeros(70_000, dtype).bernoulli(0.3).mean().item() - 0.3) < 0.01
    assert tensor.zeros(999).bernoulli(1).all()
    assert not tensor.ones(999).bernoulli(0).any()
    order = tensor.permutation(2000).tolist()
    assert order != sorted(order) == list(range(2000))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_uniform_stays_in_its_half_open_range(dtype):
    largest, eps = float(np.finfo(dtype).max), float(np.finfo(dtype).eps)
    for low, high in ((0, 1), (1, 1 + 2 * eps), (-largest, largest), (0.1, 0.7)):
        values = np.asarray(tensor.zeros(100_000, dtype).uniform(low, high))
        assert dtype.type(low) <= values.min() < values.max() < dtype.type(high)
        assert (values == values.max()).mean() < (0.01 if high - low > 0.5 else 0.8)


def test_randint_reaches_the_ends_of_its_dtype():
    assert set(tensor.randint(0, 256, 9999, tensor.uint8).tolist()) == set(range(256))
    assert tensor.randint(2**63 - 1, 2**63, 2).tolist() == [2**63 - 1] * 2
    assert abs(tensor.randint(-(2**63), 2**63, 99).as_type("float64")).max() > 2**62


@pytest.mark.parametrize("size", [0, 1, 9, 255, 257, 8193])
def test_odd_sizes_fill_every_element_and_no_other(size, variant):
    for fill in (tensor.Tensor.gaussian, tensor.Tensor.uniform, tensor.Tensor.bernoulli):
        x = tensor.full((size + 2, 2), np.nan)
        fill(x[1:-1, 0])
        assert x[1:-1, 0].isfinite().all()
        assert x.isnan().sum().item() == size + 4


def test_a_seed_decides_the_values_whatever_the_threads():
    def draw(seed, threads):
        cs.seed(seed)
        cs.set_num_threads(threads)
        return tensor.randn(100_000), tensor.randn(100_000)

    first, second = draw(2**64 - 1, 1)
    assert all((a == b).all() for a, b in zip((first, second), draw(2**64 - 1, 3), strict=True))
    assert (first != second).all()
    assert (first != draw(1, 1)[0]).all()


def test_the_generator_is_philox():
    """Philox4x32-10 gives 6627e8d5 for the key 0 and the counter 0."""
    cs.seed(0)
    assert tensor.rand(1).item() == 0x6627E8 / 2**24
