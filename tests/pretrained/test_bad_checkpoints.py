"""What is wrong with a checkpoint, or with the way to it, is named."""

import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from checkpoints import TEMPLATE, TEXTS, edit_config, edit_weights, from_transformers, write_json
from numpy.testing import assert_array_equal
from safetensors.numpy import save_file

from cysinga import zoo

DENSE = "encoder.layer.1.output.dense.weight"


def cut(path):
    path.write_bytes(path.read_bytes()[:-40])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda it: edit_config(it, model_type="t5"), "its family, t5, is not one.*bert, roberta"),
        (lambda it: edit_config(it, hidden_act="odd"), "the activation 'odd'"),
        (lambda it: edit_config(it, is_decoder=True), "does not support is_decoder=True"),
        (lambda it: edit_config(it, num_attention_heads=5), "5 heads do not divide"),
        (lambda it: edit_config(it, hidden_size="24"), "hidden_size must be a whole number"),
        (lambda it: edit_config(it, layer_norm_eps="1e-5"), "layer_norm_eps must be a number"),
        (lambda it: edit_config(it, attention_probs_dropout_prob=2), "dropout must be from 0 to 1"),
        (lambda it: edit_config(it, hidden_act=["gelu"]), "hidden_act must be text"),
        (lambda it: edit_config(it, architectures="BertForMaskedLM"), "a list of names"),
        (lambda it: edit_config(it, vocab_size=10**12), r"should have \(1000000000000, 24\)"),
        (lambda it: edit_config(it, num_hidden_layers=10**9), r"layer\.2\..* is missing"),
        (lambda it: edit_config(it, num_hidden_layers=1), r"left over.*encoder\.layer\.1"),
        (lambda it: edit_config(it, quantization_config={"bits": 4}), "quantization_config"),
        (lambda it: (it / "config.json").unlink(), "no config.json"),
        (lambda it: cut(it / "config.json"), "config.json is cut off"),
        (lambda it: cut(it / "tokenizer.json"), "tokenizer.json is cut off"),
        (lambda it: cut(it / "model.safetensors"), "model.safetensors: it is cut off"),
        (
            lambda it: (it / "model.safetensors").rename(it / "weights.bin"),
            "pickle such as weights.bin",
        ),
        (lambda it: edit_weights(it, lambda w: w.pop(DENSE)), f"{DENSE} is missing"),
        (lambda it: edit_weights(it, lambda w: w.update(extra=np.ones(1))), "left over.*'extra'"),
        (
            lambda it: edit_weights(it, lambda w: w.update({DENSE: np.ones((24, 3))})),
            rf"{DENSE} has the shape \(24, 3\)",
        ),
    ],
)
def test_damage_is_named(damage, message, tmp_path):
    from_transformers(tmp_path, "bert")
    damage(tmp_path)
    with pytest.raises(ValueError, match=message):
        zoo.pretrained(tmp_path)


@pytest.mark.parametrize(
    ("rope", "message"),
    [
        ({"rope_theta": -1}, "rope_theta must be at least"),
        ({"rope_type": "linear", "factor": 0}, "factor must be at least"),
        ({"rope_type": "linear"}, "has no 'factor'"),
    ],
)
def test_rotary_rates_that_would_not_be_numbers(rope, message, tmp_path):
    from_transformers(tmp_path, "llama")
    edit_config(tmp_path, rope_parameters=rope)
    with pytest.raises(ValueError, match=message):
        zoo.pretrained(tmp_path)


@pytest.mark.parametrize(
    ("modes", "times", "message"),
    [(["mean", "median"], 1, "does not support its pooling"), (["mean"], 2, "1_Pooling twice")],
)
def test_no_pooling_is_passed_over(modes, times, message, tmp_path):
    from_transformers(tmp_path, "bert")
    write_json(tmp_path / "modules.json", [{"path": "1_Pooling", "type": "Pooling"}] * times)
    write_json(tmp_path / "1_Pooling/config.json", {"pooling_mode": modes})
    with pytest.raises(ValueError, match=message):
        zoo.pretrained(tmp_path)


def test_a_weight_in_two_shards(tmp_path):
    from_transformers(tmp_path, "bert")
    (tmp_path / "model.safetensors").rename(tmp_path / "a.safetensors")
    save_file({DENSE: np.ones((24, 40))}, tmp_path / "b.safetensors")
    shards = {"pooler.dense.bias": "a.safetensors", DENSE: "b.safetensors"}
    write_json(tmp_path / "model.safetensors.index.json", {"weight_map": shards})
    with pytest.raises(ValueError, match=f"{DENSE} is stored twice"):
        zoo.pretrained(tmp_path)


def test_files_as_notepad_saves_them(tmp_path):
    from_transformers(tmp_path, "llama", "CausalLM")
    (tmp_path / "chat_template.jinja").write_text(f"{TEMPLATE}\n", "utf-8")
    chat = [{"role": "user", "content": TEXTS[0]}]
    expected = zoo.pretrained(tmp_path).predict([chat])
    for path in [*tmp_path.glob("*.json"), tmp_path / "chat_template.jinja"]:
        path.write_text(path.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    assert_array_equal(zoo.pretrained(tmp_path).predict([chat]), expected)


def test_shards_are_read_and_no_code_is_run(tmp_path):
    peer = from_transformers(tmp_path, "bert")
    expected = zoo.pretrained(tmp_path).embed(TEXTS)
    (tmp_path / "model.safetensors").unlink()
    peer.save_pretrained(tmp_path, max_shard_size="20KB")
    edit_config(tmp_path, auto_map={"AutoModel": "custom.Model"})
    (tmp_path / "custom.py").write_text("raise SystemExit")
    assert_array_equal(zoo.pretrained(tmp_path).embed(TEXTS), expected)
    next(tmp_path.glob("model-00002*")).unlink()
    with pytest.raises(ValueError, match="its index names model-00002"):
        zoo.pretrained(tmp_path)


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [
        (403, "GatedRepo", "PermissionError: some/model: it is gated"),
        (404, "RepoNotFound", "FileNotFoundError: some/model: there is no such folder"),
        (None, "", "the hub cannot be reached"),
    ],
)
def test_the_hubs_refusals(status, code, message, tmp_path):
    class Refusing(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.end_headers()

    pytest.importorskip("huggingface_hub")
    with HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        settings = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
        }
        settings |= {"HF_HUB_OFFLINE": str(int(status is None)), "NO_PROXY": "127.0.0.1"}
        command = sys.executable, "-P", "-c", "import cysinga; cysinga.zoo.pretrained('some/model')"
        result = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
        server.shutdown()
    assert message in result.stderr


def test_a_missing_extra_gives_the_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(ImportError, match=r"pip install \"cysinga\[hub\]\""):
        zoo.pretrained("some/model")
