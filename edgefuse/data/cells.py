"""Numbers as files spell them, with decimal commas and thousands separators."""

from __future__ import annotations

import math
import re
from contextlib import suppress
from types import NoneType
from typing import Any

import numpy as np

from edgefuse.config.values import NO_READING_WORDS, CellError, Column, shown
from edgefuse.data.dataset import Conventions

_USUAL_MISSING = dict.fromkeys(("", "NA"), math.nan)
_PLAIN_TYPES = {str, int, float, NoneType, list, np.ndarray, np.float64}
# 1,234 and 1.234 are about one or about a thousand, depending on the country.
_AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([.,' \xa0\u202f\u2019])\d{3}(?:\1\d{3})*(?!\1)([.,]\d*)?")
_DECIMAL_COMMA = re.compile(
    r"^ *[-+\u2212]?(?![1-9]\d{0,2},\d{3} *$)[\d.\xa0\u202f]*(?:\d \d{3})?,\d+(?:[eE][-+]?\d+)? *$",
    re.MULTILINE,
)


def plain_numbers(cells: Column, conventions: Conventions) -> np.ndarray | None:
    """Read cells, or lists of equal length, at once; None if they must be read one by one."""
    if isinstance(cells, np.ndarray):
        return cells if cells.dtype.kind in "biuf" else None
    kinds = set(map(type, cells))
    if kinds == {str}:
        if conventions.decimal_comma:  # where a point is a thousands separator, which must fail
            cells = [cell.replace(".", "?").replace(",", ".") for cell in cells]
        cells = list(map(_USUAL_MISSING.get, cells, cells))
    with suppress(ValueError, TypeError, OverflowError):
        if kinds <= _PLAIN_TYPES:
            return np.array(cells, float)
    return None


def shows_decimal_comma(cells: np.ndarray) -> bool:
    """Say whether some cell can only be a number with a decimal comma."""
    text = "\n".join(cells)
    return "," in text and _DECIMAL_COMMA.search(text) is not None


def parse_number(text: str, conventions: Conventions) -> float | None:
    """Return the number that text spells, NaN if it marks a gap, or None if it is neither."""
    text = text.strip().replace("\u2212", "-")
    if ("." if conventions.decimal_comma else ",") in text and _AMBIGUOUS.fullmatch(text):
        raise CellError(
            f"{shown(text)} could hold a decimal mark or a thousands separator. "
            "Save the file with decimal points and no thousands separators."
        )
    try:
        return float(text.replace(",", "."))
    except ValueError:
        if grouped := _GROUPED.fullmatch(text):
            return float(text.replace(grouped[1], "").replace(",", "."))
    return math.nan if text.lower() in NO_READING_WORDS else None


def number(cell: Any, conventions: Conventions) -> float:
    """Read a cell that must be one number, or empty for NaN."""
    if cell is None:
        return math.nan
    value = parse_number(cell, conventions) if isinstance(cell, str) else cell
    with suppress(OverflowError, TypeError):  # numpy counts a duration among its integers
        if isinstance(value, int | float | np.integer | np.floating | np.bool_):
            return float(value)
    raise CellError(f"{shown(cell)} is not a number. Leave the cell empty if it has no value.")
