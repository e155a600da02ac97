"""The output of `gqda.show_config`."""

import importlib.metadata

import gqda


def test_show_config_prints_version_blas_kernel_and_threads(capsys):
    gqda.show_config()
    output = capsys.readouterr().out
    assert f"gqda {importlib.metadata.version('gqda')}" in output
    assert all(label in output for label in ("BLAS", "vector kernel", "threads"))
