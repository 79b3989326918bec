"""Saving and loading."""

import copy
import errno
import json
import os
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

import cysinga as cs
from cysinga import layer, loss, metric, opt
from cysinga._utils.files import write_atomically

VERSION_1 = Path(__file__).with_name("version-1.safetensors")


class Custom(cs.Model):
    def __init__(self):
        super().__init__()
        self.dense = layer.Linear(2)

    def forward(self, x):
        return self.dense(x) * 2


@pytest.fixture
def path(tmp_path):
    return tmp_path / "net.safetensors"


def rewrite(path, change):
    with safetensors.safe_open(VERSION_1, "numpy") as file:
        description = json.loads(file.metadata()["cysinga"])
    state = safetensors.numpy.load_file(VERSION_1)
    change(description, state)
    safetensors.numpy.save_file(state, path, {"cysinga": json.dumps(description)})


def test_a_saved_net_needs_nothing_else(path, rng, weights_of):
    spec = {"initializer": "msra", "lr_mult": 2, "regularizer": opt.L2(0.1)}
    net = cs.FeedForwardNet(
        [
            layer.Conv2d(4, (3, 2), padding=(1, 0), bias=False, weight_spec=spec, name="stem"),
            cs.FeedForwardNet([layer.BatchNorm2d(eps=0.1), layer.Tanh(), layer.LRN(3, alpha=0.5)]),
            layer.MaxPool2d(2, 1),
            layer.AvgPool2d(3, 2, 1, count_include_pad=True),
            layer.Dropout(0.2),
            layer.Flatten(),
            layer.Linear(3, dtype="float64", bias_spec={"initializer": lambda t: t.set_value(1)}),
        ]
    )
    net.preprocessing = cs.Preprocessing(resize=6, mean=rng.random((2, 6, 6)), scale=[0.1, 0.3])
    net.class_names = ("cat", "=dog", "ñandú")
    x, y = rng.integers(0, 256, (10, 2, 9, 9), dtype=np.uint8), rng.integers(0, 3, 10)
    net.compile(opt.SGD(lr=0.01), loss.SoftmaxCrossEntropy(), metric.Accuracy(2)).fit(x, y)
    net.stem.weight.decay_mult = 3
    net.save(path)

    loaded = cs.load(path)
    assert_array_equal(loaded.predict(x), net.predict(x), strict=True)
    assert loaded.evaluate(x, y) == net.evaluate(x, y)
    assert loaded.class_names == ["cat", "=dog", "ñandú"]
    assert (loaded.stem.weight.lr_mult, loaded.stem.weight.decay_mult) == (2, 3)
    assert not loaded[4].training
    assert_equal(safetensors.numpy.load_file(path), weights_of(net))
    loaded.save(again := path.with_name("again"))
    assert again.read_bytes() == path.read_bytes()


def test_version_1_still_loads():
    net = cs.load(VERSION_1)
    x = np.arange(32, dtype=np.uint8).reshape(2, 1, 4, 4)
    state = safetensors.numpy.load_file(VERSION_1)
    hidden = ((x - 16.0) / 8) * state["conv.weight"].reshape(2, 1, 1)
    hidden = (hidden.T - state["1.running_mean"][:, None]) / np.sqrt(
        state["1.running_var"][:, None] + 1e-5
    )
    hidden = np.maximum(hidden * state["1.weight"][:, None] + state["1.bias"][:, None], 0).T
    expected = hidden.mean((2, 3)) @ state["4.weight"].T + state["4.bias"]
    assert_allclose(net.predict(x), expected, rtol=1e-5)
    assert net.class_names == ["no", "yes"]
    assert list(net.evaluate(x, [0, 1])) == ["loss", "accuracy"]


def test_a_class_of_ones_own_is_loaded_into_an_instance(path):
    net = Custom().build((1, 3))
    net.preprocessing = cs.Preprocessing(scale=3)
    net.save(path)
    with pytest.raises(ValueError, match=r"Custom is not part of cysinga.*into=model"):
        cs.load(path)
    assert_array_equal(cs.load(path, into=Custom()).predict(np.eye(3)), net.predict(np.eye(3)))


def test_what_a_file_cannot_describe_is_not_loaded_as_something_else(path):
    class Linear(layer.Linear):
        def forward(self, x):
            return -super().forward(x)

    tied = layer.Linear(2, 2)
    for layers, reason in (([Linear(2, 2)], "not part of"), ([tied, tied], "shared parameters")):
        cs.FeedForwardNet(layers).save(path)
        with pytest.raises(ValueError, match=reason):
            cs.load(path)
    with pytest.raises(ValueError, match="0 has preprocessing"):
        cs.FeedForwardNet([cs.load(VERSION_1)]).save(path)


def test_another_librarys_weights(path):
    safetensors.numpy.save_file({"dense.weight": np.eye(2), "dense.bias": np.ones(2)}, path)
    with pytest.raises(ValueError, match="only weights"):
        cs.load(path)
    assert_array_equal(cs.load(path, into=Custom()).predict([[1, 2]]), [[4, 6]])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda about, _: about.update(format_version=4), "format version 4"),
        (lambda about, _: about.pop("format_version"), "damaged"),
        (lambda about, _: about.update(architecture={"type": "os.system"}), "no type 'os.system'"),
        (lambda about, _: about.update(architecture={"type": "ReLU"}), "Model"),
        (lambda about, _: about["architecture"]["layers"][0].update(colour=1), "colour"),
        (lambda about, _: about.update(class_names="ab"), "list of strings"),
        (lambda about, _: about.update(preprocessing=3), "Preprocessing"),
        (lambda _, state: state.pop("4.bias"), "missing: 4.bias"),
    ],
)
def test_a_damaged_file_is_named(change, message, path):
    rewrite(path, change)
    with pytest.raises(ValueError, match=f"net.safetensors: .*{message}"):
        cs.load(path)


def test_a_file_that_does_not_fit_leaves_the_instance_alone(weights_of):
    net = Custom().build((1, 3))
    before = weights_of(net)
    with pytest.raises(ValueError, match=r"missing: dense\.weight"):
        cs.load(VERSION_1, into=net)
    assert_equal(weights_of(net), before)
    assert (net.preprocessing, net.class_names) == (None, None)


def test_missing_and_cut_off_files(path):
    with pytest.raises(FileNotFoundError, match=r"net\.safetensors"):
        cs.load(path)
    content = VERSION_1.read_bytes()
    for length in (0, 5, 100, len(content) - 1):
        path.write_bytes(content[:length])
        with pytest.raises(ValueError, match=r"net\.safetensors: it is cut off"):
            cs.load(path)


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    def full_disk(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match=r"No space left.*net\.safetensors"):
        cs.load(VERSION_1).save(path)
    assert path.read_bytes() == b"old"
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.posix
def test_saving_keeps_links_and_permissions(path):
    path.touch(0o600)
    (link := path.with_name("latest")).symlink_to(path)
    cs.load(VERSION_1).save(link)
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o600
    assert cs.load(path).class_names == ["no", "yes"]
    with pytest.raises(OSError, match="not a regular file"):
        cs.load(path).save(path.parent)


def write_raw(path, entries):
    """A safetensors file from (dtype, shape, bytes) by name."""
    header, content = {}, b""
    for name, (dtype, shape, data) in entries.items():
        offsets = [len(content), len(content := content + data)]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + content)


def test_half_precision_files(path):
    bfloat16 = np.array([0x3F80, 0xC040, 0x3E20, 0x7F00], "<u2").tobytes()
    bias = np.array([0.5, -2], "<f2").tobytes()
    write_raw(path, {"dense.weight": ("BF16", [2, 2], bfloat16), "dense.bias": ("F16", [2], bias)})
    net = cs.load(path, into=Custom())
    assert_array_equal(net.dense.weight, np.float32([[1, -3], [0.15625, 2.0**127]]))
    assert_array_equal(net.dense.bias, [0.5, -2])
    write_raw(path, {"dense.weight": ("F8_E4M3", [2, 2], bytes(4))})
    with pytest.raises(ValueError, match=r"dense\.weight has the dtype F8_E4M3"):
        cs.load(path, into=Custom())


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_file_from_pytorch(dtype, path):
    torch = pytest.importorskip("torch")
    from safetensors.torch import save_file

    torch.manual_seed(0)
    nn, x = torch.nn, torch.randn(5, 3, 4, 4)
    peer = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(16, 2))
    peer(x)
    state = {name: value.to(getattr(torch, dtype)) for name, value in peer.state_dict().items()}
    save_file(state, path, {"format": "pt"})
    peer.load_state_dict(state)
    layers = [layer.Conv2d(4, 3), layer.BatchNorm2d(), layer.Flatten(), layer.Linear(2)]
    net = cs.load(path, into=cs.FeedForwardNet(layers))
    assert_allclose(net.predict(x.numpy()), peer.eval()(x).detach(), atol=1e-5)


@pytest.mark.parametrize(("count", "expected"), [(None, 0), (np.float16(7), 7), (np.int64([7]), 7)])
def test_the_batch_count_may_be_absent_or_cast(count, expected, weights_of):
    state = weights_of(layer.BatchNorm2d(2))
    del state["num_batches_tracked"]
    state |= {} if count is None else {"num_batches_tracked": count}
    assert layer.BatchNorm2d().load_state_dict(state).num_batches_tracked.item() == expected


def test_tied_weights_may_be_stored_once():
    net = cs.FeedForwardNet([tied := layer.Linear(1, 1, bias=False), tied])
    assert net.load_state_dict({"1.weight": [[3.0]]}).predict([[1]]) == 9


def test_a_value_that_does_not_fit_is_found_before_any_is_loaded(path, weights_of):
    net = Custom().build((1, 2))
    before = weights_of(net)
    safetensors.numpy.save_file({"dense.weight": np.eye(2), "dense.bias": np.full(2, 1e300)}, path)
    with pytest.raises(ValueError, match=r"dense\.bias has values too large"):
        cs.load(path, into=net)
    assert_equal(weights_of(net), before)


def test_a_header_that_claims_more_than_the_file_holds(path):
    write_raw(path, {"dense.weight": ("F32", [10**6, 10**6], bytes(16))})
    with pytest.raises(ValueError, match="cut off"):
        cs.load(path, into=Custom())
    path.write_bytes((2**62).to_bytes(8, "little") + b"{}")
    with pytest.raises(ValueError, match="cut off"):
        cs.load(path)
    for width in (10**8, 10**14):
        rewrite(path, lambda it, _, n=width: it["architecture"]["layers"][4].update(out_features=n))
        with pytest.raises(ValueError, match="far larger than"):
            cs.load(path)


def test_saving_and_loading_hold_one_tensor_at_a_time(path):
    net = cs.FeedForwardNet([layer.Linear(256, 256) for _ in range(16)])
    tracemalloc.start()
    try:
        net.save(path)
        cs.load(path, into=net)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < path.stat().st_size / 4


def test_a_killed_writers_draft_is_removed_and_a_live_one_is_not(path):
    abandoned, other = path.with_name(f".cysinga-{'a' * 16}.tmp"), path.with_name("other")
    abandoned.write_bytes(b"half")

    def pieces():
        yield b"first"
        write_atomically(other, b"meanwhile")
        yield b" second"

    write_atomically(path, pieces())
    assert path.read_bytes() == b"first second"
    assert set(path.parent.iterdir()) == {path, other}


@pytest.mark.parametrize(
    "change",
    [
        lambda net: net.__setitem__(-1, layer.Linear(3)),
        lambda net: net.__setitem__(-1, layer.Linear(2)),
        lambda net: net.add(layer.Linear(3)),
    ],
)
def test_class_names_do_not_outlive_their_classifier(change, path):
    net = cs.load(VERSION_1)
    change(net)
    with pytest.warns(UserWarning, match="class_names were dropped"):
        net.build((1, 1, 4, 4)).save(path)
    assert cs.load(path).class_names is None


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("names_first", [False, True])
def test_fine_tuning(names_first, path, rng, weights_of):
    net = cs.load(VERSION_1).freeze()
    body = weights_of(net.conv)
    if names_first:
        net.class_names = ["a", "b", "c"]
    net[-1] = layer.Linear(3)
    if not names_first:
        net.class_names = ["a", "b", "c"]
    net[2] = layer.Tanh()
    net.compile(opt.AdamW(lr=0.1), loss.SoftmaxCrossEntropy())
    history = net.fit(rng.integers(0, 32, (9, 1, 4, 4)), [2] * 9, epochs=3)
    assert history[-1]["loss"] < history[0]["loss"]
    assert_equal(weights_of(net.conv), body)
    copy.deepcopy(net).save(path)
    assert cs.load(path).class_names == ["a", "b", "c"]


@pytest.mark.parametrize(
    "change",
    [
        lambda block: setattr(block.norm2, "eps", 1.0),
        lambda block: setattr(block, "dropout2", layer.Tanh()),
        lambda block: setattr(block.self_attn, "add_zero_attn", True),
        lambda block: setattr(block.linear1, "forward", abs),
    ],
)
def test_a_file_does_not_claim_an_architecture_that_was_changed(change, tmp_path):
    net = cs.FeedForwardNet([layer.TransformerEncoderLayer(4, 2, 4, batch_first=True)])
    change(net[0])
    net.save(tmp_path / "net")
    with pytest.raises(ValueError, match=r"changes made to .* into=model"):
        cs.load(tmp_path / "net")


def test_an_onnx_file_given_to_load(tmp_path):
    (tmp_path / "net.onnx").write_bytes(b"\x08\x08" * 20)
    with pytest.raises(ValueError, match=r"cysinga\.onnx\.load"):
        cs.load(tmp_path / "net.onnx")


def test_a_file_of_torch_save(net, tmp_path):
    np.savez(tmp_path / "archive.npz", weight=np.ones(3))  # both are zip archives
    with pytest.raises(ValueError, match=r"zip archive.*save_file"):
        cs.load(tmp_path / "archive.npz", into=net)


def test_likely_mistakes_with_paths_are_explained(tmp_path):
    net = cs.FeedForwardNet([layer.Linear(4, 2)])
    with pytest.warns(cs.data.DataWarning, match="export writes ONNX"):
        net.save(tmp_path / "net.onnx")
    with pytest.raises(IsADirectoryError, match="not a folder"):
        cs.load(tmp_path)
    with pytest.raises(TypeError, match="read_rows read files"):
        net.predict("rows.csv")
