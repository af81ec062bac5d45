"""Profiles as people read them: one board's, or several side by side."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from edgefuse.profiling.result import Cost, Profile
from edgefuse.report.figures import new_figure
from edgefuse.report.page import Report
from edgefuse.report.tables import Table, significant

_PANELS: dict[str, Callable[[Cost], float | None]] = {
    "Latency, p50 with p99 (ms)": lambda cost: cost.latency_ms.p50,
    "Memory, without the library (MB)": lambda cost: cost.memory_mb,
    "Energy per call (mJ)": lambda cost: cost.energy_mj,
}


class ProfileReport(Report, Profile):
    """What `edgefuse.profile` returns."""

    def heading(self) -> tuple[str, None, list[str]]:
        lines = [
            f"{self.artifact} on {self.board}, with {self.inputs} inputs; {self.thermal}. "
            f"A decision takes {significant(self.decision.latency_ms.p50)} ms."
        ]
        if self.decision.energy_mj is None:
            lines.append(
                f"Energy: not measured; {self.decision.energy_problem}. See `edgefuse doctor`, or "
                "give --watts-per-core."
            )
        return "Profile", None, [*lines, *self.notes]

    def sections(self) -> list[Table]:
        times, sizes, energies, scopes = [], [], [], []
        for name, c in self.rows():
            ms, meter = c.latency_ms, c.meter or c.energy
            spans = _cells(ms.p50, ms.p95, ms.p99, c.cpu_ms, c.load_ms, c.first_call_ms)
            power = _cells(c.power_w, c.power_above_idle_w, c.energy_mj, c.energy_above_idle_mj)
            size = _cells(c.memory_mb, c.peak_memory_mb, c.library_mb, c.system_memory_mb)
            times.append([name, f"as {c.shares}" if c.shares else c.provider, *spans])
            sizes.append([name, *size])
            energies.append([name, meter, *power])
            scopes.append(f"{meter}: {c.scope or c.energy_problem}.")
        headings = ["Signal", "Provider", "p50", "p95", "p99", "CPU", "Load", "First call"]
        note = "Each in a fresh process. Signals share the library. 'System' counts an accelerator."
        tables = [
            Table("Time (ms)", headings, times, n_names=2),
            Table("Memory (MB)", ["Signal", "Own", "Peak", "Library", "System"], sizes, note),
        ]
        if any(cost.energy_mj is not None for _, cost in self.rows()):
            headings = ["Signal", "Meter", "W", "W above idle", "mJ a call", "mJ above idle"]
            note = " ".join(dict.fromkeys(scopes))
            tables.append(Table("Energy", headings, energies, note, n_names=2))
        return tables

    def _figure(self) -> Any:
        return _bar_charts({self.board.name: self})


class ProfilesReport(Report):
    """Several boards' profiles, each labelled by its file's name."""

    def __init__(self, paths: Sequence[str]) -> None:
        labels = [Path(path).stem for path in paths]
        if len(set(labels)) < len(labels):
            labels = [f"{n}: {label}" for n, label in enumerate(labels, 1)]
        self.profiles = dict(zip(labels, map(Profile.read, paths), strict=True))

    @property
    def notes(self) -> list[str]:
        """The ways in which they are not like for like."""
        profiles, notes = self.profiles.values(), []
        if len({profile.artifact_id for profile in profiles}) > 1:
            notes.append("The reports are of different artifacts.")
        if len({profile.inputs for profile in profiles}) > 1:
            notes.append("The reports used different inputs.")
        if len({profile.decision.scope for profile in profiles} - {None}) > 1:
            notes.append("The energy figures have different scopes, so they are not like for like.")
        return notes

    def to_dict(self) -> dict[str, Any]:
        reports = {label: profile.to_dict() for label, profile in self.profiles.items()}
        return {"reports": reports, "notes": self.notes}

    def heading(self) -> tuple[str, None, list[str]]:
        lines = [f"{label}: {p.board}; {p.thermal}." for label, p in self.profiles.items()]
        return "Profiles", None, lines

    def sections(self) -> list[Table]:
        costs, rows = {label: dict(p.rows()) for label, p in self.profiles.items()}, []
        for name in _row_names(self.profiles):
            for label in costs:
                if c := costs[label].get(name):
                    cells = _cells(c.latency_ms.p50, c.latency_ms.p99, c.memory_mb, c.energy_mj)
                    cells[-1] += " (estimate)" * (c.energy == "estimate")
                    rows.append([name, label, c.provider, *cells])
        headings = ["Signal", "Report", "Provider", "p50 ms", "p99 ms", "MB", "mJ"]
        return [Table("Costs", headings, rows, " ".join(self.notes), n_names=3)]

    def _figure(self) -> Any:
        return _bar_charts(self.profiles)


def _cells(*values: float | None) -> list[str]:
    return [significant(value) for value in values]


def _row_names(profiles: Mapping[str, Profile]) -> list[str]:
    signals = dict.fromkeys(name for profile in profiles.values() for name in profile.signals)
    return [*signals, "(fusion)", "(decision)"]


def _bar_charts(profiles: Mapping[str, Profile]) -> Any:
    """Draw each cost of each profile, side by side."""
    names = _row_names(profiles)
    figure = new_figure(11, 1.3 + 0.35 * len(names) * len(profiles))
    panels, height = figure.subplots(1, len(_PANELS), sharey=True), 0.8 / len(profiles)
    for axes, (title, value_of) in zip(panels, _PANELS.items(), strict=True):
        for i, (label, profile) in enumerate(profiles.items()):
            known = [
                (names.index(name), cost)
                for name, cost in profile.rows()
                if value_of(cost) is not None
            ]
            at = np.array([row for row, _ in known]) + (i + 0.5) * height - 0.4
            axes.barh(
                at, [value_of(cost) for _, cost in known], height, label=label.replace("$", r"\$")
            )
            if axes is panels[0]:
                axes.plot([cost.latency_ms.p99 for _, cost in known], at, "k|")
        is_estimate = axes is panels[-1] and any(
            p.decision.energy == "estimate" for p in profiles.values()
        )
        axes.set_xlabel(title + ", estimated" * is_estimate)
        if not axes.patches:
            axes.text(0.5, 0.5, "not measured", ha="center", transform=axes.transAxes)
            axes.set_xticks([])
    panels[0].set_yticks(range(len(names)), names, parse_math=False)
    panels[0].invert_yaxis()
    panels[0].legend(frameon=False, fontsize=8, loc="lower left", bbox_to_anchor=(0, 1))
    return figure
