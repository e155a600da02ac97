"""The examples in the docstrings, the README, the manual and examples/."""

import doctest
import importlib
import importlib.metadata
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.references import import_onnxruntime

import gqda

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [page for page in PAGES if ">>>" in page.read_text("utf-8")]
MODULES = [
    "gqda",
    "gqda.linalg",
    "gqda.theory",
    "gqda.datasets",
    "gqda.sklearn",
    "gqda.dask",
    "gqda.onnx",
]


def run_doctests(text, name, **namespace):
    """Assert that the doctests in `text` pass, and return how many examples ran."""
    test = doctest.DocTestParser().get_doctest(text, namespace, name, name, 0)
    results = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test)
    assert not results.failed
    return results.attempted


@pytest.mark.parametrize("name", MODULES)
def test_docstring_examples_pass(name):
    module = importlib.import_module(name)
    public_objects = [getattr(module, attribute) for attribute in module.__all__]
    assert sum(
        run_doctests(item.__doc__ or "", name, gqda=gqda, np=np)
        for item in public_objects
        if callable(item)
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_manual_examples_pass(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page.read_text("utf-8")
    if "import onnxruntime" in text:
        import_onnxruntime()
    assert run_doctests(re.sub(r"(?m)^```.*", "", text), page.name)


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_example_script_exits_cleanly(script):
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stderr) == (0, "")


def test_version_matches_package_metadata():
    assert gqda.__version__ == importlib.metadata.version("gqda")
