import json

import numpy as np
import pytest

import cysinga as cs
from cysinga import zoo
from cysinga._cli import main


def test_its_first_layer_has_orthonormal_filters_of_both_signs():
    net = zoo.sprintnet(mirror=False)
    filters = np.asarray(net[0][0].weight).reshape(24, 12)
    np.testing.assert_allclose(
        filters @ filters.T, np.kron([[1, -1], [-1, 1]], np.eye(12)), atol=1e-6
    )


def test_it_learns_digits_without_mirroring_them(tmp_path):
    command = ["train", "sprintnet", "--epochs", "3", "--batch-size", "64", "--out", str(tmp_path)]
    assert main(command) == 0
    assert json.loads((tmp_path / "history.json").read_text())[-1]["val_accuracy"] > 0.95
    net, x = cs.load(tmp_path / "model.safetensors"), cs.data.load_digits().test[0]
    assert (net.predict(x).argmax(1) != net.predict(x[..., ::-1]).argmax(1)).mean() > 0.2


def test_it_resumes_with_the_same_flips_and_exports(tmp_path, cifar_folder, monkeypatch):
    def train(name, *more):
        options = ["--data", str(cifar_folder), "--epochs", "2", "--out", str(tmp_path / name)]
        return main(["train", "sprintnet", *options, *more])

    def interrupt(self, model, history):
        if len(history) == 2:
            raise KeyboardInterrupt

    assert train("whole") == 0
    with monkeypatch.context() as patched:
        patched.setattr("cysinga._cli.train._Writer.on_epoch_end", interrupt)
        assert train("broken") == 130
    assert train("broken", "--resume") == 0
    whole, broken = (tmp_path / name / "model.safetensors" for name in ("whole", "broken"))
    assert whole.read_bytes() == broken.read_bytes()
    pytest.importorskip("onnxruntime")
    assert main(["export", str(whole)]) == 0
