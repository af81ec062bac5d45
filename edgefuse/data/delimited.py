"""CSV and its relatives, as spreadsheets, R and people write them."""

from __future__ import annotations

import csv
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from edgefuse.config.values import CellError, Column, shown
from edgefuse.data.cells import plain_numbers, shows_decimal_comma
from edgefuse.data.dataset import Conventions, SourceTable
from edgefuse.data.fields import Fields
from edgefuse.data.lines import LineChunk, checked_size, decode, is_json
from edgefuse.errors import DataError

HEADER_LINES = 100  # how far down a header may be
MAX_COLUMNS = 1 << 20

# The first wins a tie, so that a lone column may hold decimal commas.
_SEPARATORS = ";,\t| "
_NUMERIC_ROLES = ("output", "quality")  # roles whose cells can show a decimal comma
_UNCLOSED = "a quotation mark is not closed, or a cell is too long. Correct the line."


@dataclass
class Header:
    """The line that names the columns."""

    index: int  # among the lines searched
    line: bytes
    separator: str
    names: list[str]


def find_header(lines: list[bytes], fields: Fields) -> Header | None:
    """Return the line, and the separator, under which the most expected columns appear."""
    best = None
    best_score = (0, 0.0)  # how many columns are expected ones, and what share
    for index, line in enumerate(lines[:HEADER_LINES]):
        if is_json(line.lstrip(b"[")):  # its keys would pass for headings
            break
        for separator, names in _splits(line):
            found = [match.field.name for match in map(fields.find, set(names)) if match]
            score = (len(found), len(found) / len(names))
            is_prose = separator == " " and score[1] <= 0.5 and b'"' not in line
            if score > best_score and not is_prose and fields.are_useful(found):
                best = Header(index, line, separator, names)
                best_score = score
        if best and best.index < index and best_score[1] > 0.5:
            break
    return best


def refuse_headless(source: str, chunk: LineChunk, fields: Fields) -> None:
    """Raise the error that says why none of the lines is a header."""
    widest: list[str] = []
    for number, line in enumerate(chunk.lines[:HEADER_LINES], chunk.first):
        try:
            decode(line)
        except CellError as error:
            raise DataError(f"{source}, line {number}: {error}") from None
        splits = [names for separator, names in _splits(line) if separator != " "]
        widest = max([widest, *splits], key=lambda names: sum(map(bool, names)))
    fields.check_names(source, widest)


def _splits(line: bytes) -> Iterator[tuple[str, list[str]]]:
    for separator in _SEPARATORS:
        if separator == ";" or separator.encode() in line:
            with suppress(CellError, csv.Error):
                text = decode(line).removeprefix("#").strip(" ")  # np.savetxt writes "# a,b"
                if text and text.count(separator) < MAX_COLUMNS:
                    (names,) = csv.reader([text], delimiter=separator, skipinitialspace=True)
                    yield separator, [name.strip() for name in names]


class Delimited:
    """Makes tables of the lines below one header."""

    def __init__(self, source: str, header: Header, fields: Fields, conventions: Conventions):
        self.source = source
        self.header = header
        self.fields = fields
        self.conventions = conventions
        self._indexes = fields.arrange(source, header.names)
        self._has_row_names: bool | None = None

    def table(self, chunk: LineChunk, more: Iterator[LineChunk] | None) -> SourceTable:
        """Read a chunk. A quoted cell may go on into `more`; with None, a row is one line."""
        rows = self._rows(chunk, more)
        names = self.header.names
        cells = np.array(list(rows.values()), object).reshape(-1, len(names))
        for name, at in self._indexes.items():
            if name == "time" or np.ndim(at) or self.fields.by_name[name].role in _NUMERIC_ROLES:
                self.conventions.decimal_comma |= shows_decimal_comma(cells[:, at].ravel())
        columns = {name: self._column(cells[:, at]) for name, at in self._indexes.items()}
        positions = np.array(list(rows), int)
        return SourceTable(
            self.source, names, columns, len(rows), self.conventions, positions, "line"
        )

    def _column(self, cells: np.ndarray) -> Column:
        """Return a list of cells, or a vector's parts (rows, parts) as numbers if they are."""
        numbers = plain_numbers(list(cells.flat), self.conventions) if cells.ndim > 1 else None
        return cells.tolist() if numbers is None else numbers.reshape(cells.shape)

    def _rows(self, chunk: LineChunk, more: Iterator[LineChunk] | None) -> dict[int, list[str]]:
        """Return a cell for each heading, by the line on which the row starts."""
        lines = chunk.lines
        rows = {}

        def texts() -> Iterator[str]:
            for line in lines:
                is_header = line == self.header.line  # repeated, where files were joined
                yield "" if is_header else checked_size(decode(line)).strip(" ") + "\n"
                if reader.line_num > start:  # the reader is inside a quoted cell
                    if more is None:
                        return
                    if reader.line_num == len(lines):
                        lines.extend(next(more, LineChunk(0, [])).lines)

        reader = csv.reader(
            texts(), delimiter=self.header.separator, skipinitialspace=True, strict=True
        )
        try:
            while (start := reader.line_num) < len(lines):
                row = next(reader)
                if "".join(row).strip():
                    is_regular = len(row) == len(self.header.names) and self._has_row_names is False
                    rows[chunk.first + start] = (
                        row if is_regular else self._aligned(row, lines[start])
                    )
        except (CellError, csv.Error) as error:
            problem = _UNCLOSED if isinstance(error, csv.Error) else error
            raise DataError(f"{self.source}, line {chunk.first + start}: {problem}") from None
        return rows

    def _aligned(self, row: list[str], line: bytes) -> list[str]:
        """Drop the name that R starts a row with, and add or drop empty cells at its end."""
        separator = self.header.separator
        names = self.header.names
        if self._has_row_names is None:
            is_longer = len(row) == len(names) + 1 and bool(row[-1])
            # A decimal comma between commas also makes a row longer, but R quotes its names.
            self._has_row_names = is_longer and (separator != "," or line.startswith(b'"'))
        row = row[self._has_row_names :]
        if any(names[len(row) :]):
            hint = "Keep the separators of empty cells, and remove notes from among the rows."
        elif "".join(row[len(names) :]).strip():
            hint = f"Put quotation marks around any cell that holds {separator!r}."
        else:
            return (row + names[len(row) :])[: len(names)]
        raise CellError(
            f"{shown(decode(line))} has {len(row)} cells, but the header has {len(names)}. {hint}"
        )
