"""Checkpoints: resuming bit for bit, and surviving kills, full disks and divergence."""

import errno
import random
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_array_equal, assert_equal

import cysinga as cs
from cysinga import callback, data, layer, loss, metric, opt, tensor

VERSION_2 = Path(__file__).with_name("version-2.safetensors")


class Interrupt(callback.Callback):
    def __init__(self, step):
        self.step = step

    def on_batch_end(self, model, loss):
        if model.optimizer.steps == self.step:
            raise KeyboardInterrupt


class Meddler(callback.Callback):
    """Changes what a checkpoint must then carry."""

    def on_epoch_end(self, model, history):
        history[-1]["noise"] = np.float32(tensor.rand(()).item())
        if history[-1]["epoch"] == 1:
            model[0].freeze()
            model.optimizer.lr = opt.Cosine(0.02, epochs=5)
            model.optimizer.weight_decay = 0.3


def network(optimizer=None, p=0.3, objective=None):
    layers = [layer.Conv2d(4, 3), layer.BatchNorm2d(), layer.ReLU(), layer.Dropout(p)]
    net = cs.FeedForwardNet([*layers, layer.Flatten(), layer.Linear(3)])
    objective = objective or loss.SoftmaxCrossEntropy()
    return net.compile(optimizer or opt.Adam(lr=0.01), objective, metric.Accuracy())


def timeless(history):
    return [{**record, "seconds": 0} for record in history]


@pytest.fixture
def problem(rng):
    return rng.normal(size=(40, 2, 5, 5)).astype(np.float32), rng.integers(0, 3, 40)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


def one_cycle():
    cycle = opt.OneCycle(0.05, steps=20)
    return opt.AdamW(lr=cycle, betas=(cycle.momentum(), 0.99), constraint=opt.ClipGlobalNorm(1))


@pytest.mark.parametrize("use_graph", [None, False])
@pytest.mark.parametrize(
    ("optimizer", "extra"),
    [
        (lambda: opt.SGD(lr=lambda epoch: 0.1 / (1 + epoch), momentum=0.9, nesterov=True), []),
        (lambda: opt.RMSProp(lr=opt.Step(0.01, epochs=2), momentum=0.5), []),
        (opt.AdaGrad, []),
        (one_cycle, []),
        (opt.Adam, [Meddler()]),
    ],
)
def test_resuming_continues_bit_for_bit(optimizer, extra, use_graph, problem, path, weights_of):
    def fit(seed, *more, **options):
        cs.seed(seed)
        net = network(optimizer())
        net.use_graph = use_graph
        callbacks = [*more, callback.KeepBest(), callback.EarlyStopping(patience=9), *extra]
        options |= {"epochs": 5, "batch_size": 8, "validation": 0.25, "callbacks": callbacks}
        history = net.fit(*problem, **options)
        return weights_of(net), timeless(history), dict(net.optimizer.state_dict())

    weights, history, state = fit(1)
    for seed, step in ((1, 6), (2, 14)):
        with pytest.raises(KeyboardInterrupt):
            fit(seed, Interrupt(step), checkpoint=path, resume=True)
    for _ in range(2):  # the second time there is nothing left to do
        resumed = fit(3, checkpoint=path, resume=True)
        assert_equal(resumed[:2], (weights, history))
        assert all(np.array_equal(value, resumed[2][name]) for name, value in state.items())


@pytest.mark.parametrize(("first", "then"), [("high", "highest"), ("highest", "high")])
def test_a_run_resumes_at_its_own_precision(first, then, problem, path):
    class Noting(callback.Callback):
        def on_batch_end(self, model, loss):
            seen.add(cs.get_matmul_precision())

    seen = set()
    cs.set_matmul_precision(first)
    network().fit(*problem, epochs=1, checkpoint=path, callbacks=Noting())
    cs.set_matmul_precision(then)
    with pytest.warns(UserWarning, match=f"its own precision, '{first}'"):
        history = network().fit(
            *problem, epochs=2, checkpoint=path, callbacks=Noting(), resume=True
        )
    assert (len(history), seen, cs.get_matmul_precision()) == (2, {first}, then)


def test_the_same_model_resumes_after_an_interrupt(problem, path, weights_of):
    options = {"epochs": 3, "batch_size": 8}
    (whole := network()).fit(*problem, **options)
    cs.seed(0)
    with pytest.raises(KeyboardInterrupt):
        (net := network()).fit(*problem, checkpoint=path, callbacks=Interrupt(8), **options)
    net.fit(*problem, checkpoint=path, resume=True, **options)
    assert_equal(weights_of(net), weights_of(whole))


def test_a_checkpoint_is_a_model_file_and_can_be_extended(problem, path, weights_of):
    (whole := network()).fit(*problem, epochs=3)
    cs.seed(0)
    (net := network()).fit(*problem, epochs=2, checkpoint=path)
    loaded = cs.load(path)
    assert_array_equal(loaded.predict(problem[0]), net.predict(problem[0]))
    loaded.compile(opt.Adam(lr=0.01), loss.SoftmaxCrossEntropy(), metric.Accuracy())
    assert len(loaded.fit(*problem, epochs=3, checkpoint=path, resume=True)) == 3
    assert_equal(weights_of(loaded), weights_of(whole))


class Noisy:
    def __init__(self, x, y):
        self._x, self._y = x, y

    def __iter__(self):
        for rows in np.random.permutation(40).reshape(4, 10):
            yield self._x[rows] + random.gauss(0, 1), self._y[rows]


@pytest.mark.parametrize("source", [Noisy, lambda x, y: data.Batches(x, y, 10, pad_crop=1)])
def test_random_batches_are_resumed(source, problem, path, weights_of):
    def fit(seed, epochs, **options):
        for set_seed in (cs.seed, random.seed, np.random.seed):
            set_seed(seed)
        (net := network()).fit(source(*problem), epochs=epochs, **options)
        return weights_of(net)

    for epochs in (1, 2, 3):
        resumed = fit(epochs, epochs, checkpoint=path, resume=True)
    assert_equal(resumed, fit(1, 3))


def test_other_batches_are_noticed(problem, path):
    x, y = problem
    network().fit(data.Batches(x, y), checkpoint=path)
    for other in (data.Batches(x, y, flip=True), data.Batches(changed(x), y), [(x, y)]):
        with pytest.raises(ValueError, match="training data changed"):
            network().fit(other, epochs=2, checkpoint=path, resume=True)


def test_two_runs_do_not_share_a_file(problem, path):
    class Rival(callback.Callback):
        def on_fit_start(self, model):
            network().fit(*problem, epochs=2, checkpoint=path)

    with pytest.raises(FileExistsError, match="another run"):
        network().fit(*problem, checkpoint=path, callbacks=Rival())


def test_weights_outside_the_model_are_resumed(path):
    def fit(epochs, **options):
        cs.seed(0)
        net, gain = cs.FeedForwardNet([layer.Linear(2, 2)]), layer.Parameter(tensor.ones(()))
        net.compile(opt.Adam([*net.parameters(), gain]), lambda y, t: loss.MSE()(y * gain, t))
        net.fit(np.eye(2), np.eye(2, dtype=np.float32), epochs=epochs, **options)
        return gain.item()

    fit(2, checkpoint=path)
    assert fit(4, checkpoint=path, resume=True) == fit(4) != 1


def test_a_run_that_stopped_early_stays_stopped(problem, path):
    for _ in range(2):
        stop = callback.EarlyStopping("loss", patience=1, min_delta=100)
        history = network().fit(*problem, epochs=9, callbacks=stop, checkpoint=path, resume=True)
        assert len(history) == 2


def changed(x):
    x = x.copy()
    x[17, 1, 2, 3] += 1
    return x


def with_frozen_stem():
    net = network()
    net[0].freeze()
    return net


@pytest.mark.parametrize(
    ("net", "options", "message"),
    [
        (lambda: network(opt.Adam(lr=0.02)), {}, "lr was 0.01 and is now 0.02"),
        (lambda: network(opt.AdamW(lr=0.01)), {}, "optimizer was Adam and is now AdamW"),
        (lambda: network(p=0.6), {}, r"layer 3 was Dropout\(p=0.3\) and is now Dropout\(p=0.6\)"),
        (lambda: network(objective=loss.CrossEntropy()), {}, "the loss was"),
        (with_frozen_stem, {}, "frozen was"),
        (network, {"batch_size": 16}, "batch_size was 32 and is now 16"),
        (network, {"shuffle": False}, "shuffle was True"),
        (network, {"validation": 0.5}, "validation data changed"),
        (network, {"callbacks": callback.KeepBest("loss")}, "callbacks was"),
        (network, {"x": changed}, "training data changed"),
        (network, {"epochs": 1}, "2 epochs, more than the 1"),
    ],
)
def test_other_settings_are_noticed(net, options, message, problem, path):
    network().fit(*problem, epochs=2, checkpoint=path)
    content, options = path.read_bytes(), {"epochs": 3, **options}
    x = options.pop("x", np.asarray)(problem[0])
    with pytest.raises(ValueError, match=f"run.safetensors: .*{message}"):
        net().fit(x, problem[1], checkpoint=path, resume=True, **options)
    assert path.read_bytes() == content


def test_the_settings_of_a_layer_with_layers_in_it_are_noticed(rng, path):
    def fit(**options):
        block = layer.TransformerEncoderLayer(4, 2, dim_feedforward=4, batch_first=True, **options)
        net = cs.FeedForwardNet([block]).compile(opt.SGD(), loss.MSE())
        net.fit(x, x, checkpoint=path, resume=True)

    x = rng.normal(size=(3, 2, 4)).astype(np.float32)
    fit()
    fit()
    with pytest.raises(ValueError, match="norm_first=True"):
        fit(norm_first=True)


def test_a_function_must_be_passed_again(problem, path):
    network(opt.SGD(lr=lambda epoch: 0.1**epoch / 10)).fit(*problem, epochs=2, checkpoint=path)
    for lr, message in ((0.1, "lr was your own function"), (lambda _: 0.1, "other rates")):
        with pytest.raises(ValueError, match=message):
            network(opt.SGD(lr=lr)).fit(*problem, epochs=3, checkpoint=path, resume=True)


def test_an_earlier_run_is_not_overwritten(problem, path):
    network().build((1, 2, 5, 5)).save(path)
    content = path.read_bytes()
    with pytest.raises(FileExistsError, match="earlier run"):
        network().fit(*problem, checkpoint=path)
    with pytest.raises(ValueError, match="not a checkpoint"):
        network().fit(*problem, checkpoint=path, resume=True)
    assert path.read_bytes() == content


def test_a_bad_path_costs_no_training(problem, path):
    net = network()
    with pytest.raises(FileNotFoundError, match="nowhere"):
        net.fit(*problem, checkpoint=path.parent / "nowhere" / "run")
    with pytest.raises(ValueError, match="resume needs"):
        net.fit(*problem, resume=True)
    assert net.optimizer.steps == 0


@pytest.mark.parametrize("step", [41, 80])  # early in the second epoch, and at its very end
def test_divergence_stops_promptly_and_leaves_the_last_good_checkpoint(step, problem, path):
    class Poison(callback.Callback):
        def on_batch_end(self, model, loss):
            if model.optimizer.steps == step:
                model[-1].bias.set_value(np.nan)

    net = network()
    with pytest.raises(ValueError, match=r"became .* in epoch 2.*still holds epoch 1"):
        net.fit(*problem, epochs=5, batch_size=1, callbacks=Poison(), checkpoint=path)
    assert net.optimizer.steps <= step + 16
    assert all(np.isfinite(value).all() for value in safetensors.numpy.load_file(path).values())


def test_a_mask_of_infinities_is_not_divergence(problem, path):
    class Masked(layer.Layer):
        def __init__(self):
            super().__init__()
            self.mask = layer.Buffer(tensor.from_numpy(np.float32([0, 0, -np.inf])))

        def forward(self, x):
            return x + self.mask

    net = network().add(Masked())
    assert len(net.fit(problem[0], problem[1] % 2, checkpoint=path)) == 1


def version_2_run(epochs, **options):
    cs.seed(5)
    net = cs.FeedForwardNet([layer.Linear(3), layer.Dropout(0.25), layer.Linear(2)])
    net.compile(opt.Adam(lr=opt.Cosine(0.1, epochs=4)), loss.SoftmaxCrossEntropy())
    x, y = np.arange(24, dtype=np.float32).reshape(12, 2) / 8, np.arange(12) // 6
    return net.fit(
        x, y, epochs=epochs, batch_size=5, callbacks=callback.KeepBest("loss"), **options
    )


def test_version_2_still_loads_and_resumes(path):
    assert cs.load(VERSION_2).predict(np.eye(2)).shape == (2, 2)
    path.write_bytes(VERSION_2.read_bytes())
    resumed, whole = version_2_run(4, checkpoint=path, resume=True), version_2_run(4)
    assert [r["loss"] for r in resumed] == pytest.approx([r["loss"] for r in whole], rel=1e-4)


# Each run is a fork of one process, which spares starting Python again and again.
FORK_SERVER = """
import os, resource, signal, sys, time
import numpy as np
import cysinga as cs
from cysinga import layer, loss, opt

def train(path, epochs, limit):
    if int(limit):
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(limit), int(limit)))
    cs.seed(0)
    x = np.random.default_rng(0).normal(size=(24, 200))
    net = cs.FeedForwardNet([layer.Linear(200), layer.Dropout(), layer.Linear(3)])
    net.compile(opt.Adam(), loss.SoftmaxCrossEntropy())
    net.fit(x, np.arange(24) % 3, epochs=int(epochs), batch_size=8, checkpoint=path, resume=True,
            verbose=False)

for line in sys.stdin:
    *arguments, seconds = line.strip().split("|")
    if not (child := os.fork()):
        try:
            train(*arguments)
        except OSError as error:
            os._exit(error.errno)
        os._exit(0)
    if float(seconds):
        time.sleep(float(seconds))
        os.kill(child, signal.SIGKILL)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


@pytest.fixture(scope="module")
def train():
    command = [sys.executable, "-P", "-c", FORK_SERVER]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as server:

        def run(path, epochs, size_limit=0, kill_after=0):
            print(path, epochs, size_limit, kill_after, sep="|", file=server.stdin, flush=True)
            return int(server.stdout.readline())

        yield run


def assert_same_as_unbroken(train, path, epochs):
    assert train(path, epochs) == 0
    assert list(path.parent.iterdir()) == [path]
    unbroken = path.with_name("unbroken")
    assert train(unbroken, epochs) == 0
    assert_equal(safetensors.numpy.load_file(path), safetensors.numpy.load_file(unbroken))


@pytest.mark.posix
def test_a_run_killed_at_random_moments(train, path):
    def epochs_done():
        cs.load(path)
        return int(safetensors.numpy.load_file(path)["checkpoint/optimizer/epoch"])

    assert train(path, 1) == 0
    started = time.perf_counter()
    assert train(path, 4) == 0
    longest, moments, reached = time.perf_counter() - started, random.Random(0), set()
    while len(reached) < 8:
        assert train(path, 10**6, kill_after=moments.uniform(0.3, 1.5) * longest) == -9
        reached.add(epochs_done())
        longest *= 1.05
    assert_same_as_unbroken(train, path, max(reached) + 1)


@pytest.mark.posix
def test_a_disk_that_fills(train, path):
    assert train(path, 2) == 0
    content = path.read_bytes()
    for limit in (10, len(content) // 2, len(content) - 1):
        assert train(path, 4, size_limit=limit) == errno.EFBIG
        assert (path.read_bytes(), list(path.parent.iterdir())) == (content, [path])
    assert_same_as_unbroken(train, path, 4)


class Edit(callback.Callback):
    def __init__(self, change):
        self.change = change

    def on_epoch_end(self, model, history):
        if len(history) == 1:
            self.change(model)


class Tempered(layer.Layer):
    def __init__(self):
        super().__init__()
        self.weight, self.heat = layer.Parameter(tensor.ones(()), lr_mult=2), 1.0
        self.seen = 0

    def forward(self, x):
        self.seen = x.detach().sum()
        return x * self.weight / self.heat


@pytest.mark.parametrize(
    "change",
    [
        lambda net: setattr(net[3], "p", 0.1),
        lambda net: setattr(net[3], "p", 0.5),  # the default, which is left out of the file
        lambda net: setattr(net[1], "momentum", 0.9),
        lambda net: setattr(net[0].weight, "lr_mult", 5),
        lambda net: setattr(net[0].bias, "constraint", opt.ClipValue(1e-9)),
        lambda net: setattr(net[-1], "heat", 3.0),
        lambda net: setattr(net[-1].weight, "lr_mult", 1),
    ],
)
def test_what_a_callback_changed_in_a_layer_is_restored(change, problem, path, weights_of):
    def trained(epochs, **options):
        cs.seed(0)
        net = network().add(Tempered())
        net.fit(*problem, epochs=epochs, callbacks=Edit(change), verbose=False, **options)
        return weights_of(net)

    trained(2, checkpoint=path)
    assert_equal(trained(3, checkpoint=path, resume=True), trained(3))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda net: net.__setitem__(2, layer.Tanh()), r"layer 2 was Tanh\(\) and is now ReLU"),
        (lambda net: setattr(net, "preprocessing", cs.Preprocessing(scale=2)), "preprocessing"),
    ],
)
def test_a_change_that_a_file_cannot_repeat_must_be_made_again(change, message, problem, path):
    options = {"checkpoint": path, "resume": True, "verbose": False}
    network().fit(*problem, epochs=2, callbacks=Edit(change), **options)
    with pytest.raises(ValueError, match=message):
        network().fit(*problem, epochs=3, **options)
    change(net := network())
    assert len(net.fit(*problem, epochs=3, **options)) == 3


def test_a_run_that_gave_a_constant_column_a_scale_of_one_goes_on_with_it(tmp_path):
    (tmp_path / "t.csv").write_text("year,x,y\n" + "2020,1,a\n2020,3,b\n" * 4)
    table = data.load_csv(tmp_path / "t.csv")
    options = {"checkpoint": tmp_path / "run", "resume": True, "verbose": False}
    for epochs, scale in ((1, [1, 1]), (2, table.preprocessing.scale)):
        net = cs.FeedForwardNet([layer.Linear(2)]).compile(opt.SGD(), loss.SoftmaxCrossEntropy())
        net.preprocessing = table.preprocessing.replace(scale=scale)
        history = net.fit(*table.train, epochs=epochs, **options)
    assert (len(history), net.preprocessing.scale.tolist()) == (2, [1, 1])
