"""The layers that are one matrix: the dense layer, and the table of embeddings."""

from typing import Any

from cysinga import functional, initializer, tensor
from cysinga._io.config import saveable
from cysinga._ops.embedding import padding_row
from cysinga._utils import validate
from cysinga.device import Device
from cysinga.layer._lazy import AffineLayer, LazyLayer, bind_sizes
from cysinga.layer._parameter import Spec
from cysinga.tensor import Tensor


@saveable
class Linear(AffineLayer):
    """``y = x @ weight.T + bias``, from (..., in_features) to (..., out_features).

    Write ``Linear(784, 10)``, or ``Linear(10)`` to take `in_features` from the first input.
    `weight` is (out_features, in_features). It and `bias` start uniform within
    ``1 / sqrt(in_features)``; `weight_spec` and `bias_spec` are dicts of Parameter's arguments.
    """

    _size_name = "in_features"
    _size_entries = (("weight", 2),)
    in_features: int | None

    def __init__(
        self,
        *sizes: int | None,
        in_features: int | None = None,
        out_features: int | None = None,
        bias: bool = True,
        weight_spec: Spec | None = None,
        bias_spec: Spec | None = None,
        dtype: Any = tensor.float32,
        name: str | None = None,
    ) -> None:
        super().__init__(weight_spec=weight_spec, bias_spec=bias_spec, dtype=dtype, name=name)
        in_features, out_features = bind_sizes(
            self._title, sizes, in_features=in_features, out_features=out_features
        )
        self.out_features = validate.integer(self._title, "out_features", out_features)
        self._wants_bias = validate.flag(self._title, "bias", bias)
        self._materialize(in_features)

    def forward(self, x: Tensor) -> Tensor:
        x = self._input(x, -1, "(..., features)")
        return functional.linear(x, self.weight, self.bias)

    def _create(self, size: int, device: Device | None) -> None:
        self._create_affine((self.out_features, size), self.out_features, device)


@saveable
class Embedding(LazyLayer):
    """A table of vectors, from integer ids of any shape to (..., embedding_dim).

    `weight` is (num_embeddings, embedding_dim), and starts standard normal. Its row `padding_idx`
    starts at 0 and gets no gradient. An id outside the table is an IndexError.
    """

    _size_name = "num_embeddings"
    _has_bias = False
    num_embeddings: int

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        weight_spec: Spec | None = None,
        dtype: Any = tensor.float32,
        name: str | None = None,
    ) -> None:
        super().__init__(weight_spec=weight_spec, bias_spec=None, dtype=dtype, name=name)
        count = validate.integer(self._title, "num_embeddings", num_embeddings)
        self.embedding_dim = validate.integer(self._title, "embedding_dim", embedding_dim)
        self.padding_idx = padding_row(self._title, padding_idx, count)
        self._materialize(count)

    def forward(self, ids: Tensor) -> Tensor:
        self._require_tensors(ids)
        if ids._is_float:
            raise TypeError(
                f"{self._title}: ids must be integers, not {ids.dtype}; convert them, or give "
                "build an integer dtype"
            )
        return functional.embedding(ids, self.weight, self.padding_idx)

    def _create(self, size: int, device: Device | None) -> None:
        shape = (size, self.embedding_dim)
        self.weight = self._parameter("weight", shape, device, initializer.Gaussian())
        if self.padding_idx is not None:
            self.weight.detach()[self.padding_idx] = 0
