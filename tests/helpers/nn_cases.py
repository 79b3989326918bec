"""Problems for the network kernels, and their checks against NumPy, for any device."""

import nn_reference as reference
import numpy as np
from hypothesis import assume
from hypothesis import strategies as st

from cysinga import functional, tensor

dtypes = st.sampled_from(["float32", "float64"])
layouts = st.sampled_from(reference.LAYOUTS)


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def operand(shape, transposed, dtype, device=None):
    array = np.random.default_rng(shape).standard_normal(shape).astype(dtype)
    lying = tensor.from_numpy(array.swapaxes(-1, -2) if transposed else array, device)
    return lying.mT if transposed else lying, array.astype("float64")


_sides = st.one_of(st.integers(1, 20), st.integers(21, 300))
products = st.tuples(_sides, _sides, st.integers(1, 600), st.tuples(st.booleans(), st.booleans()))


def check_product(m, n, k, transposed, dtype="float32", device=None):
    batch = (3,) if m % 4 == 0 else ()
    a, a_values = operand((*batch, m, k), transposed[0], dtype, device)
    b, b_values = operand((*batch, k, n), transposed[1], dtype, device)
    allowed = {"float32": 2e-6, "float64": 1e-14}[dtype] * (np.abs(a_values) @ np.abs(b_values))
    assert (np.abs(tensor.to_numpy(a @ b) - a_values @ b_values) <= allowed).all()


@st.composite
def convolutions(draw):
    groups = draw(st.sampled_from([1, 1, 1, 2, 3, 19, 40]))
    most = 36 if groups == 1 else 5 if groups < 4 else 1
    channels, filters = draw(pairs(1, most))
    size, window, padding, dilation = (draw(pairs(*r)) for r in ((1, 14), (1, 5), (0, 4), (1, 3)))
    assume(all(size[i] + 2 * padding[i] > dilation[i] * (window[i] - 1) for i in (0, 1)))
    return {
        "x_shape": (draw(st.integers(1, 4)), channels * groups, *size),
        "filters": filters * groups,
        "window": window,
        "stride": draw(pairs(1, 4)),
        "padding": padding,
        "dilation": dilation,
        "groups": groups,
        "layout": draw(layouts),
    }


LARGE_CONVOLUTIONS = [
    ((40, 3, 32, 32), 32, (5, 5), {"padding": (2, 2)}),
    ((40, 32, 16, 16), 32, (5, 5), {"padding": (2, 2), "offset": 1}),
    ((12, 40, 30, 30), 24, (3, 3), {"padding": (1, 1), "offset": 1}),
    ((3, 200, 7, 7), 264, (3, 3), {"padding": (1, 1)}),
    ((33, 70, 1, 2), 90, (5, 3), {"padding": (2, 1)}),
    ((1, 136, 4, 4), 150, (3, 3), {"padding": (1, 1)}),
    ((6, 70, 15, 15), 140, (3, 3), {"stride": (2, 2), "padding": (1, 1)}),
    ((4, 24, 22, 22), 24, (6, 6), {"stride": (2, 2), "padding": (2, 2)}),
    ((5, 400, 9, 9), 130, (1, 1), {}),
    ((9, 72, 20, 20), 72, (3, 3), {"padding": (1, 1), "groups": 72}),
    ((9, 24, 20, 20), 36, (3, 3), {"padding": (1, 1), "groups": 3}),
    ((3, 150, 36, 30), 150, (5, 5), {"padding": (2, 2), "stride": (2, 2), "groups": 150}),
]


def check_convolution(
    x_shape, filters, window, dtype="float32", layout="row-major", offset=0, device=None, **options
):
    random = np.random.default_rng(0)
    w_shape = (filters, x_shape[1] // options.get("groups", 1), *window)
    arrays = [random.standard_normal(shape) for shape in (x_shape, w_shape, filters)]
    arrays[0] += offset
    reference.check(
        lambda x, w, b: functional.conv2d(x, w, b, **options),
        lambda x, w, b: reference.conv2d(x, w, b, **options),
        arrays,
        dtype,
        layout,
        device,
    )


@st.composite
def pools(draw):
    size, window, stride = ([draw(st.integers(1, most)) for _ in "hw"] for most in (13, 5, 4))
    padding = [draw(st.integers(0, reach // 2)) for reach in window]
    assume(all(size[i] + 2 * padding[i] >= window[i] for i in (0, 1)))
    shape = (draw(st.integers(1, 5)), draw(st.integers(1, 90)), *size)
    # Rounded, so that maxima tie.
    x = np.random.default_rng(0).standard_normal(shape).round(1)
    return x, (window, stride, padding, draw(st.booleans())), (draw(dtypes), draw(layouts))


def check_max_pooling(problem, device=None):
    x, options, how = problem
    reference.check(
        lambda x: functional.max_pool2d(x, *options),
        lambda x: reference.max_pool2d(x, *options),
        [x],
        *how,
        device,
    )


def check_average_pooling(problem, count_padding, device=None):
    x, options, how = problem
    reference.check(
        lambda x: functional.avg_pool2d(x, *options, count_padding),
        lambda x: reference.avg_pool2d(x, *options, count_padding),
        [x],
        *how,
        device,
    )


_batches = st.builds(
    lambda batch, channels, rest: (batch, channels, *rest),
    st.integers(4, 20),
    st.integers(1, 90),
    st.lists(st.integers(1, 9), max_size=2),
)
responses = st.tuples(
    _batches, st.integers(1, 8), st.sampled_from([0.75, 0.5, 1.3]), dtypes, layouts
)
batch_norms = st.tuples(_batches, st.booleans(), dtypes, layouts)


def check_lrn(shape, size, beta, dtype, layout, device=None):
    reference.check(
        lambda x: functional.lrn(x, size, 0.7, beta, 1.5),
        lambda x: reference.lrn(x, size, 0.7, beta, 1.5),
        [np.random.default_rng(0).standard_normal(shape)],
        dtype,
        layout,
        device,
    )


def check_batch_norm(shape, training, dtype, layout, device=None):
    random = np.random.default_rng(0)
    x = random.standard_normal(shape) + 3
    weight, bias, mean, var = random.uniform(0.5, 2, (4, shape[1])).astype(dtype)
    running = [reference.laid_out(vector, layout, device) for vector in (mean, var)]
    statistics = None if training else (mean.astype("float64"), var.astype("float64"))
    reference.check(
        lambda x, weight, bias: functional.batch_norm(x, *running, weight, bias, training, 0.25),
        lambda x, weight, bias: reference.batch_norm(x, weight, bias, statistics),
        [x, weight, bias],
        dtype,
        layout,
        device,
    )
    axes, share = (0, *range(2, x.ndim)), 0.25 * training
    new_mean, new_var = map(tensor.to_numpy, running)
    np.testing.assert_allclose(new_mean, mean + share * (x.mean(axes) - mean), rtol=1e-5)
    np.testing.assert_allclose(new_var, var + share * (x.var(axes, ddof=1) - var), rtol=1e-5)


group_norms = st.tuples(
    st.integers(1, 4),
    st.tuples(st.integers(1, 9), st.sampled_from([1, 2, 3, 8, 20])),
    st.sampled_from([(5,), (16,), (3, 7), (8, 6), (2, 3, 4)]),
    dtypes,
    layouts,
)


def check_group_norm(batch, groups_and_width, pixels, dtype, layout, device=None):
    random, (groups, width) = np.random.default_rng(0), groups_and_width
    offsets = random.uniform(0, 6, (batch, groups * width, *[1] * len(pixels)))
    x = random.standard_normal((batch, groups * width, *pixels)) + offsets
    reference.check(
        lambda x, weight, bias: functional.group_norm(x, groups, weight, bias),
        lambda x, weight, bias: reference.group_norm(x, weight, bias, groups),
        [x, *random.uniform(0.5, 2, (2, groups * width))],
        dtype,
        layout,
        device,
    )


RESIZERS = {
    "nearest": functional.interpolate,
    "centres": lambda x, size: functional.interpolate(x, size, None, "bilinear"),
    "corners": lambda x, size: functional.interpolate(x, size, None, "bilinear", True),
    "average": functional.adaptive_avg_pool2d,
    "max": functional.adaptive_max_pool2d,
}
resizings = st.tuples(
    st.sampled_from(list(RESIZERS)),
    st.sampled_from([1, 3, 8, 21, 70]),
    pairs(1, 13),
    pairs(1, 20),
    dtypes,
    layouts,
)


def check_resizing(mode, channels, old, new, dtype, layout, device=None):
    def expected(x):
        if mode == "max":
            return reference.adaptive_max_pool(x, new)
        return reference.resize(x, new, mode)

    x = np.random.default_rng(0).integers(1, 9, (2, channels, *old))  # with ties
    reference.check(lambda x: RESIZERS[mode](x, new), expected, [x], dtype, layout, device)


embeddings = st.tuples(
    st.sampled_from([1, 3, 50, 400]),
    st.sampled_from([1, 7, 64, 530]),
    st.sampled_from([(), (5,), (9, 31)]),
    st.sampled_from([None, 0]),
    dtypes,
    layouts,
)


def check_embedding(count, features, shape, padding, dtype, layout, device=None):
    random = np.random.default_rng(0)
    ids = np.asarray(count * random.random(shape) ** 3).astype(int)  # a few are common
    reference.check(
        lambda weight: functional.embedding(tensor.from_numpy(ids, device), weight, padding),
        lambda weight: reference.embedding(weight, ids, padding),
        [random.standard_normal((count, features))],
        dtype,
        layout,
        device,
    )


cross_entropies = st.tuples(
    st.integers(1, 300), st.integers(2, 130), st.booleans(), dtypes, layouts
)


def check_cross_entropy(batch, classes, soft, dtype, layout, device=None):
    random = np.random.default_rng(0)
    labels = random.integers(classes, size=batch)
    if soft:
        labels = random.dirichlet(np.ones(classes), batch).astype(dtype)
    reference.check(
        lambda x: functional.softmax_cross_entropy(x, labels, reduction="none"),
        lambda x: reference.softmax_cross_entropy(x, labels),
        [2 * random.standard_normal((batch, classes))],
        dtype,
        layout,
        device,
    )
