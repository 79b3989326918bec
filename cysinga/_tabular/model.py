"""An ensemble of small nets that are trained at once, and stop by cross-validation."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cysinga import callback, layer, loss, metric, opt, tensor
from cysinga._core import host_device
from cysinga._model import FeedForwardNet, History, Model
from cysinga._model.sample_weights import Weighted, with_mean_of_1
from cysinga._model.state import TrainState
from cysinga._tabular.layers import _ColumnEmbedding, _EnsembleLinear
from cysinga.data import Columns, Dataset
from cysinga.data._preprocessing import Preprocessing
from cysinga.data._samples import Samples
from cysinga.layer._composed import composed
from cysinga.tensor import Tensor

LR, WEIGHT_DECAY = 4e-3, 0.3
MEMBERS, HIDDEN, DROPOUT = 8, (256, 256), 0.1
MONITORED = "out_of_fold_loss"
_BINS = 96
_INPUTS, _WIDEST = 400, 8  # of the first dense layer, and of one column's vector
_MOST_MERGED = 8
_SCORED_ROWS = 8192
_LEAST_PER_FOLD = 2
_PATIENCE, _AVERAGED = (6, 120), (2, 30)  # epochs, and at least so many steps


def default_length(rows: int) -> tuple[int, int]:
    """The most epochs, and the batch size."""
    batch_size = min(max(2 ** round(math.log2(2 * math.sqrt(rows))), 16), 1024)
    return min(max(1_200_000 // rows, 10), 150), batch_size


class _ByMember(Weighted):
    """Its weights are (samples, members)."""


@composed
class Tabular(Model):
    """What `zoo.tabular` gives. Its output is the mean of its members'.

    In `fit`, each member leaves out another fold of the rows. The loss on those is the history's
    `out_of_fold_loss`. Training stops when that no longer falls, and keeps the best epoch's moving
    average of the weights. So every row is learnt from, and `validation` is only reported.
    """

    body: Any
    head: Any

    def forward(self, x: Tensor) -> Any:
        return self.head(self.body(x).mean(0))

    def fit(self, x: Any, y: Any = None, **options: Any) -> History:
        """As `Model.fit`. By default, the most `epochs` and the `batch_size` suit the rows."""
        defaults: dict[str, Any] = {}
        if shape := getattr(x, "shape", (len(x),) if isinstance(x, list) and y is not None else ()):
            defaults["epochs"], defaults["batch_size"] = default_length(max(shape[0], 1))
        return super().fit(x, y, **defaults | options)

    def _in_target_units(self, outputs: Any) -> Any:
        is_far = self.preprocessing is not None and self.preprocessing._has_far_targets
        return super()._in_target_units(outputs.as_type(tensor.float64) if is_far else outputs)

    def _before_fit(self, state: TrainState) -> None:
        if not isinstance(state.training, Samples):
            return
        x, y = state.training.whole(host_device())
        y, weights = y if isinstance(y, Weighted) else (y, None)
        x, y, weights = merged(np.asarray(x), np.asarray(y), weights)
        members, weights = self.body[0].members, with_mean_of_1(weights)[:, None].astype(np.float32)
        if members == 1 or len(x) < _LEAST_PER_FOLD * members:
            state.training = Samples("fit", x, Weighted(y, weights[:, 0]))
            return
        # The rows are sorted by target, so the folds are stratified.
        is_held = np.arange(len(x))[:, None] % members == np.arange(members)
        state.training = Samples(
            "fit", x, _ByMember(y, weights * ~is_held * (members / (members - 1)))
        )
        some = np.sort(np.random.RandomState(0).permutation(len(x))[:_SCORED_ROWS])
        held = Samples("fit", x[some], _ByMember(y[some], (weights * is_held * members)[some]))
        steps = state.training.batch_count(state.batch_size)
        patience, averaged = (
            max(epochs * steps, least) for epochs, least in (_PATIENCE, _AVERAGED)
        )
        average = callback.EMA(1 - 1 / averaged, debias=True)
        state.callbacks[:0] = [average, _OutOfFold(held, math.ceil(patience / steps))]

    def _outputs_for_loss(self, x: Any, y: Any) -> tuple[Any, Any]:
        """In training, each member has a loss of its own."""
        if not (self.training or isinstance(y, _ByMember)):
            return super()._outputs_for_loss(x, y)
        hidden = self.body(x if self.preprocessing is None else self.preprocessing(x))

        def for_each(rows: Tensor) -> Tensor:
            return tensor.broadcast_to(rows, (len(hidden), *rows.shape)).flatten(0, 1)

        if isinstance(y, _ByMember):
            y = Weighted(for_each(y.targets), y.weights.T.flatten())
        else:
            y = Weighted(*map(for_each, y)) if isinstance(y, Weighted) else for_each(y)
        return self._in_target_units(self.head(hidden.flatten(0, 1))), y


class _OutOfFold(callback.KeepBest):
    def __init__(self, held: Samples, patience: int) -> None:
        super().__init__(MONITORED, mode="min")
        self._held, self._patience = held, patience

    def on_epoch_end(self, model: Model, history: History) -> Any:
        history[-1][MONITORED] = model._evaluate(self._held, 512)["loss"]
        super().on_epoch_end(model, history)
        return history[-1]["epoch"] - (self.best_epoch or 0) >= self._patience


def merged(x: NDArray[Any], y: NDArray[Any], weights: Any) -> tuple[Any, Any, Any]:
    """The rows in order, without those of no weight, and with a few equal ones as one.

    Copies in other folds would hide overfitting. Many copies stay in several folds, or a member
    would never see what may be a large part of the table.
    """
    weights = np.ones(len(x)) if weights is None else np.asarray(weights, np.float64)
    keys = np.column_stack([y.reshape(len(y), -1), x.reshape(len(x), -1)]).astype(">f8")
    keys = np.ascontiguousarray(keys).view(f"V{keys[0].nbytes}")[:, 0]
    order = np.argsort(keys, kind="stable")
    order = order[weights[order] > 0]
    keys, places = keys[order], np.arange(len(order))
    firsts = np.maximum.accumulate(np.where(np.r_[True, keys[1:] != keys[:-1]], places, 0))
    starts = np.flatnonzero((places - firsts) % _MOST_MERGED == 0)
    return x[order[starts]], y[order[starts]], np.add.reduceat(weights[order], starts)


def robust_preprocessing(learnt: Preprocessing, x: NDArray[Any]) -> Preprocessing:
    """It centres each number on its median, and scales it by its interquartile range."""
    known = learnt.categories if isinstance(learnt, Columns) else [None] * x.shape[1]
    mean, scale = np.zeros(x.shape[1]), np.ones(x.shape[1])
    for place in (place for place, it in enumerate(known) if it is None):
        values = x[:, place][np.isfinite(x[:, place])].astype(np.float64)
        if not values.size or values.min() == values.max():
            mean[place], scale[place] = values[:1].sum(), 0
            continue
        low, mean[place], high = np.quantile(values, [0.25, 0.5, 0.75])
        # Where most values are the same, the quartiles say nothing of the others.
        others = np.abs(values - mean[place])
        scale[place] = 1 / max(high - low, np.median(others[others > 0]))
    changes = {"one_hot": False} if isinstance(learnt, Columns) else {}
    return learnt.replace(mean=mean, scale=scale, **changes)


def tabular(
    dataset: Dataset,
    *,
    members: int = MEMBERS,
    hidden: Sequence[int] = HIDDEN,
    dropout: float = DROPOUT,
) -> Tabular:
    """A model for this table that needs no tuning. It is compiled, and has its preprocessing.

    Numbers are scaled by their quartiles, and embedded by piecewise-linear functions. Categories
    are embedded too, and a missing value has a vector of its own.

    Args:
        dataset: Its training part sets the sizes, the scaling and the bins.
        members: How many nets the ensemble has, and how many folds the rows are cut into.
        hidden: The sizes of each member's dense layers.
        dropout: The probability of dropping each of their activations in training.

    Example:
        >>> x = np.random.default_rng(0).normal(size=(200, 3))
        >>> rows = data.Dataset(train=(x, (x[:, 0] > 0) * 1), class_names=["low", "high"])
        >>> net = zoo.tabular(rows, hidden=[16])
        >>> _ = net.fit(*rows.train, verbose=False)
        >>> net.predict(np.array([[-2.0, 0, 0], [2.0, 0, 0]])).argmax(1).tolist()
        [0, 1]
    """
    if not isinstance(dataset, Dataset):
        raise TypeError(
            f"tabular: expected a Dataset, such as data.load gives, not a {type(dataset).__name__}"
        )
    if not isinstance(hidden, Sequence):
        raise TypeError(f"tabular: hidden must be a list of sizes, not {hidden!r}")
    x, y = map(np.asarray, dataset.train)
    if x.ndim != 2 or y.ndim != (1 if dataset.class_names else 2):
        raise ValueError(
            "tabular: it takes rows of values, each with a class or a row of numbers, not "
            f"{x.shape} and {y.shape}"
        )
    preprocessing = robust_preprocessing(dataset.preprocessing, x)
    outputs = len(dataset.class_names) if dataset.class_names else y.shape[1]
    net = untrained(preprocessing, x, outputs, members, hidden, dropout)
    net.class_names = dataset.class_names
    optimizer = opt.AdamW(lr=LR, weight_decay=WEIGHT_DECAY)
    if dataset.class_names:
        return net.compile(optimizer, loss.SoftmaxCrossEntropy(), metric.Accuracy())
    return net.compile(optimizer, loss.MSE(), metric.R2())


def untrained(
    preprocessing: Preprocessing,
    x: NDArray[Any],
    outputs: int,
    members: int = MEMBERS,
    hidden: Sequence[int] = HIDDEN,
    dropout: float = DROPOUT,
) -> Tabular:
    inputs = np.asarray(preprocessing(tensor.from_numpy(x)))
    known = getattr(preprocessing, "categories", ())
    categories = [len(it or ()) for it in known] + [0] * (inputs.shape[1] - len(known))
    width = min(max(_INPUTS // len(categories), 2), _WIDEST)
    embedding = _ColumnEmbedding(members, categories, width, _BINS)
    embedding.place_bins(inputs)
    body, size = FeedForwardNet([embedding]), width * len(categories)
    for units in hidden:
        body.add(_EnsembleLinear(members, size, units)).add(layer.ReLU()).add(
            layer.Dropout(dropout)
        )
        size = units
    net = Tabular(body=body, head=layer.Linear(size, outputs))
    net.preprocessing = preprocessing
    return net
