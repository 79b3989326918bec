"""Normalization layers."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from cysinga import functional, initializer, tensor
from cysinga._core import MAX_DIMS
from cysinga._engine import parallel
from cysinga._io.config import saveable
from cysinga._ops.checkpoint import is_recomputing
from cysinga._ops.checks import require_none
from cysinga._ops.spatial import LAYOUTS, is_unbatched
from cysinga._utils import validate
from cysinga.device import Device
from cysinga.layer._base import Layer
from cysinga.layer._lazy import LazyLayer
from cysinga.layer._parameter import Buffer, Parameter, Spec
from cysinga.tensor import Tensor


class _ChannelNorm(LazyLayer):
    """A normalization with a `weight` and a `bias` for each channel, if it is `affine`."""

    _size_entries = (("running_mean", 1), ("running_var", 1), ("weight", 1))
    _layout: ClassVar[str] = "(batch, channels, ...)"
    _ndims: ClassVar[Sequence[int]] = range(2, MAX_DIMS + 1)
    weight: Parameter | None
    bias: Parameter | None

    def _configure(self, eps: float, affine: bool) -> None:
        self.eps = validate.real(self._title, "eps", eps)
        self.affine = validate.flag(self._title, "affine", affine)

    def _materialize_if_affine(self, size: int | None) -> None:
        """For a layer with no buffers: without parameters too, it has no size to wait for."""
        self._materialize(size)
        if not self.affine:
            self.weight = self.bias = None
            self._built = True

    def _channels(self, x: Tensor) -> Tensor:
        if isinstance(x, Tensor) and x.ndim not in self._ndims:
            raise ValueError(
                f"{self._title}: expected an input of shape {self._layout}, not {x.shape}"
            )
        return self._input(x, 1, self._layout)

    def _create(self, size: int, device: Device | None) -> None:
        self.weight = self.bias = None
        if self.affine:
            self.weight = self._parameter("weight", (size,), device, initializer.Constant(1))
            self.bias = self._parameter("bias", (size,), device, initializer.Constant(0))


class _BatchNorm(_ChannelNorm):
    _size_name = "num_features"
    num_features: int | None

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
        self._configure(eps, affine)
        self.momentum = validate.real(self._title, "momentum", momentum, high=1)
        self._materialize(num_features)

    def forward(self, x: Tensor) -> Tensor:
        x = self._channels(x)
        learning = self.training and not self._frozen
        if learning and x.size == x.shape[1] and self._is_whole_batch(x):  # as an epoch may end
            message = (
                f"{self._title}: training needs more than one value per channel, unlike {x.shape}, "
                "until there are running statistics to use instead; use larger batches"
            )
            require_none(self.num_batches_tracked == 0, lambda _: ValueError(message))
            learning = False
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
        if learning and not is_recomputing():
            self.num_batches_tracked += 1
        return y

    def _is_whole_batch(self, x: Tensor) -> bool:
        ranks = parallel.active
        if ranks is None or not ranks.spans_ranks(x, self.weight, self.running_mean):
            return True
        return bool(ranks.shard.is_one_sample())

    def _create(self, size: int, device: Device | None) -> None:
        super()._create(size, device)
        self.running_mean = Buffer(tensor.zeros((size,), dtype=self.dtype, device=device))
        self.running_var = Buffer(tensor.ones((size,), dtype=self.dtype, device=device))
        self.num_batches_tracked: Tensor = Buffer(
            tensor.zeros((), dtype=tensor.int64, device=device)
        )


@saveable
class BatchNorm2d(_BatchNorm):
    """``y = (x - mean) / sqrt(var + eps) * weight + bias`` for each channel of (N, C, H, W).

    In training, `mean` and `var` are the batch's. The buffers `running_mean` and `running_var` are
    used instead, and left alone, in evaluation, when the layer is frozen, and for a batch with just
    one value per channel.

    Args:
        num_features: C, which may be left to the first input.
        momentum: The fraction of the way that the buffers move towards each training batch's mean
            and unbiased variance.
        affine: Whether there are a `weight` and a `bias`. They start at 1 and 0.

    Example:
        >>> norm, images = layer.BatchNorm2d(momentum=0.5), tensor.full((4, 2, 3, 3), 8.0)
        >>> norm(images).shape
        (4, 2, 3, 3)
        >>> norm.running_mean.tolist()  # half of the way from 0 to 8
        [4.0, 4.0]
        >>> _ = norm.eval()(images)
        >>> norm.running_mean.tolist()
        [4.0, 4.0]
    """

    _layout, _ndims = LAYOUTS[2], (4,)


@saveable
class BatchNorm1d(_BatchNorm):
    """BatchNorm2d for (N, C) and (N, C, L).

    Example:
        >>> y = layer.BatchNorm1d()(tensor.from_numpy([[1.0, 500.0], [3.0, 100.0]]))
        >>> tensor.to_numpy(y).round(3).tolist()  # each column has mean 0 and variance 1
        [[-1.0, 1.0], [1.0, -1.0]]
    """

    _layout, _ndims = f"(batch, channels) or {LAYOUTS[1]}", (2, 3)


@saveable
class BatchNorm3d(_BatchNorm):
    """BatchNorm2d for (N, C, D, H, W).

    Example:
        >>> layer.BatchNorm3d(3)(tensor.randn((2, 3, 4, 8, 8))).shape
        (2, 3, 4, 8, 8)
    """

    _layout, _ndims = LAYOUTS[3], (5,)


@saveable
class GroupNorm(_ChannelNorm):
    """``y = (x - mean) / sqrt(var + eps) * weight + bias`` for (N, C, ...), with the statistics of
    each group of channels in each sample. It is the same in training and evaluation.

    Args:
        num_groups: The number of groups of consecutive channels, which must divide C.
        num_channels: C, which may be left to the first input.
        affine: Whether there are a `weight` and a `bias` for each channel. They start at 1 and 0.

    Example:
        >>> y = layer.GroupNorm(2)(tensor.from_numpy([[1.0, 3.0, 500.0, 100.0]]))
        >>> tensor.to_numpy(y).round(3).tolist()
        [[-1.0, 1.0, 1.0, -1.0]]
    """

    _size_name = "num_channels"
    num_channels: int | None

    def __init__(
        self,
        num_groups: int,
        num_channels: int | None = None,
        *,
        eps: float = 1e-5,
        affine: bool = True,
        weight_spec: Spec | None = None,
        bias_spec: Spec | None = None,
        dtype: Any = tensor.float32,
        name: str | None = None,
    ) -> None:
        super().__init__(weight_spec=weight_spec, bias_spec=bias_spec, dtype=dtype, name=name)
        self.num_groups = validate.integer(self._title, "num_groups", num_groups)
        self._configure(eps, affine)
        self._materialize_if_affine(num_channels)

    def forward(self, x: Tensor) -> Tensor:
        x = self._channels(x)
        return functional.group_norm(x, self.num_groups, self.weight, self.bias, self.eps)

    def _create(self, size: int, device: Device | None) -> None:
        if size % self.num_groups:
            raise ValueError(
                f"{self._title}: num_channels ({size}) must be a multiple of num_groups "
                f"({self.num_groups})"
            )
        super()._create(size, device)

    def _size_from(self, shapes: Mapping[str, tuple[int, ...]]) -> int:
        return self.num_groups * max((super()._size_from(shapes) or 0) // self.num_groups, 1)


class _InstanceNorm(_ChannelNorm):
    _size_name = "num_features"
    num_features: int | None

    def __init__(
        self,
        num_features: int | None = None,
        *,
        eps: float = 1e-5,
        affine: bool = False,
        weight_spec: Spec | None = None,
        bias_spec: Spec | None = None,
        dtype: Any = tensor.float32,
        name: str | None = None,
    ) -> None:
        super().__init__(weight_spec=weight_spec, bias_spec=bias_spec, dtype=dtype, name=name)
        self._configure(eps, affine)
        self._materialize_if_affine(num_features)

    def forward(self, x: Tensor) -> Tensor:
        if self._built and is_unbatched(x, self._ndims[0] - 2):
            return self.forward(x[None])[0]
        x = self._channels(x)
        return functional.instance_norm(x, weight=self.weight, bias=self.bias, eps=self.eps)


@saveable
class InstanceNorm2d(_InstanceNorm):
    """GroupNorm of (N, C, H, W) with a group for each channel, and no parameters by default.

    Example:
        >>> images, norm = tensor.randn((2, 3, 8, 8)), layer.InstanceNorm2d()
        >>> np.allclose(norm(5 * images + 2), norm(images), atol=1e-3)  # contrast and brightness go
        True
    """

    _layout, _ndims = LAYOUTS[2], (4,)


@saveable
class InstanceNorm1d(_InstanceNorm):
    """InstanceNorm2d for (N, C, L).

    Example:
        >>> y = layer.InstanceNorm1d()(tensor.from_numpy([[[1.0, 3.0], [500.0, 100.0]]]))
        >>> tensor.to_numpy(y).round(3).tolist()
        [[[-1.0, 1.0], [1.0, -1.0]]]
    """

    _layout, _ndims = LAYOUTS[1], (3,)


@saveable
class InstanceNorm3d(_InstanceNorm):
    """InstanceNorm2d for (N, C, D, H, W).

    Example:
        >>> layer.InstanceNorm3d()(tensor.randn((2, 3, 4, 8, 8))).shape
        (2, 3, 4, 8, 8)
    """

    _layout, _ndims = LAYOUTS[3], (5,)


@saveable
class LRN(Layer):
    """Local response normalization of (N, C, ...): ``y = x / (k + alpha / size * s) ** beta``,
    where `s` is the sum of squares over `size` neighbouring channels.

    Example:
        >>> lrn = layer.LRN(3, alpha=3, beta=1)
        >>> y = lrn(tensor.ones((1, 3, 1, 1), tensor.float64))
        >>> tensor.to_numpy(y).ravel().round(3)  # the outer channels have one neighbour
        array([0.333, 0.25 , 0.333])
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
        self.size = validate.integer(self._title, "size", size)
        self.alpha = validate.real(self._title, "alpha", alpha)
        self.beta = validate.real(self._title, "beta", beta)
        self.k = validate.real(self._title, "k", k)

    def forward(self, x: Tensor) -> Tensor:
        return functional.lrn(self._floats(x), self.size, self.alpha, self.beta, self.k)
