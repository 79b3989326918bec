"""What is common to layers whose parameters depend on the size of their input."""

import math
from collections.abc import Mapping
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from cysinga import initializer, tensor
from cysinga._core import observer
from cysinga._dtypes import TABLE
from cysinga._engine import parallel
from cysinga._engine.observer import unobserved
from cysinga._engine.op import autocast_dtype
from cysinga._io.config import is_saveable
from cysinga._io.state import shape_of
from cysinga._ops.checkpoint import layers_built
from cysinga._utils import validate
from cysinga.device import Device
from cysinga.layer._base import Layer
from cysinga.layer._parameter import Parameter, Spec, checked_spec
from cysinga.layer._tree import members
from cysinga.tensor import Tensor

_FLOATS = [np.dtype(row.name) for row in TABLE if row.kind == "f"]


def bind_sizes(owner: str, positional: tuple[Any, ...], **named: Any) -> list[Any]:
    """Give positional arguments to the sizes that were not named. The first may be left out."""
    unnamed = [name for name, value in named.items() if value is None]
    spare = len(unnamed) - len(positional)
    if spare >= 0:
        named.update(zip(unnamed[spare:], positional, strict=True))
    optional, *required = named
    if spare < 0 or any(named[name] is None for name in required):
        raise TypeError(
            f"{owner}: takes ([{optional},] {', '.join(required)}); its other arguments are "
            "keyword-only"
        )
    return list(named.values())


class LazyLayer(Layer):
    """A layer that makes its parameters once it knows one size: given, seen or loaded."""

    _size_name: ClassVar[str]  # the attribute that holds the size
    # The entries of a state dict whose last axis has that size, and the number of their axes.
    _size_entries: ClassVar[tuple[tuple[str, int], ...]] = (("weight", 1),)
    _has_bias: ClassVar[bool] = True  # whether it takes a `bias_spec`
    _built = False
    _unwatched = ("_specs",)

    def __init__(
        self, *, weight_spec: Spec | None, bias_spec: Spec | None, dtype: Any, name: str | None
    ) -> None:
        super().__init__(name=name)
        # Not a dict, which would be watched for new layers at every step.
        self._specs = SimpleNamespace(
            weight=checked_spec(self._title, weight_spec), bias=checked_spec(self._title, bias_spec)
        )
        self.dtype = np.dtype(dtype)
        if dtype is None or self.dtype not in _FLOATS:
            names = f"{', '.join(map(str, _FLOATS[:-1]))} or {_FLOATS[-1]}"
            raise TypeError(f"{self._title}: dtype must be {names}: {dtype!r}")

    if not TYPE_CHECKING:  # a type checker would take this to mean that any attribute exists

        def __getattr__(self, name):
            hint = ""
            if ("weight" in name or "bias" in name) and not self._built:
                hint = " until its input size is known; call build(input_shape)"
            raise AttributeError(f"{self._title} has no attribute {name!r}{hint}")

    def _create(self, size: int, device: Device | None) -> None:
        """Make the parameters and buffers."""
        raise NotImplementedError

    def _size_from(self, shapes: Mapping[str, tuple[int, ...]]) -> int | None:
        """The size that saved entries of these shapes were made for, if they tell."""
        fitting = (name for name, ndim in self._size_entries if len(shapes.get(name, ())) == ndim)
        return next((shapes[name][-1] for name in fitting), None)

    def _materialize(self, size: int | None, device: Device | None = None) -> None:
        if size is not None:
            size = validate.integer(self._title, self._size_name, size)
            if any(members(self)):
                raise ValueError(
                    f"{self._title}: give {self._size_name} before assigning its parameters"
                )
            self._create(size, self._device or device)
            self._built = True
        setattr(self, self._size_name, size)

    def _materialize_from(self, state: Mapping[str, Any]) -> Self:
        shapes = {name: shape_of(value) for name, value in state.items()}
        # Where they do not tell, any size will do: the state is about to be refused.
        self._materialize(self._size_from(shapes) or 1)
        return self

    def _input(self, x: Tensor, axis: int, layout: str, ndim: int | None = None) -> Tensor:
        """`x` in this layer's dtype, once its length along `axis` is inferred or checked."""
        if not isinstance(x, Tensor):
            raise self._not_a_tensor(x)
        shape = x.shape
        if not -len(shape) <= axis < len(shape) or (ndim is not None and len(shape) != ndim):
            raise ValueError(f"{self._title}: expected an input of shape {layout}, not {shape}")
        if not self._built:
            if (active := observer()) is not None:
                active.before_drawing()
            with unobserved(), parallel.rng(per_rank=False):
                self._materialize(shape[axis], x.device)
            layers_built.set(layers_built.get() + 1)
        elif (size := getattr(self, self._size_name)) not in (shape[axis], None):
            raise ValueError(
                f"{self._title}: {self._size_name} is {size}, but the input of shape {shape} "
                f"has {shape[axis]}"
            )
        return x if x.dtype is self.dtype else self._cast(x)

    def _cast(self, x: Tensor) -> Tensor:
        """To this layer's dtype, unless autocast has chosen that of `x`."""
        is_autocast = x.dtype is autocast_dtype() and self.dtype == tensor.float32
        return x if is_autocast else x.as_type(self.dtype)

    def _parameter(
        self, role: str, shape: tuple[int, ...], device: Device | None, default: Any
    ) -> Parameter:
        """The weight or the bias, following the spec that was given for it."""
        values = tensor.zeros(shape, dtype=self.dtype, device=device)
        spec = getattr(self._specs, role)
        if spec.get("initializer") is None:
            default(values)
        parameter = Parameter(values, **spec)
        parameter.requires_grad = not self._frozen
        return parameter

    def _arguments(self) -> dict[str, Any]:
        arguments = super()._arguments()
        arguments["dtype"] = self.dtype.name
        for role, given in vars(self._specs).items():
            parameter = vars(self).get(role)
            spec = dict(parameter.spec if isinstance(parameter, Parameter) else given)
            if self._built and not is_saveable(spec.get("initializer")):
                spec.pop("initializer", None)  # a function of the user's, whose work is done
            if role == "weight" or self._has_bias:
                arguments[f"{role}_spec"] = spec or None
        return arguments


class AffineLayer(LazyLayer):
    """A dense or convolution layer: a weight of shape (out, in, ...), and perhaps a bias."""

    _wants_bias: bool

    def _create_affine(self, shape: tuple[int, ...], outputs: int, device: Device | None) -> None:
        """Both start uniform within 1 / sqrt(fan_in). `outputs` is the length of the bias."""
        bound = 1 / math.sqrt(math.prod(shape[1:]))
        init = initializer.Uniform(-bound, bound)
        self.weight = self._parameter("weight", shape, device, init)
        self.bias = self._parameter("bias", (outputs,), device, init) if self._wants_bias else None

    def _arguments(self) -> dict[str, Any]:
        bias = self.bias is not None if self._built else self._wants_bias
        return {**super()._arguments(), "bias": bias}
