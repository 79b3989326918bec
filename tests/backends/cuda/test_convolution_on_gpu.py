import nn_reference as reference
import numpy as np
import pytest
from hypothesis import given, settings
from nn_cases import LARGE_CONVOLUTIONS, check_convolution, convolutions, dtypes

from cysinga import functional, tensor
from cysinga._backends.cuda.kernels import tiles
from cysinga._backends.cuda.launcher import Launch, Options, Plan, View


@settings(max_examples=100)
@given(convolutions(), dtypes)
def test_any_geometry(gpu, problem, dtype):
    check_convolution(**problem, dtype=dtype, device=gpu)


@pytest.mark.parametrize(("x_shape", "filters", "window", "options"), LARGE_CONVOLUTIONS)
def test_many_blocks(gpu, emulated, x_shape, filters, window, options):
    x_shape = (min(x_shape[0], 2), *x_shape[1:]) if emulated else x_shape
    check_convolution(x_shape, filters, window, layout="channels-last", device=gpu, **options)


@pytest.mark.parametrize("layout", ["row-major", "misaligned"])
@pytest.mark.parametrize(
    ("x_shape", "filters", "window", "options"),
    [
        ((2, 16, 9, 9), 72, (3, 3), {"padding": (1, 1)}),
        ((2, 3, 12, 12), 35, (5, 5), {"padding": (2, 2)}),
        ((1, 16, 13, 11), 24, (3, 2), {"stride": (2, 3), "dilation": (2, 2), "groups": 2}),
        ((1, 8, 5, 5), 160, (3, 3), {"stride": (2, 2), "padding": (1, 1)}),
    ],
)
def test_every_tile(gpu, tile, layout, x_shape, filters, window, options):
    check_convolution(x_shape, filters, window, layout=layout, device=gpu, **options)


@pytest.mark.parametrize("layout", ["channels-last", "misaligned"])
@pytest.mark.parametrize(("channels", "filters"), [(8, 8), (8, 16), (32, 32), (40, 8), (8, 40)])
def test_narrow_groups(gpu, layout, channels, filters):
    options = {"stride": (2, 1), "padding": (1, 2), "groups": 8}
    check_convolution((2, channels, 9, 7), filters, (3, 4), layout=layout, device=gpu, **options)


@pytest.mark.parametrize("groups", [1, 6])
def test_a_stride_with_more_phases_than_one_launch_takes(gpu, groups):
    options = {"stride": (6, 9), "padding": (3, 1), "dilation": (1, 2), "groups": groups}
    check_convolution((2, 6, 20, 23), 12, (7, 5), device=gpu, **options)


def test_a_depthwise_filter_gradient_in_parts(gpu):
    check_convolution((3, 32, 20, 20), 32, (3, 3), groups=32, device=gpu)


def test_a_transposed_convolution_equals_the_cpus(gpu):
    def run(device):
        random = np.random.default_rng(0)
        shapes = (2, 8, 5, 4), (8, 6, 3, 3)
        x, w = (tensor.from_numpy(random.standard_normal(s), device, True) for s in shapes)
        y = functional.conv_transpose2d(x, w, None, 2, 1, (1, 2), 2, (1, 3))
        y.backward(tensor.from_numpy(random.standard_normal(y.shape), device))
        return map(tensor.to_numpy, (y, x.grad, w.grad))

    for found, expected in zip(run(gpu), run(None), strict=True):
        assert reference.relative_error(found, expected) < 1e-12


@pytest.mark.parametrize(("groups", "reached"), [(1, 6), (6, 1)])
def test_a_nan_reaches_only_the_windows_that_hold_it(gpu, groups, reached):
    x, w = tensor.ones((2, 6, 8, 8), device=gpu), tensor.ones((6, 6 // groups, 3, 3), device=gpu)
    x[0, 0, 5, 5] = np.nan
    y = tensor.to_numpy(functional.conv2d(x, w, padding=1, groups=groups))
    assert np.isnan(y).sum() == reached * 9


@pytest.mark.parametrize(
    ("pixels", "terms", "filters"),
    [(102400, 75, 32), (25600, 800, 32), (6400, 800, 64), (400, 4608, 512), (3136, 4608, 512)],
)
def test_the_usual_layers_fill_a_large_gpu(pixels, terms, filters):
    plan = Plan(Launch("copy", [None], []), Options())
    for file, rows, depth in (("convolution", pixels, terms), ("filter_gradient", terms, pixels)):
        tiling = tiles.tiling_for(plan, file, np.dtype("float32"), (1, rows, filters, depth))
        assert tiling.down * tiling.across * tiling.parts >= 96


@pytest.mark.parametrize("shape", [(2**31, 1, 1, 1), (1, 1, 1, 2**31 - 1), (2**21, 1, 32, 32)])
def test_too_many_pixels_are_refused(shape):
    y, x, w = (
        View(slot, 0, lengths, (0,) * 4, np.dtype("float32"))
        for slot, lengths in enumerate((shape, shape, (1,) * 4))
    )
    with pytest.raises(ValueError, match="too large for the GPU"):
        Plan(Launch("conv2d", [y], [x, w, None], (1, 1, 0, 0, 1, 1, 1, 0)), Options())
