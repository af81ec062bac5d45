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
from edgefuse.field.log.description import Description, description_reader, skipped_signals
from edgefuse.field.log.reviewed import Stream, read_columns, read_streams
from edgefuse.field.monitor.alarm import Alarm, DriftTest
from edgefuse.fusion.softmax import top_classes
from edgefuse.fusion.spread import shifts, spread_of
from edgefuse.metrics import Reliability, reliability

NO_NAME = "default"
_RECENT_ROWS, _LEAST_RECENT_ROWS, _MOST_PERIODS = 2000, 100, 8
_MISSING_SHIFT, _OUTPUT_SHIFT = 0.15, 0.2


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
    """

    drifting: bool
    artifacts: list[str]
    counts: dict[str, int]
    ece: float | None
    bands: list[Band]
    periods: list[Band]
    alarms: list[Alarm]
    warnings: list[str]
    tasks: dict[str, Health] = field(default_factory=dict)


@dataclass
class Monitoring:
    """Each site's health; the unnamed site or task is "default"."""

    sites: dict[str, Health]

    @property
    def drifting(self) -> bool:
        return any(site.drifting for site in self.sites.values())

    def to_dict(self) -> dict[str, Any]:
        return {"drifting": self.drifting, **dataclasses.asdict(self)}


@dataclass
class _Examined:
    stream: Stream
    weights: np.ndarray
    is_current: bool
    alarm: Alarm | None = None
    warnings: list[str] = field(default_factory=list)


def monitor_logs(logs: Sequence[database.LogPath], band_points: int = 10) -> Monitoring:
    """Read one log or a fleet's. Each log's labels are tested on their own."""
    if band_points not in (5, 10) or not logs:
        raise ConfigError("give at least one log, and a band of 5 or 10 points.")
    by_site: dict[str, dict[str, list[_Examined]]] = {}
    for log in dict.fromkeys(Path(log).resolve() for log in logs):
        with database.opened(log) as connection:
            for found in _examine(connection, band_points):
                tasks = by_site.setdefault(found.stream.site or NO_NAME, {})
                tasks.setdefault(found.stream.task or NO_NAME, []).append(found)
    sites = {}
    for site, tasks in sorted(by_site.items()):
        sites[site] = _health([found for own in tasks.values() for found in own], band_points)
        sites[site].tasks = {task: _health(own, band_points) for task, own in sorted(tasks.items())}
    return Monitoring(sites)


def signal_that_moved(
    connection: sqlite3.Connection, description: Description, ids: np.ndarray
) -> str | None:
    """Return the signal whose own confidence is furthest from its accuracy on these rows."""
    rows = read_columns(connection, "missing, outputs, extras, true_label", ids[-_RECENT_ROWS:])
    rows = [row for row in rows if row[3] is not None]
    index = {name: k for k, name in enumerate(description.config.classes)}
    outputs, truth = (
        description.unpacked([row[:3] for row in rows]),
        np.array([index[row[3]] for row in rows]),
    )
    gaps = {}
    for s, name in enumerate(description.signatures):
        scores, used = description.fuser.scores(outputs.only(np.arange(len(outputs.values)) == s))
        if used[:, s].any():
            labels, confidence = top_classes(scores)
            gaps[name] = abs((confidence - (labels == truth))[used[:, s]].sum())
    return max(gaps, key=gaps.__getitem__, default=None)


def _examine(connection: sqlite3.Connection, band_points: int) -> list[_Examined]:
    connection.execute("BEGIN")  # one snapshot, though decisions go on
    streams = read_streams(connection)
    latest = {(stream.site, stream.task): stream for stream in streams}
    described = description_reader(connection)
    tests: dict[tuple[str, str], DriftTest] = defaultdict(lambda: DriftTest(band_points))

    def calibration(stream: Stream) -> str:  # enrolling leaves it as it was, drift and all
        return described(stream.artifact).enrolled_from or stream.artifact

    results = []
    for stream in streams:
        weights, last = (
            stream.weights(stream.checked) * stream.has_label,
            latest[stream.site, stream.task],
        )
        found = _Examined(stream, weights, calibration(stream) == calibration(last))
        results.append(found)
        if not found.is_current:
            continue
        description = described(stream.artifact)
        if not description.calibrated:
            found.warnings = ["The artifact is not calibrated, so it makes no claim to test."]
            continue
        if stream is last:
            found.warnings = _shifts(connection, description, stream.ids[-_RECENT_ROWS:])
        # Where nearly every action has an outcome, silence can hide errors but cannot invent them.
        answered = stream.weights(stream.checked | (stream.unchallenged & stream.acted))
        counted = ((answered > 0) & stream.has_label) | (weights > 0)
        if (test := tests[stream.site, stream.task]).alarm is not None:
            continue
        columns = (
            stream.confidence,
            stream.right | stream.unchallenged,
            stream.ids,
            stream.checked,
        )
        for row in zip(*(column[counted].tolist() for column in columns), strict=True):
            test.add(*row)
        found.alarm = test.alarm
        if test.alarm is not None:
            since = stream.ids[counted & (stream.ids >= test.alarm.first_id)]
            test.alarm.signal = signal_that_moved(connection, description, since[:_RECENT_ROWS])
    return results


def _shifts(connection: sqlite3.Connection, description: Description, ids: np.ndarray) -> list[str]:
    """Compare the latest outputs with those of fitting."""
    if len(ids) < _LEAST_RECENT_ROWS:
        return []
    rows, warnings = read_columns(connection, "missing, outputs, extras", ids), []
    outputs, noise = description.unpacked(rows), 1.5 / len(rows) ** 0.5
    # Early exit keeps the hard rows for its later signals, so their outputs are not comparable.
    skipped = {name for missing in {row[0] for row in rows} for name in skipped_signals(missing)}
    for s, name in enumerate(description.signatures):
        before = description.baseline.get(name)
        if before is None or name in skipped:
            continue
        present = outputs.present[:, s]
        now = spread_of(outputs.values[s], present, before)
        missing, moved = shifts(before, now)
        if abs(missing) > _MISSING_SHIFT + noise / 2:
            warnings.append(
                f"{name!r} is missing from {now[0]:.0%} of recent decisions, against "
                f"{before[0]:.0%} in fitting."
            )
        if moved > _OUTPUT_SHIFT + 1.5 / max(present.sum(), 1) ** 0.5:
            warnings.append(
                f"The outputs of {name!r} have shifted: {moved:.0%} of them lie elsewhere than in "
                "fitting."
            )
    return warnings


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
        "no_outcome": column("outcome") == 0,
    }
    counts = {"decisions": len(weights)} | {name: int(rows.sum()) for name, rows in tallies.items()}
    ece, bands = None, []
    if fair.any():
        claims = (column("confidence")[fair], right[fair])
        weighted = reliability(*claims, weights[fair], bins=100 // band_points)
        ece, bands = (
            weighted.ece,
            _bands(weighted, reliability(*claims, bins=100 // band_points).counts),
        )
    alarms = [one.alarm for one in current if one.alarm is not None]
    return Health(
        bool(alarms),
        list(dict.fromkeys(one.stream.artifact for one in current)),
        counts,
        ece,
        bands,
        _periods(*(column(name, found) for name in ("time", "confidence", "right", "weights"))),
        alarms,
        list(dict.fromkeys(warning for one in current for warning in one.warnings)),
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
