"""Time exported ONNX graphs and torch tensors, on one thread.

sections:
  onnx   the speedup of gqda's graph over skl2onnx's QDA, both under ONNX Runtime: for plug-in
         models of simulated data and, with --data, for auto's models of real data
  torch  predict_proba on tensors and on NumPy arrays; requires torch, and runs only when named

A * marks a speedup that misses its target.
"""

from functools import partial

import numpy as np
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis

import gqda
from bench.benchmarks.synthetic import make_problem
from bench.common import cli
from bench.common.datasets import load_dataset
from bench.common.peers.estimators import make_shrunk_qda
from bench.common.peers.onnx_runtime import OnnxClassifier
from bench.common.tables import format_ratio, format_time
from bench.common.timing import time_interleaved

# (n_features, n_classes)
ONNX_SHAPES = [
    *[(4, 2), (8, 3), (16, 26), (32, 2), (64, 10), (64, 200)],
    *[(128, 2), (256, 5), (1024, 2)],
]
TORCH_SHAPES = [(8, 3), (64, 10), (256, 5)]
DEFAULT_DATASETS = ["isolet", "banking77_minilm", "clinc150_minilm"]
MAX_REAL_TEST_ROWS = 1000


def compare_graphs(name, model, estimator, X_test):
    """Return the table row that compares the graphs of `model` and of a scikit-learn `estimator`.

    It holds the maximum error of the float64 graph's probabilities, and the speedups on 1, 100 and
    all rows of X_test in each dtype.
    """
    n_classes, n_features = model.means.shape
    cells = {"model": name, "p": n_features, "K": n_classes, "rows": f"{len(X_test):,}"}
    target = 1 if model.rank is None else 4
    for dtype in (np.float64, np.float32):
        rows = X_test.astype(dtype)
        exported = OnnxClassifier(gqda.onnx.export(model.astype(dtype)))
        peer = OnnxClassifier.from_sklearn(estimator, rows)
        if dtype == np.float64:
            max_error = np.abs(exported.predict_proba(rows) - model.predict_proba(rows)).max()
            cells["maximum error"] = f"{max_error:.0e}"
        for batch_name, batch in {"1 row": rows[:1], "100": rows[:100], "all": rows}.items():
            functions = {
                "gqda": partial(exported.compute_outputs, batch),
                "peer": partial(peer.compute_outputs, batch),
            }
            times = time_interleaved(functions, round_count=3)
            speedup = times["peer"] / times["gqda"]
            cells[f"{rows.dtype}, {batch_name}"] = format_ratio(speedup, target)
    return cells


def measure_onnx(options):
    for shape in ONNX_SHAPES:
        X, y, X_test = make_problem(*shape)
        estimator = QuadraticDiscriminantAnalysis().fit(X, y)
        yield compare_graphs("plugin", gqda.fit(X, y, "plugin"), estimator, X_test)
    for name in options.datasets:
        X, y = load_dataset(options.data_directory, name)
        model = gqda.fit(X, y)
        estimator = make_shrunk_qda(0.5).fit(X, y)
        structure = "dense" if model.rank is None else f"rank {model.rank}"
        yield compare_graphs(f"{name}, {structure}", model, estimator, X[:MAX_REAL_TEST_ROWS])


def score_and_synchronize(predict_proba, tensor):
    """Score `tensor` and read one result, which waits for an asynchronous device."""
    return predict_proba(tensor)[-1, -1].item()


def measure_torch(options):
    import torch

    torch.set_num_threads(1)
    for n_features, n_classes in TORCH_SHAPES:
        X, y, X_test = make_problem(n_features, n_classes)
        predict_proba = partial(gqda.fit(X, y, "plugin").predict_proba, workers=1)
        tensor = torch.from_numpy(X_test)
        # On the CPU, only a tensor that tracks gradients takes the array API implementation.
        device_tensor = tensor.to(options.device).clone().requires_grad_(options.device == "cpu")
        one_row_calls = {
            "NumPy, 1 row": partial(predict_proba, X_test[:1]),
            "tensor, 1 row": partial(predict_proba, tensor[:1]),
        }
        batch_calls = {
            "NumPy": partial(predict_proba, X_test),
            "tensor": partial(predict_proba, tensor),
            "array API": partial(score_and_synchronize, predict_proba, device_tensor),
        }
        times = time_interleaved(one_row_calls | batch_calls)
        yield {
            "p": n_features,
            "K": n_classes,
            "rows": f"{len(X_test):,}",
            **{name: format_time(times[name]) for name in one_row_calls},
            **{name: f"{len(X_test) / times[name] / 1e6:.2g} M rows/s" for name in batch_calls},
        }


SECTIONS = {"onnx": measure_onnx, "torch": measure_torch}


def main():
    parser = cli.make_parser(__doc__, SECTIONS, default_sections=["onnx"])
    cli.add_data_option(parser)
    cli.add_datasets_option(parser, " ".join(DEFAULT_DATASETS))
    parser.add_argument("--device", default="cpu", help="a torch device (default: cpu)")
    options = parser.parse_args()
    if options.datasets is None:
        options.datasets = DEFAULT_DATASETS if options.data_directory else []
    if options.datasets:
        cli.check_datasets(parser, options.data_directory, options.datasets)
    cli.run_sections(SECTIONS, options)


if __name__ == "__main__":
    main()
