"""MultiheadAttention and TransformerEncoderLayer."""

import numpy as np
import pytest

from cysinga import functional, layer, tensor

pytestmark = pytest.mark.filterwarnings("ignore:Support for mismatched")


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


def hidden(*shape):
    """A mask that leaves each query its first key."""
    return (normal(*shape) > 0.3) & (np.arange(shape[-1]) > 0)


def close(found, expected):
    np.testing.assert_allclose(found.detach(), expected.detach(), atol=2e-6)


def test_attention_follows_its_formula():
    attend, x = layer.MultiheadAttention(2, batch_first=True), tensor.randn((3, 5, 8))
    padding = tensor.arange(5) >= tensor.from_numpy(np.array([[5], [2], [0]]))
    y, weights = attend(x, x, x, padding, average_attn_weights=False, is_causal=True)
    projected = functional.linear(x, attend.in_proj_weight, attend.in_proj_bias)
    q, k, v = projected.reshape(3, 5, 3, 2, 4).transpose(2, 0, 3, 1, 4)
    expected = (q @ k.mT / 2).exp().tril() * ~padding[:, None, None]
    expected = expected / (expected.sum(-1, keepdims=True) + 1e-30)
    close(weights, expected)
    close(y, attend.out_proj((expected @ v).swapaxes(1, 2).reshape(3, 5, 8)))
    quick, nothing = attend(x, x, x, padding, need_weights=False, is_causal=True)
    close(quick, y)
    assert nothing is None


@pytest.mark.parametrize("norm_first", [False, True])
def test_a_causal_block_does_not_see_ahead(norm_first):
    block = layer.TransformerEncoderLayer(8, 2, 16, norm_first=norm_first).eval()
    x = tensor.randn((6, 3, 8))
    close(block(x, is_causal=True)[:4], block(x[:4], is_causal=True))
    assert (abs(block(x)[:4] - block(x[:4])) > 1e-3).any()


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
def test_multihead_attention_against_pytorch(settings, shapes, options, need_weights, compare):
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
def test_transformer_encoder_layer_against_pytorch(settings, options, compare):
    compare("TransformerEncoderLayer", (8, 2, 12, 0.0), settings, normal(3, 5, 8), **options)


def test_mistakes_are_named():
    x, attend = tensor.zeros((5, 3, 4)), layer.MultiheadAttention(4, 2)
    for call, message in [
        (lambda: layer.MultiheadAttention(10, 4), "does not divide"),
        (lambda: attend(x, x[:, :1], x[:, :1]), "do not match"),
        (lambda: attend(x, x[..., :2], x), "kdim and vdim"),
        (lambda: attend(x, x, x, tensor.zeros((5, 3))), r"key_padding_mask must be \(3, 5\)"),
        (lambda: attend(x, x, x, tensor.zeros((3, 5), "int64")), "boolean or float"),
        (lambda: attend(x, x, x, attn_mask=tensor.zeros((3, 5, 5))), "attn_mask must be"),
        (lambda: layer.TransformerEncoderLayer(4, 2, activation="swish"), "activation"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()
