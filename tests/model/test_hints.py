"""Errors that lead from other libraries' spellings to ours."""

import pytest

import cysinga as cs
from cysinga import callback, functional, layer, loss, opt, tensor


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
        (lambda: tensor.ones(2).sum(dim=0), r"^sum: .*'dim'; write axis. It takes \(x, axis"),
        (lambda: tensor.ones(2).max(0, keepdim=True), "write keepdims"),
        (lambda: tensor.ones(2).flatten(start_dim=0), "write start"),
        (lambda: tensor.concatenate([], dim=1), "write axis"),
        (lambda: functional.softmax(tensor.ones(2), dim=0), "write axis"),
        (lambda: tensor.ones(2).sum("0"), "^sum: axis must be an integer"),
        (lambda: tensor.ones(2).view(1, 2), r"use x.reshape"),
        (lambda: layer.Linear(1, 1).weight.unsqueeze(0), r"^Parameter .* use x.expand_dims"),
        (lambda: tensor.ones(2).float(), r"use x.as_type\(tensor.float32\)"),
        (lambda: tensor.ones(2).numpy(), r"use tensor.to_numpy"),
        (lambda: tensor.cat, "use concatenate$"),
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


def test_hints_are_not_attributes():
    assert not hasattr(tensor.ones(1), "view")
    assert {"view", "reshape"} & set(dir(tensor.ones(1))) == {"reshape"}
