import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from nn_cases import LARGE_CONVOLUTIONS, check_convolution, convolutions, layouts, pairs

import cysinga as cs
from cysinga import functional, tensor
from cysinga._ops import convolution


@settings(max_examples=150)
@given(convolutions())
def test_any_geometry(variant, problem):
    check_convolution(**problem)


@settings(max_examples=60)
@given(convolutions(), st.sampled_from(["float32", "float64"]))
def test_im2col_covers_every_geometry(monkeypatch, problem, dtype):
    monkeypatch.setattr(convolution, "algorithms", 0)
    check_convolution(**problem, dtype=dtype)


@settings(max_examples=60)
@given(st.integers(1, 9), pairs(9, 70), pairs(5, 21), st.sampled_from([3, 5]), pairs(0, 5), layouts)
def test_shapes_that_suit_winograd(variant, batch, channels, size, taps, padding, layout):
    check_convolution(
        (batch, channels[0], *size), channels[1], (taps, taps), layout=layout, padding=padding
    )


@settings(max_examples=120)
@given(st.data(), st.integers(2, 40), pairs(7, 21), st.integers(1, 7), pairs(1, 3), pairs(0, 4))
def test_groups_of_few_filters(variant, data, groups, size, taps, stride, padding):
    channels, filters = data.draw(st.one_of(st.just((1, 1)), pairs(1, 4), pairs(1, 8)))
    window = data.draw(st.sampled_from([(taps, taps), (1, taps), (3, taps)]))
    options = {"groups": groups, "stride": stride, "padding": padding, "layout": data.draw(layouts)}
    check_convolution((2, groups * channels, *size), groups * filters, window, **options)


@pytest.mark.parametrize("filters", [1, 2, 3])
def test_a_nan_stays_in_its_own_group(variant, filters):
    x = tensor.randn((1, 21 * filters, 9, 9))
    x[0, 5 * filters, 4, 4] = np.nan
    y = functional.conv2d(x, tensor.randn((21 * filters, filters, 3, 3)), padding=1, groups=21)
    assert tensor.isnan(y).sum().item() == 9 * filters
    assert tensor.isnan(y[0, 5 * filters : 6 * filters, 3:6, 3:6]).all()


@pytest.mark.parametrize(("x_shape", "filters", "window", "options"), LARGE_CONVOLUTIONS)
def test_work_that_is_cut_into_many_tasks(variant, x_shape, filters, window, options):
    check_convolution(x_shape, filters, window, layout="channels-last", **options)


@pytest.mark.parametrize("winograd", [True, False])
@pytest.mark.parametrize(("channels", "groups"), [(3, 1), (32, 1), (32, 32), (32, 16), (32, 2)])
def test_the_thread_count_changes_no_bit(winograd, channels, groups):
    cs.set_winograd(winograd)
    results = set()
    for threads in (1, 2, 5):
        cs.seed(1)
        cs.set_num_threads(threads)
        x = tensor.randn((30, channels, 16, 16), requires_grad=True)
        w = tensor.randn((32, channels // groups, 5, 5), requires_grad=True)
        y = functional.conv2d(x, w, padding=2, groups=groups)
        y.backward(tensor.randn(y.shape))
        results.add(tuple(tensor.to_numpy(t).tobytes() for t in (y, x.grad, w.grad)))
    assert len(results) == 1


def test_without_winograd_a_nan_reaches_only_the_windows_that_hold_it():
    x, w = tensor.randn((8, 32, 16, 16)), tensor.randn((32, 32, 3, 3))
    x[0, 0, 5, 5] = np.nan
    assert tensor.isnan(functional.conv2d(x, w, padding=1)).sum().item() > 32 * 9
    cs.set_winograd(False)
    assert tensor.isnan(functional.conv2d(x, w, padding=1)).sum().item() == 32 * 9


def test_the_bias_lies_along_the_channels():
    y = functional.conv2d(tensor.zeros((1, 2, 3, 3)), tensor.ones((3, 2, 1, 1)), tensor.arange(3.0))
    assert y.tolist() == [[[[value] * 3] * 3 for value in (0, 1, 2)]]


def test_float16_computes_in_float32():
    x, w = tensor.randn((2, 8, 6, 6), "float16"), tensor.randn((4, 8, 3, 3), "float16")
    wide = functional.conv2d(x.as_type("float32"), w.as_type("float32"))
    assert functional.conv2d(x, w).tolist() == wide.as_type("float16").tolist()


def test_an_empty_batch_gives_zero_gradients():
    w = tensor.ones((4, 3, 3, 3), requires_grad=True)
    y = functional.conv2d(tensor.zeros((0, 3, 5, 5)), w)
    y.sum().backward()
    assert y.shape == (0, 4, 3, 3)
    assert not w.grad.any()


def test_denormals_are_flushed_only_inside_the_kernel():
    tiny = tensor.full((1, 1, 1, 1), 1e-40)
    assert functional.conv2d(tiny, tensor.ones((1, 1, 1, 1))).item() == 0
    assert (tiny * 1).item() > 0
    assert np.float32(1e-40) * np.float32(2) > 0


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "options", "message"),
    [
        ((8, 8), (4, 3, 3, 3), {}, r"x must be .* not \(8, 8\)"),
        ((1, 3, 8, 8), (4, 3, 3), {}, "weight must be"),
        ((1, 3, 8, 8), (4, 2, 3, 3), {}, r"\(1, 3, 8, 8\) does not match .* \(4, 2, 3, 3\)"),
        ((1, 4, 8, 8), (3, 2, 3, 3), {"groups": 2}, "groups=2"),
        ((1, 3, 2, 8), (4, 3, 3, 3), {}, "do not fit"),
        ((1, 3, 8, 8), (4, 3, 3, 3), {"stride": 0}, "stride"),
        ((1, 3, 8, 8), (4, 3, 3, 3), {"padding": -1}, "padding"),
        ((1, 3, 8, 8), (4, 3, 3, 3), {"dilation": (1, 1, 1)}, "dilation"),
        ((1, 3, 8, 8), (4, 3, 3, 3), {"bias": tensor.zeros(3)}, "bias"),
    ],
)
def test_bad_shapes_are_named(x_shape, w_shape, options, message):
    with pytest.raises(ValueError, match=f"conv2d: .*{message}"):
        functional.conv2d(tensor.zeros(x_shape), tensor.zeros(w_shape), **options)


@pytest.mark.parametrize("dtype", ["uint8", "float64"])
def test_bad_dtypes_are_named(dtype):
    with pytest.raises(TypeError, match=f"conv2d: .*{dtype}"):
        functional.conv2d(tensor.zeros((1, 1, 3, 3), dtype), tensor.zeros((1, 1, 3, 3)))
