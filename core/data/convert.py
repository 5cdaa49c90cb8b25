"""Tokenizes text into token files that the user keeps, for `yafsdp prepare --out`."""

import json
import os
from pathlib import Path

from yafsdp.data.cache import VERSION, find_inputs, scratch_folder
from yafsdp.data.encode import Contents, write_documents
from yafsdp.data.errors import DataError
from yafsdp.data.files import kind_of
from yafsdp.data.progress import byte_progress
from yafsdp.data.spec import DataSpec

_SUFFIXES = (".meta", ".bin", ".idx")  # the index comes last, as it makes the pair readable


def _check(spec: DataSpec, prefix: Path) -> None:
    if not spec.layout.packed:
        raise DataError(
            f"--out: token files do not tell prompts from answers, which {spec.objective} needs; "
            "without --out, the rows are tokenized into data.cache_dir"
        )
    if len(spec.sources) > 1 and any(source.weight for source in spec.sources):
        raise DataError(
            "--out: one pair of token files cannot keep the weights of data.path; prepare each "
            "source by itself, with data.path=SOURCE, and give the weights to the results"
        )
    for suffix in _SUFFIXES:
        if os.path.lexists(f"{prefix}{suffix}"):
            raise DataError(f"--out: {prefix}{suffix} exists; remove it, or choose another name")
    if prefix.is_dir():
        raise DataError(f"--out: {prefix} is a folder; add a name, as in {prefix / 'corpus'}")


def convert(spec: DataSpec, prefix: Path) -> Contents:
    """Writes `prefix` plus `.bin` and `.idx`, and a `.meta` that identifies the tokenizer."""
    _check(spec, prefix)
    inputs = [item for source in find_inputs(spec) for item in source]
    for path, _ in inputs:
        if kind_of(path) == "tokens":
            raise DataError(f"{spec.key}: {path} is a token file already")
    tokenizer = spec.load_tokenizer()
    try:
        size = sum(path.stat().st_size for path, _ in inputs)
        with scratch_folder(prefix) as scratch, byte_progress("tokenizing", size, True) as advance:
            contents = write_documents(inputs, tokenizer, scratch / "tokens", advance)
            if not contents.rows:
                raise DataError(f"{spec.key}: {spec.sources[0].path} is empty: it has no text")
            meta = {
                "version": VERSION,
                "tokenizer": tokenizer.name,
                "vocabulary": tokenizer.vocabulary_digest,
                "tokens": contents.tokens,
            }
            (scratch / "tokens.meta").write_text(json.dumps(meta, indent=2) + "\n")
            for suffix in _SUFFIXES:
                os.replace(scratch / f"tokens{suffix}", f"{prefix}{suffix}")
    except OSError as error:
        raise DataError(f"{error.filename or prefix}: {error.strerror or error}") from None
    return contents
