"""Reading the files that SINGA's save_states writes."""

import io
import json
import zipfile

import numpy as np
import pytest

import cysinga as cs
from cysinga import layer


def save_states(path, states, auxiliary=None, **members):
    kinds = dict.fromkeys(states, 0) | dict.fromkeys(auxiliary or {}, 1)
    arrays, content = states | (auxiliary or {}), io.BytesIO()
    np.savez(content, **arrays)
    attributes = {
        name: {"state_type": kind, "shape": arrays[name].shape, "dtype": 0}
        for name, kind in kinds.items()
    }
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("tensor_dict.npz", members.get("arrays", content.getvalue()))
        archive.writestr("states_attr.json", members.get("attributes", json.dumps(attributes)))
    return path


def uniform(**shapes):
    random = np.random.default_rng(0)
    return {
        name.replace("_", ".", 1): random.uniform(0.5, 1.5, shape).astype("float32")
        for name, shape in shapes.items()
    }


def test_a_net_computes_what_singa_would(tmp_path):
    norm = {f"bn_{name}": 4 for name in ("scale", "bias", "running_mean", "running_var")}
    s = uniform(conv_W=(4, 3, 1, 1), conv_b=4, **norm, dense_W=(4, 4), dense_b=4)
    path = save_states(tmp_path / "net.zip", s, {"epoch": np.ones(1)})
    layers = [layer.Conv2d(4, 1, name="conv"), layer.BatchNorm2d(name="bn"), layer.Flatten()]
    net = cs.FeedForwardNet([*layers, layer.Linear(4, name="dense")])
    net.load_state_dict(cs.read_singa_states(path))

    x = uniform(x=(2, 3))["x"]
    h = x @ s["conv.W"][:, :, 0, 0].T + s["conv.b"]
    h = (h - s["bn.running_mean"]) / np.sqrt(s["bn.running_var"] + 1e-5)
    expected = (h * s["bn.scale"] + s["bn.bias"]) @ s["dense.W"] + s["dense.b"]
    np.testing.assert_allclose(net.predict(x[:, :, None, None]), expected, 1e-5)


def test_the_model_tells_which_matrices_are_embeddings(tmp_path):
    states = uniform(words_W=(3, 3), dense_W=(3, 3))
    layers = [layer.Embedding(3, 3, name="words"), layer.Linear(3, bias=False, name="dense")]
    state = cs.read_singa_states(
        save_states(tmp_path / "net.zip", states), cs.FeedForwardNet(layers)
    )
    np.testing.assert_array_equal(state["words.weight"], states["words.W"])
    np.testing.assert_array_equal(state["dense.weight"], states["dense.W"].T)


def test_bad_files(tmp_path):
    path, states = tmp_path / "net.zip", uniform(dense_W=(3, 2))

    def refused(message):
        with pytest.raises(ValueError, match=rf"net\.zip: .*{message}"):
            cs.read_singa_states(path)

    save_states(path, {"dense.W": np.array([{}], object)})
    refused("dense.W: it holds pickled")
    path.write_bytes(save_states(path, states).read_bytes()[:-30])
    refused("damaged or cut off")
    save_states(path, states, arrays=b"text")
    refused("damaged or cut off")
    save_states(path, states, attributes="[1]")
    refused("states_attr.json is damaged")
    save_states(path, states, attributes="[" * 100_000)
    refused("states_attr.json is damaged")
    save_states(path, states, attributes="{}")
    refused("holds dense.W.npy, which its states_attr.json does not list")
    save_states(path, {}, attributes='{"other": {"state_type": 0, "shape": [1]}}')
    refused("lists the state other")
    save_states(path, states, attributes='{"dense.W": {"state_type": 0, "shape": [2, 3]}}')
    refused(r"not numbers of \(2, 3\)")
    save_states(path, uniform(a_W=2, a_scale=2))
    refused("would both be a.weight")
    zipfile.ZipFile(path, "w").close()
    refused("not from SINGA's save_states")


def test_a_zip_bomb_is_not_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr("cysinga._model.singa_states._ALWAYS_READ", 1000)
    with pytest.raises(ValueError, match=r"would grow from \d+ to 1000000 bytes"):
        cs.read_singa_states(save_states(tmp_path / "net.zip", {}, arrays=bytes(10**6)))


def test_the_matrix_of_another_layer_goes_by_its_shape(tmp_path):
    states, net = uniform(a_W=(2, 3), b_W=(2, 3), c_W=(3, 3)), layer.Layer()
    for name, shape in {"a": (2, 3), "b": (3, 2), "c": (3, 3)}.items():
        setattr(net, name, layer.Layer())
        getattr(net, name).weight = layer.Parameter(cs.tensor.zeros(shape))
    with pytest.warns(UserWarning, match=r"c\.W is not a Linear's"):
        found = cs.read_singa_states(save_states(tmp_path / "net.zip", states), net)
    np.testing.assert_equal([*found.values()], [states["a.W"], states["b.W"].T, states["c.W"]])
