"""Models from PyTorch's two exporters and from a model hub, against ONNX Runtime."""

import warnings
from pathlib import Path

import numpy as np
import pytest
from importing import by_runtime, kernels, normal

import cysinga as cs
from cysinga import functional, loss, opt

EXPORTERS = pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])


def exported(module, x, folder, dynamo):
    torch = pytest.importorskip("torch")
    if dynamo:
        pytest.importorskip("onnxscript")
        free = {"dynamic_shapes": [{0: "batch"}], "verbose": False}
    else:
        free = {"dynamic_axes": {"x": [0]}}
    with warnings.catch_warnings(action="ignore"):
        path = folder / "model.onnx"
        torch.onnx.export(
            module.eval(), (torch.from_numpy(x),), path, input_names=["x"], dynamo=dynamo, **free
        )
    return path


def matches_and_learns(path, inputs, cost, lr):
    model, labels = cs.onnx.load(path), np.arange(len(next(iter(inputs.values())))) % 3
    model.use_graph = True
    with warnings.catch_warnings(action="error", category=cs.graph.EagerWarning):
        assert np.abs(model.predict(inputs) - by_runtime(path, inputs)[0]).max() < 1e-4
        names = kernels(lambda: model.predict(inputs))
        model.compile(opt.SGD(lr=lr), cost)
        losses = [model.train_on_batch(inputs, labels)[0].item() for _ in range(4)]
    assert losses[-1] < losses[0]
    assert all(parameter.grad is not None for parameter in model.parameters())
    return names


def first_position(y, labels):
    return functional.softmax_cross_entropy(y[:, 0], labels)


@EXPORTERS
def test_resnet18(dynamo, tmp_path, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    import peers

    x = normal(3, 3, 64, 64)
    module = peers.to_torch(cs.zoo.resnet18(num_classes=10).build(x.shape))
    path = exported(module, x[:2], tmp_path, dynamo)
    matches_and_learns(path, {"x": x}, loss.SoftmaxCrossEntropy(), 1e-4)


@EXPORTERS
def test_a_transformer_layer(dynamo, tmp_path):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    module = torch.nn.TransformerEncoderLayer(16, 4, 32, activation="gelu", batch_first=True)
    module, x = torch.nn.Sequential(module), normal(3, 7, 16)
    names = matches_and_learns(
        exported(module, x[:2], tmp_path, dynamo), {"x": x}, first_position, 0.01
    )
    assert {"attention", "gelu", "layer_norm"} <= names


def test_minilm():
    hub = pytest.importorskip("huggingface_hub")
    try:
        path = hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", etag_timeout=5)
    except Exception as error:
        pytest.skip(f"the model cannot be had: {error!r}")
    ids = np.random.default_rng(0).integers(1000, 30000, (3, 12))
    mask = (np.arange(12) < [[12], [7], [3]]).astype("int64")
    inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids % 2}
    names = matches_and_learns(path, inputs, first_position, 1e-3)
    assert {"attention", "gelu", "layer_norm"} <= {
        part for name in names for part in name.split(" + ")
    }
    assert not names & {"erf", "softmax", "sqrt"}
