"""The class that every layer and model extends."""

from __future__ import annotations

import copy
import reprlib
import textwrap
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any, ParamSpec, Protocol, Self, TypeVar, cast

from cysinga import autograd, tensor
from cysinga._core import observer
from cysinga._engine.hooks import RemovableHandle
from cysinga._io.config import Configurable, NotSaveableError, decode, encode, is_saveable
from cysinga._utils import validate
from cysinga._utils.hints import Instead, with_hints
from cysinga.device import Device, get_default_device
from cysinga.layer._hooks import ForwardHook, Hooks, PreHook
from cysinga.layer._loading import checked_layer_state
from cysinga.layer._mode import ModeSwitch
from cysinga.layer._parameter import Parameter
from cysinga.layer._tree import Node, TreeCache, members, walk
from cysinga.tensor import Tensor

# Assigning these does something in other libraries. In a class of the user's, they are the user's.
_SWITCHES = {
    **dict.fromkeys(("frozen", "trainable", "requires_grad"), "call freeze() or unfreeze()"),
    "stop_training": "return True from a callback's on_epoch_end",
}


_P = ParamSpec("_P")
_R = TypeVar("_R", covariant=True)


class HasForward(Protocol[_P, _R]):
    """Through this, a type checker gives a call of a layer the signature of its `forward`."""

    _hooks: Hooks | None

    def forward(self, *inputs: _P.args, **named: _P.kwargs) -> _R: ...


class _Frozen:
    """Unlike a property, it gives way to a subclass's own attribute of that name."""

    def __get__(self, layer: Layer | None, _: type | None = None) -> bool:
        return layer is not None and layer._frozen


class Layer(Node, Configurable):
    """A function with state. Subclass it, set attributes in ``__init__``, and write `forward`.

    Attributes that hold a Parameter, a Buffer or a Layer, or a list, tuple or dict of them,
    belong to the layer: they are trained, saved and moved with it.

    Attributes:
        name: What a FeedForwardNet calls this layer, in place of its position.
        training: The mode, as set by `train` and `eval`.
        frozen: Whether `freeze` is in force.

    Example:
        >>> class Gated(layer.Layer):
        ...     def __init__(self, features):
        ...         super().__init__()
        ...         self.gate = layer.Linear(features, features)
        ...         self.gain = layer.Parameter(tensor.ones((features,)))
        ...
        ...     def forward(self, x):
        ...         return self.gain * x * functional.sigmoid(self.gate(x))
        >>> gated = Gated(4)
        >>> gated(tensor.ones((2, 4))).shape
        (2, 4)
        >>> list(gated.state_dict())
        ['gate.weight', 'gate.bias', 'gain']
    """

    name: str | None = None
    training: bool = True
    frozen = _Frozen()
    _frozen: bool = False
    _hooks: Hooks | None = None
    _built: bool = True  # False while an input size is still unknown
    _device: Device | None = None  # where to_device last sent it

    def __init__(self, *, name: str | None = None) -> None:
        if name is not None:
            if not isinstance(name, str) or not name.isidentifier():
                raise ValueError(f"{type(self).__name__}: name {name!r} is not an identifier")
            self.name = name

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # Modes are set on each layer directly, so an override would silently never run.
        for switch in ("train", "eval"):
            if switch in vars(cls):
                raise TypeError(
                    f"{cls.__name__}: {switch}() switches the mode and cannot be overridden; "
                    "read self.training in forward, or freeze() a part"
                )

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _SWITCHES and is_saveable(self) and not isinstance(value, Layer):
            raise AttributeError(f"{self._title}: setting {name} does nothing; {_SWITCHES[name]}")
        super().__setattr__(name, value)

    def __call__(self: HasForward[_P, _R], /, *inputs: _P.args, **named: _P.kwargs) -> _R:
        active, hooks = observer(), self._hooks
        if active is None and hooks is None:
            return self.forward(*inputs, **named)
        layer: Any = self
        with nullcontext() if active is None else active.inside(self, lambda: walk(layer)):
            if hooks is None:
                return self.forward(*inputs, **named)
            return cast(_R, hooks.around(self, inputs, named))

    def register_forward_hook(self, hook: ForwardHook) -> RemovableHandle:
        """Call ``hook(layer, inputs, output)`` after each `forward`. It may return another output.

        `inputs` has the positional arguments. A step that calls a hook is not replayed.

        Example:
            >>> dense, seen = layer.Linear(4, 2), []
            >>> handle = dense.register_forward_hook(lambda _, inputs, y: seen.append(y.shape))
            >>> _ = dense(tensor.ones((3, 4)))
            >>> handle.remove()
            >>> seen
            [(3, 2)]
        """
        return Hooks.of(self).add("register_forward_hook", hook, is_before=False)

    def register_forward_pre_hook(self, hook: PreHook) -> RemovableHandle:
        """Call ``hook(layer, inputs)`` before each `forward`. It may return other inputs.

        Example:
            >>> relu = layer.ReLU()
            >>> with relu.register_forward_pre_hook(lambda _, inputs: -inputs[0]):
            ...     relu(tensor.from_numpy([-1.0, 2.0])).tolist()
            [1.0, 0.0]
        """
        return Hooks.of(self).add("register_forward_pre_hook", hook, is_before=True)

    # Any, so that a subclass is free to choose its own signature.
    def forward(self, *inputs: Any, **named: Any) -> Any:
        """The layer's computation. Call the layer itself to run it."""
        raise NotImplementedError(f"{type(self).__name__}: a layer must define forward")

    def build(self, input_shape: Sequence[int | None], dtype: Any = tensor.float32) -> Self:
        """Infer the sizes that were left out, by running on zeros in evaluation mode.

        `input_shape` is that of a batch, such as ``(1, 3, 32, 32)``; its first entry may be None.

        Example:
            >>> net = cs.FeedForwardNet([layer.Conv2d(8, 3), layer.Flatten(), layer.Linear(10)])
            >>> net.build((None, 1, 6, 6))[2].in_features
            128
        """
        if not isinstance(input_shape, Sequence) or not input_shape:
            raise TypeError(f"build: expected the shape of a batch, not {input_shape!r}")
        batch, *sample = input_shape
        shape = [validate.integer("build", "a length", n) for n in (batch or 1, *sample)]
        zeros = tensor.zeros(tuple(shape), dtype=dtype, device=self._input_device())
        with self._mode(training=False), autograd.no_grad():
            self(zeros)
        return self

    def parameters(self) -> list[Parameter]:
        """Every parameter, frozen or not. One that is shared comes once.

        Example:
            >>> sum(p.size for p in layer.Linear(784, 10).parameters())
            7850
        """
        self._require_built("parameters")
        return list(self._cached_tree().parameters)

    def named_parameters(self) -> list[tuple[str, Parameter]]:
        """The same parameters, each with its dotted name.

        Example:
            >>> [(name, p.shape) for name, p in layer.Linear(3, 2).named_parameters()]
            [('weight', (2, 3)), ('bias', (2,))]
        """
        self._require_built("named_parameters")
        named: dict[int, tuple[str, Parameter]] = {}
        for name, member in walk(self):
            if isinstance(member, Parameter):
                named.setdefault(id(member), (name, member))
        return list(named.values())

    def named_modules(self) -> list[tuple[str, Layer]]:
        """This layer, whose name is empty, and each one below it with its dotted name.

        Example:
            >>> net = cs.FeedForwardNet([layer.Linear(3, 2), layer.ReLU(name="out")])
            >>> [name for name, _ in net.named_modules()]
            ['', '0', 'out']
        """
        named: dict[int, tuple[str, Layer]] = {}
        for name, member in [("", self), *walk(self)]:
            if isinstance(member, Layer):
                named.setdefault(id(member), (name, member))
        return list(named.values())

    def train(self, mode: bool = True) -> Self:
        """Put this layer and all below it in training mode."""
        training = validate.flag("train", "mode", mode)
        for layer in self._layers():
            layer.training = training
        return self

    def eval(self) -> Self:
        """Put this layer and all below it in evaluation mode."""
        return self.train(False)

    def zero_grad(self) -> None:
        """Forget the gradients of all the parameters, as an optimizer does for its own."""
        for parameter in self._cached_tree().parameters:
            parameter.grad = None

    def freeze(self) -> Self:
        """Keep the parameters and running statistics as they are, even in training mode.

        Example:
            >>> net = cs.FeedForwardNet([layer.Linear(4, 3), layer.Linear(3, 2)])
            >>> _ = net[0].freeze()
            >>> [name for name, p in net.named_parameters() if p.requires_grad]
            ['1.weight', '1.bias']
        """
        return self._set_frozen(True)

    def unfreeze(self) -> Self:
        """Undo `freeze`."""
        return self._set_frozen(False)

    def to_device(self, device: Device) -> Self:
        """Move the parameters, their gradients and the buffers, in place."""
        if not isinstance(device, Device):
            raise TypeError(f"to_device: expected one from cysinga.device, not {device!r}")
        for state in self._cached_tree().tensors:
            state.to_device(device)
        for layer in self._layers():
            layer._follow(device)
        return self

    def state_dict(self) -> dict[str, Tensor]:
        """Copies of the parameters and buffers, by dotted name."""
        self._require_built("state_dict")
        return {name: t.detach().clone() for name, t in walk(self) if isinstance(t, Tensor)}

    @with_hints
    def load_state_dict(self, state: Mapping[str, Any]) -> Self:
        """Overwrite the parameters and buffers with these tensors or arrays.

        Sizes that were left out are taken from them. If any entry is missing, unexpected or
        misshapen, the error names them all and nothing has changed.

        Example:
            >>> dense = layer.Linear(1).load_state_dict({"weight": [[2.0, 3.0]], "bias": [1.0]})
            >>> dense.in_features, dense(tensor.ones((1, 2))).item()
            (2, 6.0)
        """
        if not isinstance(state, Mapping):
            raise TypeError(f"load_state_dict: expected a mapping, not {type(state).__name__}")
        # Layers of unknown size are tried out on copies, in case the state is refused.
        trials: dict[int, tuple[Layer, Layer]] = {}
        targets: dict[str, Tensor] = {}
        keys = sorted(key for key in state if isinstance(key, str))
        for name, member in [("", self), *walk(self)]:
            if isinstance(member, Tensor):
                targets[name] = member
            elif not member._built:
                prefix = name and f"{name}."
                if id(member) not in trials:
                    start = bisect_left(keys, prefix)
                    end = bisect_left(keys, f"{name}/") if name else None  # "/" follows "."
                    own = {key.removeprefix(prefix): state[key] for key in keys[start:end]}
                    trials[id(member)] = member, copy.copy(member)._materialize_from(own)
                made = walk(trials[id(member)][1], prefix=prefix)
                targets.update((key, t) for key, t in made if isinstance(t, Tensor))
        values = checked_layer_state(state, targets)

        for layer, trial in trials.values():
            for key, value in vars(trial).items():
                setattr(layer, key, value)
        with autograd.no_grad():
            for name, target in targets.items():
                target[...] = values[name]
        return self

    def to_config(self) -> dict[str, Any]:
        """The architecture as plain data, without weights, for `from_config`.

        Example:
            >>> layer.Dropout(0.2).to_config()
            {'type': 'Dropout', 'p': 0.2, 'name': None}
        """
        tensors = [id(member) for _, member in walk(self) if isinstance(member, Tensor)]
        if len(set(tensors)) < len(tensors):
            raise NotSaveableError("a configuration cannot describe shared parameters")
        for layer in self._layers():
            if "forward" in vars(layer) or not layer._is_as_made():
                raise NotSaveableError(
                    f"a configuration cannot describe the changes made to {layer._title}"
                )
        return dict(encode(self))

    @reprlib.recursive_repr()
    def __repr__(self) -> str:
        below = [(name, member) for name, member in members(self) if isinstance(member, Layer)]
        if not below:
            return super().__repr__()
        lines = "".join(f"{name}: {child!r}\n" for name, child in below)
        return f"{type(self).__name__}(\n{textwrap.indent(lines, '  ')})"

    @property
    def _title(self) -> str:
        """How errors name this layer."""
        return type(self).__name__ + (f" {self.name!r}" if self.name else "")

    def _floats(self, x: Tensor) -> Tensor:
        """The input of a layer that has no dtype of its own."""
        if not isinstance(x, Tensor):
            raise self._not_a_tensor(x)
        return x if x._is_float else x.as_type(tensor.float32)

    def _require_tensors(self, *inputs: object) -> None:
        for x in inputs:
            if not isinstance(x, Tensor):
                raise self._not_a_tensor(x)

    def _not_a_tensor(self, x: object) -> TypeError:
        if isinstance(x, tuple) and x and isinstance(x[0], Tensor):
            return TypeError(
                f"{self._title}: expected a Tensor, not a tuple. A recurrent layer gives (output, "
                "state), unless it is made with returns='sequence' or returns='last'"
            )
        return TypeError(
            f"{self._title}: expected a Tensor, not {type(x).__name__}; see tensor.from_numpy"
        )

    def _check_batching(self) -> None:
        """Raise if this layer might mistake the batches that a model cuts along axis 0."""

    def _is_as_made(self) -> bool:
        """Whether its arguments would make the layers inside it as they are now."""
        return True

    def _cached_tree(self) -> TreeCache:
        return TreeCache(self)

    def _layers(self) -> list[Any]:
        return [self, *self._cached_tree().layers]

    def _input_device(self) -> Device:
        tensors = self._cached_tree().tensors
        return tensors[0].device if tensors else self._device or get_default_device()

    def _follow(self, device: Device) -> None:
        """Move whatever is not a parameter or buffer."""
        self._device = device

    def _materialize_from(self, state: Mapping[str, Any]) -> Self:
        """Take the missing size from saved weights. Layers that set `_built` override this."""
        raise NotImplementedError

    def _require_built(self, caller: str) -> None:
        waiting = [
            f"{name} ({type(member).__name__})" if name else member._title
            for name, member in [("", self), *walk(self)]
            if isinstance(member, Layer) and not member._built
        ]
        if waiting:
            raise ValueError(
                f"{caller}: the input size of layer {', '.join(waiting)} is not known yet; "
                "give it, call build(input_shape), or run a batch first"
            )

    def _set_frozen(self, frozen: bool) -> Self:
        for layer in self._layers():
            layer._frozen = frozen
        for parameter in self._cached_tree().parameters:
            parameter.requires_grad = not frozen
            if frozen:
                parameter.grad = None
        return self

    def _mode(self, *, training: bool | None = None) -> ModeSwitch:
        return ModeSwitch(self, training)


for _name, _ours in {
    "to": "to_device(device), and give each layer its dtype",
    "cuda": "to_device(device.create_cuda_gpu())",
    "modules": "named_modules()",
    "children": "named_modules()",
    "apply": "a loop over named_modules()",
    "register_buffer": "self.name = layer.Buffer(x)",
    "requires_grad_": "freeze() or unfreeze()",
}.items():
    setattr(Layer, _name, Instead(_name, _ours))


def from_config(config: Mapping[str, Any]) -> Layer:
    """A new layer or net, with fresh weights, from plain data such as `Layer.to_config` gives.

    Args:
        config: The name of one of the library's classes as "type", and its arguments by name.

    Example:
        >>> dense = layer.from_config({"type": "Linear", "in_features": 4, "out_features": 10})
        >>> dense.weight.shape
        (10, 4)
    """
    return decode(config, Layer)
