"""Choosing the number of threads for a job."""

import math
import os
import sys
from functools import cache
from pathlib import Path

from gqda._input import check_integer
from gqda._runtime.thread_pool import run_chunks

__all__ = ["check_workers", "choose_workers", "count_available_workers", "run_chunks"]

_MIN_NANOSECONDS_PER_WORKER = 25_000  # with less work, waking a thread costs more than it saves


def count_available_workers() -> int:
    """Return `os.process_cpu_count()`, limited by the container's quota and OMP_NUM_THREADS."""
    n_cpus = min(os.process_cpu_count() or 1, read_cpu_quota())
    limit = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return min(n_cpus, int(limit) or n_cpus) if limit.isdecimal() else n_cpus


@cache
def read_cpu_quota(
    cgroup_file: Path = Path("/proc/self/cgroup"), cgroup_root: Path = Path("/sys/fs/cgroup")
) -> int:
    """Return the smallest quota, in whole CPUs, of this process's cgroup and its ancestors."""
    quotas = [sys.maxsize]
    for line in _read_text(cgroup_file).splitlines() or ["0::/"]:
        _, controllers, name = line.split(":", 2)
        for group in (Path(name), *Path(name).parents):
            if not controllers:  # cgroup v2
                values = _read_text(cgroup_root / f".{group}/cpu.max").split()
            elif "cpu" in controllers.split(","):
                directory = cgroup_root / f"cpu{group}"
                values = [
                    _read_text(directory / f"cpu.cfs_{key}_us") for key in ("quota", "period")
                ]
            else:
                continue
            if len(values) == 2 and values[0].isdecimal():  # "max" or -1 means no limit
                quotas.append(math.ceil(int(values[0]) / int(values[1])))
    return min(quotas)


def _read_text(path: Path) -> str:
    """Return the stripped contents of `path`, or "" if it cannot be read."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def check_workers(workers: int | None) -> None:
    """Raise unless `workers` is None, -1 or a positive integer."""
    if workers is not None and workers != -1:
        check_integer(workers, "workers (or -1 for all CPUs)", 1)


def choose_workers(workers: int | None, nanoseconds: float) -> int:
    """Return the thread count, at most `workers`, for about `nanoseconds` of serial work."""
    check_workers(workers)
    max_useful = int(nanoseconds / _MIN_NANOSECONDS_PER_WORKER)
    if max_useful < 2:
        return 1
    return min(max_useful, count_available_workers() if workers is None or workers < 0 else workers)
