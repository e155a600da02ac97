"""Fast quadratic discriminant analysis that stays accurate when features are many."""

from importlib import import_module
from typing import TYPE_CHECKING

from gqda import datasets, linalg, theory
from gqda._config import __version__, show_config
from gqda._fit.entry import fit
from gqda._fit.statistics import Statistics
from gqda._model.explanation import Explanation
from gqda._model.model import Model, load
from gqda._rules.factors import SingularCovarianceError
from gqda._types import Correction, Method, NanPolicy, Outliers

__all__ = [
    "Correction",
    "Explanation",
    "Method",
    "Model",
    "NanPolicy",
    "Outliers",
    "SingularCovarianceError",
    "Statistics",
    "__version__",
    "datasets",
    "fit",
    "linalg",
    "load",
    "show_config",
    "theory",
]

if TYPE_CHECKING:
    from gqda import dask as dask
    from gqda import onnx as onnx
    from gqda import plot as plot
    from gqda import sklearn as sklearn
else:  # to a type checker, this would make every name exist

    def __getattr__(name: str) -> object:
        """Import a module that needs an extra on first use. Without the extra it is absent."""
        if name not in ("dask", "onnx", "plot", "sklearn"):
            raise AttributeError(f"module 'gqda' has no attribute {name!r}")
        try:
            return import_module(f"gqda.{name}")
        except ImportError as error:
            raise AttributeError(str(error)) from error
