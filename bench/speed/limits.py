"""Measure memory, import time and behaviour at the size limits, on Linux.

sections:
  stream             auto on a stream of 20 million rows
  scoring_memory     the temporary memory of scoring, at two batch sizes
  container_memory   the same for containers that must be converted
  fit_memory         auto's time and allocations
  many_classes       auto on 1,000 classes of 2,048 features
  wide_stream        auto on a stream of a million rows in 1,000 classes
  wide_data          fitting and scoring 50,000 features; with --data, also all_leukemia
  import_time        the time of `import gqda`
  interrupt          the latency of Ctrl-C
  oversized_input    how soon a problem that is too large raises an error
  large_indices      an array of over 2³¹ elements; needs 10 GB of memory

Each section runs in its own process. A * marks a peak above its target.
"""

# This module must not import scikit-learn or pandas at the top: they would add to every peak.

import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose, assert_raises_regex

import gqda
from bench.benchmarks.synthetic import make_gaussian_classes, make_problem
from bench.common import cli
from bench.common.datasets import load_dataset
from bench.common.tables import format_decimal, format_megabytes, format_time
from bench.common.timing import time_call

STREAM_CHUNK_COUNT = 400
STREAM_CHUNK_SIZE = 50_000
# (method, n_features, n_classes, n_rows)
SCORING_PROBLEMS = [
    ("plugin", 8, 3, 1_000_000),
    ("plugin", 8, 1000, 10_000),
    ("plugin", 256, 12, 20_000),
    ("plugin", 1024, 2, 5000),
    ("subgroup", 256, 2, 20_000),
    ("componentwise", 256, 2, 5000),
]
# (n_rows, n_features, n_classes)
FIT_SHAPES = [(60, 2300, 4), (5000, 600, 10), (3000, 60, 100), (3000, 384, 150)]
MANY_CLASSES_SHAPE = (20_000, 2048, 1000)
WIDE_STREAM_SHAPE = (1_000_000, 768, 1000)
WIDE_SHAPE = (200, 50_000, 2)
INTERRUPT_SHAPE = (12_000, 1500, 4)
INTERRUPT_DELAY_SECONDS = 2
MEMORY_LIMIT_BYTES = 1 << 30
LARGE_ARRAY_BLOCK_COUNT = 1030  # of 2¹⁶ × 32 elements each


def get_peak_rss():
    """Return this process's peak resident bytes. Unlike ru_maxrss, it excludes the parent's."""
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.split("VmHWM:")[1].split()[0])


def trace_peak_allocation(function, /, *args):
    """Return the peak bytes allocated by `function(*args)`, less those of a returned array."""
    tracemalloc.start()
    output_bytes = getattr(function(*args), "nbytes", 0)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak_bytes - output_bytes


def measure_in_subprocess(job, max_megabytes):
    """Run `job`, which returns its time, in a new process, and return the time and peak cells.

    The peak includes the job's input data.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        seconds = pool.submit(job).result()
        peak_megabytes = pool.submit(get_peak_rss).result() / 1e6
    return {
        "time": format_time(seconds),
        "process peak": f"{format_decimal(peak_megabytes, max_megabytes, digits=0)} MB",
    }


def format_shape(shape):
    return "{:,} × {:,}, K = {:,}".format(*shape)


def generate_scaled_chunks():
    """Yield X and y of five classes that differ in scale, in `STREAM_CHUNK_COUNT` chunks."""
    rng = np.random.default_rng(0)
    for _ in range(STREAM_CHUNK_COUNT):
        y = rng.integers(5, size=STREAM_CHUNK_SIZE)
        yield rng.normal(size=(STREAM_CHUNK_SIZE, 32)) * (1 + y[:, None] / 4), y


def generate_embedding_chunks(shape, chunk_count):
    """Yield X and y of spherical classes, of total `shape`, in `chunk_count` chunks."""
    n_rows, n_features, n_classes = shape
    rng = np.random.default_rng(0)
    means = 6 * rng.normal(size=(n_classes, n_features)) / np.sqrt(n_features)
    for indices in np.array_split(np.arange(n_rows), chunk_count):
        y = indices % n_classes
        X = rng.normal(size=(len(indices), n_features))
        X += means[y]
        yield X, y


def make_embeddings(shape):
    return next(generate_embedding_chunks(shape, chunk_count=1))


def time_stream_fit(chunks):
    """Return the time that gqda takes to accumulate `chunks` of X and y, and to fit auto."""
    statistics = gqda.Statistics()
    update_time = sum(time_call(statistics.update, X, y)[1] for X, y in chunks)
    return update_time + time_call(statistics.fit)[1]


def time_embedding_stream_fit(shape):
    return time_stream_fit(generate_embedding_chunks(shape, chunk_count=100))


def time_embedding_fit(shape):
    return time_call(gqda.fit, *make_embeddings(shape))[1]


def time_fit_and_score(method, load_data):
    """Return the time to fit `method` to the X and y of `load_data()`, and to score X."""
    X, y = load_data()
    return time_call(lambda: gqda.fit(X, y, method).predict_proba(X))[1]


def measure_stream(options):
    seconds = time_stream_fit(generate_scaled_chunks())
    yield {
        "rows": f"{STREAM_CHUNK_COUNT * STREAM_CHUNK_SIZE:,}",
        "time": format_time(seconds),
        "process peak": format_megabytes(get_peak_rss()),
    }


def trace_scoring(model, X_test):
    """Return the larger of the temporary bytes of `predict` and of `predict_proba`."""
    methods = (model.predict, model.predict_proba)
    return max(trace_peak_allocation(method, X_test) for method in methods)


def measure_scoring_memory(options):
    for method, n_features, n_classes, n_rows in SCORING_PROBLEMS:
        X, y, X_test = make_problem(n_features, n_classes, 10 * n_rows)
        model = gqda.fit(X, y, method)
        for rows in (X_test, X_test.astype(np.int32)):
            yield {
                "method": method,
                "p": n_features,
                "K": n_classes,
                "dtype": rows.dtype,
                "rows": f"{n_rows:,}",
                "temporary memory": format_megabytes(trace_scoring(model, rows[:n_rows])),
                "at 10 times the rows": format_megabytes(trace_scoring(model, rows)),
            }


def measure_container_memory(options):
    import pandas
    import pyarrow
    from scipy import sparse

    X, y = make_gaussian_classes(400_000, 50, 2)
    frame = pandas.DataFrame(X).rename(columns=str)
    model = gqda.fit(X, y, "plugin")
    containers = {
        "pandas, mixed dtypes": frame.astype({"0": int}),
        "Arrow": pyarrow.table(frame),
        "structured array": frame.to_records(index=False),
        "CSR matrix": sparse.csr_array(X * (X > 2)),
        "non-contiguous 3-D array": X.reshape(1000, 400, 50)[:, 1:],
    }
    for name, container in containers.items():
        yield {
            "container": name,
            "input": format_megabytes(X.nbytes),
            "temporary memory": format_megabytes(trace_peak_allocation(model.predict, container)),
        }


def measure_fit_memory(options):
    for shape in FIT_SHAPES:
        _, n_features, n_classes = shape
        X, y = make_gaussian_classes(*shape)
        yield {
            "data": format_shape(shape),
            "time": format_time(time_call(gqda.fit, X, y)[1]),
            "peak allocation": format_megabytes(trace_peak_allocation(gqda.fit, X, y)),
            "input": format_megabytes(X.nbytes),
            "dense covariances": format_megabytes(X.itemsize * n_classes * n_features**2),
        }


def measure_many_classes(options):
    job = partial(time_embedding_fit, MANY_CLASSES_SHAPE)
    cells = measure_in_subprocess(job, max_megabytes=3000)
    yield {"data": format_shape(MANY_CLASSES_SHAPE), **cells}


def measure_wide_stream(options):
    job = partial(time_embedding_stream_fit, WIDE_STREAM_SHAPE)
    cells = measure_in_subprocess(job, max_megabytes=3000)
    yield {"data": format_shape(WIDE_STREAM_SHAPE), **cells}


def measure_wide_data(options):
    loaders = {format_shape(WIDE_SHAPE): partial(make_embeddings, WIDE_SHAPE)}
    if options.data_directory:
        loaders["all_leukemia"] = partial(load_dataset, options.data_directory, "all_leukemia")
    for name, load_data in loaders.items():
        for method in ("auto", "subgroup", "componentwise"):
            job = partial(time_fit_and_score, method, load_data)
            yield {"data": name, "method": method, **measure_in_subprocess(job, max_megabytes=500)}


def measure_import_time(options):
    code = "import scipy.linalg, timeit; print(timeit.timeit('import gqda', number=1))"
    times = [float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(9)]
    yield {"import gqda, after scipy.linalg": format_time(np.median(times))}


def measure_interrupt(options):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores SIGINT
    X, y = make_gaussian_classes(*INTERRUPT_SHAPE)
    X_long = np.broadcast_to(X[0], (10**7, X.shape[1]))
    y_long = np.arange(len(X_long)) % 2
    jobs = {
        "fit of many rows": partial(gqda.fit, X_long, y_long),
        "auto's search": partial(gqda.fit, X, y),
    }
    for method in ("generalized", "subgroup", "componentwise"):
        jobs[f"{method} predict"] = partial(gqda.fit(X, y, method).predict, X_long)
    for name, job in jobs.items():
        timer = threading.Timer(INTERRUPT_DELAY_SECONDS, os.kill, (os.getpid(), signal.SIGINT))
        timer.start()
        start = time.perf_counter()
        try:
            job()
        except KeyboardInterrupt:
            latency = f"{time.perf_counter() - start - INTERRUPT_DELAY_SECONDS:.2f} s"
        else:
            timer.cancel()
            latency = "finished before the signal"
        yield {"job": name, "latency": latency}


def make_oversized_jobs():
    """Return calls that must raise an error under `MEMORY_LIMIT_BYTES`, by name."""
    X_wide = np.broadcast_to(0.0, (4, 10**6))
    covariances = np.broadcast_to(1.0, (4, 10**6, 10**6))
    X_large = np.broadcast_to(0.0, (40_004, 20_000))
    y_large = np.arange(len(X_large)) % 2
    wide_model = gqda.fit(*make_gaussian_classes(20, 50_000, 2))
    return {
        "plugin, a million features": partial(gqda.fit, X_wide, [0, 0, 1, 1], "plugin"),
        "generalized, a million features": partial(gqda.fit, X_wide, [0, 0, 1, 1], "generalized"),
        "five million classes": partial(gqda.fit, np.zeros((5_000_000, 1)), np.arange(5_000_000)),
        "from_parameters": partial(gqda.Model.from_parameters, X_wide, covariances),
        "within gqda's limit, but not RLIMIT_DATA": partial(gqda.fit, X_large, y_large, "plugin"),
        "covariances of a wide model": lambda: wide_model.covariances,
    }


def measure_oversized_input(options):
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES))
    for name, job in make_oversized_jobs().items():
        start = time.perf_counter()
        try:
            job()
        except (ValueError, MemoryError) as error:
            seconds = time.perf_counter() - start
            yield {"job": name, "time": format_time(seconds), "error": f"{error!r:.90}"}
        else:
            sys.exit(f"job {name!r} returned, expected ValueError or MemoryError")


def check_tiled_array(block, y_block, order):
    """Assert that an array of copies of `block` is fitted and scored like `block` itself.

    Returns the size of that array, which has memory layout `order`.
    """
    X = np.empty((LARGE_ARRAY_BLOCK_COUNT * len(block), block.shape[1]), block.dtype, order)
    for start in range(0, len(X), len(block)):
        X[start : start + len(block)] = block
    model = gqda.fit(X, np.tile(y_block.astype(np.int8), LARGE_ARRAY_BLOCK_COUNT))
    assert_allclose(model.means, gqda.fit(block, y_block).means, atol=1e-9)
    assert (model.predict(X).reshape(-1, len(block)) == model.predict(block)).all()
    X[-1, -1] = np.nan
    assert_raises_regex(ValueError, f"row {len(X) - 1}, column {X.shape[1] - 1}", model.predict, X)
    return X.size


def check_large_indices(options):
    block, y_block = make_gaussian_classes(1 << 16, 32, 3, separation=4)
    for order in "CF":
        size = check_tiled_array(block.astype(np.float32), y_block, order)
        yield {"order": order, "elements": f"{size:,}", "result": "passed"}


SECTIONS = {
    "stream": measure_stream,
    "scoring_memory": measure_scoring_memory,
    "container_memory": measure_container_memory,
    "fit_memory": measure_fit_memory,
    "many_classes": measure_many_classes,
    "wide_stream": measure_wide_stream,
    "wide_data": measure_wide_data,
    "import_time": measure_import_time,
    "interrupt": measure_interrupt,
    "oversized_input": measure_oversized_input,
    "large_indices": check_large_indices,
}


def main():
    default_sections = [name for name in SECTIONS if name != "large_indices"]
    parser = cli.make_parser(__doc__, SECTIONS, default_sections)
    cli.add_threads_option(parser)
    cli.add_data_option(parser)
    options = parser.parse_args()
    if len(options.sections) == 1:
        cli.run_sections(SECTIONS, options)
        return
    command = [sys.executable, "-m", __spec__.name, "--threads", str(options.threads)]
    if options.data_directory:
        command += ["--data", options.data_directory]
    for name in options.sections:
        subprocess.run([*command, name], check=True)


if __name__ == "__main__":
    main()
