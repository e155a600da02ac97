"""Auto's models of the real data sets, and the measurements that compare two builds of gqda.

`python -m bench.speed._real_models DIRECTORY NAME` prints the measurements as JSON.
"""

import json
import subprocess
import sys
import tempfile
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import gqda
from bench.common.datasets import load_splits
from bench.common.environment import limit_threads
from bench.common.metrics import compute_error_and_log_loss
from bench.common.timing import time_best_of_three, time_interleaved


class Measurements(NamedTuple):
    fit_time: float
    scoring_time: float  # of predict_proba on all test rows
    file_size: int  # in bytes
    error: float
    log_loss: float


def add_baseline_option(parser):
    parser.add_argument(
        "--baseline",
        dest="baseline_python",
        metavar="PYTHON",
        help="an interpreter with another build of gqda, to measure on the same real data",
    )


@cache
def load_first_split(data_directory, name):
    return load_splits(data_directory, name)[0]


@cache
def fit_first_split(data_directory, name):
    split = load_first_split(data_directory, name)
    return gqda.fit(split.X_train, split.y_train)


def measure_current_build(data_directory, name):
    """Return the `Measurements` of auto on the first split of data set `name`."""
    X, y, X_test, y_test = load_first_split(data_directory, name)
    model = fit_first_split(data_directory, name)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.npz")
        model.save(path)
        file_size = path.stat().st_size
    fit_time = time_best_of_three(gqda.fit, X, y)
    functions = {"gqda": partial(model.predict_proba, X_test, workers=1)}
    scoring_time = time_interleaved(functions, round_count=3)["gqda"]
    error, log_loss = compute_error_and_log_loss(model, X_test, y_test)
    return Measurements(fit_time, scoring_time, file_size, error, log_loss)


def measure_baseline_build(python, data_directory, name):
    """Run `measure_current_build` in the interpreter `python`, and return its result."""
    output = subprocess.check_output([python, "-m", __name__, data_directory, name])
    return Measurements(*json.loads(output))


if __name__ == "__main__":
    limit_threads(1)
    print(json.dumps(measure_current_build(Path(sys.argv[1]), sys.argv[2])))
