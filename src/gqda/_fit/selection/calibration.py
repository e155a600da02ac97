"""Converting a candidate's held-out distances to calibrated scores and a log loss.

A *tail family* is the way in which a squared distance D enters a score:

    "heavy"     through the log-density of Student's t
    "gaussian"  unchanged
    "scaled"    times a factor for each class, so that it averages p in its true class
"""

import math
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from gqda._fit.preprocessing.training_set import TrainingSet
from gqda._fit.selection import defaults
from gqda._fit.selection.held_out import HeldOutScores
from gqda._runtime.dispatch import get_fitting_kernels
from gqda._types import Array, Floats

if TYPE_CHECKING:
    from gqda._simd.fitting import Calibrator

# Newton's method stops this many nats from the optimum: in the search, and (a row) in the final fit
_SEARCH_TOLERANCE = 0.02
_FINAL_TOLERANCE = 1e-14
_MIN_SCALE_RATIO = 1e-6  # a floor for scales, which are 0 where a class's rows coincide
_BISECTION_STEPS = 30


class Calibration(NamedTuple):
    """score = log prior + offsets − ½·temperature·(scales·h(D) + log|Σ| + a constant)."""

    temperature: float
    offsets: Floats  # (K,)
    scales: Floats  # (K,)
    degrees_of_freedom: float  # ν in h(D) = log(1 + D/ν), or 0 for h(D) = D
    error_rate: float  # estimated on the held-out rows


class _ScoreTerms(NamedTuple):
    """A tail family's −2·log density: scales·h(distances) + log_dets + log_det_offsets."""

    distances: Floats  # (K, n)
    log_dets: Floats  # (K, n)
    scales: Floats  # (K,)
    log_det_offsets: Floats  # (K,)
    degrees_of_freedom: float  # as in `Calibration`


def transform_distances(tail_family: str, distances: Floats, n_features: int) -> Floats:
    """Compute the term of −2·log density that depends on the squared `distances`."""
    if tail_family != "heavy":
        return distances
    degrees_of_freedom = defaults.TAIL_DEGREES_OF_FREEDOM
    return (n_features + degrees_of_freedom) * np.log1p(distances / degrees_of_freedom)


def compute_fallback_temperature(log_distance_std: float, n_features: int) -> float:
    """Compute a temperature for when none can be fitted: the one at which a change of
    `log_distance_std` in log D changes a score by one nat."""
    std = max(float(log_distance_std), math.sqrt(2 / n_features))
    return 2 / ((n_features + defaults.TAIL_DEGREES_OF_FREEDOM) * std)


class ValidationSet:
    """The n rows of `data` on which candidates are compared, and their weights in the loss.

    `rows` are ascending indices, and `fractions` their relative weights within each class.
    `design_effect` is the number of rows that are worth one independent row.

    A class's total weight is its effective number of observations, whatever its prior, and the
    logits start from those totals. As in a case-control study, the calibration then holds for any
    priors.
    """

    def __init__(
        self, data: TrainingSet, rows: Array, fractions: Floats, design_effect: float
    ) -> None:
        self._data = data
        self.rows = rows
        self.codes = codes = data.codes[rows]
        self.design_effect = design_effect
        self.fractions = fractions / np.bincount(codes, fractions)[codes]
        self._priors = data.proportions if data.default_priors is None else data.default_priors

        # Each row's entry for its true class in a (K, n) array, and in that array flattened
        self.true_class_index = codes, np.arange(len(rows))
        self._flat_true_class_index = codes * len(rows) + np.arange(len(rows))
        self._class_starts = np.flatnonzero(np.diff(codes, prepend=-1))
        self._has_rows = np.bincount(codes, minlength=data.n_classes) > 0

        observation_counts = data.observation_counts[rows]
        self._observation_fractions = self.fractions / observation_counts
        class_sizes = 1 / np.bincount(codes, self.fractions * self._observation_fractions)[codes]
        self._can_estimate_scales = bool(
            len(rows) and np.median(class_sizes) > defaults.MIN_EVIDENCE_ROWS - 0.5
        )
        self._has_offsets = data.n_classes <= defaults.MAX_CLASSES_WITH_OFFSETS
        # A class of one row has no model once that row is left out, so it is not calibrated.
        self._calibrated_classes = np.unique(
            codes if self._has_offsets else data.codes[data.can_hold_out]
        )
        self.can_calibrate = len(self._calibrated_classes) > 1

        # Without offsets, the rows may be too few for one of each class, so only they are counted.
        weights = self.fractions * (
            data.effective_sizes[codes] if self._has_offsets else class_sizes
        )
        # The weights sum to the effective sample size, so copies of a row add no confidence.
        sum_of_squares = float(weights @ (weights / observation_counts)) * design_effect
        self.size = float(weights.sum()) ** 2 / sum_of_squares if sum_of_squares else 1.0
        self._weights = weights * (self.size / (weights.sum() or 1))

    @property
    def tail_families(self) -> tuple[str, ...]:
        """The tail families that these rows are enough to compare."""
        if self.can_calibrate and self._can_estimate_scales:
            return "heavy", "gaussian", "scaled"
        return "heavy", "gaussian"

    def compute_mean(self, values: Floats) -> float:
        """Compute the weighted mean of the (n,) `values`."""
        return float(self._weights @ values) / self.size

    def compute_class_means(self, values: Floats) -> Floats:
        """Average the (..., K, n) `values` of each class over that class's rows, giving (..., K).

        A class with no row gets the mean over all rows of their true classes' values.
        """
        if not len(self.rows):
            return np.ones(values.shape[:-1])
        true_values = values.reshape(*values.shape[:-2], -1).take(self._flat_true_class_index, -1)
        means: Floats = np.add.reduceat(true_values * self.fractions, self._class_starts, -1)
        if not self._has_rows.all():
            expanded = means.take(np.cumsum(self._has_rows) - 1, -1)
            means = np.where(self._has_rows, expanded, true_values.mean(-1, keepdims=True))
        return means

    def compute_loss(
        self, tail_family: str, scores: HeldOutScores, n_features: int, loss_threshold: float
    ) -> float:
        """Compute the log loss of the (K, n) `scores` after calibration, summed over the rows.

        A loss far above `loss_threshold` is only approximate. With fewer than two classes to
        calibrate, the loss is the negative log-likelihood.
        """
        if not self.can_calibrate:
            return self.compute_nll(tail_family, scores.select(self.true_class_index), n_features)
        terms = self._compute_terms(tail_family, scores, n_features)
        return self._fit_calibrator(
            self._search_calibrator, terms, _SEARCH_TOLERANCE, loss_threshold
        )

    def compute_nll(self, tail_family: str, scores: HeldOutScores, n_features: int) -> float:
        """Compute the negative log-likelihood of the rows, from their true classes' (n,) `scores`.

        The covariances are scaled so that the distances average `n_features`, and the density is
        in units of the pooled standard deviations.
        """
        p = n_features
        scale = max(self.compute_mean(scores.distances) / p, _MIN_SCALE_RATIO)
        if tail_family == "heavy":
            nu = defaults.TAIL_DEGREES_OF_FREEDOM
            log_gamma_ratio = math.lgamma(nu / 2) - math.lgamma((nu + p) / 2)
            terms = (nu + p) * np.log1p(scores.distances / (scale * (nu - 2)))
            terms += 2 * log_gamma_ratio + p * math.log(nu - 2)
        else:
            terms = scores.distances / scale + p * math.log(2)
        log_normalizer = p * math.log(math.pi * scale) - np.log(self._data.pooled_variances).sum()
        return float(self._weights @ (terms + scores.log_dets + log_normalizer)) / 2

    def fit_calibration(
        self, tail_family: str, scores: HeldOutScores, n_features: int
    ) -> Calibration:
        """Fit the final temperature and offsets to the (K, n) `scores`, and estimate the error."""
        data = self._data
        terms = self._compute_terms(tail_family, scores, n_features)
        offsets = np.zeros(data.n_classes)
        temperature = 1.0
        if self.can_calibrate:
            # The likelihood is weighted up to all the rows seen. Otherwise the prior on the offsets
            # would lose a rare class when the logits move to its true proportion.
            calibrator = self._make_calibrator(data.n_seen / len(data.rows))
            self._fit_calibrator(calibrator, terms, _FINAL_TOLERANCE * data.n_seen, np.inf)
            offsets[self._calibrated_classes] = calibrator.offsets
            temperature = calibrator.temperature
        elif data.n_classes > 1 and len(self.rows):
            distances = np.maximum(scores.distances[self.true_class_index], _MIN_SCALE_RATIO)
            temperature = compute_fallback_temperature(np.log(distances).std(), n_features)

        logits = offsets - temperature / 2 * _compute_deviances(terms)
        if self.can_calibrate and not data.can_hold_out.all():
            penalties = self._compute_single_row_penalties(logits)
            offsets = offsets - penalties
            logits = logits - penalties
        has_small_class = data.effective_sizes.min() < defaults.LARGE_SAMPLE_ROWS
        if self.can_calibrate and self._has_offsets and has_small_class:
            logits.T[self.true_class_index] -= self._compute_offset_influences(logits)
        with np.errstate(divide="ignore"):
            logits += np.log(self._priors)
        error_rate = self._estimate_error_rate(logits)
        return Calibration(temperature, offsets, terms.scales, terms.degrees_of_freedom, error_rate)

    @cached_property
    def _search_calibrator(self) -> Calibrator:
        return self._make_calibrator(1)  # only on demand, since it takes K numbers a row

    def _make_calibrator(self, weight_factor: float) -> Calibrator:
        """Create a calibrator for these rows, with their weights times `weight_factor`."""
        sizes = self._data.effective_sizes
        calibrator: Calibrator = get_fitting_kernels().Calibrator(
            np.searchsorted(self._calibrated_classes, self.codes),
            self._weights * weight_factor,
            np.log(sizes[self._calibrated_classes] / sizes.sum()),
            defaults.OFFSET_PRIOR_STD * self._has_offsets,
        )
        return calibrator

    def _fit_calibrator(
        self, calibrator: Calibrator, terms: _ScoreTerms, tolerance: float, loss_threshold: float
    ) -> float:
        """Fit `calibrator` to the `terms` of the calibrated classes, and return its log loss."""
        classes = self._calibrated_classes
        index = classes if len(classes) < self._data.n_classes else slice(None)
        return calibrator.fit(
            terms.distances[index],
            terms.log_dets[index],
            terms.scales[index],
            terms.log_det_offsets[index],
            terms.degrees_of_freedom,
            tolerance,
            loss_threshold,
        )

    def _compute_terms(
        self, tail_family: str, scores: HeldOutScores, n_features: int
    ) -> _ScoreTerms:
        """Compute the terms of `tail_family` for the (K, n) `scores`."""
        if tail_family == "scaled":
            return self._compute_scaled_terms(scores, n_features)
        nu = defaults.TAIL_DEGREES_OF_FREEDOM if tail_family == "heavy" else 0
        n_classes = self._data.n_classes
        scales = np.full(n_classes, n_features + nu if nu else 1.0)
        return _ScoreTerms(*scores, scales, np.zeros(n_classes), nu)

    def _compute_scaled_terms(self, scores: HeldOutScores, p: int) -> _ScoreTerms:
        """Rescale each class's covariance so that its rows' distances average `p`.

        Each row is left out of its class's scale too. A class's only row gets the mean scale.
        """
        class_ratios = np.maximum(self.compute_class_means(scores.distances) / p, _MIN_SCALE_RATIO)
        row_ratios = scores.distances.take(self._flat_true_class_index) / p
        remaining = 1 - self._observation_fractions
        loo_ratios = class_ratios[self.codes] - self._observation_fractions * row_ratios
        loo_ratios /= np.maximum(remaining, _MIN_SCALE_RATIO)
        loo_ratios = np.where(remaining > _MIN_SCALE_RATIO, loo_ratios, class_ratios.mean())
        corrections = np.maximum(loo_ratios / class_ratios[self.codes], _MIN_SCALE_RATIO)
        distances, log_dets = scores.copy()
        distances.put(self._flat_true_class_index, p * row_ratios / corrections)
        log_dets.reshape(-1)[self._flat_true_class_index] += p * np.log(corrections)
        return _ScoreTerms(distances, log_dets, 1 / class_ratios, p * np.log(class_ratios), 0)

    def _compute_offset_influences(self, logits: Floats) -> Floats:
        """Estimate by one Newton step how far each row raised its true class's offset.

        `logits` are (n, K), without the priors. The result is (n,).
        """
        shifted = logits + np.log(self._data.effective_sizes)
        probabilities = np.exp(shifted - shifted.max(1, keepdims=True))
        probabilities /= probabilities.sum(1, keepdims=True)
        curvatures = np.einsum("i,ik,ik->k", self._weights, probabilities, 1 - probabilities)
        true_probabilities = probabilities.T[self.true_class_index]
        weights = self._weights / self._data.observation_counts[self.rows]
        row_curvatures = weights * true_probabilities * (1 - true_probabilities)
        loo_curvatures = curvatures[self.codes] - row_curvatures + defaults.OFFSET_PRIOR_STD**-2
        influences: Floats = weights * (1 - true_probabilities) / loo_curvatures
        return influences

    def _compute_single_row_penalties(self, logits: Floats) -> Floats:
        """Compute (K,) amounts to subtract from the (n, K) `logits` of the classes of one row.

        Such a class's mean is so uncertain that it may lie near all other classes' rows. With the
        penalty, it gets no more of their probability than a validated class does.
        """
        is_single = np.bincount(self._data.codes, self._data.can_hold_out) == 0
        validated_logits = logits[:, ~is_single]
        log_totals = np.asarray(np.logaddexp.reduce(validated_logits, 1))
        error_mass = 1 - self.compute_mean(np.exp(logits.T[self.true_class_index] - log_totals))
        max_mass = math.sqrt(max(error_mass, 1 / self.size**2)) / (validated_logits.shape[1] - 1)
        log_odds = logits[:, is_single] - log_totals[:, None]
        low = np.zeros(log_odds.shape[1])
        high = np.maximum(log_odds.max(0) - np.log(max_mass), 0)
        for _ in range(_BISECTION_STEPS):
            middle = (low + high) / 2
            masses = self._weights @ (1 + np.tanh((log_odds - middle) / 2)) / (2 * self.size)
            low, high = np.where(masses > max_mass, [middle, high], [low, middle])
        penalties = np.zeros(len(is_single))
        penalties[is_single] = low
        return penalties

    def _estimate_error_rate(self, logits: Floats) -> float:
        """Estimate the error rate of the (n, K) `logits` at the default priors.

        The only row of a class counts as an error. Since the same rows chose the model, one
        pseudo-row is added, which is classified by the priors alone.
        """
        if not len(self.rows):
            return float(self._data.n_classes > 1)
        priors = self._priors
        is_correct = logits.argmax(1) == self.codes
        weights = self.fractions * np.maximum(priors[self.codes], np.finfo(float).tiny)
        accuracy = priors[self._calibrated_classes].sum() * np.average(is_correct, weights=weights)
        accuracy = (self.size * accuracy + priors.max()) / (self.size + 1)
        return round(max(1 - float(accuracy), 0.0), 12)


def _compute_deviances(terms: _ScoreTerms) -> Floats:
    """Compute the (n, K) values of −2·log density, up to a constant."""
    nu = terms.degrees_of_freedom
    transformed = np.log1p(terms.distances / nu) if nu else terms.distances
    return terms.scales * transformed.T + terms.log_dets.T + terms.log_det_offsets
