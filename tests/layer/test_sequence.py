"""Recurrent and attention layers in a model: trained, replayed, saved, and given batches."""

import json

import numpy as np
import pytest
from replaying import same_both_ways

import cysinga as cs
from cysinga import functional, layer, loss, metric, opt, tensor

RECURRENT = [layer.RNN, layer.GRU, layer.LSTM]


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
        lambda: layer.RMSNorm((2, 3), eps=0.1),
        lambda: layer.RMSNorm(),
    ],
)
def test_a_configuration_makes_the_same_layer(make):
    original = make()
    copy = layer.from_config(json.loads(json.dumps(original.to_config())))
    assert repr(copy) == repr(original)
    settings = {k: v for k, v in vars(original).items() if isinstance(v, int | float | str | tuple)}
    assert {key: vars(copy)[key] for key in settings} == settings


@pytest.mark.parametrize(
    "make", [lambda: layer.GRU(2, returns="last"), lambda: layer.TransformerEncoderLayer(2, 1)]
)
def test_a_model_wants_the_batch_axis_stated(make):
    net, (x, y) = cs.FeedForwardNet([make()]), ups_and_downs()
    net.compile(opt.SGD(lr=0.1), loss.SoftmaxCrossEntropy())
    for call in (lambda: net.fit(x, y, verbose=False), lambda: net.predict(x)):
        with pytest.raises(ValueError, match="Pass batch_first=True"):
            call()
