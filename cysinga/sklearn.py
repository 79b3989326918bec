"""The model for tables as scikit-learn estimators. They need the extra ``sklearn``."""

import contextlib
import dataclasses
import os
import threading
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from cysinga._backends.settings import set_default_threads
from cysinga._core import host_device
from cysinga._engine.function import enable_grad
from cysinga._model.frames import target_name
from cysinga._model.report import of_classes
from cysinga._model.sample_weights import ClassWeight, checked_weights, weights_of_classes
from cysinga._model.scores import probabilities
from cysinga._ops import random
from cysinga._tabular.model import DROPOUT, HIDDEN, MEMBERS, default_length, merged, tabular
from cysinga._utils.extras import imported
from cysinga.data._frames import frame_table, is_frame
from cysinga.data._paths import warn
from cysinga.data._table import dataset_of_inputs, dataset_of_numbers, rows_of

imported("sklearn", "sklearn")

from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin  # noqa: E402
from sklearn.utils import check_array, check_consistent_length, check_random_state  # noqa: E402
from sklearn.utils.multiclass import check_classification_targets  # noqa: E402
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data  # noqa: E402

__all__ = ["Classifier", "Regressor"]

_BATCH = 128
_CHECKED_ROWS = 20_000
_fitting = threading.Lock()  # there is one generator for the process


@contextlib.contextmanager
def _seeded(random_state: Any) -> Iterator[None]:
    """The program's own stream of random numbers goes on afterwards as it would have."""
    seed = int(check_random_state(random_state).randint(2**31 - 1))
    with _fitting, enable_grad():
        state = random.random_state(host_device())
        before = state.clone()
        state[0], state[1] = seed, 0
        try:
            yield
        finally:
            state[...] = before


class _Estimator(BaseEstimator):  # type: ignore[misc]
    def __init__(
        self,
        *,
        members: int = MEMBERS,
        hidden: Sequence[int] = HIDDEN,
        dropout: float = DROPOUT,
        max_epochs: int | None = None,
        random_state: Any = None,
        verbose: bool = False,
    ) -> None:
        self.members, self.hidden, self.dropout = members, hidden, dropout
        self.max_epochs, self.random_state, self.verbose = max_epochs, random_state, verbose

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def _array(self, X: Any, *, reset: bool) -> NDArray[np.float64]:
        rows: NDArray[np.float64] = validate_data(
            self, X, reset=reset, dtype=np.float64, ensure_all_finite="allow-nan"
        )
        return rows

    def _weights(self, X: Any, y: Any, sample_weight: Any) -> NDArray[np.float64]:
        check_consistent_length(X, y)
        if sample_weight is None:
            return np.ones(len(y))
        return checked_weights("fit", "sample_weight", sample_weight, (len(y),))

    def _fit(
        self,
        X: Any,
        y: NDArray[Any],
        weights: NDArray[Any],
        names: list[str] | None,
        target: object,
    ) -> Any:
        """Returns the rows, as the model takes them."""
        self.__dict__.pop("model_", None)  # so that a failure leaves it unfitted
        if (limit := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() and int(limit):
            set_default_threads(int(limit))  # as joblib asks of its workers
        if is_frame(X):
            validate_data(self, X, skip_check_array=True)
            table = frame_table(X)
            found, self._table_names = (
                dataset_of_inputs(table, y, names, target_name(table, target)),
                list(table.columns),
            )
        else:
            self._table_names = []
            found = dataset_of_numbers(self._array(X, reset=True), y, names)
        x = found.train[0]
        # What is learnt beforehand must not tell weights from repeats either.
        distinct = dataclasses.replace(found, train=merged(x, y, weights)[:2])
        epochs, batch_size = default_length(len(distinct.train[0]))
        with _seeded(self.random_state):
            model = tabular(
                distinct, members=self.members, hidden=self.hidden, dropout=self.dropout
            )
            self.history_ = model.fit(
                x,
                y,
                sample_weight=weights,
                epochs=epochs if self.max_epochs is None else self.max_epochs,
                batch_size=batch_size,
                verbose=bool(self.verbose),
            )
        model.optimizer = None  # which is twice the size of the weights
        self.model_ = model.eval()
        return x

    def _outputs(self, X: Any) -> NDArray[Any]:
        check_is_fitted(self)
        columns: Any = self.model_.preprocessing
        if is_frame(X) and self._table_names:
            return self._outputs_of(rows_of(frame_table(X), columns))
        if not self._table_names:
            return self._outputs_of(self._array(X, reset=False))
        if any(columns.categories) or any(columns.formats):
            raise ValueError(
                f"{type(self).__name__}: it was fitted to a DataFrame with columns that are not "
                "numbers, so it needs a DataFrame"
            )
        places = [self._table_names.index(name) for name in columns.names]
        return self._outputs_of(self._array(X, reset=False)[:, places])

    def _outputs_of(self, rows: NDArray[Any]) -> NDArray[Any]:
        """In whole batches, so that a row's rounding does not depend on how many come with it."""
        padded = np.pad(rows, [(0, -len(rows) % _BATCH), (0, 0)])
        outputs: NDArray[Any] = self.model_.predict(padded, batch_size=_BATCH)[: len(rows)]
        return outputs


class Classifier(ClassifierMixin, _Estimator):  # type: ignore[misc]
    """`zoo.tabular` for classes. It needs no tuning, scaling or encoding.

    `X` is (samples, columns): an array of numbers, or a DataFrame that may also have text,
    categories and dates. Values may be missing. The columns of a DataFrame are found by name.

    Args:
        members: As in `zoo.tabular`, and so are `hidden` and `dropout`.
        max_epochs: By default it suits the number of rows. Training stops sooner if it can.
        class_weight: A dict by class, or "balanced" to have all the classes count alike.
        random_state: With an integer, the same data give the same model.
        verbose: Whether to print a line per epoch.

    Attributes:
        classes_: In the order of the columns of `predict_proba`.
        model_: The `zoo.Tabular`, which can be saved and exported.
        history_: The `History` of its training.

    Example:
        >>> from cysinga.sklearn import Classifier
        >>> X = np.linspace(-1, 1, 100).reshape(-1, 1)
        >>> signs = Classifier(random_state=0).fit(X, np.where(X[:, 0] > 0, "plus", "minus"))
        >>> signs.predict([[-0.5], [0.5]]).tolist()
        ['minus', 'plus']
    """

    def __init__(
        self,
        *,
        members: int = MEMBERS,
        hidden: Sequence[int] = HIDDEN,
        dropout: float = DROPOUT,
        max_epochs: int | None = None,
        class_weight: ClassWeight = None,
        random_state: Any = None,
        verbose: bool = False,
    ) -> None:
        super().__init__(
            members=members,
            hidden=hidden,
            dropout=dropout,
            max_epochs=max_epochs,
            random_state=random_state,
            verbose=verbose,
        )
        self.class_weight = class_weight

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """`y` has a class of any type for each sample."""
        name, y = getattr(y, "name", None), column_or_1d(_targets(self, y, None), warn=True)
        check_classification_targets(y)
        weights = self._weights(X, y, sample_weight)
        classes, labels = np.unique(y, return_inverse=True)
        counts = np.bincount(labels, weights)
        if np.count_nonzero(counts) < 2:
            raise ValueError(
                "Classifier: the samples have only one class, and it needs two or more"
            )
        if self.class_weight is not None:
            weights = (
                weights
                * weights_of_classes("Classifier", self._class_weight(classes), counts, None)[
                    labels
                ]
            )
        names = list(map(str, classes.tolist()))
        x, self.classes_ = self._fit(X, labels.astype(np.int64), weights, names, name), classes
        some = np.flatnonzero(weights > 0)[:: len(x) // _CHECKED_ROWS + 1]
        report = of_classes(self._outputs_of(x[some]), labels[some], names)
        if problem := report._warning('class_weight="balanced"'):
            warn(f"Classifier: on its training samples, {problem}")
        return self

    def _class_weight(self, classes: NDArray[Any]) -> Any:
        """By index. A fold may lack a class that the dict names."""
        if not isinstance(self.class_weight, dict):
            return self.class_weight
        found = {
            label: self.class_weight[it]
            for label, it in enumerate(classes.tolist())
            if it in self.class_weight
        }
        if len(found) < min(len(classes), len(self.class_weight)):
            raise ValueError(
                f"Classifier: class_weight names {list(self.class_weight)}, and the classes are "
                f"{classes.tolist()}"
            )
        return found

    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        """The probability of each class, as (samples, classes)."""
        return probabilities(self._outputs(X), self.model_)

    def predict(self, X: Any) -> Any:
        """The likeliest class of each sample."""
        labels = self._outputs(X).argmax(1)
        return self.classes_[labels]


class Regressor(RegressorMixin, _Estimator):  # type: ignore[misc]
    """`zoo.tabular` for one or several numbers, by their squared error. See `Classifier`.

    Example:
        >>> from cysinga.sklearn import Regressor
        >>> X = np.linspace(-1, 1, 200).reshape(-1, 1)
        >>> squares = Regressor(random_state=0).fit(X, 100 * X[:, 0] ** 2)
        >>> abs(squares.predict([[0.5]]).item() - 25) < 3
        True
    """

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """`y` is (samples,) or (samples, outputs), and `predict` gives the same form."""
        name, y = getattr(y, "name", None), _targets(self, y, np.float64)
        self._fit(X, y.reshape(len(y), -1), self._weights(X, y, sample_weight), None, name)
        self._target_shape = y.shape[1:]
        return self

    def predict(self, X: Any) -> NDArray[np.float64]:
        """The expected target of each sample."""
        return self._outputs(X).astype(np.float64).reshape(-1, *self._target_shape)


def _targets(estimator: _Estimator, y: Any, dtype: Any) -> Any:
    if y is None:
        raise ValueError(
            f"{type(estimator).__name__} requires y to be passed, but the target y is None"
        )
    return check_array(y, input_name="y", ensure_2d=False, dtype=dtype, estimator=estimator)
