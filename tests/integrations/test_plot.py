"""gqda.plot."""

import io

import numpy as np
import pandas as pd
import pytest
from matplotlib import style
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from support.references import METHODS, get_method_options

import gqda
import gqda.plot

# Labels that Matplotlib could parse as math text, or hide from a legend
MARKUP_LABELS = np.array(["$\\broken{$", "_hidden"])


@pytest.fixture
def ax():
    return Figure().subplots()


@pytest.mark.parametrize("method", METHODS)
def test_decision_regions_draws_predictions_points_and_ellipses(ax, clean_data, method):
    frame = pd.DataFrame(clean_data[0][:, :2] * [1e-6, 1e6], columns=["$a^$", "b"])
    model = gqda.fit(frame, MARKUP_LABELS[clean_data[1]], method)
    returned_ax = gqda.plot.decision_regions(
        model, frame[["b", "$a^$"]], MARKUP_LABELS[clean_data[1]], resolution=50, ax=ax
    )
    assert returned_ax is ax
    ax.figure.savefig(io.BytesIO())  # would fail if a label were parsed as math text
    assert [text.get_text() for text in ax.get_legend().get_texts()] == MARKUP_LABELS.tolist()
    assert_allclose(ax.collections[0].get_offsets(), frame)
    left, right, bottom, top = ax.images[0].get_extent()
    for i, j in [(2, 2), (20, 18), (25, 40)]:
        point = [left + (j + 0.5) / 50 * (right - left), bottom + (i + 0.5) / 50 * (top - bottom)]
        assert tuple(ax.images[0].get_array()[i, j]) == to_rgba(f"C{model.scores(point).argmax()}")
    ellipse = ax.patches[1]
    boundary_offset = (ellipse.get_transform() - ax.transData).transform([[0.6, 0.8]])[
        0
    ] - model.means[1]
    assert boundary_offset @ np.linalg.solve(
        model.covariances[1], boundary_offset
    ) == pytest.approx(5.991, abs=1e-3)


@pytest.mark.parametrize("method", METHODS)
def test_explanation_bars_sum_to_score_difference(ax, clean_data, method):
    X, y = clean_data
    model = gqda.fit(X, MARKUP_LABELS[y], method, **get_method_options(method))
    assert gqda.plot.explanation(model, X[0], ax=ax) is ax
    ax.figure.savefig(io.BytesIO())
    assert sum(bar.get_width() for bar in ax.patches) == pytest.approx(-np.ptp(model.scores(X[0])))


def test_plots_reject_wrong_feature_or_row_count(ax, clean_data):
    model = gqda.fit(*clean_data)
    with pytest.raises(ValueError, match="2 features"):
        gqda.plot.decision_regions(model, ax=ax)
    with pytest.raises(ValueError, match="one row"):
        gqda.plot.explanation(model, clean_data[0], ax=ax)


@pytest.mark.parametrize("style_name", ["default", "ggplot", "grayscale"])
@pytest.mark.parametrize("n_classes", [7, 10, 11])
def test_decision_regions_uses_distinct_class_colors(ax, rng, style_name, n_classes):
    model = gqda.Model.from_parameters(rng.normal(size=(n_classes, 2)), [np.eye(2)] * n_classes)
    with style.context(style_name):
        gqda.plot.decision_regions(model, resolution=5, ax=ax)
    assert len({patch.get_edgecolor() for patch in ax.patches}) == n_classes
