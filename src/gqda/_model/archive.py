"""Writing an .npz file atomically, and reading one without running any code."""

import io
import math
import os
import shutil
import zipfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import IO, Any

import numpy as np

from gqda._types import Array, File

_PATH_TYPES = (str, bytes, os.PathLike)


def write_archive(arrays: dict[str, Any], target: File) -> None:
    """Write the named `arrays` to `target`: a path, or a binary file object."""
    if isinstance(target, _PATH_TYPES) and (os.path.isfile(target) or not os.path.exists(target)):
        with _replace_atomically(os.fsdecode(target)) as file:
            np.savez(file, **arrays)
    else:  # a file object, a pipe or a device, in which the zip writer may be unable to seek
        buffer = io.BytesIO()
        np.savez(buffer, **arrays)
        with _open_binary(target, "wb") as file:
            file.write(buffer.getvalue())


def _open_binary(target: File, mode: str) -> AbstractContextManager[IO[bytes]]:
    """Return a context that opens and closes a path, or leaves a file object open."""
    if isinstance(target, _PATH_TYPES):
        return open(target, mode)
    if isinstance(target, io.TextIOBase) or not hasattr(target, "write" if "w" in mode else "read"):
        raise TypeError(f"Expected a path or a file opened in binary mode, but got {target!r:.80}.")
    return nullcontext(target)


@contextmanager
def _replace_atomically(path: str) -> Iterator[IO[bytes]]:
    """Yield a temporary file that replaces `path` on success, with the same owner and mode."""
    path = os.path.realpath(path)  # replace a link's target, not the link
    temporary_path = os.path.join(os.path.dirname(path), f".gqda-{os.urandom(8).hex()}.tmp")
    try:
        with open(temporary_path, "xb") as file:
            with suppress(FileNotFoundError):
                status = os.stat(path)
                for user_id, group_id in (-1, status.st_gid), (status.st_uid, -1):
                    # Only root may change a file's user, and Windows has no fchown.
                    with suppress(OSError, AttributeError):
                        os.fchown(file.fileno(), user_id, group_id)
                shutil.copymode(path, temporary_path)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary_path, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from error
    finally:
        with suppress(OSError):
            os.remove(temporary_path)


def read_archive[T](source: File, parse: Callable[[dict[str, Array]], T]) -> T:
    """Return `parse` applied to the named arrays in `source`: a path, or a binary file object.

    Any error in the contents, including one that `parse` raises, becomes a ValueError.
    """
    with _open_binary(source, "rb") as stream:
        # A zip file is read from its end.
        file = stream if getattr(stream, "seekable", bool)() else io.BytesIO(stream.read())
        file.seek(0, os.SEEK_END)
        file_size = file.tell()
        try:
            with zipfile.ZipFile(file) as archive:
                members = archive.infolist()
                if sum(member.file_size for member in members) > file_size:
                    raise ValueError("it is compressed, or claims more data than it holds")
                arrays = {
                    member.filename.removesuffix(".npy"): _read_array(archive, member)
                    for member in members
                }
            return parse(arrays)
        except Exception as error:  # zipfile and NumPy raise many types for corrupted data
            cause = f"it has no entry {error}" if isinstance(error, KeyError) else error
            if isinstance(error, zipfile.BadZipFile | EOFError):
                cause = f"it is truncated, damaged or not an .npz file ({error})"
            name = getattr(stream, "name", f"a {type(stream).__name__}")
            raise ValueError(f"Cannot load a gqda model from {name}: {cause}") from error


def _read_array(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Array:
    """Read one .npy `member`, checking its declared size before any allocation."""
    with archive.open(member) as stream:
        version = np.lib.format.read_magic(stream)
        if version != (1, 0):
            raise ValueError(f"{member.filename} has .npy version {version}, expected (1, 0)")
        shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
        if math.prod(shape) * max(dtype.itemsize, 1) > member.file_size:
            raise ValueError(f"{member.filename} claims more data than it holds")
        stream.seek(0)
        return np.lib.format.read_array(stream, allow_pickle=False)
