"""Training with activations of 16 bits, on the CPU. The GPU's tests run these again there."""

import copy
import pickle

import numpy as np
import pytest
from mixed_precision_checks import *  # noqa: F403
from network_calls import CALLS

import cysinga as cs
from cysinga import functional, graph, layer, loss, opt, tensor


@pytest.fixture
def place():
    return cs.device.get_default_device()


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call.name)
def test_every_network_function_works_under_autocast(call):
    expected = call.results("float32")
    cs.seed(0)
    with cs.autocast("bfloat16"):
        found = call.results("float32")
    for ours, theirs in zip(found, expected, strict=True):
        allowed = 2**-5 * abs(theirs).max(initial=1)
        np.testing.assert_allclose(ours.astype("float32"), theirs, 0, allowed)


def test_the_gradients_are_those_of_pytorchs_autocast(rng):
    torch = pytest.importorskip("torch")
    net = cs.FeedForwardNet([layer.Linear(20, 30), layer.Tanh(), layer.Linear(30, 4)])
    theirs = torch.nn.Sequential(torch.nn.Linear(20, 30), torch.nn.Tanh(), torch.nn.Linear(30, 4))
    for parameter in net.parameters():  # which PyTorch rounds, and the CPU does not
        parameter.set_value(parameter.detach().as_type("bfloat16"))
    theirs.load_state_dict({k: torch.from_dlpack(v.clone()) for k, v in net.state_dict().items()})
    x, y = rng.standard_normal((16, 20), "float32"), rng.integers(0, 4, 16)
    with torch.autocast("cpu", torch.bfloat16):
        expected = torch.nn.functional.cross_entropy(theirs(torch.tensor(x)), torch.tensor(y))
    expected.backward()
    net.compile(opt.SGD(), loss.SoftmaxCrossEntropy(), mixed_precision="bfloat16")
    assert net.train_on_batch(x, y)[0].item() == pytest.approx(expected.item(), 1e-5)
    for ours, parameter in zip(net.parameters(), theirs.parameters(), strict=True):
        exact = parameter.grad.numpy()
        np.testing.assert_allclose(ours.grad, exact, 0, 2**-7 * abs(exact).max())


def test_a_replayed_function_is_recorded_apart_under_autocast():
    product, x = graph.replay(functional.linear), tensor.ones((2, 2))
    for _ in range(2):
        assert product(x, x.clone()).dtype == "float32"
        with cs.autocast("float16"):
            assert product(x, x.clone()).dtype == "float16"


def test_float64_is_left_alone():
    with cs.autocast("bfloat16"):
        assert layer.Linear(2, dtype="float64")(tensor.ones((1, 3))).dtype == "float64"


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))])
def test_a_copy_goes_on_alike(duplicate, rng):
    net = cs.FeedForwardNet([layer.Linear(3, 4), layer.BatchNorm1d(4), layer.Linear(4, 1)])
    net.compile(opt.Adam(), loss.MSE(), mixed_precision=tensor.float16)
    x = rng.standard_normal((8, 3), "float32")
    net.train_on_batch(x, x[:, :1])
    losses = [
        [n.train_on_batch(x, x[:, :1])[0].item() for _ in range(4)] for n in (duplicate(net), net)
    ]
    assert losses[0] == losses[1]


@pytest.mark.parametrize("value", ["float32", "bf16", True, 16, np.dtype("int32")])
def test_another_value_is_refused_and_changes_nothing(value):
    net = cs.FeedForwardNet([layer.Linear(1)]).compile(first := opt.SGD(), loss.MSE())
    with pytest.raises(ValueError, match="mixed_precision must be 'bfloat16', 'float16' or None"):
        net.compile(opt.Adam(), loss.MSE(), mixed_precision=value)
    assert net.optimizer is first


def test_compressed_gradients_are_refused_in_float16():
    with pytest.raises(ValueError, match="compression"):
        cs.FeedForwardNet([layer.Linear(1)]).compile(
            opt.DistOpt(opt.SGD(), top_k=0.1), loss.MSE(), mixed_precision="float16"
        )


@pytest.mark.parametrize(
    "function",
    [
        *(tensor.sum, tensor.cumsum, tensor.prod, tensor.cumprod, tensor.norm, tensor.var),
        *(tensor.square, tensor.logsumexp, tensor.softmax, tensor.log_softmax),
        *(lambda x: x**2, lambda x: tensor.exp(x / 2048), lambda x: tensor.rsqrt(x * 0 + 2**-24)),
    ],
)
def test_what_could_overflow_gives_float32(function):
    x = tensor.from_numpy(np.float16([60000, 59968, 20000]), requires_grad=True)
    expected = function(x.detach().as_type("float64"))
    with cs.autocast("float16"):
        y = function(x)
    assert y.dtype == "float32"
    np.testing.assert_allclose(y, expected, 1e-5, 1e-12)
    assert function(x).dtype == "float16"


def test_parameters_outside_the_optimizer_get_unscaled_gradients(rng):
    x, found = rng.standard_normal((8, 3), "float32") / 100, []
    for dtype in (None, np.float16):
        cs.seed(0)
        net = cs.FeedForwardNet([layer.Linear(3, 4), layer.Linear(4, 1)])
        net.compile(opt.SGD(net[1].parameters(), lr=0), loss.MSE(), mixed_precision=dtype)
        for _ in range(3):
            net.train_on_batch(x, x[:, :1])
        found.append(tensor.to_numpy(net[0].bias.grad))
    np.testing.assert_allclose(*found, 1e-2)


def test_an_optimizers_state_goes_from_one_precision_to_another():
    nets = [
        cs.FeedForwardNet([layer.Linear(2, 1)]).compile(opt.Adam(), loss.MSE(), mixed_precision=n)
        for n in ("float16", "bfloat16")
    ]
    for source, target in (nets, nets[::-1]):
        source.train_on_batch(np.ones((2, 2)), np.ones((2, 1)))
        target.optimizer.load_state_dict(source.optimizer.state_dict())
        assert target.optimizer.steps == source.optimizer.steps
