"""The same nets in stock PyTorch layers, and in ONNX Runtime."""

import contextlib
import copy
import functools
import io
import warnings
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import gpt2
import numpy as np
import torch
from nets import RECIPE
from torch import nn

import cysinga as cs
from cysinga import layer, opt, tensor


class ResNetBlock(nn.Module):
    def __init__(self, block: Any) -> None:
        super().__init__()
        for name in ("conv1", "bn1", "conv2", "bn2", "conv3", "bn3", "downsample"):
            part = getattr(block, name, None)
            setattr(self, name, None if part is None else _module(part))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        residual = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        if self.conv3 is not None:
            residual = self.bn3(self.conv3(residual.relu_()))
        return residual.add_(x if self.downsample is None else self.downsample(x)).relu_()


class GivesLastState:
    """Makes one of PyTorch's recurrent layers behave as ours do with ``returns="last"``."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        _, state = super().forward(x)
        h = state[0] if isinstance(state, tuple) else state
        return torch.cat([h[-2], h[-1]], 1) if self.bidirectional else h[-1]


class LSTM(GivesLastState, nn.LSTM):
    pass


class GRU(GivesLastState, nn.GRU):
    pass


class Concatenate(nn.ModuleList):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([branch(x) for branch in self], 1)


class Transpose(nn.Module):
    def __init__(self, axes: tuple[int, ...]) -> None:
        super().__init__()
        self.axes = axes

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.permute(self.axes)


def _module(part: Any) -> nn.Module:
    match part:
        case gpt2.GPT2():
            return gpt2.TorchGPT2()
        case cs.FeedForwardNet():
            names = [each.name or str(place) for place, each in enumerate(part)]
            return nn.Sequential(OrderedDict(zip(names, map(_module, part), strict=True)))
        case layer.Conv2d():
            sizes = part.in_channels, part.out_channels, part.kernel_size, part.stride, part.padding
            return nn.Conv2d(*sizes, part.dilation, part.groups, part.bias is not None)
        case layer.Linear():
            return nn.Linear(part.in_features, part.out_features)
        case layer.BatchNorm2d():
            return nn.BatchNorm2d(part.num_features)
        case layer.GroupNorm():
            return nn.GroupNorm(part.num_groups, part.num_channels)
        case layer.Embedding():
            return nn.Embedding(part.num_embeddings, part.embedding_dim)
        case layer.Upsample():
            return nn.Upsample(None, *part.scale_factor, part.mode)
        case layer.Concatenate():
            return Concatenate(map(_module, part))
        case layer.Transpose():
            return Transpose(part.axes)
        case layer.Identity():
            return nn.Identity()
        case layer.GlobalAvgPool1d():
            return nn.Sequential(nn.AdaptiveAvgPool1d(1), nn.Flatten())
        case layer.MaxPool2d():
            return nn.MaxPool2d(part.kernel_size, part.stride, part.padding)
        case layer.AvgPool2d():
            return nn.AvgPool2d(part.kernel_size, part.stride, part.padding, False, False)
        case layer.GlobalAvgPool2d():
            return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
        case layer.LRN():
            return nn.LocalResponseNorm(part.size, part.alpha, part.beta, part.k)
        case layer.LSTM() | layer.GRU():
            kind = LSTM if isinstance(part, layer.LSTM) else GRU
            sizes = part.input_size, part.hidden_size, part.num_layers
            return kind(*sizes, batch_first=True, bidirectional=part.bidirectional)
        case layer.TransformerEncoderLayer():
            settings = part.to_config()
            del settings["type"], settings["name"], settings["dtype"]
            return nn.TransformerEncoderLayer(**settings)
        case layer.ReLU():
            return nn.ReLU(inplace=True)
        case layer.Flatten():
            return nn.Flatten()
    return ResNetBlock(part)


def to_torch(net: cs.FeedForwardNet) -> nn.Module:
    module = _module(net)
    state = {name: torch.from_numpy(tensor.to_numpy(t)) for name, t in net.state_dict().items()}
    module.load_state_dict(state)
    return module


def _optimizer(net: cs.FeedForwardNet, module: nn.Module) -> torch.optim.Optimizer:
    if isinstance(net.optimizer, opt.Adam):
        on_gpu = next(module.parameters()).is_cuda
        kind = torch.optim.AdamW if isinstance(net.optimizer, opt.AdamW) else torch.optim.Adam
        return kind(module.parameters(), net.optimizer.lr, fused=True, capturable=on_gpu)
    groups: dict[tuple[float, float], list[torch.Tensor]] = {}
    for name, ours in net.named_parameters():
        rates = RECIPE["lr"] * ours.lr_mult, RECIPE["weight_decay"] * ours.decay_mult
        groups.setdefault(rates, []).append(module.get_parameter(name))
    return torch.optim.SGD(
        [
            {"params": group, "lr": lr, "weight_decay": decay}
            for (lr, decay), group in groups.items()
        ],
        momentum=RECIPE["momentum"],
        fused=True,
    )


def torch_step(
    net: cs.FeedForwardNet, module: nn.Module, x: np.ndarray, y: np.ndarray, mode: str
) -> Callable[[], torch.Tensor]:
    """A training step that changes `module`. `mode` may name "channels-last", "compiled" and,
    for autocast, "bfloat16"."""
    place = next(module.parameters()).device
    inputs, labels = torch.from_numpy(x).to(place), torch.from_numpy(y).to(place)
    if "channels-last" in mode:
        module.to(memory_format=torch.channels_last)
        inputs = inputs.contiguous(memory_format=torch.channels_last)
    optimizer, autocast = _optimizer(net, module), contextlib.nullcontext
    if "bfloat16" in mode:
        autocast = functools.partial(torch.autocast, place.type, torch.bfloat16)

    def loss_of(inputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        with autocast():
            scores = module(inputs)
            return nn.functional.cross_entropy(scores, labels.view(-1, *scores.shape[2:]))

    compute = torch.compile(loss_of, dynamic=False) if "compiled" in mode else loss_of

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        loss = compute(inputs, labels)
        loss.backward()
        optimizer.step()
        return loss

    return step


def torch_steps(
    net: cs.FeedForwardNet, x: np.ndarray, y: np.ndarray, compiled: bool
) -> dict[str, Callable[[], torch.Tensor]]:
    """Each way that PyTorch might be quickest, on its own copy of the weights."""
    torch.compiler.reset()
    modes = ["eager", "channels-last"] if x.ndim == 4 else ["eager"]
    modes += [f"{modes[-1]}, compiled".removeprefix("eager, ")] if compiled else []
    module = to_torch(net)
    return {f"PyTorch {m}": torch_step(net, copy.deepcopy(module), x, y, m) for m in modes}


def onnx_runtime_call(net: cs.FeedForwardNet, x: np.ndarray) -> Callable[[], np.ndarray]:
    import onnxruntime

    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            to_torch(net).eval(), torch.from_numpy(x), file, input_names=["x"], dynamo=False
        )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = cs.get_num_threads()
    session = onnxruntime.InferenceSession(file.getvalue(), options)
    return lambda: session.run(None, {"x": x})[0]
