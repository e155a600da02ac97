"""Time fitting against scikit-learn.

sections:
  closed_form  plugin and generalized against the faster of scikit-learn's QDA solvers
  embeddings   auto against LDA, and the size of its saved model; requires --data
  wide_data    auto against a grid search of logistic regression; with --data, also on all_leukemia

A speedup is the peer's time over gqda's. A * marks a value that misses its target.
"""

from functools import partial

import numpy as np
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis

import gqda
from bench.benchmarks.synthetic import make_gaussian_classes
from bench.common import cli
from bench.common.datasets import load_splits, make_splits
from bench.common.metrics import compute_error_and_log_loss
from bench.common.peers.estimators import make_logistic_search, make_shrunk_lda
from bench.common.references import (
    check_predictions,
    compute_reference_probabilities,
    fit_checked_plugin,
)
from bench.common.tables import format_decimal, format_megabytes, format_ratio, format_time
from bench.common.timing import time_best_of_three, time_call, time_interleaved
from bench.speed import _real_models

# A shape is (n_rows, n_features, n_classes).
CLOSED_FORM_SHAPES = [
    *[(150, 4, 3), (2000, 13, 2), (1_000_000, 8, 3), (100_000, 8, 1000), (20_000, 16, 26)],
    *[(200_000, 32, 2), (5000, 64, 10), (100_000, 64, 5), (1000, 160, 2), (50_000, 256, 5)],
    *[(5000, 1024, 2), (30_000, 1024, 3)],
]
WIDE_SHAPE = (286, 50_000, 2)  # 200 training rows after the split
EMBEDDING_DATASETS = ["clinc150_minilm", "banking77_minilm"]


def measure_closed_form(options):
    for n_rows, n_features, n_classes in CLOSED_FORM_SHAPES:
        X, y = make_gaussian_classes(n_rows, n_features, n_classes)
        fit_checked_plugin(X, y, X)
        fits = {method: partial(gqda.fit, X, y, method) for method in ("plugin", "generalized")}
        peer_fits = {
            solver: partial(QuadraticDiscriminantAnalysis(solver=solver).fit, X, y)
            for solver in ("svd", "eigen")
        }
        expected = compute_reference_probabilities(X, y, X, ddof=0)
        for fit_peer in peer_fits.values():
            check_predictions(fit_peer(), X, expected)
        round_count = 3 if n_rows * n_features**2 < 1e10 else 1
        times = time_interleaved(fits | peer_fits, round_count, options.threads)
        peer_time = min(times[solver] for solver in peer_fits)
        target = 3 if n_features <= 64 else 2
        yield {
            "n": n_rows,
            "p": n_features,
            "K": n_classes,
            "plugin, time": format_time(times["plugin"]),
            "plugin, speedup": format_ratio(peer_time / times["plugin"], target),
            "generalized, speedup": format_ratio(peer_time / times["generalized"], target),
        }


def measure_embeddings(options):
    directory = options.data_directory
    for name in EMBEDDING_DATASETS:
        current = _real_models.measure_current_build(directory, name)
        split = _real_models.load_first_split(directory, name)
        lda_time = time_best_of_three(make_shrunk_lda(0.1).fit, split.X_train, split.y_train)
        cells = {
            "data": name,
            "gqda": format_time(current.fit_time),
            "LDA": format_time(lda_time),
            "gqda / LDA": format_decimal(current.fit_time / lda_time, maximum=25, digits=1),
            "file": format_megabytes(current.file_size),
        }
        if options.baseline_python:
            baseline = _real_models.measure_baseline_build(options.baseline_python, directory, name)
            cells["baseline"] = format_time(baseline.fit_time)
            cells["baseline's file"] = format_megabytes(baseline.file_size)
            cells["file size ratio"] = format_ratio(baseline.file_size / current.file_size, 20)
        yield cells


def generate_wide_problems(data_directory):
    """Yield the name, splits and maximum error of each problem."""
    if data_directory:
        yield "all_leukemia", load_splits(data_directory, "all_leukemia", split_count=8), 0.15
    X, y = make_gaussian_classes(*WIDE_SHAPE, separation=20)
    yield "simulated", make_splits(X, y, split_count=1), np.inf


def evaluate_fit(fit, split):
    """Call `fit` on the training rows of `split`, and return the test error and the fit's time."""
    model, fit_time = time_call(fit, split.X_train, split.y_train)
    error, _ = compute_error_and_log_loss(model, split.X_test, split.y_test)
    return error, fit_time


def measure_wide_data(options):
    for name, splits, max_error in generate_wide_problems(options.data_directory):
        results = [
            [evaluate_fit(gqda.fit, split), evaluate_fit(make_logistic_search().fit, split)]
            for split in splits
        ]
        (error, fit_time), (peer_error, peer_time) = np.mean(results, axis=0)
        yield {
            "data": name,
            "training shape": "{:,} × {:,}".format(*splits[0].X_train.shape),
            "splits": len(splits),
            "gqda, error": format_decimal(error, max_error),
            "logistic, error": format_decimal(peer_error),
            "gqda, time": format_time(fit_time),
            "logistic, time": format_time(peer_time),
            "speedup": format_ratio(peer_time / fit_time, 1),
        }


SECTIONS = {
    "closed_form": measure_closed_form,
    "embeddings": measure_embeddings,
    "wide_data": measure_wide_data,
}


def main():
    parser = cli.make_parser(__doc__, SECTIONS)
    cli.add_threads_option(parser)
    cli.add_data_option(parser)
    _real_models.add_baseline_option(parser)
    options = parser.parse_args()
    options.sections = cli.select_sections(parser, options, SECTIONS, ["embeddings"])
    if options.baseline_python and options.threads != 1:
        parser.error(f"--baseline requires --threads 1, got {options.threads}")
    cli.run_sections(SECTIONS, options)


if __name__ == "__main__":
    main()
