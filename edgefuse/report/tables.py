"""Tables of text, which the terminal, the page and a notebook all show."""

from __future__ import annotations

import math
from dataclasses import dataclass


@dataclass
class Table:
    """Plain text throughout. The first `n_names` columns are names, and the rest numbers.

    `shades` makes it a heat map on the page: a CSS colour, or "", for each cell.
    """

    title: str
    headings: list[str]
    rows: list[list[str]]
    note: str = ""
    n_names: int = 1
    shades: list[list[str]] | None = None

    @property
    def is_wide(self) -> bool:
        """Whether its rows would overflow a phone."""
        longest = max((len("".join(row)) for row in self.rows), default=0)
        return len(self.headings) > 6 or (len(self.headings) > 4 and longest > 55)


def percent(value: float | None) -> str:
    return number(value, ".1%")


def number(value: float | None, form: str = ".3f") -> str:
    if value is None:
        return "-"
    # One decimal would round a rare event to never.
    gap = min(abs(value), abs(1 - value))
    if form.endswith(".1%") and 1e-9 < gap < 0.005:
        form = form.replace("1", "2" if gap >= 0.0005 else "3")
    return format(value, form)


def ranged(value: float | None, interval: tuple[float, float] | None, form: str = ".1%") -> str:
    """A number with its interval in brackets."""
    if value is None or interval is None:
        return number(value, form)
    middle, low, high = (number(x, form) for x in (value, *interval))
    return f"{middle} ({low.rstrip('%')} to {high})"


def significant(value: float | None) -> str:
    """Three significant digits, with no exponent."""
    if value is None:
        return "-"
    return f"{value:,.{min(max(2 - math.floor(math.log10(abs(value) or 1)), 0), 5)}f}"
