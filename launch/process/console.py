"""Prepares a process's standard output and its warnings."""

import contextlib
import io
import logging
import os
import sys
from collections.abc import Iterator


def escape_unprintable() -> None:
    """Escapes characters in users' text and file names that standard output cannot encode."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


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
    with open(os.dup(2), "w", buffering=1, errors="backslashreplace") as real:
        with open(os.devnull, "w") as null:
            os.dup2(null.fileno(), 2)
        try:
            with contextlib.redirect_stderr(real):
                yield real.fileno()
        finally:
            os.dup2(real.fileno(), 2)
