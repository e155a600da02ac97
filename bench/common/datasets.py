"""Real data sets and their train/test splits. asv's `benchmarks/synthetic.py` simulates data."""

from typing import NamedTuple

import numpy as np

MAX_DENSE_FEATURES = 2000  # with more, a method that builds p × p matrices is too slow
MAX_SMALL_ROWS = 1000  # a data set up to this size is evaluated on more splits
TEST_FRACTION = 0.3


class Split(NamedTuple):
    X_train: np.ndarray
    y_train: np.ndarray
    X_test: np.ndarray
    y_test: np.ndarray


def load_dataset(data_directory, name):
    """Read `name`.npz, and return X, (n, p) in float64, and y, (n,), as class indices."""
    with np.load(data_directory / f"{name}.npz") as arrays:
        return arrays["X"].astype(float), np.unique(arrays["y"], return_inverse=True)[1]


def load_splits(data_directory, name, split_count=None, impute=True):
    """Read `name`.npz, and split it with `make_splits`."""
    return make_splits(*load_dataset(data_directory, name), split_count, impute)


def make_splits(X, y, split_count=None, impute=True):
    """Return a list of `split_count` seeded, stratified splits of X, (n, p), and y, (n,).

    The default count is 1 above `MAX_DENSE_FEATURES`, else 10 up to `MAX_SMALL_ROWS`, else 2.
    If `impute`, each NaN is replaced by the training median of its column.
    """
    # Imported here, so that scikit-learn does not add to the peaks in bench.speed.limits.
    from sklearn.model_selection import StratifiedShuffleSplit

    if split_count is None:
        split_count = 10 if len(X) <= MAX_SMALL_ROWS else 2
        if X.shape[1] > MAX_DENSE_FEATURES:
            split_count = 1
    splitter = StratifiedShuffleSplit(split_count, test_size=TEST_FRACTION, random_state=0)
    splits = [Split(X[train], y[train], X[test], y[test]) for train, test in splitter.split(X, y)]
    if impute and np.isnan(X).any():
        return [impute_medians(split) for split in splits]
    return splits


def impute_medians(split):
    """Return `split` with each NaN replaced by the training median of its column."""
    medians = np.nanmedian(split.X_train, axis=0)
    return split._replace(
        X_train=np.where(np.isnan(split.X_train), medians, split.X_train),
        X_test=np.where(np.isnan(split.X_test), medians, split.X_test),
    )
