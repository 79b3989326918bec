"""How good a model's answers are: for each class, and beside a guess that ignores the inputs."""

import html
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cysinga import metric, tensor
from cysinga._model.scores import probabilities
from cysinga._utils.tables import html_table, text_table
from cysinga.data._paths import listed

_MOST_SHOWN = 20


@dataclass(frozen=True, repr=False)
class Report:
    """What `Model.report` gives. It prints as a table.

    Attributes:
        scores: `accuracy`, `macro_f1` and `roc_auc`, or for numbers `mae`, `rmse` and `r2`. The AUC
            is the mean over the classes, each against the rest.
        baseline: The same for always guessing the commonest class of these targets, or their mean.
        classes: For each class by name, its `precision`, `recall`, `f1`, `roc_auc`, `support` (its
            samples) and `predicted` (how often it is the answer). What is undefined is NaN.

    Example:
        >>> net = cs.FeedForwardNet([layer.Identity()]).compile(None, loss.SoftmaxCrossEntropy())
        >>> report = net.report(np.float32([[2, 0], [2, 1], [0, 1], [1, 0]]), [0, 0, 1, 1])
        >>> report.scores["accuracy"], report.baseline["accuracy"], report.classes["1"]["recall"]
        (0.75, 0.5, 0.5)
    """

    scores: dict[str, float]
    baseline: dict[str, float]
    classes: dict[str, dict[str, float]] = field(default_factory=dict)

    def __repr__(self) -> str:
        tables, note = self._tables()
        return "\n\n".join(text_table(rows, range(1, len(rows[0]))) for rows in tables) + note

    def _repr_html_(self) -> str:
        tables, note = self._tables()
        return "".join(map(html_table, tables)) + html.escape(note)

    def _tables(self) -> tuple[list[list[list[str]]], str]:
        guess = "commonest class" if self.classes else "mean"
        overall = [["", "model", f"always the {guess}"]]
        overall += [
            [name, _shown(it), _shown(self.baseline[name])] for name, it in self.scores.items()
        ]
        if not self.classes:
            return [overall], ""
        names = [name for name, it in self.classes.items() if it["support"] or it["predicted"]]
        note = ""
        if len(names) > _MOST_SHOWN:
            note = f"\n(the {_MOST_SHOWN} of {len(names):,} classes with the lowest F1)"
            names = sorted(names, key=lambda name: self.classes[name]["f1"])[:_MOST_SHOWN]
        rows = [[name, *map(_shown, self.classes[name].values())] for name in names]
        return [overall, [["class", *self.classes[names[0]]], *rows]], note

    def _warning(self, remedy: str) -> str | None:
        missed = [name for name, it in self.classes.items() if it["support"] and not it["recall"]]
        never = [name for name in missed if not self.classes[name]["predicted"]]
        if not missed:
            return None
        fault = f"never predicts {listed(never)}" if never else "finds none of their samples"
        return (
            f"whatever the accuracy, the recall is 0 for {listed(missed)}: the model {fault}. "
            f"If a class is rare, train with {remedy}"
        )


def _shown(value: float) -> str:
    if isinstance(value, int):
        return f"{value:,}"
    return (
        "-"
        if np.isnan(value)
        else f"{value:.4f}"
        if value == 0 or 0.01 <= abs(value) < 1000
        else f"{value:.6g}"
    )


def report_on(model: Any, outputs: Any, targets: NDArray[Any]) -> Report:
    if not isinstance(outputs, np.ndarray) or (model._classifies() and outputs.ndim != 2):
        raise ValueError("report: the model must give one row of outputs for each sample")
    if not model._classifies():
        return of_numbers(outputs, targets)
    if targets.dtype.kind in "OUT" and model.class_names:
        places = {name: label for label, name in enumerate(model.class_names)}
        targets = np.array([places.get(name, -1) for name in targets.tolist()])
    if targets.shape == outputs.shape:
        is_one_hot = outputs.shape[1] > 1 and np.allclose(targets.sum(1), 1)
        targets = targets.argmax(1) if is_one_hot else np.squeeze(targets)
    return of_classes(probabilities(outputs, model), targets, model.class_names)


def of_numbers(outputs: NDArray[Any], targets: NDArray[Any]) -> Report:
    def scores(answers: NDArray[Any]) -> dict[str, float]:
        pair = [
            tensor.from_numpy(np.broadcast_to(it, outputs.shape).astype(np.float64))
            for it in (answers, targets)
        ]
        return {
            each.name: each(*pair).item() for each in (metric.MAE(), metric.RMSE(), metric.R2())
        }

    if targets.size != outputs.size:
        raise ValueError(
            f"report: outputs of shape {outputs.shape} do not match targets of shape "
            f"{targets.shape}"
        )
    targets = targets.reshape(outputs.shape)
    return Report(scores(outputs), scores(targets.mean(0, np.float64)))


def of_classes(probs: NDArray[Any], labels: NDArray[Any], names: Sequence[str] | None) -> Report:
    """`probs` is (samples, classes)."""
    count = probs.shape[1]
    if labels.shape != probs.shape[:1] or not np.isin(labels, range(count)).all():
        raise ValueError(f"report: each sample needs one label from 0 to {count - 1}")
    labels = labels.astype(np.int64)
    columns = _by_class(probs.argmax(1), labels, count)
    columns["roc_auc"] = np.array([_roc_auc(probs[:, it], labels == it) for it in range(count)])
    guessed = _by_class(np.full_like(labels, columns["support"].argmax()), labels, count)
    guessed["roc_auc"] = np.where(np.isnan(columns["roc_auc"]), np.nan, 0.5)
    order = "precision", "recall", "f1", "roc_auc", "support", "predicted"
    classes = {
        str(name): {key: columns[key][label].item() for key in order}
        for label, name in enumerate(names if names and len(names) == count else range(count))
    }
    return Report(_overall(columns), _overall(guessed), classes)


def _by_class(answers: NDArray[Any], labels: NDArray[Any], count: int) -> dict[str, NDArray[Any]]:
    hits, support, predicted = (
        np.bincount(it, minlength=count) for it in (labels[answers == labels], labels, answers)
    )
    with np.errstate(invalid="ignore"):
        ratios = {
            "precision": hits / predicted,
            "recall": hits / support,
            "f1": 2 * hits / (support + predicted),
        }
    return ratios | {"hits": hits, "support": support, "predicted": predicted}


def _overall(columns: dict[str, NDArray[Any]]) -> dict[str, float]:
    def mean(values: NDArray[Any]) -> float:
        return np.nan if np.isnan(values).all() else float(np.nanmean(values))

    accuracy = float(columns["hits"].sum() / columns["support"].sum())
    return {
        "accuracy": accuracy,
        "macro_f1": mean(columns["f1"]),
        "roc_auc": mean(columns["roc_auc"]),
    }


def _roc_auc(scores: NDArray[Any], is_positive: NDArray[np.bool_]) -> float:
    """The chance that a positive sample outscores a negative one. A tie counts half."""
    positives, negatives = scores[is_positive], np.sort(scores[~is_positive])
    if not (positives.size and negatives.size):
        return np.nan
    below = np.searchsorted(negatives, positives) + np.searchsorted(negatives, positives, "right")
    return float(below.mean() / (2 * negatives.size))
