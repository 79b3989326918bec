"""What the sprintnet recipe costs on CIFAR-10's shapes: here, in PyTorch, and in augmentations.

The times of whole runs are projected from those of a step and of a batch of test images.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from contest import medians, require_close
from torch import nn

import cysinga as cs
from cysinga import data, layer, loss, zoo
from cysinga._cli.recipes import RECIPES

RECIPE = RECIPES["sprintnet"]
TRAINING, TEST = 50_000, 10_000
AUGMENTATIONS = {
    "flip and crop": {"flip": "alternating", "pad_crop": 2},
    "rotate": {"rotate": 15},
    "color_jitter": {"color_jitter": 0.3},
    "mixup": {"mixup": 0.2},
    "cutmix": {"cutmix": 1.0},
}


def twin_of(part: Any) -> nn.Module:
    match part:
        case layer.Conv2d():
            twin = nn.Conv2d(
                part.in_channels, part.out_channels, part.kernel_size, 1, part.padding, bias=False
            )
        case layer.BatchNorm2d():
            twin = nn.BatchNorm2d(part.num_features, part.eps, affine=part.weight is not None)
        case layer.Linear():
            twin = nn.Linear(part.in_features, part.out_features, bias=False)
        case layer.MaxPool2d():
            return nn.MaxPool2d(2, ceil_mode=True)
        case layer.AdaptiveMaxPool2d():
            return nn.AdaptiveMaxPool2d(1)
        case _:
            return getattr(nn, type(part).__name__)()
    for name, ours in part.named_parameters():
        setattr(twin, name, nn.Parameter(torch.tensor(np.asarray(ours)), ours.requires_grad))
    return twin


def torch_step(twin: nn.Module, x: torch.Tensor, y: torch.Tensor) -> Callable[[], Any]:
    """PyTorch's Muon takes only matrices, so it is given the filters as such."""
    trained = [each for each in twin.parameters() if each.requires_grad]
    filters = [each for each in trained if each.ndim == 4]
    matrices = [each.detach().permute(0, 2, 3, 1).view(len(each), -1) for each in filters]
    optimizers = (
        torch.optim.Muon(matrices, RECIPE.lr, 0.02, 0.6, ns_steps=3),
        torch.optim.Adam([each for each in trained if each.ndim < 4], 0.003, fused=True),
    )

    def step() -> torch.Tensor:
        twin.train().zero_grad()
        cost = nn.functional.cross_entropy(twin(x), y, label_smoothing=RECIPE.label_smoothing)
        cost.backward()
        for matrix, each in zip(matrices, filters, strict=True):
            matrix.grad = each.grad.permute(0, 2, 3, 1).reshape(matrix.shape)
        for optimizer in optimizers:
            optimizer.step()
        return cost

    return step


def main() -> None:
    size, random = RECIPE.batch_size, np.random.default_rng(0)
    x, y = random.standard_normal((size, 3, 32, 32), np.float32), random.integers(10, size=size)
    net = zoo.sprintnet()
    twin = nn.Sequential(*map(twin_of, [*net[0].body, net[1]])).to(
        memory_format=torch.channels_last
    )
    optimizer = RECIPE.optimizer(RECIPE.groups(net), lr=RECIPE.lr)
    net.compile(optimizer, loss.SoftmaxCrossEntropy(label_smoothing=RECIPE.label_smoothing))
    images = torch.from_numpy(x).contiguous(memory_format=torch.channels_last)
    torch.set_num_threads(cs.get_num_threads())
    calls = {
        "cysinga step": lambda: net.train_on_batch(x, y)[0],
        "PyTorch step": torch_step(twin, images, torch.from_numpy(y)),
    }
    require_close("the loss", *(call().item() for call in calls.values()), 1e-4)
    calls["cysinga test"] = lambda: net.predict(x, batch_size=size)
    calls["PyTorch test"] = torch.no_grad()(lambda: twin.eval()(images) + twin(images.flip(-1)))
    pixels = random.integers(256, size=x.shape, dtype=np.uint8)
    for name, options in AUGMENTATIONS.items():
        calls[name] = lambda it=data.Batches(pixels, y, size, prefetch=0, **options): list(it)  # noqa: B008
    times = medians(calls, 3)
    for side in ("cysinga", "PyTorch"):
        epoch = (TRAINING * times[f"{side} step"] + TEST * times[f"{side} test"]) / size
        print(
            f"{side}: {times[f'{side} step'] * 1e3:.0f} ms a step, "
            f"{RECIPE.epochs * epoch / 60:.1f} minutes a run"
        )
    for name in AUGMENTATIONS:
        print(
            f"{name}: {times[name] / size * 1e6:.1f} microseconds an image, "
            f"{times[name] / times['cysinga step']:.1%} of a step"
        )


if __name__ == "__main__":
    main()
