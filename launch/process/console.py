"""Prepares a process's standard output and its warnings."""

import contextlib
import io
import logging
import os
import sys
from collections.abc import Iterator
from typing import Any


def escape_unprintable() -> None:
    """Escapes characters in users' text and file names that standard output cannot encode."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


class _LossyFile(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)


def _lossy_stream(descriptor: int, like: Any) -> io.TextIOWrapper:
    file = io.BufferedWriter(_LossyFile(descriptor, "w", closefd=False))
    return io.TextIOWrapper(file, like.encoding, "backslashreplace", line_buffering=True)


def outlive_output() -> None:
    """Drops what cannot be printed. Ctrl-C also ends a `| tee`, and the run must still save."""
    if sys.stdout is sys.__stdout__:
        sys.stdout = _lossy_stream(1, sys.stdout)
    if sys.stderr is sys.__stderr__:
        sys.stderr = _lossy_stream(2, sys.stderr)


def hide_bars_from_logs() -> None:
    """The Hugging Face libraries read these variables on import."""
    if not sys.stderr.isatty():
        for library in ("HUB", "DATASETS"):
            os.environ.setdefault(f"HF_{library}_DISABLE_PROGRESS_BARS", "1")


class _StderrHandler(logging.StreamHandler):
    """Follows `sys.stderr` when that is replaced."""

    def emit(self, record: logging.LogRecord) -> None:
        self.stream = sys.stderr
        super().emit(record)


def show_warnings() -> None:
    """Prints our packages' warnings on standard error, and leaves other libraries' alone."""
    logger = logging.getLogger("yafsdp")
    if not logger.handlers:
        handler = _StderrHandler()
        handler.setFormatter(logging.Formatter("warning: %(message)s"))
        logger.addHandler(handler)
        logger.propagate = False


@contextlib.contextmanager
def mute_native_stderr() -> Iterator[int]:
    """Discards what C++ code writes to standard error. Yields a descriptor of the real one.

    Torch reads its C++ log level once, on import, and has no call that changes it.
    """
    with open(os.dup(2), "wb") as real:
        with open(os.devnull, "w") as null:
            os.dup2(null.fileno(), 2)
        try:
            with contextlib.redirect_stderr(_lossy_stream(real.fileno(), sys.stderr)):
                yield real.fileno()
        finally:
            os.dup2(real.fileno(), 2)
