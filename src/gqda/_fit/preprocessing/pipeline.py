"""From a summary to training sets: cleaned, imputed, weighted, and in a canonical order."""

import os
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np

from gqda._fit.moments import Moments
from gqda._fit.preprocessing.imputation import fill_with_class_means, impute_missing_values
from gqda._fit.preprocessing.interpolation import find_interpolated_rows, find_unverifiable_classes
from gqda._fit.preprocessing.multiplicity import cap_point_masses, count_observations
from gqda._fit.preprocessing.outliers import LabelledRows, attenuate_sentinels, find_outliers
from gqda._fit.preprocessing.refinement import extrapolate_limits, refine_moments
from gqda._fit.preprocessing.training_set import TrainingSet, make_slices
from gqda._fit.sampling import SampleRows
from gqda._fit.summary import Summary
from gqda._types import Array, Floats

_PACKAGE_PREFIX = f"{Path(__file__).parents[2]}{os.sep}"


def prepare_training_sets(
    summary: Summary, outliers: str = "auto", for_mixture: bool = False, warns: bool = True
) -> list[TrainingSet]:
    """Build the training set of `summary`, with the option `outliers` of `gqda.fit`.

    If sentinel values predict the class, a second set has them attenuated, unless `for_mixture`.
    If `warns`, outliers raise a warning.
    """
    data, rows = _make_raw_training_set(summary, for_mixture)
    assert summary.sample is not None
    limits = np.outer([-np.inf, np.inf], np.ones(data.n_features))
    outlier_mask = np.zeros(data.rows.shape, bool)
    if outliers != "auto":
        return [_clean_training_set(data, outlier_mask, summary, limits)]

    counts = np.maximum(rows.weights / np.median(rows.weights), 1).round(9)
    labelled = LabelledRows(data.rows, data.codes, counts, np.bincount(data.codes, counts))
    report = find_outliers(labelled)
    if report:
        outlier_mask = report.outlier_mask
    if not summary.sample.is_complete:
        limits = extrapolate_limits(data.rows, outlier_mask, data.n_seen)
    if warns:
        _warn_about_outliers(summary, rows, outlier_mask, limits)
    if not (report and report.sentinel_bands):
        return [_clean_training_set(data, outlier_mask, summary, limits)]

    # New rows will repeat a sentinel that predicts the class, so its copies count in full.
    observation_counts = data.observation_counts.copy()
    for band in report.sentinel_bands:
        observation_counts[band.rows] = np.maximum(observation_counts, counts)[band.rows]
    with_sentinels = replace(data, observation_counts=observation_counts)
    training_sets = [_clean_training_set(with_sentinels, outlier_mask, summary, limits)]
    if not for_mixture:
        values = attenuate_sentinels(labelled, report.sentinel_bands)
        attenuated = replace(data, rows=values, validation_rows=data.rows)
        training_sets.append(_clean_training_set(attenuated, outlier_mask, summary, limits=None))
    return training_sets


def _make_raw_training_set(summary: Summary, for_mixture: bool) -> tuple[TrainingSet, SampleRows]:
    """Wrap the sampled rows of `summary` that have a positive weight. Also returns those rows."""
    moments = summary.moments
    sample = summary.sample
    if sample is None:
        raise ValueError(
            'method="auto" needs a sample of rows, as does "mixture", and these statistics have '
            "sample_size=0. Gather them with the default sample_size, or choose "
            'method="generalized".'
        )
    rows = sample.rows
    fractions = sample.compute_fractions(moments.weights)
    if not fractions.all():
        rows = rows.take(fractions > 0)
        fractions = fractions[fractions > 0]
    codes = rows.codes.astype(np.intp)
    data = TrainingSet(
        rows=rows.values,
        codes=codes,
        fractions=fractions,
        influences=rows.weights / moments.weights[codes],
        observation_counts=count_observations(rows.values, codes, rows.weights),
        groups=rows.groups if sample.has_groups else None,
        moments=moments,
        input_indices=rows.positions,
        default_priors=moments.proportions,
        for_mixture=for_mixture,
    )
    return data, rows


def _clean_training_set(
    data: TrainingSet, outlier_mask: Array, summary: Summary, limits: Floats | None
) -> TrainingSet:
    """Drop or impute the invalid values of the sample `data`, sort it, and compute its moments.

    The moments include the rows of `summary` outside the sample, within the (2, p) `limits`. If
    `limits` is None, or the sample had to be reweighted, they come from the sample alone.
    """
    assert summary.sample is not None
    is_complete = summary.sample.is_complete
    data, missing_mask = _replace_invalid_values(data, outlier_mask, summary.moments)
    influences = data.influences  # in the moments of all rows
    data = data.reweight(data.fractions)
    order, class_ranks = _find_canonical_order(data)
    data = replace(data.select_rows(order), class_ranks=class_ranks)
    influences = influences[order]
    missing_mask = missing_mask[order]

    is_interpolated = find_interpolated_rows(data)
    if is_interpolated.any():
        data = _drop_interpolated_rows(data, is_interpolated, is_complete)
        missing_mask = missing_mask[~is_interpolated]
        limits = None
    capped = cap_point_masses(data.rows, data.codes, data.fractions)
    if capped is not None:
        data = replace(data, validation_factors=data.fractions / capped).reweight(capped)
        limits = None
    if is_complete or limits is None:
        data = _weight_classes_by_size(data)
    if missing_mask.any():
        data = impute_missing_values(data, missing_mask)
    if is_complete or limits is None or summary.split is None:
        return data
    return _include_unsampled_rows(data, summary, limits, influences, missing_mask)


def _replace_invalid_values(
    data: TrainingSet, outlier_mask: Array, totals: Moments
) -> tuple[TrainingSet, Array]:
    """Drop the rows that are mostly in `outlier_mask`, and put class means for other outliers and
    for NaN. Also returns the (n, p) mask of those cells. `totals` are the moments of all rows."""
    data = replace(data, has_outliers=bool(outlier_mask.any()))
    if not (totals.has_missing or data.has_outliers):
        return data, outlier_mask
    n_varying = np.count_nonzero(totals.high > totals.low)
    is_dropped = outlier_mask.sum(1) > max(n_varying / 2, 1)
    is_dropped &= np.bincount(data.codes, ~is_dropped)[data.codes] > 0  # every class keeps a row
    missing_mask = (outlier_mask | np.isnan(data.rows))[~is_dropped]
    data = data.select_rows(~is_dropped)
    rows = fill_with_class_means(np.where(missing_mask, np.nan, data.rows), data.codes, totals)
    validation_rows = data.validation_rows
    if validation_rows is not None:
        validation_rows = np.where(missing_mask, rows, validation_rows)
    return replace(data, rows=rows, validation_rows=validation_rows), missing_mask


def _find_canonical_order(data: TrainingSet) -> tuple[Array, Array]:
    """Order each class's rows by their standardised distance from the overall mean.

    Returns the (n,) permutation, and the (K,) ranks of the classes by their first rows. Unlike
    hashes, these do not depend on the units or order of the columns, so neither do the folds and
    subsamples that follow them.
    """
    overall_mean = np.einsum("k,kj->j", data.proportions, data.moments.means)
    distances = np.empty(len(data.rows))
    for block in make_slices(len(distances), data.n_features):
        squares = (data.rows[block] - overall_mean) ** 2
        distances[block] = np.einsum("ij,j->i", squares, 1 / data.pooled_variances)
    order = np.argsort(distances)
    order = order[np.argsort(data.codes[order].astype(np.uint16), stable=True)]
    return order, distances[order][data.class_starts].argsort().argsort()


def _drop_interpolated_rows(
    data: TrainingSet, is_interpolated: Array, is_complete: bool
) -> TrainingSet:
    """Drop the rows in the (n,) `is_interpolated`. `is_complete` is whether `data` has all rows."""
    if not is_complete:
        data = replace(data, is_unverifiable=find_unverifiable_classes(data, is_interpolated))
    data = data.select_rows(~is_interpolated)
    return data.reweight(data.fractions)


def _weight_classes_by_size(data: TrainingSet) -> TrainingSet:
    """Weight each class in the pooled covariance by its effective size, not by its prior."""
    sizes = 1 / np.bincount(data.codes, data.fractions**2 / data.observation_counts)
    sizes *= np.where(data.is_unverifiable, 1e-6, 1)  # more would leak through that covariance
    return replace(data, moments=data.moments._replace(weights=sizes))


def _include_unsampled_rows(
    data: TrainingSet, summary: Summary, limits: Floats, influences: Floats, missing_mask: Array
) -> TrainingSet:
    """Give the cleaned sample `data` the moments of all rows of `summary`, if those are valid.

    `influences` are the sampled rows' (n,) weights in the raw moments, and `missing_mask` marks
    their imputed cells.
    """
    totals = summary.moments
    has_outliers = data.has_outliers or _find_exceeded_limits(totals, limits).any()
    if not (totals.has_missing or has_outliers):
        return replace(data, moments=totals, influences=influences)
    refinement = refine_moments(summary, data, limits)
    if refinement is None:
        return data
    influences = influences * (totals.weights / refinement.class_weights)[data.codes]
    influences *= np.where(missing_mask.any(1), refinement.irregular_factors[data.codes], 1)
    influences = np.minimum(influences, data.fractions)
    return replace(data, moments=refinement.moments, influences=influences)


def _find_exceeded_limits(totals: Moments, limits: Floats) -> Array:
    """Return a (2, p) mask of the column minima and maxima of `totals` that exceed `limits`."""
    return np.array([totals.low < limits[0], totals.high > limits[1]])


def _warn_about_outliers(
    summary: Summary, rows: SampleRows, outlier_mask: Array, limits: Floats
) -> None:
    """Warn if `outlier_mask` marks a cell of the sample `rows`, or other rows exceed `limits`."""
    totals = summary.moments
    sides, columns = np.nonzero(_find_exceeded_limits(totals, limits))
    if outlier_mask.any():
        row, column = divmod(int(outlier_mask.argmax()), outlier_mask.shape[1])
        value = rows.values[row, column]
    elif len(columns):
        column = columns[0]
        value = (totals.low, totals.high)[sides[0]][column]
    else:
        return
    # Copies of a row are merged, and their weight is their number only in unweighted data.
    is_unweighted = np.allclose(totals.weights, totals.sizes)
    copies = rows.weights if is_unweighted else np.ones(len(outlier_mask))
    count = max(round(float(copies @ outlier_mask.sum(1))), len(columns))
    is_exact = np.isclose(copies.sum(), totals.sizes.sum())
    warnings.warn(
        f"X holds {'' if is_exact else 'at least '}{count:,} outlier{'s' * (count > 1)}, such as "
        f"{value:g} in {summary.format_column(column)}, far beyond the rest of that column and "
        "unrelated to the class. The fit treats them as missing; mask any in the rows that you "
        'score. Pass outliers="keep" to use them as they are.',
        skip_file_prefixes=(_PACKAGE_PREFIX,),
    )
