"""Normalization layers."""

from collections.abc import Mapping
from typing import Any

from cysinga import _validate, functional, initializer, tensor
from cysinga._config import saveable
from cysinga.device import Device
from cysinga.layer._base import Layer
from cysinga.layer._parameter import Buffer, Parameter, Spec
from cysinga.layer._sized import SizedLayer
from cysinga.tensor import Tensor

__all__ = ["LRN", "BatchNorm2d"]


@saveable
class BatchNorm2d(SizedLayer):
    """``y = (x - mean) / sqrt(var + eps) * weight + bias`` for each channel of (N, C, H, W).

    In training, `mean` and `var` are the batch's, and `running_mean` and `running_var` move the
    fraction `momentum` of the way towards them. In evaluation, or when the layer is frozen, the
    running values are used and left alone. `weight` starts at 1 and `bias` at 0; without `affine`
    there are neither. `num_features` is C, and may be left to the first input.
    """

    _size_name = "num_features"
    num_features: int | None
    weight: Parameter | None
    bias: Parameter | None

    def __init__(
        self,
        num_features: int | None = None,
        *,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = True,
        weight_spec: Spec | None = None,
        bias_spec: Spec | None = None,
        dtype: Any = tensor.float32,
        name: str | None = None,
    ) -> None:
        super().__init__(weight_spec=weight_spec, bias_spec=bias_spec, dtype=dtype, name=name)
        self.eps = _validate.real(self._title, "eps", eps)
        self.momentum = _validate.real(self._title, "momentum", momentum, high=1)
        self.affine = _validate.flag(self._title, "affine", affine)
        self._settle(num_features)

    def forward(self, x: Tensor) -> Tensor:
        x = self._input(x, 1, "(batch, channels, height, width)", ndim=4)
        learning = self.training and not self.frozen
        y = functional.batch_norm(
            x,
            self.running_mean,
            self.running_var,
            self.weight,
            self.bias,
            training=learning,
            momentum=self.momentum,
            eps=self.eps,
        )
        if learning:
            self.num_batches_tracked += 1
        return y

    def _create(self, size: int, device: Device | None) -> None:
        self.weight = self.bias = None
        if self.affine:
            self.weight = self._parameter("weight", (size,), device, initializer.Constant(1))
            self.bias = self._parameter("bias", (size,), device, initializer.Constant(0))
        self.running_mean = Buffer(tensor.zeros((size,), dtype=self.dtype, device=device))
        self.running_var = Buffer(tensor.ones((size,), dtype=self.dtype, device=device))
        self.num_batches_tracked: Tensor = Buffer(
            tensor.zeros((), dtype=tensor.int64, device=device)
        )

    def _size_from(self, shapes: Mapping[str, tuple[int, ...]]) -> int | None:
        vectors = (shapes.get(name, ()) for name in ("running_mean", "running_var", "weight"))
        return next((shape[0] for shape in vectors if len(shape) == 1), None)


@saveable
class LRN(Layer):
    """Local response normalization of (N, C, ...): ``y = x / (k + alpha / size * s) ** beta``,
    where `s` is the sum of squares over `size` neighbouring channels.
    """

    def __init__(
        self,
        size: int,
        alpha: float = 1e-4,
        beta: float = 0.75,
        k: float = 1.0,
        *,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self.size = _validate.integer(self._title, "size", size)
        self.alpha = _validate.real(self._title, "alpha", alpha)
        self.beta = _validate.real(self._title, "beta", beta)
        self.k = _validate.real(self._title, "k", k)

    def forward(self, x: Tensor) -> Tensor:
        return functional.lrn(self._floats(x), self.size, self.alpha, self.beta, self.k)
