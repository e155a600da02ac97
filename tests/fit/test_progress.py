"""The progress bar that `progress=True` writes to standard error."""

import re
from types import SimpleNamespace

import pytest
from support.interfaces import every_interface

import gqda
from gqda._fit import progress


@every_interface
@pytest.mark.parametrize("method", ["auto", "plugin"])
def test_progress_bar_completes_for_tuned_and_fixed_methods(clean_data, capsys, fit, method):
    fit(*clean_data, method=method, progress=True)
    assert capsys.readouterr().err.endswith("100%\n")


def test_progress_bar_refreshes_during_pass_over_rows(rng, capsys, monkeypatch):
    timestamps = iter(range(10**6))
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: next(timestamps)))
    X = rng.integers(100, size=(300_000, 8))
    gqda.fit(X, X[:, 0] % 2, "plugin", progress=True, workers=1)
    assert len(re.findall(r" 0%", capsys.readouterr().err)) > 1
