"""Import of optional dependencies, with installation instructions if one is missing."""

from importlib import import_module
from types import ModuleType

_REQUIREMENTS = {
    "arrays": "array-api-compat>=1.16",
    "dask": "dask[array,dataframe]>=2027.1",
    "onnx": "ndonnx>=0.23.1",
    "plot": "matplotlib>=3.11.2",
    "sklearn": "scikit-learn>=1.10",
}


def require_extra(extra: str, module_name: str, feature: str = "") -> ModuleType:
    """Import `module_name` eagerly, even under lazy imports, and return it.

    On failure, the ImportError says that `feature` (by default gqda.<extra>) needs the requirement
    of `extra`, and how to install it.
    """
    try:
        return import_module(module_name)
    except ImportError as error:
        requirement = _REQUIREMENTS[extra]
        raise ImportError(
            f"{feature or f'gqda.{extra}'} needs {requirement}. Install it with: "
            f"pip install '{requirement}' (or install gqda with its extra, gqda[{extra}])."
        ) from error
