"""Code that `Model.fit` calls as it goes."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal

from cysinga import tensor
from cysinga._core import compute_dtype
from cysinga._engine.observer import unobserved
from cysinga._io.config import Configurable, saveable
from cysinga._io.state import add_prefix, under_prefix
from cysinga._ops.updates import sgd_update
from cysinga._utils import validate
from cysinga._utils.monitor import mode_of, monitored
from cysinga.layer import Layer, Parameter
from cysinga.tensor import Tensor

if TYPE_CHECKING:
    from cysinga._model import History, Model

__all__ = ["EMA", "Callback", "EarlyStopping", "KeepBest"]

_LOOKS_LIKE_A_HOOK = re.compile(r"on_\w+_(begin|start|end)")


class Callback:
    """The base of what `Model.fit` calls as it goes. Subclass it, and override what you need.

    Example:
        >>> class StopAfterTwo(callback.Callback):
        ...     def on_epoch_end(self, model, history):
        ...         print("after", model.optimizer.steps, "steps")
        ...         return len(history) == 2
        >>> x = np.ones((8, 2), np.float32)
        >>> net = cs.FeedForwardNet([layer.Linear(2)]).compile(opt.SGD(), loss.MSE())
        >>> _ = net.fit(x, x, epochs=9, batch_size=2, callbacks=StopAfterTwo(), verbose=False)
        after 4 steps
        after 8 steps
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name in filter(_LOOKS_LIKE_A_HOOK.fullmatch, vars(cls)):
            if name not in vars(Callback):
                hooks = ", ".join(filter(_LOOKS_LIKE_A_HOOK.fullmatch, vars(Callback)))
                raise TypeError(f"{cls.__name__}: fit would never call {name}; it calls {hooks}")

    def on_fit_start(self, model: Model) -> None:
        """Before any training. A resumed run calls `load_state_dict` after this."""

    def on_batch_end(self, model: Model, loss: Tensor) -> None:
        """After each step. `loss` is on the device, so reading it waits for the step."""

    def on_epoch_end(self, model: Model, history: History) -> bool | None:
        """After validation and before the checkpoint. Return True to stop training.

        ``history[-1]`` is this epoch's record, to which numbers may be added.
        """
        return None

    def on_fit_end(self, model: Model, history: History) -> None:
        """After the last epoch, unless there was an error."""

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint must keep. Each value is a Tensor, or data that JSON can hold."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Carry on from the result of `state_dict`. Its tensors come on the model's device."""


class _Monitor(Callback, Configurable):
    def __init__(self, monitor: str, mode: Literal["min", "max"] | None) -> None:
        self.monitor, self.mode = monitor, mode_of(type(self).__name__, monitor, mode)
        self.best: float | None = None
        self.best_epoch: int | None = None

    def on_fit_start(self, model: Model) -> None:
        self.best = self.best_epoch = None

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "best_epoch": self.best_epoch}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        title, best, epoch = type(self).__name__, state["best"], state["best_epoch"]
        self.best = None if best is None else validate.real_number(title, "best", best)
        self.best_epoch = None if epoch is None else validate.integer(title, "best_epoch", epoch)

    def _improves(self, record: Mapping[str, float], margin: float = 0.0) -> bool:
        """Whether this is a new best, which is then noted. NaN never is."""
        value = monitored(type(self).__name__, self.monitor, record)
        sign = 1 if self.mode == "max" else -1
        improves = (
            not math.isnan(value) if self.best is None else sign * (value - self.best) > margin
        )
        if improves:
            self.best, self.best_epoch = value, int(record["epoch"])
        return improves


@saveable
class EarlyStopping(_Monitor):
    """Stops after `patience` epochs in a row that do not beat the best by over `min_delta`.

    Args:
        monitor: A key of the history.
        patience: How many epochs without an improvement end the run.
        min_delta: The change that an improvement must exceed.
        mode: "min" or "max". It is known for the names of the usual losses and metrics.

    Example:
        >>> x = np.ones((8, 2), np.float32)
        >>> net = cs.FeedForwardNet([layer.Linear(2)]).compile(opt.SGD(lr=0), loss.MSE())
        >>> stop = callback.EarlyStopping(patience=2)  # nothing is learnt, so epoch 1 is the best
        >>> len(net.fit(x, x, epochs=9, validation=0.25, callbacks=stop, verbose=False))
        3
    """

    def __init__(
        self,
        monitor: str = "val_loss",
        *,
        patience: int = 3,
        min_delta: float = 0.0,
        mode: Literal["min", "max"] | None = None,
    ) -> None:
        super().__init__(monitor, mode)
        self.patience = validate.integer("EarlyStopping", "patience", patience, minimum=0)
        self.min_delta = validate.real("EarlyStopping", "min_delta", min_delta)

    def on_epoch_end(self, model: Model, history: History) -> bool:
        if self._improves(history[-1], self.min_delta):
            return False
        since = history[0]["epoch"] - 1 if self.best_epoch is None else self.best_epoch
        return history[-1]["epoch"] - since >= self.patience


@saveable
class KeepBest(_Monitor):
    """Gives the model the weights of its best epoch when `fit` ends.

    Args:
        monitor: A key of the history.
        mode: "min" or "max". It is known for the names of the usual losses and metrics.

    Attributes:
        best: The best value so far, or None.
        best_epoch: The epoch that gave it.
        weights: That epoch's state dict. It is still here after an error or an interrupt.

    Example:
        >>> x = np.ones((8, 2), np.float32)
        >>> lr = opt.Piecewise([0.1, 2], epochs=[2])  # too large from epoch 3 on
        >>> net = cs.FeedForwardNet([layer.Linear(2)]).compile(opt.SGD(lr=lr), loss.MSE())
        >>> keep = callback.KeepBest()
        >>> _ = net.fit(x, x, epochs=4, validation=(x, x), callbacks=keep, verbose=False)
        >>> keep.best_epoch, net.evaluate(x, x)["loss"] == keep.best
        (2, True)
    """

    def __init__(
        self, monitor: str = "val_loss", *, mode: Literal["min", "max"] | None = None
    ) -> None:
        super().__init__(monitor, mode)
        self.weights: dict[str, Tensor] = {}

    def on_fit_start(self, model: Model) -> None:
        super().on_fit_start(model)
        self.weights = {}

    def on_epoch_end(self, model: Model, history: History) -> None:
        if self._improves(history[-1]):
            self.weights = {}  # so that there are never two copies
            self.weights = model.state_dict()

    def on_fit_end(self, model: Model, history: History) -> None:
        if self.weights:
            model.load_state_dict(self.weights)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | add_prefix("weights.", self.weights)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self.weights = under_prefix("weights.", state)


@saveable
class EMA(Callback, Configurable):
    """Keeps ``average = decay * average + (1 - decay) * parameter`` after each step.

    In `fit`, validation and the other callbacks' `on_epoch_end` see the averages, and the model
    ends with them. In a loop of your own, call `update` and use `applied`. Buffers are not
    averaged. Each `fit` starts a new average, and a checkpoint loads with the weights themselves.

    Args:
        debias: Whether all the steps so far share the weight, by powers of `decay`. Otherwise, as
            in PyTorch, the first step keeps what is left over, which in a short run is most of it.

    Example:
        >>> dense, ema = layer.Linear(1, 1, bias=False), callback.EMA(0.75)
        >>> for value in (0.0, 4.0):
        ...     _ = dense.weight.set_value(value)
        ...     ema.update(dense)
        >>> with ema.applied(dense):
        ...     dense.weight.item()
        1.0
    """

    _unwatched = ("_tree", "_pairs")

    def __init__(self, decay: float = 0.999, *, debias: bool = False) -> None:
        self.decay = validate.real("EMA", "decay", decay, high=1)
        self.debias = validate.flag("EMA", "debias", debias)
        if debias and decay == 1:
            raise ValueError("EMA: debias needs a decay below 1")
        self.load_state_dict({})

    def update(self, model: Layer) -> None:
        """Take in the model's parameters as they are now. Frozen ones are left out."""
        rates = {}
        for parameter, average in self._paired(model):
            if parameter.requires_grad:
                if (device := parameter.device) not in rates:
                    rates[device] = self._rates().clone(device)
                # A step of descent on the distance between them.
                sgd_update(average, parameter, None, rates[device], 1, -1, False)
        if self._count is not None:
            self._count += 1

    @contextmanager
    def applied(self, model: Layer) -> Iterator[None]:
        """Within ``with``, the model has the averages. Afterwards it has its own values back."""
        pairs = self._paired(model) if self._averages else []
        own = [parameter.detach().clone() for parameter, _ in pairs]
        try:
            self.copy_to(model)
            yield
        finally:
            for (parameter, _), value in zip(pairs, own, strict=True):
                parameter.set_value(value)

    def copy_to(self, model: Layer) -> None:
        """Give the model the averages for good."""
        for parameter, average in self._paired(model) if self._averages else ():
            parameter.set_value(average)

    def on_fit_start(self, model: Model) -> None:
        self.load_state_dict({})

    def on_batch_end(self, model: Model, loss: Tensor) -> None:
        self.update(model)

    def state_dict(self) -> dict[str, Any]:
        count = {} if self._count is None else {"count": self._count}
        return {k: v.clone() for k, v in (count | add_prefix("average.", self._averages)).items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        copies = {name: value.clone() for name, value in state.items()}
        self._averages: dict[str, Tensor] = under_prefix("average.", copies)
        self._count: Tensor | None = copies.get("count")  # on the device, for replays
        self._tree: Any = None
        self._pairs: list[tuple[Parameter, Tensor]] = []

    def _rates(self) -> Tensor:
        assert self._count is not None
        share = tensor.where(self._count == 0, 1, tensor.full_like(self._count, 1 - self.decay))
        share = share / (1 - self.decay ** (self._count + 1)) if self.debias else share
        return tensor.stack([-share.clip(max=1), tensor.zeros_like(share)])

    def _paired(self, model: Layer) -> list[tuple[Parameter, Tensor]]:
        """Each parameter that has been trained, with its average, which starts as its value."""
        tree, trained = model._cached_tree(), {id(parameter) for parameter, _ in self._pairs}
        is_new = any(it.requires_grad and id(it) not in trained for it in tree.parameters)
        if tree is not self._tree or is_new:
            self._tree, self._pairs = tree, []
            with unobserved():
                for name, parameter in model.named_parameters():
                    if parameter.requires_grad or name in self._averages:
                        self._pairs.append((parameter, self._average_of(name, parameter)))
        return self._pairs

    def _average_of(self, name: str, parameter: Parameter) -> Tensor:
        if self._count is None:
            self._count = tensor.zeros((), tensor.float64, device=parameter.device)
        if name not in self._averages:
            self._averages[name] = (
                parameter.detach().as_type(compute_dtype(parameter.dtype)).clone()
            )
        if (shape := self._averages[name].shape) != parameter.shape:
            raise ValueError(f"EMA: {name} has shape {parameter.shape}, and its average {shape}")
        self._count.to_device(parameter.device)
        return self._averages[name].to_device(parameter.device)
