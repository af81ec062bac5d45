"""What each of a site's sources is to an artifact."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any

from edgefuse.config.spec import Config
from edgefuse.field.sources.spec import SiteSpec
from edgefuse.fusion import reasons

LONGEST_REUSE_S = 1.0


class Roles:
    """Worked out once for a site and a config.

    Attributes
    ----------
    state : readings that hold until they change, and so outlive a visit
    context : readings that only `context` signals take
    awaited : signals whose sources report afresh in each visit
    max_age_s : by source, how long its reading lasts; None for the default
    longest_reuse_s : by video source, how long its models' outputs may stand
    """

    def __init__(self, config: Config, site: SiteSpec, task: str) -> None:
        sources, signals = site.sources, config.signals
        self.task = config.task_named(site.task) or task
        self._takers = takers = {
            name: {s: spec for s, spec in signals.items() if name in config.readings_of(s)}
            for name in (*config.readings, *sources)
        }
        self.state = {name for name, source in sources.items() if source.is_state}
        self.context = {n for n in config.readings if all(s.context for s in takers[n].values())}
        fresh = {name for name, source in sources.items() if source.video or name not in site.opens}
        self.awaited = {s for name in fresh - self.state - self.context for s in takers[name]}
        self.max_age_s: dict[str, float | None] = {}
        self.longest_reuse_s: dict[str, float] = {}
        for name, source in sources.items():
            specs = takers[name].values()
            declared_s = min((spec.max_age_s for spec in specs if spec.max_age_s), default=None)
            self.max_age_s[name] = source.max_age_s or declared_s
            if source.video:
                # A model that keeps state must see every frame.
                most_s = 0 if any(spec.keep_state for spec in specs) else LONGEST_REUSE_S
                self.longest_reuse_s[name] = min(most_s, self.max_age_s[name] or most_s)
        self._clocks = {name: source.clock for name, source in sources.items() if source.clock}

    def clock_readings(self) -> dict[str, float]:
        """Return each clock source's value now, in local time."""
        readings: dict[str, float] = {}
        for name, part in self._clocks.items():
            now, specs = time.localtime(), self._takers[name].values()
            is_whole = any(spec.traits.is_category and not spec.period for spec in specs)
            hour = now.tm_hour if is_whole else round(now.tm_hour + now.tm_min / 60, 2)
            readings[name] = {"hour": hour, "weekday": now.tm_wday, "month": now.tm_mon}[part]
        return readings

    def in_force(self, media: Mapping[str, Any], missing: Mapping[str, str]) -> dict[str, Any]:
        """Leave out the pictures and sounds that had expired, and so played no part."""
        return {
            name: reading
            for name, reading in media.items()
            if any(missing.get(s) != reasons.EXPIRED for s in self._takers.get(name, ()))
        }
