"""Tables of text, which the terminal, the page and a notebook all show."""

from __future__ import annotations

import math
from dataclasses import dataclass


@dataclass
class Table:
    """Plain text throughout. The first `n_names` columns are names, and the rest numbers."""

    title: str
    headings: list[str]
    rows: list[list[str]]
    note: str = ""
    n_names: int = 1


def percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.1%}"


def number(value: float | None, form: str = ".3f") -> str:
    return "-" if value is None else format(value, form)


def significant(value: float | None) -> str:
    """Three significant digits, with no exponent."""
    if value is None:
        return "-"
    return f"{value:,.{min(max(2 - math.floor(math.log10(abs(value) or 1)), 0), 5)}f}"
