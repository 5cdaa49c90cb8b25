"""Tokenizes data files into token files, a batch of rows at a time."""

import hashlib
import itertools
import re
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from yafsdp.data.chat import RenderedChat
from yafsdp.data.columns import Columns
from yafsdp.data.errors import DataError
from yafsdp.data.examples import conversations
from yafsdp.data.messages import is_null, text_of
from yafsdp.data.rows import Row, read_rows
from yafsdp.data.token_files import NO_DOCUMENTS, Chain, TokenWriter, chained, sync_and_close
from yafsdp.data.tokenizer import Tokenizer, digest_of

TOO_LONG = "longer than data.seq_len"
NO_ANSWER = "with no answer"
EMPTY = "with no text"
SAME_SIDES = "whose chosen and rejected samples are the same"

_PIECE_CHARS = 2**15  # A long document is cut into pieces, so that all cores can tokenize it.
_BATCH_CHARS = 2**21
_BATCH_ROWS = 2**13
MAX_CHARS_PER_TOKEN = 256  # A row with more cannot fit, so it is dropped without tokenizing it.
_BETWEEN_WORDS = re.compile(r"(?<=\S) (?=\S)")

T = TypeVar("T")
Input = tuple[Path, Columns]
Advance = Callable[[float], None]


@dataclass
class Contents:
    """What a pair of token files holds.

    `dropped` and `warnings` map a reason to a count of rows and the first one's place. A row with
    a warning is still trained on.
    """

    rows: int = 0
    tokens: int = 0
    targets: int = 0
    digest: str = ""
    max_id: int = 0
    max_id_place: str = ""
    dropped: dict[str, tuple[int, str]] = field(default_factory=dict)
    warnings: dict[str, tuple[int, str]] = field(default_factory=dict)
    chain: Chain = NO_DOCUMENTS

    def extend(self, later: Mapping[str, Any]) -> None:
        """Adds the fields of the contents that follow these. The digest is not among them."""
        self.rows += later["rows"]
        self.tokens += later["tokens"]
        self.targets += later["targets"]
        if later["max_id"] > self.max_id:
            self.max_id, self.max_id_place = later["max_id"], later["max_id_place"]
        for own, name in ((self.dropped, "dropped"), (self.warnings, "warnings")):
            for reason, (count, place) in later.get(name, {}).items():
                earlier, first = own.get(reason, (0, place))
                own[reason] = earlier + count, first
        self.chain = chained(self.chain, later.get("chain", NO_DOCUMENTS))

    def drop(self, reason: str, place: str) -> None:
        count, first = self.dropped.get(reason, (0, place))
        self.dropped[reason] = count + 1, first

    def warn(self, reason: str, place: str) -> None:
        count, first = self.warnings.get(reason, (0, place))
        self.warnings[reason] = count + 1, first

    def count_tokens(self, tokens: np.ndarray, place: str) -> None:
        self.tokens += len(tokens)
        if (highest := int(tokens.max(initial=0))) > self.max_id:
            self.max_id, self.max_id_place = highest, place


class _Piece(NamedTuple):
    text: str
    place: str
    first: bool
    last: bool


def kept_rows(
    inputs: Sequence[Input], advance: Advance, contents: Contents
) -> Iterator[tuple[Row, Columns]]:
    for path, columns in inputs:
        for row in read_rows(path, columns.is_header, advance):
            if row.dropped:
                contents.drop(row.dropped, row.place)
            else:
                yield row, columns


def in_batches(items: Iterable[T], size: Callable[[T], int]) -> Iterator[list[T]]:
    batch, total = [], 0
    for item in items:
        batch.append(item)
        total += size(item)
        if total >= _BATCH_CHARS or len(batch) == _BATCH_ROWS:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch


def _pieces(row: Row, columns: Columns) -> Iterator[_Piece]:
    """Cuts a document before spaces. Tokens start there, so cutting does not change them."""
    is_file, chunks = row.values is None, row.chunks
    if not is_file:
        name = columns.renames.get("text", "text")
        value = columns.select(row)["text"]
        text = "" if is_null(value) else text_of(value, f"{row.place}: column {name!r}")
        chunks = (text[at : at + _PIECE_CHARS] for at in range(0, len(text), _PIECE_CHARS))
    rest, first = "", True
    for chunk in chunks:
        rest = (rest + chunk).lstrip("\n") if is_file and first else rest + chunk
        while len(rest) > 3 * _PIECE_CHARS:
            space = _BETWEEN_WORDS.search(rest, _PIECE_CHARS, 2 * _PIECE_CHARS)
            cut = space.start() if space else 2 * _PIECE_CHARS
            yield _Piece(rest[:cut], row.place, first, False)
            rest, first = rest[cut:], False
    yield _Piece(rest.rstrip() if is_file else rest, row.place, first, True)


def write_documents(
    inputs: Sequence[Input], tokenizer: Tokenizer, prefix: Path, advance: Advance
) -> Contents:
    """Writes pre-training data as a whole pair of token files."""
    with closing(TokenWriter(prefix, tokenizer.vocab_size)) as writer:
        contents = append_documents(inputs, tokenizer, writer, advance)
        contents.digest = writer.finish()
    return contents


def append_documents(
    inputs: Sequence[Input], tokenizer: Tokenizer, writer: TokenWriter, advance: Advance
) -> Contents:
    """Writes each document between the tokenizer's BOS and EOS."""
    contents, start_ids, before = Contents(), tokenizer.start_ids, writer.documents

    def encode_and_write(batch: list[_Piece]) -> None:
        encoded = tokenizer.encode_texts([piece.text for piece in batch])
        for piece, tokens in zip(batch, encoded, strict=True):
            if piece.first and piece.last and not piece.text.strip():
                contents.drop(EMPTY, piece.place)
                continue
            if piece.first and tokens[: len(start_ids)].tolist() != start_ids:
                tokens = np.concatenate([start_ids, tokens])
            if piece.last and tokens[-1:].tolist() != [tokenizer.eos_id]:
                tokens = np.concatenate([tokens, [tokenizer.eos_id]])
            contents.count_tokens(tokens, piece.place)
            writer.write(tokens)
            if piece.last:
                writer.end_document()

    rows = kept_rows(inputs, advance, contents)
    pieces = itertools.chain.from_iterable(itertools.starmap(_pieces, rows))
    with ThreadPoolExecutor(1) as pool:
        # The next batch is read while the tokenizer's threads work on this one.
        running = None
        for batch in in_batches(pieces, lambda piece: len(piece.text)):
            if running:
                running.result()
            running = pool.submit(encode_and_write, batch)
        if running:
            running.result()
    contents.rows, contents.chain = writer.documents - before, writer.chain
    return contents


def _rendered_chats(
    rows: Iterable[tuple[Row, Columns]], tokenizer: Tokenizer
) -> Iterator[tuple[str, list[RenderedChat]]]:
    """Yields each row's place and its chats. A row with no answer to train on has no chats."""
    for row, columns in rows:
        sides = conversations(row, columns)
        try:
            yield row.place, [RenderedChat(side, tokenizer) for side in sides]
        except DataError as error:
            raise DataError(f"{row.place}: {error}") from None


def _encode_examples(
    batch: list[tuple[str, list[RenderedChat]]], tokenizer: Tokenizer, seq_len: int
) -> Iterator[tuple[str, str | list[tuple[np.ndarray, np.ndarray]], list[str]]]:
    """Yields each row's place, its (tokens, mask) pairs or why it is dropped, and its warnings."""
    limit = seq_len * MAX_CHARS_PER_TOKEN
    texts = [
        text_of(side.text, f"{place}: the row") if len(side.text) <= limit else ""
        for place, sides in batch
        for side in sides
    ]
    encodings = iter(tokenizer.backend.encode_batch(texts, add_special_tokens=False))
    for place, sides in batch:
        documents = []
        for side, encoding in [(side, next(encodings)) for side in sides]:
            ids = encoding.ids
            start = side.start_ids(ids)
            if not ids or len(start) + len(ids) > seq_len:
                break
            try:
                mask = side.targets(encoding, len(start))
            except DataError as error:
                raise DataError(f"{place}: {error}") from None
            mask[0] = False  # The first token has no context to be predicted from.
            documents.append((np.array(start + ids, np.int32), mask))
        if len(documents) < len(sides):
            yield place, TOO_LONG, []
        elif not sides or not all(np.count_nonzero(mask) for _, mask in documents):
            yield place, NO_ANSWER, []
        else:
            warnings = [reason for side in sides for reason in side.warnings]
            if len(sides) > 1 and sides[0].text == sides[1].text:
                warnings.append(SAME_SIDES)
            yield place, documents, warnings


def write_examples(
    inputs: Sequence[Input], tokenizer: Tokenizer, seq_len: int, prefix: Path, advance: Advance
) -> Contents:
    """Writes fine-tuning data: one document for each row, or two for DPO.

    `.mask` has a byte for each token, 1 for a target; `.counts` has each row's targets as int32.
    """
    contents, mask_digest = Contents(), hashlib.sha256()
    rows = _rendered_chats(kept_rows(inputs, advance, contents), tokenizer)
    with (
        closing(TokenWriter(prefix, tokenizer.vocab_size)) as writer,
        open(f"{prefix}.mask", "wb") as masks,
        open(f"{prefix}.counts", "wb") as counts,
    ):
        for batch in in_batches(rows, lambda row: sum(len(side.text) for side in row[1])):
            for place, documents, warnings in _encode_examples(batch, tokenizer, seq_len):
                if isinstance(documents, str):
                    contents.drop(documents, place)
                    continue
                for reason in dict.fromkeys(warnings):
                    contents.warn(reason, place)
                for tokens, mask in documents:
                    contents.count_tokens(tokens, place)
                    writer.write(tokens)
                    writer.document_hash.update(mask.data)
                    writer.end_document()
                    masks.write(mask.data)
                    mask_digest.update(mask.data)
                targets = sum(int(np.count_nonzero(mask)) for _, mask in documents)
                counts.write(struct.pack("<i", targets))
                contents.rows += 1
                contents.targets += targets
        contents.digest = digest_of([writer.finish(), mask_digest.hexdigest()])
        contents.chain = writer.chain
        sync_and_close(masks)
        sync_and_close(counts)
    return contents
