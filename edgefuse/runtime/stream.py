"""What carries over between decisions: `history` by site and group, fault detection by site."""

from __future__ import annotations

import threading
from collections.abc import Mapping

import numpy as np

from edgefuse.artifact import Artifact
from edgefuse.artifact.signature import signature
from edgefuse.fusion.arrays import block_rows
from edgefuse.fusion.history import History
from edgefuse.fusion.outputs import Outputs
from edgefuse.health.frozen import FrozenInputs
from edgefuse.health.ranges import pulled_in
from edgefuse.health.watch import HealthState, Watch

# Early exit would let a frozen first stage hide the others, so they are run for the watch alone on
# one row in this many: too few to set the 95th percentile of latency. It is prime, so as not to
# fall in step with a periodic stream.
AUDIT_PERIOD = 23
_MOST_SITES = 1024  # beyond this, the one that has been silent longest starts afresh


class Stream:
    """A runtime has one for its life. A batch has one of its own, unless it is live.

    Attributes
    ----------
    histories : by signal index. Hold `lock` while using one
    """

    def __init__(self, artifact: Artifact, watch: bool) -> None:
        self.watches = watch and artifact.health is not None
        self.lock = threading.Lock()
        self.histories = {
            s: History(artifact.fuser, spec.half_life_s, spec.max_age_s)
            for s, spec in enumerate(artifact.config.signals.values())
            if spec.half_life_s is not None
        }
        self._artifact = artifact
        self._sites: dict[str, SiteHealth] = {}

    def at(self, site: str) -> SiteHealth:
        with self.lock:
            health = self._sites.pop(site, None) or SiteHealth(self._artifact)
            self._sites[site] = health  # so that the sites are in the order of their last use
            if len(self._sites) > _MOST_SITES:
                del self._sites[next(iter(self._sites))]
            return health

    def inherit_health(self, old: Stream) -> None:
        """Carry on from what another artifact's stream knows of the signals that are unchanged."""
        if not self.watches:
            return
        new, before = self._artifact, old._artifact
        unchanged = [
            name
            for name in new.config.signals.keys() & before.config.signals.keys()
            if signature(new, name) == signature(before, name)
            and new.config.readings_of(name) == before.config.readings_of(name)
        ]
        for site, known in old._by_site():
            health = self.at(site)
            health.watch.inherit(known.watch, unchanged)
            health.frozen.runs = known.frozen.runs.copy()
            health.frozen.renew()

    def alarms(self) -> dict[str, dict[str, str]]:
        """Return {site: {signal: what is wrong}}."""
        return {site: health.alarms for site, health in self._by_site()}

    def _by_site(self) -> list[tuple[str, SiteHealth]]:
        with self.lock:
            return list(self._sites.items())


class SiteHealth:
    """One site's watch, and the rows that wait for its next update. Any thread may call it."""

    def __init__(self, artifact: Artifact) -> None:
        assert artifact.health is not None
        # Corrections act on the fused log-odds, so the signals compare alike at every site.
        self._fuser = artifact.fuser
        self._ranges = artifact.health.output_ranges(artifact.config)
        self.watch = Watch(artifact.config, artifact.fuser, artifact.health)
        self.frozen = FrozenInputs(artifact.config)
        self.block_rows = block_rows(artifact.fuser.values_per_row)
        self._waiting: list[Outputs] = []
        self._n_waiting = 0
        self._lock = threading.Lock()

    @property
    def alarms(self) -> dict[str, str]:
        """{signal: what is wrong}."""
        return self.watch.state.alarms | self.frozen.state.alarms

    @property
    def rows_until_update(self) -> int:
        """How many further rows are sure to be decided under the watch's present state."""
        return max(self.watch.rows_until_update - self._n_waiting, 1)

    def next_audited(self) -> slice:
        """Return which of the next rows need every signal, despite early exit."""
        period = AUDIT_PERIOD if self.watch.state.is_calm else 1
        return slice(-(self.watch.n_rows + self._n_waiting + 1) % period, None, period)

    def follow_inputs(self, digests: np.ndarray, time_s: np.ndarray) -> list[HealthState]:
        """Take the next rows' digests (rows, readings) and times. Return the state on each."""
        with self._lock:
            return list(map(self.frozen.follow, digests.tolist(), time_s.tolist()))

    def follow(self, outputs: Outputs) -> list[tuple[int, HealthState]]:
        """Take the site's next rows. Return each run of them: its length, and the state on it."""
        with self._lock:
            n_earlier = self._n_waiting
            self._waiting.append(outputs)
            self._n_waiting += outputs.n_rows
            if self._n_waiting < self.watch.rows_until_update:
                return [(outputs.n_rows, self.watch.state)]
            rows = pulled_in(Outputs.joined(self._waiting), self._ranges)
            self._waiting = []
            self._n_waiting = 0
            evidence, quality = self._fuser.alone(rows)
            (n_rows, state), *later = self.watch.observe(evidence, quality > 0, rows.odd)
            return [(n_rows - n_earlier, state), *later]


def joined_alarms(by_site: Mapping[str, Mapping[str, str]]) -> dict[str, str]:
    """Return {signal: what is wrong}, naming each site."""
    found: dict[str, list[str]] = {}
    for site, alarms in sorted(by_site.items()):
        for name, problem in alarms.items():
            found.setdefault(name, []).append(f"{problem} (at {site})" if site else problem)
    return {name: ". ".join(problems) for name, problems in found.items()}
