"""PyTorch's weights, loaded by name, give its values and gradients."""

import numpy as np
import pytest

from cysinga import layer, tensor

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore:Support for mismatched")


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


def hidden(*shape):
    """A mask that leaves each query its first key."""
    return (normal(*shape) > 0.3) & (np.arange(shape[-1]) > 0)


def flat(value):
    if isinstance(value, tuple | list):
        return [leaf for part in value for leaf in flat(part)]
    return [] if value is None else [value]


def run(module, convert, call, arguments, options):
    """The outputs, and then the gradients of the arguments and the parameters."""

    def given(value):
        if isinstance(value, tuple):
            return tuple(map(given, value))
        return convert(value, requires_grad=value.dtype == float)

    arguments = given(arguments)
    options = {k: convert(v) if isinstance(v, np.ndarray) else v for k, v in options.items()}
    outputs = flat(call(*arguments, **options))
    sum((y * convert(normal(*y.shape))).sum() for y in outputs).backward()
    leaves = flat(arguments) + [parameter for _, parameter in module.named_parameters()]
    return [np.asarray(t.detach()) for t in outputs + [leaf.grad for leaf in leaves]]


def compare(kind, sizes, settings, *arguments, torch_call=None, infer=False, **options):
    torch.manual_seed(0)
    theirs = getattr(torch.nn, kind)(*sizes, **settings).double()
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    ours = getattr(layer, kind)(*sizes[infer:], **settings, dtype="float64")
    ours.load_state_dict({name: t.numpy() for name, t in theirs.state_dict().items()})
    assert list(ours.state_dict()) == list(theirs.state_dict())
    call = theirs if torch_call is None else lambda *a, **o: torch_call(theirs, *a, **o)
    expected = run(theirs, torch.tensor, call, arguments, options)
    found = run(ours, tensor.from_numpy, ours, arguments, options)
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-9, atol=1e-10, strict=True)


@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])
@pytest.mark.parametrize(
    ("settings", "shape", "state"),
    [
        ({}, (5, 3, 4), None),
        ({"bias": False, "num_layers": 3}, (5, 4), (3, 6)),
        ({"batch_first": True, "num_layers": 2, "bidirectional": True}, (3, 5, 4), (4, 3, 6)),
    ],
)
def test_recurrent_layers(kind, settings, shape, state):
    states = (
        [(normal(*state), -normal(*state)) if kind == "LSTM" else normal(*state)] if state else []
    )
    compare(kind, (4, 6), settings, normal(*shape), *states, infer=True)


def test_a_relu_rnn():
    compare("RNN", (4, 6), {"nonlinearity": "relu"}, normal(5, 3, 4))


@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])
def test_lengths_are_packed_sequences(kind):
    def packed(module, x, lengths):
        rnn = torch.nn.utils.rnn
        y, state = module(rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False))
        return rnn.pad_packed_sequence(y, True, total_length=6)[0], state

    settings = {"batch_first": True, "num_layers": 2, "bidirectional": True}
    compare(kind, (4, 6), settings, normal(3, 6, 4), torch_call=packed, lengths=np.array([2, 5, 1]))


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize(
    ("settings", "shapes", "options"),
    [
        ({}, [(5, 3, 8), (7, 3, 8), (7, 3, 8)], {"attn_mask": normal(6, 5, 7)}),
        ({"bias": False}, [(5, 8), (7, 8), (7, 8)], {"key_padding_mask": hidden(7)}),
        (
            {"batch_first": True, "kdim": 3, "vdim": 5},
            [(3, 5, 8), (3, 7, 3), (3, 7, 5)],
            {"attn_mask": hidden(5, 7), "key_padding_mask": hidden(3, 7)},
        ),
        (
            {"add_bias_kv": True, "add_zero_attn": True},
            [(5, 3, 8), (7, 3, 8), (7, 3, 8)],
            {"key_padding_mask": hidden(3, 7), "average_attn_weights": False},
        ),
        ({}, [(5, 3, 8)] * 3, {"attn_mask": ~np.tri(5, dtype=bool), "is_causal": True}),
    ],
)
def test_multihead_attention(settings, shapes, options, need_weights):
    inputs = [normal(*shape) * scale for scale, shape in enumerate(shapes, 1)]
    options = options | {"need_weights": need_weights}
    compare("MultiheadAttention", (8, 2), settings, *inputs, infer=True, **options)


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({}, {"src_mask": hidden(3, 3)}),
        (
            {"batch_first": True, "norm_first": True, "activation": "gelu", "bias": False},
            {"src_key_padding_mask": hidden(3, 5)},
        ),
    ],
)
def test_transformer_encoder_layer(settings, options):
    compare("TransformerEncoderLayer", (8, 2, 12, 0.0), settings, normal(3, 5, 8), **options)


@pytest.mark.parametrize("settings", [{}, {"bias": False}, {"elementwise_affine": False}])
@pytest.mark.parametrize("shape", [8, (5, 8)])
def test_layer_norm(shape, settings):
    compare("LayerNorm", (shape,), settings, normal(3, 5, 8), infer=shape == 8)
