"""Imports of optional dependencies."""

import os

import pytest
from support import references


def test_core_imports_no_optional_dependency():
    code = """
import sys, gqda
gqda.fit([[0], [1], [2], [4]], [0, 0, 1, 1]).predict([1])
print(sorted({"sklearn", "pandas", "dask", "matplotlib", "polars"} & set(sys.modules)))
"""
    assert references.run_python(code).stdout == "[]\n"


@pytest.mark.parametrize(
    ("module", "blocked_import", "package"),
    [
        ("sklearn", "sklearn", "scikit-learn"),
        ("dask", "dask", "dask"),
        ("plot", "matplotlib", "matplotlib"),
        ("onnx", "ndonnx", "ndonnx"),
    ],
)
def test_missing_extra_error_gives_install_command(module, blocked_import, package):
    setup = f"import sys; sys.modules['{blocked_import}'] = None"
    result = references.run_python(f"{setup}; import gqda.{module}", env=os.environ)
    assert f"pip install '{package}" in result.stderr
    result = references.run_python(
        f"{setup}; import gqda; print(hasattr(gqda, '{module}')); gqda.{module}"
    )
    assert result.stdout == "False\n"
    assert f"pip install '{package}" in result.stderr
