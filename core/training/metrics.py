"""`metrics.jsonl`: one JSON object for each logged step, and the source of all tracking."""

import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from yafsdp.training.errors import TrainingError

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


class MetricsFile:
    """Appends rows. Opening drops the rows after `step`, whose work was lost and will be redone."""

    def __init__(self, run_dir: Path, step: int) -> None:
        self.path = run_dir / METRICS_FILE
        self.path.touch()
        with self.path.open("r+b") as file:
            file.truncate(
                max((end for row, end in complete_rows(file) if row["step"] <= step), default=0)
            )

    def append(self, row: Row) -> None:
        # JSON has no NaN or infinity.
        values = {name: value if math.isfinite(value) else None for name, value in row.items()}
        self._write(json.dumps(values) + "\n", sync=False)

    def sync(self) -> None:
        """Call before a save: the rows of a checkpoint's steps must be on disk before it is."""
        self._write("", sync=True)

    def _write(self, text: str, sync: bool) -> None:
        try:
            with self.path.open("a") as file:  # Other NFS clients see the row only after a close.
                file.write(text)
                if sync:
                    os.fsync(file.fileno())
        except OSError as error:
            raise TrainingError(f"cannot write {self.path}: {error.strerror}") from None
