"""The timing harness. All times are wall-clock seconds."""

import time

MIN_SAMPLE_SECONDS = 0.01  # a faster function is called in a loop of about this duration
SAMPLES_PER_ROUND = 2
THREAD_IDLE_SECONDS = 0.15  # for the previous function's spinning threads to go to sleep
MAX_REPEATED_SECONDS = 5


def time_call(function, /, *args, **kwargs):
    """Call `function` once, and return its result and the elapsed time."""
    start = time.perf_counter()
    result = function(*args, **kwargs)
    return result, time.perf_counter() - start


def time_best_of_three(function, /, *args):
    """Return the minimum time of three calls, or the first's if above `MAX_REPEATED_SECONDS`."""
    first_time = time_call(function, *args)[1]
    if first_time > MAX_REPEATED_SECONDS:
        return first_time
    return min(first_time, time_call(function, *args)[1], time_call(function, *args)[1])


def time_interleaved(functions, round_count=None, thread_count=1):
    """Time `functions` in round-robin order, so that machine noise affects them equally.

    Parameters
    ----------
    functions : dict
        Functions without arguments, by name.
    round_count : int, optional
        By default 5, or 3 if `thread_count` is above 1.
    thread_count : int
        The number of threads that the functions use. If above 1, a pause precedes each function.

    Returns
    -------
    dict
        The minimum time per call, by name.
    """
    is_threaded = thread_count > 1
    if round_count is None:
        round_count = 3 if is_threaded else 5
    call_counts = {name: _choose_call_count(function) for name, function in functions.items()}
    samples = {name: [] for name in functions}
    for _ in range(round_count):
        for name, function in functions.items():
            time.sleep(THREAD_IDLE_SECONDS if is_threaded else 0)
            for _ in range(SAMPLES_PER_ROUND):
                samples[name].append(_time_loop(function, call_counts[name]))
    return {name: min(times) for name, times in samples.items()}


def _choose_call_count(function):
    """Warm up `function`, and return the number of calls that take `MIN_SAMPLE_SECONDS`."""
    function()
    return max(1, int(MIN_SAMPLE_SECONDS / _time_loop(function, 1)))


def _time_loop(function, call_count):
    """Return the mean time of `call_count` consecutive calls."""
    start = time.perf_counter()
    for _ in range(call_count):
        function()
    return (time.perf_counter() - start) / call_count
