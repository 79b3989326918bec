import json

import numpy as np
import pytest
from replaying import same_both_ways

import cysinga as cs
from cysinga import functional, layer, loss, metric, opt, tensor

RECURRENT = [layer.RNN, layer.GRU, layer.LSTM]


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


def classifier(kind):
    if kind is layer.TransformerEncoderLayer:
        body = [layer.Linear(16), kind(16, 2, 32, batch_first=True), layer.Flatten()]
    else:
        options = {"num_layers": 2, "dropout": 0.1, "bidirectional": True}
        body = [kind(8, batch_first=True, returns="last", **options), layer.LayerNorm()]
    net = cs.FeedForwardNet([*body, layer.Linear(2)])
    return net.compile(
        opt.SGD(lr=0.05, momentum=0.9), loss.SoftmaxCrossEntropy(), metric.Accuracy()
    )


def ups_and_downs():
    x = np.random.default_rng(0).standard_normal((200, 6, 2)).astype("float32")
    return x, (x[:, -1, 0] > x[:, 2, 0]).astype("int64")


@pytest.mark.parametrize("kind", [*RECURRENT, layer.TransformerEncoderLayer])
def test_a_net_learns_and_is_saved(kind, tmp_path):
    net, (x, y) = classifier(kind), ups_and_downs()
    net.fit(x, y, epochs=60, batch_size=25, verbose=False)
    assert net.evaluate(x, y)["accuracy"] > 0.9
    net.save(tmp_path / "net.safetensors")
    np.testing.assert_array_equal(cs.load(tmp_path / "net.safetensors").predict(x), net.predict(x))


@pytest.mark.parametrize("kind", [*RECURRENT, layer.TransformerEncoderLayer])
def test_replay_gives_the_same_bits(kind):
    def scenario():
        net, (x, y) = classifier(kind).build((1, 6, 2)), ups_and_downs()
        for start in range(0, 40, 10):
            yield net.train_on_batch(x[start : start + 10], y[start : start + 10])
            yield net.predict(x[:7])
        yield net.state_dict()

    same_both_ways(scenario)


def test_lengths_and_masks_are_read_afresh_by_a_replay():
    class Padded(cs.Model):
        use_graph = True

        def __init__(self):
            super().__init__()
            self.block = layer.TransformerEncoderLayer(2, 1, 4, batch_first=True)
            self.lstm = layer.LSTM(2, 4, batch_first=True, returns="last")

        def forward(self, x, lengths):
            padding = tensor.arange(6) >= lengths[:, None]
            return self.lstm(self.block(x, src_key_padding_mask=padding), lengths=lengths)

    def scenario():
        net, x = Padded(), ups_and_downs()[0][:2]
        for lengths in ([6, 1], [2, 3], [0, 5]):
            yield net.predict((x, np.array(lengths)))
        with pytest.raises(ValueError, match="not 7"):
            net.predict((x, np.array([7, 1])))

    same_both_ways(scenario)


@pytest.mark.parametrize(
    "make",
    [
        lambda: layer.RNN(3, 4, nonlinearity="relu", bias=False, bidirectional=True),
        lambda: layer.GRU(4, num_layers=2, weight_spec={"lr_mult": 2}, dtype="float64"),
        lambda: layer.LSTM(3, 4, batch_first=True, returns="last", name="memory"),
        lambda: layer.MultiheadAttention(8, 2, kdim=3, add_bias_kv=True, dropout=0.2),
        lambda: layer.MultiheadAttention(2, bias=False),
        lambda: layer.TransformerEncoderLayer(8, 2, 5, 0.3, functional.gelu, 1e-3, True, True),
        lambda: layer.TransformerEncoderLayer(8, 2, activation=layer.Tanh(), bias=False),
        lambda: layer.LayerNorm((2, 3), eps=0.1, bias=False),
        lambda: layer.LayerNorm(),
    ],
)
def test_a_configuration_makes_the_same_layer(make):
    original = make()
    copy = layer.from_config(json.loads(json.dumps(original.to_config())))
    assert repr(copy) == repr(original)
    settings = {k: v for k, v in vars(original).items() if isinstance(v, int | float | str | tuple)}
    assert {key: vars(copy)[key] for key in settings} == settings


def test_saved_weights_settle_the_sizes():
    for sized, unsized in [
        (layer.LSTM(3, 4), layer.LSTM(4)),
        (layer.MultiheadAttention(8, 2), layer.MultiheadAttention(2)),
        (layer.LayerNorm(5), layer.LayerNorm()),
    ]:
        with pytest.raises(ValueError, match="missing"):
            unsized.load_state_dict({})
        assert unsized.load_state_dict(sized.state_dict()).to_config() == sized.to_config()


@pytest.mark.parametrize(
    "make", [lambda: layer.GRU(2, returns="last"), lambda: layer.TransformerEncoderLayer(2, 1)]
)
def test_a_model_wants_the_batch_axis_stated(make):
    net, (x, y) = cs.FeedForwardNet([make()]), ups_and_downs()
    net.compile(opt.SGD(lr=0.1), loss.SoftmaxCrossEntropy())
    for call in (lambda: net.fit(x, y, verbose=False), lambda: net.predict(x)):
        with pytest.raises(ValueError, match="Pass batch_first=True"):
            call()


def test_mistakes_are_named():
    x, state = tensor.zeros((5, 3, 4)), tensor.zeros((1, 3, 6))
    attend = layer.MultiheadAttention(4, 2)
    for call, message in [
        (lambda: cs.FeedForwardNet([layer.GRU(6), layer.Linear(2)])(x), "returns='sequence'"),
        (lambda: layer.LSTM(6)(x, state), r"the pair \(h_0, c_0\)"),
        (lambda: layer.GRU(6, batch_first=True)(x, state), r"h_0 must be \(1, 5, 6\)"),
        (lambda: layer.GRU(3, 6)(x), "input_size is 3"),
        (lambda: layer.GRU(6)(x[None]), r"\(steps, batch, features\)"),
        (lambda: layer.GRU(6)(x[:0]), "with a step"),
        (lambda: layer.LSTM(4, 6, 2), "keyword-only"),
        (lambda: layer.MultiheadAttention(10, 4), "does not divide"),
        (lambda: attend(x, x[:, :1], x[:, :1]), "do not match"),
        (lambda: attend(x, x[..., :2], x), "kdim and vdim"),
        (lambda: attend(x, x, x, tensor.zeros((5, 3))), r"key_padding_mask must be \(3, 5\)"),
        (lambda: attend(x, x, x, tensor.zeros((3, 5), "int64")), "boolean or float"),
        (lambda: attend(x, x, x, attn_mask=tensor.zeros((3, 5, 5))), "attn_mask must be"),
        (lambda: layer.TransformerEncoderLayer(4, 2, activation="swish"), "activation"),
        (lambda: layer.LayerNorm(3)(x), "does not end in"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()
