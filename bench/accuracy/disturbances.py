"""Disturbances of training data, each over a range of its parameter, with a reference fit.

A disturbance maps a random generator, a clean `Split` and a parameter to a `Trial`. The keys of
`DISTURBANCES` and the parameters seed the generator, so changing them changes the results.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.signal import lfilter
from sklearn.neighbors import NearestNeighbors

ROW_FRACTIONS = (0.001, 0.01, 0.1, 0.3)
DEFAULT_MAX_OPTIMISM = 0.05


class Trial(NamedTuple):
    """Arguments of `gqda.fit`, for the disturbed fit and for its reference, and the test rows."""

    arguments: dict
    reference_arguments: dict
    X_test: np.ndarray
    y_test: np.ndarray
    reference_X_test: np.ndarray | None = None  # if the reference has other columns


class Disturbance(NamedTuple):
    apply: Callable[..., Trial]
    parameters: tuple
    max_optimism: float = DEFAULT_MAX_OPTIMISM
    applies_to_one_class: bool = True


def make_trial(split, reference=None, **arguments):
    """Return a `Trial` on `split`, whose two fits override its X and y by the given dicts.

    `reference` holds the arguments of the reference fit, and `arguments` those of the other.
    """
    clean = {"X": split.X_train, "y": split.y_train}
    return Trial(clean | arguments, clean | (reference or {}), split.X_test, split.y_test)


def choose_indices(rng, count, fraction):
    """Return a random `fraction` of `range(count)`, with at least one element."""
    return rng.permutation(count)[: max(1, round(fraction * count))]


def make_sentinel(X):
    """Return −9999, or a value with more nines if X has magnitudes above 100."""
    return 1 - 10.0 ** max(4, np.ceil(np.log10(np.abs(X).max())) + 2)


def compute_class_means(split):
    """Return the training mean of each class, (K, p)."""
    labels = np.unique(split.y_train)
    return np.array([split.X_train[split.y_train == label].mean(axis=0) for label in labels])


def find_strongest_column(split):
    """Return the index of the column with the largest ratio of between-class to total variance."""
    means = compute_class_means(split)
    return np.argmax(means.var(axis=0) / (split.X_train.var(axis=0) + 1e-300))


# Outliers


def add_sentinel_cells(rng, split, fraction):
    """Write a sentinel to one random column in a `fraction` of the rows."""
    X = split.X_train.copy()
    rows = choose_indices(rng, len(split.X_train), fraction)
    X[rows, rng.integers(X.shape[1], size=len(rows))] = make_sentinel(X)
    return make_trial(split, X=X)


def add_sentinel_column(rng, split, fraction):
    """Write a sentinel to the strongest column in a `fraction` of the rows."""
    X = split.X_train.copy()
    X[choose_indices(rng, len(X), fraction), find_strongest_column(split)] = make_sentinel(X)
    return make_trial(split, X=X)


def add_sentinel_rows(rng, split, fraction):
    """Overwrite a `fraction` of the rows with a sentinel. The reference omits those rows."""
    X = split.X_train.copy()
    rows = choose_indices(rng, len(split.X_train), fraction)
    X[rows] = make_sentinel(X)
    reference = {"X": np.delete(split.X_train, rows, axis=0), "y": np.delete(split.y_train, rows)}
    return make_trial(split, reference, X=X)


def add_sentinels_to_one_class(rng, split, fraction):
    """Write a sentinel to the strongest column in a `fraction` of the rows of class 0."""
    X = split.X_train.copy()
    members = np.flatnonzero(split.y_train == 0)
    rows = members[choose_indices(rng, len(members), fraction)]
    X[rows, find_strongest_column(split)] = make_sentinel(X)
    return make_trial(split, X=X)


def add_garbage_cells(rng, split, fraction):
    """Write a distinct extreme value to one random column in a `fraction` of the rows."""
    X = split.X_train.copy()
    rows = choose_indices(rng, len(split.X_train), fraction)
    values = make_sentinel(X) * rng.choice([-1, 1], len(rows)) * rng.lognormal(2, 1, len(rows))
    X[rows, rng.integers(X.shape[1], size=len(rows))] = values
    return make_trial(split, X=X)


def add_saturating_faults(rng, split, fraction):
    """Move a `fraction` of the training and test rows to a new class, with one saturated column.

    The reference lacks that class, so the excess error counts each missed fault.
    """
    fault_label = split.y_train.max() + 1
    saturation = -make_sentinel(split.X_train)

    def add_faults(X, y):
        X = X.copy()
        y = y.copy()
        rows = choose_indices(rng, len(X), max(fraction, 5 / len(split.X_train)))
        X[rows, rng.integers(min(X.shape[1], 5), size=len(rows))] = saturation
        y[rows] = fault_label
        return X, y

    X, y = add_faults(split.X_train, split.y_train)
    X_test, y_test = add_faults(split.X_test, split.y_test)
    reference = {"X": X[y != fault_label], "y": y[y != fault_label]}
    return make_trial(split, reference, X=X, y=y)._replace(X_test=X_test, y_test=y_test)


# Missing values


def remove_cells(rng, split, fraction):
    """Replace a `fraction` of the values by NaN, completely at random."""
    X = np.where(rng.random(split.X_train.shape) < fraction, np.nan, split.X_train)
    return make_trial(split, X=X, nan_policy="omit")


def remove_cells_by_value(rng, split, fraction):
    """Remove the strongest column in the `fraction` of rows where its best correlate is highest."""
    X = split.X_train.copy()
    column = find_strongest_column(split)
    standardized = (X - X.mean(axis=0)) / (X.std(axis=0) + 1e-300)
    correlate = np.argsort(-np.abs(standardized[:, column] @ standardized))[1]
    X[np.argsort(-X[:, correlate])[: max(1, round(fraction * len(X)))], column] = np.nan
    return make_trial(split, X=X, nan_policy="omit")


def remove_columns_of_one_class(rng, split, fraction):
    """Remove a `fraction` of the columns in class 0. The reference omits them in every class."""
    X = split.X_train.copy()
    columns = choose_indices(rng, split.X_train.shape[1], fraction)
    X[np.ix_(split.y_train == 0, columns)] = np.nan
    trial = make_trial(split, {"X": np.delete(X, columns, axis=1)}, X=X, nan_policy="omit")
    return trial._replace(reference_X_test=np.delete(split.X_test, columns, axis=1))


# Few rows


def take_per_class(rng, y, counts):
    """Return the indices of `counts` random rows of each class. `counts` is cycled."""
    classes = np.unique(y)
    members = (rng.permutation(np.flatnonzero(y == k)) for k in classes)
    counts = np.resize(counts, len(classes))
    return np.concatenate([rows[:count] for rows, count in zip(members, counts, strict=True)])


def shrink_classes(rng, split, rows_per_class):
    """Keep `rows_per_class` rows of each class. The reference has one shared covariance."""
    rows = rng.permutation(take_per_class(rng, split.y_train, rows_per_class))
    subset = {"X": split.X_train[rows], "y": split.y_train[rows]}
    return make_trial(split, subset | {"method": "auto", "pooling": 1.0}, **subset)


def shrink_alternate_classes(rng, split, rows_per_class):
    """As `shrink_classes`, but every second class keeps 20 rows and the priors are uniform."""
    trial = shrink_classes(rng, split, [rows_per_class, 20])
    trial.arguments["priors"] = "uniform"
    trial.reference_arguments["priors"] = "uniform"
    return trial


# Dependent rows


def oversample_minority(rng, split, ratio, make_rows):
    """Keep 1/`ratio` of class 0, at least 10 rows, and restore its size by `make_rows(X, count)`.

    The reference has the retained rows and the original priors.
    """
    members = np.flatnonzero(split.y_train == 0)
    dropped = members[max(10, round(len(members) / ratio)) :]
    X = np.delete(split.X_train, dropped, axis=0)
    y = np.delete(split.y_train, dropped)
    order = rng.permutation(len(split.y_train))
    return make_trial(
        split,
        {"X": X, "y": y, "priors": np.bincount(split.y_train)},
        X=np.r_[X, make_rows(X[y == 0], len(dropped))][order],
        y=np.r_[y, np.zeros(len(dropped), int)][order],
    )


def apply_smote(rng, split, ratio):
    """Oversample by interpolating between a row and one of its 5 nearest neighbors."""

    def interpolate_rows(rows, count):
        neighbors = NearestNeighbors(n_neighbors=5).fit(rows).kneighbors()[1]
        starts = rng.integers(len(rows), size=count)
        ends = neighbors[starts, rng.integers(5, size=count)]
        return rows[starts] + rng.random((count, 1)) * (rows[ends] - rows[starts])

    return oversample_minority(rng, split, ratio, interpolate_rows)


def apply_jittered_oversampling(rng, split, ratio):
    """Oversample by copying rows, with noise of 2% of the standard deviation."""

    def jitter_rows(rows, count):
        noise = 0.02 * rows.std(axis=0) * rng.normal(size=(count, rows.shape[1]))
        return rows[rng.integers(len(rows), size=count)] + noise

    return oversample_minority(rng, split, ratio, jitter_rows)


def repeat_subjects(rng, split, parameters):
    """Turn 12 rows of each class into subjects that are measured repeatedly.

    `parameters` is the number of measurements, and their noise relative to the within-class
    standard deviation. The reference is given the subjects as `groups`.
    """
    repeat_count, noise = parameters
    subjects = take_per_class(rng, split.y_train, 12)
    groups = rng.permutation(subjects.repeat(repeat_count))
    _, class_indices = np.unique(split.y_train, return_inverse=True)
    noise_stds = noise * (split.X_train - compute_class_means(split)[class_indices]).std(axis=0)

    def add_noise(rows):
        return rows + noise_stds * rng.normal(size=rows.shape)

    measured = {"X": add_noise(split.X_train[groups]), "y": split.y_train[groups]}
    trial = make_trial(split, measured | {"groups": groups}, **measured)
    return trial._replace(X_test=add_noise(split.X_test))


def make_series(rng, split, correlation):
    """Simulate Gaussians with the class moments and AR(1) noise, in runs of 200 rows per label.

    `correlation` is the lag-1 autocorrelation. The reference is given 5 contiguous `groups`.
    """
    class_count = split.y_train.max() + 1
    feature_count = split.X_train.shape[1]

    def generate_rows(labels, noise):
        rows = np.empty_like(noise)
        for k in range(class_count):
            members = split.X_train[split.y_train == k]
            eigenvalues, eigenvectors = np.linalg.eigh(np.cov(members.T))
            root = eigenvectors * np.sqrt(np.maximum(eigenvalues, 0)) @ eigenvectors.T
            rows[labels == k] = members.mean(axis=0) + noise[labels == k] @ root
        return rows

    y = np.arange(max(4000, 1000 * class_count)) // 200 % class_count
    noise = rng.normal(size=(len(y), feature_count))
    noise[1:] *= np.sqrt(1 - correlation**2)
    series = {"X": generate_rows(y, lfilter([1], [1, -correlation], noise, axis=0)), "y": y}
    y_test = np.arange(2000) % class_count
    X_test = generate_rows(y_test, rng.normal(size=(2000, feature_count)))
    return Trial(series, series | {"groups": np.arange(len(y)) * 5 // len(y)}, X_test, y_test)


# Weights and columns


def decay_weights(rng, split, half_life_count):
    """Weight the rows by an exponential decay over `half_life_count` half-lives.

    The reference is unweighted, with the effective sample size of each class.
    """
    weights = 0.5 ** np.linspace(0, half_life_count, len(split.y_train))
    counts = np.bincount(split.y_train, weights) ** 2 / np.bincount(split.y_train, weights**2)
    rows = np.concatenate(
        [np.flatnonzero(split.y_train == k)[: round(count)] for k, count in enumerate(counts)]
    )
    return make_trial(
        split, {"X": split.X_train[rows], "y": split.y_train[rows]}, sample_weight=weights
    )


def inflate_one_weight(rng, split, weight):
    """Give `weight` to one random row, and 1 to the others."""
    weights = np.ones(len(split.y_train))
    weights[rng.integers(len(weights))] = weight
    return make_trial(split, sample_weight=weights)


def add_noise_flags(rng, split, flag_count):
    """Append `flag_count` one-hot columns of noise, with geometrically decreasing frequencies."""

    def add_flags(rows):
        levels = np.minimum(rng.geometric(0.6, len(rows)), flag_count) - 1
        return np.c_[rows, np.eye(flag_count)[levels]]

    return make_trial(split, X=add_flags(split.X_train))._replace(
        X_test=add_flags(split.X_test), reference_X_test=split.X_test
    )


DISTURBANCES = {
    "sentinel cells": Disturbance(add_sentinel_cells, ROW_FRACTIONS),
    "sentinel column": Disturbance(add_sentinel_column, ROW_FRACTIONS),
    "sentinel rows": Disturbance(add_sentinel_rows, ROW_FRACTIONS),
    "sentinels in one class": Disturbance(
        add_sentinels_to_one_class, ROW_FRACTIONS[1:], applies_to_one_class=False
    ),
    "garbage cells": Disturbance(add_garbage_cells, ROW_FRACTIONS),
    "saturating faults": Disturbance(
        add_saturating_faults, ROW_FRACTIONS[1:], applies_to_one_class=False
    ),
    "missing cells": Disturbance(remove_cells, ROW_FRACTIONS),
    "missing by value": Disturbance(remove_cells_by_value, ROW_FRACTIONS[1:]),
    "class lacks columns": Disturbance(
        remove_columns_of_one_class, (0.1, 0.33), applies_to_one_class=False
    ),
    "rows a class": Disturbance(shrink_classes, (1, 2, 3, 5, 10, 20), applies_to_one_class=False),
    "tiny beside larger": Disturbance(
        shrink_alternate_classes, (1, 2, 5), applies_to_one_class=False
    ),
    "SMOTE": Disturbance(apply_smote, (1.5, 3, 10, 30), 0.1),
    "jittered oversampling": Disturbance(apply_jittered_oversampling, (2, 10), 0.1),
    "subjects": Disturbance(repeat_subjects, ((3, 0.05), (30, 0.05), (30, 0.15), (30, 0.4)), 0.1),
    "series": Disturbance(make_series, (0.5, 0.9, 0.99, 0.999), 0.1),
    "decayed weights": Disturbance(decay_weights, (2, 8, 20)),
    "one large weight": Disturbance(inflate_one_weight, (10, 100, 10_000)),
    "noise flags": Disturbance(add_noise_flags, (3, 6)),
}
