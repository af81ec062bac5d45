"""Tables of text, which the terminal, the page and a notebook all show."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import compress

PER_1000 = "per 1,000"  # a format for `number`, with about three digits


@dataclass
class TextTable:
    """Plain text throughout. The first `n_names` columns are names, and the rest numbers.

    `shades` makes it a heat map on the page: a CSS colour, or "", for each cell.
    """

    title: str
    headings: list[str]
    rows: list[list[str]]
    note: str = ""
    n_names: int = 1
    shades: list[list[str]] | None = None

    def __post_init__(self) -> None:
        """Leave out any column of numbers that has none."""
        kept = [
            i < self.n_names or any(row[i] != "-" for row in self.rows)
            for i in range(len(self.headings))
        ]
        self.headings, *self.rows = (list(compress(x, kept)) for x in (self.headings, *self.rows))


def percent(value: float | None) -> str:
    return number(value, ".1%")


def number(value: float | None, form: str = ".3f") -> str:
    """Format a number, with "-" for None."""
    if value is None:
        return "-"
    if form == PER_1000:
        decimals = 0 if value >= 100 or not value else 1 if value >= 1 else 2
        form = f",.{decimals}f"
    if form.endswith(".1%"):  # one decimal would round a rare event to never
        size = round(abs(value), 9)
        if size in (0, 1):
            return f"{round(value):.0%}"
        if 0.99995 <= size < 1:
            return ">99.99%"
        if not 0.005 <= size <= 0.995:
            form = form.replace("1", "3" if size < 0.0005 else "2")
    return format(value, form)


def ranged(value: float | None, interval: tuple[float, float] | None, form: str = ".1%") -> str:
    """A number with its interval in brackets."""
    if interval is None:
        return number(value, form)
    middle, low, high = (number(x, form) for x in (value, *interval))
    return f"{middle} ({low.rstrip('%')} to {high})"


def significant(value: float | None) -> str:
    """Three significant digits, with no exponent."""
    if value is None:
        return "-"
    return f"{value:,.{min(max(2 - math.floor(math.log10(abs(value) or 1)), 0), 5)}f}"
