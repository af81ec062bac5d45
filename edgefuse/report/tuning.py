"""What `tune` tried and chose, and the config that it writes."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from edgefuse.artifact.container import write_by_rename
from edgefuse.report.figures import BLUE, GREY, ORANGE, new_figure
from edgefuse.report.page import Picture, Report
from edgefuse.report.tables import Table, number, percent, significant
from edgefuse.tuning.result import Choice, Tuning
from edgefuse.tuning.rewrite import as_yaml
from edgefuse.tuning.search import Score, pareto_front


class TuningReport(Report, Tuning):
    """What `edgefuse.tune` returns."""

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the best config, as YAML."""
        text = as_yaml(self.config, Path(os.path.abspath(path)).parent)
        write_by_rename(Path(path), f"# Tuned by edgefuse; budget: {self.budget}.\n{text}".encode())
        return Path(path)

    def to_dict(self) -> dict[str, Any]:
        return json.loads(json.dumps(dataclasses.asdict(self)))

    def heading(self) -> tuple[str, bool, list[str]]:
        chosen = f"Best for {self.budget} on {self.board}: {self.best}."
        return "Tuning", True, [chosen, *self.notes]

    def sections(self) -> list[Table | Picture]:
        mj = "mJ" + self._estimate
        settings = [
            [name, str(s), *map(significant, (s.p95_ms, s.cpu_ms, s.energy_mj))]
            for name, own in self.settings.items()
            for s in own
        ]
        headings = ["", "Signals", "Early exit", "Runs on", "p95 ms", mj, "Loss", "Right", "Acts"]
        note = (
            f"Loss is {self.measure}, on held-out rows, some with a sensor absent or broken. "
            "The last three columns are for the rows as recorded."
        )
        rows = [self._row(n, choice) for n, choice in enumerate(self.choices, 1)]
        models = Table("Models", ["Model", "Place", "p95 ms", "CPU ms", mj], settings, n_names=2)
        return [
            *([models] if settings else []),
            Picture("The trade-off", self._figure, "The numbers are those of the table."),
            Table("Choices", [*headings, "Wrongly"], rows, note, n_names=4),
        ]

    @property
    def _estimate(self) -> str:
        return " (estimate)" * (self.best.energy == "estimate")

    def _row(self, n: int, choice: Choice) -> list[str]:
        quality, is_over = choice.quality, self.budget.share(choice.p95_ms, choice.energy_mj) > 1
        return [
            f"{n} {'best' if choice is self.best else 'over' * is_over}",
            ", ".join(choice.signals),
            number(choice.early_exit, ".0%"),
            "; ".join(dict.fromkeys(map(str, choice.settings.values()))),
            *map(significant, (choice.p95_ms, choice.energy_mj, quality.loss)),
            *map(percent, (quality.right, quality.acts, quality.acts_wrongly)),
        ]

    def _figure(self) -> Any:
        has_energy = self.best.energy_mj is not None
        figure = new_figure(4.8 * (1 + has_energy), 3.8)
        panels = figure.subplots(1, 1 + has_energy, sharey=True, squeeze=False)[0]
        self._draw(panels[0], lambda choice: choice.p95_ms, self.budget.max_ms)
        panels[0].set(xlabel="Latency, 95th percentile (ms)", ylabel="Loss (lower is better)")
        if has_energy:
            self._draw(panels[1], lambda choice: choice.energy_mj, self.budget.max_mj)
            panels[1].set_xlabel("Mean energy, mJ" + self._estimate)
        keys = {
            text: mark
            for axes in panels
            for mark, text in zip(*axes.get_legend_handles_labels(), strict=True)
        }
        figure.legend(keys.values(), keys, loc="outside upper center", ncols=3, frameon=False)
        return figure

    def _draw(self, axes: Any, cost: Callable[[Choice], float | None], limit: float | None) -> None:
        points = {
            n: Score(x, choice.quality.loss)
            for n, choice in enumerate(self.choices, 1)
            if (x := cost(choice))
        }
        front, best = pareto_front(points), self.choices.index(self.best) + 1
        axes.plot(*zip(*points.values(), strict=True), "o", color=GREY, markersize=4)
        steps = zip(*(points[n] for n in front), strict=True)
        axes.step(*steps, "o-", where="post", color=BLUE, label="Best for its cost")
        axes.plot(*points[best], "*", color=ORANGE, markersize=16, label="Chosen")
        for n in {*front, best}:
            axes.annotate(n, points[n], (-6, -10), textcoords="offset points", ha="right")
        if limit is not None:
            axes.axvline(limit, color="black", linestyle=":", label="Budget")
        axes.set_xscale("log")
        axes.margins(0.1)
        axes.xaxis.get_major_locator().set_params(subs=(1, 2, 5))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
