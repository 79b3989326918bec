"""Published models, and well-known nets with fresh weights. Only `tabular` comes compiled."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cysinga import layer, tensor
from cysinga._io.config import Configurable, saveable
from cysinga._model import FeedForwardNet
from cysinga._pretrained.language import LanguageModel
from cysinga._pretrained.loading import pretrained
from cysinga._pretrained.model import Pretrained
from cysinga._tabular.model import Tabular, tabular
from cysinga._utils import validate
from cysinga.initializer import Constant, Gaussian
from cysinga.layer._composed import composed
from cysinga.layer._parameter import Spec
from cysinga.tensor import Tensor

__all__ = [
    "LanguageModel",
    "Pretrained",
    "Tabular",
    "alexnet",
    "convnet",
    "mlp",
    "pretrained",
    "quicknet",
    "resnet18",
    "resnet50",
    "sprintnet",
    "tabular",
    "vgg",
]

_SPRINTNET_WIDTHS = 48, 192, 256
# The convolutions in each of VGG's five stages, by depth.
_VGG_STAGES = {11: (1, 1, 2, 2, 2), 13: (2, 2, 2, 2, 2), 16: (2, 2, 3, 3, 3), 19: (2, 2, 4, 4, 4)}


def alexnet(
    num_classes: int = 10, *, image_shape: tuple[int, int, int] = (3, 32, 32)
) -> FeedForwardNet:
    """SINGA's AlexNet for CIFAR-10, after Alex Krizhevsky's cuda-convnet: 89,578 parameters.

    Its initial weights suit pixels from 0 to 255, minus their mean and not scaled.

    Args:
        image_shape: (channels, height, width), which sets the size of the last layer.

    Example:
        >>> net = zoo.alexnet()
        >>> net(tensor.zeros((2, 3, 32, 32))).shape
        (2, 10)
        >>> sum(p.size for p in net.parameters())
        89578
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


def mlp(
    num_classes: int = 10, *, hidden: Sequence[int] = (256, 128), dropout: float = 0.1
) -> FeedForwardNet:
    """Dense layers of the `hidden` sizes, each with ReLU and dropout, then one for the outputs.

    It flattens each sample, and takes its size from the first input.

    Args:
        num_classes: The number of outputs.
        dropout: The probability of dropping each hidden activation in training.

    Example:
        >>> net = zoo.mlp(3, hidden=[32]).build((1, 1, 8, 8))
        >>> [p.shape for p in net.parameters()]
        [(32, 64), (32,), (3, 32), (3,)]
    """
    net = FeedForwardNet([layer.Flatten()])
    for size in hidden:
        net.add(layer.Linear(size)).add(layer.ReLU()).add(layer.Dropout(dropout))
    return net.add(layer.Linear(num_classes))


def convnet(
    num_classes: int = 10, *, image_shape: tuple[int, int, int] | None = None
) -> FeedForwardNet:
    """Three 3 x 3 convolutions with batch normalization, and max pooling between them.

    It takes any size, and its number of channels from the first input. Given an `image_shape`, it
    has one more convolution for each doubling of the shorter side past 32, to see as much of it.

    Example:
        >>> net = zoo.convnet(5)
        >>> net(tensor.randn((2, 1, 8, 8))).shape, net(tensor.randn((2, 1, 28, 20))).shape
        ((2, 5), (2, 5))
    """
    doublings = 0 if image_shape is None else max(min(image_shape[1:]) // 32, 1).bit_length() - 1
    layers = _normalized_convolution(32)
    for filters in (64, 128, *[128] * doublings):
        layers += [layer.MaxPool2d(2, ceil_mode=True), *_normalized_convolution(filters)]
    net = FeedForwardNet([*layers, layer.GlobalAvgPool2d(), layer.Linear(num_classes)])
    return net if image_shape is None else net.build((1, *image_shape))


def quicknet(num_classes: int = 10, *, in_channels: int = 3) -> FeedForwardNet:
    """Six 3 x 3 convolutions with batch normalization, sized to learn CIFAR-10 quickly on a CPU.

    It pools before it normalizes, which leaves a quarter of the values to normalize.

    It takes (N, in_channels, H, W) images of any size, and gives (N, num_classes) raw scores.

    Example:
        >>> net = zoo.quicknet().compile(opt.SGD(lr=0.1), loss.SoftmaxCrossEntropy())
        >>> net.predict(np.zeros((2, 3, 32, 32), np.float32)).shape
        (2, 10)
    """
    layers = [
        *_normalized_convolution(32, pooled=True),
        *_normalized_convolution(64),
        *_normalized_convolution(64, pooled=True),
        *_normalized_convolution(128),
        *_normalized_convolution(128, pooled=True),
        *_normalized_convolution(128),
        layer.GlobalAvgPool2d(),
        layer.Linear(num_classes),
    ]
    return FeedForwardNet(layers).build((1, in_channels, 8, 8))


def sprintnet(
    num_classes: int = 10, *, in_channels: int = 3, mirror: bool = True
) -> FeedForwardNet:
    """The quickest way to high accuracy on small images, after Keller Jordan's airbench (2024).

    A frozen layer whitens each 2 x 2 patch, and six 3 x 3 convolutions start as the identity. It
    takes (N, in_channels, H, W) standardized images, and is meant for `opt.Muon`.

    Args:
        mirror: Whether, in evaluation mode, it averages over each image and its mirror image. That
            suits only a net that is trained on both.

    Example:
        >>> net, x = zoo.sprintnet().eval(), tensor.randn((2, 3, 32, 32))
        >>> np.allclose(net.predict(x), net.predict(x[..., ::-1]), atol=1e-5)
        True
    """
    layers = _whitening(validate.integer("sprintnet", "in_channels", in_channels))
    channels = layers[0].out_channels
    for width in _SPRINTNET_WIDTHS:
        for pooling in ([layer.MaxPool2d(2, ceil_mode=True)], []):
            norm: Any = layer.BatchNorm2d(width)
            norm.weight.requires_grad = False
            layers += [_identity_convolution(channels, width), *pooling, norm, layer.GELU()]
            channels = width
    body: layer.Layer = FeedForwardNet([*layers, layer.AdaptiveMaxPool2d(1), layer.Flatten()])
    body = _MirrorAverage(body=body) if validate.flag("sprintnet", "mirror", mirror) else body
    small = Spec(initializer=Gaussian(0, 0.01))
    return FeedForwardNet(
        [body, layer.Linear(channels, num_classes, bias=False, weight_spec=small)]
    )


def _whitening(channels: int) -> list[Any]:
    """Cosines are close to the principal axes of photos' patches, and need no data. A norm then
    evens out their variances. Each comes with both signs, so that the activation loses nothing."""

    def cosines(count: int) -> Any:
        waves = np.cos(np.pi * np.outer(np.arange(count), np.arange(count) + 0.5) / count)
        return waves / np.linalg.norm(waves, axis=1, keepdims=True)

    filters = np.kron(cosines(channels), np.kron(cosines(2), cosines(2))).reshape(
        -1, channels, 2, 2
    )
    convolution = layer.Conv2d(channels, 2 * len(filters), 2, bias=False)
    convolution.weight.set_value(np.concatenate([filters, -filters]))
    norm = layer.BatchNorm2d(2 * len(filters), eps=5e-4, affine=False)
    return [convolution.freeze(), norm, layer.GELU()]


def _identity_convolution(channels: int, width: int) -> layer.Conv2d:
    """Filters beyond the number of channels stay random."""
    convolution = layer.Conv2d(channels, width, 3, padding=1, bias=False)
    filters, kept = tensor.to_numpy(convolution.weight), np.arange(min(channels, width))
    filters[kept] = 0
    filters[kept, kept, 1, 1] = 1
    convolution.weight.set_value(filters)
    return convolution


@composed
class _MirrorAverage(layer.Layer):
    body: Any

    def forward(self, x: Tensor) -> Any:
        return self.body(x) if self.training else (self.body(x) + self.body(x.flip(-1))) / 2


def _normalized_convolution(filters: int, *, pooled: bool = False) -> list[layer.Layer]:
    pooling = [layer.MaxPool2d(2, ceil_mode=True)] if pooled else []
    convolution = layer.Conv2d(filters, 3, padding=1, bias=False)
    return [convolution, *pooling, layer.BatchNorm2d(), layer.ReLU()]


def vgg(
    num_classes: int = 10,
    *,
    depth: int = 16,
    batch_norm: bool = True,
    image_shape: tuple[int, int, int] = (3, 32, 32),
) -> FeedForwardNet:
    """VGG (Simonyan and Zisserman, 2014) of `depth` 11, 13, 16 or 19, with torchvision's names.

    The hidden dense layers are as wide as their input, up to 4096. So with 1000 classes and an
    `image_shape` of (3, 224, 224) it is the published net, and at 32 x 32 it has a ninth of the
    parameters.

    Args:
        batch_norm: Whether batch normalization follows each convolution.
        image_shape: (channels, height, width), which sets the sizes of the dense layers.

    Example:
        >>> net = zoo.vgg(depth=11, batch_norm=False)
        >>> net.features(tensor.zeros((1, 3, 32, 32))).shape
        (1, 512, 1, 1)
        >>> net.classifier[0].weight.shape
        (512, 512)
    """
    if depth not in _VGG_STAGES:
        raise ValueError(f"vgg: depth must be 11, 13, 16 or 19, not {depth!r}")
    channels, height, width = image_shape
    features = FeedForwardNet(name="features")
    for filters, count in zip((64, 128, 256, 512, 512), _VGG_STAGES[depth], strict=True):
        for _ in range(count):
            features.add(_he_convolution(channels, filters, 3, bias=True))
            if validate.flag("vgg", "batch_norm", batch_norm):
                features.add(layer.BatchNorm2d(filters))
            features.add(layer.ReLU())
            channels = filters
        features.add(layer.MaxPool2d(2, ceil_mode=True))

    def dense(inputs: int, outputs: int) -> layer.Linear:
        weights, biases = Spec(initializer=Gaussian(0, 0.01)), Spec(initializer=Constant(0))
        return layer.Linear(inputs, outputs, weight_spec=weights, bias_spec=biases)

    flat = channels * math.ceil(height / 32) * math.ceil(width / 32)
    hidden = min(flat, 4096)
    classifier = [
        *(dense(flat, hidden), layer.ReLU(), layer.Dropout(0.5)),
        *(dense(hidden, hidden), layer.ReLU(), layer.Dropout(0.5)),
        dense(hidden, num_classes),
    ]
    return FeedForwardNet(
        [features, layer.Flatten(name="flatten"), FeedForwardNet(classifier, name="classifier")]
    )


def resnet18(num_classes: int = 1000, *, in_channels: int = 3) -> FeedForwardNet:
    """ResNet-18 (He, Zhang, Ren and Sun, 2015), with torchvision's and timm's parameter names.

    It takes (N, in_channels, H, W) images of any size, and gives (N, num_classes) raw scores.

    Example:
        >>> net = zoo.resnet18().freeze()
        >>> net.fc = layer.Linear(512, 5)  # other classes, and only this layer is trained
        >>> [name for name, p in net.named_parameters() if p.requires_grad]
        ['fc.weight', 'fc.bias']
    """
    return _resnet(_basic_block, (2, 2, 2, 2), 64, in_channels, num_classes)


def resnet50(num_classes: int = 1000, *, in_channels: int = 3) -> FeedForwardNet:
    """ResNet-50, with the shapes of `resnet18`, and torchvision's and timm's parameter names.

    As in those libraries, a block's stride is in its 3 x 3 convolution.

    Example:
        >>> net = zoo.resnet50()
        >>> net.layer2[0].conv2.stride, net.fc.in_features
        ((2, 2), 2048)
    """
    return _resnet(_bottleneck, (3, 4, 6, 3), 256, in_channels, num_classes)


def _resnet(
    block: Callable[[int, int, int], layer.Layer],
    counts: Sequence[int],
    first_width: int,
    in_channels: int,
    num_classes: int,
) -> FeedForwardNet:
    net = FeedForwardNet(
        [
            _he_convolution(in_channels, 64, 7, stride=2, name="conv1"),
            layer.BatchNorm2d(64, name="bn1"),
            layer.ReLU(name="relu"),
            layer.MaxPool2d(3, stride=2, padding=1, name="maxpool"),
        ]
    )
    channels = 64
    for stage, count in enumerate(counts):
        width = first_width << stage
        blocks = [block(channels, width, 2 if stage else 1)]
        blocks += [block(width, width, 1) for _ in range(count - 1)]
        net.add(FeedForwardNet(blocks, name=f"layer{stage + 1}"))
        channels = width
    net.add(layer.GlobalAvgPool2d(name="avgpool"))
    return net.add(layer.Linear(channels, num_classes, name="fc"))


def _block(
    convolutions: Sequence[layer.Layer],
    norms: Sequence[layer.Layer],
    downsample: layer.Layer | None,
    name: str | None = None,
) -> layer.Residual:
    layers: list[layer.Layer] = []
    for number, (convolution, norm) in enumerate(zip(convolutions, norms, strict=True), start=1):
        convolution.name, norm.name = f"conv{number}", f"bn{number}"
        layers += [convolution, norm, layer.ReLU(name=f"relu{number}")]
    if downsample is not None:
        downsample.name = "downsample"
    return layer.Residual(layers[:-1], shortcut=downsample, activation=layers[-1], name=name)


@saveable
class _BasicBlock(Configurable):
    """How older model files describe a block of ResNet-18. It reads as a Residual."""

    def __new__(cls, conv1: Any, bn1: Any, conv2: Any, bn2: Any, **rest: Any) -> Any:
        return _block([conv1, conv2], [bn1, bn2], rest.get("downsample"), rest.get("name"))


def _basic_block(channels: int, width: int, stride: int) -> layer.Residual:
    downsample = _downsample(channels, width, stride)
    convolutions = [_he_convolution(channels, width, 3, stride), _he_convolution(width, width, 3)]
    return _block(convolutions, [layer.BatchNorm2d(width) for _ in convolutions], downsample)


def _bottleneck(channels: int, width: int, stride: int) -> layer.Residual:
    narrow = width // 4
    convolutions = [
        _he_convolution(channels, narrow, 1),
        _he_convolution(narrow, narrow, 3, stride),
        _he_convolution(narrow, width, 1),
    ]
    norms = [layer.BatchNorm2d(convolution.out_channels) for convolution in convolutions]
    return _block(convolutions, norms, _downsample(channels, width, stride))


def _downsample(channels: int, width: int, stride: int) -> FeedForwardNet | None:
    if (channels, stride) == (width, 1):
        return None
    return FeedForwardNet([_he_convolution(channels, width, 1, stride), layer.BatchNorm2d(width)])


def _he_convolution(
    channels: int,
    width: int,
    size: int,
    stride: int = 1,
    *,
    bias: bool = False,
    name: str | None = None,
) -> layer.Conv2d:
    """Its weights are scaled by the fan-out, as in torchvision."""
    return layer.Conv2d(
        channels,
        width,
        size,
        stride=stride,
        padding=size // 2,
        bias=bias,
        weight_spec=Spec(initializer=Gaussian(0, math.sqrt(2 / (width * size * size)))),
        bias_spec=Spec(initializer=Constant(0)) if bias else None,
        name=name,
    )
