"""What `tune` tried and chose, and the config that it writes."""

from __future__ import annotations

import itertools
import json
import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from edgefuse.artifact.container import write_by_rename
from edgefuse.errors import ConfigError
from edgefuse.report.figures import BLUE, GREY, ORANGE, new_figure
from edgefuse.report.page import FigureSection, Level, Report
from edgefuse.report.tables import TextTable, number, percent, significant
from edgefuse.tuning.result import Attempt, Budget, Choice, Tuning
from edgefuse.tuning.rewrite import as_yaml, with_paths
from edgefuse.tuning.search import CostAndLoss, pareto_front

_BUSY = (
    "The machine was too busy to judge latency or metered energy, so times on the CPU are CPU "
    "times, which it would reach with a core to itself. Tune again when it is quiet."
)


class TuningReport(Report, Tuning):
    """What `edgefuse.tune` returns."""

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the best config as YAML, and beside it any model that was made for it."""
        path = Path(path)
        if path.exists() and any(map(path.samefile, self.models)):
            raise ConfigError(f"{path} is a model and would be overwritten. Choose another name.")
        folder = Path(os.path.abspath(path)).parent
        forms = self.best.forms
        moved = {f.int8: _copied(Path(f.int8), folder) for f in forms.values() if f.int8}
        self.config = with_paths(self.config, lambda file: moved.get(file, file))
        self.best.forms = {n: replace(f, int8=moved.get(f.int8 or "")) for n, f in forms.items()}
        text = as_yaml(self.config, folder)
        write_by_rename(path, f"# Tuned by edgefuse for {self._goal}.\n{text}".encode())
        return path

    def to_dict(self) -> dict[str, Any]:
        return json.loads(json.dumps(asdict(self)))

    def heading(self) -> tuple[str, Level, list[str]]:
        kind = "Cheapest" if self.limit.share else "Best"
        lines = [f"{kind} for {self._goal} on {self.board}: {self.best}.", *self._trade()]
        if self.busy:
            lines.append(_BUSY)
        level: Level = "unsure" if self.busy and self.budget != Budget() else "good"
        return "Tuning", level, lines + self.notes

    def sections(self) -> list[TextTable | FigureSection]:
        mj = "mJ" + self._estimate
        settings = [
            [name, str(s), *map(significant, (s.p95_ms, s.cpu_ms, s.energy_mj))]
            for name, own in self.settings.items()
            for s in own
        ]
        harm = "More loss" if self.limit.max_worse else "Answers changed"
        sections: list[TextTable | FigureSection] = [
            TextTable("Models", ["Model", "Back end", "p95 ms", "CPU ms", mj], settings, n_names=2),
            TextTable(
                "Cheaper forms",
                ["Model", "Form", "Verdict", "ms", harm, "Detections lost", "At most"],
                [self._attempt(attempt) for attempt in self.attempts],
                "At most: a bound that allows for chance, and for rows that repeat each other.",
                n_names=3,
            ),
        ]
        if self.limit.max_changed:
            return sections
        headings = ["", "Signals", "Early exit", "Runs on", "p95 ms", mj, "Loss", "Right", "Acts"]
        note = (
            f"Loss is {self.measure}, on held-out rows, some with a sensor absent or broken. "
            "The last three columns are for the rows as recorded."
        )
        rows = [self._row(n, choice) for n, choice in enumerate(self.choices, 1)]
        return [
            *sections,
            FigureSection("The trade-off", [self._figure], "The numbers are those of the table."),
            TextTable("Choices", [*headings, "Wrongly"], rows, note, n_names=4),
        ]

    @property
    def _goal(self) -> str:
        if not self.limit.share:
            return str(self.budget)
        return f"at most {self.limit}" + (f" and {self.budget}" if self.budget != Budget() else "")

    @property
    def _estimate(self) -> str:
        return " (estimate)" if self.best.energy == "estimate" else ""

    def _trade(self) -> list[str]:
        """Say what the best choice saves, and what that costs."""
        best = self.best
        given = self.given
        harm = self.best.harm
        if best is given:
            return ["Every signal stays, with its model as given."]
        saved = (
            f"A decision takes {best.cpu_ms:.3g} ms of CPU time, where it took "
            f"{given.cpu_ms:.3g}: {best.cpu_ms / given.cpu_ms:.0%} as much."
        )
        if best.quality and given.quality:
            cost = f"Its loss is {best.quality.loss:.3g}, where it was {given.quality.loss:.3g}."
            if harm:
                cost += f" On rows like these, expect at most {harm.bound:.1%} more than the best."
        elif harm:
            cost = (
                f"On {harm.n_rows:,} different rows it changed {harm.share:.1%} of the answers, "
                f"and lost {harm.finds_lost:.1%} of what was found. On others like them, expect "
                f"at most {harm.bound:.1%} of either."
            )
        else:
            cost = "Its answers are the same."
        return [saved, cost]

    def _attempt(self, attempt: Attempt) -> list[str]:
        verdict = "no faster"
        shares: list[float | None] = [None] * 3
        if harm := attempt.harm:
            shares = [harm.share, harm.finds_lost, harm.bound]
            if harm.bound <= self.limit.share:
                verdict = "within"
            else:
                verdict = "over the limit" if harm.share > self.limit.share else "may be over"
        cells = [significant(attempt.ms), *map(percent, shares)]
        return [attempt.model, str(attempt.form), verdict, *cells]

    def _row(self, n: int, choice: Choice) -> list[str]:
        quality = choice.quality
        is_over = self.budget.share(choice.p95_ms, choice.energy_mj) > 1
        assert quality is not None
        runs = [*choice.forms.values(), *choice.settings.values()]
        return [
            f"{n} {'best' if choice is self.best else 'over' if is_over else ''}",
            ", ".join(choice.signals),
            number(choice.early_exit, ".0%"),
            "; ".join(dict.fromkeys(map(str, runs))),
            *map(significant, (choice.p95_ms, choice.energy_mj, quality.loss)),
            *map(percent, (quality.right, quality.acts, quality.acts_wrongly)),
        ]

    def _figure(self) -> Any:
        panels = [("Latency, 95th percentile (ms)", "p95_ms", self.budget.max_ms)]
        if self.best.energy_mj is not None:
            panels.append((f"Mean energy, mJ{self._estimate}", "energy_mj", self.budget.max_mj))
        figure = new_figure(4.8 * len(panels), 3.8)
        best = self.choices.index(self.best) + 1
        for i, (label, cost, limit) in enumerate(panels, 1):
            points = {
                n: CostAndLoss(x, _lost(choice))
                for n, choice in enumerate(self.choices, 1)
                if (x := getattr(choice, cost))
            }
            front = pareto_front(points)
            axes = figure.add_subplot(1, len(panels), i, xscale="log")
            axes.plot(*np.transpose(list(points.values())), ".", c=GREY)
            steps = np.transpose([points[n] for n in front])
            axes.step(*steps, "o-", where="post", c=BLUE, label="Best for its cost")
            axes.plot(*points[best], "*", c=ORANGE, markersize=16, label="Chosen")
            for n in {*front, best}:
                axes.annotate(n, points[n], (-12, -10), textcoords="offset points")
            if limit is not None:
                axes.axvline(limit, c="black", linestyle=":", label="Budget")
            axes.set(
                xlabel=label,
                ylabel="Answers changed" if self.limit.max_changed else "Loss (lower is better)",
            )
            axes.xaxis.get_major_locator().set_params(subs=(1, 2, 5))
            axes.xaxis.set_major_formatter("{x:g}")
            axes.minorticks_off()
            axes.legend()
        return figure


def _lost(choice: Choice) -> float:
    if choice.quality:
        return choice.quality.loss
    return choice.harm.share if choice.harm else 0


def _copied(model: Path, folder: Path) -> str:
    """Copy a model into a folder, under the first name that is free or holds just the same."""
    content = model.read_bytes()
    for n in itertools.count(1):
        target = folder / (model.name if n == 1 else f"{model.stem}-{n}{model.suffix}")
        if not os.path.lexists(target):
            write_by_rename(target, content)
        if target.is_file() and target.read_bytes() == content:
            break
    return str(target)
