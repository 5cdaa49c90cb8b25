"""Keeps a second job out of a run's folder."""

import contextlib
import logging
import os
import socket
import time
from collections.abc import Iterator
from pathlib import Path

import filelock

from yafsdp.checkpoint.errors import CheckpointError

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def lock_run(run_dir: Path, wait_s: float = 3.0) -> Iterator[None]:
    """Creates `run_dir` and holds it, or raises CheckpointError naming the job that does.

    The kernel frees the lock when its process dies, so none goes stale. Take it before anything
    is written, in a process that the writing ranks do not outlive.
    `wait_s` gives a job that was just killed the time to be gone.
    """
    path = Path(run_dir) / ".lock"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("a+", errors="replace")
    except OSError as error:
        raise CheckpointError(f"cannot write to output_dir {run_dir}: {error.strerror}") from None
    with file:
        if not _acquire(file.fileno(), path, time.monotonic() + wait_s):
            file.seek(0)
            raise CheckpointError(
                f"output_dir {run_dir} is in use by another job ({file.read(200) or 'unnamed'}). "
                "Stop that job, or choose another output_dir."
            )
        with contextlib.suppress(OSError):  # A full disk will be reported by the first save.
            file.truncate(0)
            os.write(file.fileno(), f"process {os.getpid()} on {socket.gethostname()}".encode())
        yield


def _acquire(descriptor: int, path: Path, deadline: float) -> bool:
    try:
        # Unlike FileLock, this never falls back to a marker file, which could outlive a killed job.
        while not filelock.lock_descriptor(descriptor, blocking=False):
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.05)
    except OSError as error:  # For example, Lustre may be mounted without `flock`.
        message = "cannot lock %s (%s): a second job on this folder would go unnoticed"
        logger.warning(message, path, error.strerror)
    return True
