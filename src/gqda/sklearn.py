"""gqda as a scikit-learn classifier. Needs the extra ``sklearn``."""

from collections.abc import Callable, Sequence
from copy import copy, deepcopy
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from gqda._extras import require_extra
from gqda._fit.options import FitConfig, Options
from gqda._fit.progress import show_progress
from gqda._fit.statistics import InMemoryStatistics, Statistics, make_statistics
from gqda._input import (
    Schema,
    Table,
    as_array,
    as_labels,
    as_table,
    check_nan_policy,
    check_priors,
    encode_labels,
    is_instance_of,
    make_container_table,
    merge_classes,
)
from gqda._model.model import Model
from gqda._runtime.literals import read_literal_rows
from gqda._types import Array, Correction, Floats, Method, NanPolicy, Outliers, Priors, Rows

require_extra("sklearn", "sklearn")

from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils import gen_batches
from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d, validate_data

__all__ = ["QDAClassifier"]

_UNDERFLOW_SCORE_GAP = 746.0  # a score this far below another has a probability of 0 in float64
_CHECK_BLOCK_ROWS = 4096  # rows validated at once, when there is no model to read them
_SKLEARN_FRAME_TYPES = ("pandas", "DataFrame"), ("polars", "DataFrame"), ("pyarrow", "Table")

# The pickle key of each private attribute. Released pickles fix the keys, so never change one.
_PICKLE_KEYS = {
    "_model": "_model",
    "_statistics": "_statistics",
    "_fit_options": "_options",
    "_declared_classes": "_declared",
    "_weighted_classes": "_weighted",
    "_is_incremental": "_streams",
}
_ATTRIBUTES_BY_PICKLE_KEY = {key: attribute for attribute, key in _PICKLE_KEYS.items()}


class QDAClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """Quadratic discriminant analysis by `gqda.fit`, with scikit-learn's conventions for input.

    Parameters
    ----------
    method, priors, correction, screen_size, shrinkage, pooling, rank, components, warp, outliers
        As in `gqda.fit`.
    progress : bool
        As in `gqda.fit`.
    nan_policy : {"raise", "omit"}
        Whether a missing value is an error, or a row is scored on its observed features. Only
        auto and mixture fit such rows.
    workers : int, optional
        The maximum number of threads to fit and score with, as in `gqda.Model`.

    Attributes
    ----------
    model_ : gqda.Model
        The model of the classes with positive weight. After `partial_fit`, it is built on first
        use. It is absent while no model can be fitted, as when only one class has positive weight.
    classes_ : ndarray, shape (K,)
        Every label seen or declared. A class with zero weight has probability 0.
    priors_, means_, covariance_ : ndarray
        Those of `model_`, in the order of `classes_`. A class with zero weight has 0, NaN and NaN.
        `covariance_` is built on request, so `dir` does not list it.
    n_features_in_ : int
    feature_names_in_ : ndarray
        Only if the columns had string names.

    Examples
    --------
    >>> from gqda.sklearn import QDAClassifier
    >>> from sklearn.datasets import load_wine
    >>> from sklearn.model_selection import cross_val_score
    >>> bool(cross_val_score(QDAClassifier(), *load_wine(return_X_y=True)).mean() > 0.95)
    True
    """

    # Set by `fit` and `partial_fit`, and pickled under _PICKLE_KEYS.
    _model: Model | None  # None until it is built, or if only one class has positive weight
    _statistics: Statistics | None  # None in a pickle or copy of the result of `fit`
    _fit_options: dict[str, Any]  # the arguments of `Statistics.fit`
    _declared_classes: Array | None  # the `classes` argument of `partial_fit`
    _weighted_classes: Array  # the subset of `classes_` with positive weight
    _is_incremental: bool  # whether `partial_fit` was called last, rather than `fit`

    def __init__(
        self,
        method: Method = "auto",
        *,
        priors: Priors = None,
        correction: Correction | None = None,
        screen_size: int | None = None,
        shrinkage: float | None = None,
        pooling: float | None = None,
        rank: int | None = None,
        components: int | None = None,
        warp: bool | None = None,
        outliers: Outliers = "auto",
        nan_policy: NanPolicy = "raise",
        progress: bool = False,
        workers: int | None = None,
    ) -> None:
        self.method = method
        self.priors = priors
        self.correction = correction
        self.screen_size = screen_size
        self.shrinkage = shrinkage
        self.pooling = pooling
        self.rank = rank
        self.components = components
        self.warp = warp
        self.outliers = outliers
        self.nan_policy = nan_policy
        self.progress = progress
        self.workers = workers

    def fit(
        self,
        X: Rows,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Fit from scratch. A pickle of the result holds no training row.

        Inside a search or a pipeline, request `groups` with ``set_fit_request(groups=True)``.
        """
        statistics = InMemoryStatistics(self._make_config(groups))
        options = self._copy_fit_options()
        with show_progress(self.progress):
            table, classes = self._update_statistics(
                statistics, X, y, sample_weight, groups, reset=True
            )
            model = _fit_model(statistics, classes, options)
        # Attributes are set last, so that a failed fit leaves the estimator unchanged.
        self._set_feature_attributes(X, table)
        self.classes_ = classes
        self._fit_options = options
        self._weighted_classes = statistics.classes
        self._model = model
        self._statistics = copy(statistics)  # the copy holds no reference to X
        self._declared_classes = None
        self._is_incremental = False
        return self

    def partial_fit(
        self,
        X: Rows,
        y: ArrayLike,
        classes: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Add a chunk of rows to those seen so far, by this method or by `fit`.

        `classes` is optional, as a class may first appear in any chunk. If it is given, other
        labels are an error, and a class not yet seen has probability 0. The model uses the values
        that the parameters have at this call.

        After this call a pickle holds a `gqda.Statistics`, which may contain training rows.
        """
        is_first_call = not hasattr(self, "classes_")
        if is_first_call:
            statistics = make_statistics(self._make_config(groups))
            declared_classes = None
        elif self._statistics is None:
            raise ValueError(
                "partial_fit cannot continue from a fit that was pickled or copied, as that drops "
                "the training statistics. Pass the first chunk to partial_fit instead of fit."
            )
        else:
            statistics = copy(self._statistics)
            declared_classes = self._declared_classes
        if classes is not None:
            classes = _find_unique_labels(classes, "classes")
            if declared_classes is not None and not np.array_equal(classes, declared_classes):
                raise ValueError(
                    f"classes={classes} is not the same as in earlier calls to partial_fit: "
                    f"{declared_classes}."
                )
            declared_classes = classes
        options = self._copy_fit_options()
        table, seen_classes = self._update_statistics(
            statistics, X, y, sample_weight, groups, reset=is_first_call
        )
        if not is_first_call:
            seen_classes = (
                merge_classes(self.classes_, seen_classes)[0]
                if len(seen_classes)
                else self.classes_
            )
        if declared_classes is not None:
            undeclared = set(seen_classes.tolist()) - set(declared_classes.tolist())
            if undeclared:
                raise ValueError(f"y holds labels that are not in classes: {sorted(undeclared)}.")
        if is_first_call:
            self._set_feature_attributes(X, table)
        self.classes_ = seen_classes if declared_classes is None else declared_classes
        self._fit_options = options
        self._weighted_classes = statistics.classes
        self._model = None
        self._statistics = statistics
        self._declared_classes = declared_classes
        self._is_incremental = True
        return self

    def __getstate__(self) -> dict[str, Any]:
        attributes = dict(super().__getstate__())
        if "_statistics" in attributes and not self._is_incremental:
            attributes["_statistics"] = None  # a deployed model must not contain training rows
        return {_PICKLE_KEYS.get(name, name): value for name, value in attributes.items()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        attributes = {_ATTRIBUTES_BY_PICKLE_KEY.get(key, key): state[key] for key in state}
        # Parameters that were added after the pickle was written take their defaults.
        super().__setstate__(vars(QDAClassifier()) | attributes)
        if "classes_" in attributes and "_fit_options" not in attributes:  # pickled by 0.1.0
            self._fit_options = self._copy_fit_options()
            self._weighted_classes = (attributes["_model"] or attributes["_statistics"]).classes

    def __dir__(self) -> list[str]:
        """List the attributes except `covariance_`, whose K·p² entries are built on request.

        scikit-learn's `__dir__` and its notebook display evaluate every name listed here.
        """
        names = (name for name in object.__dir__(self) if name != "covariance_")
        return [name for name in names if hasattr(self, name)]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = self.nan_policy == "omit"
        return tags

    def predict(self, X: Rows) -> Array:
        """Return the (n,) predicted labels of the rows of `X`."""
        model = self._get_model()
        if model is None:
            return self._weighted_classes.repeat(self._count_valid_rows(X))
        labels: Array = model.predict(
            self._check_input(X), nan_policy=self.nan_policy, workers=self.workers
        )
        return labels

    def predict_proba(self, X: Rows) -> Array:
        """Return the (n, K) class probabilities of the rows of `X`."""
        return self._compute_output(
            Model.predict_proba, X, single_class_value=1.0, zero_weight_value=0.0
        )

    def predict_log_proba(self, X: Rows) -> Array:
        """Return the (n, K) log probabilities of the rows of `X`."""
        return self._compute_output(Model.predict_log_proba, X)

    def decision_function(self, X: Rows) -> Array:
        """Return the (n, K) scores or, for two classes, the (n,) log odds of the second.

        They are finite, as calibration requires: a class of probability 0 scores far below the
        others.
        """
        check_is_fitted(self)
        is_binary = len(self.classes_) == 2
        scores = self._compute_output(Model.predict_log_proba if is_binary else Model.scores, X)
        infinite_mask = np.isneginf(scores)
        if infinite_mask.any():
            min_finite = scores.min(axis=1, keepdims=True, where=~infinite_mask, initial=np.inf)
            scores = np.where(infinite_mask, min_finite - _UNDERFLOW_SCORE_GAP, scores)
        return scores[:, 1] - scores[:, 0] if is_binary else scores

    @property
    def model_(self) -> Model:
        # NotFittedError is an AttributeError, which dir() and the notebook display ignore.
        try:
            model = self._get_model()
        except ValueError as error:
            raise NotFittedError(str(error)) from error
        if model is None:
            raise NotFittedError("There is no model_, as only one class has positive weight.")
        return model

    @property
    def priors_(self) -> Floats:
        return self._insert_zero_weight_classes(self.model_.priors, 0.0)

    @property
    def means_(self) -> Floats:
        return self._insert_zero_weight_classes(self.model_.means, np.nan)

    @property
    def covariance_(self) -> Floats:
        try:
            return self._insert_zero_weight_classes(self.model_.covariances, np.nan)
        except ValueError as error:
            raise NotFittedError(str(error)) from error

    def _make_config(self, groups: object = None) -> FitConfig:
        """Validate the parameters, and whether the method accepts `groups`."""
        options = {name: getattr(self, name) for name in Options.__annotations__}
        return FitConfig.from_arguments(self.method, options, groups)

    def _copy_fit_options(self) -> dict[str, Any]:
        """Copy the arguments of `Statistics.fit`, so that a later `set_params` has no effect."""
        names = "method", "priors", *Options.__annotations__
        return {name: deepcopy(getattr(self, name)) for name in names}

    def _get_model(self) -> Model | None:
        """Return the model, fitting it if needed, or None if only one class has positive weight."""
        if self.__dict__.get("_model") is None:
            check_is_fitted(self)
            if self._statistics is not None:
                self._model = _fit_model(self._statistics, self.classes_, self._fit_options)
        return self._model

    def _compute_output(
        self,
        method: Callable[..., Array],
        X: Rows,
        single_class_value: float = 0.0,
        zero_weight_value: float = -np.inf,
    ) -> Array:
        """Call the `Model` `method` on `X`, and return (n, K) values in the order of `classes_`.

        A class with zero weight gets `zero_weight_value`. If only one class has positive weight,
        it gets `single_class_value`. The defaults are the logs of the probabilities 0 and 1.
        """
        model = self._get_model()
        if model is None:
            values = np.full((self._count_valid_rows(X), 1), single_class_value)
        else:
            rows = self._check_input(X)
            values = method(model, rows, nan_policy=self.nan_policy, workers=self.workers)
        return self._insert_zero_weight_classes(values, zero_weight_value, axis=1)

    def _insert_zero_weight_classes(self, values: Array, fill_value: float, axis: int = 0) -> Array:
        """Extend `axis` of `values` from the model's classes to `classes_`, with `fill_value`."""
        if len(self._weighted_classes) == len(self.classes_):
            return values
        weighted_indices = np.searchsorted(self.classes_, self._weighted_classes)
        zero_weight_indices = np.setdiff1d(np.arange(len(self.classes_)), weighted_indices)
        insertion_indices = np.searchsorted(weighted_indices, zero_weight_indices)
        return np.insert(values, insertion_indices, fill_value, axis=axis)

    def _count_valid_rows(self, X: Rows) -> int:
        """Validate `X` as a model would, and return its number of rows."""
        table = as_table(self._check_input(X))
        allow_nan = check_nan_policy(self.nan_policy)
        for batch in gen_batches(table.n_rows, _CHECK_BLOCK_ROWS):
            table.check_finite(batch.start, batch.stop, allow_nan=allow_nan)
        return table.n_rows

    def _update_statistics(
        self, statistics: Statistics, X: Rows, y: Any, sample_weight: Any, groups: Any, reset: bool
    ) -> tuple[Table, Array]:
        """Validate a chunk and add it to `statistics`. `reset` is as in `_check_input`.

        Returns the table of `X`, and sorted classes that include every label in `y`, even one with
        zero weight.
        """
        if y is None:
            raise ValueError("QDAClassifier requires y to be passed, but the target y is None.")
        labels = as_array(y, "y")
        if labels.ndim != 1:
            column_or_1d(labels, warn=True)
        table: Rows = as_table(self._check_input(X, reset))
        # A sequence is passed unconverted, which keeps the types of its labels. Any other y is
        # passed as an array, which drops its index.
        labels = as_labels(y if isinstance(y, Sequence) else labels, table.n_rows)
        groups = None if groups is None else as_labels(groups, table.n_rows, "groups")
        statistics.update(
            table,
            labels,
            sample_weight,
            groups=groups,
            nan_policy=self.nan_policy,
            workers=self.workers,
        )
        classes = statistics.classes if sample_weight is None else _find_unique_labels(labels, "y")
        return table, classes

    def _set_feature_attributes(self, X: Rows, table: Table) -> None:
        """Set `n_features_in_`, and set or delete `feature_names_in_`, from the `table` of `X`."""
        validate_data(self, X if _is_sklearn_frame(X) else np.empty((0, 0)), skip_check_array=True)
        self.n_features_in_ = table.n_features
        if _has_string_names(table):
            self.feature_names_in_ = np.array(table.names, dtype=object)

    def _check_input(self, X: Rows, reset: bool = False) -> Any:
        """Validate `X` by scikit-learn's conventions, and return an (n, p) array or a `Table`.

        Unless `reset`, its features must be those seen in `fit`. NaN is not checked here, as the
        model detects it in its own pass over the rows.
        """
        if reset:
            return self._make_table(X, schema=None)
        fitted_names = self.__dict__.get("feature_names_in_")
        names = None if fitted_names is None else tuple(fitted_names)
        n_features = self.n_features_in_

        # Fast paths: a list of lists or of dicts, and a numeric array.
        if type(X) is list and X and (type(X[0]) is dict) == (names is not None):
            rows = read_literal_rows(X, n_features, names)
            if rows is not None and rows.ndim == 2:
                return rows
        if (
            type(X) is np.ndarray
            and X.dtype.kind in "fiu"
            and X.shape[1:] == (n_features,)
            and len(X)
            and names is None
        ):
            return X

        table = self._make_table(X, Schema(names, n_features))
        if (table.names, table.n_features) == (names, n_features):
            return table
        if _is_sklearn_frame(X):
            validate_data(self, X, reset=False, skip_check_array=True)
        elif table.names is None:
            validate_data(self, np.empty((0, table.n_features)), reset=False, skip_check_array=True)
        elif names is not None:  # X has names that scikit-learn cannot read
            return table.align_columns(names, n_features)
        return table

    def _make_table(self, X: Rows, schema: Schema | None) -> Table:
        """Convert `X` to a non-empty 2-D table, or raise the error that `check_array` raises.

        `schema` identifies vector columns, and the fields that records omit.
        """
        table = make_container_table(X, schema)
        if table is None and _is_unsupported_by_check_array(X):
            table = as_table(X, any_shape=True)
        is_2d = table is not None and table.leading_shape is None
        if table and is_2d and table.has_record_rows and schema and schema.names is not None:
            table = table.align_columns(*schema)
        if table is None or not is_2d or not table.n_rows * table.n_features:
            if table is not None:  # check_array raises its own error for an array of this shape
                X = np.broadcast_to(0.0, (*table.row_shape, table.n_features))
            return as_table(check_array(X, ensure_all_finite=False, estimator=self))
        if _is_sklearn_frame(X) and not _has_string_names(table):
            return table._replace(names=None)  # scikit-learn accepts only strings as names
        return table


def _is_sklearn_frame(X: Rows) -> bool:
    """Whether scikit-learn reads the column names of `X`, and so requires them in `fit`'s order."""
    return any(is_instance_of(X, *frame_type) for frame_type in _SKLEARN_FRAME_TYPES)


def _is_unsupported_by_check_array(X: Rows) -> bool:
    """Whether `check_array` would drop the mask of `X`, or reject its dtype or its protocol."""
    if np.ma.isMaskedArray(X) or (hasattr(X, "__dlpack__") and not hasattr(X, "__array__")):
        return True
    array = X[0] if isinstance(X, list | tuple) and X else X
    return any(name in str(getattr(array, "dtype", "")) for name in ("bfloat16", "float8"))


def _has_string_names(table: Table) -> bool:
    return table.names is not None and all(isinstance(name, str) for name in table.names)


def _find_unique_labels(labels: Any, name: str) -> Array:
    """Validate `labels`, the argument `name`, and return their sorted unique values."""
    return encode_labels(labels, len(labels), name)[0]


def _fit_model(statistics: Statistics, classes: Array, options: dict[str, Any]) -> Model | None:
    """Fit `statistics` with `options`, whose priors have an entry for each of `classes`.

    The model omits classes with zero weight. Returns None if that leaves one class of several.
    """
    priors = options["priors"]
    weighted_classes = statistics.classes
    if priors is not None and len(classes) > len(weighted_classes):
        priors = check_priors(priors, classes, np.empty(0))
        priors = priors[np.searchsorted(classes, weighted_classes)]
    if len(weighted_classes) == 1 < len(classes):
        return None
    return statistics.fit(**options | {"priors": priors})
