"""The package version, and `show_config`."""

import numpy as np
import scipy

from gqda._backends.cpu.threads import count_available_workers
from gqda._runtime.dispatch import ACTIVE_KERNEL, AVAILABLE_KERNELS

__version__ = "0.2.0"  # also in meson.build


def show_config() -> None:
    """Print the versions, the BLAS, the vector kernel and the number of threads in use."""
    blas = scipy.show_config(mode="dicts")["Build Dependencies"]["blas"]
    print(f"gqda {__version__}, NumPy {np.__version__}, SciPy {scipy.__version__}")
    print(f"BLAS: {blas['name']} {blas.get('version', '')}, through SciPy")
    print(f"vector kernel: {ACTIVE_KERNEL} (available: {', '.join(AVAILABLE_KERNELS)})")
    print(f"threads: up to {count_available_workers()}")
