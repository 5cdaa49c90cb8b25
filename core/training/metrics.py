"""`metrics.jsonl`: one JSON object for each logged step, and the source of all tracking."""

import io
import json
import logging
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from yafsdp import paths
from yafsdp.retries import retried

logger = logging.getLogger(__name__)

METRICS_FILE = "metrics.jsonl"

Row = dict[str, Any]


def complete_rows(file: BinaryIO) -> Iterator[tuple[Row, int]]:
    """Yields the rows from the file's current position on, each with the offset of its end.

    A last line that is still being written, or that a crash cut, is left for a later read.
    """
    offset = file.tell()
    for line in file:
        if not line.endswith(b"\n"):
            return
        offset += len(line)
        try:
            row = json.loads(line)
        except ValueError:
            continue
        if isinstance(row, dict) and isinstance(row.get("step"), int):
            yield row, offset


class RowFollower:
    """Reads a file of rows as it grows, and from its start again if a resume has cut it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._last_row: tuple[int, Row] | None = None  # (start offset, row) of the last row read

    def new_rows(self) -> Iterator[Row]:
        if not paths.exists(self._path):
            return
        first, start = self._last_row[0] if self._last_row else 0, 0
        # One read, since a resume may rewrite the file's end while these rows are being sent.
        with self._path.open("rb") as file:
            file.seek(first)
            rows = complete_rows(io.BytesIO(file.read()))
        if self._last_row:
            row, start = next(rows, (None, 0))
            if row != self._last_row[1]:  # A resume has truncated the file.
                self._last_row = None
                yield from self.new_rows()
                return
        for row, end in rows:
            self._last_row, start = (first + start, row), end
            yield row


class MetricsFile:
    """Appends rows. Opening drops the rows after `step`, whose work was lost and will be redone.

    A full disk must not end a run that could still save later, so rows wait in memory meanwhile.
    """

    def __init__(self, run_dir: Path, step: int, name: str = METRICS_FILE) -> None:
        self.path = run_dir / name
        self._unwritten, self._failing = b"", False
        self._size = retried(f"opening {self.path}", lambda: self._truncate(step))

    def _truncate(self, step: int) -> int:
        self.path.touch()
        with self.path.open("r+b") as file:
            ends = (end for row, end in complete_rows(file) if row["step"] <= step)
            return file.truncate(max(ends, default=0))

    def append(self, row: Row) -> None:
        # JSON has no NaN or infinity.
        values = {
            name: value if isinstance(value, list) or math.isfinite(value) else None
            for name, value in row.items()
        }
        self._unwritten += json.dumps(values).encode() + b"\n"
        self._write(sync=False)

    def sync(self) -> None:
        """Call before a save: the rows of a checkpoint's steps must be on disk before it is."""
        self._write(sync=True)

    def _write(self, sync: bool) -> None:
        try:
            with self.path.open("ab") as file:  # Other NFS clients see the row only after a close.
                if self._failing:  # The last write may have left half a row.
                    file.truncate(min(self._size, file.tell()))
                file.write(self._unwritten)
                file.flush()
                if sync:
                    os.fsync(file.fileno())
        except OSError as error:
            if not self._failing:
                logger.warning("cannot write %s, so its rows wait: %s", self.path, error.strerror)
            self._failing = True
        else:
            self._size += len(self._unwritten)
            self._unwritten, self._failing = b"", False
