"""Whole models on the GPU, against the CPU."""

import copy
import gc
import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cysinga as cs
from cysinga import _cli, data, layer, loss, metric, opt, tensor, zoo

RANDOM = np.random.default_rng(0)
ROWS, LABELS = RANDOM.standard_normal((50, 6), np.float32), RANDOM.integers(0, 3, 50)


def weights_of(net):
    return {name: tensor.to_numpy(value) for name, value in net.state_dict().items()}


def assert_same_weights(a, b):
    for (name, first), second in zip(weights_of(a).items(), weights_of(b).values(), strict=True):
        assert_array_equal(first, second, name)


def small_net(place, optimizer=None):
    cs.seed(1)
    parts = [layer.Linear(8), layer.BatchNorm1d(), layer.ReLU(), layer.Dropout(0.2)]
    net = cs.FeedForwardNet([*parts, layer.Linear(3)]).build((1, 6))
    optimizer = optimizer or opt.Adam(lr=opt.Cosine(0.01, steps=30))
    net.compile(optimizer, loss.SoftmaxCrossEntropy(), metric.Accuracy()).to_device(place)
    cs.seed(2)
    return net


def alexnet(place):
    cs.seed(0)
    net = zoo.alexnet()
    net.preprocessing = cs.Preprocessing(mean=np.full((3, 32, 32), 120.0))
    sgd = opt.SGD(lr=1e-3, momentum=0.9, weight_decay=0.004)
    return net.compile(sgd, loss.SoftmaxCrossEntropy(), metric.Accuracy()).to_device(place)


def test_steps_of_the_alexnet_recipe_follow_the_cpu_and_never_reach_the_host(gpu, emulated):
    images, labels = RANDOM.integers(0, 256, (4, 3, 3, 32, 32), np.uint8), LABELS[:12].reshape(4, 3)
    on_cpu, on_gpu = alexnet(cs.device.get_default_device()), alexnet(gpu)
    start = weights_of(on_cpu)
    expected = [on_cpu.train_on_batch(*b)[0].item() for b in zip(images, labels, strict=True)]
    if emulated:
        emulated.counts.clear()
    losses = [on_gpu.train_on_batch(*batch)[0] for batch in zip(images, labels, strict=True)]
    if emulated:
        assert (emulated.counts["downloads"], emulated.counts["waits"]) == (0, 0)
        assert emulated.counts["graphs"] >= 2
    assert_allclose([each.item() for each in losses], expected, 1e-6)
    for (name, ours), theirs in zip(
        weights_of(on_gpu).items(), weights_of(on_cpu).values(), strict=True
    ):
        moved = np.linalg.norm(theirs - start[name])
        assert np.linalg.norm(ours - theirs) < 1e-3 * moved, name


@pytest.mark.parametrize("mixed_precision", [None, "float16"])
@pytest.mark.parametrize("use_graph", [False, True])
def test_an_epoch_waits_only_for_its_report(gpu, counts, use_graph, mixed_precision):
    def transfers(batch_size):
        net = small_net(gpu)
        net.compile(net.optimizer, loss.SoftmaxCrossEntropy(), mixed_precision=mixed_precision)
        net.use_graph = use_graph
        counts.clear()
        net.fit(ROWS, LABELS, batch_size=batch_size, verbose=False)
        return counts["downloads"], counts["waits"]

    assert transfers(2) == transfers(25)


def test_graph_mode_gives_the_bits_of_eager_mode_also_when_the_rate_changes(gpu):
    nets = []
    for use_graph in (False, True):
        nets.append(net := small_net(gpu))
        net.use_graph = use_graph
        net.fit(ROWS, LABELS, epochs=2, batch_size=8, validation=0.2, verbose=False)
    assert_same_weights(*nets)


@pytest.mark.parametrize("fits", [True, False])
def test_data_stays_on_the_gpu_if_it_fits(gpu, monkeypatch, fits):
    uploaded, upload = [], gpu._upload

    def spy(to, source):
        uploaded.append(source.shape)
        upload(to, source)

    net = small_net(gpu)
    monkeypatch.setattr(gpu, "_upload", spy)
    monkeypatch.setattr(gpu, "_free_bytes", lambda: 10**6 if fits else 1000)
    history = net.fit(ROWS, LABELS, epochs=2, batch_size=10, validation=0.2, verbose=False)
    inputs = [shape for shape in uploaded if shape[1:] == (6,)]
    assert inputs == ([(50, 6)] if fits else [(10, 6)] * 10)
    assert history[1]["loss"] < history[0]["loss"]


def sequence_net():
    return [
        layer.Embedding(3, 8),
        layer.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True),
        layer.LayerNorm(),
        layer.Flatten(),
    ]


class Recurrent(cs.Model):
    def __init__(self):
        super().__init__()
        self.lstm = layer.LSTM(2, 5, num_layers=2, batch_first=True, bidirectional=True)
        self.gru, self.rnn = layer.GRU(10, 4, batch_first=True), layer.RNN(4, 3, batch_first=True)

    def forward(self, x):
        return self.rnn(self.gru(self.lstm(x)[0])[0])[0][:, -1]


def image_net():
    inner = cs.FeedForwardNet([layer.Conv2d(4, 3, padding=1, groups=2), layer.GroupNorm(2, 4)])
    return [
        *(layer.Conv2d(4, 3, stride=2), layer.BatchNorm2d(), layer.ReLU(), layer.Residual(inner)),
        *(layer.ConvTranspose2d(3, 2, stride=2), layer.GELU(), layer.Upsample(size=5)),
        *(layer.AdaptiveMaxPool2d(2), layer.Flatten()),
    ]


NETS = {
    "image": (image_net, RANDOM.standard_normal((12, 2, 9, 9), np.float32)),
    "transformer": (sequence_net, RANDOM.integers(0, 3, (12, 5))),
    "recurrent": (lambda: [Recurrent()], RANDOM.standard_normal((12, 4, 2), np.float32)),
}


@pytest.mark.parametrize("name", NETS)
def test_nets_of_each_kind_train_as_on_the_cpu(gpu, name):
    layers, x = NETS[name]
    on_cpu = cs.FeedForwardNet([*layers(), layer.Linear(3)])
    on_cpu.predict(x)
    results = []
    for net in (on_cpu, copy.deepcopy(on_cpu).to_device(gpu)):
        net.use_graph = True
        smoothed = loss.SoftmaxCrossEntropy(label_smoothing=0.1, weight=[1, 2, 1])
        net.compile(opt.SGD(lr=0.05, momentum=0.9), smoothed, metric.Accuracy(top_k=2))
        (record,) = net.fit(x, LABELS[:12], batch_size=3, shuffle=False, verbose=False)
        results.append((record["loss"], net.predict(x)))
    assert_allclose(results[1][0], results[0][0], 1e-5)
    assert_allclose(results[1][1], results[0][1], atol=2e-5)


def test_layers_that_are_built_late_land_on_the_models_device(gpu):
    net = cs.FeedForwardNet([layer.Linear(4), layer.BatchNorm1d(), layer.Linear(3)]).to_device(gpu)
    net.compile(opt.AdamW(), loss.SoftmaxCrossEntropy())
    net.fit(data.Batches(ROWS, LABELS, batch_size=10), verbose=False)
    assert {parameter.device for parameter in net.parameters()} == {gpu}


@pytest.mark.parametrize("use_graph", [False, True])
@pytest.mark.parametrize("label", [3, -1])
def test_a_bad_label_is_reported_and_changes_no_weight(gpu, label, use_graph):
    net = small_net(gpu)
    net.use_graph = use_graph
    for _ in range(3):
        net.train_on_batch(ROWS[:4], LABELS[:4])
    before = [tensor.to_numpy(parameter) for parameter in net.parameters()]
    with pytest.raises((IndexError, ValueError), match=f"label {label}"):
        net.train_on_batch(ROWS[:4], np.array([0, 1, label, 2]))[0].item()
    for parameter, old in zip(net.parameters(), before, strict=True):
        assert_array_equal(tensor.to_numpy(parameter), old)
    with pytest.raises((IndexError, ValueError), match=f"label {label}"):
        net.fit(ROWS, np.where(np.arange(50) == 7, label, LABELS), verbose=False)
    assert np.isfinite(net.fit(ROWS, LABELS, verbose=False)[0]["loss"])


@pytest.mark.parametrize("use_graph", [False, True])
@pytest.mark.filterwarnings("ignore::cysinga.graph.EagerWarning")
def test_a_model_is_usable_after_running_out_of_memory(
    gpu, emulated, counts, monkeypatch, use_graph
):
    net = small_net(gpu)
    net.use_graph = use_graph
    net.train_on_batch(ROWS, LABELS)
    before = [tensor.to_numpy(parameter) for parameter in net.parameters()]
    gc.collect()
    monkeypatch.setattr(emulated, "capacity", emulated.used + 400_000)
    with pytest.raises(MemoryError, match="smaller batch"):
        net.train_on_batch(np.tile(ROWS, (100, 1)), np.tile(LABELS, 100))
    for parameter, old in zip(net.parameters(), before, strict=True):
        assert_array_equal(tensor.to_numpy(parameter), old)
    assert np.isfinite(net.train_on_batch(ROWS, LABELS)[0].item())


def test_a_saved_model_moves_between_devices(gpu, tmp_path):
    net = small_net(gpu)
    net.fit(ROWS, LABELS, verbose=False)
    net.save(tmp_path / "model.safetensors")
    loaded = cs.load(tmp_path / "model.safetensors")
    assert loaded.parameters()[0].device is cs.device.get_default_device()
    assert_allclose(loaded.predict(ROWS), net.predict(ROWS), atol=1e-6)
    assert_array_equal(loaded.to_device(gpu).predict(ROWS), net.predict(ROWS))
    net.to_device(cs.device.get_default_device()).fit(ROWS, LABELS, verbose=False)


def test_a_run_resumes_bit_for_bit(gpu, tmp_path):
    options = {"batch_size": 16, "verbose": False, "checkpoint": tmp_path / "run.safetensors"}
    unbroken = small_net(gpu)
    unbroken.fit(ROWS, LABELS, epochs=3, batch_size=16, verbose=False)
    small_net(gpu).fit(ROWS, LABELS, epochs=1, **options)
    resumed = small_net(gpu)
    resumed.fit(ROWS, LABELS, epochs=3, resume=True, **options)
    assert_same_weights(resumed, unbroken)


def test_the_command_line_trains_on_the_gpu(gpu, tmp_path, capsys):
    gpu.empty_cache()
    before = gpu.memory_stats()["peak"]
    _cli.main(["train", "mlp", "--epochs", "1", "--device", "cuda", "--out", str(tmp_path / "run")])
    assert gpu.memory_stats()["peak"] > before
    assert (
        cs.load(tmp_path / "run" / "model.safetensors").evaluate(*data.load_digits().test)[
            "accuracy"
        ]
        > 0.7
    )


def test_the_manuals_example_runs(gpu):
    page = (Path(__file__).parents[3] / "docs" / "gpu.md").read_text("utf-8")
    names = {}
    exec("\n".join(re.findall(r"^```python\n(.*?)^```", page, re.M | re.S)), names)
    assert names["history"][-1]["accuracy"] > 0.5
