"""Every operation that a checkpoint needs from its storage. This module loads no torch.

No other module touches a checkpoint's files, so another kind of storage is added here alone.
"""

import contextlib
import errno
import hashlib
import io
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

import xxhash

from yafsdp.checkpoint.errors import ReadError

T = TypeVar("T")

READ_PAUSES_S: tuple[float, ...] = (0.1, 1, 5)  # The waits before each further try of a read.
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR)


class Digest(NamedTuple):
    size: int
    xxh128: str


class ChecksumStream:
    """A write-only stream that computes the digest of what passes through it."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._hash = xxhash.xxh3_128()
        self.size = 0

    def write(self, data: bytes | memoryview) -> None:
        self._file.write(data)
        self._hash.update(data)
        self.size += len(data)

    @property
    def digest(self) -> Digest:
        return Digest(self.size, self._hash.hexdigest())


@contextlib.contextmanager
def create(path: Path) -> Iterator[ChecksumStream]:
    """Writes a new file, which is on disk when the block ends. An OSError names the file."""
    try:
        with path.open("xb") as file:
            yield ChecksumStream(file)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        error.filename = error.filename or str(path)
        raise


def _retried(path: Path, read: Callable[[], T]) -> T:
    """Raises OSError only if `path` is absent. Any other failure says nothing about the file."""
    pauses = list(READ_PAUSES_S)
    while True:
        try:
            return read()
        except OSError as error:
            if error.errno in _ABSENT:
                raise
            if not pauses:
                raise ReadError(
                    f"cannot read {path}: {error.strerror}. Nothing was changed; run the command "
                    "again once the storage works."
                ) from None
            time.sleep(pauses.pop(0))


class _ReopeningFile(io.RawIOBase):
    """Opens its file again after a failed read, which is what cures a stale NFS handle."""

    def __init__(self, path: Path) -> None:
        self._path, self._position = path, 0
        self._file: BinaryIO | None = None
        self._use(lambda _: None)

    def _use(self, operation: Callable[[Any], T]) -> T:
        def attempt() -> T:
            try:
                file = self._file = self._file or self._path.open("rb")
                file.seek(self._position)
                result = operation(file)
                self._position = file.tell()
                return result
            except OSError:
                self._drop()
                raise

        return _retried(self._path, attempt)

    def _drop(self) -> None:
        file, self._file = self._file, None
        if file:
            with contextlib.suppress(OSError):
                file.close()

    def readinto(self, buffer: Any) -> int:
        return self._use(lambda file: file.readinto(buffer))

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._use(lambda file: file.seek(offset, whence))

    def close(self) -> None:
        self._drop()
        super().close()

    def readable(self) -> bool:
        return True

    seekable = readable


def open_file(path: Path) -> io.BufferedIOBase:
    """A failed read is tried again, and then raises ReadError."""
    return io.BufferedReader(_ReopeningFile(path))


def list_folder(folder: Path) -> list[str]:
    """The names in a folder. A folder that does not exist has none."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return _retried(folder, lambda: os.listdir(folder))
    return []


def make_folder(folder: Path) -> None:
    folder.mkdir(parents=True)


def rename(old: Path, new: Path) -> None:
    """Renames a folder atomically."""
    old.rename(new)


def link(old: Path, new: Path) -> None:
    """Gives a file a second name without writing it again, or raises OSError."""
    os.link(old, new)


def remove_folder(folder: Path) -> None:
    if folder.is_symlink():  # The user linked this checkpoint in, so its files are not ours.
        folder.unlink()
    else:
        shutil.rmtree(folder, ignore_errors=True)


def sync(path: Path) -> None:
    """Puts a file, or the entries of a folder, on disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


# The rest is built on the operations above, and is the same for any storage.


def write_bytes(path: Path, data: bytes) -> Digest:
    with create(path) as stream:
        stream.write(data)
    return stream.digest


def write_json(path: Path, value: Any) -> Digest:
    return write_bytes(path, json.dumps(value, indent=2).encode() + b"\n")


def file_size(path: Path) -> int:
    with open_file(path) as file:  # Opening, unlike stat, makes NFS ask the server.
        return file.seek(0, os.SEEK_END)


def checksum(path: Path) -> str:
    with open_file(path) as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def is_plain_name(name: Any) -> bool:
    """Whether a file name from a stored list stays inside the folder of that list."""
    return isinstance(name, str) and name not in ("", ".", "..") and not set(name) & set("/\0")
