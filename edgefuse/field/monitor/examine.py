"""Claimed against observed accuracy in audit logs, by site and task, with drift alarms."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from edgefuse.errors import ConfigError
from edgefuse.field.log import database
from edgefuse.field.log.reviewed import Stream, read_streams
from edgefuse.field.monitor.alarm import Alarm
from edgefuse.field.monitor.claims import Claims
from edgefuse.field.monitor.sensors import RECENT_ROWS, broken_sensors, shift_warnings
from edgefuse.metrics import bin_rows, reliability

NO_NAME = "default"
_MOST_PERIODS = 8
_LEAST_PERIOD_LABELS = 50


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


class _Examined(NamedTuple):
    """A stream, and what was found at its site and task if it is the latest there."""

    stream: Stream
    is_current: bool
    alarms: list[Alarm]
    warnings: list[str]
    sensors: dict[str, str]


def monitor_logs(logs: Sequence[database.LogPath], band_points: int) -> Monitoring:
    """Read one log or a fleet's. Each log's labels are tested on their own."""
    if band_points not in (5, 10) or not logs:
        raise ConfigError("give at least one log, and a band of 5 or 10 points.")
    n_bands = 100 // band_points
    by_site: dict[str, dict[str, list[_Examined]]] = {}
    for log in dict.fromkeys(Path(log).resolve() for log in logs):
        with database.opened(log) as connection, np.errstate(all="ignore"):
            for found in _examine(read_streams(connection), n_bands):
                tasks = by_site.setdefault(found.stream.site or NO_NAME, {})
                tasks.setdefault(found.stream.task or NO_NAME, []).append(found)
    sites = {}
    for site, tasks in sorted(by_site.items()):
        sites[site] = _health([*chain(*tasks.values())], n_bands)
        sites[site].tasks = {task: _health(tasks[task], n_bands) for task in sorted(tasks)}
    return Monitoring(sites)


def _examine(streams: list[Stream], n_bands: int) -> Iterator[_Examined]:
    latest = {(stream.site, stream.task): stream for stream in streams}
    latest_at = {stream.site: stream for stream in streams}
    claims = {scope: Claims(n_bands) for scope in latest}
    for stream in streams:
        scope = stream.site, stream.task
        is_current = stream.calibration == latest[scope].calibration
        alarms, warnings, sensors = [], [], {}
        if is_current and not stream.description.calibrated:
            warnings = ["The artifact is not calibrated, so it makes no claim to test."]
        elif is_current:
            claims[scope].add(stream)
            if stream is latest[scope]:
                recent = stream.entries(slice(-RECENT_ROWS, None))
                broken = broken_sensors(recent)
                alarms, warnings = claims[scope].alarms, shift_warnings(recent, broken)
                sensors = broken if stream is latest_at[stream.site] else {}
        yield _Examined(stream, is_current, alarms, warnings, sensors)


def _health(found: list[_Examined], n_bands: int) -> Health:
    counts: Counter[str] = Counter()
    labels = []  # for each stream, (5, labels)
    for stream, is_current, *_ in found:
        weights = stream.weights(stream.checked) * stream.has_label
        is_fair = weights > 0
        columns = stream.time, stream.confidence, stream.right, weights, is_fair & is_current
        labels.append(np.array(columns)[:, is_fair])
        volunteered = stream.checked & ~is_fair
        tallies = {
            "decisions": stream.ids,
            "checked": is_fair,
            "volunteered": volunteered,
            "volunteered_wrong": volunteered & ~stream.right,
            "unchallenged": stream.unchallenged,
            "stopped": stream.stopped,
            "no_outcome": stream.no_outcome,
        }
        for name, rows in tallies.items():
            counts[name] += int(np.count_nonzero(rows)) * is_current
    time_s, confidence, right, weights, current = np.hstack(labels)

    def band(low: float, high: float, rows: np.ndarray) -> Band:
        shares = (float(np.average(x[rows], weights=weights[rows])) for x in (confidence, right))
        return Band(float(low), float(high), len(rows), *shares)

    ece, bands, periods = None, [], []
    if len(own := np.flatnonzero(current)):
        ece = reliability(confidence[own], right[own], weights[own], bins=n_bands).ece
        edges, index = bin_rows(confidence[own], n_bands, False)
        bands = [band(edges[i], edges[i + 1], own[index == i]) for i in np.unique(index)]
    if len(order := np.argsort(time_s, kind="stable")):
        n_periods = np.clip(len(order) // _LEAST_PERIOD_LABELS, 1, _MOST_PERIODS)
        periods = [band(*time_s[rows[[0, -1]]], rows) for rows in np.array_split(order, n_periods)]  # type: ignore[call-arg]
    alarms = [alarm for one in found for alarm in one.alarms]
    return Health(
        bool(alarms),
        list(dict.fromkeys(one.stream.artifact for one in found if one.is_current)),
        dict(counts),
        ece,
        bands,
        periods,
        alarms,
        list(dict.fromkeys(warning for one in found for warning in one.warnings)),
        {name: problem for one in found for name, problem in one.sensors.items()},
    )
