"""Prepares a process's standard output and its warnings."""

import io
import logging
import sys


def escape_unprintable() -> None:
    """Users' text and file names may not fit the encoding of standard output."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def show_warnings() -> None:
    """Prints our packages' warnings on standard error, and leaves other libraries' alone."""
    logger = logging.getLogger("yafsdp")
    if not logger.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("warning: %(message)s"))
        logger.addHandler(handler)
        logger.propagate = False
