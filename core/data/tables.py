"""Streams the rows of Parquet and Arrow files, with the values that JSON rows would have."""

import functools
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow
import pyarrow.parquet

from yafsdp.data.errors import DataError

_BATCH_ROWS = 1024
_BATCH_BYTES = 2**22
_READ_BYTES = 2**20

Advance = Callable[[float], None]


class _Batch(NamedTuple):
    """Consecutive rows. `column` gives the Arrow array of one of `names`."""

    rows: int
    names: list[str]
    column: Callable[[str], Any]


def table_rows(path: Path, kind: str, advance: Advance) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Yields each row's place and values. `advance` counts the file's bytes."""
    done, read = 0, _parquet_batches if kind == "parquet" else _arrow_batches
    try:
        # The file stays open as long as a row may still ask for a column.
        for batch in read(pyarrow.OSFile(str(path)), advance):
            if len(set(batch.names)) < len(batch.names):
                raise DataError(f"{path}: two columns have one name: {', '.join(batch.names):.300}")
            columns = _Columns(batch, path, done)
            for index in range(batch.rows):
                yield columns.place(index), _Values(columns, index)
            done += batch.rows
    except DataError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise DataError(
            f"{path}, row {done + 1}: not readable as {kind}, so it may be cut short or of "
            f"another format: {_first_line(error)}"
        ) from None


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0][:300]


def _parquet_batches(file: Any, advance: Advance) -> Iterator[_Batch]:
    # With a buffer, a large row group is read a piece at a time.
    table = pyarrow.parquet.ParquetFile(
        file, buffer_size=_READ_BYTES, pre_buffer=False, page_checksum_verification=True
    )
    names = table.schema_arrow.names
    for index in range(table.num_row_groups):
        group = _RowGroup(table, index)
        for start in range(0, group.rows, group.batch_rows):
            rows = min(group.batch_rows, group.rows - start)
            advance(file.size() * rows / table.metadata.num_rows)
            yield _Batch(rows, names, functools.partial(group.column, start, rows))


class _RowGroup:
    """Streams each column of a Parquet row group by itself, and only once it is asked for."""

    def __init__(self, table: Any, index: int) -> None:
        self._table, self._index = table, index
        metadata = table.metadata.row_group(index)
        self.rows: int = metadata.num_rows
        fitting = _BATCH_BYTES * self.rows // max(metadata.total_byte_size, 1)
        self.batch_rows: int = min(max(fitting, 1), _BATCH_ROWS)
        self._streams: dict[str, tuple[Iterator[Any], int]] = {}  # each with its next row

    def column(self, start: int, rows: int, name: str) -> Any:
        stream, position = self._streams.get(name, (None, 0))
        if stream is None or position > start:
            stream = self._table.iter_batches(self.batch_rows, [self._index], [name], False)
            position = 0
        pieces = []
        while position < start + rows:
            array = next(stream).column(name)
            if position + len(array) > start:
                pieces.append(array.slice(max(start - position, 0)))
            position += len(array)
        self._streams[name] = stream, position
        return pyarrow.chunked_array(pieces).slice(0, rows)


def _record_batches(file: Any, advance: Advance) -> Iterator[Any]:
    """Reads Arrow's file format, which `to_feather` writes, or the stream format of `datasets`."""
    is_file_format = file.read(6) == b"ARROW1"
    file.seek(0)
    if is_file_format:
        reader = pyarrow.ipc.open_file(file)
        for index in range(reader.num_record_batches):
            advance(file.size() / reader.num_record_batches)
            yield reader.get_batch(index)
    else:
        position = 0
        for batch in pyarrow.ipc.open_stream(file):
            advance(file.tell() - position)
            position = file.tell()
            yield batch
        if file.tell() < file.size():
            raise ValueError("more bytes follow the end of its stream, as if files were joined")


def _arrow_batches(file: Any, advance: Advance) -> Iterator[_Batch]:
    for batch in _record_batches(file, advance):
        for start in range(0, len(batch), _BATCH_ROWS):
            piece = batch.slice(start, _BATCH_ROWS)
            yield _Batch(len(piece), piece.schema.names, piece.column)


def _converter(kind: Any) -> Callable[[Any], Any]:
    """Returns the function that turns a value of this Arrow type into what its writer had.

    A struct column has the fields of all its rows, and those that a row lacked are null.
    """
    convert: Callable[[Any], Any]
    if isinstance(kind, pyarrow.BaseExtensionType):
        if kind.extension_name != "arrow.json":
            return _converter(kind.storage_type)
        convert = json.loads
    elif pyarrow.types.is_dictionary(kind):
        return _converter(kind.value_type)
    elif pyarrow.types.is_struct(kind):
        fields = {field.name: _converter(field.type) for field in kind}

        def convert(value: Any) -> Any:
            return {name: fields[name](item) for name, item in value.items() if item is not None}
    elif pyarrow.types.is_map(kind):
        inner = _converter(kind.item_type)

        def convert(value: Any) -> Any:
            return {key: inner(item) for key, item in value}
    elif hasattr(kind, "value_type"):  # Each of Arrow's list types has one.
        inner = _converter(kind.value_type)

        def convert(value: Any) -> Any:
            return list(map(inner, value))
    else:
        return lambda value: value
    return lambda value: None if value is None else convert(value)


class _Columns(dict[str, list[Any]]):
    """A batch's columns as Python lists. Each is read on first use, so the others cost nothing."""

    def __init__(self, batch: _Batch, path: Path, rows_before: int) -> None:
        self._column, self.names = batch.column, dict.fromkeys(batch.names)
        self._path, self._rows_before = str(path), rows_before

    def place(self, index: int) -> str:
        return f"{self._path}, row {self._rows_before + index + 1}"

    def __missing__(self, name: str) -> list[Any]:
        values: list[Any] = []
        try:
            column = self._column(name)
            convert = _converter(column.type)
            try:
                column.validate(full=True)  # Converting a damaged Arrow file could crash.
                values = list(map(convert, column.to_pylist()))
            except (ValueError, OverflowError, RecursionError, TypeError):
                for index in range(len(column)):  # This finds the row that is at fault.
                    (cell := column.slice(index, 1)).validate(full=True)
                    values.append(convert(cell[0].as_py()))
        except Exception as error:  # Each Arrow type has its own errors.
            raise DataError(
                f"{self.place(len(values))}: column {name!r} is not readable: {_first_line(error)}"
            ) from None
        self[name] = values
        return values


class _Values(Mapping[str, Any]):
    """One row of a batch."""

    __slots__ = ("_columns", "_index")

    def __init__(self, columns: _Columns, index: int) -> None:
        self._columns, self._index = columns, index

    def __getitem__(self, name: str) -> Any:
        if name not in self._columns.names:
            raise KeyError(name)
        return self._columns[name][self._index]

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns.names)

    def __len__(self) -> int:
        return len(self._columns.names)
