"""The BLAS kernel and thread limits under which a benchmark runs."""

import os
import platform
import sys
import warnings
from pathlib import Path

from threadpoolctl import threadpool_info, threadpool_limits

import gqda


def configure_environment(thread_count=1):
    """Select the BLAS kernel, limit the threads and print the configuration.

    This may restart the process, so call it before any other work.
    """
    select_blas_kernel()
    limit_threads(thread_count)
    warnings.filterwarnings("ignore", module="sklearn")  # collinearity and non-convergence
    print_configuration()


def select_blas_kernel():
    """Make OpenBLAS use the kernel in BENCH_BLAS_KERNEL or, if that is unset, its default.

    An inherited OPENBLAS_CORETYPE could slow the peers and inflate gqda's speedups. OpenBLAS reads
    that variable when it is loaded, so a change restarts the process.
    """
    requested_kernel = os.environ.get("BENCH_BLAS_KERNEL")
    if os.environ.get("OPENBLAS_CORETYPE") == requested_kernel:
        return
    if requested_kernel is None:
        del os.environ["OPENBLAS_CORETYPE"]
    else:
        os.environ["OPENBLAS_CORETYPE"] = requested_kernel
    os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])


def limit_threads(thread_count):
    """Limit BLAS, OpenMP, polars and gqda's default `workers` to `thread_count` threads."""
    for variable in ("OMP_NUM_THREADS", "POLARS_MAX_THREADS"):
        os.environ[variable] = str(thread_count)
    threadpool_limits(thread_count)


def print_configuration():
    gqda.show_config()
    blas_pools = [pool for pool in threadpool_info() if pool["user_api"] == "blas"]
    kernels = sorted({pool.get("architecture") or pool["internal_api"] for pool in blas_pools})
    print(f"{get_processor_name()}; BLAS kernel: {', '.join(kernels)}", flush=True)


def get_processor_name():
    cpu_info = Path("/proc/cpuinfo")
    lines = cpu_info.read_text().splitlines() if cpu_info.exists() else []
    names = [line.split(": ")[1] for line in lines if line.startswith("model name")]
    return names[0] if names else platform.processor()
