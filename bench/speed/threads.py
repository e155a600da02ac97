"""Measure how scoring and fitting scale with threads.

sections:
  scoring  the speedup of predict_proba on two threads over one
  fitting  the same for fitting a million rows
  gil      the percentage of a long call that holds the GIL, which limits scaling to many threads;
           requires py-spy

A * marks a value that misses its target.
"""

import json
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

import gqda
from bench.benchmarks.synthetic import (
    add_missing_values,
    choose_batch_size,
    make_gaussian_classes,
    make_problem,
)
from bench.common import cli
from bench.common.tables import format_decimal, format_ratio, format_time
from bench.common.timing import time_interleaved
from bench.speed._calls import FIT_METHODS, bind_scoring_methods, fit_named_estimator, make_frame
from gqda._runtime.thread_pool import run_chunks

# (method, n_features, n_classes, n_rows)
SCORING_PROBLEMS = [
    ("plugin", 8, 3, 10_000_000),
    ("plugin", 8, 3, 1_000_000),
    ("plugin", 32, 5, 1_000_000),
    ("plugin", 256, 5, 50_000),
    ("plugin", 1024, 2, 20_000),
    ("subgroup", 256, 2, 200_000),
    ("componentwise", 256, 2, 20_000),
]
FITTING_ROW_COUNT = 1_000_000
# (n_features, n_classes)
FITTING_SHAPES = [(3, 2), (12, 3), (19, 40), (45, 4), (64, 10)]
GIL_SHAPES = [(12, 3), (45, 4), (300, 3)]
GIL_WORKER_COUNT = 64
GIL_SAMPLES_PER_SECOND = 1000
GIL_PROFILE_SECONDS = 1  # of each call
MAX_GIL_PERCENT = 2


def measure_scoring(options):
    for method, n_features, n_classes, n_rows in SCORING_PROBLEMS:
        X, y, X_test = make_problem(n_features, n_classes, n_rows)
        model = gqda.fit(X, y, method)
        times = time_interleaved(
            {workers: partial(model.predict_proba, X_test, workers=workers) for workers in (1, 2)}
        )
        yield {
            "method": method,
            "p": n_features,
            "K": n_classes,
            "rows": f"{n_rows:,}",
            "one thread, per row": format_time(times[1] / n_rows),
            "speedup": format_ratio(times[1] / times[2], 1.8),
        }


def measure_fitting(options):
    for n_features, n_classes in FITTING_SHAPES:
        X, y = make_gaussian_classes(FITTING_ROW_COUNT, n_features, n_classes)
        cells = {"p": n_features, "K": n_classes}
        for method in FIT_METHODS:
            fits = {workers: partial(gqda.fit, X, y, method, workers=workers) for workers in (1, 2)}
            times = time_interleaved(fits, round_count=5 if method == "plugin" else 1)
            cells[f"{method}, one thread"] = format_time(times[1])
            cells[f"{method}, speedup"] = format_ratio(times[1] / times[2], 1.7)
        yield cells


def disable_thread_pool():
    """Make gqda run its chunks on the calling thread, so that none is preempted.

    The chunks keep the size that `workers` gives them. The public API cannot request this.
    """

    def run_serially(task, chunk_count, workers):
        for index in range(chunk_count):
            task(index)

    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("gqda."):
            for name, value in list(vars(module).items()):
                if value is run_chunks:
                    setattr(module, name, run_serially)


def make_long_calls(n_features, n_classes):
    """Return calls of about 0.2 s on `GIL_WORKER_COUNT` workers, and a control, by name."""
    n_rows = 40 * choose_batch_size(n_features, n_classes)
    estimator, X_test = fit_named_estimator("plugin", n_features, n_classes, n_rows)
    model = estimator.model_
    methods = bind_scoring_methods(model, X_test)
    calls = {name: methods[name] for name in ("predict", "costs", "typicality")}
    calls["predict_proba"] = partial(model.predict_proba, X_test)
    calls["pandas"] = partial(model.predict_proba, make_frame(X_test))
    calls["one missing"] = partial(
        model.predict_proba, add_missing_values(X_test, 1), nan_policy="omit"
    )
    calls = {name: partial(call, workers=GIL_WORKER_COUNT) for name, call in calls.items()}
    calls["control"] = lambda: sum(range(10**6))  # holds the GIL throughout
    return calls


def repeat_call(name, call):
    """Repeat `call` for `GIL_PROFILE_SECONDS` in a stack frame <name>, and return the time."""

    def run_loop():
        start = time.perf_counter()
        while time.perf_counter() < start + GIL_PROFILE_SECONDS:
            call()
        return time.perf_counter() - start

    run_loop.__code__ = run_loop.__code__.replace(co_qualname=f"<{name}>")
    return run_loop()


def run_gil_workload(n_features, n_classes, output_path):
    """Repeat each long call, and write the elapsed times, by name, to `output_path` as JSON."""
    disable_thread_pool()
    calls = make_long_calls(n_features, n_classes)
    times = {name: repeat_call(name, call) for name, call in calls.items()}
    Path(output_path).write_text(json.dumps(times))


def profile_gil(n_features, n_classes):
    """Run `run_gil_workload` under py-spy, and return each call's GIL percentage, by name."""
    with tempfile.TemporaryDirectory() as directory:
        stacks_path = Path(directory, "stacks.txt")
        times_path = Path(directory, "times.json")
        code = (
            "from bench.speed.threads import run_gil_workload; "
            f"run_gil_workload({n_features}, {n_classes}, {str(times_path)!r})"
        )
        command = [
            *["py-spy", "record", "--gil", "--nonblocking", "--format", "raw"],
            *["--rate", str(GIL_SAMPLES_PER_SECOND), "--output", stacks_path],
            *["--", sys.executable, "-c", code],
        ]
        process = subprocess.run(command, capture_output=True, text=True, check=False)
        if not (stacks_path.exists() and times_path.exists()):
            raise RuntimeError(
                f"py-spy exited with status {process.returncode} and no profile:\n{process.stderr}"
            )
        stacks = stacks_path.read_text().splitlines()  # each ends with its sample count
        times = json.loads(times_path.read_text())
    percentages = {}
    for name, seconds in times.items():
        sample_count = sum(int(stack.split()[-1]) for stack in stacks if f"<{name}>" in stack)
        percentages[name] = 100 * sample_count / GIL_SAMPLES_PER_SECOND / seconds
    return percentages


def measure_gil(options):
    for n_features, n_classes in GIL_SHAPES:
        cells = {"p": n_features, "K": n_classes}
        for name, percent in profile_gil(n_features, n_classes).items():
            maximum = np.inf if name == "control" else MAX_GIL_PERCENT
            cells[name] = format_decimal(percent, maximum, digits=1) + "%"
        yield cells


SECTIONS = {"scoring": measure_scoring, "fitting": measure_fitting, "gil": measure_gil}


def main():
    cli.run_sections(SECTIONS, cli.make_parser(__doc__, SECTIONS).parse_args())


if __name__ == "__main__":
    main()
