"""Converting the stored formats of earlier releases. tests/saved holds files from each."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gqda._rules.adjustments import Calibrated, make_closed_form_adjustment
from gqda._rules.corrections import compute_univariate_terms
from gqda._rules.covariances import Dense
from gqda._rules.excluded_columns import ExcludedColumns
from gqda._rules.factors import get_variances
from gqda._rules.gaussian import Gaussian
from gqda._rules.null_distributions import (
    ChiSquared,
    Empirical,
    Hotelling,
    NullDistribution,
    estimate_tail_index,
)
from gqda._rules.records import require_values, to_native_array
from gqda._rules.rule import Rule
from gqda._rules.scatters import FullScatters
from gqda._rules.screening import Componentwise, Subgroup
from gqda._types import Array

# Version 1, of gqda 0.1.0

_MIN_CLASS_DISTANCES = 20  # a class with fewer held-out distances used those of all classes


def upgrade_model(
    header: dict[str, Any], entries: Mapping[str, Array]
) -> tuple[dict[str, Any], dict[str, Array]]:
    """Return the version 2 header and arrays that score as a version 1 `header` and `entries`."""
    old = {name: to_native_array(array) for name, array in entries.items() if name != "header"}
    arrays = {name: old[name] for name in ("priors", "shares", "counts")}
    if header["method"] == "optimal":
        del arrays["counts"]
    rule = _upgrade_rule(header, old)
    null_distribution = _upgrade_null_distribution(header["method"], old) if rule.gaussian else None
    tuning = None
    if header["method"] == "auto":
        keys = ("shrinkage", "pooling", "target", "leave_one_out_error")
        tuning = {"kind": "tuning", **{key: header[key] for key in keys}}
        arrays["tuning.class_shrinkages"] = old["class_shrinkages"]
    records = {
        "rule": rule.serialize(arrays),
        "reference": null_distribution and null_distribution.serialize(arrays, "reference."),
        "tuning": tuning,
    }
    return header | records, arrays


def _upgrade_rule(header: Mapping[str, Any], old: Mapping[str, Array]) -> Rule:
    """Return the rule of a version 1 `header` and its arrays `old`."""
    method = header["method"]
    matrices = old["covariances"]
    whiteners = old["whiteners"]
    log_dets = old["log_dets"]
    scatters = FullScatters(matrices)
    screening_fields = (old["means"], old["scales"], old["offsets"], scatters, whiteners.shape[-1])
    if method == "subgroup":
        return Subgroup(*screening_fields, whiteners, log_dets)
    if method == "componentwise":
        variances = get_variances(matrices)
        require_values("the diagonal of covariances", variances, variances > 0, "positive")
        terms = compute_univariate_terms(variances, old["counts"], header["correction"])
        return Componentwise(*screening_fields, *terms)
    dense = Dense(matrices, whiteners[:, 0], log_dets[:, 0])
    if method == "auto":
        return _upgrade_auto_rule(old, dense, float(header["tail"]))
    correction = header["correction"] if method == "generalized" else None
    return Gaussian(old["means"], dense, make_closed_form_adjustment(old["counts"], correction))


def _upgrade_auto_rule(old: Mapping[str, Array], dense: Dense, df: float) -> Gaussian:
    """Recover the calibration from version 1's T = scale·h(D) + log|Σ| + offset.

    `df` is the degrees of freedom, or 0 for Gaussian tails.
    """
    means = old["means"]
    scales = old["scales"]
    dense, excluded = _exclude_constant_columns(dense, means)
    n_active = dense.matrices.shape[1]
    temperature = float(scales[0] / (n_active + df if df else 1))
    if np.ptp(scales):  # each is the temperature, times p over its class's mean distance
        by_class = np.split(old["distances"], old["bounds"][1:-1].astype(int))
        estimates = [
            scale * distances.mean() / n_active
            for scale, distances in zip(scales, by_class, strict=True)
            if distances.any()
        ]
        temperature = float(np.median(estimates))
    weights = scales / temperature if temperature and not df else np.ones(len(scales))
    volume_terms = temperature * (dense.log_determinants - n_active * np.log(weights))
    biases = (volume_terms - dense.log_determinants - old["offsets"]) / 2
    return Gaussian(means, dense, Calibrated(weights, biases, temperature, df or None), excluded)


def _exclude_constant_columns(dense: Dense, means: Array) -> tuple[Dense, ExcludedColumns | None]:
    """Remove from `dense` the constant columns, to which version 1 gave weights of 0."""
    is_active = dense.whiteners.any(axis=(0, 2))
    active = np.flatnonzero(is_active)
    constant = np.flatnonzero(~is_active)
    if not len(constant):
        return dense, None
    if not len(active):  # a rule needs one active column
        active, constant = np.split(constant, [1])
    excluded = ExcludedColumns(
        active_columns=active,
        dependent_columns=np.empty(0, np.intp),
        coefficients=np.empty((len(active), 0)),
        noise_variances=np.empty(0),
        constant_columns=constant,
        constant_values=means[0, constant],
        violation_rate=1.0,
    )
    matrices = dense.matrices[:, active[:, None], active].copy()
    whiteners = dense.whiteners[:, active[:, None], active].copy()
    return Dense(matrices, whiteners, dense.log_determinants), excluded


def _upgrade_null_distribution(method: str, old: Mapping[str, Array]) -> NullDistribution:
    """Return the null distribution of a version 1 model of `method` with the arrays `old`."""
    n_classes, n_features = old["means"].shape
    if method in ("plugin", "generalized"):
        return Hotelling(n_features, old["counts"])
    if method == "optimal" or not old["distances"].size:
        return ChiSquared(n_features)
    distances = old["distances"]
    offsets = old["bounds"].astype(np.intp)
    has_table = np.diff(offsets) >= _MIN_CLASS_DISTANCES
    tables = [(np.sort(distances), np.arange(1, len(distances) + 1) / len(distances))]
    for k in np.flatnonzero(has_table):
        class_slice = slice(offsets[k], offsets[k + 1])
        tables.append((distances[class_slice], old["ranks"][class_slice]))
    survivals = [1 - ranks * len(ranks) / (len(ranks) + 1) for _, ranks in tables]
    return Empirical(
        table_indices=np.cumsum(has_table) * has_table,
        scales=np.ones(n_classes),
        powers=np.ones(n_classes),
        table_offsets=np.cumsum([0] + [len(knots) for knots, _ in tables]),
        knots=np.concatenate([knots for knots, _ in tables]),
        survivals=np.concatenate(survivals),
        tail_indices=np.array([estimate_tail_index(knots) for knots, _ in tables]),
    )


def upgrade_statistics(old: dict[str, Any]) -> dict[str, Any]:
    """Return the version 2 state for the attributes `old` of a version 1 pickle of `Statistics`."""
    state: dict[str, Any] = {"budget": {"sample_size": old["_sample_size"]}}
    if old["_state"] is None:
        return state
    moments, sample = old["_state"]
    state["moments"] = moments._asdict() | {"variances": get_variances(moments.covariances).copy()}
    if sample is not None:
        sample_weights = np.bincount(sample.codes, sample.weights)
        is_complete = np.allclose(sample_weights, moments.weights, rtol=1e-12, atol=0)
        rows = {name: getattr(sample, name) for name in ("codes", "weights", "hashes")}
        state["sample"] = {
            "has_groups": False,
            "quota": None if is_complete else sample.quota,
            "rows": rows | {"values": sample.rows, "groups": np.zeros_like(sample.hashes)},
        }
    return state
