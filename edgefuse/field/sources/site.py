"""One site's sensors, and when their readings become a record.

Without an `event`, each decision is a record. With one, decisions are made only during a visit,
which picks those to record.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass
from typing import Any

from edgefuse.field.log.writer import SPOT_CHECK
from edgefuse.field.sources.camera import Camera
from edgefuse.field.sources.capture import STALLED
from edgefuse.field.sources.microphone import Chunk, Microphone
from edgefuse.field.sources.presence import ASKED
from edgefuse.field.sources.readings import SiteReadings
from edgefuse.field.sources.recorder import Recorder
from edgefuse.field.sources.roles import Roles
from edgefuse.field.sources.spec import EventSpec, SiteSpec
from edgefuse.field.sources.visit import Candidate, Visit, is_sure
from edgefuse.fusion import reasons
from edgefuse.runtime import Decision, Runtime

_BLIND_PERIOD_S = 1.0  # between records, while a lost camera or microphone prompts none


@dataclass(eq=False)
class Site:
    """Only the loop's thread calls it.

    Attributes
    ----------
    clock : gives the seconds by which readings age
    record_clock : gives a record's `time`
    reuses : whether a model's outputs may stand for an unchanged scene
    is_due : whether something has arrived that deserves a decision
    named_s : when a message last named it
    visit : never open, without an `event`
    """

    name: str
    spec: SiteSpec
    runtime: Runtime
    recorder: Recorder
    clock: Callable[[], float]
    record_clock: Callable[[], float | None]
    reuses: bool
    every_s: float | None
    is_due: bool = False
    named_s: float = 0.0

    def __post_init__(self) -> None:
        self.visit = Visit(self.spec.event or EventSpec(()))
        self.readings = SiteReadings(self.name, self.clock)
        self._cameras = {name: Camera(x) for name, x in self.spec.sources.items() if x.video}
        self._problems: dict[str, str | None] = {}  # by source
        self._arrived_s: dict[str, float] = {}  # by camera and microphone
        self._decided_s = self._frame_s = -math.inf
        self._use(self.runtime)

    def swap(self, runtime: Runtime) -> None:
        """Carry on with another artifact. An open visit is answered first, by the old one."""
        self._record_visit(self.visit.ask())
        previous = self.readings.latest
        self._use(runtime)
        self.readings.latest.adopt(previous)
        if self.visit.is_open:
            self._open_visit(is_continued=True)

    def _use(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.roles = Roles(runtime.artifact.config, self.spec, runtime.task)
        self.readings.use(runtime, self.roles)
        for name, camera in self._cameras.items():
            camera.longest_reuse_s = self.roles.longest_reuse_s(name) if self.reuses else 0
            camera.clear()
        self._microphones = {
            name: Microphone(runtime.media[name], self.every_s)
            for name, source in self.spec.sources.items()
            if source.audio
        }
        self._feeds = self._cameras | self._microphones
        self._acted: set[Hashable] = set()  # what the last record acted on

    # Cameras and microphones

    def see(self, name: str, frame: Any, source_s: float) -> None:
        """Take a camera's newest frame. No model runs on it until a decision is due."""
        camera = self._cameras[name]
        camera.show(frame, source_s)
        # Between visits no model runs, so the runtime could not notice a frozen camera.
        if self.spec.event and camera.is_frozen():
            camera.clear()
            self.lose(name, f"it {reasons.FROZEN_INPUT}")
            return
        self._note_arrival(name)
        if name in self.spec.opens and camera.sees_motion():
            self.trigger(name, True)
            camera.show(frame, source_s)  # a new visit has cleared it
        self.is_due |= self.visit.wants_frame(self.clock()) or not self.reuses
        self._frame_s = self.clock()

    def hear(self, name: str, chunk: Chunk | None) -> None:
        """Take a chunk of sound, or None at the end of a recording."""
        self._note_arrival(name)
        if not self._is_deciding:
            return
        if self.spec.event and chunk:
            chunk = chunk.last(self.clock() - self.visit.opened_s)
        microphone = self._microphones[name]
        if sound := microphone.push(chunk):
            self.readings.take(name, sound, max_age_s=self.roles.max_age_s(name))
            self.readings.media[name] = microphone.clip()
            # While frames come, each brings a decision, which hears this too.
            self.is_due |= not chunk or self.clock() - self._frame_s > microphone.needs.hop_s

    def chunk_s(self, name: str) -> float:
        """Return how much sound to pass to `hear`: a hop, or less if that would seem a stall."""
        source = self.spec.sources[name]
        if source.video:
            return 0.0
        hop_s = self.runtime.media[name].hop_s
        return hop_s / math.ceil(3 * hop_s / source.stall_s)

    def end(self, name: str) -> None:
        """Drop a recording that is over, once its last part of a period has had a record."""
        self.step(self.is_due)
        self._drop(name)

    def lose(self, name: str, why: str) -> None:
        """Do without a camera or microphone until it is back."""
        self._drop(name)
        self.is_due |= not self._problems.get(name)
        self.note_problem(name, why)

    def note_problem(self, name: str, why: str | None) -> None:
        """Say why a source gives nothing, or with None that it is well."""
        if why != self._problems.get(name):
            self._problems[name] = why
            self.recorder.note_problem(self.name, name, why)

    def _note_arrival(self, name: str) -> None:
        self._arrived_s[name] = self.clock()
        self.note_problem(name, None)

    def _drop(self, name: str) -> None:
        """Forget what a camera, a microphone or a recording has given."""
        if self._arrived_s.pop(name, None) is not None:
            self._feeds[name].clear()
            self.readings.take(name, None)

    def _with_new_frame(self) -> dict[str, Camera]:
        """Return the cameras that have a frame which their models have yet to see."""
        names = self.readings.latest.names
        return {name: x for name, x in self._cameras.items() if name in names and x.has_new_frame}

    # Visits

    def trigger(
        self, name: str, is_on: bool, is_restated: bool = False, is_press: bool = False
    ) -> None:
        """Take the report of a source that opens visits. One that `is_restated` opens none."""
        self.tend_visit()
        source = self.spec.sources[name]
        visit = self.visit
        if not visit.trigger(name, is_on, source.on_change, self.clock()) or is_restated:
            return
        needs_own_visit = is_press and visit.press(self.clock())
        if needs_own_visit or (visit.is_continued and source.mqtt):
            self.close_visit()
        if not visit.is_open:
            self._forget(keep=self.roles.state | self.roles.context)
            self._open_visit()
        elif source.mqtt:  # someone else may have come
            for camera in self._cameras.values():
                camera.end_reuse()
            if is_press:
                self.readings.standing = None
                self.is_due = True

    def tend_visit(self) -> None:
        """Give a visit the decision that it has waited for, and close it if its time is up."""
        visit, now_s = self.visit, self.clock()
        if visit.wants_decision(now_s):
            with self.recorder:
                self._record_visit(visit.offer(self._decide(), self.clock()))
        if visit.is_open and visit.is_over(now_s):
            self.close_visit()
            if visit.holding:  # a trigger that is still on could not fire for the next visitor
                self._open_visit(is_continued=True)

    def close_visit(self) -> None:
        """End any visit now, with a question if it has one."""
        self._record_visit(self.visit.ask())
        self.visit.is_open = self.visit.is_continued = False
        self._forget(keep=self.roles.state)
        self._check_who_is_left()

    def _open_visit(self, is_continued: bool = False) -> None:
        self.readings.latest.group = f"{self.name} {time.time_ns()}".strip()
        rule = self.runtime.artifact.calibration(self.name, self.roles.task)[1]
        self.visit.open(self.roles.awaited, rule, self.clock(), is_continued)
        self.is_due = True

    def _record_visit(self, candidate: Candidate | None) -> None:
        if candidate:
            self.recorder.record(self.runtime, candidate, {"new": [x.name for x in candidate.new]})

    def _check_who_is_left(self) -> None:
        """Between visits, see whether what was reported is still there. Only a camera can tell."""
        presence, latest = self.visit.presence, self.readings.latest
        if self.visit.is_open or not presence.names(ASKED):
            return
        if not self._cameras.keys() & self._arrived_s.keys() & latest.names:
            presence.see(None, self._decided_s)
        elif any(camera.has_changed() for camera in self._with_new_frame().values()):
            latest.forget(self.roles.state | self.roles.context | self._cameras.keys())
            presence.see(self._decide().decision, self.clock())

    def _forget(self, keep: set[str]) -> None:
        self.readings.forget(keep)
        for feed in self._feeds.values():
            feed.clear()

    # Decisions

    def step(self, is_due: bool) -> None:
        """Decide, if it is due or while a lost camera or microphone would leave the site silent."""
        now_s = self.clock()
        is_overdue = False
        for name, source in self.spec.sources.items():
            if source.is_live:
                # A device can block its thread, which then reports nothing.
                if now_s - self._arrived_s.get(name, now_s) > source.stall_s:
                    self.lose(name, STALLED)
                if self._problems.get(name):
                    is_overdue = now_s - self._decided_s > _BLIND_PERIOD_S
        self.tend_visit()
        if self._is_deciding and (is_due or is_overdue):
            self.is_due = False
            self._decide_and_record(is_due)
        self._check_who_is_left()

    def answer(self, task: str | None, ref: str | None) -> None:
        """Give a request a record of its own, on the newest frames."""
        self.recorder.record(self.runtime, self._decide(task, ref=ref), {})
        self.readings.standing = None

    @property
    def _is_deciding(self) -> bool:
        return not self.spec.event or self.visit.is_open

    def _decide_and_record(self, is_due: bool) -> None:
        readings, cameras = self.readings, self._with_new_frame()
        is_restated = readings.is_restated and not cameras
        reused = [name for name in cameras if cameras[name].is_unchanged()]
        candidate = self._decide(reused=reused)
        last = readings.standing
        if last and (reused or not is_due) and _outcome(candidate.decision) == _outcome(last):
            if not self.spec.event:
                self.recorder.emit_record(last, candidate.time_s, {"reused": True})
            return
        if reused and not _actions(candidate.decision) <= self._acted:
            candidate = self._decide()  # only a frame that was run may cause an action
        readings.standing = candidate.decision
        if self.spec.event:
            self._record_visit(self.visit.offer(candidate, self.clock()))
        else:
            self._acted = _actions(candidate.decision)
            self.recorder.record(self.runtime, candidate, {"restated": True} if is_restated else {})

    def _decide(
        self, task: str | None = None, reused: Collection[str] = (), ref: str | None = None
    ) -> Candidate:
        """Decide on the latest readings, and on each camera's newest frame unless it is reused."""
        cameras = {name: x for name, x in self._with_new_frame().items() if name not in reused}
        for name, camera in cameras.items():
            seen, kept = camera.pictures()
            age_s = self.clock() - self._arrived_s[name]
            # As a function, it is neither copied nor prepared unless a model runs on it.
            self.readings.take(name, lambda seen=seen: seen, age_s, self.roles.max_age_s(name))
            self.readings.media[name] = kept
        self._decided_s = self.clock()
        candidate = self.readings.decide(task, ref, self.record_clock(), reused)
        for camera in cameras.values():
            camera.note_run((candidate.decision.labels, _actions(candidate.decision)))
        return candidate


def _actions(decision: Decision) -> set[Hashable]:
    """Return the yeses and noes that a decision acts on, or would but for a spot check."""
    return {
        (name, name in decision.labels)
        for name, action in decision.actions.items()
        if action == "act" or decision.reason == SPOT_CHECK
    }


def _outcome(decision: Decision) -> tuple[Any, ...]:
    """Return what is equal in two decisions that differ only in the draw for a spot check."""
    action = "act" if is_sure(decision) else decision.action
    return decision.label, decision.confidence, decision.missing, action
