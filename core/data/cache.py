"""Prepares a spec's data once, for all the ranks, nodes and runs that share a cache folder.

An entry is a folder that is named after its inputs' contents, and appears whole, by a rename.
`*.json` notes beside the entries remember what was learnt from files of a given name, size and
time, so that a restart reads no data at all.
"""

import hashlib
import itertools
import json
import os
import shutil
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from yafsdp.data.corpus import Corpus, numbered, source_digest
from yafsdp.data.encode import Contents, Input, write_documents, write_examples
from yafsdp.data.errors import DataError
from yafsdp.data.files import kind_of
from yafsdp.data.progress import byte_progress
from yafsdp.data.rows import title_notes
from yafsdp.data.samples import Part, past_vocabulary
from yafsdp.data.scratch import locked, read_if_whole, remove_abandoned, scratch_folder
from yafsdp.data.sources import first_release_inputs, list_inputs
from yafsdp.data.spec import DataSpec, Source
from yafsdp.data.token_files import TokenFile
from yafsdp.data.tokenizer import BYTES, Tokenizer, digest_of

# The format version of an entry's files, and of the `.meta` file that `yafsdp prepare` writes.
VERSION = 1
# Part of an entry's name. Raise it when a correction gives the same files other tokens.
_REVISION = 2


def prepare(
    spec: DataSpec,
    vocab_size: int,
    progress: bool = False,
    tokenizer: Tokenizer | None = None,
    resumes: Mapping[str, Any] | None = None,
) -> Corpus:
    """Checks and tokenizes what the cache lacks. `vocab_size` is the model's.

    `tokenizer` is `spec.load_tokenizer()`, for a caller that has it already. `resumes` is the
    fingerprint of a run that goes on, which keeps the tokens that an earlier release cached for it.
    """
    folder = Path(spec.cache_dir).expanduser().absolute()
    inputs, notes = list_inputs(spec, progress)
    groups: list[tuple[float, Sequence[Source], list[Input]]]
    if spec.separate or (not spec.held_out and any(s.weight is not None for s in spec.sources)):
        pairs = zip(spec.sources, inputs, strict=True)
        groups = [(1.0 if spec.held_out else s.weight or 1.0, [s], files) for s, files in pairs]
    else:
        groups = [(1.0, spec.sources, list(itertools.chain(*inputs)))]
    names = numbered(f"{', '.join(s.name for s in sources):.200}" for _, sources, _ in groups)
    tokenizer = tokenizer or spec.load_tokenizer()
    resumed = {source["digest"] for source in resumes["sources"]} if resumes else set()
    cache = _Cache(folder, spec, tokenizer, progress, resumed)
    try:
        remove_abandoned(folder)
        prepared: list[dict[str, Any]] = [
            {"name": name, "weight": weight, "parts": cache.parts(sources, files, vocab_size)}
            for name, (weight, sources, files) in zip(names, groups, strict=True)
        ]
    except OSError as error:
        raise DataError(
            f"data.cache_dir: cannot keep tokenized data in {folder}: {error.strerror or error}"
        ) from None
    parts = [part for source in prepared for part in source["parts"]]
    notes += [note for part in parts for note in part.get("notes", [])]
    manifest = {
        "key": spec.key,
        "objective": spec.objective,
        "seq_len": spec.seq_len,
        "held_out": spec.held_out,
        "vocab_size": vocab_size,
        "vocabulary": tokenizer.vocabulary_digest,
        "sources": prepared,
        "notes": notes + cache.notes + _notes(spec, tokenizer, parts),
    }
    return Corpus(manifest)


def find_inputs(spec: DataSpec) -> list[list[Input]]:
    """Each source's files, with the column names that apply to them."""
    return list_inputs(spec, progress=False)[0]


def _notes(spec: DataSpec, tokenizer: Tokenizer, parts: list[Part]) -> list[str]:
    if not spec.layout.packed and not tokenizer.has_chat_template:
        return [
            f"{tokenizer.name} has no chat template: prompts and answers are joined as they are"
        ]
    if any(part["max_id"] >= tokenizer.vocab_size for part in parts):
        return [
            f"the token files were not made by the tokenizer {tokenizer.name}; set data.tokenizer "
            "to theirs, so that generation and exports use it"
        ]
    return []


def _stamp(path: Path) -> list[Any]:
    """A value that changes with the file. `cp -p` can set back the mtime, but not the ctime."""
    try:
        status = path.stat()
    except OSError as error:
        raise DataError(f"{path}: {error.strerror}") from None
    return [str(path.absolute()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]


class _Cache:
    """`resumed` has the digests of the sources of a run that goes on."""

    def __init__(
        self,
        folder: Path,
        spec: DataSpec,
        tokenizer: Tokenizer,
        progress: bool,
        resumed: Collection[str],
    ) -> None:
        self._folder, self._spec, self._tokenizer = folder, spec, tokenizer
        self._progress, self._resumed = progress, resumed
        self.notes: list[str] = []

    def parts(self, sources: Sequence[Source], inputs: list[Input], vocab_size: int) -> list[Part]:
        """The parts of one source of the corpus, whose files are `inputs`."""
        outdated = []
        if self._resumed and not self._is_resumed(self._parts(inputs, self._noted_entry)):
            outdated = self._first_release_parts(sources, inputs)
        parts = outdated or self._parts(inputs, self._entry)
        for part in parts:
            if part["max_id"] >= vocab_size:
                raise past_vocabulary(part["max_id_place"], part["max_id"], vocab_size)
        if outdated:
            self.notes.append(
                f"note: this run keeps the tokens that an earlier release made of {inputs[0][0]}; "
                "a new run would read and check its rows again, and may get other tokens"
            )
        elif not self._spec.layout.packed and "warnings" not in parts[0]:
            self.notes.append(
                f"note: an earlier release cached {inputs[0][0]} with fewer checks of its rows; "
                f"remove {Path(parts[0]['prefix']).parent} to have them checked"
            )
        return parts

    def _is_resumed(self, parts: list[Part]) -> bool:
        return source_digest(parts) in self._resumed

    def _first_release_parts(self, sources: Sequence[Source], inputs: list[Input]) -> list[Part]:
        """The tokens that the resumed run got of these files, if the first release cached them."""
        with suppress(DataError):
            then = first_release_inputs(sources, self._spec)
            if self._is_revised(then) or [p for p, _ in then] != [p for p, _ in inputs]:
                parts = self._parts(then, self._first_release_entry)
                return parts if self._is_resumed(parts) else []
        return []

    def _parts(self, inputs: list[Input], find: Callable[[list[Input]], Part | None]) -> list[Part]:
        """Token files stay where they are; `find` gives one entry for each run of other files.

        The list is empty if an entry is missing.
        """
        parts = []
        for given, run in itertools.groupby(inputs, lambda item: kind_of(item[0]) == "tokens"):
            if given:
                parts += [self._given(path) for path, _ in run]
            elif part := find(list(run)):
                parts.append(part)
            else:
                return []
        return parts

    def _write_note(self, path: Path, value: Any) -> None:
        with scratch_folder(path) as scratch:
            (scratch / "note").write_text(json.dumps(value))
            os.replace(scratch / "note", path)

    def _given(self, path: Path) -> Part:
        if not self._spec.layout.packed:
            raise DataError(
                f"{self._spec.key}: {path} is a token file, which does not tell prompts from "
                f"answers; {self._spec.objective} needs the rows themselves"
            )
        prefix = str(path.absolute().with_suffix(""))
        file = TokenFile(prefix)
        meta = read_if_whole(Path(f"{prefix}.meta"))
        ours = isinstance(meta, dict) and meta.get("tokens") == len(file.tokens)
        if ours and meta.get("vocabulary") != self._tokenizer.vocabulary_digest:
            raise DataError(
                f"{path} was made by the tokenizer {meta.get('tokenizer')}, and this run has "
                f"{self._tokenizer.name}; set data.tokenizer, or rerun `yafsdp prepare`"
            )
        stamps = [VERSION, _stamp(Path(file.bin)), _stamp(Path(file.idx))]
        note = self._folder / f"{digest_of(stamps)}.json"
        if not (probe := read_if_whole(note)):
            self._write_note(note, probe := file.probe())
        digest, low, high = probe
        if low < 0:
            raise DataError(f"{path} holds the negative token id {low}; rerun `yafsdp prepare`")
        contents = Contents(file.documents, len(file.tokens), 0, digest, high, str(path))
        return {"prefix": prefix, **asdict(contents)}

    def _is_revised(self, inputs: list[Input]) -> bool:
        """Whether the first release may have made other tokens of these files.

        The corrections since then concern CSV headers and what a model's own chat template gets.
        """
        spec = self._spec
        own_template = self._tokenizer.name == BYTES and not spec.chat_template
        has_csv = any(kind_of(path) == "csv" for path, _ in inputs)
        return has_csv or not (spec.layout.packed or own_template)

    def _key(self, inputs: list[Input], revised: bool) -> tuple[list[Any], list[Any], Path]:
        """Returns what decides the tokens besides the contents, the files' stamps, and the note."""
        spec = self._spec
        settings = [
            VERSION,
            spec.objective,
            None if spec.layout.packed else spec.seq_len,
            self._tokenizer.digest,
            [(path.name, columns.renames) for path, columns in inputs],
            *([_REVISION] if revised else []),
        ]
        stamps = [_stamp(path) for path, _ in inputs]
        return settings, stamps, self._folder / f"{digest_of([settings, stamps])}.json"

    def _noted_entry(self, inputs: list[Input]) -> Part | None:
        _, _, note = self._key(inputs, self._is_revised(inputs))
        return self._open(read_if_whole(note))

    def _first_release_entry(self, inputs: list[Input]) -> Part | None:
        settings, stamps, note = self._key(inputs, revised=False)
        if part := self._open(read_if_whole(note)):
            return part
        with self._lock(settings):  # One node hashes for all.
            if not self._open(name := read_if_whole(note)):
                name = digest_of([settings, self._hashes(inputs, sum(s[1] for s in stamps))])
                if self._open(name):
                    self._write_note(note, name)
        return self._open(name)

    def _entry(self, inputs: list[Input]) -> Part:
        settings, stamps, note = self._key(inputs, self._is_revised(inputs))
        if part := self._open(read_if_whole(note)):
            return part
        with self._lock(settings):
            if part := self._open(read_if_whole(note)):
                return part
            size = sum(stamp[1] for stamp in stamps)
            name = digest_of([settings, self._hashes(inputs, size)])
            if not self._open(name):
                self._build(name, inputs, stamps)
            self._write_note(note, name)
        part = self._open(name)
        assert part
        return part

    def _lock(self, settings: list[Any]) -> AbstractContextManager[None]:
        path = self._folder / f"{digest_of(settings)}.lock"
        return locked(path, self._spec.key if self._progress else None)

    def _hashes(self, inputs: list[Input], size: int) -> list[str]:
        hashes = []
        with byte_progress(f"checking {self._spec.key}", size, self._progress) as advance:
            for path, _ in inputs:
                digest = hashlib.sha256()
                try:
                    with path.open("rb") as file:
                        while block := file.read(2**20):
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
        for file, size in meta["sizes"].items():
            path = self._folder / name / file
            if not path.exists() or path.stat().st_size != size:
                return None
        return {"prefix": str(self._folder / name / "tokens"), **meta["contents"]}

    def _build(self, name: str, inputs: list[Input], stamps: list[Any]) -> None:
        spec, entry, size = self._spec, self._folder / name, sum(stamp[1] for stamp in stamps)
        with (
            scratch_folder(entry) as scratch,
            byte_progress(f"tokenizing {spec.key}", size, self._progress) as advance,
        ):
            prefix = scratch / "tokens"
            if spec.layout.packed:
                contents = write_documents(inputs, self._tokenizer, prefix, advance)
            else:
                contents = write_examples(inputs, self._tokenizer, spec.seq_len, prefix, advance)
            for (path, _), stamp in zip(inputs, stamps, strict=True):
                if _stamp(path)[:3] != stamp[:3]:
                    raise DataError(f"{path} changed while it was read; run again once it is whole")
            sizes = {path.name: path.stat().st_size for path in scratch.iterdir()}
            notes = title_notes((path, columns.is_header) for path, columns in inputs)
            described = {**asdict(contents), "notes": notes}
            meta = {"version": VERSION, "sizes": sizes, "contents": described}
            (scratch / "entry.json").write_text(json.dumps(meta))
            if entry.exists() and not self._open(name):
                shutil.rmtree(entry, ignore_errors=True)
            try:
                scratch.rename(entry)
            except OSError:
                if not self._open(name):  # Another node may have stored the same tokens first.
                    raise
