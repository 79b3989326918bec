"""The two kinds of tensor that a layer owns: those it learns, and those it only keeps."""

from collections.abc import Callable, Mapping
from typing import Any, NoReturn, TypedDict

from cysinga import autograd
from cysinga import initializer as initializers
from cysinga._utils import validate
from cysinga.opt import L2
from cysinga.tensor import Tensor


class Spec(TypedDict, total=False):
    """The keyword arguments of Parameter."""

    initializer: Callable[[Tensor], object] | str | None
    lr_mult: float
    decay_mult: float
    regularizer: L2 | None
    constraint: Callable[[Tensor], Tensor] | None


_DEFAULTS = Spec(initializer=None, lr_mult=1.0, decay_mult=1.0, regularizer=None, constraint=None)


def _no_data(owner: Tensor, *_: object) -> NoReturn:
    """Assigning to PyTorch's `data` would otherwise add an attribute, and change no value."""
    raise AttributeError(
        f"a {type(owner).__name__} has no data; read x.detach(), or write x.detach()[...] = values"
    )


class Parameter(Tensor):
    """A tensor that is trained, with the spec that says how. It starts as a copy of `data`.

    Args:
        initializer: Fills the copy. One from `cysinga.initializer`, its name, or a function.
        lr_mult: Multiplies the optimizer's learning rate.
        decay_mult: Multiplies the coefficient of weight decay.
        regularizer: An `opt.L2`, which replaces the optimizer's `weight_decay`.
        constraint: A function from gradient to gradient, such as `opt.ClipNorm`, which replaces
            the optimizer's.

    Example:
        >>> gain = layer.Parameter(tensor.ones((3,)), lr_mult=2, decay_mult=0)
        >>> (5 * gain).sum().backward()
        >>> gain.grad.tolist()
        [5.0, 5.0, 5.0]
        >>> gain.spec
        {'lr_mult': 2.0, 'decay_mult': 0.0}
    """

    _unwatched = ("initializer",)
    data = property(_no_data, _no_data, doc=":meta private:")

    def __init__(
        self,
        data: Tensor,
        *,
        initializer: Callable[[Tensor], object] | str | None = None,
        lr_mult: float = 1.0,
        decay_mult: float = 1.0,
        regularizer: L2 | None = None,
        constraint: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self.initializer = initializer
        self.lr_mult = lr_mult
        self.decay_mult = decay_mult
        self.regularizer = regularizer
        self.constraint = constraint
        vars(self).update(self.spec)  # checks them, and resolves an initializer's name
        self._take_memory(_copy("Parameter", data))
        if not self._is_float:
            raise TypeError(f"Parameter: only floats can be trained, not {self.dtype}")
        if callable(self.initializer):
            with autograd.no_grad():
                filled = self.initializer(self)
            if filled is not None and filled is not self:
                raise TypeError("Parameter: an initializer must fill its argument in place")
        self.requires_grad = True

    @property
    def spec(self) -> Spec:
        """The settings that differ from the defaults, as Parameter's keyword arguments."""
        settings: Any = {
            key: getattr(self, key)
            for key, default in _DEFAULTS.items()
            if getattr(self, key) != default
        }
        return checked_spec("Parameter", settings)


class Buffer(Tensor):
    """A tensor that is saved and moved with its layer, but not trained. It copies `data`.

    Example:
        >>> class Centre(layer.Layer):
        ...     def __init__(self, mean):
        ...         super().__init__()
        ...         self.mean = layer.Buffer(mean)
        ...
        ...     def forward(self, x):
        ...         return x - self.mean
        >>> centre = Centre(tensor.ones((3,)))
        >>> list(centre.state_dict()), centre.parameters()
        (['mean'], [])
    """

    data = Parameter.data

    def __init__(self, data: Tensor) -> None:
        self._take_memory(_copy("Buffer", data))


def checked_spec(owner: str, spec: Spec | None) -> Spec:
    """A valid copy of `spec`, with an initializer's name resolved."""
    if spec is None:
        return {}
    if not isinstance(spec, Mapping) or spec.keys() - _DEFAULTS.keys():
        raise TypeError(f"{owner}: a spec is a dict with any of {', '.join(_DEFAULTS)}: {spec!r}")
    checked = Spec(**spec)
    if isinstance(name := spec.get("initializer"), str):
        checked["initializer"] = initializers.get(name)
    for factor in ("lr_mult", "decay_mult"):
        if factor in spec:
            checked[factor] = validate.real(owner, factor, spec[factor])
    for key in ("initializer", "constraint"):
        if checked.get(key) is not None and not callable(checked.get(key)):
            raise TypeError(f"{owner}: {key} must be callable, unlike {spec.get(key)!r}")
    if not isinstance(spec.get("regularizer"), L2 | None):
        raise TypeError(f"{owner}: regularizer must be an opt.L2, not {spec['regularizer']!r}")
    return checked


def _copy(owner: str, data: Tensor) -> Tensor:
    if not isinstance(data, Tensor):
        raise TypeError(f"{owner}: expected a Tensor, not {type(data).__name__}")
    return data.detach().clone()
