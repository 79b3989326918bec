"""The optimizers: their update rules, their settings and their saved state."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

import cysinga as cs
from cysinga import graph, layer, loss, opt, tensor
from cysinga.tensor import from_numpy

CASES = [
    ("SGD", {"lr": 0.1, "momentum": 0.8, "nesterov": True, "weight_decay": 0.1}),
    ("AdaGrad", {}),
    ("AdaGrad", {"lr": 0.3, "eps": 0.1, "weight_decay": 0.1}),
    ("RMSProp", {}),
    ("RMSProp", {"alpha": 0.7, "eps": 0.1, "momentum": 0.6, "weight_decay": 0.1}),
    ("Adam", {}),
    ("Adam", {"lr": 0.1, "betas": (0.5, 0.9), "eps": 0.1, "weight_decay": 0.1}),
    ("AdamW", {}),
    ("AdamW", {"lr": 0.1, "weight_decay": 0.3}),
    ("RMSProp", {"alpha": 0.9, "eps": 0.1, "momentum": 0.5, "centered": True}),
    ("AdamW", {"lr": 0.1, "betas": (0.9, 0.5), "amsgrad": True}),
]


def stepped(optimizer, parameter, gradient):
    parameter.grad = from_numpy(np.array(gradient, parameter.dtype))
    optimizer.step()
    return tensor.to_numpy(parameter)


def written_out(optimizer, value, gradients, lr_mult=1, decay_mult=1):
    """The value after these gradients, in float64."""
    o, name, velocity, squares = optimizer, type(optimizer).__name__, 0, 0
    lr, decay, value = o.lr * lr_mult, o.weight_decay * decay_mult, value.astype(float)
    mean = peak = 0
    for t, g in enumerate(gradients, 1):
        g = g.astype(float) + (name != "AdamW") * decay * value
        if name == "SGD":
            velocity = o.momentum * velocity + g
            step = g + o.momentum * velocity
        elif name == "AdaGrad":
            squares += g**2
            step = g / (np.sqrt(squares) + o.eps)
        elif name == "RMSProp":
            squares = o.alpha * squares + (1 - o.alpha) * g**2
            mean = o.alpha * mean + (1 - o.alpha) * g * o.centered
            step = velocity = o.momentum * velocity + g / (np.sqrt(squares - mean**2) + o.eps)
        else:
            b1, b2 = o.betas
            velocity, squares = b1 * velocity + (1 - b1) * g, b2 * squares + (1 - b2) * g**2
            peak = np.maximum(peak * o.amsgrad, squares)
            step = velocity / (1 - b1**t) / (np.sqrt(peak / (1 - b2**t)) + o.eps)
        value = value - lr * (step + (name == "AdamW") * decay * value)
    return value


@pytest.mark.parametrize(
    ("spec", "lr_mult", "decay", "max_norm"),
    [
        ({}, 1, 0.1, 2),
        ({"lr_mult": 2, "decay_mult": 3}, 2, 0.3, 2),
        ({"decay_mult": 2, "regularizer": opt.L2(0.25)}, 1, 0.5, 2),
        ({"regularizer": opt.L2(0), "constraint": opt.ClipNorm(100)}, 1, 0, 100),
    ],
)
def test_sgd_follows_a_parameters_spec(spec, lr_mult, decay, max_norm, rng):
    value, velocity = rng.normal(size=(3, 4)), 0
    parameter = layer.Parameter(from_numpy(value), **spec)
    sgd = opt.SGD(
        [parameter, parameter],
        lr=lambda epoch: 0.1 / (1 + epoch),
        momentum=lambda epoch: 0.2 * epoch,
        weight_decay=0.1,
        constraint=opt.ClipNorm(2),
    )
    for epoch in range(4):
        gradient = rng.normal(size=(3, 4))
        clipped = gradient * min(1, max_norm / np.linalg.norm(gradient))
        velocity = 0.2 * epoch * velocity + clipped + decay * value
        value = value - 0.1 / (1 + epoch) * lr_mult * velocity
        assert_allclose(stepped(sgd, parameter, gradient), value, rtol=1e-12)
        assert_array_equal(parameter.grad, gradient)
        sgd.epoch += 1


def test_sgd_on_a_schedule_goes_step_for_step_with_pytorch(rng):
    torch = pytest.importorskip("torch")
    value = rng.normal(size=20).astype(np.float32)
    parameter, peer = from_numpy(value, requires_grad=True), torch.tensor(value, requires_grad=True)
    sgd = opt.SGD([parameter], opt.Cosine(0.1, steps=10), momentum=0.9, weight_decay=0.01)
    peer_sgd = torch.optim.SGD([peer], 0.1, momentum=0.9, weight_decay=0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(peer_sgd, 10)
    for _ in range(10):
        peer.grad = torch.tensor(rng.normal(size=20).astype(np.float32))
        peer_sgd.step()
        schedule.step()
        assert_allclose(stepped(sgd, parameter, peer.grad.numpy()), peer.detach(), atol=1e-6)


def test_gradients_accumulate_until_zero_grad():
    weight = layer.Parameter(tensor.zeros((1,)))
    sgd = opt.SGD([weight], lr=1, weight_decay=0.5)
    for _ in range(2):
        (3 * weight).sum().backward()
    sgd.step()
    sgd.zero_grad()
    sgd.step()  # without a gradient there is no decay either
    assert weight.item() == -6


def test_settings_can_change_between_steps():
    weight = layer.Parameter(tensor.zeros((1,)))
    sgd = opt.SGD([weight], lr=1)
    assert stepped(sgd, weight, [1]) == -1
    sgd.lr, sgd.momentum = 2, 0.5
    assert stepped(sgd, weight, [1]) == -3
    assert stepped(sgd, weight, [1]) == -6
    weight.requires_grad = False
    assert stepped(sgd, weight, [1]) == -6


@pytest.mark.parametrize(("dtype", "atol"), [("float32", 3e-6), ("float64", 1e-13)])
@pytest.mark.parametrize(("name", "options"), CASES)
def test_the_update_rules(name, options, dtype, atol, variant, rng):
    value, *gradients = rng.normal(size=(6, 131, 127)).astype(dtype)  # two tasks, and a tail
    always = layer.Parameter(from_numpy(value), lr_mult=2, decay_mult=0.5)
    sometimes = from_numpy(value.T).T
    sometimes.requires_grad = True
    optimizer = getattr(opt, name)([always, sometimes], **options)
    for turn, gradient in enumerate(gradients):
        always.grad = from_numpy(gradient)
        sometimes.grad = from_numpy(gradient) if turn % 2 else None
        optimizer.step()
    assert_allclose(always, written_out(optimizer, value, gradients, 2, 0.5), 0, atol)
    assert_allclose(sometimes, written_out(optimizer, value, gradients[1::2]), 0, atol)


def test_float16_keeps_its_state_in_float32():
    parameter = layer.Parameter(tensor.zeros((3,), tensor.float16))
    adam, gradient = opt.Adam([parameter], lr=0.125), np.float16([1e-4, -1, 0])
    for _ in range(4):
        parameter.grad = from_numpy(gradient)
        adam.step()
    assert_allclose(parameter, [-0.5, 0.5, 0], rtol=1e-3)


@pytest.mark.parametrize(("name", "options"), CASES)
def test_step_for_step_with_pytorch(name, options, rng):
    torch = pytest.importorskip("torch")
    values = [rng.normal(size=shape) for shape in ((3, 5), (7,), ())]
    ours = [from_numpy(value, requires_grad=True) for value in values]
    theirs = [torch.tensor(value, requires_grad=True) for value in values]
    optimizer = getattr(opt, name)(ours, constraint=opt.ClipGlobalNorm(4), **options)
    peer_name = {"AdaGrad": "Adagrad", "RMSProp": "RMSprop"}.get(name, name)
    peer = getattr(torch.optim, peer_name)(theirs, **options)
    for turn in range(12):
        for place, (a, b) in enumerate(zip(ours, theirs, strict=True)):
            gradient, skipped = rng.normal(size=a.shape), turn % 4 == place
            a.grad, b.grad = (
                (None, None) if skipped else (from_numpy(gradient), torch.tensor(gradient))
            )
        optimizer.step()
        torch.nn.utils.clip_grad_norm_(theirs, 4)
        peer.step()
        for a, b in zip(ours, theirs, strict=True):
            assert_allclose(a, b.detach(), rtol=1e-11)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("name", "options"), CASES[::2])
def test_replay_gives_the_same_bits(name, options, rng, weights_of):
    x, y = from_numpy(rng.normal(size=(6, 4))), from_numpy(rng.integers(0, 3, 6))
    options = {**options, "lr": opt.Exponential(0.1, 0.9, steps=1)}

    def trained(wrap):
        cs.seed(0)
        net = cs.FeedForwardNet([layer.Linear(4, 5), layer.Tanh(), layer.Linear(5, 3)])
        optimizer = getattr(opt, name)(
            net.parameters(), constraint=opt.ClipGlobalNorm(0.3), **options
        )

        @wrap
        def step():
            optimizer.zero_grad()
            loss.SoftmaxCrossEntropy()(net(x), y).backward()
            optimizer.step()

        for turn in range(9):
            if turn == 2:
                early = optimizer.state_dict()
            if turn == 4:
                optimizer.load_state_dict(early)
            net[0].freeze() if turn == 6 else net[0].unfreeze()
            step()
        return weights_of(net), optimizer.steps

    assert_equal(trained(graph.replay), trained(lambda step: step))


@pytest.mark.parametrize(("dtype", "size"), [("float16", 6e4), ("float32", 1e30)])
@pytest.mark.parametrize(("name", "options"), CASES[::2])
def test_a_global_clip_equals_scaling_by_hand(name, options, dtype, size, rng):
    """Even where the squares overflow, and the factor underflows, in the gradients' dtype."""
    gradient = (size * rng.uniform(-1, 1, (300, 70))).astype(dtype)
    unit = gradient / np.linalg.norm(gradient.astype(float)).reshape(1)

    def stepped(gradient, constraint):
        parameter = tensor.zeros(gradient.shape, gradient.dtype, requires_grad=True)
        parameter.grad = from_numpy(gradient)
        getattr(opt, name)([parameter], constraint=constraint, **options).step()
        return np.asarray(parameter.detach())

    expected = stepped(unit / 4, None)
    assert_allclose(stepped(gradient, opt.ClipGlobalNorm(0.25)), expected, 1e-3, 1e-7)


@pytest.mark.parametrize(("name", "options"), CASES[::2])
def test_a_state_dict_carries_on(name, options, rng, weights_of):
    x, options = from_numpy(rng.normal(size=(5, 3))), {**options, "lr": opt.Cosine(0.1, steps=6)}

    def train(net, optimizer):
        for _ in range(3):
            optimizer.zero_grad()
            (net(x) ** 2).mean().backward()
            optimizer.step()

    net = layer.Linear(3, 2)
    train(net, optimizer := getattr(opt, name)(net.parameters(), **options))
    twin, state = copy.deepcopy(net), optimizer.state_dict()
    train(net, optimizer)
    other = getattr(opt, name)(twin.parameters(), **options)
    other.load_state_dict({key: np.asarray(value) for key, value in state.items()})
    with pytest.raises(ValueError, match=r"missing: steps; unexpected: 7\.velocity"):
        other.load_state_dict({("7.velocity" if k == "steps" else k): v for k, v in state.items()})
    train(twin, other)
    assert_equal(weights_of(twin), weights_of(net))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: opt.SGD(0.1), TypeError, "the learning rate is lr="),
        (lambda: opt.SGD([]), ValueError, "empty"),
        (lambda: opt.SGD([np.ones(2)]), TypeError, "float Tensors"),
        (lambda: opt.SGD([layer.Linear(1, 1).weight * 2]), ValueError, "result of an operation"),
        (lambda: opt.SGD(lr=-1.0), ValueError, "lr must be at least 0"),
        (lambda: opt.SGD(momentum=np.nan), ValueError, "momentum must be finite"),
        (lambda: opt.SGD().step(), ValueError, "no parameters"),
        (lambda: opt.SGD([tensor.ones(1)], lr=lambda _: None).step(), TypeError, "lr must be a"),
        (lambda: opt.SGD(nesterov=True), ValueError, "needs a momentum"),
        (lambda: opt.Adam(betas=0.9), TypeError, "a pair"),
        (lambda: opt.Adam(betas=(0.9, 1)), ValueError, "below 1"),
        (lambda: opt.Adam([tensor.ones(1)], betas=(lambda _: 1, 0)).step(), ValueError, "below 1"),
        (lambda: opt.AdaGrad(lr=-1), ValueError, "at least 0"),
        (lambda: opt.RMSProp(alpha=2), ValueError, "alpha must be below 1"),
        (lambda: opt.AdamW(constraint=1.0), TypeError, "constraint"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("kind", [opt.SGD, opt.Adam])
def test_read_only_memory_is_refused_before_anything_changes(kind):
    fixed = np.frombuffer(np.ones(2, np.float32).tobytes(), np.float32)
    weights = [tensor.ones(2), tensor.from_dlpack(fixed)]
    for weight in weights:
        weight.requires_grad, weight.grad = True, tensor.ones(2)
    with pytest.raises(ValueError, match="read-only"):
        kind(weights, lr=1.0).step()
    assert [weight.tolist() for weight in weights] == [[1, 1], [1, 1]]
