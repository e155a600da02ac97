"""The targets of `Model.save` and sources of `gqda.load`, and atomic replacement of a file."""

import gzip
import io
import os
import stat
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest
from numpy.testing import assert_array_equal

import gqda


@pytest.fixture
def model(clean_data):
    return gqda.fit(*clean_data, "plugin")


# Targets and sources


@pytest.mark.parametrize("open_file", [io.BytesIO, tempfile.NamedTemporaryFile])
def test_save_and_load_leave_file_object_open(model, clean_data, open_file):
    X, _ = clean_data
    with open_file() as file:
        model.save(file)
        file.seek(0)
        assert_array_equal(gqda.load(file).scores(X), model.scores(X))
        assert not file.closed


def test_save_and_load_accept_gzip_file(model, tmp_path):
    path = tmp_path / "model.gz"
    with gzip.open(path, "wb") as file:
        model.save(file)
    with gzip.open(path) as file:
        assert_array_equal(gqda.load(file).means, model.means)


def test_save_and_load_accept_stream_with_only_read_and_write(model):
    class UnseekableStream:
        data = b""

        def write(self, data):
            self.data += bytes(data)
            return len(data)

        def read(self):
            return self.data

    stream = UnseekableStream()
    model.save(stream)
    assert_array_equal(gqda.load(stream).means, model.means)


def test_save_and_load_accept_bytes_path(model, tmp_path):
    path = bytes(tmp_path / "model")
    model.save(path)
    assert_array_equal(gqda.load(path).means, model.means)


@pytest.mark.skipif(os.name != "posix", reason="needs named pipes")
def test_save_writes_to_named_pipe_without_replacing_it(model, tmp_path):
    path = tmp_path / "pipe"
    os.mkfifo(path)
    with ThreadPoolExecutor(1) as pool:
        save_future = pool.submit(model.save, path)
        assert_array_equal(gqda.load(path).means, model.means)
        save_future.result()
    assert stat.S_ISFIFO(path.stat().st_mode)


def test_save_and_load_reject_text_files_and_other_types(model):
    for function in (model.save, gqda.load):
        for file in (io.StringIO(), 3, None):
            with pytest.raises(TypeError, match="a path or a file opened in binary mode"):
                function(file)


def test_load_error_names_type_of_unnamed_stream(model):
    buffer = io.BytesIO()
    model.save(buffer)
    with pytest.raises(ValueError, match="from a BytesIO: it is truncated"):
        gqda.load(io.BytesIO(buffer.getvalue()[:-30]))


# Atomic replacement


@pytest.mark.skipif(
    os.name != "posix" or os.geteuid() != 0, reason="only root may change a file's owner"
)
def test_save_preserves_owner_group_and_mode(model, tmp_path):
    path = tmp_path / "model.npz"
    path.touch(0o640)
    os.chown(path, 1234, 5678)
    model.save(path)
    status = path.stat()
    assert (status.st_uid, status.st_gid, stat.S_IMODE(status.st_mode)) == (1234, 5678, 0o640)
    assert_array_equal(gqda.load(path).means, model.means)


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX modes and symbolic links")
def test_save_preserves_symlink_and_mode_of_its_target(model, model_path):
    model_path.chmod(0o600)
    link_path = model_path.with_name("current.npz")
    link_path.symlink_to(model_path)
    model.save(link_path)
    assert link_path.is_symlink()
    assert model_path.stat().st_mode & 0o777 == 0o600
    assert gqda.load(model_path).method == "plugin"


def test_save_failure_names_path_and_removes_temporary_file(model, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"model\.npz"):
        model.save(tmp_path / "missing" / "model.npz")
    (tmp_path / "subdirectory").mkdir()
    with pytest.raises(OSError, match="subdirectory"):
        model.save(tmp_path / "subdirectory")
    assert os.listdir(tmp_path) == ["subdirectory"]


def test_save_preserves_existing_file_if_process_is_killed(model_path):
    code = """
import sys, time, gqda, numpy as np
def write_and_block(stream, array, **options):
    stream.write(bytes(100_000))
    print("writing", flush=True)
    time.sleep(60)
np.lib.format.write_array = write_and_block
gqda.Model.from_parameters([[0], [1]], [[[1]], [[1]]]).save(sys.argv[1])
"""
    original_bytes = model_path.read_bytes()
    command = [sys.executable, "-c", code, model_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline().strip() == b"writing"
        process.kill()
    assert model_path.read_bytes() == original_bytes
