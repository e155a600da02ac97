"""Training data whose class covariances are singular."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from support.containers import NAMES
from support.entry_points import FIT_FUNCTIONS
from support.references import FIXED_METHODS, get_method_options

import gqda


def project_to_subspace(X, y):
    X = X.copy()
    X[y == 0, 1] = 3 * X[y == 0, 0]
    return X


# Each value: a function of (X, y) that makes X degenerate, and the error of a fixed rule
DEGENERATE_CASES = {
    "subspace": (project_to_subspace, r"class 0.*column 1 is a linear combination of column 0"),
    "sum": (lambda X, y: np.c_[X, X[:, 0] + X[:, 1]], r"class 0.*column 3 .* of columns 0, 1\b"),
    "float32 sum": (
        lambda X, y: (lambda X32: np.c_[X32, X32[:, 0] + X32[:, 1]])((1e6 * X).astype(np.float32)),
        r"class 0.*column 3 is a linear",
    ),
    "rare indicator": (
        lambda X, y: np.c_[X, np.arange(len(y)) % 200 >= 195],
        "class 0.*in column 3",
    ),
    "constant": (lambda X, y: np.c_[X, np.full(len(y), 0.1)], "class 0.*constant in column 3"),
    "constant within": (lambda X, y: np.c_[X, y], "class 0.*constant in column 3"),
}


@pytest.fixture
def held_out():
    y = np.tile(np.repeat([0, 1], 100), 25)
    return np.random.default_rng(1).normal(1.5 * y, 1 + y, (3, len(y))).T, y


@pytest.mark.parametrize("kind", DEGENERATE_CASES)
@pytest.mark.parametrize("method", FIXED_METHODS)
def test_fixed_rule_raises_on_singular_covariance(interface, method, clean_data, kind):
    transform, message = DEGENERATE_CASES[kind]
    # The subgroup method detects linear dependence only within one group of features.
    keywords = (
        {"screen_size": 4} if method == "subgroup" and "sum" in kind else get_method_options(method)
    )
    with pytest.raises(gqda.SingularCovarianceError, match=f'{message}.*method="auto"') as raised:
        FIT_FUNCTIONS[interface](transform(*clean_data), clean_data[1], method, **keywords)
    assert isinstance(raised.value, np.linalg.LinAlgError)
    assert isinstance(raised.value, ValueError)


@pytest.mark.parametrize("method", FIXED_METHODS)
def test_singular_error_names_class_column_and_row_count(fit, clean_data):
    X, y = clean_data
    with pytest.raises(gqda.SingularCovarianceError, match=r"class 'no'.*column 'b' is"):
        fit(pd.DataFrame(project_to_subspace(X, y), columns=NAMES), np.array(["no", "yes"])[y])
    for n_rows in (1, 2):
        with pytest.raises(
            gqda.SingularCovarianceError, match=rf"class 1.*too few rows \({n_rows}\)"
        ):
            fit(X[: 100 + n_rows], y[: 100 + n_rows])


@pytest.mark.parametrize("kind", DEGENERATE_CASES)
@pytest.mark.parametrize("method", ["auto"])
def test_auto_fits_degenerate_data(fit, clean_data, held_out, kind):
    transform = DEGENERATE_CASES[kind][0]
    Z, y_test = held_out
    error = np.mean(
        fit(transform(*clean_data), clean_data[1]).predict(transform(Z, y_test)) != y_test
    )
    baseline_error = np.mean(gqda.fit(*clean_data).predict(Z) != y_test)
    assert error <= {"subspace": 0.005, "constant within": 0}.get(kind, baseline_error + 0.01)


@pytest.mark.parametrize(("kind", "scale"), [("sum", 1), ("float32 sum", 1e6)])
def test_violated_linear_constraint_is_atypical(clean_data, held_out, kind, scale):
    transform = DEGENERATE_CASES[kind][0]
    model = gqda.fit(transform(*clean_data), clean_data[1])
    Z = transform(*held_out)
    assert np.median(model.typicality(Z).max(1)) > 0.3
    Z[:, 3] += 0.2 * scale
    assert model.squared_mahalanobis(Z).min() > 300
    assert model.typicality(Z).max() < 1e-4


def test_constant_column_is_ignored(clean_data, held_out):
    X, y = clean_data
    Z = held_out[0]
    model = gqda.fit(np.c_[np.zeros(200), X], y)
    shifted = np.c_[np.linspace(-1e9, 1e9, len(Z)), Z]
    assert_allclose(model.predict_proba(shifted), gqda.fit(X, y).predict_proba(Z), atol=1e-9)
    with pytest.raises(ValueError, match="column 0"):
        model.predict([np.nan, 0, 0, 0])
    assert_allclose(
        gqda.fit(np.ones((8, 2)), [0] * 2 + [1] * 6).predict_proba([5, 5]), [0.25, 0.75]
    )


@pytest.mark.parametrize("method", ["auto"])
@pytest.mark.parametrize("counts", [(10, 10), (50, 50, 1), (50, 50, 2), (50, 1), (2, 2), (1, 1)])
def test_auto_fits_small_classes(fit, rng, counts):
    means = 2 * rng.normal(size=(len(counts), 20))
    y = np.repeat(range(len(counts)), counts)
    y_test = np.arange(600) % len(counts)
    model = fit(means[y] + rng.normal(size=(len(y), 20)), y)
    is_correct = model.predict(means[y_test] + rng.normal(size=(600, 20))) == y_test
    assert np.bincount(y_test, is_correct).min() * len(counts) / 600 > (
        0.9 if sum(counts) > 4 else 0.6
    )


@pytest.mark.parametrize("method", ["auto"])
def test_duplicate_rows_do_not_change_probabilities(fit, compute_expected, clean_data):
    X, y = clean_data
    assert_allclose(
        fit(X.repeat(5, 0), y.repeat(5)).predict_proba(X), compute_expected(X, y), atol=1e-9
    )
