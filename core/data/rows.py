"""Streams the rows of a data file, each with its file and line for error messages.

`datasets` reads Parquet and Arrow. JSON and CSV go through the standard library, because the
type inference in `datasets` turns the text "2020-01-01" into a date, shifts the columns of a CSV
file whose rows have a stray comma, and knows no line numbers.
"""

import csv
import glob
import io
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from yafsdp.data.errors import DataError
from yafsdp.data.files import COMPRESSIONS, KINDS, kind_of

MAX_ROW_CHARS = 2**27
_CHUNK_CHARS = 2**16
_HEADER_SEARCH_LINES = 20
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")  # files that were joined by `cat` have inner BOMs


@dataclass(frozen=True)
class Row:
    """A text file is one row, whose `values` are None and whose `chunks` are read lazily."""

    place: str
    values: dict[str, Any] | None
    chunks: Iterable[str] = ()


def read_rows(
    path: Path,
    is_header: Callable[[list[str]], bool],
    advance: Callable[[float], None] = lambda count: None,
) -> Iterator[Row]:
    """`is_header` tells a table's header from titles; `advance` counts the file's bytes."""
    kind = kind_of(path)
    try:
        if kind in ("parquet", "arrow"):
            yield from _table_rows(path, kind, advance)
            return
        with path.open("rb") as file:
            text = _TextReader(path, file, advance)
            if kind == "json":
                yield from _json_rows(text)
            elif kind == "csv":
                yield from _csv_rows(text, is_header)
            else:
                yield _text_row(text, named_text=kind == "text")
    except OSError as error:
        raise DataError(f"{path}: {error.strerror or error}") from None


class _TextReader:
    """Reads a file as text. It decompresses, drops the BOM and turns line ends into `\\n`."""

    def __init__(self, path: Path, file: BinaryIO, advance: Callable[[float], None]) -> None:
        self.path, self._file, self._advance = path, file, advance
        self._lines = self._bytes = 0
        stream = file
        if compression := COMPRESSIONS.get(path.suffix.lower()):
            import pyarrow

            stream = pyarrow.input_stream(file, compression=compression)
        # Bad bytes are let through, so that `_checked` can name their line.
        self._stream = io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape")

    def place(self, line: int) -> str:
        return f"{self.path}, line {line}"

    def read(self, count: int) -> str:
        return self._checked(self._stream.read, count)

    def readline(self) -> str:
        line = self._checked(self._stream.readline, MAX_ROW_CHARS)
        if len(line) == MAX_ROW_CHARS:
            raise _too_long(self.place(self._lines + 1))
        return line

    def _checked(self, read: Callable[[int], str], count: int) -> str:
        try:
            text = read(count)
            text.encode()
        except OSError as error:
            raise DataError(f"{self.path} is cut short or damaged: {error}") from None
        except UnicodeEncodeError as error:
            place = self.place(self._lines + 1 + text.count("\n", 0, error.start))
            advice = "save the file as UTF-8"
            if not kind_of(self.path):
                advice += f", or as one of {', '.join([*KINDS, *COMPRESSIONS])}"
            raise DataError(f"{place}: this is not UTF-8 text; {advice}") from None
        self._lines += text.count("\n")
        position = self._file.tell()
        self._advance(position - self._bytes)
        self._bytes = position
        return text


def _too_long(place: str) -> DataError:
    return DataError(f"{place}: a row may have up to {MAX_ROW_CHARS:,} characters; split it")


def _text_row(text: _TextReader, named_text: bool) -> Row:
    chunks = iter(lambda: text.read(_CHUNK_CHARS), "")
    first = next(chunks, "")
    if not named_text and _JSON_START.match(first):
        raise DataError(
            f"{text.path} looks like JSON, but a file of this name is read as plain text; "
            "end its name in .jsonl or in .txt"
        )
    return Row(str(text.path), None, itertools.chain([first], chunks))


def _json_rows(text: _TextReader) -> Iterator[Row]:
    """Streams JSON objects, which may follow one another or stand in one array."""
    decode = json.JSONDecoder().raw_decode
    buffer, at, line, in_array, in_lines = "", 0, 1, False, False
    while True:
        gap = _BETWEEN_ROWS.match(buffer, at)
        assert gap
        line, at = line + gap.group().count("\n"), gap.end()
        if at == len(buffer):
            buffer, at = text.read(_CHUNK_CHARS), 0
            if buffer:
                continue
            if in_array:
                raise DataError(f"{text.place(line)}: the file ends inside its JSON array")
            return
        if buffer[at] == "[]"[in_array] and not in_lines:
            at, in_array = at + 1, not in_array
            continue
        if buffer[at] != "{":
            found = buffer[at : at + 40].partition("\n")[0]
            raise DataError(f"{text.place(line)}: a row must be a JSON object, not {found!r}")
        try:
            values, end = decode(buffer, at)
        except json.JSONDecodeError as error:
            # No JSON token spans lines, so more text can only fix an error on the last line.
            size = len(buffer) - at
            if buffer.find("\n", error.pos) < 0 and (more := text.read(max(size, _CHUNK_CHARS))):
                if size >= MAX_ROW_CHARS:
                    raise _too_long(text.place(line)) from None
                buffer, at = buffer[at:] + more, 0
                continue
            near = buffer[max(at, error.pos - 30) : error.pos + 10]
            raise DataError(
                f"{text.place(line)}: the row is not valid JSON: "
                f"{error.msg.removesuffix(' at')} near {near!r}"
            ) from None
        except (RecursionError, ValueError):
            raise DataError(
                f"{text.place(line)}: the row is nested too deeply, or has too long a number"
            ) from None
        yield Row(text.place(line), values)
        line, at, in_lines = line + buffer.count("\n", at, end), end, not in_array


def _find_header(
    lines: list[str], separators: str, is_header: Callable[[list[str]], bool]
) -> tuple[int, str]:
    """Returns the header's line index, and the first separator that yields our columns."""
    splits = [
        (index, separator, next(csv.reader([line], delimiter=separator, skipinitialspace=True)))
        for index, line in enumerate(lines)
        for separator in separators
        if line.strip()
    ]
    for index, separator, cells in splits:
        if is_header(cells):
            return index, separator
    # No line has our columns. Use the first, so that the error can list the columns it has.
    index, separator, _ = max(splits[:4], key=lambda split: len(split[2]), default=(0, ",", []))
    return index, separator


def _csv_rows(text: _TextReader, is_header: Callable[[list[str]], bool]) -> Iterator[Row]:
    csv.field_size_limit(MAX_ROW_CHARS)
    lines = iter(text.readline, "")
    head = list(itertools.islice(lines, _HEADER_SEARCH_LINES))
    separators = "\t,;|" if ".tsv" in text.path.name.lower() else ",\t;|"
    skipped, separator = _find_header(head, separators, is_header)
    reader = csv.reader(
        itertools.chain(head[skipped:], lines),
        delimiter=separator,
        strict=True,
        # A leading space belongs to the cell, unless the header has one after a separator.
        skipinitialspace=bool(head) and f"{separator} " in head[skipped],
    )
    header: list[str] = []
    while True:
        place = text.place(skipped + reader.line_num + 1)
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise DataError(
                f"{place}: the row is not valid CSV ({error}); check its quotes"
            ) from None
        if cells is None:
            return
        if cells == header or not any(cell.strip() for cell in cells):
            continue
        if not header:
            header = cells
            names = [name for name in header if name]
            if len(set(names)) < len(names):
                raise DataError(f"{place}: two columns have one name: {', '.join(names):.300}")
        elif not header[-1] and any(cells[len(names) :]) and all(header[: len(names)]):
            raise DataError(f"{place}: the row has a cell in a column with no name")
        elif any(header[len(cells) :]) or any(cells[len(header) :]):
            raise DataError(
                f"{place}: the row has {len(cells)} cells, and the header {len(header)} "
                f"({', '.join(header):.300}); a cell that holds {separator!r} needs quotes"
            )
        else:
            yield Row(place, dict(zip(header, cells, strict=False)))


def _table_rows(path: Path, kind: str, advance: Callable[[float], None]) -> Iterator[Row]:
    import datasets

    verbosity = datasets.logging.get_verbosity()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)  # it logs each error that it raises
    size, number = path.stat().st_size, 0
    try:
        if kind == "parquet":
            import pyarrow.parquet

            # Unlike load_dataset, these two never go to the network.
            table = datasets.IterableDataset.from_parquet(glob.escape(str(path.absolute())))
            count = pyarrow.parquet.read_metadata(path).num_rows
        else:
            table = datasets.Dataset.from_file(str(path))
            count = len(table)
        for number, values in enumerate(table, 1):
            advance(size / count)
            yield Row(f"{path}, row {number}", values)
    except Exception as error:  # Arrow and datasets raise many types for a damaged file
        reason = str(error).partition("\n")[0]
        raise DataError(f"{path}, row {number + 1}: not readable as {kind}: {reason}") from None
    finally:
        datasets.logging.set_verbosity(verbosity)
