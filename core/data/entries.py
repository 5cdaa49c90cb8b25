"""The cache's entries, each of which holds the tokens of some files.

An entry is a folder that is named after its inputs' contents, and appears whole, by a rename.
`*.json` notes beside the entries remember what was learnt from files of a given name, size and
time, so that a restart reads no data at all.
"""

import hashlib
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

from yafsdp.data import shards
from yafsdp.data.encode import Advance, Input, write_documents, write_examples
from yafsdp.data.errors import DataError
from yafsdp.data.files import kind_of
from yafsdp.data.paths import names_in, size_of, stamp
from yafsdp.data.progress import byte_progress
from yafsdp.data.prompts import write_prompts
from yafsdp.data.rows import title_notes
from yafsdp.data.samples import Part, Shard, total
from yafsdp.data.scratch import (
    locked,
    publish_folder,
    read_if_whole,
    scratch_folder,
    write_json,
    write_note,
)
from yafsdp.data.spec import DataSpec
from yafsdp.data.token_files import documents_digest
from yafsdp.data.tokenizer import BYTES, Tokenizer, digest_of
from yafsdp.errors import JobError
from yafsdp.paths import exists, is_dir
from yafsdp.retries import retried

# The format version of an entry's files, and of the `.meta` file that `yafsdp prepare` writes.
VERSION = 1
# Part of an entry's name. Raise it when a correction gives the same files other tokens.
_REVISION = 2
_BLOCK = 2**20


def check_unchanged(inputs: Sequence[Input], stamps: Sequence[list[Any]]) -> None:
    for (path, _), before in zip(inputs, stamps, strict=True):
        if stamp(path)[:3] != before[:3]:
            raise JobError(f"{path} changed while it was read; run again once it is whole")


class Entries:
    def __init__(self, spec: DataSpec, tokenizer: Tokenizer, progress: bool) -> None:
        self._folder = Path(spec.cache_dir).expanduser().absolute()
        self._spec, self._tokenizer, self._progress = spec, tokenizer, progress

    def is_revised(self, inputs: list[Input]) -> bool:
        """Whether the first release may have made other tokens of these files.

        The corrections since then concern CSV headers and what a model's own chat template gets.
        """
        spec = self._spec
        own_template = self._tokenizer.name == BYTES and not spec.chat_template
        has_csv = any(kind_of(path) == "csv" for path, _ in inputs)
        return has_csv or not (spec.layout.packed or own_template)

    def settings(self, inputs: list[Input], revised: bool) -> list[Any]:
        """What decides the tokens, besides the files' contents."""
        spec = self._spec
        return [
            VERSION,
            spec.objective,
            None if spec.layout.packed else spec.seq_len,
            self._tokenizer.digest,
            [(path.name, columns.renames) for path, columns in inputs],
            *([_REVISION] if revised else []),
            *([spec.system_prompt] if spec.layout.online else []),
        ]

    def _key(self, inputs: list[Input], revised: bool) -> tuple[list[Any], list[Any], Path]:
        """Returns the settings, the files' stamps, and the note."""
        settings = self.settings(inputs, revised)
        stamps = shards.in_threads(stamp, [path for path, _ in inputs])
        return settings, stamps, self._folder / f"{digest_of([settings, stamps])}.json"

    def noted(self, inputs: list[Input]) -> Part | None:
        """The entry, if it can be found without reading the files."""
        return self._open(read_if_whole(self._key(inputs, self.is_revised(inputs))[2]))

    def released(self, inputs: list[Input], revised: bool) -> Part | None:
        """The one entry in which an earlier release put all these files, if there is one."""
        settings, stamps, note = self._key(inputs, revised)

        def find() -> str:
            with self._lock(settings):  # One node hashes for all.
                if not (name := read_if_whole(note)):
                    size = sum(each[1] for each in stamps)
                    with byte_progress(f"checking {self._spec.key}", size, self._progress) as bar:
                        write_note(note, name := digest_of([settings, self._hashes(inputs, bar)]))
            return name

        if not (name := read_if_whole(note)):
            if len(shards.split(inputs)) > 1 and not self._may_have_released(settings):
                return None
            name = retried(f"checking {inputs[0][0]}", find)
        return self._open(name)

    def _may_have_released(self, settings: list[Any]) -> bool:
        """Whether a release took the lock of these files, and left an entry of any.

        Only then is it worth hashing a corpus of any size.
        """
        if not exists(self._folder / f"{digest_of(settings)}.lock"):
            return False
        names = (name for name in names_in(self._folder) if is_dir(self._folder / name))
        return any("chain" not in part for part in map(self._open, names) if part)

    def entry(self, inputs: list[Input], advance: Advance, lock: bool = True) -> Part:
        """Finds or makes the entry. `advance` counts the files' bytes."""
        settings, stamps, note = self._key(inputs, self.is_revised(inputs))
        size = sum(each[1] for each in stamps)

        def find() -> Part:
            with self._lock(settings) if lock else nullcontext():
                if part := self._open(read_if_whole(note)):
                    advance(size)
                    return part
                name = digest_of([settings, self._hashes(inputs, lambda count: None)])
                if self._open(name):
                    advance(size)
                else:
                    self._build(name, inputs, stamps, advance)
                write_note(note, name)
            if not lock:  # The search for data files knows a cache by its locks.
                (self._folder / f"{digest_of(None)}.lock").touch()
            if not (part := self._open(name)):
                raise JobError(f"{self._folder / name} was written, and cannot be found")
            return part

        return retried(f"tokenizing {inputs[0][0]} into {self._folder}", find)

    def digest(self, parts: list[Part]) -> str:
        """The digest that one entry of all these tokens would have. It is computed only once."""
        digests = [part["digest"] for part in parts]
        if len(parts) == 1:
            return digests[0]
        if self._spec.layout.online:  # Their rows count too, and only the parts' digests have them.
            return digest_of(digests)
        note = self._folder / f"{digest_of(digests)}.json"

        def find() -> str:
            with self._lock(digests):
                if not (digest := read_if_whole(note)):
                    write_note(note, digest := self._hash_tokens(parts))
            return digest

        return read_if_whole(note) or retried(f"writing {note}", find)

    def _hash_tokens(self, parts: list[Part]) -> str:
        tokens, lengths, masks = (hashlib.sha256() for _ in range(3))
        packed, size = self._spec.layout.packed, total(parts, "tokens")
        with byte_progress(f"checking {self._spec.key}", size, self._progress) as advance:
            for part in parts:
                shard = Shard(part["prefix"], part["tokens"], packed)
                arrays = [(tokens, shard.file.tokens), (lengths, shard.file.lengths)]
                for digest, array in arrays if packed else [*arrays, (masks, shard.mask)]:
                    for start in range(0, len(array), _BLOCK):
                        digest.update(array[start : start + _BLOCK].data)
                advance(part["tokens"])
        documents = documents_digest(tokens.digest(), lengths.digest())
        return documents if packed else digest_of([documents, masks.hexdigest()])

    def _lock(self, settings: list[Any]) -> AbstractContextManager[None]:
        path = self._folder / f"{digest_of(settings)}.lock"
        return locked(path, self._spec.key if self._progress else None)

    def _hashes(self, inputs: list[Input], advance: Advance) -> list[str]:
        hashes = []
        for path, _ in inputs:
            digest = hashlib.sha256()
            try:
                with path.open("rb") as file:
                    while block := file.read(_BLOCK):
                        digest.update(block)
                        advance(len(block))
            except OSError as error:
                raise DataError(f"{path}: {error.strerror}") from None
            hashes.append(digest.hexdigest())
        return hashes

    def _open(self, name: str | None) -> Part | None:
        """The entry, if all of its files are there at their full size."""
        if not name or not (meta := read_if_whole(self._folder / name / "entry.json")):
            return None
        if any(size_of(self._folder / name / file) != n for file, n in meta["sizes"].items()):
            return None
        return {"prefix": str(self._folder / name / "tokens"), **meta["contents"]}

    def _build(self, name: str, inputs: list[Input], stamps: list[Any], advance: Advance) -> None:
        spec, entry = self._spec, self._folder / name
        with scratch_folder(entry) as scratch:
            prefix = scratch / "tokens"
            if spec.layout.packed:
                contents = write_documents(inputs, self._tokenizer, prefix, advance)
            elif spec.layout.online:
                settings = self._tokenizer, spec.seq_len, spec.system_prompt
                contents = write_prompts(inputs, *settings, prefix, advance)
            else:
                contents = write_examples(inputs, self._tokenizer, spec.seq_len, prefix, advance)
            check_unchanged(inputs, stamps)
            sizes = {path.name: path.stat().st_size for path in scratch.iterdir()}
            notes = title_notes((path, columns.is_header) for path, columns in inputs)
            described = {**asdict(contents), "notes": notes}
            meta = {"version": VERSION, "sizes": sizes, "contents": described}
            write_json(scratch / "entry.json", meta)
            publish_folder(scratch, entry, lambda: self._open(name))
