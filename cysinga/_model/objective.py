"""A model's loss and metrics: computing them for one batch, and adding batches up."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeGuard

import numpy as np
from numpy.typing import NDArray

from cysinga import tensor
from cysinga._distributed.process_group import ProcessGroup
from cysinga._engine.observer import running_as
from cysinga._engine.pytree import tree_map
from cysinga._model.sample_weights import Weighted, weighted_loss
from cysinga.data._preprocessing import Preprocessing
from cysinga.device import Device
from cysinga.loss._base import BuiltInCriterion, Sums
from cysinga.tensor import Tensor

Criterion = Callable[[Any, Any], Tensor | tuple[Tensor, Tensor]]
Means = list[Any]  # see Objective.compute
NamedSums = list[tuple[str, list[NDArray[Any]]]]
Metrics = Criterion | Sequence[Criterion] | Mapping[str, Criterion] | None

_RESERVED = ("epoch", "lr", "loss", "seconds")  # the other headings of a history


class Objective:
    """The loss and the named metrics."""

    _unwatched = ()
    mixed_precision: str | None = None  # of the outputs that training computes it from

    def __init__(self, loss: Criterion, metrics: Metrics) -> None:
        self.loss = _checked("the loss", loss)
        self.metrics: dict[str, Criterion] = {}
        self._alone = callable(metrics)
        if isinstance(metrics, Mapping):
            named = list(metrics.items())
        else:
            several = isinstance(metrics, list | tuple)
            listed: Any = metrics if several else [] if metrics is None else [metrics]
            named = [(_name_of(metric), metric) for metric in listed]
        for name, metric in named:
            _checked("a metric", metric)
            if name in self.metrics or name in _RESERVED or name.startswith("val_"):
                raise ValueError(
                    f"compile: the metric name {name!r} is taken; pass the metrics as a dict"
                )
            self.metrics[name] = metric

    def compute(self, outputs: Any, targets: Any, scaling: Preprocessing | None = None) -> Means:
        """The batch's means: the loss, with its history, and then each metric.

        If any of them has `Sums`, a dict of those by name comes last.
        """
        sums: dict[str, Sums] = {}
        targets, weights = targets if isinstance(targets, Weighted) else (targets, None)
        with running_as(self.loss):
            pair = (outputs, targets)
            scores, wanted = pair if scaling is None else map(scaling._for_loss, pair)
            if weights is None:
                mean = _batch_mean("loss", self.loss, sums, scores, wanted)
            else:
                mean, own = weighted_loss(self.loss, scores, wanted, weights)
                sums |= {"loss": own} if own else {}
        means: Means = [mean]
        if self.metrics:
            detached = tree_map(_detached, outputs, data=True)
            for name, metric in self.metrics.items():
                with running_as(metric):
                    means.append(_batch_mean(name, metric, sums, detached, targets))
        return [*means, sums] if sums else means

    def as_given(self, means: Means) -> Tensor | tuple[Tensor, ...] | None:
        """The metrics among `means`: one alone, several in a tuple, or None."""
        if not self.metrics:
            return None
        metrics: tuple[Tensor, ...] = tuple(means[1 : 1 + len(self.metrics)])
        return metrics[0] if self._alone else metrics

    def loss_weight(self, means: Means, samples: int) -> Tensor | int:
        """How much this batch's loss, and so its gradient, counts beside those of others."""
        sums: Sums = means[-1].get("loss", ()) if type(means[-1]) is dict else ()
        return sums[1] if sums else samples


class Totals:
    """Sums over batches, kept on the device until they are reported."""

    def __init__(self, objective: Objective) -> None:
        named = {"loss": objective.loss, **objective.metrics}
        self._criteria = {k: it if _gives_sums(it) else BuiltInCriterion for k, it in named.items()}
        # Means are added up by kind of batch, its size and the criteria that have sums instead, so
        # that each costs one addition and is weighted only at the end.
        self._of_means: dict[tuple[Any, ...], list[Tensor]] = {}
        self._batches: dict[tuple[Any, ...], int] = {}
        self._of_sums: dict[str, list[Tensor]] = {}

    def add(self, means: Means, samples: int) -> None:
        kind: tuple[Any, ...] = (samples,)
        if type(means[-1]) is dict:
            *means, own = means
            kind += tuple(own)
            for name, terms in own.items():
                totals = self._of_sums[name] = self._of_sums.get(name) or _zeros_like(terms)
                if totals[0].shape != terms[0].shape:
                    raise ValueError(
                        f"Model: {name} needs outputs of one shape, but a sample has "
                        f"{totals[0].shape} in one batch and {terms[0].shape} in another"
                    )
                self._criteria[name]._accumulate(totals, terms)
        if kind not in self._batches:
            self._of_means[kind], self._batches[kind] = _zeros_like(means), 0
        BuiltInCriterion._accumulate(self._of_means[kind], means)
        self._batches[kind] += 1

    def state_dict(self) -> dict[str, Any]:
        """As plain data, which loses no bit."""
        means = self._of_means.items()
        return {
            "means": [[kind, self._batches[kind], [x.item() for x in it]] for kind, it in means],
            "sums": {name: [x.tolist() for x in it] for name, it in self._of_sums.items()},
        }

    def add_state(self, state: Mapping[str, Any], device: Device) -> None:
        def add(totals: dict[Any, list[Tensor]], key: Any, values: list[Any]) -> None:
            terms = [tensor.from_numpy(np.asarray(value, np.float64), device) for value in values]
            criterion = self._criteria.get(key, BuiltInCriterion)
            criterion._accumulate(totals.setdefault(key, _zeros_like(terms)), terms)

        for kind, batches, values in state["means"]:
            add(self._of_means, tuple(kind), values)
            self._batches[tuple(kind)] = self._batches.get(tuple(kind), 0) + batches
        for name, values in state["sums"].items():
            add(self._of_sums, name, values)

    def sums(self) -> NamedSums:
        """The totals, on the host. Those of several processes are combined by joining the lists."""
        found = [(name, [*map(tensor.to_numpy, sums)]) for name, sums in self._of_sums.items()]
        for kind, totals in self._of_means.items():
            size, *with_sums = kind
            samples = np.array(float(size * self._batches[kind]))
            for name, total in zip(self._criteria, totals, strict=True):
                if name not in with_sums:
                    found.append((name, [tensor.to_numpy(total) * size, samples]))
        return found

    def global_means(self, group: ProcessGroup | None) -> dict[str, float]:
        """Each criterion's value over all the batches that were added, on any rank."""
        by_rank = [self.sums()] if group is None else group.all_gather("the metrics", self.sums())
        return self.means([entry for sums in by_rank for entry in sums])

    def means(self, sums: NamedSums) -> dict[str, float]:
        if not sums:
            raise ValueError("Model: there are no samples")
        values = {}
        for name, criterion in self._criteria.items():
            totals, *parts = ([*map(tensor.from_numpy, it)] for key, it in sums if key == name)
            for terms in parts:
                criterion._accumulate(totals, terms)
            values[name] = criterion._from_sums(*totals).item()
        return values


def _zeros_like(terms: Sequence[Tensor]) -> list[Tensor]:
    return [tensor.zeros_like(term, tensor.float64) for term in terms]


def _gives_sums(criterion: object) -> TypeGuard[BuiltInCriterion]:
    """A subclass of the user's that has its own ``__call__`` is called like any function."""
    return (
        isinstance(criterion, BuiltInCriterion)
        and type(criterion).__call__ is BuiltInCriterion.__call__
    )


def _batch_mean(
    name: str, criterion: Criterion, sums: dict[str, Sums], outputs: Any, targets: Any
) -> Tensor:
    """The batch's mean. What else the totals need goes into `sums`."""
    title = "the loss" if name == "loss" else name
    if _gives_sums(criterion):
        value, own = criterion._with_sums(outputs, targets)
        if own:
            sums[name] = own
        return _mean(title, value)
    result = criterion(outputs, targets)
    if not isinstance(result, tuple):
        return _mean(title, result)
    if len(result) != 2 or not all(isinstance(x, Tensor) and x.ndim == 0 for x in result):
        raise TypeError(f"Model: a tuple from {title} must be (mean, weight), two 0-d Tensors")
    weight = result[1].detach().as_type(tensor.float64)
    sums[name] = tensor.where(weight == 0, 0, result[0].detach() * weight), weight
    return result[0]


def _checked(role: str, criterion: Criterion) -> Criterion:
    if isinstance(criterion, type):
        raise TypeError(f"compile: {role} is a class; write {criterion.__name__}()")
    if not callable(criterion):
        raise TypeError(
            f"compile: {role} must take (outputs, targets), unlike {criterion!r}; see cysinga.loss "
            "and cysinga.metric"
        )
    return criterion


def _name_of(metric: Criterion) -> str:
    return getattr(metric, "name", None) or getattr(metric, "__name__", type(metric).__name__)


def _detached(output: Any) -> Any:
    return output.detach() if isinstance(output, Tensor) else output


def _mean(name: str, value: Tensor) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"Model: {name} must give a Tensor, not a {type(value).__name__}")
    if value.ndim > 1:  # most likely (batch, 1) broadcast against (batch,)
        raise ValueError(
            f"Model: {name} must give the batch's mean or one value per sample, "
            f"not shape {value.shape}"
        )
    return tensor.mean(value) if value.ndim else value
