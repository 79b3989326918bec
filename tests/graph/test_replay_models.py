"""What can change between a model's steps."""

import copy
import gc
import os
import pickle
import signal
import subprocess
import sys
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from replaying import arrays, assert_same, eagerly, operations, plans_made_by, same_both_ways

import cysinga as cs
from cysinga import device, graph, layer, loss, metric, opt, tensor
from cysinga.layer import Linear


def compiled(net, **options):
    sgd = opt.SGD(**{"lr": 0.05, "momentum": 0.9, **options})
    return net.compile(sgd, loss.SoftmaxCrossEntropy(), metric.Accuracy())


def mlp(**options):
    layers = [Linear(6, 8), layer.ReLU(), layer.Dropout(0.25), Linear(8, 3)]
    return compiled(cs.FeedForwardNet(layers), **options)


def batch(count=8):
    return tensor.randn((count, 6)), tensor.randint(0, 3, count)


def is_replayed(net):
    x, y = batch()
    return any("+" in name for name in operations(lambda: net.train_on_batch(x, y)))


def setting(find, name, *values):
    return lambda net, turn: setattr(find(net), name, values[turn])


def sgd_of(net):
    return net._optimizer


CHANGES = {
    "lr": setting(sgd_of, "lr", 0.3, 0.0, 0.05),
    "schedule": setting(sgd_of, "lr", opt.Cosine(0.2, steps=9), lambda epoch: 0.01, 0.1),
    "momentum": setting(sgd_of, "momentum", 0.5, 0, opt.Cosine(0.9, steps=9)),
    "weight decay": setting(sgd_of, "weight_decay", 0.1, 0.2, 0.0),
    "constraint": setting(sgd_of, "constraint", opt.ClipNorm(0.1), lambda g: g * 2, None),
    "lr_mult": setting(lambda net: net[0].weight, "lr_mult", 2.0, 0.0, 1.0),
    "decay_mult": setting(lambda net: net[0].weight, "decay_mult", 2.0, 0.0, 1.0),
    "coefficient": setting(lambda net: net[3].weight.regularizer, "coefficient", 0.5, 0.0, 0.1),
    "dropout": setting(lambda net: net[2], "p", 0.5, 0.0, 0.25),
    "requires_grad": setting(lambda net: net[0].bias, "requires_grad", False, True, False),
    "top_k": setting(lambda net: net._objective.metrics["accuracy"], "top_k", 2, 1, 2),
    "forward": setting(lambda net: net[1], "forward", tensor.tanh, lambda x: x, tensor.sin),
    "preprocessing": setting(
        lambda net: net, "preprocessing", cs.Preprocessing(scale=2), cs.Preprocessing(mean=1), None
    ),
    "use_graph": setting(lambda net: net, "use_graph", False, True, None),
    "mode": lambda net, turn: net.train(turn == 1),
    "freezing": lambda net, turn: net[0].unfreeze() if turn == 1 else net[0].freeze(),
    "parameter": lambda net, _: setattr(net[0], "bias", layer.Parameter(tensor.randn(8))),
    "no bias": lambda net, _: setattr(net[3], "bias", None),
    "layer": lambda net, _: net.__setitem__(3, Linear(3)),
    "added layer": lambda net, _: net.add(Linear(3)),
    "weights": lambda net, _: net.load_state_dict(mlp().state_dict()),
    "memory": lambda net, _: net[0].bias.reset_like(net[0].bias),
    "optimizer": lambda net, turn: compiled(net, momentum=turn / 4),
    "loss": lambda net, _: net.compile(sgd_of(net), lambda x, y: (x * x).mean(), metric.Accuracy()),
    "seed": lambda net, _: cs.seed(5),
    "threads": lambda net, turn: cs.set_num_threads(1 + turn),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_steps_takes_effect(change):
    def scenario():
        net = mlp(weight_decay=0.01)
        net[3].weight.regularizer = opt.L2(0.1)
        for turn in range(4):
            for _ in range(2):
                yield net.train_on_batch(*batch()), net.evaluate(*batch()), net.predict(batch()[0])
            yield net.state_dict(), [p.grad for p in net.parameters()], sgd_of(net).steps
            if turn < 3:
                CHANGES[change](net, turn)

    same_both_ways(scenario)


def test_fit_with_a_short_last_batch_schedules_and_validation():
    def scenario():
        net = mlp(lr=opt.Piecewise([0.1, 0.01], epochs=[1]), momentum=opt.Cosine(0.9, steps=7))
        history = net.fit(
            *arrays(batch(50)), epochs=3, batch_size=16, validation=0.2, verbose=False
        )
        yield [record | {"seconds": 0} for record in history], net.state_dict()

    same_both_ways(scenario)


def test_new_shapes_dtypes_and_layouts():
    def scenario():
        net = mlp()
        for count in (*range(1, 20), 8, 8):
            x, y = batch(count)
            for other in (x, x.T.contiguous().T, x[::-1], x.as_type("float64"), arrays(x)):
                yield net.train_on_batch(other, y)

    same_both_ways(scenario)


def test_layers_that_are_built_by_the_first_step_draw_in_order():
    def scenario():
        net = compiled(cs.FeedForwardNet([Linear(8), layer.Dropout(), Linear(3)]))
        for _ in range(3):
            yield net.train_on_batch(*batch()), net.state_dict()

    same_both_ways(scenario)


def test_results_and_gradients_are_not_overwritten():
    net = mlp()
    steps = [(net.train_on_batch(*batch()), net[0].weight.grad) for _ in range(2)]
    then = arrays(steps)
    net.train_on_batch(*batch())
    assert_same(steps, then)


class Scaled(cs.Model):
    def __init__(self):
        super().__init__()
        self.dense, self.scale = Linear(6, 3), 1.0

    def forward(self, x):
        return cs.functional.relu(self.dense(x)) * self.scale


def test_the_users_code_is_replayed_only_when_they_ask():
    own, net = compiled(Scaled()), mlp()
    assert not is_replayed(own)
    own.use_graph = True
    assert is_replayed(own)
    assert is_replayed(net)
    net.add(Scaled())[-1].dense = Linear(3, 3)
    assert not is_replayed(net)
    net[-1] = layer.Tanh()
    assert is_replayed(net)
    assert not is_replayed(mlp(constraint=lambda gradient: gradient))
    assert is_replayed(mlp(lr=lambda epoch: 0.1))


def test_a_forward_that_reads_values_warns_once():
    class Reading(Scaled):
        use_graph = True

        def forward(self, x):
            return super().forward(x) * (2 if x.sum() > 0 else 3)

    def scenario():
        net = compiled(Reading())
        for count in (8, 8, 8, 4, 4):
            yield net.train_on_batch(*batch(count)), net.evaluate(*batch()), net.predict(batch()[0])

    same_both_ways(scenario, "reads a tensor's values")


@pytest.mark.parametrize("good_steps", [0, 2])
def test_a_bad_label_raises_and_leaves_the_model_usable(good_steps):
    def scenario():
        net = mlp()
        for _ in range(good_steps):
            net.train_on_batch(*batch())
        for _ in range(2):
            x, y = batch()
            y[3] = 7
            with pytest.raises(ValueError, match="label 7"):
                net.train_on_batch(x, y)
            yield net.state_dict(), [p.grad for p in net.parameters()], sgd_of(net).steps
        yield net.train_on_batch(*batch()), net.state_dict()

    same_both_ways(scenario)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))])
def test_a_run_that_is_rebuilt_midway_equals_an_unbroken_one(duplicate):
    layers = [layer.Conv2d(3, 8, 3), layer.BatchNorm2d(8), layer.ReLU(), layer.Flatten(), Linear(3)]
    net = compiled(cs.FeedForwardNet(layers), lr=opt.Cosine(0.1, steps=9))
    x, y = tensor.randn((8, 3, 6, 6)), tensor.randint(0, 3, 8)

    def go_on(net):
        return arrays(
            [(net.train_on_batch(x, y), net.predict(x), net.state_dict()) for _ in range(3)]
        )

    go_on(net)
    copied = duplicate(net)
    assert_same(go_on(copied), go_on(net))


def in_use():
    return device.get_default_device().memory_stats()["in_use"]


def test_the_recordings_are_few_and_memory_stays_flat():
    net = mlp()

    def many_shapes():
        for count in range(1, 30):
            x, y = batch(count)
            for _ in range(10):
                net.train_on_batch(x, y)

    assert len(plans_made_by(many_shapes)) <= 2 * 12
    before = in_use()
    many_shapes()
    assert in_use() <= before + 4096


def test_a_dropped_model_is_freed_at_once():
    gc.collect()
    before, net = in_use(), mlp()
    gc.disable()
    try:
        for _ in range(2):
            net.train_on_batch(*batch()), net.evaluate(*batch()), net.predict(batch()[0])
        model, net = weakref.ref(net), None
        assert (model(), in_use()) == (None, before)
    finally:
        gc.enable()


def test_threads_share_models_and_steps():
    net, inputs = mlp().eval(), [tensor.randn((count % 3 * 300 + 1, 6)) for count in range(60)]
    with eagerly():
        expected = [net.predict(x, batch_size=999) for x in inputs]
    step = cs.autograd.no_grad()(graph.replay(net))
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(step, inputs)), expected)
        assert_same(list(pool.map(lambda x: net.predict(x, batch_size=999), inputs)), expected)


@pytest.mark.posix
def test_a_forked_child_replays():
    cs.set_num_threads(2)
    net, (x, _) = mlp(), batch(20_000)
    expected = net.predict(x, batch_size=20_000)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        child = os.fork()
    if child == 0:
        try:
            signal.alarm(20)
            os._exit(int(not np.array_equal(net.predict(x, batch_size=20_000), expected)))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_the_switches():
    net = mlp()
    assert is_replayed(net)
    with eagerly():
        assert not is_replayed(net)
    net.use_graph = False
    assert not is_replayed(net)
    code = "import cysinga as cs; f = cs.graph.replay(lambda: print('ran')); f(); f()"
    environment = {**os.environ, "CYSINGA_GRAPH": "0"}
    assert (
        subprocess.check_output([sys.executable, "-P", "-c", code], env=environment).split()
        == [b"ran"] * 2
    )
