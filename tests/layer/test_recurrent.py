"""RNN, GRU and LSTM."""

import numpy as np
import pytest

import cysinga as cs
from cysinga import layer, tensor

RECURRENT = [layer.RNN, layer.GRU, layer.LSTM]


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


def close(found, expected):
    np.testing.assert_allclose(found.detach(), expected.detach(), atol=2e-6)


def first_of(state):
    return state[0] if isinstance(state, tuple) else state


@pytest.mark.parametrize("kind", RECURRENT)
def test_a_state_carries_a_sequence_on(kind):
    net, x = kind(6, num_layers=2), tensor.randn((7, 3, 4))
    whole, _ = net(x)
    start, state = net(x[:4])
    close(tensor.concatenate([start, net(x[4:], state)[0]]), whole)


@pytest.mark.parametrize("kind", RECURRENT)
def test_a_padded_sample_gives_what_it_gives_alone(kind):
    net, x = kind(6, num_layers=2, bidirectional=True, batch_first=True), tensor.randn((3, 7, 4))
    y, state = net(x, lengths=[7, 2, 5])
    for sample, length in enumerate([7, 2, 5]):
        alone, final = net(x[sample, :length])
        close(y[sample, :length], alone)
        close(first_of(state)[:, sample], first_of(final))
        assert not y[sample, length:].any()


def test_last_is_where_each_direction_ends():
    net = layer.GRU(6, num_layers=2, bidirectional=True, batch_first=True, returns="sequence")
    x = tensor.randn((3, 7, 4))
    y = net(x)
    net.returns = "last"
    close(net(x), tensor.concatenate([y[:, -1, :6], y[:, 0, 6:]], 1))


def test_dropout_acts_between_layers_in_training():
    net, x = layer.LSTM(6, num_layers=2, dropout=0.5, returns="sequence"), tensor.randn((7, 3, 4))
    assert (net(x) != net(x)).any()
    assert net(x).all()
    net.eval()
    assert (net(x) == net(x)).all()
    with pytest.warns(UserWarning, match="num_layers=1"):
        layer.LSTM(6, dropout=0.5)


@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])
@pytest.mark.parametrize(
    ("settings", "shape", "state"),
    [
        ({}, (5, 3, 4), None),
        ({"bias": False, "num_layers": 3}, (5, 4), (3, 6)),
        ({"batch_first": True, "num_layers": 2, "bidirectional": True}, (3, 5, 4), (4, 3, 6)),
    ],
)
def test_recurrent_layers_against_pytorch(kind, settings, shape, state, compare):
    states = (
        [(normal(*state), -normal(*state)) if kind == "LSTM" else normal(*state)] if state else []
    )
    compare(kind, (4, 6), settings, normal(*shape), *states, infer=True)


def test_a_relu_rnn_against_pytorch(compare):
    compare("RNN", (4, 6), {"nonlinearity": "relu"}, normal(5, 3, 4))


@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])
def test_lengths_are_packed_sequences(kind, compare):
    def packed(module, x, lengths):
        rnn = pytest.importorskip("torch").nn.utils.rnn
        y, state = module(rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False))
        return rnn.pad_packed_sequence(y, True, total_length=6)[0], state

    settings = {"batch_first": True, "num_layers": 2, "bidirectional": True}
    compare(kind, (4, 6), settings, normal(3, 6, 4), torch_call=packed, lengths=np.array([2, 5, 1]))


def test_mistakes_are_named():
    x, state = tensor.zeros((5, 3, 4)), tensor.zeros((1, 3, 6))
    for call, message in [
        (lambda: cs.FeedForwardNet([layer.GRU(6), layer.Linear(2)])(x), "returns='sequence'"),
        (lambda: layer.LSTM(6)(x, state), r"the pair \(h_0, c_0\)"),
        (lambda: layer.GRU(6, batch_first=True)(x, state), r"h_0 must be \(1, 5, 6\)"),
        (lambda: layer.GRU(3, 6)(x), "input_size is 3"),
        (lambda: layer.GRU(6)(x[None]), r"\(steps, batch, features\)"),
        (lambda: layer.GRU(6)(x[:0]), "with a step"),
        (lambda: layer.LSTM(4, 6, 2), "keyword-only"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()
