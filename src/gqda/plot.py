"""Matplotlib plots of a model and its predictions. Needs the extra ``plot``."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gqda._extras import require_extra
from gqda._input import (
    IMPUTE_REMEDY,
    Schema,
    as_table,
    check_fraction,
    check_integer,
    check_row_order,
    encode_labels,
)
from gqda._model.explanation import TERM_NAMES
from gqda._model.model import Model, check_model
from gqda._rules.mixture import Mixture
from gqda._types import Array, Rows

require_extra("plot", "matplotlib")

import matplotlib
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.patches import Ellipse, Patch, Polygon
from matplotlib.transforms import Affine2D

__all__ = ["contributions", "decision_regions", "explanation"]

_MAX_EXPLAINED_CLASSES = 12
_MAX_LEGEND_CLASSES = 20
_BAR_HEIGHT = 0.16  # in `explanation`, where the classes are 1 apart
_UNIT_CIRCLE = np.exp(2j * np.pi * np.arange(100) / 100)[:, None].view(np.float64)  # (100, 2)

# Text options for class labels and feature names, which may contain "$" or other TeX syntax
_PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}


def decision_regions(
    model: Model,
    X: Rows = None,
    y: ArrayLike | None = None,
    *,
    coverage: float = 0.95,
    resolution: int = 600,
    ax: Axes | None = None,
) -> Axes:
    """Plot each class's decision region and covariance ellipse, for a model of two features.

    A mixture has one contour for each component. If it warps the features, these are not ellipses.

    Parameters
    ----------
    model : gqda.Model
    X, y : array_like, optional
        Rows to draw as points, and their labels. Without labels the points are grey.
    coverage : float
        The probability mass of a Gaussian class that lies within its ellipse.
    resolution : int
        The number of pixels along each axis.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.
    """
    check_model(model)
    n_features = model.means.shape[1]
    if n_features != 2:
        raise ValueError(f"model must have 2 features for decision_regions, got {n_features}.")
    if not 0 < check_fraction(coverage, "coverage") < 1:
        raise ValueError(f"coverage must lie between 0 and 1, got {coverage}.")
    check_integer(resolution, "resolution", 2)
    n_classes = len(model.classes)
    class_colors = _choose_colors(n_classes)
    points, point_colors = _read_points(model, X, y, class_colors)

    # A model that is not a mixture has one component for each class.
    rule = model._parameters.rule
    gaussians = rule.components if isinstance(rule, Mixture) else rule
    component_classes = (
        rule.component_classes if isinstance(rule, Mixture) else np.arange(n_classes)
    )
    warp = rule.warp if isinstance(rule, Mixture) else None
    means = gaussians.means
    covariances = gaussians.compute_covariances()
    radius = np.sqrt(-2 * np.log1p(-coverage))  # the chi quantile with 2 degrees of freedom

    # The plot covers the points and the bounding box of each ellipse.
    half_widths = radius * np.sqrt(np.diagonal(covariances, axis1=1, axis2=2))
    box_corners = np.concatenate([means - half_widths, means + half_widths])
    visible_points = np.concatenate([warp.invert(box_corners) if warp else box_corners, points])
    padding = 0.05 * np.ptp(visible_points, axis=0)
    lower = visible_points.min(axis=0) - padding
    upper = visible_points.max(axis=0) + padding
    extent = (lower[0], upper[0], lower[1], upper[1])
    pixel_classes = _predict_grid(model, lower, upper, resolution)

    ax = _get_or_create_axes(ax)
    ax.imshow(class_colors[pixel_classes], extent=extent, origin="lower", aspect="auto", alpha=0.2)
    ax.scatter(points[:, 0], points[:, 1], c=point_colors, s=12, linewidths=0)
    line_width = 2 if len(means) == n_classes else 1
    component_colors = class_colors[component_classes]
    for mean, covariance, color in zip(means, covariances, component_colors, strict=True):
        transform = _make_ellipse_transform(mean, covariance, radius)
        style = {"fill": False, "color": color, "lw": line_width}
        if warp:
            ax.add_patch(Polygon(warp.invert(transform.transform(_UNIT_CIRCLE)), **style))
        else:
            ax.add_patch(Ellipse((0, 0), 2, 2, transform=transform + ax.transData, **style))
    ax.set(xlim=extent[:2], ylim=extent[2:])
    ax.set_xlabel(_format_feature_name(model, 0), **_PLAIN_TEXT)
    ax.set_ylabel(_format_feature_name(model, 1), **_PLAIN_TEXT)
    if n_classes <= _MAX_LEGEND_CLASSES:
        _add_class_legend(ax, model.classes, class_colors)
    return ax


def explanation(model: Model, row: Rows, *, ax: Axes | None = None) -> Axes:
    """Plot the terms of one row's score for each class, relative to the predicted class.

    A negative bar lowers the class's score, and a diamond marks the sum of the terms. Only the 12
    highest-scoring classes are included, and none whose prior is 0.

    Parameters
    ----------
    model : gqda.Model
    row : array_like, shape (p,) or (1, p)
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.
    """
    check_model(model)
    terms = model.explain(as_table(row, any_shape=True))
    _check_one_row(terms.distance.size // len(model.classes))
    while terms.distance.ndim > 1:
        terms = terms[0]
    ranking = np.argsort(-terms.scores, kind="stable")
    predicted, *competitors = ranking[np.isfinite(terms.scores[ranking])][:_MAX_EXPLAINED_CLASSES]
    labels = model.classes.tolist()
    y_ticks = np.arange(len(competitors))

    ax = _get_or_create_axes(ax)
    for term_index, term_name in enumerate(TERM_NAMES):
        values = getattr(terms, term_name)
        ax.barh(
            y_ticks + _BAR_HEIGHT * (term_index - 2),
            values[competitors] - values[predicted],
            height=_BAR_HEIGHT,
            label=term_name.replace("_", " "),
        )
    score_differences = terms.scores[competitors] - terms.scores[predicted]
    ax.plot(score_differences, y_ticks + 2 * _BAR_HEIGHT, "kD", label="score")
    ax.axvline(0, color="black", linewidth=1)
    ax.set_yticks(y_ticks, [str(labels[k]) for k in competitors], **_PLAIN_TEXT)
    ax.set_ylim(max(len(competitors), 1) - 0.5, -0.5)
    ax.set_xlabel("score term, minus that of the predicted class")
    ax.set_title(f"Why {labels[predicted]} won", **_PLAIN_TEXT)
    ax.legend()
    return ax


def contributions(
    model: Model, row: Rows, baseline: Rows = None, *, top: int = 10, ax: Axes | None = None
) -> Axes:
    """Plot each feature's contribution to the margin between one row's two top-scoring classes.

    The values come from `gqda.Model.contributions`. Two grey bars show the remaining features and
    the margin at the baseline, so that all bars sum to the margin.

    Parameters
    ----------
    model : gqda.Model
    row : array_like, shape (p,) or (1, p)
    baseline : array_like, shape (p,), optional
        The training mean by default.
    top : int
        The maximum number of features to draw.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.
    """
    check_model(model)
    check_integer(top, "top", 1)
    row = as_table(row, any_shape=True)
    _check_one_row(row.n_rows)
    if np.count_nonzero(model.priors) < 2:
        raise ValueError("contributions needs at least 2 classes with a prior above 0, got 1.")
    class_contributions = model.contributions(row, baseline).reshape(model.means.shape)
    scores = model.scores(row).ravel()
    best, second = np.argsort(-scores, kind="stable")[:2]
    margin = scores[best] - scores[second]
    feature_margins = class_contributions[best] - class_contributions[second]
    ranking = np.argsort(-np.abs(feature_margins), kind="stable")
    top_features, other_features = np.split(ranking, [top])

    bars = [(_format_feature_name(model, j), feature_margins[j]) for j in top_features]
    if len(other_features):
        bars.append((f"{len(other_features):,} more", feature_margins[other_features].sum()))
    bars.append(("at the baseline", margin - feature_margins.sum()))
    bar_labels, bar_widths = zip(*bars, strict=True)
    colors = np.tile(to_rgba_array("darkgrey"), (len(bars), 1))
    is_negative = feature_margins[top_features] < 0
    colors[: len(top_features)] = _choose_colors(2)[is_negative.astype(int)]
    best_label, second_label = model.classes[[best, second]].tolist()

    ax = _get_or_create_axes(ax)
    ax.barh(range(len(bars)), bar_widths, color=colors)
    ax.axvline(0, color="black", linewidth=1)
    ax.set_yticks(range(len(bars)), bar_labels, **_PLAIN_TEXT)
    ax.set_ylim(len(bars) - 0.4, -0.6)
    ax.set_xlabel(f"log odds: left for {second_label}, right for {best_label}", **_PLAIN_TEXT)
    ax.set_title(f"Why {best_label} beat {second_label}, by {margin:.3g}", **_PLAIN_TEXT)
    return ax


def _check_one_row(n_rows: int) -> None:
    """Raise unless the argument `row`, which has `n_rows` rows, has exactly one."""
    if n_rows != 1:
        raise ValueError(f"row must be one row, got {n_rows} rows.")


def _get_or_create_axes(ax: Axes | None) -> Axes:
    """Return `ax`, or the axes of a new figure if it is None."""
    if ax is not None:
        return ax
    from matplotlib import pyplot  # imported lazily, because it starts a GUI backend

    return pyplot.subplots(layout="constrained")[1]


def _choose_colors(n_classes: int) -> Array:
    """Return distinct RGBA colors (n_classes, 4), from the current style if it has enough."""
    style_colors = to_rgba_array(matplotlib.rcParams["axes.prop_cycle"].by_key().get("color", []))
    for palette in style_colors, matplotlib.colormaps["tab10"](np.arange(10)):
        if len(np.unique(palette[:n_classes], axis=0)) == n_classes:
            return palette[:n_classes]
    return matplotlib.colormaps["turbo"](np.linspace(0, 1, n_classes))


def _format_feature_name(model: Model, index: int) -> str:
    """Return the name of feature `index`, or a default if `model` has no feature names."""
    return f"feature {index}" if model.feature_names is None else str(model.feature_names[index])


def _get_class_indices(model: Model, y: Any, n_rows: int) -> Array:
    """Return the index in `model.classes` of each label in `y`, of shape (n_rows,)."""
    unique_labels, codes = encode_labels(y, n_rows)
    labels = unique_labels.tolist()
    index_by_label = {label: k for k, label in enumerate(model.classes.tolist())}
    unknown_labels = [label for label in labels if label not in index_by_label]
    if unknown_labels:
        raise ValueError(f"y contains labels that are not in model.classes: {unknown_labels[:10]}.")
    return np.array([index_by_label[label] for label in labels], dtype=np.intp)[codes]


def _read_points(model: Model, X: Any, y: Any, class_colors: Array) -> tuple[Array, Any]:
    """Return `X` as an array (n_rows, 2), and the colors of its labels `y`, or else "grey"."""
    if X is None:
        return np.empty((0, 2)), "grey"
    table = as_table(X, schema=Schema(model.feature_names, 2))
    check_row_order(X, y=y)
    table.check_finite(0, table.n_rows, remedy=IMPUTE_REMEDY)
    points = table.read(0, table.n_rows)
    if y is None:
        return points, "grey"
    return points, class_colors[_get_class_indices(model, y, table.n_rows)]


def _predict_grid(model: Model, lower: Array, upper: Array, resolution: int) -> Array:
    """Return the predicted class index of each pixel between the corners `lower` and `upper`.

    The result has shape (resolution, resolution), and its first axis is the second feature.
    """
    pixel_centers = np.linspace(lower, upper, 2 * resolution + 1)[1::2]
    grid = np.stack(np.meshgrid(*pixel_centers.T), axis=-1).reshape(-1, 2)
    class_indices = _get_class_indices(model, model.predict(grid), len(grid))
    return class_indices.reshape(resolution, resolution)


def _make_ellipse_transform(mean: Array, covariance: Array, radius: float) -> Affine2D:
    """Return the map from the unit circle to the contour at Mahalanobis distance `radius`."""
    # The Cholesky factor is accurate whatever the scales of the two features.
    factor = radius * np.linalg.cholesky(covariance)
    return Affine2D.from_values(factor[0, 0], factor[1, 0], 0, factor[1, 1], *mean)


def _add_class_legend(ax: Axes, classes: Array, class_colors: Array) -> None:
    """Add a legend to `ax`, with one entry for each of `classes`."""
    handles = [Patch(color=color) for color in class_colors]
    legend = ax.legend(handles, [str(label) for label in classes.tolist()])
    for text in legend.get_texts():
        text.set(**_PLAIN_TEXT)
