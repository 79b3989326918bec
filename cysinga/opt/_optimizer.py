"""What all optimizers share: their parameters, their counters, and rates that live in tensors."""

import inspect
import weakref
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from typing import Any, Generic, Protocol, TypeVar

from cysinga import tensor
from cysinga._core import compute_dtype, observer
from cysinga._engine import parallel
from cysinga._engine.autograd import check_writable
from cysinga._engine.observer import graph_break, on_host, running_as, unobserved
from cysinga._io.config import constructor_arguments
from cysinga._io.state import checked_state
from cysinga._utils import validate
from cysinga.device import Device
from cysinga.opt._gradients import ClipGlobalNorm, Constraint, Scaling
from cysinga.opt._groups import GroupView, ParamGroup
from cysinga.opt._loss_scale import STATE_NAMES, LossScale
from cysinga.opt._schedules import Plateau, Schedule
from cysinga.tensor import Tensor

Rate = float | Callable[[int], float]
Parameters = Iterable[Tensor] | Iterable[Mapping[str, Any]] | None
_T = TypeVar("_T")


class _Owner(Protocol):
    def _live_parameters(self) -> Sequence[Tensor]: ...


class HostValue(Generic[_T]):
    """An attribute that changes between replays, so that a recorded step must not touch it.

    The optimizer itself uses the name with an underscore in front.
    """

    def __set_name__(self, _: type, name: str) -> None:
        self._name, self._reason = f"_{name}", f"uses an optimizer's {name}"

    def __get__(self, optimizer: object, _: type | None = None) -> _T:
        graph_break(self._reason)
        value: _T = self if optimizer is None else getattr(optimizer, self._name)  # type: ignore[assignment]
        return value

    def __set__(self, optimizer: object, value: _T) -> None:
        graph_break(self._reason)
        setattr(optimizer, self._name, value)


# A step has a half on the host, `_prepare`, and a half that only launches kernels, `_launch`.
class Optimizer:
    """The base of the library's optimizers.

    Attributes:
        lr: A number, a schedule, or a function of the epoch. It may be changed at any time.
        steps: How many steps have been taken.
        epoch: How many epochs are complete. `fit` advances it; a hand-written loop does so itself.

    Example:
        >>> weight = layer.Parameter(tensor.zeros((1,)))
        >>> optimizer = opt.SGD([weight], lr=opt.Step(0.25, gamma=0.5, epochs=1))
        >>> for _ in range(2):
        ...     for _ in range(10):
        ...         optimizer.zero_grad()
        ...         ((weight - 3) ** 2).sum().backward()
        ...         optimizer.step()
        ...     optimizer.epoch += 1
        >>> round(weight.item(), 2), optimizer.steps
        (3.0, 20)
    """

    lr = HostValue[Rate]()
    steps = HostValue[int]()
    epoch = HostValue[int]()

    # A replay does not depend on these: the host's half of a step deals with them.
    _unwatched: tuple[str, ...] = ("_lr", "_steps", "_epoch", "_rates", "_prepared_for", "_owner")
    _groups: tuple[ParamGroup, ...] = ()
    _loss_scale: LossScale | None = None  # while a model trains with it in float16

    def __init__(
        self,
        parameters: Parameters,
        lr: Rate,
        weight_decay: float,
        constraint: Constraint | None,
    ) -> None:
        self._title = type(self).__name__
        if not (callable(constraint) or isinstance(constraint, ClipGlobalNorm | None)):
            raise TypeError(f"{self._title}: constraint must be callable, unlike {constraint!r}")
        self._lr = self._checked_rate("lr", lr)
        self.weight_decay = validate.real(self._title, "weight_decay", weight_decay)
        self.constraint = constraint
        self._steps = 0
        self._epoch = 0
        self._given = None if parameters is None else self._checked(self._grouped(parameters))
        self._owner: weakref.ref[_Owner] | None = None  # weak, so a dropped model is freed at once
        self._models_own: set[Tensor] = set()  # among those given, at compile
        self._had_all = False  # whether the model had no others then
        self._prepared_for: Sequence[Tensor] = ()
        self._rates: tuple[float, ...] = ()
        # Each with a view of every element, through which a new rate is quickest to write.
        self._rate_tensors: dict[Device, tuple[Tensor, list[Tensor]]] = {}
        self._state: dict[Tensor, dict[str, Tensor]] = {}

    @property
    def param_groups(self) -> list[MutableMapping[str, Any]]:
        """Each group's "params" and settings, as a dict through which the settings can be changed.

        A setting that a group was not given follows the optimizer's. Without groups, there is one.

        Example:
            >>> dense = layer.Linear(3, 2)
            >>> sgd = opt.SGD([{"params": [dense.weight]}, {"params": [dense.bias], "lr": 0.5}])
            >>> sgd.lr = 0.1
            >>> [group["lr"] for group in sgd.param_groups]
            [0.1, 0.5]
        """
        return [GroupView(self, group) for group in self._groups or [None]]

    def zero_grad(self) -> None:
        """Forget the gradients, which otherwise add up from one `backward` to the next."""
        for parameter in self._parameters():
            parameter.grad = None

    def step(self) -> None:
        """Update each parameter that has a gradient and is not frozen."""
        self._step_around(self._launch)

    def state_dict(self) -> dict[str, Tensor]:
        """Copies of `steps`, `epoch` and the state of each parameter.

        A parameter goes by its position, as in "0.velocity". Settings such as `lr` are left out.

        Example:
            >>> sgd = opt.SGD(layer.Linear(3, 2).parameters(), momentum=0.9)
            >>> list(sgd.state_dict())
            ['steps', 'epoch', '0.velocity', '1.velocity']
        """
        return {name: value.clone() for name, value in self._named_state().items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Carry on from a `state_dict`, given as tensors or arrays.

        If any entry is missing, unexpected or misshapen, the error names them all and nothing
        has changed.
        """
        if not isinstance(state, Mapping):
            raise TypeError(f"load_state_dict: expected a mapping, not {type(state).__name__}")
        # A parameter that has only ever been frozen has no state.
        indices = {str(name).partition(".")[0] for name in state}
        fresh = {
            index: (parameter, self._new_state(parameter))
            for index, parameter in enumerate(self._parameters())
            if parameter.requires_grad or str(index) in indices
        }
        targets = self._counters()
        if self._loss_scale is None:  # as when training goes on in another precision
            state = {name: value for name, value in state.items() if name not in STATE_NAMES}
        elif STATE_NAMES[0] in state:
            targets |= self._loss_scale.named_state()
        for index, (_, entries) in fresh.items():
            targets.update((f"{index}.{name}", target) for name, target in entries.items())
        for name, value in checked_state(state, targets).items():
            targets[name].set_value(value)
        self._state = dict(fresh.values())
        self.steps, self.epoch = targets["steps"].item(), targets["epoch"].item()
        for number, plateau in enumerate(self._plateaus()):
            plateau._state = targets[f"plateau{number}"].tolist()

    def __setattr__(self, name: str, value: Any) -> None:
        is_new = name[0] != "_" and name not in vars(self) and not hasattr(type(self), name)
        if is_new and type(self).__module__.startswith("cysinga."):
            _, *settings = inspect.signature(type(self)).parameters
            if name not in settings:
                raise AttributeError(
                    f"{self._title} has no setting {name!r}; it has {', '.join(settings)}"
                )
        super().__setattr__(name, value)
        for group in self._groups if name[0] != "_" else ():
            group.inherit(name, value)

    def __repr__(self) -> str:
        shown = (f"{name}={value!r}" for name, value in self._settings().items())
        return f"{self._title}({', '.join(shown)})"

    def _settings(self) -> dict[str, Any]:
        """The constructor's arguments, but for the parameters, as they are now."""
        return constructor_arguments(self)

    def _group_settings(self) -> dict[str, Any]:
        """What each group has of its own, for a checkpoint. None follows the optimizer."""
        found: dict[str, Any] = {}
        for number, group in enumerate(self._groups):
            found[f"the size of group {number}"] = len(group.parameters)
            found |= {f"{name} of group {number}": group.own.get(name) for name in self._settings()}
        return found

    def _restore_setting(self, name: str, value: Any) -> None:
        name, _, number = name.partition(" of group ")
        if number:
            self._groups[int(number)].assign(self, name, value)
        else:
            setattr(self, name, value)

    def _members(self) -> list["Optimizer"]:
        """Those whose settings and rates are used: one for each group, or else itself."""
        return [group.optimizer for group in self._groups] or [self]

    def _member_for(self, parameter: Tensor) -> "Optimizer":
        found = (group for group in self._groups if parameter in group.members)
        return next(found).optimizer if self._groups else self

    def _plateaus(self) -> list[Plateau]:
        rates = (member._lr for member in (self, *self._members()))
        return list(dict.fromkeys(rate for rate in rates if isinstance(rate, Plateau)))

    def _counters(self) -> dict[str, Tensor]:
        found = {"steps": self.steps, "epoch": self.epoch}
        plateaus = {f"plateau{n}": it._state for n, it in enumerate(self._plateaus())}
        return {name: tensor.from_numpy(value) for name, value in (found | plateaus).items()}

    def _named_state(self) -> dict[str, Tensor]:
        """The state dict, without copying."""
        named = self._counters() | (self._loss_scale.named_state() if self._loss_scale else {})
        for index, parameter in enumerate(self._parameters()):
            if parameter.requires_grad or parameter in self._state:
                state = self._state_of(parameter)
                named.update((f"{index}.{name}", value) for name, value in state.items())
        return named

    def _step_around(self, launch: Callable[..., _T], *arguments: Any) -> _T:
        """The host's half of a step, before and after `launch`. A recording repeats it too."""
        if observer() is None:
            self._prepare()
            result = launch(*arguments)
            self._steps += 1
            return result
        with unobserved():
            self._prepare()
        on_host(self._prepare)
        observer().watch(self._owner and self._owner())  # it decides what is trained
        result = launch(*arguments)
        on_host(self._count_step)
        return result

    def _count_step(self) -> None:
        self._steps += 1

    def _current_rates(self) -> tuple[float, ...]:
        """The settings that may follow a schedule, learning rate first."""
        raise NotImplementedError

    def _state_names(self, parameter: Tensor) -> tuple[str, ...]:
        """The names of what is kept for a parameter: "step", a count, or tensors like it."""
        raise NotImplementedError

    def _new_state(self, parameter: Tensor) -> dict[str, Tensor]:
        names = self._member_for(parameter)._state_names(parameter)
        return {name: self._initial(name, parameter) for name in names}

    def _initial(self, name: str, parameter: Tensor) -> Tensor:
        if name == "step":
            return tensor.zeros((), tensor.int64, device=parameter.device)
        # Squares of gradients underflow in float16.
        return tensor.zeros_like(parameter, compute_dtype(parameter.dtype))

    def _state_of(self, parameter: Tensor) -> dict[str, Tensor]:
        """The state that `parameter` keeps between steps, made on first use."""
        names = self._member_for(parameter)._state_names(parameter)
        state = self._state.get(parameter, {})
        if tuple(state) != names:  # momentum and the like can be switched on and off
            with unobserved():
                state = self._state[parameter] = {
                    name: state[name] if name in state else self._initial(name, parameter)
                    for name in names
                }
        for value in state.values():
            if value.device is not parameter.device:  # no model owns this optimizer to move it
                with unobserved():
                    value.to_device(parameter.device)
        return state

    def _update(
        self,
        parameter: Tensor,
        gradient: Tensor,
        state: dict[str, Tensor],
        scaling: Scaling,
        lr_mult: float,
        decay: float,
    ) -> None:
        raise NotImplementedError

    def _prepare(self) -> None:
        """Evaluate the schedules, and make the tensors that `_launch` is going to use."""
        if self._groups:
            for member in self._members():
                member._steps, member._epoch = self._steps, self._epoch
                member._write_rates()
        else:
            self._write_rates()
        parameters = self._parameters()
        if parameters is not self._prepared_for:
            self._prepared_for = parameters
            for dropped in self._state.keys() - set(parameters):
                del self._state[dropped]
            for parameter in parameters:
                if parameter.requires_grad:
                    self._member_for(parameter)._rates_on(parameter.device)
                    self._state_of(parameter)

    def _write_rates(self) -> None:
        if (rates := self._current_rates()) != self._rates:
            for _, cells in self._rate_tensors.values():
                for cell, new, old in zip(cells, rates, self._rates, strict=True):
                    if new != old:
                        cell.set_value(new)
            self._rates = rates

    def _launch(self, loss_scale: LossScale | None = None) -> None:
        if parallel.active is not None:
            parallel.active.warn_if_unsummed(self._title, self._parameters())
        with running_as(self):
            trained = [
                (parameter, gradient)
                for parameter in self._parameters()
                if parameter.requires_grad and (gradient := parameter.grad) is not None
            ]
            for parameter, _ in trained:  # before any of them changes
                check_writable(self._title, parameter, initializing=True)
            factors, is_taken = {}, None
            if loss_scale is not None and trained:
                is_taken = loss_scale.unscale([gradient for _, gradient in trained])
            if isinstance(self.constraint, ClipGlobalNorm):
                joint = [g for p, g in trained if not callable(self._constraint_on(p))]
                factors = self.constraint._factors(joint) if joint else {}
            devices = dict.fromkeys(gradient.device for _, gradient in trained)
            scalings = {d: Scaling.on(d, factors.get(d), is_taken) for d in devices}
            for parameter, gradient in trained:
                self._apply(parameter, gradient, scalings[gradient.device])

    def _constraint_on(self, parameter: Tensor) -> Constraint | None:
        return getattr(parameter, "constraint", None) or self._member_for(parameter).constraint

    def _multipliers(self, parameter: Tensor) -> tuple[float, float]:
        """Its `lr_mult`, and the coefficient of its weight decay."""
        spec = getattr(parameter, "__dict__", {})  # a plain tensor can be trained too
        own = spec.get("regularizer")
        decay = self._member_for(parameter).weight_decay if own is None else own.coefficient
        return spec.get("lr_mult", 1.0), decay * spec.get("decay_mult", 1.0)

    def _apply(self, parameter: Tensor, gradient: Tensor, scaling: Scaling) -> None:
        if callable(constraint := self._constraint_on(parameter)):
            gradient = self._constrained(constraint, gradient)
            scaling = Scaling.on(gradient.device, None, scaling.is_taken)
        state, member = self._state_of(parameter), self._member_for(parameter)
        member._update(parameter, gradient, state, scaling, *self._multipliers(parameter))

    def _constrained(self, constraint: Callable[[Tensor], Tensor], gradient: Tensor) -> Tensor:
        result = constraint(gradient)
        if not isinstance(result, Tensor) or result.shape != gradient.shape:
            raise TypeError(
                f"{self._title}: a constraint must return a Tensor of shape {gradient.shape}"
            )
        return result.as_type(gradient.dtype)

    def _checked_rate(self, name: str, rate: Rate) -> Rate:
        return rate if callable(rate) else self._value_of(name, rate)

    def _value_of(self, name: str, rate: Rate) -> float:
        if callable(rate):
            by_step = isinstance(rate, Schedule) and rate.unit == "steps"
            rate = rate(self._steps if by_step else self._epoch)
        if type(rate) is float and 0 <= rate < 1e30:  # spares most steps the full check
            return rate
        return validate.real(self._title, name, rate)

    def _rates_on(self, device: Device) -> Tensor:
        if device not in self._rate_tensors:
            with unobserved():
                rates = tensor.from_numpy(self._rates, device=device)
            self._rate_tensors[device] = rates, list(rates)
        return self._rate_tensors[device][0]

    def _follow_parameters(self) -> None:
        """Move the state to wherever its parameters now are."""
        self._prepared_for = ()
        for parameter, state in self._state.items():
            for value in state.values():
                value.to_device(parameter.device)

    def _parameters(self) -> Sequence[Tensor]:
        if self._given is not None:
            return self._given
        owner = None if self._owner is None else self._owner()
        if owner is None:
            raise ValueError(
                f"{self._title}: it has no parameters; pass them in, or pass it to compile"
            )
        return owner._live_parameters()

    def _bind(self, owner: _Owner) -> None:
        """Train whatever parameters `owner` has at each step, unless some were given."""
        if self._given is not None:
            self._models_own = set(self._given).intersection(owner._live_parameters())
            if not self._models_own:
                raise ValueError(f"compile: none of this {self._title}'s parameters is the model's")
            self._had_all = self._models_own.issuperset(owner._live_parameters())
        elif self._owner is not None and self._owner() is not owner:
            raise ValueError(
                f"compile: this {self._title} belongs to another model; make a new one"
            )
        else:
            self._owner = weakref.ref(owner)

    def _require_current(self, owner: _Owner) -> None:
        """A layer that has been added, or has replaced another, would silently go untrained."""
        live = owner._live_parameters()
        if not self._models_own.issubset(live):
            problem = "it was given parameters that the model no longer has"
        elif self._had_all and any(p.requires_grad and p not in self._models_own for p in live):
            problem = "the model has gained parameters that it was not given"
        else:
            return
        raise ValueError(
            f"{self._title}: {problem}; compile with a new optimizer, or one made without "
            "parameters"
        )

    def _grouped(self, parameters: Any) -> list[Any]:
        """The parameters themselves, once any groups of them have been noted."""
        if isinstance(parameters, Tensor | Mapping) or not isinstance(parameters, Iterable):
            raise TypeError(
                f"{self._title}: the first argument is a list of parameters or of groups, not a "
                f"{type(parameters).__name__}; the learning rate is lr="
            )
        listed = list(parameters)
        if not any(isinstance(each, Mapping) for each in listed):
            return listed
        groups = tuple(ParamGroup(self, each) for each in listed)
        listed = [parameter for group in groups for parameter in group.parameters]
        if len(set(listed)) < len(listed):
            raise ValueError(f"{self._title}: a parameter is in more than one group")
        self._pending_groups = groups
        return listed

    def _start_groups(self) -> None:
        """For the end of a constructor, when the settings that they start from are there."""
        self._groups = vars(self).pop("_pending_groups", ())
        for group in self._groups:
            group.start(self)

    def _checked(self, listed: list[Any]) -> list[Tensor]:
        if not listed:
            raise ValueError(f"{self._title}: the list of parameters is empty")
        for parameter in listed:
            if not isinstance(parameter, Tensor) or not parameter._is_float:
                found = (
                    parameter.dtype if isinstance(parameter, Tensor) else type(parameter).__name__
                )
                raise TypeError(f"{self._title}: parameters must be float Tensors, not {found}")
            if parameter._has_history:
                raise ValueError(f"{self._title}: the result of an operation cannot be trained")
        return list(dict.fromkeys(listed))  # a shared parameter is updated once

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_owner": self._owner and self._owner(), "_rate_tensors": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _prepared_for=())
        self._owner = None if state["_owner"] is None else weakref.ref(state["_owner"])


class MomentumOptimizer(Optimizer):
    """One that keeps a velocity only while its `momentum` is something other than 0."""

    _unwatched = (*Optimizer._unwatched, "_momentum")

    @property
    def momentum(self) -> Rate:
        graph_break("uses an optimizer's momentum")
        return self._momentum

    @momentum.setter
    def momentum(self, momentum: Rate) -> None:
        graph_break("uses an optimizer's momentum")
        self._momentum = self._checked_rate("momentum", momentum)
        self._has_velocity = bool(momentum)
