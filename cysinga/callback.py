"""Code that `Model.fit` calls as it goes."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

from cysinga._io.config import Configurable, saveable
from cysinga._io.state import add_prefix, under_prefix
from cysinga._utils import validate
from cysinga.tensor import Tensor

if TYPE_CHECKING:
    from cysinga._model import History, Model

__all__ = ["Callback", "EarlyStopping", "KeepBest"]

_LOOKS_LIKE_A_HOOK = re.compile(r"on_\w+_(begin|start|end)")
_LOWER_IS_BETTER = re.compile(r"(.*_)?(loss|error|mae|mse|rmse|perplexity)", re.IGNORECASE)
_HIGHER_IS_BETTER = re.compile(r"(.*_)?(accuracy|r2|f1|precision|recall)", re.IGNORECASE)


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
        title = type(self).__name__
        if not isinstance(monitor, str):
            raise TypeError(f"{title}: monitor must be a name such as 'val_loss', not {monitor!r}")
        if mode is None and _LOWER_IS_BETTER.fullmatch(monitor):
            mode = "min"
        elif mode is None and _HIGHER_IS_BETTER.fullmatch(monitor):
            mode = "max"
        if mode not in ("min", "max"):
            raise ValueError(f"{title}: say whether {monitor} is best at mode='min' or 'max'")
        self.monitor, self.mode = monitor, mode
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
        if self.monitor not in record:
            raise ValueError(
                f"{type(self).__name__}: there is no {self.monitor!r} to monitor among "
                f"{', '.join(record)}; names that start with val_ need validation data"
            )
        value, sign = float(record[self.monitor]), 1 if self.mode == "max" else -1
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
