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
    ``1 / sqrt(in_features)``.

    Args:
        bias: Whether there is a bias.
        weight_spec: A dict of `Parameter`'s arguments. So is `bias_spec`.
        dtype: That of the parameters. The input is cast to it.

    Example:
        >>> dense = layer.Linear(10)
        >>> dense(tensor.randn((32, 784))).shape
        (32, 10)
        >>> dense.weight.shape
        (10, 784)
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
    """A table of vectors, ``y = weight[ids]``, from ids of any shape to (..., embedding_dim).

    `weight` is (num_embeddings, embedding_dim), and starts standard normal. Ids are integers, and
    one outside the table is an IndexError.

    Args:
        padding_idx: A row that starts at 0 and gets no gradient.

    Example:
        >>> table = layer.Embedding(100, 3, padding_idx=0)
        >>> vectors = table(tensor.from_numpy([[7, 42], [9, 0]]))
        >>> vectors.shape
        (2, 2, 3)
        >>> vectors[1, 1].tolist()
        [0.0, 0.0, 0.0]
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
