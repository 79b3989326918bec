"""A damaged configuration or run.json gives a plan for training, or a clear error."""

import json
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from fuzzing import accepts, campaign
from mutations import damaged, damaged_json

from cysinga import _cli
from cysinga._cli import configuration, train

TOML = b"""epochs = 2
augment = ["flip"]
optimizer = {type = "SGD", lr = 0.1, momentum = 0.9}
schedule = {type = "Cosine", warmup = 1}
[[layers]]
type = "Flatten"
[[layers]]
type = "Linear"
"""
JSON = {
    "layers": [{"type": "Conv2d", "out_channels": 2, "kernel_size": [1, 1]}, "Flatten", "Linear"],
    "optimizer": {"type": "Adam", "betas": [0.9, 0.99]},
    "schedule": {"type": "Piecewise", "values": [0.1, 0.01], "epochs": [1]},
    "loss": {"type": "SoftmaxCrossEntropy", "label_smoothing": 0.1},
    "epochs": 2,
    "batch_size": 4,
    "augment": ["crop"],
}


pytestmark = pytest.mark.posix  # for its cap on memory, as a net may be of any size


@pytest.fixture(autouse=True)
def _plan_but_do_not_train(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(train, "_train", lambda *_: None)
    np.savez("set.npz", x=np.arange(160, dtype=np.uint8).reshape(10, 4, 4), y=np.arange(10) % 2)


def command(line):
    """A function that runs it. `main` would report an IndexError or a TypeError as a refusal."""
    options = _cli._parsed(line.split())

    def run():
        # A net may be as large as its owner likes, and sound values may not suit the data.
        with suppress(ValueError, OSError, MemoryError):
            options.run(options)

    return run


def test_configurations():
    runs = {
        name: command(f"train {name} --data set.npz --out run --overwrite")
        for name in ("net.toml", "net.json")
    }
    pieces = [b"[" * 2000, b"=", b"\n", b'"', b"-", b"inf", b"9" * 30, b"1979-05-27", b".a" * 2000]

    def case(rng, log):
        path = Path(rng.choice(["net.toml", "net.json", "net.json"]))
        if path.suffix == ".toml":
            path.write_bytes(damaged(rng, log, TOML, pieces))
        else:
            path.write_text(damaged_json(rng, log, json.dumps(JSON)))
        if accepts(lambda: configuration.read(str(path)), path):
            runs[path.name]()

    campaign(80, case)


def test_the_settings_of_a_run():
    Path("net.json").write_text(json.dumps(JSON))
    options = "--validation 0.2 --patience 2 --device cpu --task classification --layout NHW"
    assert _cli.main(f"train net.json --data set.npz --out run {options}".split()) == 0
    path, resume = Path("run/run.json"), command("train --out run --resume")
    text = path.read_text()
    unset = dict.fromkeys(vars(train.Settings()))

    def case(rng, log):
        if rng.random() < 0.1:
            path.write_bytes(damaged(rng, log, text.encode()))
        else:
            path.write_text(damaged_json(rng, log, json.dumps(unset | json.loads(text))))
        if accepts(train.RunFolder(path.parent).read_settings, path):
            resume()

    campaign(80, case)
