"""The passes fire, and change no bit in training and only the rounding in inference."""

import numpy as np
import pytest
from replaying import assert_same, eagerly, operations, plans_made_by, same_both_ways

import cysinga as cs
from cysinga import autograd, graph, layer, loss, metric, opt, tensor
from cysinga.layer import AvgPool2d, BatchNorm2d, Conv2d, Linear, MaxPool2d, ReLU


class Residual(layer.Layer):
    def __init__(self, *layers):
        super().__init__()
        self.body = cs.FeedForwardNet(layers)

    def forward(self, x):
        return cs.functional.relu(self.body(x) + x)


def layers_of(kind, channels, dtype):
    def conv(size=3, width=channels, **options):
        return Conv2d(width, size, **{"padding": size // 2, "dtype": dtype, **options})

    def norm():
        return BatchNorm2d(dtype=dtype)

    def dense():
        return Linear(channels, dtype=dtype)

    return {
        "plain": lambda: [conv(5), ReLU(), conv(5), ReLU(), conv(), ReLU(), conv(1), ReLU()],
        "pooled": lambda: [
            conv(), ReLU(), MaxPool2d(3, stride=2, padding=1), conv(), MaxPool2d(2), ReLU(),
            layer.LRN(3), conv(), ReLU(), AvgPool2d(2),
        ],
        "normed": lambda: [conv(), norm(), ReLU(), conv(bias=False), norm(), ReLU(), MaxPool2d(2)],
        "resized": lambda: [
            conv(), layer.GroupNorm(1, dtype=dtype), ReLU(), layer.AdaptiveMaxPool2d((5, 4)),
            layer.Upsample((7, 9), mode="bilinear"),
            Residual(conv(), layer.GroupNorm(channels, dtype=dtype)), layer.AdaptiveAvgPool2d(4),
        ],
        "residual": lambda: [
            conv(), ReLU(), Residual(conv(), norm(), ReLU(), conv(), norm()), Residual(conv()),
            Residual(conv(1)), Residual(MaxPool2d(3, stride=1, padding=1)),
            Residual(AvgPool2d(3, stride=1, padding=1)),
        ],
        "strided": lambda: [
            conv(7, stride=2), norm(), ReLU(), conv(stride=2), ReLU(), conv(1, stride=2), norm(),
            ReLU(), Residual(conv(dilation=2, padding=2)),
        ],
        "grouped": lambda: [
            conv(1, 2 * channels), ReLU(), Residual(conv(3, 2 * channels, groups=2), norm()),
            conv(groups=channels), ReLU(), Residual(conv(groups=channels), norm()),
            conv(groups=channels, stride=2), ReLU(),
        ],
        "dense": lambda: [
            layer.Flatten(), dense(), ReLU(), Residual(dense(), ReLU(), dense()), layer.Dropout(),
            dense(), layer.Tanh(),
        ],
    }[kind]()  # fmt: skip


KINDS = ["plain", "pooled", "normed", "resized", "residual", "strided", "grouped", "dense"]


def net_of(kind, channels=16, dtype="float32", size=12):
    net = cs.FeedForwardNet(layers_of(kind, channels, dtype))
    net.add(layer.Flatten()).add(Linear(4, dtype=dtype)).build((1, 3, size, size))
    net.use_graph = True
    sgd = opt.SGD(lr=0.02, momentum=0.9, weight_decay=0.01)
    return net.compile(sgd, loss.SoftmaxCrossEntropy(), metric.Accuracy())


def batch(count=4, size=12):
    return tensor.randn((count, 3, size, size)), tensor.randint(0, 4, count)


def check_training(*settings, size=12):
    def scenario():
        net = net_of(*settings, size=size)
        for _ in range(3):
            yield net.train_on_batch(*batch(size=size))
        yield net.state_dict(), [parameter.grad for parameter in net.parameters()]

    same_both_ways(scenario)


@pytest.mark.parametrize(("channels", "size"), [(5, 9), (32, 12)])
@pytest.mark.parametrize("kind", KINDS)
def test_training_gives_the_bits_of_eager_mode(kind, channels, size, variant):
    cs.set_num_threads(1 + size % 2)
    check_training(kind, channels, size=size)


@pytest.mark.parametrize("dtype", ["float16", "float64"])
@pytest.mark.parametrize("kind", KINDS)
def test_so_do_other_dtypes(kind, dtype):
    check_training(kind, 6, dtype)
    net, (x, y) = net_of(kind, 6, dtype), batch()
    names = operations(lambda: net.train_on_batch(x, y))
    assert not [name for name in names if name.startswith(("conv2d", "matmul")) and "+" in name]


def test_so_does_training_on_top_of_frozen_layers():
    def scenario():
        net = net_of("residual", 32)
        net.train_on_batch(*batch())
        net.freeze()[-1].unfreeze()
        for _ in range(2):
            yield net.train_on_batch(*batch()), net.state_dict()

    same_both_ways(scenario)


def check_inference(net, x):
    found = net.predict(x)
    with eagerly():
        expected = net.predict(x)
    assert (
        np.abs(found - expected).max() <= 100 * np.finfo(found.dtype).eps * np.abs(expected).max()
    )
    assert_same(net.predict(x), found)


@pytest.mark.parametrize(("channels", "size", "count"), [(5, 9, 3), (32, 16, 1), (24, 8, 5)])
@pytest.mark.parametrize("kind", KINDS)
def test_inference_is_eager_within_rounding(kind, channels, size, count, variant):
    net = net_of(kind, channels, size=size)
    for name, value in (state := net.state_dict()).items():
        if value.ndim == 1:
            value.uniform(0.5 if "var" in name else -1, 1.5)
    check_inference(net.load_state_dict(state), batch(count, size)[0])


def test_float64_inference_keeps_its_precision():
    net = net_of("residual", 6, "float64")
    net.train_on_batch(*batch())
    check_inference(net, batch()[0])


def change_through(share):
    def change(net):
        for state in (net[0].weight, net[1].running_var):
            share(state.detach())[...] *= 2

    return change


CHANGES = {
    "training": lambda net: net.train_on_batch(*batch()),
    "loading": lambda net: net.load_state_dict(net_of("normed").state_dict()),
    "filling": lambda net: net[1].running_mean.gaussian(),
    "a view": lambda net: net[3].weight.detach()[0].gaussian(),
    "eps": lambda net: setattr(net[1], "eps", 1.0),
    "a new buffer": lambda net: setattr(net[1], "running_mean", tensor.randn(16)),
    "a new parameter": lambda net: setattr(net[0], "bias", layer.Parameter(tensor.randn(16))),
    "asarray": change_through(np.asarray),
    "dlpack": change_through(lambda x: np.asarray(tensor.from_dlpack(np.from_dlpack(x)))),
    "the winograd switch": lambda net: cs.set_winograd(False),
}


@pytest.mark.parametrize("change", CHANGES)
def test_folded_constants_follow_the_weights(change):
    if change == "dlpack" and not np.from_dlpack(np.zeros(1)).flags.writeable:
        pytest.skip("this NumPy makes all that it takes through DLPack read-only")
    net, (x, _) = net_of("normed"), batch()
    net.predict(x)
    for _ in range(2):
        CHANGES[change](net)
        check_inference(net, x)


def test_folded_constants_follow_an_array_that_is_kept():
    net, (x, _) = net_of("normed"), batch()
    weights = np.asarray(net[0].weight.detach())
    for _ in range(3):
        weights *= 2
        check_inference(net, x)


@pytest.mark.parametrize(
    ("kind", "fused"),
    [
        ("plain", {"conv2d + relu", "conv2d_input_gradient + relu'"}),
        ("pooled", {"avg_pool2d_gradient + relu'"}),
        ("residual", {"batch_norm + add + relu", "conv2d_input_gradient + add + relu'"}),
        ("dense", {"matmul + relu", "matmul + add + relu", "matmul + relu'"}),
    ],
)
def test_epilogues_are_absorbed(kind, fused):
    net, (x, y) = net_of(kind), batch()
    assert fused <= operations(lambda: net.train_on_batch(x, y))


@pytest.mark.parametrize("bounds", [(0, 6), (-0.5, 0.1), (0.0, 1e-30), (1, -1), (np.nan, 1)])
@pytest.mark.parametrize("producer", ["matmul", "conv2d", "depthwise"])
def test_a_clamp_between_numbers_is_an_epilogue(variant, producer, bounds):
    def make(x, w):
        if producer == "matmul":
            y = x.reshape(-1, 19) @ w[:, :, 0, 0]
        else:
            groups = 19 if producer == "depthwise" else 1
            y = cs.functional.conv2d(x, w[:, : 19 // groups], groups=groups)
        return cs.functional.relu(tensor.clip(y, *bounds))

    def scenario():
        x, w = tensor.randn((2, 19, 9, 9)), tensor.randn((19, 19, 3, 3))
        x[0, 0, 0, 0], x[1, 3, 8, 8] = np.nan, np.inf
        step = graph.replay(make)
        yield step(x, w)
        names.append(operations(lambda: step(x, w)))

    names = []
    same_both_ways(scenario)
    assert bool({"matmul + clamp", "conv2d + clamp"} & names[1]) == (bounds[0] < bounds[1])


def test_the_gradient_of_relu_moves_behind_max_pooling():
    net, (x, y) = net_of("normed"), batch()
    plans = plans_made_by(lambda: net.train_on_batch(x, y))
    nodes = [node for plan in plans for node in plan.nodes]
    assert [s.outputs[0].shape for s in nodes if "relu_gradient" in s.kernel] == [(4, 16, 6, 6)]


def test_inference_folds_and_prepares_once():
    net, (x, _) = net_of("normed", 32), batch()
    assert "conv2d_prepare" in operations(lambda: net.predict(x))
    later = operations(lambda: net.predict(x))
    assert "conv2d + batch_norm + relu" in later
    assert not {"conv2d_prepare", "batch_norm", "multiply", "rsqrt"} & later


def test_dead_code_is_dropped_and_chains_are_joined():
    @graph.replay
    def step(x):
        tensor.exp(x @ x)
        return tensor.tanh(x * 2 + 1)

    x = tensor.randn((4, 4))
    assert operations(lambda: step(x)) == {"multiply + add + tanh"}


def test_unused_work_still_raises():
    step = graph.replay(lambda x, i: (x[i], None)[1])
    step(tensor.ones(3), np.array([2]))
    with pytest.raises(IndexError):
        step(tensor.ones(3), np.array([3]))


def test_temporaries_share_an_arena():
    net = cs.FeedForwardNet([part for _ in range(20) for part in (Linear(64, 64), layer.Softmax())])
    step, x = autograd.no_grad()(graph.replay(net)), tensor.randn((256, 64))
    plan = max(plans_made_by(lambda: step(x)), key=lambda plan: len(plan.nodes))
    temporaries = {b for node in plan.nodes for b in node.written() if b.role == "temporary"}
    assert plan.arena_size < sum(buffer.size for buffer in temporaries) / 10


@pytest.mark.parametrize("threads", [1, 3])
def test_dense_layers_over_steps_are_packed_once_and_fused(variant, threads):
    cs.set_num_threads(threads)
    net = cs.FeedForwardNet([layer.Linear(530, 300), layer.ReLU(), layer.Linear(300, 21)])
    x = tensor.randn((3, 11, 530))
    assert "matmul_prepare" in operations(lambda: net.predict(x))
    for _ in range(2):
        assert not {"matmul_prepare", "relu"} & operations(lambda: net.predict(x))
        with autograd.no_grad():
            assert_same(net.predict(x), net(x))
        net[0].weight.gaussian(0, 0.1)
        assert_same(net.predict(x), net(x))


def test_recordings_for_many_lengths_share_their_packed_weights():
    net = cs.FeedForwardNet([layer.Linear(512, 512), layer.ReLU(), layer.Linear(512, 64)])
    inputs = [tensor.randn((1, length, 512)) for length in range(20, 40)]
    device = inputs[0].device
    assert "matmul_prepare" in operations(lambda: net.predict(inputs[0]))
    before = device.memory_stats()["in_use"]
    for x in inputs:
        for _ in range(9):
            net.predict(x)
    assert not [x for x in inputs if "matmul_prepare" in operations(lambda x=x: net.predict(x))]
    for x in inputs[::7]:
        net[0].weight.gaussian(0, 0.1)
        for each in (x, inputs[1]):
            with autograd.no_grad():
                assert_same(net.predict(each), net(each))
    assert device.memory_stats()["in_use"] - before < 512 * 512 * 4
