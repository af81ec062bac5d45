"""CSV and its relatives, as spreadsheets, R and people write them."""

from __future__ import annotations

import csv
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from edgefuse.data.cells import shows_decimal_comma
from edgefuse.data.dataset import CellError, Column, NumberFormat, Table, listed, shown
from edgefuse.data.fields import Field, Fields, order_parts
from edgefuse.data.lines import Chunk, decode, is_json
from edgefuse.errors import DataError
from edgefuse.limits import MAX_LINE_BYTES

HEADER_LINES = 100  # how far down a header may be
MAX_COLUMNS = 1 << 20

# The first wins a tie, so that a lone column may hold decimal commas.
_SEPARATORS = ";,\t| "
# Stands in for an empty cell: it parses as NaN, and nobody types it.
_GAP = "+nAn"


@dataclass
class Header:
    """The line that names the columns."""

    index: int  # among the lines searched
    line: bytes
    separator: str
    names: list[str]


def find_header(lines: list[bytes], fields: Fields) -> Header | None:
    """Return the line, and the separator, under which the most expected columns appear."""
    best, best_score = None, (0, 0.0)
    for index, line in enumerate(lines[:HEADER_LINES]):
        if is_json(line.lstrip(b"[")):  # its keys would pass for headings
            break
        for separator, names in _splits(line):
            found = [match[0].name for name in set(names) if (match := fields.find(name))]
            score = (len(found), len(found) / len(names))
            is_prose = separator == " " and score[1] <= 0.5 and b'"' not in line
            if score > best_score and not is_prose and not set(found).isdisjoint(fields.needed):
                best, best_score = Header(index, line, separator, names), score
        if best and best.index < index and best_score[1] > 0.5:
            break
    return best


def no_header(source: str, chunk: Chunk, fields: Fields) -> DataError:
    """Return the error that says why none of the lines is a header."""
    widest: list[str] = []
    for number, line in enumerate(chunk.lines[:HEADER_LINES], chunk.first):
        try:
            decode(line)
        except CellError as error:
            return DataError(f"{source}, line {number}: {error}")
        splits = [names for separator, names in _splits(line) if separator != " "]
        widest = max([widest, *splits], key=lambda names: sum(map(bool, names)))
    try:
        fields.check_names(source, widest)
    except DataError as error:
        return error
    return fields.nothing_found(source, widest)


def _splits(line: bytes) -> Iterator[tuple[str, list[str]]]:
    for separator in _SEPARATORS:
        if separator == ";" or separator.encode() in line:
            with suppress(CellError, csv.Error):
                text = decode(line).removeprefix("#").strip(" ")  # np.savetxt writes "# a,b"
                if text and text.count(separator) < MAX_COLUMNS:
                    (names,) = csv.reader([text], delimiter=separator, skipinitialspace=True)
                    yield separator, [name.strip() for name in names]


@dataclass
class _Group:
    """The columns that hold one field, in the order of its vector."""

    field: Field
    name: str
    indexes: list[int]
    is_vector: bool

    @property
    def holds_numbers(self) -> bool:
        return self.field.is_numeric or self.field.role == "quality"


class Delimited:
    """Makes tables of the lines below one header."""

    def __init__(self, source: str, header: Header, fields: Fields, folder: Path | None) -> None:
        self.source, self.header, self.folder = source, header, folder
        self.separator, self.names = header.separator, header.names
        self.habits = NumberFormat()
        self.has_row_names: bool | None = None
        self.groups = list(self._groups(fields))
        # Separators after the last name are optional on every line.
        self.width = max(index for index, name in enumerate(self.names) if name) + 1

    def _groups(self, fields: Fields) -> Iterator[_Group]:
        index = {name: index for index, name in enumerate(self.names)}
        for name, matches in fields.match(self.names).items():
            field, columns = fields.by_name[name], [column for column, _ in matches]
            parts = [part for _, part in matches if part is not None]
            with self._table({}, []).blame(name):
                if len(set(columns)) < len(columns) or len(parts) < len(matches) > 1:
                    raise CellError(f"it is given twice, in {listed(columns)}. Remove one.")
                order = order_parts(field, parts) if parts else [0]
            indexes = [index[columns[place]] for place in order]
            yield _Group(field, name if parts else columns[0], indexes, bool(parts))

    def table(self, chunk: Chunk, more: Iterator[Chunk]) -> Table:
        """Read a chunk, and further ones from `more` if it ends inside a quoted cell."""
        if self.has_row_names is None:
            self._look_for_row_names(chunk)
        if not self.habits.decimal_comma:
            with suppress(ValueError):
                return self._read_plain(chunk)
        return self._read_any(chunk, more)

    def _look_for_row_names(self, chunk: Chunk) -> None:
        """R starts each row with a name that the header does not list."""
        line = next((line for line in chunk.lines if line.strip(b' \t,;"')), None)
        if line is not None:
            row = dict(_splits(line)).get(self.separator, [])
            is_longer = len(row) == len(self.names) + 1 and bool(row[-1])
            # A decimal comma between commas also makes a row longer, but R quotes its names.
            self.has_row_names = is_longer and (self.separator != "," or line.startswith(b'"'))

    def _read_plain(self, chunk: Chunk) -> Table:
        """Read tidy lines at C speed, or raise ValueError; `_read_any` would give the same."""
        separator, skip = self.separator.encode(), bool(self.has_row_names)
        blank, header = b' \t"' + separator, self.header.line
        kept = [i for i, line in enumerate(chunk.lines) if line.strip(blank) and line != header]
        lines = chunk.lines if len(kept) == len(chunk.lines) else [chunk.lines[i] for i in kept]
        data = b"\n".join([b"", *lines, b""])
        n_columns, is_quoted = len(self.names) + skip, b'"' in data
        if (
            not lines
            or separator == b" "
            or max(map(len, chunk.lines)) > MAX_LINE_BYTES
            or data.count(separator) != len(lines) * (n_columns - 1)
            or (is_quoted and (b' "' in data or data.count(b'"') % 2))
        ):
            raise ValueError
        codes = np.frombuffer(data, np.uint8)
        is_edge = (codes == separator[0]) | (codes == ord("\n"))
        if has_gaps := bool((is_edge[1:] & is_edge[:-1]).any()):
            for left, right in [(separator, separator)] * 2 + [
                (b"\n", separator),
                (separator, b"\n"),
            ]:
                data = data.replace(left + right, left + _GAP.encode() + right)
            lines = data.split(b"\n")[1:-1]
        # Asking for the last column proves that no row is short, and so that none is long.
        used = [index + skip for group in self.groups for index in group.indexes] + [n_columns - 1]
        kinds = [
            ("f8", (len(group.indexes),))
            if group.is_vector
            else ("f8" if group.holds_numbers and group.field.role != "input" else "O",)
            for group in self.groups
        ]
        records = np.loadtxt(
            lines,
            np.dtype([(f"f{i}", *kind) for i, kind in enumerate([*kinds, ("U1",)])]),
            comments=None,
            delimiter=self.separator,
            usecols=used,
            ndmin=1,
            encoding="utf-8",
            quotechar='"',
        )
        if len(records) != len(lines):
            raise ValueError
        columns: dict[str, Column] = {}
        for i, group in enumerate(self.groups):
            values = records[f"f{i}"]
            if values.dtype == object and has_gaps:
                values[values == _GAP] = ""
            columns[group.name] = values.tolist() if values.dtype == object else values.copy()
        return self._table(columns, np.array(kept) + chunk.first)

    def _read_any(self, chunk: Chunk, more: Iterator[Chunk]) -> Table:
        rows, numbers, spans_lines = self._rows(chunk, more)
        columns: dict[str, Column] = {}
        cells = [[row[index] for row in rows for index in group.indexes] for group in self.groups]
        self.habits.decimal_comma = self.habits.decimal_comma or any(
            shows_decimal_comma(texts)
            for group, texts in zip(self.groups, cells, strict=True)
            if group.holds_numbers or group.field.name == "time"
        )
        for group, texts in zip(self.groups, cells, strict=True):
            width = len(group.indexes)
            if group.holds_numbers and (values := self._numbers(texts)) is not None:
                columns[group.name] = values.reshape(-1, width) if group.is_vector else values
            else:  # left as text under the file's own headings, for an error to name
                for place, index in enumerate(group.indexes):
                    columns[self.names[index]] = texts[place::width]
        return replace(self._table(columns, numbers), spans_lines=spans_lines)

    def _numbers(self, texts: list[str]) -> np.ndarray | None:
        n_cells = len(texts)
        if self.habits.decimal_comma:
            if "." in (joined := "\n".join(texts)):
                return None
            texts = joined.replace(",", ".").split("\n")
        with suppress(ValueError):
            if len(texts) == n_cells:
                return np.fromiter(map(float, [text or "nan" for text in texts]), float, n_cells)
        return None

    def _rows(self, chunk: Chunk, more: Iterator[Chunk]) -> tuple[list[list[str]], list[int], bool]:
        """Return the rows, the line that each starts on, and whether any takes several."""
        n_lines = len(chunk.lines)

        def texts() -> Iterator[str]:
            nonlocal n_lines
            lines = chunk.lines
            while lines:
                for line in lines:
                    yield decode(line).strip(" ") + "\n"
                lines = next(more, Chunk(0, [])).lines
                n_lines += len(lines)

        reader = csv.reader(texts(), delimiter=self.separator, skipinitialspace=True, strict=True)
        rows, numbers, n_records = [], [], 0
        try:
            while reader.line_num < n_lines:
                n_records += 1
                number = chunk.first + reader.line_num
                if (row := self._check_row(next(reader))) is not None:
                    rows.append(row)
                    numbers.append(number)
        except CellError as error:
            raise DataError(f"{self.source}, line {number}: {error}") from None
        except csv.Error as error:
            raise DataError(
                f"{self.source}, line {number}: a quotation mark is not closed, or a cell is "
                f"too long ({error}). Mend the line."
            ) from None
        return rows, numbers, n_records < n_lines

    def _check_row(self, row: list[str]) -> list[str] | None:
        """Return a row's cells, or None for an empty row or a repeat of the header."""
        if not "".join(row).strip() or row == self.names:
            return None
        if self.has_row_names:
            row = row[1:]
        if len(row) < self.width or "".join(row[len(self.names) :]).strip():
            hint = "Keep the separators of empty cells, and remove notes from among the rows."
            if len(row) > self.width:
                hint = f"Put quotation marks around any cell that holds {self.separator!r}."
            raise CellError(
                f"{shown(self.separator.join(row))} has {len(row)} cells, "
                f"but the header has {self.width}. {hint}"
            )
        return row

    def _table(self, columns: dict[str, Column], numbers: np.ndarray | list[int]) -> Table:
        lines = np.asarray(numbers, np.int64)
        return Table(self.source, self.names, columns, len(lines), self.folder, lines, self.habits)
