"""The `time` column: seconds, or dates in the usual spellings."""

from __future__ import annotations

import math
import re
from contextlib import suppress
from datetime import date, datetime, timedelta, timezone
from typing import Any

import numpy as np

from edgefuse.data import cells
from edgefuse.data.dataset import CellError, Column, NumberFormat, shown

_EPOCH = datetime(1970, 1, 1)
_MONTHS = (
    *("january", "february", "march", "april", "may", "june", "july"),
    *("august", "september", "october", "november", "december"),
)
_CLOCK = re.compile(
    r"(?:^|[\st,]+(?:at )?)(\d\d?):(\d\d)(?::(\d\d(?:[.,]\d+)?))?\s*(?:([ap])\.?m\.?)?"
    r"\s*(?:z|utc|gmt)?\s*(?:([-+])(\d\d):?(\d\d)?)?$"
)
_WEEKDAY = re.compile(r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\W+")
_NUMBERS = re.compile(r"\s*(\d{1,4})([-/.]) ?(\d\d?)\2 ?(\d{1,4})(?!\d)")
_ADVICE = "Write times as seconds, or as in 2024-03-31 14:05:00."


def read_times(column: Column, habits: NumberFormat) -> np.ndarray:
    """Return seconds, NaN where empty; shape (rows,). A date with no zone counts as UTC."""
    column = cells.single_values(column)
    if isinstance(column, np.ndarray):
        if column.dtype.kind in "iuf":
            return column.astype(np.float64, copy=False)
        if column.dtype.kind == "M":
            return (column.astype("M8[us]") - np.datetime64(0, "us")) / np.timedelta64(1, "s")
        if column.dtype.kind == "m":
            return column.astype("m8[us]") / np.timedelta64(1, "s")
        column = column.tolist()
    if not habits.decimal_comma:
        with suppress(ValueError, TypeError, OverflowError):
            return np.fromiter(map(float, column), np.float64, len(column))
    with suppress(ValueError, TypeError):
        if all(cell[4:5] == "-" for cell in column):
            return np.array([(datetime.fromisoformat(c) - _EPOCH).total_seconds() for c in column])
    for cell in column:
        if habits.day_first is not None:
            break
        habits.day_first = _shows_day_first(cell) if isinstance(cell, str) else None
    return np.array(cells.each(column, lambda cell: read_time(cell, habits)), np.float64)


def looks_like_days(times: np.ndarray | None) -> bool:
    """Say whether times (rows,) are all what a spreadsheet stores for the years 2009 to 2050."""
    given = np.zeros(0) if times is None else times[~np.isnan(times)]
    return len(given) >= 10 and 40_000 < given.min() <= given.max() < 55_000 and any(given % 1)


def read_time(cell: Any, habits: NumberFormat) -> float:
    """Return one time in seconds, or NaN."""
    if isinstance(cell, datetime):
        return (cell if cell.tzinfo else cell.replace(tzinfo=timezone.utc)).timestamp()
    if isinstance(cell, timedelta):
        return cell.total_seconds()
    if isinstance(cell, date | np.datetime64 | bytes):
        cell = cells.name(cell)
    if not isinstance(cell, str):
        return cells.number(cell, habits)
    if (seconds := cells.parse_number(cell, habits)) is not None:
        return seconds
    text = _WEEKDAY.sub("", cells.name(cell).strip().lower())
    try:
        clock = _CLOCK.search(text)
        day = text[: clock.start()] if clock else text
        return (_day_seconds(day, habits) if day else 0.0) + (_seconds(clock) if clock else 0.0)
    except (ValueError, OverflowError):
        raise CellError(f"{shown(cell)} is not a time. {_ADVICE}") from None


def _shows_day_first(text: str) -> bool | None:
    """Return the order that a date proves by a day above 12, if it does."""
    match = _NUMBERS.match(text)
    if not match or len(match[1]) > 2 or max(int(match[1]), int(match[3])) <= 12:
        return None
    return int(match[1]) > 12


def _seconds(clock: re.Match[str]) -> float:
    hours, minutes = int(clock[1]), int(clock[2])
    seconds = float((clock[3] or "0").replace(",", "."))
    if hours > (12 if clock[4] else 24) or minutes > 59 or seconds >= 61:
        raise ValueError
    if clock[4]:
        hours = hours % 12 + 12 * (clock[4] == "p")
    zone_minutes = int(clock[6] or 0) * 60 + int(clock[7] or 0)
    return (
        hours * 60 + minutes + math.copysign(zone_minutes, clock[5] == "-" or -1)
    ) * 60 + seconds


def _day_seconds(text: str, habits: NumberFormat) -> float:
    if match := _NUMBERS.fullmatch(text):
        first, mark, second, year = match.groups()
        if len(first) == 4:
            year, month, day = first, int(second), year
        else:
            # Nobody writes the month first with dots.
            day_first = mark == "." or _shows_day_first(text)
            if mark != "." and habits.day_first is not None:
                day_first = habits.day_first
            if (day_first is None and int(first) != int(second)) or (mark, len(year)) == ("-", 2):
                raise CellError(f"{shown(text)} does not show which part is the day. {_ADVICE}")
            day, month = (first, int(second)) if day_first else (second, int(first))
    else:
        (word,) = set(re.findall(r"[a-z]+", text)) - {"st", "nd", "rd", "th", "of"}
        (month,) = (n for n, name in enumerate(_MONTHS, 1) if name.startswith(word))
        day, year = sorted(re.findall(r"\d+", text), key=lambda digits: len(digits) == 4)
    if len(year) not in (2, 4):
        raise ValueError
    century = 0 if len(year) == 4 else 2000 if int(year) < 69 else 1900
    return (datetime(century + int(year), month, int(day)) - _EPOCH).total_seconds()
