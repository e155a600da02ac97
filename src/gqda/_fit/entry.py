"""The entry point `gqda.fit`, which fits rows in memory in one call."""

from numpy.typing import ArrayLike

from gqda._fit.options import FitConfig, Options
from gqda._fit.progress import show_progress
from gqda._fit.statistics import InMemoryStatistics
from gqda._model.model import Model
from gqda._types import Correction, Method, NanPolicy, Outliers, Priors, Rows


def fit(
    X: Rows,
    y: ArrayLike | None = None,
    method: Method = "auto",
    *,
    priors: Priors = None,
    sample_weight: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    nan_policy: NanPolicy = "raise",
    correction: Correction | None = None,
    screen_size: int | None = None,
    shrinkage: float | None = None,
    pooling: float | None = None,
    rank: int | None = None,
    components: int | None = None,
    warp: bool | None = None,
    outliers: Outliers = "auto",
    progress: bool = False,
    workers: int | None = None,
) -> Model:
    """Fit a quadratic discriminant model. An option that the method does not use is an error.

    Parameters
    ----------
    X : array_like or data frame, shape (n, p)
        Real numbers, in any units. Column names are kept.
    y : array_like, shape (n,), optional
        Labels: strings, integers, bools or integer-valued floats. With None, all rows are of one
        class, 0, and the model's `typicality` detects novel rows.
    method : {"auto", "mixture", "plugin", "generalized", "subgroup", "componentwise"}
        ``"auto"`` tunes its shrinkage and calibration on held-out rows, and fits any data.
        ``"mixture"`` also warps the features and gives a class several Gaussians, where that lowers
        the held-out loss. It takes every option of auto's except `shrinkage` and `pooling`.
        ``"plugin"`` is textbook QDA, and ``"generalized"`` corrects it for the dimension; both
        need more rows than features in each class. The two screenings score each row on
        `screen_size` features.
    priors : "uniform", sequence or mapping, optional
        In the order of the sorted classes, or by label; they are normalised. The default is
        each class's proportion of the total weight.
    sample_weight : array_like, shape (n,), optional
        Relative weights. A row of weight 0 is ignored.
    groups : array_like, shape (n,), optional
        For auto: a label for each row's patient, speaker or other source. The rows of a group are
        held out together. Without it, auto detects groups and time series itself.
    nan_policy : {"raise", "omit"}
        For auto: with ``"omit"``, a row with missing values contributes its observed values.
    correction : {"asymptotic", "exact"}, optional
        For generalized and the screenings. The default is ``"asymptotic"``.
    screen_size : int, optional
        For the screenings. The default is 3⌊√p⌋, at most p and at most half the smallest class.
    shrinkage, pooling : float from 0 to 1, optional
        For auto: a fixed weight for the diagonal target, or for the pooled covariance.
    rank : int, optional
        For auto: the number of class-specific directions, added to a shared covariance. With p or
        more the model is dense. The default is the lowest rank that costs no accuracy.
    components : int, optional
        For mixture: the number of components in each class, reduced if one would have fewer than 8
        distinct rows. By default it is chosen on held-out rows, from 1 to 64.
    warp : bool, optional
        For mixture: whether to transform skewed and heavy-tailed columns, each by an asinh. By
        default that is chosen on held-out rows.
    outliers : {"auto", "keep"}
        For auto: by default a value far beyond the rest of its column counts as missing, unless
        such values predict the class or form a mode of their own. ``"keep"`` uses every value as
        it is, as the fixed rules do.
    progress : bool
        Show a progress bar on standard error.
    workers : int, optional
        The maximum thread count for the pass over the rows, as when scoring. The model does not
        depend on it.

    Raises
    ------
    SingularCovarianceError
        If a class's covariance is singular, for a method other than auto or mixture.

    Warns
    -----
    UserWarning
        If auto or mixture excludes outliers, such as -9999 for a failed reading.

    Examples
    --------
    >>> case = gqda.datasets.make_case(2, n=100, p=40, rng=0)
    >>> model = gqda.fit(case.X, case.y)
    >>> Z, truth = case.sample(500, rng=1)
    >>> bool(np.mean(model.predict(Z) != truth) < 0.1)
    True
    """
    options = Options(
        correction=correction,
        screen_size=screen_size,
        shrinkage=shrinkage,
        pooling=pooling,
        rank=rank,
        components=components,
        warp=warp,
        outliers=outliers,
        progress=progress,
    )
    statistics = InMemoryStatistics(FitConfig.from_arguments(method, options, groups))
    with show_progress(progress):
        statistics.update(
            X, y, sample_weight, groups=groups, nan_policy=nan_policy, workers=workers
        )
        return statistics.fit(method, priors=priors, **options)
