"""Streams the rows of Parquet and Arrow files, with the values that JSON rows would have."""

import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from yafsdp.data.errors import DataError

_BATCH_ROWS = 1024
_BATCH_BYTES = 2**22
_READ_BYTES = 2**20

IsHeader = Callable[[list[str]], bool]


def table_rows(
    path: Path, kind: str, is_header: IsHeader, advance: Callable[[float], None]
) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Yields each row's place and values. `advance` counts the file's bytes."""
    done, read = 0, _parquet_batches if kind == "parquet" else _arrow_batches
    try:
        with pyarrow.OSFile(str(path)) as file:
            for batch in read(file, is_header, advance):
                if len(set(names := batch.schema.names)) < len(names):
                    raise DataError(f"{path}: two columns have one name: {', '.join(names):.300}")
                for start in range(0, len(batch), _BATCH_ROWS):
                    columns = _Columns(batch.slice(start, _BATCH_ROWS), path, done + start)
                    for index in range(len(columns.batch)):
                        yield columns.place(index), _Values(columns, index)
                done += len(batch)
    except DataError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise DataError(
            f"{path}, row {done + 1}: not readable as {kind}, so it may be cut short or of "
            f"another format: {_first_line(error)}"
        ) from None


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0][:300]


def _parquet_batches(
    file: Any, is_header: IsHeader, advance: Callable[[float], None]
) -> Iterator[Any]:
    # With these options, a large row group is read a piece at a time.
    table = pyarrow.parquet.ParquetFile(
        file, buffer_size=_READ_BYTES, pre_buffer=False, page_checksum_verification=True
    )
    # Images and audio stay on the disk, unless an error message has to list every column.
    names = [field.name for field in table.schema_arrow if not _has_bytes(field.type)]
    columns = names if len(names) < len(table.schema_arrow) and is_header(names) else None
    for index in range(table.num_row_groups):
        group = table.metadata.row_group(index)
        rows = _BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1)
        size = min(max(rows, 1), _BATCH_ROWS)
        for batch in table.iter_batches(size, [index], columns, use_threads=False):
            advance(file.size() * len(batch) / table.metadata.num_rows)
            yield batch


def _arrow_batches(
    file: Any, is_header: IsHeader, advance: Callable[[float], None]
) -> Iterator[Any]:
    """Reads the file format, which `to_feather` writes, or the stream format of `datasets`."""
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


def _has_bytes(kind: Any) -> bool:
    if pyarrow.types.is_binary(kind) or pyarrow.types.is_large_binary(kind):
        return True
    return any(_has_bytes(kind.field(index).type) for index in range(kind.num_fields))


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
    """A batch's columns as Python lists. Each is converted on first use, so others cost nothing."""

    def __init__(self, batch: Any, path: Path, rows_before: int) -> None:
        self.batch, self.names = batch, dict.fromkeys(batch.schema.names)
        self._path, self._rows_before = str(path), rows_before

    def place(self, index: int) -> str:
        return f"{self._path}, row {self._rows_before + index + 1}"

    def __missing__(self, name: str) -> list[Any]:
        column = self.batch.column(name)
        convert = _converter(column.type)
        values: list[Any] = []
        try:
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
