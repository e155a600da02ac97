"""Compare auto and mixture with scikit-learn on real data sets, on one thread.

sections:
  auto     against five configurations of QDA and LDA. "Best" is their minimum error and their
           minimum log loss, each selected on the test rows.
  mixture  against auto, a tuned RBF SVM and the default HistGradientBoostingClassifier. The speedup
           is that of predict over the SVM's.

The splits are stratified, with 30% for testing: 10 of them up to 1,000 rows, 2 above, and 1 above
2,000 features. NaN is replaced by the training median, except for boosting, which accepts it.
Boosting is skipped where K·p exceeds 3,000, and QDA and LDA above 2,000 features, as too slow. The
means exclude data sets of over 2,000 features. A * marks a value that misses its target.

To compare two builds of gqda, run --no-peers under each.
"""

from functools import partial

import numpy as np
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import gqda
from bench.common import cli
from bench.common.datasets import MAX_DENSE_FEATURES, load_dataset, make_splits
from bench.common.metrics import compute_error_and_log_loss, compute_false_alarm_rate
from bench.common.peers.estimators import (
    make_qda_search,
    make_shrunk_lda,
    make_shrunk_qda,
    tune_svm,
)
from bench.common.tables import format_decimal, format_ratio, format_time
from bench.common.timing import time_call, time_interleaved

MAX_BOOSTING_SIZE = 3000  # of K·p
MIN_TIMED_DATASET_ROWS = 1000
MAX_TIMED_ROWS = 1000

CLOSED_FORM_FITS = {name: partial(gqda.fit, method=name) for name in ("plugin", "generalized")}
PEER_FITS = {
    "default QDA": QuadraticDiscriminantAnalysis().fit,
    "Ledoit–Wolf QDA": make_shrunk_qda("auto").fit,
    "Ledoit–Wolf LDA": make_shrunk_lda("auto").fit,
    "grid search": make_qda_search().fit,
    "scaled grid search": make_pipeline(StandardScaler(), make_qda_search()).fit,
}

# The format of each column, by the name of its metric
AUTO_COLUMNS = {
    "plugin error": format_decimal,
    "generalized error": format_decimal,
    "best error": format_decimal,
    "auto error": format_decimal,
    "leave-one-out error": format_decimal,
    "best log loss": format_decimal,
    "auto log loss": format_decimal,
    "typicality < 0.05": format_decimal,
    "auto fit time": format_time,
    "fit speedup": "{:.1f}×".format,
}
MIXTURE_COLUMNS = {
    "auto error": format_decimal,
    "mixture error": format_decimal,
    "SVM error": format_decimal,
    "boosting error": format_decimal,
    "mixture log loss": format_decimal,
    "boosting log loss": format_decimal,
    "components": "{:.3g}".format,
    "warp": "{:.0%}".format,
    "predict, per row": format_time,
    "predict speedup": format_ratio,
    "mixture fit time": format_time,
    "SVM search time": format_time,
}


def evaluate_fit(name, fit, split):
    """Call `fit` on the training rows of `split`, and return the model and its metrics.

    The keys of the metrics start with `name`.
    """
    model, fit_time = time_call(fit, split.X_train, split.y_train)
    error, log_loss = compute_error_and_log_loss(model, split.X_test, split.y_test)
    metrics = {f"{name} error": error, f"{name} log loss": log_loss, f"{name} fit time": fit_time}
    return model, metrics


def collect_metric(results, key):
    """Return the array of the values of `key` in those dicts of `results` that have it."""
    return np.array([metrics[key] for metrics in results if key in metrics])


def average_metrics(results):
    """Return the mean over the dicts `results` of each metric in the first."""
    return {key: collect_metric(results, key).mean() for key in results[0]}


def format_metrics(metrics, columns):
    """Return the cells of `columns`. An absent metric is blank, and NaN is a singular fit."""
    cells = dict.fromkeys(columns, "")
    for key in columns.keys() & metrics.keys():
        cells[key] = "singular" if np.isnan(metrics[key]) else columns[key](metrics[key])
    return cells


def evaluate_auto_split(split, has_peers):
    """Return the metrics of auto and, if `has_peers`, of the other fits on `split`."""
    model, metrics = evaluate_fit("auto", gqda.fit, split)
    metrics["leave-one-out error"] = model.leave_one_out_error
    metrics["typicality < 0.05"] = compute_false_alarm_rate(model, split.X_test, split.y_test, 0.05)
    other_fits = CLOSED_FORM_FITS | PEER_FITS if has_peers else {}
    for name, fit in other_fits.items():
        try:
            metrics |= evaluate_fit(name, fit, split)[1]
        except np.linalg.LinAlgError:
            metrics |= {f"{name} {key}": np.nan for key in ("error", "log loss", "fit time")}
    return metrics


def evaluate_auto(X, y, has_peers):
    """Return the mean metrics over the splits of X and y, and those of the best peer."""
    results = [evaluate_auto_split(split, has_peers) for split in make_splits(X, y)]
    metrics = average_metrics(results)
    if has_peers:
        for key in ("error", "log loss"):
            metrics[f"best {key}"] = np.nanmin([metrics[f"{name} {key}"] for name in PEER_FITS])
        metrics["fit speedup"] = metrics["grid search fit time"] / metrics["auto fit time"]
    return metrics


def print_auto_summary(results, has_peers):
    means = average_metrics(results)
    error = means["auto error"]
    log_loss = means["auto log loss"]
    print(f"\nauto on {len(results)} data sets: error {error:.5f}, log loss {log_loss:.5f}")
    if has_peers:
        error_ratio = error / means["best error"]
        log_loss_ratio = log_loss / means["best log loss"]
        excess = collect_metric(results, "auto error") - collect_metric(results, "best error")
        print(f"auto / best: error {error_ratio:.3f}, log loss {log_loss_ratio:.3f}")
        print(f"maximum of auto's error less the best: {excess.max():+.3f}")


def measure_auto(options):
    results = []
    for name in options.datasets:
        X, y = load_dataset(options.data_directory, name)
        is_wide = X.shape[1] > MAX_DENSE_FEATURES
        if is_wide and not hasattr(gqda.Model, "rank"):
            continue  # a build without structured covariances would run out of memory
        metrics = evaluate_auto(X, y, options.has_peers and not is_wide)
        if not is_wide:
            results.append(metrics)
        shape = f"{len(X)} × {X.shape[1]}"
        yield {"data": name, "shape": shape, **format_metrics(metrics, AUTO_COLUMNS)}
    if results:
        means = average_metrics(results)
        for key in ("plugin error", "generalized error", "fit speedup"):
            means.pop(key, None)
        yield {"data": "mean", **format_metrics(means, AUTO_COLUMNS)}
        print_auto_summary(results, options.has_peers)


def evaluate_mixture_split(split, unimputed_split, has_peers, is_timed):
    """Return the metrics of mixture, auto and, if `has_peers`, the SVM and boosting on `split`.

    Boosting gets `unimputed_split`. If `is_timed`, the metrics include the speed of `predict`.
    """
    model, metrics = evaluate_fit("mixture", partial(gqda.fit, method="mixture", workers=1), split)
    metrics["components"] = model.components.mean()
    metrics["warp"] = model.warp
    metrics |= evaluate_fit("auto", gqda.fit, split)[1]
    timed_rows = split.X_test[:MAX_TIMED_ROWS]
    functions = {"gqda": partial(model.predict, timed_rows, workers=1)}
    if has_peers:
        svm, metrics["SVM search time"] = time_call(tune_svm, split.X_train, split.y_train)
        svm.fit(split.X_train, split.y_train)
        metrics["SVM error"] = np.mean(svm.predict(split.X_test) != split.y_test)
        functions["SVM"] = partial(svm.predict, timed_rows)
        if model.means.size <= MAX_BOOSTING_SIZE:
            boosting = HistGradientBoostingClassifier(random_state=0)
            metrics |= evaluate_fit("boosting", boosting.fit, unimputed_split)[1]
    if is_timed:
        times = time_interleaved(functions, round_count=1)
        metrics["predict, per row"] = times["gqda"] / len(timed_rows)
        if has_peers:
            metrics["predict speedup"] = times["SVM"] / times["gqda"]
    return metrics


def evaluate_mixture(X, y, has_peers):
    """Return the mean metrics over the splits of X and y. Only the first split times `predict`."""
    results = []
    for splits in zip(make_splits(X, y), make_splits(X, y, impute=False), strict=True):
        is_timed = not results and len(X) >= MIN_TIMED_DATASET_ROWS
        results.append(evaluate_mixture_split(*splits, has_peers, is_timed))
    return average_metrics(results) | {"split count": len(results)}


def print_mixture_summary(results, has_peers):
    collect = partial(collect_metric, results)
    error = collect("mixture error").mean()
    max_excess = (collect("mixture error") - collect("auto error")).max()
    split_counts = collect("split count")
    print(f"\nmean error {error:.4f}, log loss {collect('mixture log loss').mean():.4f}")
    print(f"maximum of the error less auto's: {format_decimal(max_excess, 0.015)}")
    print(f"total fit time: {collect('mixture fit time') @ split_counts:.0f} s")
    if not has_peers:
        return
    print(f"total SVM search time: {collect('SVM search time') @ split_counts:.0f} s")
    print(f"error over the SVM's: {format_decimal(error / collect('SVM error').mean(), 0.97)}")
    boosted_results = [metrics for metrics in results if "boosting error" in metrics]
    if boosted_results:
        log_loss = collect_metric(boosted_results, "mixture log loss").mean()
        log_loss_ratio = log_loss / collect("boosting log loss").mean()
        print(f"log loss over boosting's: {format_decimal(log_loss_ratio, 0.7)}")
    speedups = collect("predict speedup")
    if speedups.size:
        geometric_mean = np.exp(np.log(speedups).mean())
        print(f"speedup over the SVM, geometric mean: {format_ratio(geometric_mean, 50)}")


def measure_mixture(options):
    results = []
    for name in options.datasets:
        X, y = load_dataset(options.data_directory, name)
        metrics = evaluate_mixture(X, y, options.has_peers)
        if X.shape[1] <= MAX_DENSE_FEATURES:
            results.append(metrics)
        yield {"data": name, **format_metrics(metrics, MIXTURE_COLUMNS)}
    if results:
        print_mixture_summary(results, options.has_peers)


SECTIONS = {"auto": measure_auto, "mixture": measure_mixture}


def main():
    parser = cli.make_parser(__doc__, SECTIONS)
    cli.add_data_option(parser, required=True)
    cli.add_datasets_option(parser, "all")
    parser.add_argument(
        "--no-peers", action="store_false", dest="has_peers", help="fit only auto and mixture"
    )
    options = parser.parse_args()
    if options.datasets is None:
        options.datasets = sorted(path.stem for path in options.data_directory.glob("*.npz"))
    if not options.datasets:
        parser.error(f"--data {options.data_directory} contains no .npz files")
    cli.check_datasets(parser, options.data_directory, options.datasets)
    cli.run_sections(SECTIONS, options)


if __name__ == "__main__":
    main()
