"""Time the other scoring methods, input containers and missing values.

sections:
  batch           each scoring method on a batch
  one_row         each scoring method on one row, and predict_proba on a list and a dict
  containers      predict_proba on each container, as Model / QDAClassifier
  missing_values  nan_policy="omit" with 0, 1, 20% and 80% of each row missing
  sklearn         predict's speedup over scikit-learn on each container, as Model / QDAClassifier

Except in the last section, a value is a time over that of predict_proba on a complete float64 array
of the same rows, so lower is better. A * marks a value that misses its target.
"""

from collections import defaultdict
from functools import partial

import dask.array
import dask.dataframe
import numpy as np
import pyarrow
from numpy.testing import assert_array_equal
from scipy import sparse
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis

import gqda
from bench.benchmarks.synthetic import (
    add_missing_values,
    choose_batch_size,
    make_feature_names,
    make_problem,
)
from bench.common import cli
from bench.common.tables import format_decimal, format_ratio, format_time
from bench.common.timing import time_interleaved
from bench.speed._calls import FIT_METHODS, bind_scoring_methods, fit_named_estimator, make_frame
from gqda.sklearn import QDAClassifier

# (n_features, n_classes)
METHOD_SHAPES = [(3, 2), (12, 3), (19, 7), (45, 4), (90, 12), (300, 3)]
CONTAINER_SHAPES = [(12, 3), (45, 4), (300, 3)]
# (n_features, n_classes, rank), where a rank of None is a dense plug-in model
MISSING_VALUE_MODELS = [
    *[(16, 2, None), (16, 5, None), (16, 26, None), (64, 2, None), (64, 10, None), (256, 5, None)],
    *[(16, 26, 2), (64, 10, 0), (64, 10, 4), (256, 20, 8)],
]
# (n_features, n_classes, n_test_rows)
SKLEARN_SHAPES = [(8, 3, 1_000_000), (37, 4, 200_000), (150, 3, 40_000)]


def time_relative(model, X_test, functions, thread_count, targets=None):
    """Time the dict `functions` against `model.predict_proba(X_test)`.

    Returns the time of the latter, and each function's formatted ratio to it, by name. `targets`
    gives the maximum ratios of some of them.
    """
    targets = targets or {}
    baseline = {"baseline": partial(model.predict_proba, X_test)}
    times = time_interleaved(baseline | functions, round_count=3, thread_count=thread_count)
    cells = {
        name: format_decimal(times[name] / times["baseline"], targets.get(name, np.inf), digits=2)
        for name in functions
    }
    return times["baseline"], cells


def measure_batch(options):
    targets = {"typicality": 3, "costs": 1.3}
    for method in FIT_METHODS:
        for n_features, n_classes in METHOD_SHAPES:
            n_rows = choose_batch_size(n_features, n_classes) // 4
            estimator, X_test = fit_named_estimator(method, n_features, n_classes, n_rows)
            model = estimator.model_
            functions = bind_scoring_methods(model, X_test)
            batch_time, cells = time_relative(model, X_test, functions, options.threads, targets)
            row_time = format_time(batch_time / n_rows)
            yield {"method": method, "p": n_features, "K": n_classes, "per row": row_time, **cells}


def measure_one_row(options):
    targets = {"typicality": 3, "costs": 3, "list": 3, "dict": 4}
    for method in FIT_METHODS:
        for n_features, n_classes in METHOD_SHAPES:
            estimator, (row,) = fit_named_estimator(method, n_features, n_classes, n_test_rows=1)
            model = estimator.model_
            row_dict = dict(zip(make_feature_names(n_features), row.tolist(), strict=True))
            functions = bind_scoring_methods(model, row)
            functions["list"] = partial(model.predict_proba, row.tolist())
            functions["dict"] = partial(model.predict_proba, row_dict)
            seconds, cells = time_relative(model, row, functions, options.threads, targets)
            row_time = format_time(seconds)
            yield {"method": method, "p": n_features, "K": n_classes, "time": row_time, **cells}


def make_polars_frame(X):
    import polars  # after cli.run_sections has set POLARS_MAX_THREADS

    return polars.DataFrame(X, make_feature_names(X.shape[1]))


def make_unnamed_containers(X):
    """Return X in each container without column names."""
    return {
        "array": X,
        "int16": X.astype(np.int16),
        "lists": X.tolist(),
        "sparse": sparse.csr_array(X * (X > 1)),
    }


def make_named_containers(X):
    """Return X in each container with column names."""
    frame = make_frame(X)
    return {
        "pandas": frame,
        "pandas, mixed dtypes": frame.astype({"x0": np.int64, "x1": np.float32}),
        "polars": make_polars_frame(X),
        "Arrow": pyarrow.table(frame),
        "dicts": frame.to_dict("records"),
        "structured array": frame.to_records(index=False),
    }


def time_containers(n_features, n_classes, n_rows, thread_count):
    """Yield the name and the formatted relative times of each container."""
    named_estimator, X_test = fit_named_estimator("plugin", n_features, n_classes, n_rows)
    model = named_estimator.model_
    X, y, _ = make_problem(n_features, n_classes, n_test_rows=0)
    # An estimator fitted with feature names warns about input without them.
    unnamed_estimator = QDAClassifier("plugin").fit(X, y)
    for estimator, containers in (
        (unnamed_estimator, make_unnamed_containers(X_test)),
        (named_estimator, make_named_containers(X_test)),
    ):
        for name, container in containers.items():
            functions = {
                "model": partial(model.predict_proba, container),
                "estimator": partial(estimator.predict_proba, container),
            }
            _, cells = time_relative(model, X_test, functions, thread_count)
            yield name, " / ".join(cells.values())
    dask_collections = {
        "Dask array": dask.array.from_array(X_test, chunks=(n_rows // 4 + 1, n_features)),
        "Dask frame": dask.dataframe.from_pandas(make_frame(X_test), npartitions=4),
    }
    for name, collection in dask_collections.items():
        graph = gqda.dask.predict_proba(model, collection)
        functions = {name: partial(graph.compute, scheduler="sync")}
        _, cells = time_relative(model, X_test, functions, thread_count)
        yield name, cells[name]


def transpose_columns(columns):
    """Yield the table rows of `columns`, a dict from column name to {input name: cell}."""
    rows = defaultdict(dict)
    for column_name, cells in columns.items():
        for input_name, cell in cells.items():
            rows[input_name][column_name] = cell
    for input_name, cells in rows.items():
        yield {"input": input_name, **cells}


def measure_containers(options):
    columns = {}
    for n_features, n_classes in CONTAINER_SHAPES:
        for n_rows in (1, choose_batch_size(n_features, n_classes)):
            cells = time_containers(n_features, n_classes, n_rows, options.threads)
            columns[f"{n_rows:,} × {n_features}"] = dict(cells)
    yield from transpose_columns(columns)


def measure_missing_values(options):
    for n_features, n_classes, rank in MISSING_VALUE_MODELS:
        X, y, X_test = make_problem(n_features, n_classes)
        model = gqda.fit(X, y, "plugin") if rank is None else gqda.fit(X, y, rank=rank)
        predict_proba = partial(model.predict_proba, workers=options.threads)
        predict = partial(model.predict, workers=options.threads)
        one_missing = add_missing_values(X_test, 1)
        quarter_batch = X_test[: len(X_test) // 4]  # rows with many missing values are slow
        few_missing = add_missing_values(quarter_batch, round(0.2 * n_features))
        most_missing = add_missing_values(quarter_batch, round(0.8 * n_features))
        functions = {
            "complete": partial(predict_proba, X_test),
            "none": partial(predict_proba, X_test, nan_policy="omit"),
            "one": partial(predict_proba, one_missing, nan_policy="omit"),
            "20%": partial(predict_proba, few_missing, nan_policy="omit"),
            "80%": partial(predict_proba, most_missing, nan_policy="omit"),
            "predict, complete": partial(predict, X_test),
            "predict, one": partial(predict, one_missing, nan_policy="omit"),
        }
        times = time_interleaved(functions, thread_count=options.threads)
        predict_ratio = times["predict, one"] / times["predict, complete"]
        yield {
            "p": n_features,
            "K": n_classes,
            "rank": "dense" if rank is None else rank,
            "per complete row": format_time(times["complete"] / len(X_test)),
            "none missing": format_decimal(times["none"] / times["complete"], 1.05, digits=2),
            "one missing": format_decimal(times["one"] / times["complete"], 3, digits=1),
            "20% missing": format_ratio(4 * times["20%"] / times["complete"]),
            "80% missing": format_ratio(4 * times["80%"] / times["complete"]),
            "one missing, predict": format_decimal(predict_ratio, 3, digits=1),
        }


def convert_problem(X, y, X_test):
    """Return (X, y, X_test) in each input format that scikit-learn accepts too."""
    string_labels = np.array(["ash", "birch", "cedar", "oak"])
    return {
        "C order": (X, y, X_test),
        "Fortran order": (X, y, np.asfortranarray(X_test)),
        "float32 rows": (X, y, X_test.astype(np.float32)),
        "int16 rows": (X * 100, y, (X_test * 100).astype(np.int16)),
        "string labels": (X, string_labels[y], X_test),
        "pandas": (make_frame(X), y, make_frame(X_test)),
        "polars": (make_polars_frame(X), y, make_polars_frame(X_test)),
        "one row": (X, y, X_test[:1]),
        "one row, pandas": (make_frame(X), y, make_frame(X_test[:1])),
    }


def compare_predict(X, y, X_test, thread_count):
    """Return the formatted speedups of `Model` and `QDAClassifier` over scikit-learn."""
    estimator = QDAClassifier("plugin").fit(X, y)
    peer = QuadraticDiscriminantAnalysis().fit(X, y)
    agreement = np.mean(peer.predict(X_test) == estimator.predict(X_test))
    assert agreement > 0.9, f"{agreement:.1%} of labels equal scikit-learn's, expected over 90%"
    functions = {
        "model": partial(estimator.model_.predict, X_test),
        "estimator": partial(estimator.predict, X_test),
        "peer": partial(peer.predict, X_test),
    }
    times = time_interleaved(functions, round_count=3, thread_count=thread_count)
    speedups = (times["peer"] / times[name] for name in ("model", "estimator"))
    return " / ".join(format_ratio(speedup, 2) for speedup in speedups)


def compare_dask_predict(X, y, X_test, thread_count):
    """Return the formatted speedup of `gqda.dask.predict` over scikit-learn in `map_blocks`."""
    model = gqda.fit(X, y, "plugin")
    peer = QuadraticDiscriminantAnalysis().fit(X, y)
    blocks = dask.array.from_array(X_test, chunks=(len(X_test) // 8, X_test.shape[1]))
    graphs = {
        "gqda": gqda.dask.predict(model, blocks),
        "peer": blocks.map_blocks(peer.predict, drop_axis=1, meta=np.empty(0, y.dtype)),
    }
    assert_array_equal(graphs["gqda"].compute(), model.predict(X_test))
    functions = {
        name: partial(graph.compute, num_workers=thread_count) for name, graph in graphs.items()
    }
    times = time_interleaved(functions, thread_count=thread_count)
    return format_ratio(times["peer"] / times["gqda"], 2)


def measure_sklearn(options):
    columns = {}
    for n_features, n_classes, n_test_rows in SKLEARN_SHAPES:
        problem = make_problem(n_features, n_classes, n_test_rows)
        cells = {
            name: compare_predict(*converted, options.threads)
            for name, converted in convert_problem(*problem).items()
        }
        cells["Dask array"] = compare_dask_predict(*problem, options.threads)
        columns[f"p = {n_features}, K = {n_classes}"] = cells
    yield from transpose_columns(columns)


SECTIONS = {
    "batch": measure_batch,
    "one_row": measure_one_row,
    "containers": measure_containers,
    "missing_values": measure_missing_values,
    "sklearn": measure_sklearn,
}


def main():
    parser = cli.make_parser(__doc__, SECTIONS)
    cli.add_threads_option(parser)
    cli.run_sections(SECTIONS, parser.parse_args())


if __name__ == "__main__":
    main()
