"""The fitted model that every method returns."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from gqda._backends import output_specs as specs
from gqda._backends.cpu.dispatch import create_cpu_predictor
from gqda._backends.dispatch import compute_output
from gqda._backends.predictor import Cache
from gqda._input import check_covariance_size, check_priors
from gqda._model.archive import read_archive, write_archive
from gqda._model.explanation import Explanation
from gqda._model.optimal import build_optimal_parameters
from gqda._model.parameters import Parameters
from gqda._model.serialization import deserialize_parameters, serialize_parameters
from gqda._rules.float32 import check_float32_accuracy
from gqda._rules.mixture import Mixture
from gqda._rules.screening import Screening
from gqda._types import Array, File, Floats, Names, NanPolicy, Priors, Rows


class Model:
    """A fitted classifier, from `fit`, `Statistics.fit`, `load` or `Model.from_parameters`.

    A model is immutable, so threads can share it.

    The scoring methods take `Z`: an (n, p) array, sparse matrix or data frame, or records such as
    dicts. Columns are matched by name if the model has names. If `Z` has shape (..., p), the result
    keeps the leading axes; so a 1-D `Z` or one record gives a result with no row axis. `workers`
    is the maximum thread count. The default, like -1, allows all CPUs within the process's
    affinity, its container's quota and ``OMP_NUM_THREADS``. Results do not depend on it. An array
    of torch, JAX or CuPy gives results of the same type, on its device.

    A missing value (NaN, None, a null or a masked entry) is an error, unless `nan_policy` is
    ``"omit"``: then each row is scored on its observed features, and a row with none gets the
    priors. A screening model does not support that. Infinity is always an error.

    Examples
    --------
    >>> model = gqda.Model.from_parameters([[0, 0], [0, 0]], [np.eye(2), 4 * np.eye(2)])
    >>> model.predict([[0.5, 0.5], [3.0, 0.0]])
    array([0, 1])
    """

    __module__ = "gqda"
    __slots__ = ("__weakref__", "_parameters", "_predictor")

    def __init__(self, parameters: Parameters, rule_cache: Cache | None = None) -> None:
        if not isinstance(parameters, Parameters):
            raise TypeError("Make a Model with gqda.fit, gqda.load or Model.from_parameters.")
        for value in parameters:
            if isinstance(value, np.ndarray):
                _make_read_only(value)
        self._parameters = parameters
        self._predictor = create_cpu_predictor(parameters, rule_cache)

    @classmethod
    def from_parameters(
        cls,
        means: Rows,
        covariances: ArrayLike,
        priors: Priors = None,
        classes: ArrayLike | None = None,
    ) -> Model:
        """The optimal rule for known Gaussians.

        Parameters
        ----------
        means : array_like or data frame, shape (K, p)
            Column names are kept.
        covariances : array_like, shape (K, p, p)
            Symmetric positive definite.
        priors : optional
            As in `fit`; equal by default.
        classes : array_like, shape (K,), optional
            The labels, kept in this order; 0 to K − 1 by default.
        """
        return cls(build_optimal_parameters(means, covariances, priors, classes))

    # Scoring

    def predict(
        self,
        Z: Rows,
        costs: ArrayLike | None = None,
        *,
        nan_policy: NanPolicy = "raise",
        workers: int | None = None,
    ) -> Array:
        """The label of each row: that of the largest score, and the first class on a tie.

        With `costs`, a (K, K) matrix indexed ``[true, predicted]``, the label of least expected
        cost. A pandas frame is matched by label. A class of prior 0 is never predicted.
        """
        output = specs.LABELS if costs is None else specs.MIN_COST_LABELS
        labels: Array = compute_output(self._predictor, output, Z, nan_policy, workers, costs)
        return labels

    def predict_proba(
        self, Z: Rows, *, nan_policy: NanPolicy = "raise", workers: int | None = None
    ) -> Array:
        """The (n, K) probabilities: the softmax of `scores`."""
        probabilities: Array = compute_output(
            self._predictor, specs.PROBABILITIES, Z, nan_policy, workers
        )
        return probabilities

    def predict_log_proba(
        self, Z: Rows, *, nan_policy: NanPolicy = "raise", workers: int | None = None
    ) -> Array:
        """The (n, K) log probabilities, which stay finite where the probabilities underflow."""
        logs: Array = compute_output(
            self._predictor, specs.LOG_PROBABILITIES, Z, nan_policy, workers
        )
        return logs

    def scores(
        self, Z: Rows, *, nan_policy: NanPolicy = "raise", workers: int | None = None
    ) -> Array:
        """The (n, K) scores. `explain` splits them into terms."""
        scores: Array = compute_output(self._predictor, specs.SCORES, Z, nan_policy, workers)
        return scores

    def squared_mahalanobis(
        self, Z: Rows, *, nan_policy: NanPolicy = "raise", workers: int | None = None
    ) -> Array:
        """The (n, K) squared Mahalanobis distances. A screening model has none.

        A mixture's are to each class's nearest component, on the warped features.
        """
        distances: Array = compute_output(
            self._predictor, specs.SQUARED_MAHALANOBIS, Z, nan_policy, workers
        )
        return distances

    def typicality(
        self, Z: Rows, *, nan_policy: NanPolicy = "raise", workers: int | None = None
    ) -> Array:
        """The (n, K) p-values for "this row could come from class k". A screening model has none.

        A row whose largest value is small belongs to no class. The fixed rules assume Gaussian
        classes; auto and mixture rank the row among each class's held-out distances.
        """
        p_values: Array = compute_output(self._predictor, specs.TYPICALITY, Z, nan_policy, workers)
        return p_values

    def log_density(
        self, Z: Rows, *, nan_policy: NanPolicy = "raise", workers: int | None = None
    ) -> Array:
        """The (n, K) log of each class's normalized density. A screening model has none.

        That is the Gaussian with `means` and `covariances` or, if `degrees_of_freedom` is a number
        ``df``, Student's t with those same moments: its shape is ``covariances * (df - 2) / df``.
        A mixture's is a sum of these, in the original units. No prior or calibration enters.
        """
        logs: Array = compute_output(self._predictor, specs.LOG_DENSITY, Z, nan_policy, workers)
        return logs

    def explain(
        self, Z: Rows, *, nan_policy: NanPolicy = "raise", workers: int | None = None
    ) -> Explanation:
        """Each score split into its prior, volume, distance and correction terms."""
        arrays = compute_output(self._predictor, specs.SCORE_TERMS, Z, nan_policy, workers)
        parameters = self._parameters
        return Explanation(parameters.classes, *arrays, feature_names=parameters.names)  # type: ignore[misc]

    def contributions(self, Z: Rows, baseline: Rows = None) -> Array:
        """(n, K, p): each feature's contribution to ``scores(Z) - scores(baseline)``.

        `baseline` is one row, in any form that `Z` may take, and by default the training mean.
        With Gaussian tails and one component a class, these are the Shapley values. They do not
        depend on the features' units or on the priors. A screening model has none.
        """
        values: Array = compute_output(self._predictor, specs.CONTRIBUTIONS, Z, argument=baseline)
        return values

    # New models

    def with_priors(self, priors: Priors) -> Model:
        """This model with other priors, given as in `fit`. Nothing is refitted or copied."""
        priors = check_priors(priors, self.classes, self._parameters.default_priors)
        return Model(self._parameters._replace(priors=priors), self._predictor.rule_cache)

    def astype(self, dtype: DTypeLike) -> Model:
        """This model, computing and returning float32 (about twice as fast) or float64.

        The parameters stay in float64, so the conversion can be undone. Raises ValueError if the
        model is too ill-conditioned for float32.
        """
        name = np.dtype(dtype).name
        if name not in ("float32", "float64"):
            raise ValueError(f"dtype must be float32 or float64, not {name}.")
        if name == self._parameters.dtype:
            return self
        if name == "float32":
            check_float32_accuracy(self._parameters.rule, self.classes)
        return Model(self._parameters._replace(dtype=name))

    def save(self, path: File) -> None:
        """Write the model to exactly `path`, or to a binary file object, as an ``.npz`` for `load`.

        A file already at the path is replaced atomically: it stays intact if writing is
        interrupted. It keeps its mode and, if the process may set it, its owner.
        """
        write_archive(serialize_parameters(self._parameters), path)

    def __getstate__(self) -> dict[str, Array]:
        return serialize_parameters(self._parameters)

    def __setstate__(self, arrays: dict[str, Array]) -> None:
        Model.__init__(self, deserialize_parameters(arrays))

    def __repr__(self) -> str:
        n_classes, n_features = self.means.shape
        details = f"{n_classes} class{'es' * (n_classes > 1)}, {n_features} features"
        if self.method == "mixture":
            details += f", {self.components.sum()} components, warp={self.warp}"
        if self.rank is not None:
            details += f", rank={self.rank}"
        if self._parameters.tuning:
            details += (
                f", shrinkage={self.shrinkage:.3g}, pooling={self.pooling:.3g}"
                f", leave_one_out_error={self.leave_one_out_error:.3g}"
            )
        if self.screen_size:
            details += f", screen_size={self.screen_size}"
        return f"<gqda.Model {self.method}, {self.dtype}: {details}>"

    # Attributes

    @property
    def method(self) -> str:
        """The method that was fitted, or ``"optimal"`` from `from_parameters`."""
        return self._parameters.method

    @property
    def dtype(self) -> np.dtype[Any]:
        """The precision of the scoring and of its results."""
        return np.dtype(self._parameters.dtype)

    @property
    def classes(self) -> Array:
        """The (K,) labels, in the order of every output's columns. `fit` sorts them."""
        return self._parameters.classes

    @property
    def feature_names(self) -> Names | None:
        """The column names seen in training, if there were any."""
        return self._parameters.names

    @property
    def priors(self) -> Floats:
        """The (K,) priors, which sum to 1."""
        return self._parameters.priors

    @property
    def counts(self) -> Floats:
        """Each class's effective size (Σw)²/Σw²: its row count, if the weights are equal."""
        counts = self._parameters.counts
        return _make_read_only(np.full(len(self.classes), np.inf)) if counts is None else counts

    @property
    def means(self) -> Floats:
        """The (K, p) class means."""
        return self._parameters.rule.means

    @property
    def covariances(self) -> Floats:
        """The (K, p, p) covariances of the classes.

        Auto's are shrunk, pooled, and scaled so that a class's new rows lie at a squared distance
        of p on average. They give a constant column a variance of 1. A model that does not store
        full matrices builds them on each request, and raises ValueError past the size limit. A
        mixture raises ValueError too, unless it has fallen back to auto's model.
        """
        n_classes, n_features = self.means.shape
        check_covariance_size(
            n_classes, n_features, "The model holds a smaller form, and scores as usual."
        )
        return _make_read_only(self._parameters.rule.compute_covariances())

    @property
    def log_dets(self) -> Floats:
        """The (K,) log-determinants of `covariances`.

        A screening model computes them on request, and gives -inf for a singular class.
        """
        return _make_read_only(self._parameters.rule.compute_covariance_log_dets())

    @property
    def degrees_of_freedom(self) -> float | None:
        """The degrees of freedom of Student's t, if auto or mixture chose it; otherwise None."""
        gaussian = self._parameters.rule.gaussian
        return gaussian.adjustment.degrees_of_freedom if gaussian else None

    @property
    def rank(self) -> int | None:
        """The number of class-specific directions, in addition to a shared covariance.

        None if there is no shared covariance, as in a dense model.
        """
        gaussian = self._parameters.rule.gaussian
        return gaussian.covariances.rank if gaussian else None

    @property
    def components(self) -> Array:
        """The (K,) numbers of components in the classes. Only a mixture has more than 1."""
        rule = self._parameters.rule
        if isinstance(rule, Mixture):
            return _make_read_only(np.diff(rule.component_offsets))
        return _make_read_only(np.ones(len(self.classes), np.intp))

    @property
    def warp(self) -> bool:
        """Whether a mixture warps the features."""
        rule = self._parameters.rule
        return isinstance(rule, Mixture) and rule.warp is not None

    @property
    def screen_size(self) -> int | None:
        """How many features a screening rule uses for each row; otherwise None."""
        rule = self._parameters.rule
        return rule.screen_size if isinstance(rule, Screening) else None

    @property
    def shrinkage(self) -> float | None:
        """The weight on the diagonal target: the mean of `class_shrinkages`.

        This, `shrinkage_target`, `pooling` and `leave_one_out_error` are None for all methods but
        auto and mixture.
        """
        return self._parameters.tuning.shrinkage if self._parameters.tuning else None

    @property
    def class_shrinkages(self) -> Floats | None:
        """The (K,) shrinkages, which differ only where that scored better."""
        return self._parameters.tuning.class_shrinkages if self._parameters.tuning else None

    @property
    def shrinkage_target(self) -> str | None:
        """The name of the diagonal target that was chosen."""
        return self._parameters.tuning.target if self._parameters.tuning else None

    @property
    def pooling(self) -> float | None:
        """The weight on the pooled covariance."""
        return self._parameters.tuning.pooling if self._parameters.tuning else None

    @property
    def leave_one_out_error(self) -> float | None:
        """The error rate on held-out rows, at the class proportions of the training data."""
        return self._parameters.tuning.leave_one_out_error if self._parameters.tuning else None


def check_model(model: object) -> None:
    """Raise TypeError unless `model` is a `Model`."""
    if not isinstance(model, Model):
        raise TypeError(
            f"model must be a gqda.Model, but it is a {type(model).__name__}. "
            "For a fitted QDAClassifier, pass its model_."
        )


def _make_read_only(array: Array) -> Array:
    array.flags.writeable = False
    return array


def restore_model(arrays: dict[str, Array]) -> Model:
    """Return the model stored in the named `arrays`."""
    return Model(deserialize_parameters(arrays))


def load(path: File) -> Model:
    """Read a model that `Model.save` wrote, from a path or a binary file object. No code is run.

    Raises
    ------
    ValueError
        If the file is damaged, altered, not a model, or from a later version of gqda.
    """
    return Model(read_archive(path, deserialize_parameters))
