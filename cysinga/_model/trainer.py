"""The loop of `fit`: its epochs, its callbacks, and noticing that it has diverged."""

import math
import os
import time
import warnings
from collections.abc import Mapping
from contextlib import ExitStack, closing, nullcontext
from functools import partial
from typing import Any, NoReturn

from cysinga import tensor
from cysinga._backends.settings import restoring_precision
from cysinga._core import host_device
from cysinga._distributed.process_group import ProcessGroup
from cysinga._distributed.shards import count_of
from cysinga._model import run_record, settings
from cysinga._model.checkpoint import Checkpoint
from cysinga._model.history import History
from cysinga._model.objective import Means, Totals
from cysinga._model.state import EpochProgress, TrainState
from cysinga._utils.launchers import launch_of
from cysinga._utils.monitor import monitored
from cysinga._utils.progress import epoch_line, progress_bar, report
from cysinga._utils.signals import DeferredSignals
from cysinga.callback import EMA, Callback
from cysinga.data._samples import Epoch, Samples
from cysinga.data._streams import Stream
from cysinga.layer import Buffer
from cysinga.loss import CrossEntropy
from cysinga.opt import Cosine, DistOpt
from cysinga.tensor import Tensor

# Reading a loss would make the host wait for a GPU, so there only the epoch's mean is checked.
_STEPS_BETWEEN_CHECKS = 16
_SECONDS_BETWEEN_SAVES = 300


class Trainer:
    def __init__(self, state: TrainState, *, verbose: bool) -> None:
        self._state, self._group = state, state.group
        self._model: Any = state.model  # for the callbacks, which know it as a Model
        optimizer = state.optimizer
        self._dist_opt = optimizer if isinstance(optimizer, DistOpt) and self._group else None
        if not isinstance(optimizer, DistOpt) and (launch := launch_of()) and launch.rank == 1:
            message = "fit: each rank trains a model of its own; to share one, use opt.DistOpt"
            warnings.warn(message, RuntimeWarning, stacklevel=4)
        for callback in state.callbacks:
            if not isinstance(callback, Callback):
                raise TypeError(f"fit: expected an instance of callback.Callback, not {callback!r}")
        self._averages = [callback for callback in state.callbacks if isinstance(callback, EMA)]
        self._verbose = verbose and (self._group is None or self._group.rank == 0)
        self._checkpoint: Checkpoint | None = None
        self._signals = DeferredSignals()
        self._epoch_began = self._saved_at = 0.0
        buffers = (value for value in state.model._cached_tree().tensors if type(value) is Buffer)
        self._masks = {value for value in buffers if not _finite(value)}  # they mean to be infinite

    def fit(self, epochs: int, path: str | os.PathLike[str] | None, resume: bool) -> History:
        """Train until the history has this many epochs."""
        state, optimizer = self._state, self._state.optimizer
        with (
            self._group.reporting_failure() if self._group else nullcontext(),
            restoring_precision() if resume else nullcontext(),
        ):
            if self._group is not None:
                asked = {"epochs": epochs, "checkpoint": path is not None, "resume": resume}
                self._sync_at_start(self._group, asked)
            if path is not None:
                self._checkpoint = Checkpoint(path, state, resume=resume)
            self._start(epochs)
            last = optimizer.epoch + epochs - len(state.history)
            is_new = epochs and not state.history and state.progress is None
            if is_new and isinstance(optimizer.lr, Cosine) and not optimizer._current_rates()[0]:
                warnings.warn(
                    f"fit: {optimizer.lr} has come down to 0, so nothing will be learnt; compile "
                    "with a new optimizer, or assign its lr",
                    stacklevel=4,
                )
            with nullcontext() if path is None else self._signals:
                while len(state.history) < epochs and not state.stopped:
                    self._epoch(optimizer.epoch + 1, last)
            for average in self._averages:  # first, so that KeepBest has the last word
                average.copy_to(self._model)
            for callback in state.callbacks:
                callback.on_fit_end(self._model, state.history)
        return state.history

    def _sync_at_start(self, group: ProcessGroup, asked: settings.Settings) -> None:
        """Start every rank from rank 0's state."""
        assert self._dist_opt is not None
        group.require_same("fit", settings.shared_by_ranks(self._state, asked))
        self._dist_opt._sync()
        # An iterable may draw from Python's and NumPy's own generators.
        if isinstance(self._state.training, Stream) or isinstance(self._state.validation, Stream):
            drawn = group.broadcast_from_root("fit", run_record.shared_generators)
            run_record.set_shared_generators(drawn)

    def _start(self, epochs: int) -> None:
        """Resume if there is a file, start the callbacks, and ready the data."""
        state, checkpoint = self._state, self._checkpoint
        saved = None if checkpoint is None else checkpoint.restore_training(epochs)
        for callback in state.callbacks:
            callback.on_fit_start(self._model)
        if checkpoint is not None and saved is not None:
            checkpoint.restore_callbacks_and_rng(*saved)
            if self._verbose:
                report(f"resuming {checkpoint.path} after {checkpoint.position}")
        moved: dict[int, Tensor] = {}
        for source in (state.training, state.validation):
            if isinstance(source, Stream):
                source.require_passes(epochs - len(state.history))
            elif source is not None:
                source.keep_on(state.model._input_device(), moved)

    def _epoch(self, epoch: int, last: int) -> None:
        state, model, group = self._state, self._state.model, self._group
        if model._require_trainable("fit") != (state.optimizer, state.objective):
            raise ValueError(
                "fit: a callback cannot compile the model or replace its optimizer; change the "
                "optimizer's attributes, or stop and call fit again"
            )
        if (progress := state.progress) is None:
            generators = {} if self._checkpoint is None else self._checkpoint.generators()
            progress = state.progress = EpochProgress(
                state.optimizer._current_rates()[0], generators
            )
        self._saved_at = time.perf_counter()
        self._epoch_began = self._saved_at - progress.seconds
        record = {"epoch": epoch, "lr": progress.lr}
        record |= self._train(progress, epoch, f"epoch {epoch}/{last}" if self._verbose else None)
        state.optimizer.epoch, state.progress = epoch, None
        self._check_loss(record["loss"], epoch)
        if epoch == last or state.callbacks:  # otherwise the next loss will tell
            self._require_finite({n: t for n, t in model._named_members() if isinstance(t, Tensor)})
        with ExitStack() as averaged:
            for average in self._averages:
                averaged.enter_context(average.applied(self._model))
            self._report(record, epoch, last)
        for plateau in state.optimizer._plateaus():
            plateau.step(monitored("Plateau", plateau.monitor, record))
        if group is not None:
            state.stopped = any(group.check("the end of the callbacks", state.stopped))
        if self._checkpoint is not None:
            self._checkpoint.write(self._require_finite)
            self._signals.deliver()
        if state.stopped and self._verbose and epoch < last:
            report(f"stopped early, after epoch {epoch}")

    def _report(self, record: dict[str, Any], epoch: int, last: int) -> None:
        """Validate, and tell the history, the user and the callbacks."""
        state, group = self._state, self._group
        if state.validation is not None:
            means = state.model._evaluate(state.validation, state.batch_size, group)
            if math.isnan(means["loss"]):
                self._diverged("the validation loss became nan", epoch)
            record |= {f"val_{name}": mean for name, mean in means.items()}
        record["seconds"] = time.perf_counter() - self._epoch_began
        if group is not None:
            record["seconds"] = max(group.all_gather("the end of an epoch", record["seconds"]))
        state.history.append(record)
        if self._verbose:
            report(epoch_line(record, last))
        for callback in state.callbacks:
            state.stopped |= _is_stop(callback, callback.on_epoch_end(self._model, state.history))

    def _batches(self, progress: EpochProgress) -> Epoch:
        """Those that are left of the epoch."""
        state, checkpoint = self._state, self._checkpoint

        def start() -> Epoch:
            data = state.training  # a stream's order is its own business
            source = data.shuffled() if state.shuffle and isinstance(data, Samples) else data
            if isinstance(source, Stream):
                source.set_epoch(state.optimizer.epoch)
            device = state.model._input_device()
            return source.batches(state.batch_size, device, self._group, progress.steps)

        if checkpoint is None or not progress.steps:
            return start()
        latest = checkpoint.generators()
        checkpoint.set_generators(progress.generators)
        try:
            return start()
        finally:
            checkpoint.set_generators(latest)

    def _train(self, progress: EpochProgress, epoch: int, title: str | None) -> dict[str, float]:
        state, model, group = self._state, self._state.model, self._group
        hooked = list(filter(_has_batch_hook, state.callbacks))
        wants_loss = group is not None and any(group.check("the start of an epoch", len(hooked)))
        totals, ddp = Totals(state.objective), self._dist_opt and self._dist_opt._ddp
        with run_record.as_damage():
            for saved in progress.totals[group.rank :: group.size] if group else progress.totals:
                totals.add_state(saved, model._input_device())
        length = state.training.batch_count(state.batch_size)
        with (
            model._mode(training=True) as mode,
            closing(self._batches(progress)) as batches,
            progress_bar(batches, length, title, "batch", progress.steps) as shown,
        ):
            arriving = mode.between(shown)
            if self._checkpoint is not None and group is None:
                save = partial(self._save, self._checkpoint, progress, totals)
                arriving = self._signals.interruptible(arriving, save)
            for step, (total, batch) in enumerate(arriving, progress.steps):
                count = total if group is None else count_of(total, group.rank, group.size)
                if ddp is not None:
                    ddp.shard.set(count, total)
                means = model._train_batch(state.optimizer, state.objective, *batch)
                if count:
                    totals.add(means, count)
                loss = means[0]
                is_checked = not step % _STEPS_BETWEEN_CHECKS and loss.device is host_device()
                if group is not None and (is_checked or wants_loss):
                    loss = self._global_loss(group, means, count)
                if is_checked:
                    self._check_loss(loss.item(), epoch)
                for callback in hooked:
                    callback.on_batch_end(self._model, loss)
                    if not model.training:  # it has had a look in evaluation mode
                        model.train()
                if self._checkpoint is not None:
                    progress.steps = step + 1
                    self._save_if_due(self._checkpoint, progress, totals)
        if self._dist_opt is not None:
            buffers = {name: it for name, it in model._named_members() if isinstance(it, Buffer)}
            state.residuals = self._dist_opt._end_epoch(buffers)
        return totals.global_means(group)

    def _save_if_due(self, checkpoint: Checkpoint, progress: EpochProgress, totals: Totals) -> None:
        """Between two steps, when a signal is waiting or the last save was long ago."""
        group, now = self._group, time.perf_counter()
        is_due = self._signals.pending is not None or now > self._saved_at + _SECONDS_BETWEEN_SAVES
        if is_due if group is None else any(group.check("the end of a step", is_due)):
            self._save(checkpoint, progress, totals)
            self._signals.deliver()

    def _save(self, checkpoint: Checkpoint, progress: EpochProgress, totals: Totals) -> None:
        # Each rank's residuals are its own, until the end of the epoch evens them out.
        if progress.steps and (self._dist_opt is None or not self._dist_opt._residuals()):
            own, group = totals.state_dict(), self._group
            progress.totals = [own] if group is None else group.all_gather("the totals", own)
            progress.seconds = time.perf_counter() - self._epoch_began
            checkpoint.write(self._require_finite)
        self._saved_at = time.perf_counter()

    def _global_loss(self, group: ProcessGroup, means: Means, count: int) -> Tensor:
        weight = float(self._state.objective.loss_weight(means, count)) if count else 0.0
        parts = group.all_gather("the loss", (means[0].item() * weight if weight else 0.0, weight))
        total, weight = map(sum, zip(*parts, strict=True))
        return tensor.full((), total / (weight or 1), means[0].dtype, device=means[0].device)

    def _check_loss(self, loss: float, epoch: int) -> None:
        if not math.isfinite(loss):
            self._diverged(f"the loss became {loss}", epoch)

    def _require_finite(self, tensors: Mapping[str, Tensor]) -> None:
        for name, value in tensors.items():
            if value not in self._masks and not _finite(value):
                epoch = self._state.optimizer.epoch + (self._state.progress is not None)
                self._diverged(f"{name} became NaN or infinite", epoch)

    def _diverged(self, what: str, epoch: int) -> NoReturn:
        advice = "lower the learning rate, or look for NaN in the data"
        if self._state.objective.mixed_precision == "float16":
            advice = f"float16 ends at 65,504, so try mixed precision in bfloat16, or {advice}"
        if isinstance(self._state.objective.loss, CrossEntropy):
            advice = (
                "CrossEntropy takes probabilities, and raw scores need SoftmaxCrossEntropy. "
                f"Otherwise {advice}"
            )
        message = f"fit: {what} in epoch {epoch}; {advice}"
        if self._checkpoint is not None and self._checkpoint.position is not None:
            message += f". {self._checkpoint.path} still holds {self._checkpoint.position}"
        raise ValueError(message)


def _has_batch_hook(callback: Callback) -> bool:
    return getattr(callback.on_batch_end, "__func__", None) is not Callback.on_batch_end


def _is_stop(callback: Callback, answer: Any) -> bool:
    is_truth = getattr(answer, "shape", None) == () and answer.dtype == tensor.bool
    if not (is_truth or isinstance(answer, bool | None)):
        raise TypeError(
            f"fit: {type(callback).__name__}.on_epoch_end must return True to stop, or False or "
            f"None, not a {type(answer).__name__}"
        )
    return bool(answer)


def _finite(values: Tensor) -> bool:
    if not values._is_float or not values.size:
        return True
    return bool(tensor.all(tensor.isfinite(values.detach())))
