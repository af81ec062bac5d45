"""One cell's value, however it was typed: a number, a truth value or a name."""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from edgefuse.data.dataset import CellError, Column, NumberFormat, shown

T = TypeVar("T")

# Arrays of text give every row the width of the longest, so one long cell would fill the memory.
MAX_NAME_CHARS = 256

MISSING_WORDS = frozenset({"", "na", "n/a", "#n/a", "<na>", "nan", "null"})
TRUTH_WORDS = {
    **dict.fromkeys(("true", "yes", "on", "t", "y"), True),
    **dict.fromkeys(("false", "no", "off", "f", "n"), False),
}

# 1,234 and 1.234 are about one or about a thousand, depending on the country.
_EITHER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([.,' \xa0\u202f\u2019])\d{3}(?:\1\d{3})*(?!\1)([.,]\d*)?")
_DECIMAL_COMMA = re.compile(
    r"^ *[-+\u2212]?(?![1-9]\d{0,2},\d{3} *$)[\d.\xa0\u202f]*(?:\d \d{3})?,\d+(?:[eE][-+]?\d+)? *$",
    re.MULTILINE,
)


def each(column: Column, read: Callable[[Any], T]) -> list[T]:
    """Read every cell, and give a failure its row."""
    values: list[T] = []
    try:
        for cell in column:
            values.append(read(cell))
    except CellError as error:
        error.row = len(values)
        raise
    return values


def distinct(column: Column, read: Callable[[Any], Any], dtype: Any) -> np.ndarray:
    """Read a column of single values that repeat, each only once; shape (rows,)."""
    cells = single_values(column)
    cells = cells.tolist() if isinstance(cells, np.ndarray) else cells
    kinds = set(map(type, cells))
    if not kinds <= {str, int, type(None)}:  # True and 1.0 would share a key with 1
        return np.array(each(cells, read), dtype)
    codes = {cell: code for code, cell in enumerate(dict.fromkeys(cells))}
    try:
        values = each(list(codes), read)
    except CellError as error:
        error.row = cells.index(list(codes)[error.row or 0])
        raise
    return np.array(values, dtype)[np.fromiter(map(codes.__getitem__, cells), np.intp, len(cells))]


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


def parse_number(text: str, habits: NumberFormat) -> float | None:
    """Return the number that text spells, NaN if it marks a gap, or None if it is neither."""
    text = text.strip().replace("\u2212", "-")
    if ("." if habits.decimal_comma else ",") in text and _EITHER.fullmatch(text):
        raise CellError(
            f"{shown(text)} could hold a decimal mark or a thousands separator. "
            "Save the file with decimal points and no thousands separators."
        )
    try:
        return float(text.replace(",", "."))
    except ValueError:
        if grouped := _GROUPED.fullmatch(text):
            return float(text.replace(grouped[1], "").replace(",", "."))
    return math.nan if text.lower() in MISSING_WORDS or text == "None" else None


def number(cell: Any, habits: NumberFormat) -> float:
    """Read a cell that must be one number, or empty for NaN."""
    try:
        value = parse_number(cell, habits) if isinstance(cell, str) else cell
        if cell is None or isinstance(value, int | float | np.integer | np.floating | np.bool_):
            return math.nan if value is None else float(value)
    except OverflowError:
        pass
    raise CellError(f"{shown(cell)} is not a number. Leave the cell empty if it has no value.")


def truth(cell: Any) -> float:
    """Read a check as 1, 0, or NaN where it is empty."""
    word = name(cell).strip().lower()
    if word in MISSING_WORDS:
        return math.nan
    value = TRUTH_WORDS.get(word, parse_number(word, NumberFormat()))
    if value not in (0, 1):
        raise CellError(f"{shown(cell)} is not true or false. Use true/false, yes/no or 1/0.")
    return float(value)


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
    return "" if text in ("null", "NULL", "nan", "NaN") else text


def row_name(cell: Any) -> str:
    """Read a row's group, site or task."""
    return unicodedata.normalize("NFC", name(cell)).strip()
