"""Well-known nets, with fresh weights and not yet compiled."""

import math

from cysinga import functional, layer
from cysinga._config import saveable
from cysinga._model import FeedForwardNet
from cysinga.initializer import Constant, Gaussian
from cysinga.layer._parameter import Spec
from cysinga.tensor import Tensor

__all__ = ["alexnet", "convnet", "resnet18"]


def alexnet(
    num_classes: int = 10, *, image_shape: tuple[int, int, int] = (3, 32, 32)
) -> FeedForwardNet:
    """SINGA's AlexNet for CIFAR-10, after Alex Krizhevsky's cuda-convnet: 89,578 parameters.

    Its initial weights suit pixels from 0 to 255, minus their mean and not scaled.
    """

    def convolution(filters: int, std: float) -> layer.Conv2d:
        return layer.Conv2d(
            filters,
            5,
            padding=2,
            weight_spec=Spec(initializer=Gaussian(0, std)),
            bias_spec=Spec(initializer=Constant(0), lr_mult=2),
        )

    layers = [
        convolution(32, std=1e-4),
        layer.ReLU(),
        layer.MaxPool2d(3, stride=2, padding=1),
        layer.LRN(3, alpha=5e-5, beta=0.75),
        convolution(32, std=0.01),
        layer.ReLU(),
        layer.AvgPool2d(3, stride=2, padding=1),
        layer.LRN(3, alpha=5e-5, beta=0.75),
        convolution(64, std=0.01),
        layer.ReLU(),
        layer.AvgPool2d(3, stride=2, padding=1),
        layer.Flatten(),
        layer.Linear(
            num_classes,
            weight_spec=Spec(initializer=Gaussian(0, 0.01), decay_mult=250),
            bias_spec=Spec(initializer=Constant(0), lr_mult=2, decay_mult=0),
        ),
    ]
    return FeedForwardNet(layers).build((1, *image_shape))


def convnet(num_classes: int = 10) -> FeedForwardNet:
    """Three 3 x 3 convolutions with batch normalization, for small images.

    It takes any size, and its number of channels from the first input.
    """

    def stage(filters: int) -> list[layer.Layer]:
        return [layer.Conv2d(filters, 3, padding=1, bias=False), layer.BatchNorm2d(), layer.ReLU()]

    return FeedForwardNet(
        [
            *stage(32),
            *stage(32),
            layer.MaxPool2d(2, ceil_mode=True),
            *stage(64),
            layer.GlobalAvgPool2d(),
            layer.Linear(num_classes),
        ]
    )


def resnet18(num_classes: int = 1000, *, in_channels: int = 3) -> FeedForwardNet:
    """ResNet-18 (He, Zhang, Ren and Sun, 2015), with torchvision's parameter names.

    To change the classes of a trained one, assign ``net.fc = layer.Linear(classes)``.
    """
    net = FeedForwardNet(
        [
            _resnet_convolution(in_channels, 64, 7, stride=2, name="conv1"),
            layer.BatchNorm2d(64, name="bn1"),
            layer.ReLU(name="relu"),
            layer.MaxPool2d(3, stride=2, padding=1, name="maxpool"),
        ]
    )
    channels = 64
    for stage, width in enumerate((64, 128, 256, 512), start=1):
        blocks = [_basic_block(channels, width), _basic_block(width, width)]
        net.add(FeedForwardNet(blocks, name=f"layer{stage}"))
        channels = width
    net.add(layer.GlobalAvgPool2d(name="avgpool"))
    return net.add(layer.Linear(channels, num_classes, name="fc"))


@saveable
class _BasicBlock(layer.Layer):
    """``relu(bn2(conv2(relu(bn1(conv1(x))))) + downsample(x))``"""

    def __init__(
        self,
        conv1: layer.Layer,
        bn1: layer.Layer,
        conv2: layer.Layer,
        bn2: layer.Layer,
        downsample: layer.Layer | None = None,
        *,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self.conv1, self.bn1, self.conv2, self.bn2 = conv1, bn1, conv2, bn2
        self.downsample = downsample

    def forward(self, x: Tensor) -> Tensor:
        residual = self.bn2(self.conv2(functional.relu(self.bn1(self.conv1(x)))))
        shortcut = x if self.downsample is None else self.downsample(x)
        return functional.relu(residual + shortcut)


def _basic_block(channels: int, width: int) -> _BasicBlock:
    """A block that widens also halves the image."""
    stride, downsample = 1, None
    if width != channels:
        stride = 2
        projection = _resnet_convolution(channels, width, 1, stride)
        downsample = FeedForwardNet([projection, layer.BatchNorm2d(width)])
    return _BasicBlock(
        _resnet_convolution(channels, width, 3, stride),
        layer.BatchNorm2d(width),
        _resnet_convolution(width, width, 3, stride=1),
        layer.BatchNorm2d(width),
        downsample,
    )


def _resnet_convolution(
    channels: int, width: int, size: int, stride: int, name: str | None = None
) -> layer.Conv2d:
    spec = Spec(initializer=Gaussian(0, math.sqrt(2 / (width * size * size))))
    return layer.Conv2d(
        channels,
        width,
        size,
        stride=stride,
        padding=size // 2,
        bias=False,
        weight_spec=spec,
        name=name,
    )
