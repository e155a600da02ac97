"""`gqda.load` raises ValueError for a corrupted, inconsistent or unsafe file."""

import io
import json
import os
import pickle
import zipfile

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.references import METHODS, get_method_options

import gqda
from gqda._model import serialization


def rewrite_entries(path, update_checksum=False, header=None, **entries):
    """Replace `entries` (None deletes one) and the `header` items in the model file at `path`."""
    arrays = dict(np.load(path)) | entries
    if header:
        text = json.dumps(json.loads(arrays["header"].tobytes()) | header)
        arrays["header"] = np.frombuffer(text.encode(), np.uint8)
    if update_checksum:
        hashed_arrays = {
            key: array for key, array in arrays.items() if key not in ("sha256", "format_version")
        }
        arrays["sha256"] = serialization.compute_checksum(hashed_arrays)
    np.savez(path, **{key: array for key, array in arrays.items() if array is not None})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": np.array(3)}, "format version is 3"),
        ({"format_version": None}, "no entry 'format_version'"),
        ({"means": np.zeros((2, 3))}, "checksum"),
        ({"priors": None}, "checksum"),
    ],
)
def test_load_rejects_invalid_version_or_checksum(model_path, changes, message):
    rewrite_entries(model_path, **changes)
    with pytest.raises(ValueError, match=f"model.npz: .*{message}"):
        gqda.load(model_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"means": np.zeros((2, 4))}, "inconsistent parameters: the shape of"),
        ({"covariances.whiteners": np.zeros((2, 9, 9))}, "inconsistent parameters: the shape of"),
        ({"means": np.full((2, 3), np.nan)}, "means must be finite, got nan"),
        ({"priors": np.array([2.0, -1])}, "priors must be non-negative, got -1.0"),
        ({"reference.tables": np.array([0, 10**9])}, "tables must be indices below"),
        ({"header": {"classes": [1, 1]}}, "distinct classes must be 2, got 1"),
        ({"header": {"class_dtype": "U99999999"}}, "class_dtype must have at most 8 bytes"),
        ({"header": {"method": "other"}}, "method must be one of"),
    ],
)
def test_load_rejects_invalid_parameters_with_valid_checksum(model_path, changes, message):
    rewrite_entries(model_path, update_checksum=True, **changes)
    with pytest.raises(ValueError, match=f"model.npz: .*{message}"):
        gqda.load(model_path)


class MkdirPayload:
    """An object that creates the directory `path` when it is unpickled."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_load_does_not_unpickle(model_path, tmp_path):
    marker_directory = tmp_path / "marker"
    payload = MkdirPayload(marker_directory)
    rewrite_entries(model_path, means=np.array([payload], dtype=object))
    with pytest.raises(ValueError, match=r"model\.npz: .*pickle"):
        gqda.load(model_path)
    model_path.write_bytes(pickle.dumps(payload))
    with pytest.raises(ValueError, match=r"not an \.npz"):
        gqda.load(model_path)
    assert not marker_directory.exists()


def test_load_rejects_declared_size_above_file_size(model_path):
    buffer = io.BytesIO()
    npy_header = {"descr": "<f8", "fortran_order": False, "shape": (10**6, 10**6)}
    np.lib.format.write_array_header_1_0(buffer, npy_header)
    with zipfile.ZipFile(model_path, "w") as archive:
        archive.writestr("means.npy", buffer.getvalue())
    with pytest.raises(ValueError, match=r"model\.npz: .*more data than it holds"):
        gqda.load(model_path)
    np.savez_compressed(model_path, means=np.zeros(10**6))
    with pytest.raises(ValueError, match="compressed"):
        gqda.load(model_path)


@pytest.mark.parametrize("method", METHODS)
def test_load_detects_random_corruption_that_changes_scores(tmp_path, clean_data, rng, method):
    X, y = clean_data
    model = gqda.fit(X, y, method, **get_method_options(method))
    path = tmp_path / "model.npz"
    model.save(path)
    original_bytes = path.read_bytes()
    file_size = len(original_bytes)
    error_messages = []
    for trial in range(300):
        corrupted = np.frombuffer(original_bytes, np.uint8).copy()
        byte_value = rng.integers(256)
        offsets = rng.integers(file_size, size=1 + trial % 3)
        corrupted[offsets] = byte_value
        if trial % 5 == 0:
            corrupted = corrupted[: rng.integers(file_size)]
        path.write_bytes(corrupted)
        try:
            assert_array_equal(gqda.load(path).scores(X), model.scores(X))
        except ValueError as error:
            error_messages.append(str(error))
    assert len(error_messages) > 200
    assert all(str(path) in message for message in error_messages)
