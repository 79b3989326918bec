"""The GPU's own passes, and the ways that only large tensors take. None changes a result."""

import nn_reference as reference
import numpy as np
import pytest
from network_calls import CALLS
from numpy.testing import assert_allclose, assert_array_equal
from replaying import arrays, assert_same, operations, same_both_ways

import cysinga as cs
from cysinga import functional, layer, loss, opt, tensor
from cysinga._backends.cuda.kernels import concatenate


def stage(filters, **options):
    return [layer.Conv2d(filters, 3, padding=1, **options), layer.BatchNorm2d()]


def convnet():
    block = layer.Residual([*stage(8), layer.ReLU(), *stage(8)], activation=layer.ReLU())
    rest = [*stage(5, stride=2), layer.ReLU(), *stage(8, bias=False), layer.MaxPool2d(2)]
    rest += [*stage(8, groups=8), layer.LRN(3), layer.AvgPool2d(2)]
    return [*stage(8), layer.ReLU(), block, *rest, layer.Flatten(), layer.Linear(3)], (3, 3, 8, 8)


def transformer():
    block = layer.TransformerEncoderLayer(16, 2, 24, 0.0, "gelu", batch_first=True, norm_first=True)
    return [block, layer.Flatten(), layer.Linear(3)], (3, 5, 16)


@pytest.mark.parametrize("mode", ["highest", "high", "bfloat16", "float16"])
@pytest.mark.parametrize("make", [convnet, transformer])
def test_training_gives_the_bits_of_eager_mode(tensor_cores, whole_depth, make, mode):
    names, mixed = set(), mode if mode.endswith("16") else None
    cs.set_matmul_precision("highest" if mixed else mode)

    def scenario():
        layers, shape = make()
        net = cs.FeedForwardNet(layers).build(shape).to_device(tensor_cores)
        net.compile(opt.AdamW(lr=0.01), loss.SoftmaxCrossEntropy(), mixed_precision=mixed)
        x, y = np.random.default_rng(0).standard_normal(shape, "float32") + 3, np.arange(3)
        yield net.train_on_batch(x, y)[0]
        yield net.train_on_batch(x, y)[0]
        names.update(operations(lambda: net.train_on_batch(x, y)))
        yield net.state_dict(), net.optimizer.state_dict(), [p.grad for p in net.parameters()]

    same_both_ways(scenario)
    if make is convnet:
        assert "conv2d + batch_statistics" in names
        assert any(n.startswith("conv2d_input") and "parameter_gradients" in n for n in names)


@pytest.mark.parametrize("make", [opt.Adam, lambda *p: opt.SGD(*p, momentum=0.5), opt.RMSProp])
def test_an_optimizer_takes_a_launch_for_dozens_of_parameters(gpu, emulated, make):
    def scenario():
        weights = [layer.Parameter(tensor.randn(1 + n**3 // 20, device=gpu)) for n in range(50)]
        for n, weight in enumerate(weights):
            weight.lr_mult, weight.grad = n, tensor.randn(weight.shape, device=gpu)
        optimizer = make(weights)
        step = cs.graph.replay(optimizer.step)
        for _ in range(3):
            if emulated:
                emulated.counts.clear()
            with cs.profile():  # which launches the kernels one by one
                step()
            launches.append(emulated and emulated.counts["launches"])
        yield weights, optimizer.state_dict()

    launches = []
    same_both_ways(scenario)
    assert not emulated or launches[2] >= 50 > 8 >= launches[5]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("call", CALLS, ids=lambda call: call.name)
def test_16_bits_give_float32s_results_rounded(gpu, call, dtype):
    cs.seed(0)
    expected, unit = call.results("float32"), 2.0 ** (-9 if dtype == "float16" else -6)
    for ours, theirs in zip(call.results(dtype, gpu), expected, strict=True):
        assert_allclose(ours.astype("float32"), theirs, 0, unit * abs(theirs).max(initial=1))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("shape", [(129, 264), (131, 257)])
def test_large_elementwise_operations_equal_the_cpus(gpu, dtype, shape):
    def results(device):
        random = np.random.default_rng(0)
        x, wide = (
            tensor.from_numpy(random.standard_normal(shape, "float32"), device) for _ in "xw"
        )
        x = x.as_type(dtype)
        yield from (x * x[:, :1], x + wide, x[:, 1:] * 3, x[::-1, ::-1] - x[0], x > 0)
        yield tensor.where(x > 0, x, wide)

    assert_same([*results(gpu)], [*results(None)])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64"])
@pytest.mark.parametrize("axes", [0, (0, 1), 1, 2, None])
def test_large_sums_do_not_depend_on_the_address(gpu, dtype, axes):
    values = np.random.default_rng(0).standard_normal((9, 100, 40)).astype(dtype)
    found = []
    for layout in ("row-major", "misaligned"):
        flat = reference.laid_out(values.reshape(-1), layout, gpu)
        found.append(arrays([flat.reshape(values.shape).sum(axes), tensor.norm(flat)]))
    assert_same(*found)
    exact, error = values.astype("float64"), {"float32": 3e-7, "bfloat16": 2**-8}.get(dtype, 1e-15)
    assert_allclose(
        found[0][0].astype(float), exact.sum(axes), 0, error * np.abs(exact).sum(axes).max()
    )
    assert_allclose(found[0][1].astype(float), np.linalg.norm(exact), 4 * error)


def test_large_parts_are_joined_one_by_one(gpu, monkeypatch, fresh_plans):
    monkeypatch.setattr(concatenate, "LARGE_PART", 1)
    parts = [np.arange(6.0 * n).reshape(2, n, 3) for n in (4, 0, 1)]
    joined = tensor.concatenate([tensor.from_numpy(part, gpu) for part in parts], 1)
    assert_array_equal(tensor.to_numpy(joined), np.concatenate(parts, 1))


def test_a_long_row_of_scores_whose_largest_keeps_rising(gpu):
    x = np.linspace(-60, 30, 3 * 9001, dtype=np.float32).reshape(3, -1)
    x[1, :5000] = -np.inf
    powers = np.exp(x - x.max(1, keepdims=True).astype("float64"))
    found = tensor.to_numpy(functional.softmax(tensor.from_numpy(x, gpu)))
    assert_allclose(found, powers / powers.sum(1, keepdims=True), 3e-6)
