"""Lets many processes write to one cache folder: results appear whole, and one does the work."""

import shutil
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from yafsdp.json_files import read_json

_SCRATCH = ".yafsdp-partial"
_ABANDONED_AFTER_S = 600


def remove_abandoned(folder: Path) -> None:
    """Removes the scratch folders of killed processes. A live process keeps writing to its own."""
    for scratch in folder.glob(f".*{_SCRATCH}"):
        with suppress(OSError):
            written = max(path.stat().st_mtime for path in [scratch, *scratch.iterdir()])
            if time.time() - written > _ABANDONED_AFTER_S:
                shutil.rmtree(scratch)


@contextmanager
def scratch_folder(final: Path) -> Iterator[Path]:
    """Yields a new hidden folder beside `final`, and removes it afterwards."""
    remove_abandoned(final.parent)
    folder = final.with_name(f".{uuid.uuid4().hex}{_SCRATCH}")
    folder.mkdir(parents=True)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def read_if_whole(path: Path) -> Any:
    """The value in a file, or None if the file is missing or damaged."""
    with suppress(FileNotFoundError, ValueError):
        return read_json(path)


@contextmanager
def locked(path: Path, waiting: str | None) -> Iterator[None]:
    """Lets one node work for all. Without locks each does, and the first rename wins.

    A process that has to wait prints `waiting` first.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    # The kernel frees this lock when its holder dies; a marker file would block for ever.
    with path.open("ab") as file:
        with suppress(OSError):  # The file system may have no locks.
            if not filelock.lock_descriptor(file.fileno(), blocking=False):
                if waiting:
                    print(f"{waiting}: waiting for another process", file=sys.stderr)
                filelock.lock_descriptor(file.fileno(), poll_interval=0.2)
        yield
