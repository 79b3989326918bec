"""Errors that lead from other libraries' spellings to ours."""

import pytest

import cysinga as cs
from cysinga import callback, functional, layer, loss, opt


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: layer.Softmax(dim=1),
            r"^Softmax: .* 'dim'; write axis. It takes \(axis, \*, name",
        ),
        (lambda: layer.ReLU(inplace=True), "^ReLU: .* leave it out"),
        (lambda: layer.BatchNorm2d(4, 1e-5), r"^BatchNorm2d: too many .*\(num_features, \*, eps"),
        (lambda: layer.LSTM(units=3), "write hidden_size"),
        (lambda: layer.Embedding(3), "^Embedding: missing 1 required"),
        (lambda: layer.Dropout("half"), "^Dropout: p must be a number"),
        (lambda: layer.ReLU().load_state_dict({}, strict=False), "to load a part"),
        (lambda: opt.AdamW(learning_rate=1), "^AdamW: .* write lr"),
        (lambda: opt.Step(1, step_size=3), "^Step: .* write steps"),
        (lambda: opt.SGD([{"params": []}]), "lr_mult"),
        (lambda: opt.SGD(cs.FeedForwardNet([layer.Linear(2, 2)])), "Tensors, not Linear"),
        (lambda: callback.EarlyStopping(restore_best_weights=True), "KeepBest"),
        (lambda: cs.Model().fit(1, 2, validation_split=0.1), "^fit: .* write validation"),
        (lambda: cs.FeedForwardNet(layer.ReLU()), "expected a list of layers"),
        (lambda: cs.FeedForwardNet([layer.ReLU(name="a")])["a"], r"attribute \.a"),
        (lambda: cs.History()["loss"], "for epoch in history"),
        (lambda: setattr(cs.Model(), "preprocessing", layer.Tanh()), "cannot be a layer"),
        (lambda: loss.CrossEntropyLoss, "use SoftmaxCrossEntropy$"),
        (lambda: functional.cross_entropy, "use softmax_cross_entropy$"),
        (lambda: layer.Sequential, "use cysinga.FeedForwardNet$"),
        (lambda: opt.Other, "has no attribute 'Other'$"),
    ],
)
def test_errors_lead_to_the_right_spelling(call, message):
    with pytest.raises((TypeError, AttributeError), match=message):
        call()


@pytest.mark.parametrize(
    ("part", "name", "message"),
    [
        (lambda net: net[0].weight, "data", "detach"),
        (lambda net: net[1].running_mean, "data", "detach"),
        (lambda net: net[0], "trainable", "freeze"),
        (lambda net: net[0], "requires_grad", "freeze"),
        (lambda net: net[0], "frozen", "freeze"),
        (lambda net: net, "stop_training", "return True"),
        (lambda net: net.optimizer, "learning_rate", "it has lr, betas"),
        (lambda net: net.optimizer, "momentum", "it has lr, betas"),
    ],
)
def test_assignments_that_would_do_nothing(net, part, name, message):
    with pytest.raises(AttributeError, match=message):
        setattr(part(net), name, 0)


def test_a_layer_of_your_own_may_use_those_names(fit, tmp_path):
    class Mine(cs.Model):
        def __init__(self):
            super().__init__()
            self.frozen, self.trainable = layer.Linear(4, 4).freeze(), layer.Linear(4, 3)

        def forward(self, x):
            return self.trainable(self.frozen(x))

    for epochs in (1, 2):
        net = Mine().compile(opt.SGD(), loss.SoftmaxCrossEntropy())
        fit(net, epochs=epochs, checkpoint=tmp_path / "run", resume=True)
    assert net.frozen.frozen
    assert not net.unfreeze().frozen.frozen
