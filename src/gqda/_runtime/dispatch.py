"""Selection of the build of the vector kernels for this CPU."""

import os
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from gqda._runtime.cpu_features import get_supported_kernels

# The instruction sets that were compiled and that this CPU supports, fastest first.
AVAILABLE_KERNELS = tuple(
    name for name in get_supported_kernels() if find_spec(f"gqda._simd.fitting_{name}")
)
_FORCED_KERNEL = os.environ.get("GQDA_KERNEL")
ACTIVE_KERNEL = _FORCED_KERNEL or AVAILABLE_KERNELS[0]

if ACTIVE_KERNEL not in AVAILABLE_KERNELS:
    raise ImportError(
        f"GQDA_KERNEL is {ACTIVE_KERNEL!r}, but this build and CPU offer only "
        f"{', '.join(AVAILABLE_KERNELS)}."
    )

# With more features, a BLAS tuned to the CPU is faster than 128-bit vectors.
BASELINE_MAX_FEATURES = 64


@cache
def _import_kernels(prefix: str, instruction_set: str) -> Any:
    return import_module(f"gqda._simd.{prefix}_{instruction_set}")


def get_scoring_kernels(itemsize: int, n_features: int = 0) -> Any:
    """Return the scoring module for floats of `itemsize` bytes, as `scoring.pyi` declares it.

    Above BASELINE_MAX_FEATURES, the BLAS build replaces the baseline one unless GQDA_KERNEL is set.
    """
    prefers_blas = (
        ACTIVE_KERNEL == "baseline" and not _FORCED_KERNEL and n_features > BASELINE_MAX_FEATURES
    )
    instruction_set = "blas" if prefers_blas else ACTIVE_KERNEL
    return _import_kernels(f"scoring_float{8 * itemsize}", instruction_set)


def get_fitting_kernels() -> Any:
    """Return the fitting module, as `fitting.pyi` declares it."""
    return _import_kernels("fitting", ACTIVE_KERNEL)


def get_defining_module(scorer: object) -> Any:
    """Return the scoring module that defines `scorer`. Objects of two builds cannot be combined."""
    return import_module(type(scorer).__module__)
