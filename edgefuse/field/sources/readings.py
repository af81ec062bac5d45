"""The readings that are in force at one site, and the decision on them."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from typing import Any

from edgefuse.field.sources.payloads import check_decoded_size
from edgefuse.field.sources.roles import Roles
from edgefuse.field.sources.visit import Candidate
from edgefuse.fusion import reasons
from edgefuse.runtime import Decision, Runtime
from edgefuse.runtime.latest import Latest
from edgefuse.runtime.scheduler import clock_s

_STREAM_GAP_S = 0.5  # messages that come faster are one stream, and no new occasion
_OCCASION_S = 5.0  # for which other sensors' first reports belong to an occasion


class SiteReadings:
    """Call `use` before anything else.

    Attributes
    ----------
    common : another site's readings, which count here too until newer ones come
    media : by reading, what to store with a question
    released : the `on_change` readings that are a button's last press, and so no lasting state
    standing : the last decision that may be repeated; None once a reading has changed
    """

    def __init__(self, site: str, clock: Callable[[], float]) -> None:
        self.common: SiteReadings | None = None
        self.media: dict[str, Any] = {}
        self.released: set[str] = set()
        self._site = site
        self._clock = clock
        self._are_restated: set[bool] = set()  # of each reading since the last decision
        self._reported_s: dict[str, float] = {}  # by reading
        self._occasion_s = -math.inf

    def use(self, runtime: Runtime, roles: Roles) -> None:
        """Decide with this runtime from now on, starting with no readings."""
        self._runtime = runtime
        self._roles = roles
        clock = None if self._clock is clock_s else self._clock
        self.latest = Latest(runtime.artifact.config, runtime.signals, clock, in_order=True)
        self.standing: Decision | None = None

    @property
    def occasion_s(self) -> float:
        """When messages last began to tell of something new, such as the next visitor."""
        return max(self._occasion_s, (self.common or self)._occasion_s)

    @property
    def is_restated(self) -> bool:
        """Whether readings have come since the last decision, and none told of a change."""
        return self._are_restated == {True}

    def take(
        self,
        name: str,
        reading: Any,
        age_s: float = 0.0,
        max_age_s: float | None = None,
        is_restated: bool = False,
        ref: str | None = None,
    ) -> None:
        """Keep a reading, or withdraw it with None. One that `is_restated` tells of no change."""
        if name not in self.latest.names:
            return
        if isinstance(reading, bytes) and name in self._runtime.media:
            check_decoded_size(reading, self._runtime.media[name])
        self._borrow()  # a quality may be for a borrowed reading
        self.latest.update(name, reading, None, age_s, max_age_s, ref)
        self.media[name] = reading
        self.released.discard(name)
        self.standing = None
        if reading is not None:
            self._are_restated.add(is_restated)
            if name in self._roles.reports and not is_restated:
                self._note_report(name)

    def forget(self, keep: set[str]) -> None:
        """Drop every reading but those named."""
        keep = keep - self.released
        self.latest.forget(keep)
        self.media = {name: self.media[name] for name in keep & set(self.media)}
        self.standing = None

    def decide(
        self, task: str | None, ref: str | None, time_s: float | None, reused: Collection[str]
    ) -> Candidate:
        """Decide on the readings, with the clocks as of `time_s`. Nothing is recorded yet.

        `reused` names the cameras whose newest frames have not been taken, as they show no change.
        """
        for name, value in self._roles.readings_now(time_s):
            if value != self.media.get(name):
                self.take(name, value, max_age_s=math.inf)
        self._borrow()
        self._are_restated.clear()
        decision = self.standing
        if not (decision and self._cannot_differ(decision, reused)):
            task = task or self._roles.task
            decision = self._runtime.decide_latest(self.latest, self._site, task, ref)
        media = (self.common or self).media | self.media
        return Candidate(decision, time_s, self._roles.in_force(media, decision.missing))

    def _cannot_differ(self, last: Decision, reused: Collection[str]) -> bool:
        """Say whether the last decision rests on reused frames alone, so that another is no use.

        Any other reading may expire, and a model that timed out is tried again.
        """
        is_settled = {reasons.TIMEOUT, reasons.RESTING}.isdisjoint(last.missing.values())
        return bool(reused) and is_settled and not self.common and set(self.media) == set(reused)

    def _borrow(self) -> None:
        if self.common:
            self.latest.borrow(self.common.latest)

    def _note_report(self, name: str) -> None:
        """Begin an occasion if a sensor reports again after a pause, or long after the others."""
        now_s = self._clock()
        last_s = self._reported_s.get(name, -math.inf)
        self._reported_s[name] = now_s
        is_another = last_s >= self._occasion_s or now_s > self._occasion_s + _OCCASION_S
        if is_another and now_s > last_s + _STREAM_GAP_S:
            self._occasion_s = now_s
