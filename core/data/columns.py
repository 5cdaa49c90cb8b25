"""Matches a row's columns, under the user's names, to one of its layout's sets of columns."""

from collections.abc import Iterable, Mapping
from typing import Any

from yafsdp.data.errors import DataError
from yafsdp.data.layouts import LAYOUTS, DataLayout
from yafsdp.data.rows import Row


class Columns:
    """`renames` maps our names to the file's. Letter case and outer spaces do not matter."""

    def __init__(self, layout: DataLayout, renames: Mapping[str, str]) -> None:
        ours = layout.column_names
        # One mapping may serve several objectives. But outside grpo, `answer` is a mistake.
        others = [other for other in LAYOUTS.values() if other is layout or not other.online]
        for name, theirs in renames.items():
            if not any(name in other.column_names for other in others):
                raise DataError(
                    f"data.columns: unknown key {name!r}; {layout.name} has {', '.join(ours)}. "
                    f"Our name comes first, as in {{{ours[0]}: {theirs}}}"
                )
        self._layout = layout
        self.renames = {name: renames[name] for name in ours if name in renames}
        # A file's column that a rename points to is no longer matched under its own name.
        self._theirs = {n: n for n in ours if n not in self.renames.values()} | self.renames
        # Data sets often carry several sets of columns at once, and the user means the one that
        # was renamed. The sets of a layout with sides differ only in whether there is a prompt.
        named = [names for names in layout.columns if self.renames.keys() & names]
        self._sets = named if named and not layout.sides else list(layout.columns)
        self._last_match: tuple[tuple[str, ...], dict[str, str]] = ((), {})

    def is_header(self, cells: list[str]) -> bool:
        found = self._match(cells)
        return any(all(name in found for name in names) for names in self._sets)

    def select(self, row: Row) -> dict[str, Any]:
        """Returns one set of the row's columns and the optional ones, under our names."""
        if row.values is None:
            raise DataError(
                f"{row.place} is read as plain text, which has no columns; {self._layout.name} "
                "needs a .jsonl, .json, .csv or .parquet file"
            )
        found = self._match(row.values)
        for ours, theirs in self.renames.items():
            if ours not in found:
                raise DataError(
                    f"{row.place}: no column {theirs!r}, which data.columns.{ours} names; "
                    f"found: {_listed(row.values)}"
                )
        values = {ours: row.values[theirs] for ours, theirs in found.items()}
        present = [names for names in self._sets if all(name in values for name in names)]
        if not present:
            raise self.missing(row)
        # In a table that mixes several sets of columns, a row's unused sets are null.
        names = next((x for x in present if all(values[n] is not None for n in x)), present[0])
        return {name: values.get(name) for name in (*names, *self._layout.optional_columns)}

    def renamed(self, row: Row) -> dict[str, Any]:
        """All of the row's columns under the file's names, and those that we know under ours."""
        values = row.values or {}
        return {**values, **{ours: values[key] for ours, key in self._match(values).items()}}

    def missing(self, row: Row) -> DataError:
        wanted = ", or ".join(" + ".join(names) for names in self._sets)
        found = (name + " (null)" * (value is None) for name, value in (row.values or {}).items())
        return DataError(
            f"{row.place}: a column is missing: {self._layout.name} rows need {wanted}; found: "
            f"{_listed(found)}. data.columns maps other names, as in {self._layout.rename_example}"
        )

    def _match(self, names: Iterable[str]) -> dict[str, str]:
        """Maps each of our names to the file's column for it, if the file has one."""
        keys = tuple(names)
        if keys != self._last_match[0]:
            loose = {key.strip().lower(): key for key in reversed(keys)}
            matches = {
                ours: theirs if theirs in keys else loose.get(theirs.strip().lower())
                for ours, theirs in self._theirs.items()
            }
            self._last_match = keys, {ours: key for ours, key in matches.items() if key is not None}
        return self._last_match[1]


def _listed(names: Iterable[str]) -> str:
    return f"{', '.join(names) or 'no columns':.300}"
