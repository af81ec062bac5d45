"""Rows of data: a `SourceTable` as a file holds them, and a `Dataset` as edgefuse takes them."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from edgefuse.config.values import CellError, Column, shown
from edgefuse.errors import DataError


@dataclass
class Dataset:
    """Readings by row, with whatever is known about each row."""

    source: str  # a file name, or "the given data"
    n_rows: int
    columns: dict[str, np.ndarray]  # readings, checks and qualities, as the config spells them
    # int64 index into the config's classes, -1 for none; multi-label, float32 (rows, classes)
    labels: np.ndarray | None = None
    group: np.ndarray | None = None  # text, "" where empty; so are site, task and ref
    site: np.ndarray | None = None
    task: np.ndarray | None = None
    time: np.ndarray | None = None  # float64 seconds, NaN where empty
    positions: np.ndarray | None = None  # each row's number or line, from 1, or its file
    unit: str = "row"  # what `positions` counts
    ref: np.ndarray | None = None

    def take(self, rows: Any) -> Dataset:
        """Return the rows picked by a slice, a mask or indexes; they keep their `positions`."""
        rows = rows if np.size(rows) else slice(0)  # an empty list is no array of indexes
        if self.positions is None:
            self.positions = np.arange(1, self.n_rows + 1)
        picked: dict[str, Any] = {
            name: values[rows]
            for name in ("labels", "group", "site", "task", "ref", "time", "positions")
            if (values := getattr(self, name)) is not None
        }
        columns = {name: column[rows] for name, column in self.columns.items()}
        return replace(self, n_rows=len(picked["positions"]), columns=columns, **picked)

    def rows(self, checks: Collection[str]) -> list[dict[str, Any]]:
        """Return each row as `runtime.decide` takes it. `checks` names the boolean columns."""
        extras = {name: getattr(self, name) for name in ("group", "site", "task", "ref", "time")}
        rows: list[dict[str, Any]] = [{} for _ in range(self.n_rows)]
        for name, column in (extras | self.columns).items():
            if column is None:
                continue
            if column.dtype == object:
                present = np.array([cell is not None for cell in column])
            elif column.dtype.kind == "U":
                present = column != ""
            else:
                present = ~np.isnan(column).reshape(len(column), -1).all(axis=1)
            if name in checks:
                column = column == 1
            values = column.tolist() if column.ndim == 1 else column
            for row, value, is_present in zip(rows, values, present.tolist(), strict=True):
                if is_present:
                    row[name] = value
        return rows

    def where(self, row: int) -> str:
        """Name a row for a message, as in "fit.csv, line 12"."""
        return _where(self, row)


@dataclass
class Conventions:
    """How one source writes its values, as far as its rows have shown."""

    folder: Path | None = None  # where files named in cells are; None forbids them
    decimal_comma: bool = False
    day_first: bool | None = None


@dataclass
class SourceTable:
    """Columns of equal length, under the names and in the types that their source gave them."""

    source: str
    names: list[str]  # every column's, including those left unread
    columns: dict[str, Column]
    n_rows: int
    conventions: Conventions
    positions: np.ndarray | None = None  # each row's line or file; None counts rows from 1
    unit: str = "row"  # what `positions` holds

    @contextmanager
    def locating_errors(self, column: str) -> Iterator[None]:
        """Give a `CellError` its file, row and column."""
        try:
            yield
        except CellError as error:
            row = 0 if self.n_rows == 1 else error.row
            where = self.source if row is None else _where(self, row)
            raise DataError(f"{where}, column {shown(column)}: {error}") from None


def _where(rows: Dataset | SourceTable, row: int) -> str:
    position = row + 1 if rows.positions is None else rows.positions[row]
    return f"{rows.source}, {rows.unit} {position}"


def listed(names: Any, most: int = 20) -> str:
    """Quote the first few of a user's names for a message."""
    names = list(names)
    return ", ".join(map(shown, names[:most])) + (", ..." if len(names) > most else "") or "none"
