"""The timer of all benchmarks."""

import time


def get_clock(n_threads):
    """Return CPU time for one thread, which machine load does not affect; otherwise wall time."""
    return time.process_time if n_threads == 1 else time.perf_counter


def time_call(function, *args, clock=time.process_time, **kwargs):
    """Return `function(*args, **kwargs)` and its duration in seconds by `clock`."""
    start = clock()
    result = function(*args, **kwargs)
    return result, clock() - start


def collect_timings(function, *args, n_repeats=1, clock=time.process_time):
    """Return the durations in seconds of `n_repeats` calls of `function(*args)`."""
    return [time_call(function, *args, clock=clock)[1] for _ in range(n_repeats)]
