"""`Model.contributions`, compared with the definition of Shapley values, and their plot."""

import math
import tracemalloc
from itertools import product

import array_api_strict as xp
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from support import rules

import gqda
import gqda.plot

# Of the `calibrated_model` fixture
ACTIVE_COLUMNS = [1, 3, 4, 6, 7]
EXCLUDED_COLUMNS = [0, 2, 5]


def make_edge_case_rows(rng, model):
    """Return 12 rows: the default baseline of `model`, 3 edge cases, then 8 random rows."""
    baseline = model.means.mean(0)
    reflected = 2 * model.means[0] - baseline  # at the baseline's distance from class 0
    return np.r_[[baseline, reflected, baseline + 1e-9, baseline + 1e6], rng.normal(size=(8, 8))]


@pytest.mark.parametrize("kind", rules.COVARIANCES)
def test_contributions_equal_shapley_values(rng, kind):
    p = 5
    rule, _ = rules.make_gaussian(rng, kind, p, n_classes=3, rank=2)
    rule = rules.replace_adjustment(rule, weights=rng.uniform(0.5, 2, 3), temperature=0.6)
    model = rules.make_model(rule)
    z, baseline = rng.normal(size=(2, p))
    expected = np.zeros((3, p))
    for coalition in map(np.array, product([False, True], repeat=p)):
        coalition_scores = model.scores(np.where(coalition, z, baseline))
        inverse_weight = p * math.comb(p - 1, int(coalition.sum()))
        for j in np.flatnonzero(~coalition):
            extended_scores = model.scores(np.where(coalition | (np.arange(p) == j), z, baseline))
            expected[:, j] += (extended_scores - coalition_scores) / inverse_weight
    assert_allclose(model.contributions(z, baseline), expected, rtol=1e-10, atol=1e-12)


def test_contributions_sum_to_score_difference_from_baseline(calibrated_model, rng):
    Z = make_edge_case_rows(rng, calibrated_model)
    uniform_model = calibrated_model.with_priors("uniform")  # a prior of 0 gives a score of −∞
    scores = uniform_model.scores(Z)
    contributions = calibrated_model.contributions(Z)
    expected = scores - uniform_model.scores(calibrated_model.means.mean(0))
    assert_allclose(contributions.sum(2), expected, rtol=1e-10, atol=1e-10)
    assert not contributions[..., EXCLUDED_COLUMNS].any()
    contributions = calibrated_model.contributions(Z, baseline=Z[3])
    assert_allclose(contributions.sum(2), scores - scores[3], rtol=1e-9, atol=1e-9)
    assert not calibrated_model.contributions(Z[5], baseline=Z[5]).any()


def test_contributions_follow_input_shape_and_model_dtype(calibrated_model, rng):
    Z = make_edge_case_rows(rng, calibrated_model)
    expected = calibrated_model.contributions(Z)
    actual = calibrated_model.contributions(Z.reshape(3, 4, 8))
    assert_array_equal(actual, expected.reshape(3, 4, 3, 8))
    actual = calibrated_model.astype(np.float32).contributions(Z)
    assert_array_equal(actual, expected.astype(np.float32), strict=True)


def test_compute_contributions_on_device_matches_numpy(calibrated_model, rng):
    Z = make_edge_case_rows(rng, calibrated_model)
    device = xp.Device("device1")
    rule = calibrated_model._parameters.rule.drop_excluded_columns()
    device_rule = rule.map_arrays(lambda array: xp.asarray(array, device=device))
    device_rows = xp.asarray(Z[:, ACTIVE_COLUMNS], device=device)
    device_result = device_rule.compute_contributions(xp, device_rows, device_rows[:1, :], 2)
    actual = np.from_dlpack(device_result.to_device(xp.Device("CPU_DEVICE")))
    expected = calibrated_model.contributions(Z)[:, 2, ACTIVE_COLUMNS]
    assert_allclose(actual, expected, rtol=1e-9, atol=1e-12)


@pytest.fixture
def unbalanced_frame_and_model(clean_data):
    """A frame with classes of 50 and 100 rows, and its model, with priors of 0.9 and 0.1."""
    X, y = clean_data
    frame = pd.DataFrame(X[50:], columns=list("abc"))
    return frame, gqda.fit(frame, y[50:], "plugin", priors=[9, 1])


def test_contributions_default_baseline_is_training_mean(unbalanced_frame_and_model):
    frame, model = unbalanced_frame_and_model
    expected = model.contributions(frame)
    mean = frame.mean()
    for baseline in (mean[::-1], mean[::-1].to_dict(), mean.to_frame().T):
        assert_allclose(model.contributions(frame, baseline), expected, rtol=1e-9, atol=1e-12)


def test_contributions_reject_invalid_baseline(unbalanced_frame_and_model):
    frame, model = unbalanced_frame_and_model
    cases = [(frame, "one row"), ([0, np.nan, 0], "column 'b'|column 1"), ([0], "3")]
    for baseline, message in cases:
        with pytest.raises(ValueError, match=f"baseline.*({message})"):
            model.contributions(frame, baseline)


def test_contributions_of_wide_model_allocate_no_dense_covariance(rng):
    X = rng.normal(size=(24, 3000))
    y = np.arange(24) % 2
    model = gqda.fit(X, y, shrinkage=0.5, pooling=0.5)
    tracemalloc.start()
    contributions = model.contributions(X)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 3000**2
    expected = model.scores(X) - model.scores(X.mean(0))
    assert_allclose(contributions.sum(2), expected, rtol=1e-8, atol=1e-8)


def test_contributions_reject_invalid_rows(clean_data):
    model = gqda.fit(*clean_data, "plugin")
    with pytest.raises(ValueError, match=r"too large.*fewer rows"):
        model.contributions(np.broadcast_to(0.0, (10**9, 3)))
    with pytest.raises(ValueError, match=r"row 1, column 2.*every feature"):
        model.contributions([[0, 0, 0], [0, 0, None]])
    with pytest.raises(ValueError, match="too far from the classes at row 0"):
        model.contributions([[0, 0, 1e200]])


def test_contributions_reject_screening_model(clean_data):
    X, y = clean_data
    model = gqda.fit(X, y, "subgroup", screen_size=2)
    with pytest.raises(ValueError, match=r"contributions needs.*screening"):
        model.contributions(X)


@pytest.fixture
def mathtext_frame_and_model(clean_data):
    """A frame and its model, with names and labels that are special to Matplotlib."""
    X, y = clean_data
    frame = pd.DataFrame(X, columns=["$a", r"$\bad$", "_c"])
    return frame, gqda.fit(frame, np.array(["$x$", r"$\y$"])[y], "plugin")


def test_plot_contributions_bars_sum_to_margin(mathtext_frame_and_model):
    frame, model = mathtext_frame_and_model
    row = frame.iloc[150]
    ax = gqda.plot.contributions(model, row, top=2, ax=Figure().subplots())
    ax.figure.draw_without_rendering()
    scores = model.scores(row)
    contributions = model.contributions(row)
    feature_margins = contributions[scores.argmax()] - contributions[scores.argmin()]
    ranking = np.argsort(-np.abs(feature_margins))
    bar_widths = [bar.get_width() for bar in ax.patches]
    assert_allclose(bar_widths[:3], feature_margins[ranking])
    assert_allclose(sum(bar_widths), np.ptp(scores))
    bar_labels = [label.get_text() for label in ax.get_yticklabels()]
    assert bar_labels == [*frame.columns[ranking[:2]], "1 more", "at the baseline"]


def test_plot_contributions_requires_one_row_and_two_classes(mathtext_frame_and_model):
    frame, model = mathtext_frame_and_model
    with pytest.raises(ValueError, match="one row"):
        gqda.plot.contributions(model, frame)
    with pytest.raises(ValueError, match="needs at least 2 classes"):
        gqda.plot.contributions(model.with_priors([1, 0]), frame.iloc[150])
