"""The `time` column: seconds, or dates in the usual spellings."""

from __future__ import annotations

import re
from contextlib import suppress
from datetime import date, datetime, timedelta
from functools import lru_cache
from typing import Any

import numpy as np

from edgefuse.config.values import CellError, Column, each, read_name, shown, single_values
from edgefuse.data import cells
from edgefuse.data.dataset import Conventions, Dataset
from edgefuse.errors import DataError

_EPOCH = datetime(1970, 1, 1)
_SECOND = np.timedelta64(1, "s")
_MINUTES = re.compile(r"(?<=\d):([0-5]\d)(?::([0-6]\d(?:[.,]\d+)?))?(?!\d)")
_YEAR_LAST = re.compile(r"(?<![\d:./-])(\d\d?)([-/.]) ?(\d\d?)\2 ?(\d+)")
_OTHER_UNITS = {
    "a spreadsheet's day numbers": (36_526, 55_153),  # the years 2000 to 2050
    "dates such as 20240331": (20_000_101, 20_501_231),
    "milliseconds, or a finer unit": (1e11, np.inf),
}
_ADVICE = "Write times as seconds, or as in 2024-03-31 14:05:00."


def read_times(column: Column, conventions: Conventions) -> np.ndarray:
    """Return seconds, NaN where empty; shape (rows,). A date with no zone counts as UTC."""
    column = single_values(column)
    if isinstance(column, np.ndarray) and (kind := column.dtype.kind) in "Mm":
        return column.astype(f"{kind}8[us]").astype("m8[us]") / _SECOND
    if (seconds := cells.plain_numbers(column, conventions)) is not None and seconds.ndim == 1:
        return seconds.astype(np.float64, copy=False)
    if conventions.day_first is None:
        days = dict.fromkeys(cell.partition(":")[0] for cell in column if isinstance(cell, str))
        conventions.day_first = next((x for x in map(_day_first, days) if x is not None), None)
    return np.array(each(column, lambda cell: read_time(cell, conventions)), np.float64)


def refuse_unclear_times(data: Dataset, needs_seconds: bool) -> None:
    """Refuse times that all lie where another unit puts these years' dates.

    Unless it `needs_seconds`, only their order counts, and only day numbers are refused.
    """
    times = np.zeros(0) if data.time is None else data.time[~np.isnan(data.time)]
    for unit, (least, most) in list(_OTHER_UNITS.items())[: None if needs_seconds else 1]:
        if len(times) > 1 and least <= times.min() and times.max() <= most:
            raise DataError(
                f"{data.source}, column 'time': these could be seconds, or {unit}. Write them as "
                "dates, as in 2024-03-31 14:05:00; if they are seconds, count them from 0."
            )


def read_time(cell: Any, conventions: Conventions) -> float:
    """Return one time in seconds, or NaN."""
    if isinstance(cell, timedelta | np.timedelta64):
        return float(np.timedelta64(cell) / _SECOND)
    if not isinstance(cell, str | date | np.datetime64 | bytes):
        return cells.number(cell, conventions)
    with suppress(ValueError):
        if (text := str(cell))[4:5] == "-":  # ISO 8601; without the dash, 20240331 would pass
            return _seconds(datetime.fromisoformat(text))
    if (seconds := cells.parse_number(text := read_name(cell), conventions)) is not None:
        return seconds
    # dateutil is slow, so it sees each hour once, and the minutes are added here.
    clock = _MINUTES.search(text)
    seconds = int(clock[1]) * 60 + float((clock[2] or "0").replace(",", ".")) if clock else 0.0
    try:
        return seconds + _hour_seconds(_MINUTES.sub(":00", text, count=1), conventions.day_first)
    except (ValueError, OverflowError):
        raise CellError(f"{shown(cell)} is not a time. {_ADVICE}") from None


def _day_first(text: str) -> bool | None:
    """Return the order that a date proves: by a day above 12, or by dots, which follow the day."""
    match = _YEAR_LAST.search(text)
    if match and (match[2] == "." or max(int(match[1]), int(match[3])) > 12):
        return match[2] == "." or int(match[1]) > 12
    return None


@lru_cache(1024)
def _hour_seconds(text: str, day_first: bool | None) -> float:
    from dateutil import parser

    if match := _YEAR_LAST.search(text):
        day_first = _day_first(text) if day_first is None else day_first
        is_ambiguous = day_first is None and int(match[1]) != int(match[3])
        may_start_with_year = match[2] == "-" and len(match[4]) == 2  # as 24-03-31 may
        if is_ambiguous or may_start_with_year:
            raise CellError(f"{shown(match[0])} does not show which part is the day. {_ADVICE}")
    # dateutil reads UTC+1 as POSIX does, an hour behind.
    text = re.sub(r"(?i)(?:utc|gmt) ?(?=[-+])", "", text)
    day_first = bool(match and day_first)
    moment = parser.parse(text, default=datetime.min, dayfirst=day_first, tzinfos=_zone)
    is_other_day = match and moment.day != int(match[1 if day_first else 3])
    has_no_year = moment.year == 1
    if is_other_day or (has_no_year and moment.toordinal() > 1):
        raise ValueError("it contradicts the other dates, or has no year")
    return _seconds(moment.replace(year=1970) if has_no_year else moment)  # a time of day alone


def _seconds(moment: datetime) -> float:
    return moment.timestamp() if moment.tzinfo else (moment - _EPOCH).total_seconds()


def _zone(name: str | None, offset_s: int | None) -> int | None:
    if name and offset_s is None:
        raise ValueError("a name such as CST stands for several zones")
    return offset_s
