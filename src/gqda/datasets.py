"""The seven simulated cases of Yang and Cheng (2018), with their true parameters."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from gqda._input import as_real_array, check_choice, check_covariance_size, check_integer
from gqda._types import Array, Floats

__all__ = ["Case", "make_case"]

# The key under which each field of Case is pickled. Released pickles fix the keys.
_PICKLE_KEY_BY_FIELD = {
    "X": "X",
    "y": "y",
    "means": "means",
    "covariances": "covariances",
    "distribution": "distribution",
    "_covariance_sqrt": "_root",
}


@dataclass(frozen=True, eq=False)
class Case:
    """Training rows of classes 0 and 1, and the distributions they came from.

    Attributes
    ----------
    X : ndarray, shape (n₀ + n₁, p)
    y : ndarray, shape (n₀ + n₁,)
    means : ndarray, shape (2, p)
    covariances : ndarray, shape (2, p, p)
    distribution : {"t", "normal"}
    """

    X: Floats
    y: Array
    means: Floats
    covariances: Floats
    distribution: str
    # Class 1's symmetric square root Σ^½, of shape (p, p), or (p,) if Σ is diagonal
    _covariance_sqrt: Floats = field(repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return {key: getattr(self, name) for name, key in _PICKLE_KEY_BY_FIELD.items()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, key in _PICKLE_KEY_BY_FIELD.items():
            object.__setattr__(self, name, state[key])  # the dataclass is frozen

    @property
    def fourth_moment(self) -> float:
        """The fourth moment of the standardized entries, for `gqda.theory.error_rates`."""
        return 9.0 if self.distribution == "t" else 3.0

    def sample(
        self, n: int | tuple[int, int], rng: int | np.random.Generator | None = None
    ) -> tuple[Floats, Array]:
        """Draw new rows from the two classes.

        Parameters
        ----------
        n : int or pair of int
            The number of rows in each class.
        rng : int or numpy.random.Generator, optional
            The seed or generator.

        Returns
        -------
        X : ndarray, shape (n₀ + n₁, p)
            The rows of class 0, followed by those of class 1.
        y : ndarray, shape (n₀ + n₁,)
        """
        counts = [check_integer(count, "n", 0) for count in (n if np.iterable(n) else (n, n))]
        if len(counts) != 2:
            raise ValueError(f"n must be an integer or a pair of integers, got {n}.")
        generator = np.random.default_rng(rng)
        shape = (sum(counts), self.means.shape[1])
        if self.distribution == "t":
            X = generator.standard_t(5, shape) * math.sqrt(3 / 5)  # scaled to variance 1
        else:
            X = generator.standard_normal(shape)
        class_1_rows = X[counts[0] :]
        if self._covariance_sqrt.ndim == 1:
            class_1_rows *= self._covariance_sqrt
        else:
            class_1_rows[:] = class_1_rows @ self._covariance_sqrt
        class_1_rows += self.means[1]
        return X, np.repeat([0, 1], counts)


def make_case(
    case: int,
    n: int | tuple[int, int],
    p: int,
    *,
    mean_shift: float = 0.0,
    distribution: Literal["t", "normal"] = "t",
    rng: int | np.random.Generator | None = None,
) -> Case:
    """Draw a two-class problem. Class 0 has covariance I, and class 1 has Σ.

    With k = 3⌊√p⌋, at most p:

    ====  ================================================================
    Case  Σ
    ====  ================================================================
    1, 2  2I, 3I
    3, 4  randomly rotated, with eigenvalues uniform on (1.5, 2.5), (2.5, 3.5)
    5, 6  diagonal: the first k variances are 4, 5, and the rest 1
    7     diagonal: k variances, chosen at random, are 4
    ====  ================================================================

    Parameters
    ----------
    case : int from 1 to 7
    n : int or pair of int
        The number of rows in each class.
    p : int
        The number of features.
    mean_shift : float
        Class 1's mean is uniform on (-mean_shift, mean_shift) in each feature. Class 0's is 0.
    distribution : {"t", "normal"}
        A row is Σ^½ times independent entries of variance 1: Student's t(5), or Gaussian.
    rng : int or numpy.random.Generator, optional
        The seed or generator.

    Examples
    --------
    >>> case = gqda.datasets.make_case(5, n=(200, 400), p=100, rng=0)
    >>> case.X.shape
    (600, 100)
    >>> optimal = gqda.Model.from_parameters(case.means, case.covariances)
    """
    check_choice(case, "case", range(1, 8))
    check_choice(distribution, "distribution", ("t", "normal"))
    check_covariance_size(2, check_integer(p, "p", 1))
    max_shift = float(as_real_array(mean_shift, "mean_shift"))
    generator = np.random.default_rng(rng)
    covariance, covariance_sqrt = _draw_covariance(case, p, generator)
    # Adding 0.0 converts −0.0 to 0.0 when max_shift is 0.
    class_1_mean = max_shift * generator.uniform(-1, 1, p) + 0.0
    empty_case = Case(
        X=np.empty((0, p)),
        y=np.empty(0),
        means=np.stack([np.zeros(p), class_1_mean]),
        covariances=np.stack([np.eye(p), covariance]),
        distribution=distribution,
        _covariance_sqrt=covariance_sqrt,
    )
    X, y = empty_case.sample(n, generator)
    return replace(empty_case, X=X, y=y)


def _draw_covariance(case: int, p: int, generator: np.random.Generator) -> tuple[Floats, Floats]:
    """Return class 1's covariance Σ (p, p), and Σ^½: of shape (p, p), or (p,) if Σ is diagonal."""
    if case in (3, 4):
        rotation = np.linalg.qr(generator.standard_normal((p, p)))[0]
        eigenvalues = generator.uniform(case - 1.5, case - 0.5, p)
        scaled_rotation = rotation * eigenvalues**0.25
        covariance_sqrt = scaled_rotation @ scaled_rotation.T
        return covariance_sqrt @ covariance_sqrt.T, covariance_sqrt
    if case <= 2:
        variances = np.full(p, case + 1.0)
    else:
        variances = np.ones(p)
        feature_order = generator.permutation(p) if case == 7 else np.arange(p)
        variances[feature_order[: 3 * math.isqrt(p)]] = 5 if case == 6 else 4
    return np.diag(variances), np.sqrt(variances)
