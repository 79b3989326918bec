import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cysinga as cs
from cysinga import data, tensor

pytest.importorskip("sklearn")

from sklearn.datasets import load_breast_cancer, make_friedman1
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from cysinga.sklearn import Classifier, Regressor

SMALL = {"hidden": (32,), "random_state": 0}


@parametrize_with_checks(
    [Classifier(hidden=(32,), max_epochs=30), Regressor(hidden=(32,), max_epochs=30)]
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_the_defaults_beat_boosted_trees_on_a_smooth_function():
    X, y = make_friedman1(1500, noise=0.5, random_state=0)
    scores = [
        it(random_state=0).fit(X[:1000], y[:1000]).score(X[1000:], y[1000:])
        for it in (Regressor, HistGradientBoostingRegressor)
    ]
    assert scores[0] > scores[1] > 0.85


def test_text_dates_and_gaps_are_learnt_from(shop):
    X, y = shop.drop(columns=["sales", "level"]), shop.sales
    sales = Regressor(random_state=0).fit(X[:300], y[:300])
    assert sales.score(X[300:], y[300:]) > 0.9
    assert list(sales.feature_names_in_) == list(X.columns)
    again = pickle.loads(pickle.dumps(sales))
    assert_array_equal(again.predict(shop[shop.columns[::-1]]), sales.predict(X))
    with pytest.raises(ValueError, match="no column 'town'"):
        sales.predict(X.drop(columns="town"))
    with pytest.raises(ValueError, match="needs a DataFrame"):
        sales.predict(np.zeros((1, 6)))


def test_pandas_and_polars_give_one_model(shop):
    pl, X = pytest.importorskip("polars"), shop.drop(columns=["sales", "level"])
    pairs = (X, shop.level), (pl.from_pandas(X), pl.from_pandas(shop.level))
    assert_array_equal(
        *(Classifier(**SMALL, max_epochs=3).fit(*it).predict_proba(X) for it in pairs)
    )


@pytest.mark.parametrize("backend", ["loky", "threading"])
def test_cross_validation_in_parallel(backend):
    from joblib import parallel_config

    X, y = load_breast_cancer(return_X_y=True)
    steps = make_pipeline(StandardScaler(), Classifier(**SMALL, max_epochs=8))
    expected = cross_val_score(steps, X, y, cv=2, scoring="neg_log_loss")
    with parallel_config(backend):
        assert_allclose(
            cross_val_score(steps, X, y, cv=2, scoring="neg_log_loss", n_jobs=2), expected, 1e-3
        )
    assert expected.min() > -0.2


def test_a_rare_class_is_warned_of_and_found_with_weights(rng):
    X = rng.normal(size=(1000, 2))
    y = np.where(rng.random(1000) < 0.06 * (X[:, 0] > 0.5), "fraud", "fine")
    with pytest.warns(data.DataWarning, match='never predicts .fraud.*class_weight="balanced"'):
        Classifier(**SMALL).fit(X, y)
    for weights in ("balanced", {"fraud": 60}):
        found = Classifier(**SMALL, class_weight=weights).fit(X, y).predict(X)
        assert (found[y == "fraud"] == "fraud").mean() > 0.6
    with pytest.raises(ValueError, match="Fraud"):
        Classifier(class_weight={"Fraud": 2}).fit(X, y)


def test_a_table_of_few_different_rows(rng):
    X = rng.integers(0, 2, (2000, 2))
    chances = np.array([[0.1, 0.8], [0.6, 0.3]])
    y = rng.random(2000) < chances[X[:, 0], X[:, 1]]
    found = Classifier(random_state=0).fit(X, y).predict_proba([[0, 0], [0, 1], [1, 0], [1, 1]])
    assert_allclose(found[:, 1], chances.ravel(), atol=0.07)


def test_outliers_and_large_offsets(rng):
    signal = rng.normal(size=300)
    X = np.column_stack([1.7e9 + signal, np.where(np.arange(300) % 100, rng.random(300), 1e300)])
    y = 5e9 + 3 * signal
    fitted = Regressor(**SMALL).fit(X, y)
    assert fitted.score(X, y) > 0.95
    assert_allclose(fitted.model_.predict(X)[:, 0], fitted.predict(X), 0, 1e-3)


def test_fitting_leaves_the_programs_random_numbers(rng):
    expected = tensor.rand(3).tolist()
    cs.seed(0)
    with cs.autograd.no_grad():
        Regressor(**SMALL, max_epochs=1).fit(rng.random((30, 2)), rng.random(30))
    assert tensor.rand(3).tolist() == expected
