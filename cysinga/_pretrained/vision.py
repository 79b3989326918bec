"""Models of images, and the layers that only published ones have."""

import math
import os
from typing import Any, Literal

import numpy as np

from cysinga import data, functional, tensor
from cysinga._pretrained.model import Pretrained
from cysinga._pretrained.transformer import Layout
from cysinga.data._preprocessing import Preprocessing, warn_of_other_range
from cysinga.layer import Layer, Parameter
from cysinga.layer._composed import composed
from cysinga.tensor import Tensor


@composed
class ImageModel(Pretrained):
    def _inputs(self, caller: str, x: Any) -> Any:
        if isinstance(x, str | os.PathLike) or hasattr(x, "getpixel"):
            raise TypeError(f"{caller}: expected a list of images; put a single one in a list too")
        if isinstance(x, list | tuple) and x and all(isinstance(it, str | os.PathLike) for it in x):
            return data.read_images(x, self)
        framing = self.preprocessing or Preprocessing()
        if isinstance(x, list | tuple) and x and (framing.crop or framing.resize):
            from cysinga.data._pictures import framed_images

            if (images := framed_images(caller, x, framing)) is not None:
                return images
        is_last = isinstance(x, np.ndarray) and x.ndim == 4 and x.shape[3] in (1, 3)
        if is_last and x.shape[1] not in (1, 3):
            x = x.transpose(0, 3, 1, 2)
        if isinstance(x, np.ndarray) and x.dtype.kind == "f" and x.size:
            warn_of_other_range(caller, x, framing)
        return x

    def _example(self, example: Any) -> Any:
        return self._inputs("export", example)


@composed
class VisionTransformer(Layer):
    """From images to the features of the class token, of the patches' mean, or of "both"."""

    patches: Any
    dropout: Any
    blocks: Any
    norm: Any
    width: int
    side: int  # in patches, of the images that it was trained on
    pooling: Literal["cls", "mean", "both"] = "cls"

    def __post_init__(self) -> None:
        self.class_token = Parameter(tensor.zeros((1, 1, self.width)))
        self.positions = Parameter(tensor.zeros((1, 1 + self.side**2, self.width)))

    def forward(self, images: Tensor) -> Any:
        patches = self.patches(images).transpose(0, 2, 3, 1)
        grid = self.positions[:, 1:].reshape(1, self.side, self.side, self.width)
        if patches.shape[1:] != grid.shape[1:]:
            grid = functional.interpolate(
                grid.transpose(0, 3, 1, 2), patches.shape[1:3], mode="bicubic"
            )
            grid = grid.transpose(0, 2, 3, 1)
        first = (self.class_token + self.positions[:, :1]).broadcast_to(
            (len(images), 1, self.width)
        )
        x = self.dropout(tensor.concatenate([first, (patches + grid).flatten(1, 2)], 1))
        for block in self.blocks:
            x = block(x, Layout())
        if self.pooling != "both":
            return self.norm(x[:, 0] if self.pooling == "cls" else x[:, 1:].mean(1))
        x = self.norm(x)
        return tensor.concatenate([x[:, 0], x[:, 1:].mean(1)], 1)


@composed
class SqueezeExcite(Layer):
    """Each channel times a gate, which `gate` makes from the means of them all."""

    gate: Any

    def forward(self, x: Tensor) -> Any:
        return x * self.gate(functional.adaptive_avg_pool2d(x, 1))


@composed
class SamePadding(Layer):
    """TensorFlow's, for a convolution with a stride: an odd zero goes at the end."""

    size: int
    stride: int

    def forward(self, x: Tensor) -> Tensor:
        totals = (
            max((math.ceil(n / self.stride) - 1) * self.stride + self.size - n, 0)
            for n in x.shape[2:]
        )
        widths = [(total // 2, total - total // 2) for total in totals]
        return tensor.pad(x.transpose(0, 2, 3, 1), [(0, 0), *widths, (0, 0)]).transpose(0, 3, 1, 2)


@composed
class GlobalResponseNorm(Layer):
    """ConvNeXt V2's, of (batch, height, width, features)."""

    features: int

    def __post_init__(self) -> None:
        self.weight, self.bias = (Parameter(tensor.zeros(self.features)) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        norms = x.flatten(1, 2).norm(2, 1)[:, None, None]
        return x * (self.weight * norms / (norms.mean(-1, keepdims=True) + 1e-6) + 1) + self.bias
