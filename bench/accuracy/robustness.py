"""Fit disturbed training rows, test on clean rows, and compare with a reference fit.

Each cell is the mean over the data sets, followed by the maximum in parentheses, of:
  excess error     the test error less the reference's; for one class, the ROC AUC that is lost
  excess log loss  the same for the log loss
  optimism         the test error less leave_one_out_error
  false alarms     the fraction of test rows whose typicality in their true class is below 0.01

A * marks a mean that misses its target. bench/accuracy/disturbances.py defines the disturbances.
"""

from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np

from bench.accuracy.disturbances import DEFAULT_MAX_OPTIMISM, DISTURBANCES, make_trial
from bench.accuracy.trials import DEVELOPMENT_SETS, evaluate_model, fit_model, generate_trials
from bench.common import cli
from bench.common.datasets import Split
from bench.common.tables import format_decimal, print_table

COLUMNS = ["excess error", "excess log loss", "optimism", "false alarms"]
MAX_EXCESS_ERROR = 0.02
MAX_FALSE_ALARM_RATE = 0.03
MIN_SAMPLE_SIZE = 100
SCALE_ROW_COUNTS = [10**3, 10**4, 10**5, 10**6]
SCALE_FEATURE_COUNT = 32
SCALE_SAMPLE_SIZE = 50_000


def evaluate_trial(trial, method, sample_size):
    """Return the metrics of `evaluate_model`, with the error and log loss less the reference's."""
    model = fit_model(trial.arguments, method, sample_size)
    metrics = evaluate_model(model, trial.X_test, trial.y_test)
    reference_model = fit_model(trial.reference_arguments, method, sample_size)
    X_test = trial.X_test if trial.reference_X_test is None else trial.reference_X_test
    metrics[:2] -= evaluate_model(reference_model, X_test, trial.y_test)[:2]
    return metrics


def choose_sample_size(trial, method):
    """Return half of the number of rows that `method` is fitted to, or `MIN_SAMPLE_SIZE`."""
    y = trial.arguments["y"]
    row_count = np.count_nonzero(y == 0) if method == "one-class" else len(y)
    return max(row_count // 2, MIN_SAMPLE_SIZE)


def evaluate_dataset(options, disturbance_name, parameter, dataset_name):
    """Return the mean of `evaluate_trial` over the splits of a data set."""
    results = []
    for trial in generate_trials(disturbance_name, parameter, options.data_directory, dataset_name):
        sample_size = choose_sample_size(trial, options.method) if options.stream else None
        results.append(evaluate_trial(trial, options.method, sample_size))
    return np.mean(results, axis=0)


def format_results(results, max_optimism=DEFAULT_MAX_OPTIMISM):
    """Return the cells of the mean and maximum of each column of `results`, (n_datasets, 4)."""
    targets = [MAX_EXCESS_ERROR, np.inf, max_optimism, MAX_FALSE_ALARM_RATE]
    return {
        column: f"{format_decimal(values.mean(), target)} ({values.max():.2f})"
        for column, values, target in zip(COLUMNS, np.transpose(results), targets, strict=True)
    }


def measure_disturbances(options):
    with ProcessPoolExecutor() as pool:
        for name in options.only or DISTURBANCES:
            disturbance = DISTURBANCES[name]
            if options.method == "one-class" and not disturbance.applies_to_one_class:
                continue
            for parameter in disturbance.parameters:
                evaluate = partial(evaluate_dataset, options, name, parameter)
                results = list(pool.map(evaluate, options.datasets))
                cells = format_results(results, disturbance.max_optimism)
                yield {"disturbance": name, "parameter": parameter, **cells}
                if options.verbose:
                    for dataset_name, metrics in zip(options.datasets, results, strict=True):
                        cells = dict(zip(COLUMNS, map(format_decimal, metrics), strict=True))
                        yield {"parameter": dataset_name, **cells}


def make_spherical_split(rng, row_count):
    """Return a `Split` of spherical classes, with 100 of the `row_count` training rows in each."""
    class_count = row_count // 100
    means = rng.normal(size=(class_count, SCALE_FEATURE_COUNT))
    y_train = rng.permutation(row_count) % class_count
    y_test = rng.permutation(10_000) % class_count
    X_train = means[y_train] + rng.normal(size=(len(y_train), SCALE_FEATURE_COUNT))
    X_test = means[y_test] + rng.normal(size=(len(y_test), SCALE_FEATURE_COUNT))
    return Split(X_train, y_train, X_test, y_test)


def measure_scale(options):
    sample_size = SCALE_SAMPLE_SIZE if options.stream else None
    for row_count in SCALE_ROW_COUNTS:
        rng = np.random.default_rng(0)
        split = make_spherical_split(rng, row_count)
        for name, value in (("missing", np.nan), ("sentinel", -9999)):
            for disturbed_count in (1, row_count // 100, 3 * row_count // 10):
                rows = rng.permutation(row_count)[:disturbed_count]
                columns = rng.integers(SCALE_FEATURE_COUNT, size=disturbed_count)
                X = split.X_train.copy()
                X[rows, columns] = value
                trial = make_trial(split, X=X, nan_policy="omit")
                yield {
                    "disturbance": name,
                    "parameter": f"{disturbed_count:,} of {row_count:,} rows",
                    **format_results([evaluate_trial(trial, "auto", sample_size)]),
                }


def main():
    parser = cli.make_parser(__doc__)
    cli.add_data_option(parser)
    cli.add_datasets_option(parser, " ".join(DEVELOPMENT_SETS))
    parser.add_argument("--method", choices=["auto", "mixture", "one-class"], default="auto")
    parser.add_argument(
        "--only",
        nargs="+",
        choices=DISTURBANCES,
        metavar="DISTURBANCE",
        help=f"any of: {', '.join(DISTURBANCES)}",
    )
    parser.add_argument(
        "--stream",
        action="store_true",
        help="fit from 7 chunks, through a Statistics whose sample holds half of the rows",
    )
    parser.add_argument(
        "--scale",
        action="store_true",
        help="fit auto to 10³ to 10⁶ simulated rows, 100 per class, instead of real data",
    )
    parser.add_argument("--verbose", action="store_true", help="add a row for each data set")
    options = parser.parse_args()
    if options.scale:
        if options.method != "auto":
            parser.error(f"--scale requires --method auto, got {options.method}")
        rows = measure_scale(options)
    else:
        options.datasets = options.datasets or DEVELOPMENT_SETS
        cli.check_datasets(parser, options.data_directory, options.datasets)
        rows = measure_disturbances(options)
    print_table(f"{options.method}, {'streamed' if options.stream else 'in memory'}", rows)


if __name__ == "__main__":
    main()
