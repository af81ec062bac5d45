"""A comparison of two artifacts as people read it."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from edgefuse.evaluation.compare import Change, Changes, Comparison
from edgefuse.report.figures import BLUE, GREY, ORANGE, new_figure
from edgefuse.report.page import FigureSection, Level, Report
from edgefuse.report.tables import TextTable, number, percent, ranged

_MOST_ROWS = 20
_MOST_REGRESSIONS = 6
_MEASURES = {
    "log_loss": ("Log loss", ".4f"),
    "accuracy": ("Right", ".1%"),
    "acted": ("Acts on", ".1%"),
    "acted_wrongly": ("Acts wrongly", ".1%"),
    "error": ("Wrong among actions", ".1%"),
    "cost": ("Mean cost", ".3g"),
}


class ComparisonReport(Report, Comparison):
    """What `edgefuse.compare` returns. `worse` says whether to hold back the new artifact."""

    @property
    def verdict(self) -> list[str]:
        loss = self.overall.log_loss
        n_rows = self.overall.n_rows
        figures = f"log loss goes from {loss.old:.3g} to {loss.new:.3g}"
        if self.worse:
            lines = [f"The new artifact is clearly worse: {self.regressions[0]}."]
            lines += [f"Also, {harm}." for harm in self.regressions[1:_MOST_REGRESSIONS]]
        elif self.better:
            lines = [f"The new artifact is clearly better: {figures}."]
        else:
            lines = [f"These rows show no clear gain or harm: {figures}."]
        acted = self.overall.acted
        wrong = self.overall.acted_wrongly
        actions = (
            f"The action changes on {self.n_changed:,} of {n_rows:,} rows. The share acted on goes "
            f"from {percent(acted.old)} to {percent(acted.new)}, and the share wrongly acted on "
            f"from {percent(wrong.old)} to {percent(wrong.new)}."
        )
        return [*lines, actions, *self.notes]

    def to_dict(self) -> dict[str, Any]:
        return {"verdict": self.verdict, "worse": self.worse, "better": self.better, **asdict(self)}

    def heading(self) -> tuple[str, Level, list[str]]:
        return (
            f"New artifact against old, on {self.data}",
            "bad" if self.worse else "good",
            self.verdict,
        )

    def sections(self) -> list[TextTable | FigureSection]:
        overall = [
            [name, number(c.old, form), number(c.new, form), _difference(c, form)]
            for key, (name, form) in _MEASURES.items()
            if (c := getattr(self.overall, key))
        ]
        changed = [
            [c.row, c.true, f"{c.old_action}: {c.old_label}", f"{c.new_action}: {c.new_label}"]
            for c in self.changed[:_MOST_ROWS]
        ]
        note = (
            f"Old is {self.old}, and new is {self.new}. Each change is new minus old on the same "
            "rows, with its 95% interval. Log loss punishes confident mistakes; lower is better."
        )
        shown = f"New mistakes first. --json lists {len(self.changed):,}."
        return [
            TextTable("Overall", ["Measure", "Old", "New", "Change"], overall, note),
            FigureSection("Where it gains and loses", [self._figure], "Lines are 95% intervals."),
            _part_table("site", self.sites),
            _part_table("class", self.classes),
            TextTable(
                "Actions that changed", ["Where", "True class", "Old", "New"], changed, shown, 4
            ),
        ]

    def _figure(self) -> Any:
        parts = {f"at {name}": c for name, c in _worst(self.sites).items()} | _worst(self.classes)
        parts = {"(overall)": self.overall} | parts
        figure = new_figure(4.6, 0.8 + 0.28 * len(parts))
        axes = figure.add_subplot()
        axes.axvline(0, color=GREY)
        for y, part in enumerate(parts.values()):
            c = part.log_loss
            colour = ORANGE if c.rose(0) else BLUE if c.fell(0) else GREY
            axes.plot(c.interval, (y, y), color=colour)
            axes.plot(c.difference, y, "o", color=colour)
        axes.set_yticks(range(len(parts)), [name[:22] for name in parts], parse_math=False)
        axes.set_xlabel("Change in log loss (left is better)")
        axes.invert_yaxis()
        return figure


def _worst(parts: dict[str, Changes]) -> dict[str, Changes]:
    worst = sorted(parts, key=lambda name: -parts[name].log_loss.interval[0])[:_MOST_ROWS]
    return {name: changes for name, changes in parts.items() if name in worst}


def _part_table(kind: str, parts: dict[str, Changes]) -> TextTable:
    shown = _worst(parts)
    keys = [
        key for key in _MEASURES if key != "error" and any(getattr(c, key) for c in shown.values())
    ]
    rows = [
        [name, f"{c.n_rows:,}", *(_difference(getattr(c, key), _MEASURES[key][1]) for key in keys)]
        for name, c in shown.items()
    ]
    note = (
        f"The {_MOST_ROWS} that fare worst; --json gives more." if len(parts) > _MOST_ROWS else ""
    )
    headings = [kind.title(), "Rows", *(_MEASURES[key][0] for key in keys)]
    return TextTable(f"Changes by {kind}", headings, rows, note)


def _difference(change: Change, form: str) -> str:
    return ranged(change.difference, change.interval, "+" + form)
