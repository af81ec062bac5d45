"""What each of a site's sources is to an artifact."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

from edgefuse.config.spec import Config, SignalSpec
from edgefuse.data.messages import MessageReader
from edgefuse.field.sources.spec import SiteSpec
from edgefuse.fusion import reasons

LONGEST_REUSE_S = 1.0
# AudioMoth and Song Meter write 20240501_053000. A Song Meter that is set by GPS puts a $ between.
_DATE_AND_TIME = re.compile(r"(?<!\d)([12]\d{7})[_$](\d{6})(?!\d)")


def started_at(recording: Path) -> datetime | None:
    """Return the date and time in a recording's name, if it has them."""
    if found := _DATE_AND_TIME.search(recording.name):
        with suppress(ValueError):
            return datetime.strptime(found.expand(r"\1 \2"), "%Y%m%d %H%M%S")
    return None


class Roles:
    """Worked out once for a site and a config.

    Attributes
    ----------
    reader : turns the values of a message into readings
    state : readings that hold until they change, and so outlive a visit
    context : readings that only `context` signals take
    reports : readings that come as messages, each of which may tell of a new visitor
    awaited : signals whose sources report afresh in each visit
    """

    def __init__(self, config: Config, site: SiteSpec, task: str) -> None:
        self.reader = MessageReader(config)
        self._takers: dict[str, dict[str, SignalSpec]] = defaultdict(dict)  # by reading
        for signal, spec in config.signals.items():
            for name in config.readings_of(signal):
                self._takers[name][signal] = spec
        self._sources = sources = site.sources
        values = {name: x.value for name, x in sources.items() if x.value is not None}
        self._values = self.reader.read(values)
        self._starts = [started_at(Path(x.address)) for x in sources.values() if x.is_recording]
        self.task = config.task_named(site.task) or task
        self.state = {name for name in sources if sources[name].is_state}
        self.context = {
            name for name in config.readings if all(s.context for s in self._takers[name].values())
        }
        self.reports = {
            name
            for name in config.readings
            if any(not s.context and not s.traits.is_value for s in self._takers[name].values())
        } - {name for name in sources if sources[name].address or sources[name].is_state}
        fresh = {name for name in sources if sources[name].video or name not in site.opens}
        self.awaited = {s for name in fresh - self.state - self.context for s in self._takers[name]}

    def max_age_s(self, source: str) -> float | None:
        """Return how long a source's reading lasts; None for the default."""
        declared_s = [spec.max_age_s for spec in self._takers[source].values() if spec.max_age_s]
        return self._sources[source].max_age_s or min(declared_s, default=None)

    def longest_reuse_s(self, source: str) -> float:
        """Return how long the outputs for a video's frame may stand."""
        if any(spec.keep_state for spec in self._takers[source].values()):
            return 0  # such a model must see every frame
        return min(LONGEST_REUSE_S, self.max_age_s(source) or LONGEST_REUSE_S)

    def readings_now(self, played_s: float | None) -> Iterator[tuple[str, Any]]:
        """Return `standing_readings` by the site's recordings' clock, or else by local time."""
        if not self._starts:
            return self.standing_readings(datetime.now(), 0)
        return self.standing_readings(next(filter(None, self._starts), None), played_s or 0)

    def standing_readings(
        self, started: datetime | None, later_s: float
    ) -> Iterator[tuple[str, Any]]:
        """Yield each `value` source's name and value, and each clock's if the start is known."""
        yield from self._values.items()
        for name, source in self._sources.items():
            if source.clock and started:
                now = started + timedelta(seconds=later_s)
                specs = self._takers[name].values()
                is_whole = any(spec.traits.is_category and not spec.period for spec in specs)
                readings = {
                    "hour": now.hour if is_whole else round(now.hour + now.minute / 60, 2),
                    "weekday": now.weekday(),
                    "week": 4 * (now.month - 1) + min((now.day + 6) // 7, 4),  # as BirdNET counts
                    "month": now.month,
                }
                yield name, readings[source.clock]

    def in_force(self, readings: Mapping[str, Any], missing: Mapping[str, str]) -> dict[str, Any]:
        """Leave out the readings that had expired, and so played no part."""
        return {
            name: readings[name]
            for name in readings
            if any(missing.get(s) != reasons.EXPIRED for s in self._takers[name])
        }
