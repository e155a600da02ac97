"""Multi-threaded fitting and scoring, the thread pool, forks and signals."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import references
from support.references import METHODS, get_method_options

import gqda
from gqda import _kernels
from gqda._backends.cpu import threads
from gqda._backends.cpu.batches import SCORES
from gqda._runtime import dispatch, thread_pool

requires_posix = pytest.mark.skipif(sys.platform == "win32", reason="needs fork and POSIX signals")


@pytest.mark.parametrize("name", ["scoring", "scatter", "cholesky"])
def test_kernel_releases_gil(rng, name):
    p = 400
    X = rng.normal(size=(5000, p))
    out = np.empty((5000, 2))
    stack = np.eye(1500)[None]
    scorer = gqda.Model.from_parameters(X[:2], [np.eye(p)] * 2)._predictor.scorer
    moments = [np.zeros(shape) for shape in (1, 1, (1, p), (1, p, p), p, p)]
    codes = np.zeros(5000, np.intc)
    accumulate = dispatch.get_fitting_kernels().accumulate_scatters
    call = {
        "scoring": lambda: scorer.score(X, SCORES, out),
        "scatter": lambda: accumulate(X, codes, None, *moments),
        "cholesky": lambda: _kernels.factor_matrices(stack),
    }[name]
    start_event = threading.Event()
    thread_results = []
    switch_interval = sys.getswitchinterval()
    thread = threading.Thread(target=lambda: thread_results.append(start_event.wait()))
    sys.setswitchinterval(1000)  # so the other thread runs only if the kernel releases the GIL
    try:
        thread.start()
        start_event.set()
        for _ in range(50):
            call()
            if thread_results:
                break
        ran_during_kernel = bool(thread_results)
    finally:
        sys.setswitchinterval(switch_interval)
    thread.join()
    assert ran_during_kernel


@pytest.mark.parametrize("method", METHODS)
def test_concurrent_scoring_matches_serial_results(rng, method):
    X, y = references.draw_rows(rng, *references.make_gaussians(rng, 20, 4), 60_001)
    model = gqda.fit(X[:400], y[:400], method, **get_method_options(method))
    batches = [X[:n] for n in (1, 2, 100, 5000, 60_001)] * 4
    serial = [model.predict_proba(batch, workers=1) for batch in batches]
    with ThreadPoolExecutor(8) as executor:
        for result, expected in zip(
            executor.map(model.predict_proba, batches), serial, strict=True
        ):
            assert_array_equal(result, expected)
    for workers in (2, 7, -1):
        assert_array_equal(model.predict_proba(X, workers=workers), serial[-1])
        assert_array_equal(model.predict(X, workers=workers), serial[-1].argmax(1))


def test_parallel_predict_reports_first_invalid_row(clean_data, rng):
    Z = rng.normal(size=(2_000_000, 3))
    Z[[700_001, 700_002, 900_000, 1_999_999], 1] = np.nan
    with pytest.raises(ValueError, match="row 700001, column 1"):
        gqda.fit(*clean_data, "plugin").predict(Z, workers=4)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("n_rows", [30, 100, 333])
def test_parallel_scoring_of_small_batches_matches_serial_results(rng, method, n_rows):
    X, y = references.draw_rows(rng, *references.make_gaussians(rng, 150, 5), 2000)
    model = gqda.fit(X, y, method, **get_method_options(method))
    Z = X[:n_rows].copy()

    def explain_volume(Z, workers):
        return model.explain(Z, workers=workers).volume

    for call in (model.predict, model.predict_proba, explain_volume):
        for workers in (2, 5):
            assert_array_equal(call(Z, workers=workers), call(Z, workers=1))
    Z[[n_rows // 2 + 3, -1], 4] = np.nan
    with pytest.raises(ValueError, match=f"row {n_rows // 2 + 3}, column 4"):
        model.predict_proba(Z, workers=5)


@pytest.mark.parametrize("method", ["plugin", "auto"])
def test_fit_is_independent_of_thread_count(rng, method):
    n = 400_000
    X = rng.normal(1e6, 1, (n, 6))
    weights = rng.uniform(size=n) * (rng.random(n) < 0.9)
    y = np.array(["c", "a", "b"])[np.sort(rng.integers(3, size=n))]  # so shards lack classes
    X[:, 5] = 0.1 if method == "auto" else X[:, 5]
    serial_model, parallel_model = (
        gqda.fit(X, y, method, sample_weight=weights, workers=workers) for workers in (1, 5)
    )
    assert_array_equal(serial_model.scores(X[:100]), parallel_model.scores(X[:100]))
    is_class_b = y == "b"
    assert_allclose(
        serial_model.means[1], np.average(X[is_class_b], 0, weights[is_class_b]), rtol=1e-12
    )
    if method == "plugin":
        assert_allclose(
            serial_model.covariances[1],
            np.cov(X[is_class_b].T, aweights=weights[is_class_b]),
            atol=1e-10,
        )
    else:
        assert (serial_model.means[:, 5] == 0.1).all()
    X[[250_000, 390_000], 2] = np.nan
    weights[250_000] = 1
    with pytest.raises(ValueError, match="row 250000, column 2"):
        gqda.fit(X, y, method, sample_weight=weights, workers=5)


def test_parallel_fit_reports_first_invalid_label():
    y = np.arange(400_000) % 3 * 1.0
    y[[300_000, 390_000]] = np.nan
    with pytest.raises(ValueError, match="at row 300000"):
        gqda.fit(np.zeros((400_000, 1)), y, workers=4)


def test_pool_reuses_workers_across_nested_calls():
    def get_worker_ids():
        return {thread.ident for thread in threading.enumerate() if thread.name == "gqda"}

    thread_pool.shutdown_pool()
    assert not get_worker_ids()
    barrier = threading.Barrier(3, timeout=60)  # needs three concurrent threads
    threads.run_chunks(lambda _: barrier.wait(), 3, 3)
    worker_ids = get_worker_ids()
    completed = []
    threads.run_chunks(lambda i: threads.run_chunks(completed.append, 5, 3), 4, 3)
    assert len(worker_ids) == 2
    assert get_worker_ids() == worker_ids
    assert sorted(completed) == sorted([*range(5)] * 4)


def test_scoring_in_atexit_handler_exits_cleanly():
    code = """
import atexit, numpy as np
atexit.register(lambda: print(len(model.predict(Z, workers=3))))
import gqda
model = gqda.Model.from_parameters(np.eye(20)[:3], [np.eye(20)] * 3)
Z = np.ones((300_000, 20))
model.predict(Z, workers=4)
"""
    result = references.run_python(code)
    assert (result.stdout, result.stderr, result.returncode) == ("300000\n", "", 0)


@requires_posix
def test_fork_during_concurrent_scoring_gives_working_child():
    code = """
import os, signal, threading, warnings, gqda, numpy as np
warnings.simplefilter("ignore")  # Python warns of a fork while the scoring thread runs
model = gqda.Model.from_parameters(np.eye(20)[:3], [np.eye(20)] * 3)
Z = np.ones((20_000, 20))
expected = model.scores(Z)
is_running = True
exit_codes = set()
def score_repeatedly():
    while is_running:
        assert np.array_equal(model.scores(Z, workers=3), expected)
thread = threading.Thread(target=score_repeatedly)
thread.start()
for _ in range(20):
    if os.fork() == 0:
        signal.alarm(60)
        os._exit(7 if np.array_equal(model.scores(Z, workers=3), expected) else 1)
    exit_codes.add(os.waitstatus_to_exitcode(os.wait()[1]))
is_running = False
print(exit_codes)
"""
    result = references.run_python(code)
    assert (result.stdout, result.stderr) == ("{7}\n", "")


@requires_posix
def test_fork_stops_parent_workers_and_child_starts_new_ones():
    code = """
import os, signal, threading, gqda, numpy as np
model = gqda.Model.from_parameters(np.eye(20)[:3], [np.eye(20)] * 3)
Z = np.random.default_rng(0).normal(size=(300_000, 20))
expected = model.predict_proba(Z, workers=2)
if os.fork() == 0:
    signal.alarm(60)
    is_equal = np.array_equal(model.predict_proba(Z, workers=2), expected)
    os._exit(5 + threading.active_count() if is_equal else 1)
print(os.waitstatus_to_exitcode(os.wait()[1]), threading.active_count())
"""
    result = references.run_python(code)
    # The child's exit code is 5 plus its 2 threads, and the parent is left with 1 thread.
    assert (result.stdout, result.stderr) == ("7 1\n", "")


@requires_posix
@pytest.mark.parametrize(
    "statement",
    [
        "model.predict(huge_X, workers=1)",
        "model.predict(huge_X, workers=2)",
        "gqda.fit(huge_X, y)",
        "gqda.fit(huge_X[:, :300], y, 'plugin', workers=2)",
        "screening.explain(huge_X[:1_000_000], workers=2)",
    ],
)
def test_sigint_interrupts_long_running_call(statement):
    # Without the signal, each statement would exceed run_python's timeout.
    code = f"""
import os, signal, threading, gqda, numpy as np
signal.signal(signal.SIGINT, signal.default_int_handler)
model = gqda.Model.from_parameters(np.eye(1500)[:2], [np.eye(1500)] * 2)
huge_X = np.broadcast_to(np.ones(1500), (30_000_000, 1500))
y = np.tile([False, True], 15_000_000)
rows = np.random.default_rng(0).normal(size=(600, 1500))
screening = gqda.fit(rows, y[:600], "componentwise", screen_size=150)
threading.Timer(0.7, os.kill, (os.getpid(), signal.SIGINT)).start()
try:
    {statement}
except KeyboardInterrupt:
    gqda._runtime.thread_pool.shutdown_pool()  # stops only the idle workers
    print("stopped with", sum(t.name == "gqda" for t in threading.enumerate()), "threads busy")
"""
    assert references.run_python(code).stdout == "stopped with 0 threads busy\n"
