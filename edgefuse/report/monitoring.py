"""The monitor's result as people read it."""

from __future__ import annotations

from datetime import datetime, timezone
from functools import partial
from typing import Any

import numpy as np

from edgefuse.evaluation.intervals import wilson
from edgefuse.evaluation.result import Bin
from edgefuse.field.monitor.examine import NO_NAME, Band, Health, Monitoring
from edgefuse.report.diagrams import diagonal, points
from edgefuse.report.figures import BLUE, GREY, ORANGE, new_figure
from edgefuse.report.page import FigureSection, Level, Report
from edgefuse.report.tables import TextTable, number, percent

_HEADINGS = ["Labels", "Claimed", "Observed", "Gap"]
_COUNTS = ("decisions", "checked", "volunteered", "volunteered_wrong", "unchallenged", "no_outcome")


class MonitoringReport(Report, Monitoring):
    """What `edgefuse.monitor` returns."""

    def heading(self) -> tuple[str, Level, list[str]]:
        return "Calibration in the field", "bad" if self.needs_attention else "good", findings(self)

    def sections(self) -> list[TextTable | FigureSection]:
        sections: list[TextTable | FigureSection] = [overview(self)]
        for name, site in self.sites.items():
            if site.bands:
                sections.append(
                    FigureSection(f"Site {name}", [partial(sites_figure, {name: site})])
                )
                sections += details(name, site)
        return sections

    def _figure(self) -> Any:
        return sites_figure(self.sites)


def findings(result: Monitoring) -> list[str]:
    """Return the broken sensors, the alarms or that there is no drift, then the warnings."""
    scopes = _scopes(result)
    lines = [f"Drift at {name}: {alarm}." for name, health in scopes for alarm in health.alarms]
    broken = [
        f"Broken sensor at {name}: {problem}."
        for name, site in result.sites.items()
        for problem in dict.fromkeys(site.sensors.values())
    ]
    if lines:
        advice = "Fix the sensor first." if broken else "Check the sensors."
        lines.append(f"{advice} `edgefuse recalibrate` then fits a correction from the log.")
    elif n_checked := sum(health.counts["checked"] for _, health in scopes):
        lines.append(
            f"No drift shows so far. Checked decisions: {n_checked:,}. It takes dozens to show a "
            "large change, and hundreds or more to show a small one."
        )
    else:
        lines.append(
            "No reviewed decisions yet, so confidence is untested. Record outcomes with `edgefuse "
            "review` or `edgefuse feedback`."
        )
    warnings = [f"At {name}: {warning}" for name, health in scopes for warning in health.warnings]
    return [*broken, *lines, *warnings]


def overview(result: Monitoring) -> TextTable:
    rows = [
        [name, _state(health), number(health.ece), *(f"{health.counts[key]:,}" for key in _COUNTS)]
        for name, health in _scopes(result)
    ]
    headings = ["Site", "State", "ECE", *(key.replace("_", " ").capitalize() for key in _COUNTS)]
    note = (
        "ECE is the average gap between confidence and accuracy. It uses only the checked "
        "decisions, which are a fair sample; volunteered feedback is not."
    )
    return TextTable("Sites", headings, rows, note, n_names=2)


def details(site: str, health: Health) -> list[TextTable]:
    """Return a site's bands for each task, and its record over time."""
    tables = []
    for task, own in health.tasks.items():
        name = _name(site, task)
        bands = [_row(f"{100 * b.low:.0f}-{100 * b.high:.0f}%", b) for b in own.bands]
        tables.append(TextTable(f"{name}: by confidence", ["Band", *_HEADINGS], bands))
        if len(own.periods) > 1:
            periods = [
                _row(f"{datetime.fromtimestamp(p.low, timezone.utc):%Y-%m-%d %H:%M}", p)
                for p in own.periods
            ]
            tables.append(TextTable(f"{name}: over time", ["From (UTC)", *_HEADINGS], periods))
    return tables


def sites_figure(sites: dict[str, Health]) -> Any:
    """A row for each site: claimed against observed by band, and over time."""
    figure = new_figure(8, 3.2 * max(len(sites), 1))
    for row, (name, site) in enumerate(sites.items()):
        by_band, by_time = (figure.add_subplot(len(sites), 2, 2 * row + i) for i in (1, 2))
        bins = [
            Bin(b.low, b.high, b.n_labels, b.claimed, b.observed, wilson(b.observed, b.n_labels))
            for b in site.bands
        ]
        diagonal(by_band)
        points(by_band, bins, ORANGE if site.drifting else BLUE, name)
        by_band.set(xlabel="Claimed (%)", ylabel="Observed (%)")
        by_band.set_title(name[:40], parse_math=False)
        x = np.arange(1, len(site.periods) + 1)
        by_time.plot(x, [100 * p.claimed for p in site.periods], "o--", c=GREY, label="claimed")
        by_time.plot(x, [100 * p.observed for p in site.periods], "o-", c=BLUE, label="observed")
        by_time.set(xlabel="Period", ylabel="Right (%)", xticks=x)
        by_time.legend()
    return figure


def _state(health: Health) -> str:
    if health.drifting:
        return "drifting"
    if health.sensors:
        return "broken sensor"
    return "ok" if health.counts["checked"] else "untested"


def _row(name: str, band: Band) -> list[str]:
    gap = f"{100 * (band.observed - band.claimed):+.1f}"
    return [name, f"{band.n_labels:,}", percent(band.claimed), percent(band.observed), gap]


def _scopes(result: Monitoring) -> list[tuple[str, Health]]:
    return [
        (_name(site, task), own)
        for site, health in result.sites.items()
        for task, own in health.tasks.items()
    ]


def _name(site: str, task: str) -> str:
    return site if task == NO_NAME else f"{site}, task {task}"
