"""One call of `fit`: its epochs, its callbacks, and noticing that it has diverged."""

from __future__ import annotations

import math
import random
import time
import warnings
from collections.abc import Iterable, Mapping
from contextlib import closing
from typing import TYPE_CHECKING, NoReturn

import numpy as np

from cysinga import tensor
from cysinga._core import host_device
from cysinga._distributed import replicas
from cysinga._distributed.shards import count_of
from cysinga._model import together
from cysinga._model.history import History
from cysinga._model.objective import Totals
from cysinga._utils.launchers import launch_of
from cysinga._utils.progress import epoch_line, progress_bar
from cysinga.callback import Callback
from cysinga.data._streams import BatchSource, Stream
from cysinga.layer import Buffer
from cysinga.layer._tree import walk
from cysinga.loss import CrossEntropy
from cysinga.opt import Cosine, DistOpt
from cysinga.tensor import Tensor

if TYPE_CHECKING:
    from cysinga._model.checkpoint import Checkpoint
    from cysinga._model.model import Model

# Reading a loss would make the host wait for a GPU, so there only the epoch's mean is checked.
_STEPS_BETWEEN_CHECKS = 16


class Run:
    """A model, its data and how far training has got."""

    def __init__(
        self,
        model: Model,
        training: BatchSource,
        validation: BatchSource | None,
        *,
        batch_size: int,
        shuffle: bool,
        callbacks: Callback | Iterable[Callback] | None,
        verbose: bool,
    ) -> None:
        self.model, self.training, self.validation = model, training, validation
        self.optimizer, self.objective = model._require_trainable("fit")
        self.ddp = together.data_parallel_of(self.optimizer)
        self.group = None if self.ddp is None else self.ddp.group
        if not isinstance(self.optimizer, DistOpt) and (launch := launch_of()) and launch.rank == 1:
            message = "fit: each rank trains a model of its own; to share one, use opt.DistOpt"
            warnings.warn(message, RuntimeWarning, stacklevel=4)
        self.batch_size, self.shuffle = batch_size, shuffle
        self.verbose = verbose and (self.group is None or self.group.rank == 0)
        self.residuals: dict[str, Tensor] = {}  # of compressed gradients, after the last epoch
        callbacks = () if callbacks is None else callbacks
        self.callbacks = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]
        for callback in self.callbacks:
            if not isinstance(callback, Callback):
                raise TypeError(f"fit: expected an instance of callback.Callback, not {callback!r}")
        self.history = History()
        self.stopped = False
        self._checkpoint: Checkpoint | None = None
        # Such as a mask, whose infinities are meant.
        self._unchecked = {
            value
            for value in model._census().tensors
            if type(value) is Buffer and not _finite(value)
        }

    def sync(self) -> None:
        """Start every rank from rank 0's state."""
        assert self.group is not None
        assert isinstance(self.optimizer, DistOpt)
        self.optimizer._sync()
        if isinstance(self.training, Stream) or isinstance(
            self.validation, Stream
        ):  # they may draw
            states = self.group.broadcast_from_root(
                "fit", lambda: (random.getstate(), np.random.get_state())
            )
            random.setstate(states[0])
            np.random.set_state(states[1])

    def until(self, epochs: int, checkpoint: Checkpoint | None = None) -> History:
        """Train until the history has this many epochs."""
        self._checkpoint = checkpoint
        if checkpoint is None or not checkpoint.resume(epochs):
            self.start_callbacks()
        elif self.verbose:
            print(f"resuming {checkpoint.path} after epoch {self.optimizer.epoch}", flush=True)
        for source in (self.training, self.validation):
            if source is not None:
                source.require_passes(epochs - len(self.history))
        device, moved = self.model._input_device(), dict[int, Tensor]()
        self.training, self.validation = (
            self.training.kept_on(device, moved),
            None if self.validation is None else self.validation.kept_on(device, moved),
        )
        last = self.optimizer.epoch + epochs - len(self.history)
        if epochs and not self.history:
            self._warn_if_spent()
        while len(self.history) < epochs and not self.stopped:
            self._epoch(self.optimizer.epoch + 1, last)
        for callback in self.callbacks:
            callback.on_fit_end(self.model, self.history)
        return self.history

    def start_callbacks(self) -> None:
        for callback in self.callbacks:
            callback.on_fit_start(self.model)

    def require_finite(self, tensors: Mapping[str, Tensor]) -> None:
        for name, value in tensors.items():
            if value not in self._unchecked and not _finite(value):
                self._diverged(f"{name} became NaN or infinite", self.optimizer.epoch)

    def _warn_if_spent(self) -> None:
        lr = self.optimizer.lr
        if isinstance(lr, Cosine) and not self.optimizer._current_rates()[0]:
            warnings.warn(
                f"fit: {lr} has come down to 0, so nothing will be learnt; compile with a new "
                "optimizer, or assign its lr",
                stacklevel=5,
            )

    def _require_as_compiled(self) -> None:
        if self.model._require_trainable("fit") != (self.optimizer, self.objective):
            raise ValueError(
                "fit: a callback cannot compile the model or replace its optimizer; change the "
                "optimizer's attributes, or stop and call fit again"
            )

    def _asks_to_stop(self, callback: Callback) -> bool:
        answer = callback.on_epoch_end(self.model, self.history)
        is_truth = getattr(answer, "shape", None) == () and answer.dtype == tensor.bool  # type: ignore[union-attr]
        if not (is_truth or isinstance(answer, bool | None)):
            raise TypeError(
                f"fit: {type(callback).__name__}.on_epoch_end must return True to stop, or False "
                f"or None, not a {type(answer).__name__}"
            )
        return bool(answer)

    def _epoch(self, epoch: int, last: int) -> None:
        self._require_as_compiled()
        started = time.perf_counter()
        record = {"epoch": epoch, "lr": self.optimizer._current_rates()[0]}
        record |= self._train(epoch, f"epoch {epoch}/{last}" if self.verbose else None)
        self.optimizer.epoch = epoch
        self._check_loss(record["loss"], epoch)
        if epoch == last or self.callbacks:  # otherwise the next loss will tell
            self.require_finite({n: t for n, t in walk(self.model) if isinstance(t, Tensor)})
        if self.validation is not None:
            means = self.model._evaluate(self.validation, self.batch_size, self.group)
            if math.isnan(means["loss"]):
                self._diverged("the validation loss became nan", epoch)
            record |= {f"val_{name}": mean for name, mean in means.items()}
        record["seconds"] = time.perf_counter() - started
        if self.group is not None:
            record["seconds"] = max(self.group.gather("the end of an epoch", record["seconds"]))
        self.history.append(record)
        if self.verbose:
            print(epoch_line(record, last), flush=True)
        for callback in self.callbacks:
            self.stopped |= self._asks_to_stop(callback)
        if self.group is not None:
            self.stopped = any(self.group.check("the end of the callbacks", self.stopped))
        if self._checkpoint is not None:
            self._checkpoint.write()
        if self.stopped and self.verbose and epoch < last:
            print(f"stopped early, after epoch {epoch}", flush=True)

    def _train(self, epoch: int, title: str | None) -> dict[str, float]:
        model, optimizer, objective = self.model, self.optimizer, self.objective
        source = self.training.shuffled() if self.shuffle else self.training
        batch_callbacks = [
            callback
            for callback in self.callbacks
            if getattr(callback.on_batch_end, "__func__", None) is not Callback.on_batch_end
        ]
        totals, ddp, group = Totals(objective), self.ddp, self.group
        wants_loss = group is not None and any(
            group.check("the start of an epoch", len(batch_callbacks))
        )
        with (
            model._in_use,
            model._mode(training=True),
            closing(source.batches(self.batch_size, model._input_device(), group)) as batches,
            progress_bar(batches, source.batch_count(self.batch_size), title, "batch") as shown,
        ):
            for step, (total, (inputs, targets)) in enumerate(shown):
                count = total if group is None else count_of(total, group.rank, group.size)
                if ddp is not None:
                    ddp.shard.set(count, total)
                means = model._train_batch(optimizer, objective, inputs, targets)
                if count:
                    totals.add(means, count)
                loss = means[0]
                is_checked = not step % _STEPS_BETWEEN_CHECKS and loss.device is host_device()
                if group is not None and (is_checked or wants_loss):
                    loss = together.reduced_loss(group, objective, means, count)
                if is_checked:
                    self._check_loss(loss.item(), epoch)
                for callback in batch_callbacks:
                    callback.on_batch_end(model, loss)
                    if not model.training:  # it has had a look in evaluation mode
                        model.train()
        if ddp is not None:
            self._level_ranks()
        return together.reduced_means(group, totals)

    def _level_ranks(self) -> None:
        """After this the ranks hold the same, so that rank 0 can write all there is to know."""
        assert self.ddp is not None
        assert isinstance(self.optimizer, DistOpt)
        self.ddp.shard.set(0, 0)
        buffers = {name: value for name, value in walk(self.model) if isinstance(value, Buffer)}
        replicas.broadcast_tensors(self.ddp.group, "fit", buffers)
        self.optimizer._check_weights()
        self.residuals = together.reduce_residuals(self.ddp, self.optimizer)

    def _check_loss(self, loss: float, epoch: int) -> None:
        if not math.isfinite(loss):
            self._diverged(f"the loss became {loss}", epoch)

    def _diverged(self, what: str, epoch: int) -> NoReturn:
        advice = "lower the learning rate, or look for NaN in the data"
        if isinstance(self.objective.loss, CrossEntropy):
            advice = (
                "CrossEntropy takes probabilities, and raw scores need SoftmaxCrossEntropy. "
                f"Otherwise {advice}"
            )
        message = f"fit: {what} in epoch {epoch}; {advice}"
        if self._checkpoint is not None and self._checkpoint.epoch is not None:
            message += f". {self._checkpoint.path} still holds epoch {self._checkpoint.epoch}"
        raise ValueError(message)


def _finite(values: Tensor) -> bool:
    if not values._is_float or not values.size:
        return True
    return bool(tensor.all(tensor.isfinite(values.detach())))
