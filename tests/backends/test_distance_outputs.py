"""The kernels for typicality, densities and costs, and the conversion of lists and dicts."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from support import references, rules

import gqda
from gqda._backends import output_specs
from gqda._rules import null_distributions


def make_unit_model(null_distribution, n_classes, p=1):
    """Return a model with `null_distribution` whose classes are all N(0, I) in `p` features."""
    model = gqda.Model.from_parameters(np.zeros((n_classes, p)), [np.eye(p)] * n_classes)
    return gqda.Model(model._parameters._replace(null_distribution=null_distribution))


def make_squared_distances(rng, p):
    """Return squared distances from 0 to 1e100, with many near `p`, the mean of χ²(p)."""
    near_mean = np.abs(p + 12 * np.sqrt(p) * rng.normal(size=1500))
    return np.r_[0, np.geomspace(1e-45, 1e100, 1000), np.geomspace(0.01, 3e4, 1500), near_mean]


@pytest.mark.parametrize("p", [1, 2, 3, 12, 77, 2000])
def test_chi_squared_typicality_matches_scipy_over_full_range(kernel, rng, p):
    Z = np.sqrt(make_squared_distances(rng, p))[:, None]
    actual = make_unit_model(null_distributions.ChiSquared(p), n_classes=1).typicality(Z)
    assert_allclose(actual, stats.chi2.sf(Z**2, p), rtol=1e-10, atol=1e-300)
    assert actual.max() == 1


@pytest.mark.parametrize("p", [1, 2, 5, 12, 50, 300])
def test_hotelling_typicality_matches_scipy_over_full_range(kernel, rng, p):
    n = p + np.array([0.05, 1, 2.5, 10, 1e3, 1e7, 10])  # the class sizes
    Z = np.sqrt(make_squared_distances(rng, p))[:, None]
    actual = make_unit_model(null_distributions.Hotelling(p, n), n_classes=len(n)).typicality(Z)
    expected = stats.f.sf(Z**2 * n * (n - p) / ((n * n - 1) * p), p, n - p)
    is_accurate = expected > 1e-250  # stats.f.sf underflows early
    assert_allclose(actual[is_accurate], expected[is_accurate], rtol=1e-8)
    assert (actual[~is_accurate] < 1e-240).all()


def test_typicality_falls_back_to_formula_above_max_tables(rng, monkeypatch):
    distribution = null_distributions.Hotelling(1, np.arange(3.0, 9))
    Z = rng.normal(size=(20, 1))
    tabulated = make_unit_model(distribution, n_classes=6).typicality(Z)
    monkeypatch.setattr(null_distributions, "_MAX_TABLES", 5)
    expected = distribution.compute_survival(Z**2)
    assert_array_equal(make_unit_model(distribution, n_classes=6).typicality(Z), expected)
    assert_allclose(tabulated, expected, rtol=1e-11)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-9), (np.float32, 2e-3)])
def test_empirical_typicality_matches_formula(kernel, rng, dtype, tolerance):
    distinct_knots = np.sort(rng.chisquare(5, 256))
    tied_knots = np.sort(np.r_[0, 0, 0, rng.integers(1, 5, 40), 3 + 1e-13, 1e30])
    single_knot = np.array([2.0])
    tables = [distinct_knots, tied_knots, single_knot, np.zeros(3)]
    distribution = null_distributions.Empirical(
        table_indices=np.array([0, 1, 2, 0, 3]),
        scales=np.array([1, 1, 3, 0.2, 1]),
        powers=np.array([1, 1, 0.5, 7, 1]),
        table_offsets=np.cumsum([0, *map(len, tables)]),
        knots=np.concatenate(tables),
        survivals=np.concatenate([np.linspace(1, 0, len(table) + 2)[1:-1] for table in tables]),
        tail_indices=np.array([4, 2, 0.5, 2]),
    )
    Z = np.sqrt(np.r_[0, np.geomspace(1e-9, 1e11, 2000), rng.chisquare(5, 2000)])[:, None]
    actual = make_unit_model(distribution, n_classes=5).astype(dtype).typicality(Z)
    expected = distribution.compute_survival(np.tile(Z**2, 5))
    assert_allclose(actual[1:], expected[1:], rtol=tolerance, atol=1e-30)
    assert_allclose(actual[0, :2], expected[0, :2], rtol=tolerance)


@pytest.mark.parametrize("output_name", ["squared_mahalanobis", "typicality", "log_density"])
@pytest.mark.parametrize("degrees_of_freedom", [None, 6.0])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-10), (np.float32, 1e-3)])
def test_distance_output_kernel_matches_formula(
    kernel, rng, output_name, degrees_of_freedom, dtype, tolerance
):
    rule = rules.make_gaussian(rng, "dense", 9, 4)[0]
    rule = rules.add_excluded_columns(rng, rule, range(2, 11), 15)
    adjusted_rule = rules.replace_adjustment(rule, degrees_of_freedom=degrees_of_freedom)
    model = rules.make_model(adjusted_rule).astype(dtype)
    method = getattr(model, output_name)
    Z = rng.normal(size=(130, 15)) / 3
    Z[::2, 0] = 0  # column 0 is the constant 0, which the odd rows violate
    actual = method(Z)
    apply_formula = model._predictor.make_formula_step(getattr(output_specs, output_name.upper()))
    expected = apply_formula(Z, rule.compute_squared_distances(np, Z))
    assert actual.dtype == dtype
    for n_rows in (1, 3, 4, 17, 130):
        rows = np.array(Z[:n_rows], order="CF"[n_rows % 2])
        assert_allclose(method(rows), expected[:n_rows], rtol=tolerance, atol=1e-30)
    Z[7, 1] = 1e200  # this dependent column's residual overflows, which must not raise
    assert method(Z)[7, 0] in (np.inf, 0, -np.inf)
    Z[9, 1] = np.nan
    with pytest.raises(ValueError, match="row 9, column 1"):
        method(Z)
    assert_array_equal(method(Z, nan_policy="omit")[10:], actual[10:])


def test_float32_typicality_matches_float64_with_dependent_column(rng):
    X = rng.normal(1e3, 100, size=(2000, 4))
    X = np.c_[X, X[:, 0] - 3 * X[:, 1]]
    y = X[:, 2] > 1e3
    model = gqda.fit(X, y)
    assert_allclose(model.astype(np.float32).typicality(X), model.typicality(X), atol=1e-3)


@pytest.mark.parametrize("n_classes", [2, 3, 4, 5, 8, 9, 17, 70])
def test_predict_minimizes_expected_cost_at_panel_boundaries(kernel, rng, n_classes):
    priors = np.append(0, np.ones(n_classes - 1)) if n_classes > 2 else None
    model = gqda.Model.from_parameters(*references.make_gaussians(rng, 7, n_classes), priors)
    costs = rng.exponential(size=(n_classes, n_classes))
    Z = rng.normal(size=(200, 7)) / 2
    costs[:, 0] /= 2  # class 0 has the lowest costs, but a prior of 0 must exclude it
    zero_prior_penalties = np.where(model.priors > 0, 0, np.inf)
    risks = model.predict_proba(Z) @ costs + zero_prior_penalties
    for n_rows in (1, 3, 9, 25, 49, 200):
        assert_array_equal(model.predict(Z[:n_rows], costs), risks[:n_rows].argmin(1))
    equivalent_costs = (costs.tolist(), np.asfortranarray(costs), costs * 1e300, costs * 1e-310)
    for cost_matrix in equivalent_costs:
        assert_array_equal(model.predict(Z, cost_matrix), risks.argmin(1))
    float32_labels = model.astype(np.float32).predict(Z, costs * 1e-100)
    assert_allclose(risks[np.arange(200), float32_labels], risks.min(1), rtol=1e-3)
    Z[::3, 2] = np.nan
    risks = model.predict_proba(Z, nan_policy="omit") @ costs + zero_prior_penalties
    assert_array_equal(model.predict(Z, costs, nan_policy="omit"), risks.argmin(1))


@pytest.fixture
def model(clean_data):
    """A model with the feature names a, b and c, and string labels."""
    X, y = clean_data
    return gqda.fit(pd.DataFrame(X, columns=["a", "b", "c"]), np.array(["x", "y"])[y])


def test_list_and_dict_input_matches_array_input(model):
    row = [0.5, -2, np.float64(1.25)]
    record = {"c": 1.25, "a": 0.5, "b": -2}
    for method in (model.predict, model.predict_proba, model.typicality):
        for container in (row, tuple(row), record):
            assert_array_equal(method(container), method(np.array(row)), strict=True)
            for n_rows in (1, 5, 20_000):
                expected = method(np.array([row] * n_rows))
                assert_array_equal(method([container] * n_rows), expected, strict=True)
    assert_array_equal(model.scores([True, 0, 1]), model.scores(np.array([1.0, 0, 1])))
    assert_array_equal(
        model.scores([1, None, 1], nan_policy="omit"),
        model.scores([1, np.nan, 1], nan_policy="omit"),
    )


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([1.0, 2.0], "2 features"),
        ([[1.0, 2.0, 3.0], [1.0, 2.0]], "rectangular"),
        ([[1.0, 2.0, 3.0], {"a": 1.0, "b": 2.0, "c": 3.0}], "Some rows of X have names"),
        ({"a": 1.0, "b": 2.0, "d": 3.0}, "missing: 'c'"),
        ({"a": 1.0, "b": 2.0, "c": 3.0, "d": 4.0}, "unexpected: 'd'"),
        ({"a": 1.0, "b": np.nan, "c": 3.0}, "row 0, column 'b'"),
        ([[0.0, 0.0, 0.0], [1.0, 2.0, np.inf]], "row 1, column 'c'"),
        ([1.0, 2.0, 10**400], "X"),
        ([1.0, 2.0, "many"], "X"),
    ],
)
def test_predict_rejects_invalid_lists_and_dicts(model, rows, message):
    with pytest.raises((ValueError, TypeError), match=message):
        model.predict(rows)
