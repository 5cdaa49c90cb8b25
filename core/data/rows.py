"""Streams the rows of a data file, each with its file and line for error messages.

JSON and CSV go through the standard library, because the type inference in pyarrow and `datasets`
turns the text "2020-01-01" into a date, shifts the columns of a CSV file whose rows have a stray
comma, and knows no line numbers.
"""

import csv
import io
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from yafsdp.data.errors import DataError
from yafsdp.data.files import COMPRESSIONS, KINDS, kind_of, some

REPEATED_HEADER = "that repeat the header"
EMPTY_CELLS = "with only empty cells"

MAX_ROW_CHARS = 2**27
_CHUNK_CHARS = 2**16
_HEADER_SEARCH_LINES = 20
_LFS_POINTER = re.compile(r"version https://git-lfs\S+\noid sha256:")
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")  # files that were joined by `cat` have inner BOMs


@dataclass(frozen=True)
class Row:
    """A text file is one row, whose `values` are None and whose `chunks` are read lazily.

    `dropped` is the reason why a line of a table holds no data, so that it can be counted.
    """

    place: str
    values: Mapping[str, Any] | None
    chunks: Iterable[str] = ()
    dropped: str = ""


def read_rows(
    path: Path,
    is_header: Callable[[list[str]], bool],
    advance: Callable[[float], None] = lambda count: None,
) -> Iterator[Row]:
    """`is_header` tells a table's header from titles; `advance` counts the file's bytes."""
    kind = kind_of(path)
    try:
        if kind in ("parquet", "arrow"):
            from yafsdp.data.tables import table_rows

            yield from itertools.starmap(Row, table_rows(path, kind, advance))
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
    if _LFS_POINTER.match(first):
        raise DataError(f"{text.path} is a Git LFS pointer; fetch the file with `git lfs pull`")
    # Both are valid UTF-8. A quarter of their first characters are NUL, unlike those of any text.
    if 4 * first.count("\0", 0, 512) > len(first[:512]):
        raise DataError(f"{text.path} looks like a tar archive or UTF-16; it must be UTF-8 text")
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


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def _names_separator(line: str) -> bool:
    """Whether this is Excel's first line, such as `sep=;`."""
    return len(line) <= 6 and line.lower().startswith("sep=")


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _starts_table(lines: list[str], index: int, separator: str, separators: str) -> bool:
    """Whether the lines above this one are titles, rather than earlier lines of the same table."""
    header = _cells(lines[index], separator)

    def is_row(line: str) -> bool:
        cells = _cells(line, separator)
        if len(cells) >= len(header) and _filled(cells) >= min(2, _filled(header)):
            return True
        splits = [(_cells(line, s), _cells(lines[index], s)) for s in separators if s != separator]
        return any(len(above) == len(own) and _filled(above) > 1 for above, own in splits)

    rows = [n for n in range(index) if is_row(lines[n]) and not _names_separator(lines[n])]
    if len(rows) != 1:
        return not rows
    # One such line is still a title if a blank line sets it apart, as none does in the table.
    blank = [not _filled(_cells(line, separator)) for line in lines]
    has_number = any(cell.strip().isdecimal() for cell in header)
    return (
        any(blank[rows[0] : index]) and blank[index + 1 : index + 2] == [False] and not has_number
    )


def _find_header(
    text: _TextReader, is_header: Callable[[list[str]], bool]
) -> tuple[list[str], int, str]:
    """Returns the file's first lines, the header's index in them, and the separator."""
    csv.field_size_limit(MAX_ROW_CHARS)
    lines = list(itertools.islice(iter(text.readline, ""), _HEADER_SEARCH_LINES))
    separators = "\t,;|" if ".tsv" in text.path.name.lower() else ",\t;|"
    splits = [
        (index, separator, _cells(line, separator))
        for index, line in enumerate(lines)
        for separator in separators
        if line.strip() and not _names_separator(line)
    ]
    for index, separator, cells in splits:
        if is_header(cells) and _starts_table(lines, index, separator, separators):
            return lines, index, separator
    # No header has our columns. Use the first line, so that the error can list the columns it has.
    index, separator, _ = max(splits[:4], key=lambda split: len(split[2]), default=(0, ",", []))
    return lines, index, separator


def title_notes(files: Iterable[tuple[Path, Callable[[list[str]], bool]]]) -> list[str]:
    """Tells of the lines that `read_rows` leaves out above the headers of CSV files."""
    places = []
    for path, is_header in files:
        if kind_of(path) == "csv":
            with path.open("rb") as file:
                text = _TextReader(path, file, lambda count: None)
                lines, index, _ = _find_header(text, is_header)
            if any(line.strip() and not _names_separator(line) for line in lines[:index]):
                places.append(text.place(index + 1))
    return [f"note: not read: the titles above the header at {some(places)}"] if places else []


def _as_header(cells: list[str], header: list[str]) -> list[str] | None:
    """Recognizes a joined file's header, which may have a BOM and another order of columns."""
    if cells and cells[0].startswith("\ufeff"):
        cells = [cells[0][1:].strip('"'), *cells[1:]]
    return cells if cells and cells[0] in header and sorted(cells) == sorted(header) else None


def _csv_rows(text: _TextReader, is_header: Callable[[list[str]], bool]) -> Iterator[Row]:
    head, skipped, separator = _find_header(text, is_header)
    reader = csv.reader(
        itertools.chain(head[skipped:], iter(text.readline, "")),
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
        if not any(cell.strip() for cell in cells):
            if header and (len(cells) > 1 or cells == [""]):  # Anything else is a blank line.
                yield Row(place, None, dropped=EMPTY_CELLS)
        elif repeated := _as_header(cells, header):
            header = repeated
            yield Row(place, None, dropped=REPEATED_HEADER)
        elif not header:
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
