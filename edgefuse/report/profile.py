"""Profiles as people read them: one board's, or several side by side."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from edgefuse.profiling.result import Cost, Profile
from edgefuse.report.figures import new_figure
from edgefuse.report.page import Level, Report
from edgefuse.report.tables import TextTable, significant

_PANELS = ("Latency, p50 with p99 (ms)", "Memory, without the library (MB)", "Energy per call (mJ)")


class ProfileReport(Report, Profile):
    """What `edgefuse.profile` returns."""

    def heading(self) -> tuple[str, Level, list[str]]:
        lines = [
            f"{self.artifact} on {self.board}, with {self.inputs} inputs; {self.thermal}. "
            f"A decision takes {significant(self.decision.latency_ms.p50)} ms."
        ]
        if self.decision.energy_mj is None:
            lines.append(
                f"Energy: not measured; {self.decision.energy_problem}. See `edgefuse doctor`, or "
                "give --watts-per-core."
            )
        return "Profile", "", [*lines, *self.notes]

    def sections(self) -> list[TextTable]:
        times = []
        sizes = []
        energies = []
        scopes = []
        for name, c in self.rows():
            ms = c.latency_ms
            meter = c.meter or c.energy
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
            TextTable("Time (ms)", headings, times, n_names=2),
            TextTable("Memory (MB)", ["Signal", "Own", "Peak", "Library", "System"], sizes, note),
        ]
        if any(cost.energy_mj is not None for _, cost in self.rows()):
            headings = ["Signal", "Meter", "W", "W above idle", "mJ a call", "mJ above idle"]
            note = " ".join(dict.fromkeys(scopes))
            tables.append(TextTable("Energy", headings, energies, note, n_names=2))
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
        profiles = self.profiles.values()
        notes = []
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

    def heading(self) -> tuple[str, Level, list[str]]:
        lines = [f"{label}: {p.board}; {p.thermal}." for label, p in self.profiles.items()]
        return "Profiles", "", lines

    def sections(self) -> list[TextTable]:
        rows = [
            [name, label, c.provider, *_cells(*_drawn(c)), c.energy]
            for name, label, c in _interleaved(self.profiles)
        ]
        headings = ["Signal", "Report", "Provider", "p50 ms", "p99 ms", "MB", "mJ", "Energy is"]
        return [TextTable("Costs", headings, rows, " ".join(self.notes), n_names=3)]

    def _figure(self) -> Any:
        return _bar_charts(self.profiles)


def _cells(*values: float | None) -> list[str]:
    return [significant(value) for value in values]


def _drawn(cost: Cost) -> tuple[float | None, ...]:
    return cost.latency_ms.p50, cost.latency_ms.p99, cost.memory_mb, cost.energy_mj


def _interleaved(profiles: Mapping[str, Profile]) -> list[tuple[str, str, Cost]]:
    """Return each cost with its name and its profile's label, those of one name together."""
    names = [name for profile in profiles.values() for name in profile.signals]
    names += ["(fusion)", "(decision)"]
    costs = [(name, label, cost) for label, p in profiles.items() for name, cost in p.rows()]
    return sorted(costs, key=lambda found: names.index(found[0]))


def _bar_charts(profiles: Mapping[str, Profile]) -> Any:
    """Draw each cost of each profile, side by side."""
    costs = _interleaved(profiles)
    names = [f"{name}, {label}" if len(profiles) > 1 else name for name, label, _ in costs]
    colours = [f"C{list(profiles).index(label)}" for _, label, _ in costs]
    p50, p99, memory, energy = np.array([_drawn(cost) for _, _, cost in costs], float).T
    figure = new_figure(11, 1 + 0.35 * len(costs))
    panels = times, _, energies = figure.subplots(1, len(_PANELS), sharey=True)
    at = range(len(costs))
    for axes, title, values in zip(panels, _PANELS, (p50, memory, energy), strict=True):
        axes.barh(at, values, color=colours)
        axes.set_xlabel(title)
    times.plot(p99, at, "k|")
    times.set_yticks(at, names, parse_math=False)
    times.invert_yaxis()
    energies.set_title(" or ".join(sorted({cost.energy for _, _, cost in costs})))
    return figure
