"""One cell's value, however it was typed: a number, a truth value or a name."""

from __future__ import annotations

import math
import re
import struct
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np

from edgefuse.config import values
from edgefuse.data.dataset import CellError, Column, Conventions, shown

T = TypeVar("T")

# Arrays of text give every row the width of the longest, so one long cell would fill the memory.
MAX_NAME_CHARS = 256

_GAPS = dict.fromkeys((None, "", "NA"), math.nan)  # the usual ones
# 1,234 and 1.234 are about one or about a thousand, depending on the country.
_EITHER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([.,' \xa0\u202f\u2019])\d{3}(?:\1\d{3})*(?!\1)([.,]\d*)?")
_DECIMAL_COMMA = re.compile(
    r"^ *[-+\u2212]?(?![1-9]\d{0,2},\d{3} *$)[\d.\xa0\u202f]*(?:\d \d{3})?,\d+(?:[eE][-+]?\d+)? *$",
    re.MULTILINE,
)


def each(column: Column, read: Callable[[Any], T]) -> list[T]:
    """Read every cell, and give a failure its row."""
    done: list[T] = []
    try:
        for cell in column:
            done.append(read(cell))
    except CellError as error:
        error.row = len(done)
        raise
    return done


def factorise(column: Column) -> tuple[list[Any], list[int], np.ndarray]:
    """Return a column's distinct cells, the first row of each, and each row's index into them."""
    cells = single_values(column)
    cells = cells.tolist() if isinstance(cells, np.ndarray) else cells
    # True and 1.0 would share a key with 1, NaN equals nothing, and a list has no hash.
    keys = cells if set(map(type, cells)) <= {str, int, type(None)} else each(cells, name)
    code_of = {key: code for code, key in enumerate(dict.fromkeys(keys))}
    codes = np.fromiter(map(code_of.__getitem__, keys), np.intp, len(keys))
    first_rows = np.flatnonzero(np.diff(np.maximum.accumulate(codes), prepend=-1)).tolist()
    return [cells[row] for row in first_rows], first_rows, codes


def distinct(column: Column, read: Callable[[Any], Any], dtype: Any) -> np.ndarray:
    """Read a column of single values that repeat, each only once; shape (rows,)."""
    cells, first_rows, codes = factorise(column)
    try:
        return np.array(each(cells, read), dtype)[codes]
    except CellError as error:
        error.row = first_rows[error.row or 0]
        raise


def plain_numbers(cells: Column, conventions: Conventions) -> np.ndarray | None:
    """Read cells as `number` does but in one go, or return None if they need a closer look."""
    if isinstance(cells, np.ndarray):
        return cells if cells.dtype.kind in "biuf" else None
    n_cells = len(cells)
    with suppress(struct.error, OverflowError):  # unlike numpy, it refuses text and nested lists
        return np.frombuffer(bytearray(struct.pack(f"{n_cells}d", *cells)))
    with suppress(ValueError, TypeError, OverflowError):
        if conventions.decimal_comma:  # where a point is a thousands separator, which must fail
            cells = "\0".join(cells).replace(".", "?").replace(",", ".").split("\0")
        return np.array(list(map(_GAPS.get, cells, cells)), float).reshape(n_cells)
    return None


def single_values(column: Column) -> Column:
    """Check that an array holds one value a row, and flatten it."""
    if not isinstance(column, np.ndarray) or column.ndim == 1:
        return column
    if column.size != len(column):
        raise CellError(f"expected one value a row, but the array has shape {column.shape}.")
    return column.reshape(-1)


def is_empty(cell: Any) -> bool:
    """Say whether a cell is None or NaN."""
    return cell is None or (isinstance(cell, float | np.floating) and cell != cell)


def shows_decimal_comma(cells: list[str]) -> bool:
    """Say whether some cell can only be a number with a decimal comma."""
    text = "\n".join(cells)
    return "," in text and _DECIMAL_COMMA.search(text) is not None


def parse_number(text: str, conventions: Conventions) -> float | None:
    """Return the number that text spells, NaN if it marks a gap, or None if it is neither."""
    text = text.strip().replace("\u2212", "-")
    if ("." if conventions.decimal_comma else ",") in text and _EITHER.fullmatch(text):
        raise CellError(
            f"{shown(text)} could hold a decimal mark or a thousands separator. "
            "Save the file with decimal points and no thousands separators."
        )
    try:
        return float(text.replace(",", "."))
    except ValueError:
        if grouped := _GROUPED.fullmatch(text):
            return float(text.replace(grouped[1], "").replace(",", "."))
    return math.nan if text.lower() in values.NO_READING_WORDS else None


def number(cell: Any, conventions: Conventions) -> float:
    """Read a cell that must be one number, or empty for NaN."""
    try:
        value = parse_number(cell, conventions) if isinstance(cell, str) else cell
        if cell is None or isinstance(value, int | float | np.integer | np.floating | np.bool_):
            return math.nan if value is None else float(value)
    except OverflowError:
        pass
    raise CellError(f"{shown(cell)} is not a number. Leave the cell empty if it has no value.")


def truth(cell: Any) -> float:
    """Read a check as 1, 0, or NaN where it is empty."""
    if (value := values.truth(name(cell))) is None:
        raise CellError(f"{shown(cell)} is not true or false. Use true/false, yes/no or 1/0.")
    return value


def name(cell: Any) -> str:
    """Read a cell that names something, as text; "" where it is empty."""
    if is_empty(cell):
        return ""
    if isinstance(cell, bool | np.bool_):
        return "true" if cell else "false"
    if isinstance(cell, float | np.floating) and abs(float(cell)) < 2**53 and cell == int(cell):
        cell = int(cell)
    if isinstance(cell, list | tuple | dict | np.ndarray):
        raise CellError(f"expected one name, number or truth value, not {shown(cell)}.")
    try:
        text = cell.decode() if isinstance(cell, bytes) else str(cell)
        text.encode()  # JSON can spell half a character, which nothing could store or print
    except ValueError:
        raise CellError(f"{shown(cell)} is not UTF-8 text.") from None
    if len(text) > MAX_NAME_CHARS:
        raise CellError(f"{shown(text)} is longer than the limit of {MAX_NAME_CHARS} characters.")
    return "" if text in ("null", "NULL", "nan", "NaN") else text.strip()


def row_name(cell: Any) -> str:
    """Read a row's group, site or task."""
    return unicodedata.normalize("NFC", name(cell))
