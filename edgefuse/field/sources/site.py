"""One place's sensors, and when their readings become a record."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Hashable
from typing import Any

from edgefuse.config.spec import QUALITY_SUFFIX
from edgefuse.data.messages import MessageReader
from edgefuse.field.sources.camera import Camera
from edgefuse.field.sources.capture import STALLED
from edgefuse.field.sources.microphone import Chunk, Microphone
from edgefuse.field.sources.recorder import Recorder
from edgefuse.field.sources.roles import Roles
from edgefuse.field.sources.spec import SiteSpec
from edgefuse.field.sources.visit import SPOT_CHECK, Look, Visit
from edgefuse.runtime import Decision, Runtime
from edgefuse.runtime.latest import DEFAULT_MAX_AGE_S, Latest
from edgefuse.runtime.scheduler import clock_s

_BLIND_PERIOD_S = 1.0


class Site:
    """Only the loop's thread calls it. `clock` ages readings, and `timer` dates records.

    Attributes
    ----------
    is_due : whether something has arrived that deserves a record
    common : a site whose readings count here too, until newer ones come
    """

    def __init__(
        self,
        name: str,
        spec: SiteSpec,
        runtime: Runtime,
        recorder: Recorder,
        clock: Callable[[], float],
        timer: Callable[[], float | None],
        reuses: bool = True,
        every_s: float | None = None,
    ) -> None:
        self.name, self.spec, self.clock = name or runtime.site, spec, clock
        self._recorder, self._timer, self._reuses = recorder, timer, reuses
        self.is_due = self._is_fresh = False
        self.visit: Visit | None = None
        self._last: Decision | None = None
        self.common: Site | None = None
        self._problems: dict[str, str] = {}  # by source
        self._arrived_s: dict[str, float] = {}  # by camera and microphone
        self._triggers: dict[str, bool] = {}
        self._media: dict[str, Any] = {}
        self._looked_s = self._frame_s = self._heard_s = -math.inf
        self._microphones = {n: Microphone(every_s) for n, own in spec.sources.items() if own.audio}
        self._live = [name for name, source in spec.sources.items() if source.is_live]
        self._use(runtime)

    @property
    def is_active(self) -> bool:
        """Whether it has had a reading lately."""
        return self.clock() - self._heard_s < DEFAULT_MAX_AGE_S

    def swap(self, runtime: Runtime) -> None:
        """Carry on with another artifact. An open visit is answered first, by the old one."""
        if self.visit is not None and (look := self.visit.close()):
            self._recorder.record(self.runtime, look)
        previous = self._latest
        self._use(runtime)
        self._latest.adopt(previous)
        for microphone in self._microphones.values():
            microphone.clear()  # the new models start on a whole window

    def take(
        self, name: str, reading: Any, age_s: float = 0.0, max_age_s: float | None = None
    ) -> None:
        """Keep a reading, or withdraw it with None."""
        if name in self._latest.names:
            if self.common is not None and name.endswith(QUALITY_SUFFIX):
                self._latest.borrow(self.common._latest)
            self._latest.update(name, reading, None, age_s, max_age_s)
            self._is_fresh, self._heard_s = True, self.clock()
            if name in self.runtime.media:
                self._media[name] = reading

    def see(self, name: str, frame: Any, source_s: float) -> None:
        """Take a camera's newest frame. Nothing is done with it until a decision is due."""
        self._arrive(name)
        camera = self._cameras[name]
        camera.show(frame, source_s)
        if name in self.spec.opens and camera.sees_motion():
            self.trigger(name, True)
            camera.show(frame, source_s)  # a new visit has cleared it
        self.is_due, self._frame_s = True, self.clock()

    def hear(self, name: str, chunk: Chunk | None) -> None:
        """Take a chunk of sound, or None at the end of a recording."""
        self._arrive(name)
        microphone, needs = self._microphones[name], self.runtime.media[name]
        if self._is_idle:
            return
        if self.visit is not None and chunk is not None:
            chunk = chunk.last(self.clock() - self.visit.opened_s)
        if sound := microphone.flush(needs) if chunk is None else microphone.push(chunk, needs):
            self.take(name, sound, max_age_s=self.roles.max_age_s[name])
            # While frames come, each brings a decision, which hears this too.
            self.is_due |= chunk is None or self.clock() - self._frame_s > needs.hop_s

    def chunk_s(self, name: str) -> float:
        """Return how much of a source's sound is worth passing to `hear`: a hop, or part of one."""
        if name not in self._microphones:
            return 0.0
        hop_s = self.runtime.media[name].hop_s
        return hop_s / math.ceil(hop_s / (self.spec.sources[name].stall_s / 3))

    def drop(self, name: str) -> None:
        """Forget what a camera, a microphone or a recording has given."""
        (self._cameras.get(name) or self._microphones[name]).clear()
        self.take(name, None)

    def end(self, name: str) -> None:
        """Drop a recording that is over, once its last part of a period has had a record."""
        self.step(self.is_due)
        self.drop(name)

    def lose(self, name: str, why: str) -> None:
        """Do without a camera or microphone until it is back."""
        if name not in self._problems:
            self.drop(name)
            self.is_due = True
        self.note_problem(name, why)

    def note_problem(self, name: str, why: str | None) -> None:
        """Say why a source gives nothing, or with None that it is well."""
        if why != self._problems.get(name):
            self._problems.pop(name) if why is None else self._problems.update({name: why})
            self._recorder.note_problem(self.name, name, why)

    def trigger(self, name: str, is_on: bool) -> None:
        """Take the report of a source that opens visits."""
        source, now_s = self.spec.sources[name], self.clock()
        is_new = is_on and not (source.on_change and self._triggers.get(name))
        self._triggers[name] = is_on
        self.expire()
        if is_new and self.visit is None and self.spec.event is not None:
            self._forget(keep=self.roles.state | self.roles.context)
            self._latest.group = f"{self.name} {time.time_ns()}".strip()
            rule = self.runtime.artifact.calibration(self.name, self.roles.task)[1]
            self.visit, self.is_due = Visit(self.spec.event, self.roles.awaited, rule, now_s), True
        elif is_new and not source.video:
            for camera in self._cameras.values():
                camera.distrust()
        if self.visit is not None:
            self.visit.trigger(name, is_on, source.on_change, now_s)

    def expire(self) -> None:
        """End the visit if its time is up."""
        if self.visit is not None and self.visit.wants_look(self.clock()):
            with self._recorder:
                self._give_frames(may_reuse=False)
                self._offer(self._look())
        if self.visit is not None and self.clock() >= self.visit.ends_s:
            self.finish()

    def finish(self) -> None:
        """End the visit now, with a question unless it has had its answer."""
        if self.visit is not None:
            visit, self.visit = self.visit, None
            if look := visit.close():
                self._recorder.record(self.runtime, look)
            self._forget(keep=self.roles.state)

    def step(self, is_due: bool) -> None:
        """Decide, if it is due or while a lost camera or microphone would leave the site silent."""
        for name in self._live:  # a device can block its thread, which then reports nothing
            silent_s = self.clock() - self._arrived_s.get(name, math.inf)
            if silent_s > self.spec.sources[name].stall_s and name not in self._problems:
                self.lose(name, STALLED)
        self.expire()
        if self._is_idle or not (is_due or self._is_overdue):
            return
        self.is_due = False
        is_reusing = self._give_frames(may_reuse=True)
        is_stale = not self._is_fresh and (is_reusing or not is_due)
        look, last = self._look(), self._last
        if is_stale and last is not None and _is_same(look.decision, last):
            if self.visit is None:
                self._recorder.record(self.runtime, look._replace(decision=last), is_repeat=True)
            return
        if is_reusing and not _acts(look.decision) <= _acts(None if self.visit else last):
            self._give_frames(may_reuse=False)  # only a frame that was run may cause an action
            look = self._look()
        self._last = look.decision
        if self.visit is None:
            self._recorder.record(self.runtime, look)
        else:
            self._offer(look)

    def answer(self, task: str | None) -> None:
        """Give a request a record of its own, on the newest frames."""
        self._give_frames(may_reuse=False)
        self._recorder.record(self.runtime, self._look(task))
        self._is_fresh = True  # the site's own next record is no repeat of its last

    @property
    def _is_idle(self) -> bool:
        return self.spec.event is not None and (self.visit is None or self.visit.is_answered)

    @property
    def _is_overdue(self) -> bool:
        is_blind = any(name in self._problems for name in self._live)
        return is_blind and self.clock() - self._looked_s > _BLIND_PERIOD_S

    def _arrive(self, name: str) -> None:
        self._arrived_s[name] = self.clock()
        self.note_problem(name, None)

    def _use(self, runtime: Runtime) -> None:
        config, clock = runtime.artifact.config, None if self.clock is clock_s else self.clock
        self.runtime, self.reader = runtime, MessageReader(config)
        self.roles = Roles(config, self.spec, runtime.task)
        self._latest = Latest(config, runtime.signals, clock, in_order=True)
        self._latest.group = self.name or None
        self._last = None
        self._told: dict[str, float] = {}
        self._given: list[Camera] = []
        self._cameras = {
            name: Camera(reuse_s if self._reuses else 0)
            for name, reuse_s in self.roles.longest_reuse_s.items()
        }

    def _give_frames(self, may_reuse: bool) -> bool:
        """Hand on the frames that must be run; return whether any other is reused."""
        is_reusing = False
        for name, camera in self._cameras.items():
            if name not in self._latest.names or camera.frame is None or camera.was_run:
                continue
            if may_reuse and camera.is_unchanged():
                is_reusing = True
                continue
            pixels, age_s = camera.pixels(), self.clock() - self._arrived_s[name]
            # As a function, it is neither copied nor prepared unless a model runs on it.
            self.take(name, lambda pixels=pixels: pixels, age_s, self.roles.max_age_s[name])
            self._media[name] = pixels
            self._given.append(camera)
        return is_reusing

    def _look(self, task: str | None = None) -> Look:
        for name, value in self.roles.clock_readings().items():
            if value != self._told.get(name):
                self._told[name] = value
                self.take(name, value, max_age_s=math.inf)
        media = self._media
        if self.common is not None:
            self._latest.borrow(self.common._latest)
            media = self.common._media | media
        given, self._given = self._given, []
        self._looked_s, self._is_fresh = self.clock(), False
        decision = self.runtime.look(self._latest, self.name, task or self.roles.task)
        for camera in given:
            camera.note_run((tuple(decision.labels), _acts(decision)))
        if not self._recorder.keeps_media:
            return Look(decision, self._timer(), {})
        clips = {name: microphone.clip() for name, microphone in self._microphones.items()}
        return Look(decision, self._timer(), self.roles.in_force(media | clips, decision.missing))

    def _offer(self, look: Look) -> None:
        if self.visit is not None and (answer := self.visit.offer(look, self.clock())):
            self._recorder.record(self.runtime, answer)

    def _forget(self, keep: set[str]) -> None:
        self._latest.forget(keep)
        self._media, self._last = {n: x for n, x in self._media.items() if n in keep}, None
        for name in self._cameras | self._microphones:
            (self._cameras.get(name) or self._microphones[name]).clear()


def _acts(decision: Decision | None) -> frozenset[Hashable]:
    """Return what a decision acts on, or would but for a spot check."""
    if decision is None:
        return frozenset()
    is_drawn, labels = decision.reason == SPOT_CHECK, decision.labels
    actions = decision.actions.items()
    return frozenset((name, name in labels) for name, does in actions if does == "act" or is_drawn)


def _is_same(new: Decision, last: Decision) -> bool:
    """Say whether two decisions differ at most in the draw for a spot check."""
    same_action = new.action == last.action or SPOT_CHECK in (new.reason, last.reason)
    is_alike = (new.label, new.confidence, new.missing) == (
        last.label,
        last.confidence,
        last.missing,
    )
    return is_alike and same_action
