"""Gives each node its own caches of compiled kernels.

Triton's default lies in the home folder. On NFS, nodes that compile a kernel at the same time
replace files that others have open, and crash.
"""

import contextlib
import logging
import os
import socket
import stat
import tempfile
from pathlib import Path

logger = logging.getLogger(__name__)


def keep_caches_on_node() -> None:
    """Sets the variables that Triton and Inductor read, unless the user has chosen their folder.

    Call it before `torch._dynamo` is imported, which settles Inductor's folder.
    """
    unset = {
        names[0]: subfolder
        for subfolder, names in (
            ("triton", ("TRITON_CACHE_DIR", "TRITON_HOME")),
            ("inductor", ("TORCHINDUCTOR_CACHE_DIR",)),
        )
        if not any(map(os.environ.get, names))
    }
    if not unset:
        return
    # The host's name keeps nodes apart even where the parent is on shared storage.
    name, parents = f"yafsdp-{os.getuid()}-{socket.gethostname()}", _parents()
    for parent in parents:
        if _claim(folder := parent / name):
            os.environ.update({variable: str(folder / sub) for variable, sub in unset.items()})
            return
    if os.environ.get("LOCAL_RANK", "0") == "0":
        logger.warning(
            "none of %s can hold a private folder %s for compiled kernels; set %s to a folder on "
            "each node's own disk",
            ", ".join(map(str, parents)),
            name,
            " and ".join(unset),
        )


def _parents() -> list[Path]:
    """Where the folder may lie, the best place first."""
    parents = []
    with contextlib.suppress(FileNotFoundError):  # no temporary folder is writable
        parents.append(Path(tempfile.gettempdir()))
    parents.append(Path("/var/tmp"))
    with contextlib.suppress(RuntimeError):  # the user has no home
        parents.append(Path.home() / ".cache")
    return parents


def _claim(folder: Path) -> bool:
    """Makes the folder, and tells whether libraries can be loaded from it, and safely.

    Another user may have taken the name first, and must not decide what code this one runs.
    """
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status, mount_flags = folder.lstat(), os.statvfs(folder).f_flag
    except OSError:
        return False
    return (
        stat.S_ISDIR(status.st_mode)
        and status.st_uid == os.getuid()
        and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
        and not mount_flags & (os.ST_RDONLY | getattr(os, "ST_NOEXEC", 0))  # only Linux has it
    )
