"""Claimed against observed accuracy in audit logs, by site and task, with drift alarms."""

from __future__ import annotations

import dataclasses
import sqlite3
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from edgefuse.errors import ConfigError
from edgefuse.field.log import database
from edgefuse.field.log.description import description_reader
from edgefuse.field.log.entries import Entries
from edgefuse.field.log.reviewed import Stream, read_streams
from edgefuse.field.monitor.alarm import Alarm
from edgefuse.field.monitor.claims import Claims
from edgefuse.field.monitor.sensors import RECENT_ROWS, broken_sensors, shift_warnings
from edgefuse.metrics import Reliability, reliability

NO_NAME = "default"
_MOST_PERIODS = 8


@dataclass
class Band:
    """Fairly reviewed rows of similar confidence, or from one period, weighted by their chance."""

    low: float
    high: float
    n_labels: int
    claimed: float
    observed: float


@dataclass
class Health:
    """A site, or one task at it, under the artifact that it runs now.

    Attributes
    ----------
    counts : decisions, and of those: `checked` (a fair sample), `volunteered` and how many of
        those were wrong, `unchallenged`, `stopped`, and with `no_outcome`
    bands : by confidence
    periods : by time, in seconds since 1970, under every artifact
    warnings : shifts that show without labels
    sensors : {signal: what is wrong with its sensor}, as of the latest decisions
    """

    drifting: bool
    artifacts: list[str]
    counts: dict[str, int]
    ece: float | None
    bands: list[Band]
    periods: list[Band]
    alarms: list[Alarm]
    warnings: list[str]
    sensors: dict[str, str]
    tasks: dict[str, Health] = field(default_factory=dict)


@dataclass
class Monitoring:
    """Each site's health; the unnamed site or task is "default"."""

    sites: dict[str, Health]

    @property
    def drifting(self) -> bool:
        return any(site.drifting for site in self.sites.values())

    @property
    def needs_attention(self) -> bool:
        """Whether any site drifts or has a broken sensor."""
        return any(site.drifting or site.sensors for site in self.sites.values())

    def to_dict(self) -> dict[str, Any]:
        return {"drifting": self.drifting, **dataclasses.asdict(self)}


@dataclass
class _Examined:
    stream: Stream
    weights: np.ndarray
    is_current: bool
    alarms: list[Alarm] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    sensors: dict[str, str] = field(default_factory=dict)


def monitor_logs(logs: Sequence[database.LogPath], band_points: int = 10) -> Monitoring:
    """Read one log or a fleet's. Each log's labels are tested on their own."""
    if band_points not in (5, 10) or not logs:
        raise ConfigError("give at least one log, and a band of 5 or 10 points.")
    by_site: dict[str, dict[str, list[_Examined]]] = {}
    for log in dict.fromkeys(Path(log).resolve() for log in logs):
        with database.snapshot(log) as connection, np.errstate(all="ignore"):
            for found in _examine(connection, band_points):
                tasks = by_site.setdefault(found.stream.site or NO_NAME, {})
                tasks.setdefault(found.stream.task or NO_NAME, []).append(found)
    sites = {}
    for site, tasks in sorted(by_site.items()):
        sites[site] = _health([found for own in tasks.values() for found in own], band_points)
        sites[site].tasks = {task: _health(own, band_points) for task, own in sorted(tasks.items())}
    return Monitoring(sites)


def _examine(connection: sqlite3.Connection, band_points: int) -> list[_Examined]:
    described = description_reader(connection)
    streams = read_streams(connection, described)
    latest = {(stream.site, stream.task): stream for stream in streams}
    latest_at = {stream.site: stream for stream in streams}
    tests: dict[tuple[str, str], Claims] = defaultdict(lambda: Claims(band_points))

    def calibration(stream: Stream) -> tuple[str, str]:
        return described(stream.artifact).calibration_at(stream.artifact, stream.site, stream.task)

    results = []
    for stream in streams:
        description, scope = described(stream.artifact), (stream.site, stream.task)
        weights = stream.weights(stream.checked) * stream.has_label
        found = _Examined(stream, weights, calibration(stream) == calibration(latest[scope]))
        results.append(found)
        if found.is_current and not description.calibrated:
            found.warnings = ["The artifact is not calibrated, so it makes no claim to test."]
        elif found.is_current:
            tests[scope].add(connection, description, stream)
            if stream is latest[scope]:
                recent = Entries(connection, description, stream.ids[-RECENT_ROWS:])
                broken = broken_sensors(recent)
                found.alarms, found.warnings = tests[scope].alarms, shift_warnings(recent, broken)
                found.sensors = broken if stream is latest_at[stream.site] else {}
    return results


def _health(found: list[_Examined], band_points: int) -> Health:
    current = [one for one in found if one.is_current]

    def column(name: str, parts: list[_Examined] = current) -> np.ndarray:
        return np.concatenate(
            [one.weights if name == "weights" else getattr(one.stream, name) for one in parts]
        )

    weights, right, checked = column("weights"), column("right"), column("checked")
    volunteered, fair = checked & (weights == 0), weights > 0
    tallies = {
        "checked": fair,
        "volunteered": volunteered,
        "volunteered_wrong": volunteered & ~right,
        "unchallenged": column("unchallenged"),
        "stopped": column("stopped"),
        "no_outcome": column("unanswered"),
    }
    counts = {"decisions": len(weights)} | {name: int(rows.sum()) for name, rows in tallies.items()}
    ece, bands = None, []
    if fair.any():
        claims = (column("confidence")[fair], right[fair])
        n_bands = 100 // band_points
        weighted = reliability(*claims, weights[fair], bins=n_bands)
        ece, bands = weighted.ece, _bands(weighted, reliability(*claims, bins=n_bands).counts)
    alarms = [alarm for one in current for alarm in one.alarms]
    return Health(
        bool(alarms),
        list(dict.fromkeys(one.stream.artifact for one in current)),
        counts,
        ece,
        bands,
        _periods(*(column(name, found) for name in ("time", "confidence", "right", "weights"))),
        alarms,
        list(dict.fromkeys(warning for one in current for warning in one.warnings)),
        {name: problem for one in current for name, problem in one.sensors.items()},
    )


def _bands(table: Reliability, counts: np.ndarray) -> list[Band]:
    columns = (table.edges[:-1], table.edges[1:], counts.astype(int), table.claimed, table.observed)
    return [
        Band(*row) for row in zip(*(column.tolist() for column in columns), strict=True) if row[2]
    ]


def _periods(
    time_s: np.ndarray, confidence: np.ndarray, right: np.ndarray, weights: np.ndarray
) -> list[Band]:
    """Split the labels into periods that hold equally many."""
    order = np.flatnonzero(weights)[np.argsort(time_s[weights > 0], kind="stable")]
    return [
        Band(
            float(time_s[rows[0]]),
            float(time_s[rows[-1]]),
            len(rows),
            float(np.average(confidence[rows], weights=weights[rows])),
            float(np.average(right[rows], weights=weights[rows])),
        )
        for rows in np.array_split(order, max(1, min(_MOST_PERIODS, len(order) // 50)))
        if len(rows)
    ]
