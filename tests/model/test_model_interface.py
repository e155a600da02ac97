"""The behaviour of `Model` that is common to all fitting methods."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import references
from support.references import METHODS, get_method_options

import gqda

every_method = pytest.mark.parametrize("method", METHODS)


def fit_model(X, y, method, **options):
    """Return `gqda.fit` of `method`, with the `screen_size` that a screening method needs."""
    return gqda.fit(X, y, method, **options, **get_method_options(method))


@every_method
def test_with_priors_matches_refit(three_class_data, method):
    X, y = three_class_data
    model = fit_model(X, y, method)
    for priors in ([1, 2, 5], {2: 5, 0: 1, 1: 2}, "uniform"):
        refitted = fit_model(X, y, method, priors=priors)
        assert_array_equal(model.with_priors(priors).scores(X), refitted.scores(X))
    assert_allclose(model.with_priors({2: 5, 0: 1, 1: 2}).priors, np.array([1, 2, 5]) / 8)
    assert_array_equal(refitted.with_priors(None).scores(X), model.scores(X))


@every_method
@pytest.mark.parametrize("priors", [None, [0, 1, 3]])
def test_explain_terms_sum_to_scores(three_class_data, method, priors):
    X, y = three_class_data
    model = fit_model(X, y, method, priors=priors)
    terms = model.explain(X)
    total = terms.log_prior + terms.volume + terms.distance + terms.correction
    assert_allclose(total, model.scores(X), atol=1e-10)
    assert_allclose(model.explain(X[7]).distance, terms.distance[7])
    assert "195 more rows" in str(terms)
    assert f"{terms.volume[7, 1] + 0.0:.3f}" in str(terms[7])


def test_explain_terms_match_reference_for_plugin(three_class_data):
    X, y = three_class_data
    model = gqda.fit(X, y, "plugin")
    terms = model.explain(X)
    distances = references.compute_distances(X, model.means, model.covariances)
    assert_allclose(terms.distance, -distances / 2)
    assert_allclose(terms.volume[0], -np.linalg.slogdet(model.covariances)[1] / 2)
    assert not terms.correction.any()


@every_method
def test_predict_on_one_row_matches_batch(three_class_data, method):
    X, y = three_class_data
    model = fit_model(X, np.array(["a", "b", "c"])[y], method)
    for row in (X[3], X[3].tolist()):
        assert isinstance(model.predict(row), str)
        assert model.predict(row) == model.predict(X)[3]
        references.assert_close_with_dtype(model.predict_proba(row), model.predict_proba(X)[3])


@every_method
def test_predict_with_costs_minimizes_expected_cost(three_class_data, method):
    X, y = three_class_data
    model = fit_model(X, y, method)
    costs = [[0, 1, 1], [9, 0, 9], [1, 2, 0]]
    expected = (model.predict_proba(X) @ costs).argmin(1)
    assert_array_equal(model.predict(X, costs=costs), expected)
    assert (expected != model.predict(X)).any()
    assert model.predict(X[0], costs=costs) == expected[0]
    # A class with a prior of 0 is never predicted, even at a cost of 0.
    assert 1 not in model.with_priors([1, 0, 1]).predict(X, costs=[[1, 0, 1]] * 3)


@every_method
def test_model_attributes_are_read_only(three_class_data, method):
    original = fit_model(*three_class_data, method)
    for model in (original, copy.deepcopy(original)):
        names = ["classes", "priors", "counts", "means", "components"]
        if references.has_covariances(model):
            names += ["covariances", "log_dets"]
        for name in names:
            with pytest.raises(ValueError, match="read-only"):
                getattr(model, name)[0] = 0
            with pytest.raises(AttributeError):
                setattr(model, name, None)


@every_method
def test_astype_float32_is_accurate_and_reversible_at_large_offset(three_class_data, method):
    X, y = three_class_data
    X = X + 1e9
    model = fit_model(X, y, method)
    float32_model = model.astype(np.float32)
    assert float32_model.predict_proba(X).dtype == float32_model.dtype == np.float32
    assert_allclose(float32_model.predict_proba(X), model.predict_proba(X), atol=1e-5)
    assert_array_equal(float32_model.astype(float).scores(X), model.scores(X))


@pytest.mark.parametrize("method", ["plugin", "componentwise"])
def test_astype_float32_rejects_extreme_condition_number_or_scale(rng, method):
    means, covariances = references.make_gaussians(rng, p=6, n_classes=2, condition=1e9)
    X, y = references.draw_rows(rng, means, covariances, n_rows=200)
    with pytest.raises(ValueError, match=r"class 0 is too ill-conditioned for float32"):
        gqda.fit(X, y, method).astype(np.float32)
    with pytest.raises(ValueError, match="in scale for float32"):
        gqda.fit(rng.normal(size=(200, 2)) * 1e-40, y, method).astype(np.float32)
