"""Time scoring against scikit-learn, ONNX Runtime and NumPy.

sections:
  batch              plug-in QDA on a large batch; --plot draws its predict_proba column
  auto               auto's models of heavy-tailed rows
  small_batch        1 to 100 rows
  pruning            predict against predict_proba; with --data, also on usps and isolet
  float32            float32 models against float64 ones and against the peers in float32
  screening          subgroup and componentwise against batched NumPy
  shared_covariance  one covariance for all classes, against LDA; with --data, also on embeddings
  real_data          auto's models of embeddings, speech and images; requires --data

Every implementation gets the same data, dtype and number of threads, and its output is checked
first. A speedup is the peer's time over gqda's; by default the peer is the faster of scikit-learn
and ONNX Runtime. A * marks a value that misses its target. The last two sections always run on one
thread.
"""

from functools import partial
from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import blas
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis
from sklearn.model_selection import train_test_split
from threadpoolctl import threadpool_limits

import gqda
from bench.benchmarks.synthetic import add_heavy_tails, make_gaussian_classes, make_problem
from bench.common import cli
from bench.common.datasets import TEST_FRACTION, load_dataset
from bench.common.peers.estimators import make_shrunk_lda, make_shrunk_qda
from bench.common.peers.kernels import BlockedTrmm, NumpyScreening
from bench.common.peers.onnx_runtime import OnnxClassifier
from bench.common.references import (
    CHECKED_ROW_COUNT,
    check_predictions,
    compute_reference_probabilities,
    fit_checked_plugin,
)
from bench.common.tables import format_decimal, format_ratio, format_time
from bench.common.timing import time_interleaved
from bench.speed import _real_models

# A shape is (n_features, n_classes).
BATCH_SHAPES = [
    *[(2, 2), (4, 3), (8, 3), (8, 1000), (13, 2), (16, 26), (23, 100), (32, 2), (32, 5)],
    *[(47, 3), (64, 2), (64, 10), (100, 2), (100, 4), (256, 2), (256, 5), (333, 20)],
    *[(512, 2), (512, 3), (1024, 2), (1024, 3), (2047, 3)],
]
AUTO_SHAPES = [(4, 3), (16, 26), (30, 2), (64, 10), (166, 2), (256, 5), (617, 4)]
SMALL_BATCH_SHAPES = [(4, 2), (8, 3), (16, 26), (32, 2), (64, 2), (64, 10), (256, 5), (1024, 3)]
SMALL_BATCH_SIZES = [1, 2, 5, 10, 30, 100]
PRUNING_SHAPE = (200, 12)
FLOAT32_SHAPES = [(8, 3), (32, 5), (64, 2), (64, 10), (201, 2), (256, 5), (1024, 3)]
SCREENING_FEATURE_COUNTS = [100, 160, 333, 512, 1024]
SHARED_COVARIANCE_SHAPES = [(16, 100), (256, 1000)]
REAL_DATA_TARGETS = {
    "clinc150_minilm": 20,
    "isolet": 12,
    "banking77_minilm": 12,
    "usps": 7,
    "phoneme": 7,
}
DGEMM_SIZE = 1536
PEER_NAMES = ("scikit-learn", "ONNX Runtime")


def fit_checked_peers(X, y, X_test, thread_count):
    """Return QDA under each of `PEER_NAMES`, fitted in the dtype of X_test and checked on it."""
    estimator = QuadraticDiscriminantAnalysis().fit(X.astype(X_test.dtype), y)
    peers = [estimator, OnnxClassifier.from_sklearn(estimator, X_test, thread_count)]
    expected = compute_reference_probabilities(X, y, X_test, ddof=0)
    for peer in peers:
        check_predictions(peer, X_test, expected)
    return peers


def time_with_peers(model, peers, method, X_test, thread_count, others=None, round_count=None):
    """Time `method` of `model` and of `peers` on X_test, interleaved with the dict `others`.

    Returns the times under "gqda", `PEER_NAMES` and the keys of `others`.
    """
    workers = 1 if thread_count == 1 else None  # the default is limited to thread_count
    functions = {"gqda": partial(getattr(model, method), X_test, workers=workers)}
    for name, peer in zip(PEER_NAMES, peers, strict=True):
        functions[name] = partial(getattr(peer, method), X_test)
    return time_interleaved(functions | (others or {}), round_count, thread_count)


def compute_speedup(times):
    """Return the time of the faster peer over gqda's."""
    return min(times[name] for name in PEER_NAMES) / times["gqda"]


def format_row_times(times, row_count):
    """Return the cells of gqda's and the peers' times per row."""
    return {
        f"{name}, per row": format_time(times[name] / row_count) for name in ("gqda", *PEER_NAMES)
    }


def get_predict_proba_target(n_features, n_classes, dgemm_fraction):
    """Return the minimum speedup of `predict_proba` on a batch."""
    if n_features <= 32:
        return 6
    if n_features <= 64:
        return 3.5
    if n_classes <= 3:
        return 4 if n_classes == 2 else 3.2
    return 2.5 if dgemm_fraction < 0.8 else 0  # little can be gained near dgemm's flop rate


def get_predict_target(n_features):
    """Return the minimum speedup of `predict` on a batch."""
    if n_features <= 32:
        return 10
    return 6 if n_features <= 64 else 4


def measure_batch(options):
    matrix = np.asfortranarray(np.random.default_rng(0).normal(size=(DGEMM_SIZE, DGEMM_SIZE)))
    speedups = {}
    for n_features, n_classes in BATCH_SHAPES:
        X, y, X_test = make_problem(n_features, n_classes)
        model = fit_checked_plugin(X, y, X_test)
        peers = fit_checked_peers(X, y, X_test, options.threads)
        trmm = BlockedTrmm(model, X_test.dtype)
        rows = X_test[:CHECKED_ROW_COUNT]
        assert_allclose(trmm.compute_distances(rows), model.squared_mahalanobis(rows), atol=1e-9)

        blas_calls = {
            "trmm": partial(trmm.compute_distances, X_test),
            "dgemm": partial(blas.dgemm, 1.0, matrix, matrix),
        }
        times = time_with_peers(model, peers, "predict_proba", X_test, options.threads, blas_calls)
        predict_times = time_with_peers(model, peers, "predict", X_test, options.threads)

        flop_rate = n_classes * n_features**2 * len(X_test) / times["gqda"]
        dgemm_fraction = flop_rate / (2 * DGEMM_SIZE**3 / times["dgemm"])
        target = get_predict_proba_target(n_features, n_classes, dgemm_fraction)
        speedup = compute_speedup(times)
        speedups[f"p = {n_features}, K = {n_classes}"] = speedup
        yield {
            "p": n_features,
            "K": n_classes,
            **format_row_times(times, len(X_test)),
            "predict_proba": format_ratio(speedup, target),
            "predict": format_ratio(compute_speedup(predict_times), get_predict_target(n_features)),
            "over trmm": format_ratio(times["trmm"] / times["gqda"], 2 if n_features <= 64 else 1),
            "of dgemm's rate": f"{dgemm_fraction:.0%}",
        }
    if options.plot:
        plot_speedups(speedups, options.plot)


def plot_speedups(speedups, path):
    """Save a bar chart of `speedups`, a dict from label to ratio, to `path`."""
    from matplotlib.figure import Figure

    figure = Figure((7, 6), layout="constrained")
    ax = figure.subplots()
    ax.bar_label(ax.barh(list(speedups), list(speedups.values())), fmt="%.1f×", padding=3)
    ax.axvline(1, color="black", linewidth=1)
    ax.set_xlabel("predict_proba: speed over the faster of scikit-learn and ONNX Runtime")
    ax.margins(x=0.12, y=0.01)
    ax.invert_yaxis()
    figure.savefig(path, dpi=110)


def check_scores(model, X_test, tolerance):
    """Assert that `model.scores` agrees with `model.explain` on the first rows of X_test."""
    rows = X_test[:CHECKED_ROW_COUNT]
    assert_allclose(model.explain(rows).scores, model.scores(rows), atol=tolerance)


def measure_auto(options):
    for n_features, n_classes in AUTO_SHAPES:
        X, y, X_test = make_problem(n_features, n_classes)
        X = add_heavy_tails(X)  # so that auto selects its slower, heavy-tailed distribution
        model = gqda.fit(X, y)
        peers = fit_checked_peers(X, y, X_test, options.threads)
        check_scores(model, X_test, tolerance=1e-8)
        times = time_with_peers(model, peers, "predict_proba", X_test, options.threads)
        predict_times = time_with_peers(model, peers, "predict", X_test, options.threads)
        target = 4 if n_features <= 32 else 2
        yield {
            "p": n_features,
            "K": n_classes,
            "gqda, per row": format_time(times["gqda"] / len(X_test)),
            "predict_proba": format_ratio(compute_speedup(times), target),
            "predict": format_ratio(compute_speedup(predict_times), target),
        }


def measure_small_batch(options):
    """Yield the smaller of the speedups of `predict` and `predict_proba` at each batch size."""
    for n_features, n_classes in SMALL_BATCH_SHAPES:
        X, y, X_test = make_problem(n_features, n_classes, CHECKED_ROW_COUNT)
        model = fit_checked_plugin(X, y, X_test)
        peers = fit_checked_peers(X, y, X_test, options.threads)
        cells = {"p": n_features, "K": n_classes}
        for batch_size in SMALL_BATCH_SIZES:
            batch = X_test[:batch_size]
            predict_times = time_with_peers(model, peers, "predict", batch, options.threads)
            times = time_with_peers(model, peers, "predict_proba", batch, options.threads)
            if batch_size == 1:
                cells["gqda, one row"] = format_time(times["gqda"])
            target = 5 if batch_size == 1 else 3
            speedup = min(compute_speedup(predict_times), compute_speedup(times))
            cells[f"n = {batch_size}"] = format_ratio(speedup, 2.5 if n_features > 64 else target)
        yield cells


def generate_pruning_problems(data_directory):
    """Yield the name, (X, y, X_test) and target speedup of each problem."""
    yield "simulated, separated", make_problem(*PRUNING_SHAPE, 5000, separation=12), 1.5
    yield "simulated, overlapping", make_problem(*PRUNING_SHAPE, 5000), 0
    if data_directory is None:
        return
    for name in ("usps", "isolet"):
        X, y = load_dataset(data_directory, name)
        X, X_test, y, _ = train_test_split(
            X, y, test_size=TEST_FRACTION, stratify=y, random_state=0
        )
        yield name, (X, y, X_test), 1.5


def measure_pruning(options):
    for name, (X, y, X_test), target in generate_pruning_problems(options.data_directory):
        model = gqda.fit(X, y, rank=X.shape[1])  # only dense models are pruned
        assert_array_equal(model.predict(X_test), model.predict_proba(X_test).argmax(axis=1))
        functions = {
            "predict": partial(model.predict, X_test, workers=options.threads),
            "predict_proba": partial(model.predict_proba, X_test, workers=options.threads),
        }
        times = time_interleaved(functions, thread_count=options.threads)
        speedup = times["predict_proba"] / times["predict"]
        yield {
            "data": name,
            "p": X.shape[1],
            "K": len(model.classes),
            "predict, per row": format_time(times["predict"] / len(X_test)),
            "predict_proba / predict": format_ratio(speedup, target),
        }


def measure_float32(options):
    for n_features, n_classes in FLOAT32_SHAPES:
        X, y, X_test = make_problem(n_features, n_classes)
        model = fit_checked_plugin(X, y, X_test)
        float32_model = model.astype(np.float32)
        float32_rows = X_test.astype(np.float32)
        score_float64 = partial(model.predict_proba, X_test, workers=options.threads)
        max_error = np.abs(float32_model.predict_proba(float32_rows) - score_float64()).max()
        peers = fit_checked_peers(X, y, float32_rows, options.threads)
        others = {"float64": score_float64}
        times = time_with_peers(
            float32_model, peers, "predict_proba", float32_rows, options.threads, others
        )
        target = 1.7 if n_features >= 64 else 0
        yield {
            "p": n_features,
            "K": n_classes,
            "gqda, per row": format_time(times["gqda"] / len(X_test)),
            "over gqda in float64": format_ratio(times["float64"] / times["gqda"], target),
            "over the peer in float32": format_ratio(compute_speedup(times), 2),
            "maximum error": f"{max_error:.0e}",
        }


def measure_screening(options):
    for n_features in SCREENING_FEATURE_COUNTS:
        case = gqda.datasets.make_case(7, 2 * n_features, n_features, rng=0)
        cells = {"p": n_features}
        for method, rows_per_class, target in (("subgroup", 2500, 3), ("componentwise", 250, 5)):
            model = gqda.fit(case.X, case.y, method)
            X_test, _ = case.sample(rows_per_class, rng=1)
            functions = {
                "gqda": partial(model.scores, X_test, workers=options.threads),
                "NumPy": partial(NumpyScreening(model).compute_statistics, X_test),
            }
            # T₁ − T₀ = 2·(score₀ − score₁)
            assert_allclose(functions["gqda"]() @ [2, -2], functions["NumPy"](), atol=1e-8)
            times = time_interleaved(functions, thread_count=options.threads)
            cells[f"{method}, per row"] = format_time(times["gqda"] / len(X_test))
            cells[f"{method}, speedup"] = format_ratio(times["NumPy"] / times["gqda"], target)
        yield cells


def generate_shared_covariance_problems(data_directory):
    """Yield the name and (X, y, X_test) of each problem."""
    if data_directory:
        name = "clinc150_minilm"
        yield name, _real_models.load_first_split(data_directory, name)[:3]
    n_test_rows = 3000
    for n_features, n_classes in SHARED_COVARIANCE_SHAPES:
        n_rows = 20 * n_classes + n_test_rows
        X, y = make_gaussian_classes(n_rows, n_features, n_classes, separation=4)
        yield "simulated", (X[n_test_rows:], y[n_test_rows:], X[:n_test_rows])


def measure_shared_covariance(options):
    for name, (X, y, X_test) in generate_shared_covariance_problems(options.data_directory):
        lda = make_shrunk_lda(0.1).fit(X, y)
        n_classes, n_features = lda.means_.shape
        covariances = np.broadcast_to(lda.covariance_, (n_classes, n_features, n_features))
        lda_model = gqda.Model.from_parameters(lda.means_, covariances, lda.priors_)
        assert_allclose(lda_model.predict_proba(X_test), lda.predict_proba(X_test), atol=1e-6)
        models = {"LDA's parameters": lda_model, "auto, pooling=1": gqda.fit(X, y, pooling=1)}
        functions = {
            model_name: partial(model.predict_proba, X_test, workers=1)
            for model_name, model in models.items()
        }
        with threadpool_limits(1):
            times = time_interleaved(functions | {"LDA": partial(lda.predict_proba, X_test)})
        for model_name in models:
            yield {
                "data": name,
                "p": n_features,
                "K": n_classes,
                "model": model_name,
                "gqda, per row": format_time(times[model_name] / len(X_test)),
                "LDA, per row": format_time(times["LDA"] / len(X_test)),
                "gqda / LDA": format_decimal(times[model_name] / times["LDA"], 2, digits=2),
            }


def format_accuracy(measurements):
    return f"{measurements.error:.3f} / {measurements.log_loss:.2f}"


def measure_real_data(options):
    directory = options.data_directory
    for name, target in REAL_DATA_TARGETS.items():
        X, y, X_test, _ = _real_models.load_first_split(directory, name)
        model = _real_models.fit_first_split(directory, name)
        estimator = make_shrunk_qda(0.1).fit(X, y)  # the class covariances are singular
        onnx_peer = OnnxClassifier.from_sklearn(estimator, X_test)
        rows = X_test[:CHECKED_ROW_COUNT]
        assert_allclose(onnx_peer.predict_proba(rows), estimator.predict_proba(rows), atol=1e-6)
        check_scores(model, X_test, tolerance=1e-6)
        with threadpool_limits(1):
            peers = [estimator, onnx_peer]
            times = time_with_peers(
                model, peers, "predict_proba", X_test, thread_count=1, round_count=2
            )
            current = _real_models.measure_current_build(directory, name)
        cells = {
            "data": name,
            "rank": "dense" if model.rank is None else model.rank,
            "error / log loss": format_accuracy(current),
            **format_row_times(times, len(X_test)),
            "predict_proba": format_ratio(compute_speedup(times), target),
        }
        if options.baseline_python:
            baseline = _real_models.measure_baseline_build(options.baseline_python, directory, name)
            cells["baseline's error / log loss"] = format_accuracy(baseline)
            cells["over baseline"] = format_ratio(baseline.scoring_time / current.scoring_time)
        yield cells


SECTIONS = {
    "batch": measure_batch,
    "auto": measure_auto,
    "small_batch": measure_small_batch,
    "pruning": measure_pruning,
    "float32": measure_float32,
    "screening": measure_screening,
    "shared_covariance": measure_shared_covariance,
    "real_data": measure_real_data,
}


def main():
    parser = cli.make_parser(__doc__, SECTIONS)
    cli.add_threads_option(parser)
    cli.add_data_option(parser)
    _real_models.add_baseline_option(parser)
    parser.add_argument("--plot", type=Path, metavar="FILE", help="the batch section's image file")
    options = parser.parse_args()
    options.sections = cli.select_sections(parser, options, SECTIONS, ["real_data"])
    if options.plot and "batch" not in options.sections:
        parser.error(f"--plot requires section batch, got {', '.join(options.sections)}")
    cli.run_sections(SECTIONS, options)


if __name__ == "__main__":
    main()
