"""Expands a file name, folder or glob into data files, in a fixed order."""

import glob
import os
import sysconfig
from pathlib import Path

from yafsdp.data.errors import DataError

STDLIB = "builtin:python-stdlib"
COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}
KINDS = {
    ".txt": "text",
    ".text": "text",
    ".md": "text",
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".bin": "tokens",
    ".idx": "tokens",
}
# Downloaded and saved data sets keep these files beside their data.
_METADATA_STEMS = {"readme", "license", "licence", "notice", "dataset_info", "dataset_infos"}
_METADATA_FILES = {"state.json", "dataset_dict.json"}


def kind_of(path: Path) -> str | None:
    """Returns the format that the file's suffix names, ignoring a compression suffix."""
    name = path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path
    return KINDS.get(name.suffix.lower())


def find_files(pattern: str, key: str, cache_dir: Path) -> list[Path]:
    """Lists the data files of one entry of `key`. A `.bin` stands for its pair of token files."""
    if pattern == STDLIB:
        modules = Path(sysconfig.get_path("stdlib")).glob("*.py")
        # The two that are left out are generated for each installation.
        found = [p for p in modules if not p.name.startswith(("_sysconfigdata", "sitecustomize"))]
    else:
        found = _matches(os.path.expanduser(pattern), key, cache_dir)
    if not found:
        raise DataError(f"{key}: {pattern} holds no data files ({', '.join(KINDS)})")
    files = sorted({p.with_suffix(".bin") if p.suffix == ".idx" else p for p in found})
    if len({kind_of(path) == "tokens" for path in files}) > 1:
        raise DataError(
            f"{key}: {pattern} holds both token files and other data, which may be the same "
            "text twice; name the ones that you want with a glob or a list"
        )
    return files


def _matches(pattern: str, key: str, cache_dir: Path) -> list[Path]:
    # A name that exists is never a glob, whatever characters it has.
    if os.path.isfile(pattern):
        return [Path(pattern)]
    if os.path.isfile(f"{pattern}.idx") or os.path.isfile(f"{pattern}.bin"):
        return [Path(f"{pattern}.bin")]
    names = [pattern] if os.path.exists(pattern) else glob.glob(pattern, recursive=True)
    if not names:
        hint = f"; the built-in corpus is {STDLIB}" if pattern.startswith("builtin:") else ""
        raise DataError(f"{key}: {pattern}: no such file or folder{hint}")
    found = []
    for path in map(Path, names):
        if path.is_dir():
            found += _in_folder(path, cache_dir)
        elif not path.is_file():
            raise DataError(f"{key}: {path} is not a regular file; save its data to one")
        elif not (path.suffix == ".meta" and path.with_suffix(".idx").exists()):
            found.append(path)
    return found


def _in_folder(folder: Path, cache_dir: Path) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise DataError(f"{error.filename}: {error.strerror}")

    found = []
    # Skipping these folders breaks symlink loops, and keeps the cache from being read as input.
    seen = {folder.resolve(), cache_dir.resolve()}
    for root, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        visible = sorted(name for name in folders if not name.startswith("."))
        folders.clear()
        for name in visible:
            if (real := Path(root, name).resolve()) not in seen:
                seen.add(real)
                folders.append(name)
        for name in names:
            is_metadata = name in _METADATA_FILES or name.lower().split(".")[0] in _METADATA_STEMS
            if kind_of(Path(name)) and not is_metadata and not name.startswith("."):
                found.append(Path(root, name))
    return found
