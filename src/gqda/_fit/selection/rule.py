"""Building the calibrated rule and the null distribution of the selected candidate."""

from dataclasses import replace

import numpy as np

from gqda._fit.preprocessing.training_set import TrainingSet, make_slices
from gqda._fit.products import multiply
from gqda._fit.selection import defaults
from gqda._fit.selection.calibration import Calibration, compute_fallback_temperature
from gqda._fit.selection.candidates import Candidate, compute_target_variances
from gqda._fit.selection.covariances import build_covariances
from gqda._fit.selection.cross_validation import Validation
from gqda._fit.selection.held_out import HeldOutScores
from gqda._fit.selection.null_distribution import NullEstimator, make_shared_null_distribution
from gqda._fit.selection.search import Selection
from gqda._model.parameters import Tuning
from gqda._rules.adjustments import Calibrated
from gqda._rules.covariances import Covariances
from gqda._rules.excluded_columns import ExcludedColumns
from gqda._rules.gaussian import Gaussian
from gqda._rules.null_distributions import NullDistribution
from gqda._types import Array, Floats

_MAX_CALIBRATION_SCORES = 4_000_000  # rows × classes, which take 130 MB
_MAX_PROBED_CLASSES = 200  # of one row each, whose distances to the other classes are measured


def build_calibrated_rule(
    full_data: TrainingSet, excluded: ExcludedColumns, selection: Selection, force_dense: bool
) -> tuple[Gaussian, NullDistribution, Tuning]:
    """Return the rule for `selection`, the null distribution of its distances, and its tuning.

    `full_data` has all columns, and `selection` was made on those not in `excluded`.
    `force_dense` is that of `build_covariances`.
    """
    data = selection.validation.final_data
    candidate = selection.choice.candidate
    if not data.can_hold_out.any() and data.n_classes > 1:
        covariances, adjustment, null_distribution = _build_nearest_mean_classes(data, candidate)
        tuning = Tuning(1.0, 1.0, candidate.target, 1.0, np.ones(data.n_classes))
    else:
        calibration, scales, excluded, null_distribution = calibrate_selection(excluded, selection)
        covariances, adjustment = build_scaled_classes(
            data, candidate, calibration, scales, force_dense
        )
        if not (data.moments.high > data.moments.low).any():  # only the priors are informative
            adjustment = replace(adjustment, biases=0 * adjustment.biases, temperature=0.0)
        tuning = make_tuning(candidate, calibration)
    has_excluded = data.n_features < full_data.n_features
    means = full_data.moments.means
    rule = Gaussian(means, covariances, adjustment, excluded if has_excluded else None)
    return rule, null_distribution, tuning


def build_scaled_classes(
    data: TrainingSet,
    candidate: Candidate,
    calibration: Calibration,
    scales: Floats,
    force_dense: bool,
) -> tuple[Covariances, Calibrated]:
    """Build the covariances of `candidate` times the (K,) `scales`, under which new rows' squared
    distances average p, and the adjustment that maps those distances to the calibrated scores."""
    inflation = 1 + data.mean_variances
    half_log_dets = data.n_features / 2 * np.log(inflation)  # which the held-out scores lack
    adjustment = Calibrated(
        weights=scales * (1 if calibration.degrees_of_freedom else calibration.scales),
        biases=calibration.offsets + calibration.temperature * half_log_dets,
        temperature=float(calibration.temperature),
        degrees_of_freedom=calibration.degrees_of_freedom or None,
    )
    return build_covariances(data, candidate, scales * inflation, force_dense), adjustment


def make_tuning(candidate: Candidate, calibration: Calibration) -> Tuning:
    """Make the record of the hyperparameters and the error rate that a model reports."""
    return Tuning(
        shrinkage=candidate.shrinkage,
        pooling=candidate.pooling,
        target=candidate.target,
        leave_one_out_error=calibration.error_rate,
        class_shrinkages=np.full(len(calibration.offsets), candidate.shrinkage),
    )


def calibrate_selection(
    excluded: ExcludedColumns, selection: Selection
) -> tuple[Calibration, Floats, ExcludedColumns, NullDistribution]:
    """Estimate, from held-out rows, all that the rule for `selection` needs beside covariances.

    Returns the calibration, the (K,) factors on the covariances, `excluded` with the unselected
    features added, and the null distribution.
    """
    data = selection.validation.data
    columns = selection.validation.final_columns
    p = len(columns)
    choice = selection.choice
    validation, scores = _score_calibration_rows(selection)
    calibration = validation.validation_set.fit_calibration(choice.tail_family, scores, p)

    validation, distances = _compute_true_class_distances(validation, choice.candidate, scores)
    validation_set = validation.validation_set
    estimator = NullEstimator(data, validation_set)
    expected_distances = distances
    if data.imputation:
        n_missing = data.imputation.missing_mask[np.ix_(validation_set.rows, columns)].sum(1)
        expected_distances, distances = _extrapolate_distances(
            estimator, distances, validation_set.codes, n_missing, p
        )
    scales = estimator.estimate_scales(expected_distances, p)
    distances = distances / scales[validation_set.codes]
    if selection.validation.choose_columns:
        excluded, noise_distances = _exclude_unselected_columns(excluded, columns, validation)
        distances += noise_distances
    return calibration, scales, excluded, estimator.estimate_distribution(distances, p)


def _build_nearest_mean_classes(
    data: TrainingSet, candidate: Candidate
) -> tuple[Covariances, Calibrated, NullDistribution]:
    """Build the parts of a rule for classes of one row each, where nothing can be validated.

    A new row is assumed to lie as far from its class as a class lies from its nearest neighbour.
    """
    n_classes, p = data.moments.means.shape
    means = data.centered_means / np.sqrt(compute_target_variances(data, candidate.target))
    norms = np.einsum("ij,ij->i", means, means)
    probes = np.arange(n_classes)[:: n_classes // _MAX_PROBED_CLASSES + 1]
    distances = multiply(-2 * means[probes], means.T) + norms + norms[probes, None]
    distances = np.maximum(np.sort(distances)[:, 1:], 1e-6 * p)
    nearest_distances = np.sort(distances[:, 0])
    scale = float(nearest_distances.mean()) / p
    temperature = 0.0
    if means.any():
        temperature = compute_fallback_temperature(np.log(distances).std(1).mean(), p)
    covariances = build_covariances(data, candidate, np.full(n_classes, scale), force_dense=False)
    adjustment = Calibrated(
        weights=np.ones(n_classes),
        biases=np.zeros(n_classes),
        temperature=temperature,
        degrees_of_freedom=defaults.TAIL_DEGREES_OF_FREEDOM,
    )
    null_distribution = make_shared_null_distribution(nearest_distances / scale, n_classes)
    return covariances, adjustment, null_distribution


def _score_calibration_rows(selection: Selection) -> tuple[Validation, HeldOutScores]:
    """Return a validation with as many rows as memory allows, and their (K, n) scores."""
    validation = selection.validation
    if validation.final_data.is_wide:
        # A row that is left out still affects the target. Summed over more features than there are
        # rows, that would make every new row look distant.
        validation = validation.with_folds()
    validation = validation.with_more_rows(_MAX_CALIBRATION_SCORES // validation.data.n_classes)
    if validation is selection.validation:
        return validation, selection.choice.scores
    return validation, validation.compute_scores([selection.choice.candidate]).select(0)


def _compute_true_class_distances(
    validation: Validation, candidate: Candidate, scores: HeldOutScores
) -> tuple[Validation, Floats]:
    """Return a validation of all rows, and their (n,) held-out distances to their true classes.

    These come from `scores` if `validation` covers all rows already.
    """
    n_rows = len(validation.data.rows)
    extended = validation.with_incomplete_rows().with_more_rows(n_rows)
    # Among few rows, an extreme one sets its column's target and so looks near, even when left out.
    if n_rows < defaults.LARGE_SAMPLE_ROWS:
        extended = extended.with_folds()
    if extended is validation:
        return validation, scores.distances[validation.validation_set.true_class_index]
    return extended, extended.compute_scores([candidate], true_class_only=True).distances[0, 0]


def _extrapolate_distances(
    estimator: NullEstimator, distances: Floats, codes: Array, n_missing: Array, p: int
) -> tuple[Floats, Floats]:
    """Extend imputed rows' (n,) `distances`, which omit `n_missing` features, to all `p`.

    Returns their expected values, for the scales; and the distances scaled in proportion, which
    vary no less than complete rows' do, for the null distribution.
    """
    n_observed = np.maximum(p - n_missing, 1)
    mean_counts = np.maximum(estimator.compute_class_means(n_observed), 1)
    distances_per_feature = (estimator.compute_class_means(distances) / mean_counts)[codes]
    # The covariance's estimation error adds an excess to each feature, growing with their number.
    excess = max(float(np.mean(distances_per_feature)) - 1, 0)
    growth = (1 + excess * (p / n_observed.mean()) ** 2) / (1 + excess)
    expected_distances = growth * (distances + n_missing * distances_per_feature)
    return expected_distances, growth * distances * p / n_observed


def _exclude_unselected_columns(
    excluded: ExcludedColumns, selected_columns: Array, validation: Validation
) -> tuple[ExcludedColumns, Floats]:
    """Add the columns that are not in `selected_columns` to `excluded`, as independent noise.

    Also returns those columns' (n,) contributions to the held-out rows' distances.
    """
    data = validation.data
    is_noise = np.ones(data.n_features)
    is_noise[selected_columns] = 0
    noise_columns = np.flatnonzero(is_noise)
    distances = _compute_noise_distances(validation, is_noise)
    scale = max(np.median(distances), np.mean(distances) / 2) / len(noise_columns) or 1.0
    # A relation that has lost a term cannot be checked, so its column may be anywhere in its range.
    has_lost_term = excluded.coefficients[noise_columns].any(0)
    variances = (
        excluded.noise_variances
        + has_lost_term * (data.ranges @ np.abs(excluded.coefficients)) ** 2
    )
    excluded = replace(
        excluded,
        active_columns=excluded.active_columns[selected_columns],
        dependent_columns=np.append(
            excluded.dependent_columns, excluded.active_columns[noise_columns]
        ),
        coefficients=excluded.coefficients[selected_columns] * ~has_lost_term,
        noise_variances=np.append(variances, scale * data.pooled_variances[noise_columns]),
    )
    return excluded, distances / scale


def _compute_noise_distances(validation: Validation, is_noise: Floats) -> Floats:
    """Sum each held-out row's squared standardised residuals in the columns where the (p,)
    `is_noise` is 1."""
    data = validation.data
    rows = validation.validation_set.rows
    folds = np.zeros(len(rows), np.intp) if validation.folds is None else validation.folds[rows]
    distances = np.empty(len(rows))
    for fold in np.unique(folds):
        training = data if validation.folds is None else validation.exclude_fold(int(fold))
        precisions = is_noise / training.pooled_variances
        indices = np.flatnonzero(folds == fold)
        for block in make_slices(len(indices), data.n_features):
            squares = training.compute_residuals(rows[indices[block]]) ** 2
            distances[indices[block]] = np.einsum("ij,j->i", squares, precisions)
    if data.imputation:
        observed_fractions = 1 - data.imputation.missing_mask[rows].mean(1)
        distances /= np.maximum(observed_fractions, 1 / data.n_features)
    return distances
