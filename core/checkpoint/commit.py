"""Commits a checkpoint and deletes old ones. Only rank 0 calls these functions.

Note [Atomic commit]: a folder gets the name `step-N` by one rename, after all its files are synced.
It loses that name by one rename, before any file is deleted. So a kill at any moment leaves only
whole checkpoints under such names. The next save removes what is left under hidden names.
"""

import itertools
import logging
from collections.abc import Callable, Collection, Container
from pathlib import Path

from yafsdp.checkpoint import storage
from yafsdp.checkpoint.manifest import Manifest, read_manifests, step_folders
from yafsdp.errors import YafsdpError

logger = logging.getLogger(__name__)

AlsoKeep = Callable[[list[Manifest]], Container[int | None]]


def remove_leftovers(folder: Path) -> None:
    for name in storage.list_folder(folder):
        if name.startswith((".partial-step-", ".deleted-step-")):
            storage.remove_folder(folder / name)


def set_aside(path: Path, label: str) -> Path:
    """Renames a checkpoint so that it is neither resumed nor pruned, and returns its new path."""
    present = storage.list_folder(path.parent)
    names = (f"{label}-{path.name}" + (f"-{n}" if n else "") for n in itertools.count())
    aside = path.with_name(next(name for name in names if name not in present))
    storage.rename(path, aside)
    return aside


def commit(draft: Path, final: Path, damaged: Collection[Path]) -> None:
    """Renames the draft. The `damaged` checkpoints are renamed too, so that the user keeps them."""
    storage.sync(draft)
    folder = final.parent
    present = storage.list_folder(folder)
    for path in (path for path in damaged if path.name in present):
        aside = set_aside(path, "damaged").name
        logger.warning("moved the damaged %s to %s; delete it to free its space", path, aside)
    storage.rename(draft, final)
    storage.sync(folder)
    storage.sync(folder.parent)


def prune(folder: Path, step: int, keep: int, also_keep: AlsoKeep | None) -> None:
    """Keeps the checkpoint of `step`, the `keep - 1` before it, and those of `also_keep`."""
    try:
        older = [(other, path) for other, path in step_folders(folder).items() if other < step]
        kept = also_keep(read_manifests(folder)) if also_keep else ()
        for other, path in older[keep - 1 :]:
            if other not in kept:
                storage.rename(path, folder / f".deleted-{path.name}")
        remove_leftovers(folder)
    except (OSError, YafsdpError) as error:
        logger.warning("could not delete an old checkpoint: %s", error)
