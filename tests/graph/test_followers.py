"""Kernels that share a pass over memory give the bits of eager mode, and do share it."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from replaying import operations, plans_made_by, same_both_ways

import cysinga as cs
from cysinga import autograd, functional, graph, layer, loss, opt, tensor
from cysinga._backends.cpu import runtime


class Lambda(layer.Layer):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.body = function, cs.FeedForwardNet(layers)

    def forward(self, x):
        return self.function(x, self.body(x))


def relu6(x, y):
    return tensor.clip(y, 0, 6)


def residual(x, y):
    return x + y


def conv_block(filters, size, activation=relu6, **options):
    conv = layer.Conv2d(filters, size, padding=size // 2, bias=False, **options)
    return Lambda(activation, conv, layer.BatchNorm2d())


def mobile_net(width):
    wide = 3 * width
    inverted = conv_block(wide, 1), conv_block(wide, 3, groups=wide), conv_block(width, 1, itself)
    return [
        conv_block(width, 3, lambda x, y: functional.silu(y)),
        Lambda(residual, *inverted),
        conv_block(width, 3, lambda x, y: functional.relu(x + y)),
        conv_block(width, 5, groups=width, stride=2),
    ]


def itself(x, y):
    return y


def encoder(width):
    options = {"dropout": 0.2, "activation": "gelu", "batch_first": True}
    return [
        layer.Linear(width),
        layer.TransformerEncoderLayer(width, 2, 4 * width, **options),
        layer.TransformerEncoderLayer(width, 2, 3 * width, norm_first=True, **options),
        layer.RMSNorm(width),
    ]


def trainer(layers, shape, fixed_statistics=False):
    net = cs.FeedForwardNet([*layers, layer.Flatten(), layer.Linear(4)]).build(shape)
    if fixed_statistics:
        for parameter in net.freeze().parameters():
            parameter.requires_grad = True
    net.use_graph = True
    net.compile(opt.SGD(lr=0.01, momentum=0.9), loss.SoftmaxCrossEntropy())
    return net, lambda: net.train_on_batch(tensor.randn(shape), tensor.randint(0, 4, shape[0]))


def check_training(make, *arguments):
    def scenario():
        net, step = trainer(make(), *arguments)
        yield step(), step(), net.state_dict(), [each.grad for each in net.parameters()]

    same_both_ways(scenario)


@pytest.mark.parametrize("fixed_statistics", [False, True])
@pytest.mark.parametrize(("width", "threads"), [(12, 3), (37, 1), (64, 2)])
def test_convolutions_with_batch_norm(variant, width, threads, fixed_statistics):
    cs.set_num_threads(threads)
    check_training(lambda: mobile_net(width), (5, 3, 22, 26), fixed_statistics)


@pytest.mark.parametrize("int16", [False, True])
@pytest.mark.parametrize(("width", "threads"), [(50, 3), (128, 2)])
def test_transformers(variant, width, threads, int16):
    cs.set_num_threads(threads)
    runtime.set_precision(runtime.INT16_ALWAYS if int16 else runtime.FLOAT32_PRODUCTS)
    check_training(lambda: encoder(width), (11, 47, 9))


@pytest.mark.parametrize(
    ("fixed_statistics", "fused"),
    [
        (False, "conv2d + batch_statistics"),
        (False, "batch_norm + clamp"),
        (False, "conv2d_input_gradient + batch_norm + clamp' + batch_norm_parameter_gradients"),
        (True, "conv2d + batch_norm + clamp"),
        (True, "conv2d + batch_norm + add + relu"),
    ],
)
def test_batch_norm_is_fused_both_ways(fixed_statistics, fused):
    assert fused in operations(trainer(mobile_net(32), (5, 3, 22, 26), fixed_statistics)[1])


def test_gelu_dropout_and_layer_norm_are_fused_both_ways():
    names = operations(trainer(encoder(128), (11, 47, 9))[1])
    assert "matmul + drop + add + layer_norm" in names
    for kernel in "gelu", "gelu'", "layer_norm_gradient":
        assert [n for n in names if n.startswith("matmul") and kernel in n.split(" + ")], kernel


def test_the_output_of_batch_norm_is_never_stored():
    layers = [conv_block(32, 1), conv_block(32, 1), layer.Conv2d(2, 1)]
    plans = plans_made_by(trainer(layers, (5, 3, 22, 26))[1])
    stages = [stage for plan in plans for node in plan.nodes for stage in node.stages]
    assert [s.outputs[0].buffer.role for s in stages if s.kernel == "batch_norm"] == ["local"] * 4


STEPS = {
    "product": lambda a, b, w: a @ w,
    "transposed product": lambda a, b, w: (w @ a.T).T,
    "sum": lambda a, b, w: a + b,
    "by column": lambda a, b, w: a * w[0],
    "by row": lambda a, b, w: a - b.mean(1, keepdims=True),
    "by its first row": lambda a, b, w: a + b[0],
    "flipped": lambda a, b, w: a + b.flip(0),
    "reshaped": lambda a, b, w: (a.reshape(-1, 2) * w[0, :2]).reshape(a.shape),
    "mask": lambda a, b, w: tensor.where(a > b, a, 0.5),
    "double": lambda a, b, w: (a.as_type("float64") * 3).as_type("float32"),
    "gelu": lambda a, b, w: functional.gelu(a),
    "layer norm": lambda a, b, w: functional.layer_norm(a, len(w), w[0], w[1]),
    "batch norm": lambda a, b, w: functional.batch_norm(a, None, None, w[0], w[1], training=True),
    "dropout": lambda a, b, w: functional.dropout(a, 0.3),
}
places = st.integers(0, 3)
programs = st.lists(st.tuples(st.sampled_from(list(STEPS)), places, places), min_size=2, max_size=9)


@settings(max_examples=120)
@given(programs, st.sampled_from([(1500, 24), (333, 130), (70, 600)]), places, st.booleans())
def test_any_program(program, shape, kept, in_place):
    def scenario():
        x, state = tensor.randn(shape), tensor.randn(shape)
        w = (tensor.randn((shape[1], shape[1])) / shape[1] ** 0.5).detach()
        w.requires_grad = True

        @graph.replay
        def step(x):
            values = [x, state.clone(), x @ w]
            for name, a, b in program:
                values.append(STEPS[name](values[~a % len(values)], values[~b % len(values)], w))
                if in_place:
                    state[...] = values[-1].detach() * 0.5 + state
            (gradient,) = autograd.grad((values[-1] * values[2]).sum(), [w])
            return values[~kept].detach(), gradient

        yield step(x), step(x * 2), state

    cs.set_num_threads(3)
    same_both_ways(scenario)


def test_each_kernel_keeps_its_own_treatment_of_denormals():
    def scenario():
        x, w = tensor.full((4, 32, 20, 20), 1e-20), tensor.ones((32, 32, 1, 1))
        with autograd.no_grad():
            y = graph.replay(lambda x: functional.conv2d(x, w) * 1e-22)(x)
        assert 0 < y.min().item() < np.finfo("float32").tiny
        yield y

    same_both_ways(scenario)


def test_a_write_does_not_move_ahead_of_an_error():
    x, w, total = tensor.ones((600, 64)), tensor.ones((64, 64)), tensor.zeros((600, 64))

    @graph.replay
    def step(index):
        y = x @ w
        row = x[index]
        total[...] += y
        return row

    step(np.array([0]))
    with pytest.raises(IndexError):
        step(np.array([600]))
    assert total.max().item() == 64
