"""Normalization over the last axes."""

from collections.abc import Sequence
from typing import Any

from cysinga import functional, initializer, tensor
from cysinga._io.config import saveable
from cysinga._utils import validate
from cysinga.device import Device
from cysinga.layer._lazy import LazyLayer
from cysinga.layer._parameter import Parameter, Spec
from cysinga.tensor import Tensor


class _LastAxesNorm(LazyLayer):
    _size_name = "_last_length"
    normalized_shape: tuple[int, ...] | None = None
    weight: Parameter | None

    def _configure(
        self, normalized_shape: int | Sequence[int] | None, elementwise_affine: bool
    ) -> None:
        self.elementwise_affine = validate.flag(
            self._title, "elementwise_affine", elementwise_affine
        )
        if normalized_shape is None:
            if not self.elementwise_affine:  # there is nothing to make, and any length will do
                self._create_parameters((), None)
                self._built = True
            return
        listed = normalized_shape if isinstance(normalized_shape, Sequence) else [normalized_shape]
        if not listed:
            raise ValueError(f"{self._title}: normalized_shape must have an axis")
        self.normalized_shape = tuple(
            validate.integer(self._title, "normalized_shape", length) for length in listed
        )
        self._materialize(self.normalized_shape[-1])

    def _operands(self, x: Tensor) -> tuple[Tensor, tuple[int, ...], Parameter | None]:
        x = self._floats(x) if self._built else self._input(x, -1, "(..., features)")
        return x.as_type(self.dtype), self.normalized_shape or x.shape[-1:], self.weight

    def _create(self, size: int, device: Device | None) -> None:
        self.normalized_shape = self.normalized_shape or (size,)
        self._create_parameters(self.normalized_shape, device)

    def _create_parameters(self, shape: tuple[int, ...], device: Device | None) -> None:
        self.weight = None
        if self.elementwise_affine:
            self.weight = self._parameter("weight", shape, device, initializer.Constant(1))


@saveable
class LayerNorm(_LastAxesNorm):
    """``y = (x - mean) / sqrt(var + eps) * weight + bias``, over the last axes of each sample.

    It keeps the shape of its input, and is the same in training and evaluation.

    Args:
        normalized_shape: The length of the last axis, or the shape of the last few. Left out, it
            is the last axis of the first input.
        elementwise_affine: Whether there are a `weight` and a `bias`. They have that shape, and
            start at 1 and 0.
        bias: False leaves out the bias alone.

    Example:
        >>> y = layer.LayerNorm()(tensor.from_numpy([[1.0, 3.0], [500.0, 100.0]]))
        >>> tensor.to_numpy(y).round(3).tolist()
        [[-1.0, 1.0], [1.0, -1.0]]
    """

    bias: Parameter | None

    def __init__(
        self,
        normalized_shape: int | Sequence[int] | None = None,
        *,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        weight_spec: Spec | None = None,
        bias_spec: Spec | None = None,
        dtype: Any = tensor.float32,
        name: str | None = None,
    ) -> None:
        super().__init__(weight_spec=weight_spec, bias_spec=bias_spec, dtype=dtype, name=name)
        self.eps = validate.real(self._title, "eps", eps)
        self._wants_bias = validate.flag(self._title, "bias", bias)
        self._configure(normalized_shape, elementwise_affine)

    def forward(self, x: Tensor) -> Tensor:
        return functional.layer_norm(*self._operands(x), self.bias, self.eps)

    def _create_parameters(self, shape: tuple[int, ...], device: Device | None) -> None:
        super()._create_parameters(shape, device)
        self.bias = None
        if self.elementwise_affine and self._wants_bias:
            self.bias = self._parameter("bias", shape, device, initializer.Constant(0))

    def _arguments(self) -> dict[str, Any]:
        return {**super()._arguments(), "bias": self._wants_bias}


@saveable
class RMSNorm(_LastAxesNorm):
    """``y = x / sqrt(mean(x ** 2) + eps) * weight``, over the last axes of each sample.

    It keeps the shape of its input, and is the same in training and evaluation.

    Args:
        normalized_shape: The length of the last axis, or the shape of the last few. Left out, it
            is the last axis of the first input.
        eps: By default the machine epsilon of the dtype that it computes in, as in PyTorch.
        elementwise_affine: Whether there is a `weight`. It has that shape, and starts at 1.

    Example:
        >>> y = layer.RMSNorm()(tensor.from_numpy([[3.0, -3.0], [500.0, 500.0]]))
        >>> tensor.to_numpy(y).round(3).tolist()
        [[1.0, -1.0], [1.0, 1.0]]
    """

    _has_bias = False

    def __init__(
        self,
        normalized_shape: int | Sequence[int] | None = None,
        *,
        eps: float | None = None,
        elementwise_affine: bool = True,
        weight_spec: Spec | None = None,
        dtype: Any = tensor.float32,
        name: str | None = None,
    ) -> None:
        super().__init__(weight_spec=weight_spec, bias_spec=None, dtype=dtype, name=name)
        self.eps = None if eps is None else validate.real(self._title, "eps", eps)
        self._configure(normalized_shape, elementwise_affine)

    def forward(self, x: Tensor) -> Tensor:
        return functional.rms_norm(*self._operands(x), self.eps)
