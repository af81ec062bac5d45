"""Printing for people: tables, paragraphs and progress bars. Users' names stay plain text."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from rich.console import Console

    from edgefuse.report.page import Report
    from edgefuse.report.tables import TextTable

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_BEFORE_INTERVAL = re.compile(r" (?=\([-+>\d])")
_STYLES = {"good": "bold green", "unsure": "bold yellow", "bad": "bold red"}


def printable(text: str) -> str:
    """Spell out control characters, which would otherwise steer the terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def console(stderr: bool = False) -> Console:
    from rich.console import Console

    class Plain(Console):
        def on_broken_pipe(self) -> None:
            raise BrokenPipeError

    stream = sys.stderr if stderr else sys.stdout
    return Plain(
        stderr=stderr,
        markup=False,
        highlight=False,
        emoji=False,
        width=None if stream.isatty() else 120,
    )


def say(text: str = "", style: str | None = None) -> None:
    console().print(printable(text), style=style, soft_wrap=not sys.stdout.isatty())


def warn(lines: Sequence[str]) -> None:
    for line in lines:
        console(stderr=True).print(printable(f"Warning: {line}"), style="yellow", soft_wrap=True)


def table(content: TextTable) -> None:
    from rich import box
    from rich.table import Table as RichTable

    grid = RichTable(
        box=box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
        collapse_padding=True,
        show_header=any(content.headings),
    )
    for i, heading in enumerate(content.headings):
        grid.add_column(
            printable(heading), justify="left" if i < content.n_names else "right", overflow="fold"
        )
    # Where the table is too wide, each interval goes under its number.
    is_wide = any(len("    ".join(row)) > console().width for row in content.rows)
    for row in content.rows:
        grid.add_row(*(printable(_BEFORE_INTERVAL.sub("\n", x) if is_wide else x) for x in row))
    say(f"\n{content.title}", "bold")
    console().print(grid)
    if content.note:
        say(content.note, "dim")


def result(
    content: Report,
    is_json: bool,
    page: str | None = None,
    plot: str | None = None,
    title: str | None = None,
) -> None:
    """Write the files that were asked for, then print a result."""
    from edgefuse.report.page import FigureSection, not_empty

    if page:
        content.report(page, title)
    if plot:
        content.plot(plot)
    if is_json:
        as_json(content.to_dict())  # type: ignore[attr-defined]
        return
    _, level, (first, *rest) = content.heading()
    say(first, _STYLES.get(level))
    for card in content.cards():
        say(f"  {card.label}: {card.value} {card.detail}", _STYLES.get(card.level))
    for line in rest:
        say(line)
    for section in not_empty([*content.sections(), *content.details()]):
        for one in section.in_text if isinstance(section, FigureSection) else [section]:
            table(one)


def as_json(data: Any) -> None:
    click.echo(json.dumps(data, indent=2))


@contextmanager
def progress() -> Iterator[Callable[[str, float], None] | None]:
    """Yield a callback that draws a bar on a terminal; None elsewhere."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich.markup import escape
    from rich.progress import Progress

    with Progress(console=console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("starting", total=1)
        yield lambda step, share: bar.update(
            task, description=escape(printable(step)), completed=share
        )
