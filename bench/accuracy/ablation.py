"""Turn off each heuristic of auto and mixture in turn, and print what that changes.

Each heuristic is run on the trials that it was made for, and on clean data: the smaller real data
sets and the seven simulated cases. A cell is the mean without the heuristic, less the mean with it.
So a heuristic whose row has no clearly positive cell has no measured benefit.
"""

import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from typing import NamedTuple
from unittest import mock

import numpy as np
from threadpoolctl import threadpool_limits

import gqda
from bench.accuracy.trials import (
    DEVELOPMENT_SETS,
    METRIC_NAMES,
    evaluate_model,
    fit_model,
    generate_trials,
)
from bench.common import cli
from bench.common.datasets import Split, load_splits
from bench.common.metrics import compute_error_and_log_loss, compute_one_class_auc
from bench.common.tables import print_table

CLEAN_SETS = [*DEVELOPMENT_SETS, "hpc", "mice_protein", "musk", "olitos", "pima_nan", "wine"]


class Heuristic(NamedTuple):
    replacements: dict  # by path within gqda._fit; a bare name is one of the defaults
    trials: tuple = ()  # pairs of a disturbance and its parameter
    method: str = "auto"


def return_none(*arguments):
    return None


def return_no_columns(data):
    return np.empty(0, np.intp)


DETECTOR = "preprocessing.clusters.ClusterDetector."
SUBJECTS = ("subjects", (30, 0.15)), ("subjects", (30, 0.4))
FEW_ROWS = ("rows a class", 3), ("rows a class", 10)
HEURISTICS = {
    "outliers": Heuristic(
        {"preprocessing.pipeline.find_outliers": return_none}, (("sentinel cells", 0.1),)
    ),
    "informative outliers": Heuristic(
        {
            "preprocessing.outliers._find_informative_bands": lambda bands, data: (
                [False] * len(bands)
            )
        },
        (("saturating faults", 0.01),),
    ),
    "attenuation": Heuristic(
        {"preprocessing.pipeline.attenuate_sentinels": lambda data, bands: data.values},
        (("sentinels in one class", 0.1), ("saturating faults", 0.1)),
    ),
    "interpolated rows": Heuristic(
        {"preprocessing.pipeline.find_interpolated_rows": lambda data: np.zeros(1, bool)},
        (("SMOTE", 10),),
    ),
    "point masses": Heuristic(
        {"preprocessing.pipeline.cap_point_masses": return_none}, (("one large weight", 10_000),)
    ),
    "EM shrinkage": Heuristic({"EM_ROWS_PER_FEATURE": 1e-3}, (("missing cells", 0.3),)),
    "most complete rows": Heuristic({"MIN_SCORED_ROWS": 10**9}, (("missing cells", 0.1),)),
    "incomparable columns": Heuristic(
        {"selection.features.find_incomparable_columns": return_no_columns},
        (("class lacks columns", 0.33),),
    ),
    "series": Heuristic({"SERIAL_CORRELATION": 2}, (("series", 0.99),)),
    "clusters": Heuristic(
        {DETECTOR + "cluster_size": 1},
        (("subjects", (3, 0.05)), ("subjects", (30, 0.05)), *SUBJECTS),
    ),
    "coarser groups": Heuristic({"selection.stages._find_coarser_groups": return_none}, SUBJECTS),
    "continuous columns": Heuristic({"MAX_LEVELS": 0}, SUBJECTS),
    "natural cluster count": Heuristic({"CLUSTER_JUMP": 0}, SUBJECTS),
    "ample rows": Heuristic({"AMPLE_ROWS_PER_FEATURE": np.inf}),
    "weak flags": Heuristic(
        {"selection.features.find_weak_flags": return_no_columns}, (("noise flags", 6),)
    ),
    "strongest features": Heuristic({"selection.features.list_feature_counts": lambda data: []}),
    "tiny classes": Heuristic(
        {
            "preprocessing.training_set.TrainingSet.uses_shared_covariance": property(
                lambda s: s.effective_sizes < 1.5
            )
        },
        FEW_ROWS,
    ),
    "ten folds": Heuristic({"FOLDS": 5}, (*FEW_ROWS, *SUBJECTS)),
    "light tails' prior": Heuristic({"LIGHT_TAIL_NATS": 0}, FEW_ROWS),
    "density cost": Heuristic({"DENSITY_NATS": 0}, FEW_ROWS),
    "central point": Heuristic({"selection.search._find_central_point": np.argmin}, FEW_ROWS),
    "scaled shape": Heuristic(
        {"selection.calibration.ValidationSet.tail_families": ("heavy", "gaussian")}, FEW_ROWS
    ),
    "early stop": Heuristic({"STOP_SHARE": np.inf}),
    "offsets": Heuristic({"MAX_CLASSES_WITH_OFFSETS": 0}, FEW_ROWS),
    "spread inflation": Heuristic({"SPREAD_INFLATION": 0}, FEW_ROWS),
    "tail index bound": Heuristic({"MIN_TAIL_INDEX": 1e3}, FEW_ROWS),
    "sparse one class": Heuristic({"ONE_CLASS_SPARSE_FRACTION": 0.1}, method="one-class"),
    "novelty shrinkage": Heuristic({"NOVELTY_SHRINKAGE": 0}, method="one-class"),
    "second count": Heuristic({"MAX_NO_IMPROVEMENT": 1}, method="mixture"),
    "warp's chance gain": Heuristic({"WARP_CHANCE_GAIN": 0}, method="mixture"),
    "power mean": Heuristic({"MIXTURE_POWER": 1.0}, method="mixture"),
}


def disable_heuristic(heuristic_name):
    """Apply the replacements of a heuristic, or none for None, until the returned context exits."""
    replacements = HEURISTICS[heuristic_name].replacements if heuristic_name else {}
    stack = ExitStack()
    for name, value in replacements.items():
        path = name if "." in name else f"selection.defaults.{name}"
        stack.enter_context(mock.patch(f"gqda._fit.{path}", value))
    return stack


def load_clean_splits(data_directory, source):
    """Return the splits of `source`: the number of a simulated case, or the name of a data set."""
    if isinstance(source, int):
        cases = (gqda.datasets.make_case(source, 200, 160, rng=seed) for seed in range(2))
        return [Split(case.X, case.y, *case.sample(1000, rng=9)) for case in cases]
    return load_splits(data_directory, source)[:5]


def evaluate_split(method, split):
    """Return the error and log loss of `method`; for "one-class", the mean of 1 − AUC and 0."""
    X, y, X_test, y_test = split
    if method != "one-class":
        return compute_error_and_log_loss(gqda.fit(X, y, method), X_test, y_test)
    aucs = [compute_one_class_auc(gqda.fit(X[y == k]), X_test, y_test == k) for k in np.unique(y)]
    return 1 - np.mean(aucs), 0


def evaluate_clean(heuristic_name, method, data_directory, source):
    """Return the mean error, log loss and CPU time on `source`, without the named heuristic."""
    splits = load_clean_splits(data_directory, source)
    results = []
    with (
        warnings.catch_warnings(action="ignore"),
        threadpool_limits(1),
        disable_heuristic(heuristic_name),
    ):
        for split in splits:
            start = time.process_time()
            error, log_loss = evaluate_split(method, split)
            results.append([error, log_loss, time.process_time() - start])
    return np.mean(results, axis=0)


def evaluate_disturbed(heuristic_name, trial_key, data_directory, dataset_name):
    """Return auto's mean `METRIC_NAMES` on a disturbed data set, without the named heuristic.

    `trial_key` is the name of a disturbance and its parameter.
    """
    with disable_heuristic(heuristic_name):
        results = [
            evaluate_model(fit_model(trial.arguments), trial.X_test, trial.y_test)
            for trial in generate_trials(*trial_key, data_directory, dataset_name)
        ]
    return np.mean(results, axis=0)


def measure_ablations(data_directory, heuristic_names):
    with ProcessPoolExecutor() as pool:

        @cache
        def measure_clean(name, method):
            sources = [*CLEAN_SETS, *range(1, 8)] if method == "auto" else CLEAN_SETS
            evaluate = partial(evaluate_clean, name, method, data_directory)
            return np.mean(list(pool.map(evaluate, sources)), axis=0)

        @cache
        def measure_trial(name, key):
            evaluate = partial(evaluate_disturbed, name, key, data_directory)
            return np.mean(list(pool.map(evaluate, DEVELOPMENT_SETS)), axis=0)

        for name in heuristic_names:
            _, trials, method = HEURISTICS[name]
            error, log_loss, cpu_time = measure_clean(name, method)
            baseline_error, baseline_log_loss, baseline_cpu_time = measure_clean(None, method)
            cells = {
                "heuristic": name,
                "clean error": f"{error - baseline_error:+.4f}",
                "clean log loss": f"{log_loss - baseline_log_loss:+.4f}",
                "clean time": f"{cpu_time / baseline_cpu_time - 1:+.0%}",
            }
            changes = [measure_trial(name, key) - measure_trial(None, key) for key in trials]
            for index, metric_name in enumerate(METRIC_NAMES):
                cell = f"{np.mean(changes, axis=0)[index]:+.3f}" if trials else ""
                cells[f"disturbed {metric_name}"] = cell
            yield cells


def main():
    parser = cli.make_parser(__doc__)
    parser.add_argument(
        "heuristics",
        nargs="*",
        choices=HEURISTICS,
        metavar="HEURISTIC",
        help=f"any of: {', '.join(HEURISTICS)} (default: all)",
    )
    cli.add_data_option(parser, required=True)
    options = parser.parse_args()
    cli.check_datasets(parser, options.data_directory, CLEAN_SETS)
    rows = measure_ablations(options.data_directory, options.heuristics or HEURISTICS)
    print_table("Without each heuristic", rows)


if __name__ == "__main__":
    main()
