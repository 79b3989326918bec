"""Architectures from the `transformers` package, with random weights, 10 classes and no dropout."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers as hf
from torch import nn

CLASSES = 10


class Net(NamedTuple):
    title: str
    make: Callable[[], nn.Module]
    shape: tuple[int, ...]  # of a batch: images, or else tokens


def _images(config: type, **settings: Any) -> Callable[[], nn.Module]:
    make = hf.AutoModelForImageClassification.from_config
    return lambda: make(config(num_labels=CLASSES, **settings))


def _texts(config: type, **settings: Any) -> Callable[[], nn.Module]:
    make = hf.AutoModelForSequenceClassification.from_config
    return lambda: make(config(num_labels=CLASSES, **settings))


_SMALL = {"hidden_size": 384, "intermediate_size": 1536}
NETS = {
    "resnet50": Net("ResNet-50", _images(hf.ResNetConfig), (8, 3, 224, 224)),
    "mobilenetv2": Net("MobileNetV2", _images(hf.MobileNetV2Config), (16, 3, 160, 160)),
    "convnext": Net("ConvNeXt-T", _images(hf.ConvNextConfig), (4, 3, 224, 224)),
    "vit": Net("ViT-S", _images(hf.ViTConfig, num_attention_heads=6, **_SMALL), (4, 3, 224, 224)),
    "minilm": Net("MiniLM", _texts(hf.BertConfig, num_hidden_layers=6, **_SMALL), (16, 64)),
    "distilbert": Net("DistilBERT", _texts(hf.DistilBertConfig), (16, 64)),
}


class Logits(nn.Module):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.net(*inputs).logits


def batch_for(net: Net) -> tuple[list[np.ndarray], np.ndarray]:
    """The inputs and the labels. Texts come with a mask, and are from half to all of its length."""
    random = np.random.default_rng(0)
    labels = random.integers(CLASSES, size=net.shape[0])
    if len(net.shape) == 4:
        return [random.standard_normal(net.shape, np.float32)], labels
    count, length = net.shape
    mask = np.arange(length) < random.integers(length // 2, length + 1, (count, 1))
    return [random.integers(1000, 30000, net.shape), mask.astype("int64")], labels


def module_for(net: Net) -> nn.Module:
    """In eval mode. Batch norm has a batch's statistics, without which the activations vanish, and
    a bias near 1, without which a random net of this depth turns rounding into chaos."""
    torch.manual_seed(0)
    module = Logits(net.make()).eval()
    with torch.no_grad():
        for parameter in module.parameters():  # the exporter would merge those that are equal
            parameter += 0.01 * torch.randn_like(parameter) * (parameter.ndim == 1)
        for part in module.modules():
            if isinstance(part, nn.BatchNorm2d):
                part.bias += 1
        use_batch_statistics(module, momentum=1.0)
        module(*map(torch.from_numpy, batch_for(net)[0]))
    return use_batch_statistics(module).eval()


def use_batch_statistics(module: nn.Module, momentum: float = 0.1) -> nn.Module:
    for part in module.modules():
        if isinstance(part, nn.BatchNorm2d):
            part.train().momentum = momentum
    return module


def export(module: nn.Module, inputs: list[np.ndarray], path: Path) -> None:
    """With nothing folded, so that the file has each of the module's parameters."""
    with warnings.catch_warnings(action="ignore"):
        arguments = tuple(map(torch.from_numpy, inputs))
        torch.onnx.export(module, arguments, path, dynamo=False, do_constant_folding=False)
