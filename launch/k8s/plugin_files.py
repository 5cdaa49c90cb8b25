"""Reads the `--plugin` files that travel to the pods in the recipe's ConfigMap."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from yafsdp.errors import UsageError
from yafsdp.plugins import neighbours


def read_plugins(files: Iterable[str]) -> dict[str, str]:
    """Each file's text by its name, which it keeps so that one plugin can import another."""
    texts: dict[str, str] = {}
    for path in map(Path, files):
        if not re.fullmatch(r"\w[-.\w]{0,252}", path.name, re.ASCII):
            raise UsageError(
                f"--plugin: a ConfigMap cannot hold the name {path.name!r}; use letters, digits, "
                "dashes and underscores"
            )
        if path.name in texts:
            raise UsageError(f"--plugin: two files are named {path.name}; rename one")
        try:
            texts[path.name] = path.read_bytes().decode()
        except UnicodeDecodeError:
            raise UsageError(f"--plugin: a ConfigMap needs {path} to be saved as UTF-8") from None
    return texts


def plugin_warnings(files: Sequence[str]) -> Iterator[str]:
    """Names the modules that a plugin finds here, and that no pod will get."""
    carried = {Path(file).resolve() for file in files}
    for path in map(Path, files):
        for module in (each for each in neighbours(path) if each.resolve() not in carried):
            flag = "give it with --plugin too, or " * (module.parent == path.parent)
            yield (
                f"--plugin: {path.name} imports {module}, which does not travel to the pods; "
                f"{flag}install it in the image"
            )
