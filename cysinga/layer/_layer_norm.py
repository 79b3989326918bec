"""Layer normalization."""

from collections.abc import Sequence
from typing import Any

from cysinga import functional, initializer, tensor
from cysinga._io.config import saveable
from cysinga._utils import validate
from cysinga.device import Device
from cysinga.layer._lazy import LazyLayer
from cysinga.layer._parameter import Parameter, Spec
from cysinga.tensor import Tensor


@saveable
class LayerNorm(LazyLayer):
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

    _size_name = "_last_length"
    normalized_shape: tuple[int, ...] | None = None
    weight: Parameter | None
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
        self.elementwise_affine = validate.flag(
            self._title, "elementwise_affine", elementwise_affine
        )
        self._wants_bias = validate.flag(self._title, "bias", bias)
        if normalized_shape is None:
            if not self.elementwise_affine:  # there is nothing to make, and any length will do
                self.weight = self.bias = None
                self._built = True
            return
        listed = normalized_shape if isinstance(normalized_shape, Sequence) else [normalized_shape]
        if not listed:
            raise ValueError(f"{self._title}: normalized_shape must have an axis")
        self.normalized_shape = tuple(
            validate.integer(self._title, "normalized_shape", length) for length in listed
        )
        self._materialize(self.normalized_shape[-1])

    def forward(self, x: Tensor) -> Tensor:
        x = self._floats(x) if self._built else self._input(x, -1, "(..., features)")
        shape = self.normalized_shape or x.shape[-1:]
        return functional.layer_norm(x.as_type(self.dtype), shape, self.weight, self.bias, self.eps)

    def _create(self, size: int, device: Device | None) -> None:
        shape = self.normalized_shape = self.normalized_shape or (size,)
        self.weight = self.bias = None
        if self.elementwise_affine:
            self.weight = self._parameter("weight", shape, device, initializer.Constant(1))
            if self._wants_bias:
                self.bias = self._parameter("bias", shape, device, initializer.Constant(0))

    def _arguments(self) -> dict[str, Any]:
        return {**super()._arguments(), "bias": self._wants_bias}
