"""What every result can do: be a page, a figure, a line of text and a view in a notebook."""

from __future__ import annotations

import base64
import html
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any, Literal

from edgefuse.artifact.container import write_by_rename
from edgefuse.errors import ConfigError, EdgefuseError, import_extra
from edgefuse.report.figures import figure_bytes
from edgefuse.report.tables import TextTable
from edgefuse.version import __version__

Level = Literal["good", "unsure", "bad", ""]  # green, amber, red, or no judgement


@dataclass
class Card:
    """One figure at the head of a page. Its `value` may end in a range, in brackets."""

    label: str
    value: str
    detail: str = ""
    level: Level = ""
    is_wide: bool = False


@dataclass
class FigureSection:
    """Small figures that reflow on a phone, each drawn only if it is shown.

    A terminal shows the tables `in_text` instead.
    """

    title: str
    draw: Sequence[Callable[[], Any]]
    note: str = ""
    in_text: Sequence[TextTable] = ()

    def svgs(self) -> list[str]:
        # As an image, an SVG can run nothing, whatever names it holds.
        return [base64.b64encode(figure_bytes(draw(), "svg")).decode() for draw in self.draw]


def not_empty(sections: Sequence[TextTable | FigureSection]) -> list[TextTable | FigureSection]:
    return [s for s in sections if (s.draw if isinstance(s, FigureSection) else s.rows)]


class Report(ABC):
    """Mixed into a result's dataclass, ahead of it, to show its numbers."""

    @abstractmethod
    def heading(self) -> tuple[str, Level, list[str]]:
        """Return a title, a colour, and the findings, the most pressing first."""

    @abstractmethod
    def sections(self) -> Sequence[TextTable | FigureSection]: ...

    @abstractmethod
    def _figure(self) -> Any: ...

    def details(self) -> Sequence[TextTable | FigureSection]:
        """Return the sections that a page folds away."""
        return []

    def cards(self) -> list[Card]:
        return []

    def report(self, path: str | os.PathLike[str], title: str | None = None) -> Path:
        """Write one HTML page, with no script and nothing to fetch."""
        path = Path(path)
        write_by_rename(path, self._page(title).encode("utf-8", "replace"))
        return path

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Draw the main figure in a .png, .svg or .pdf file; with no path, return the figure."""
        if path is None:
            return self._figure()
        path = Path(path)
        form = path.suffix.lower().lstrip(".")
        if form not in ("png", "svg", "pdf"):
            raise ConfigError(f"{path}: a plot's name must end in .png, .svg or .pdf.")
        write_by_rename(path, figure_bytes(self._figure(), form))
        return path

    def _page(self, title: str | None = None) -> str:
        own_title, level, findings = self.heading()
        template = Path(__file__).with_name("page.html").read_text("utf-8")
        page = import_extra("jinja2", "report").Template(
            template, autoescape=True, trim_blocks=True
        )
        return page.render(
            title=title or own_title,
            today=date.today(),
            level=level,
            findings=findings,
            cards=self.cards(),
            sections=not_empty(self.sections()),
            details=not_empty(self.details()),
            version=__version__,
        )

    def __repr__(self) -> str:
        title, _, findings = self.heading()
        return f"<{title}. {findings[0]}>"

    def _repr_html_(self) -> str | None:
        try:
            page = html.escape(self._page())
        except EdgefuseError:  # without the extra, a notebook shows the repr
            return None
        return f'<iframe sandbox srcdoc="{page}" width="100%" height="640"></iframe>'
