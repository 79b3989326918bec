"""What is wrong with a checkpoint, or with the way to it, is named."""

import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from checkpoints import TEXTS, edit_config, edit_weights, from_transformers
from numpy.testing import assert_array_equal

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
        (404, "RepoNotFound", "FileNotFoundError: some/model: it is no folder here"),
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
