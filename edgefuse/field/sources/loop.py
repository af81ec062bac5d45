"""The loop from sources to records, which `run` and `serve` share."""

from __future__ import annotations

import math
import os
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from edgefuse.errors import ConfigError
from edgefuse.field.sources import capture, hardware
from edgefuse.field.sources.devices import Devices
from edgefuse.field.sources.playback import Playback
from edgefuse.field.sources.recorder import Recorder
from edgefuse.field.sources.site import Site
from edgefuse.field.sources.sites import Sites
from edgefuse.field.sources.spec import ONLY_RECORDED, SiteSpec, SourceSpec, check_readings
from edgefuse.limits import MAX_WAITING_BYTES, MAX_WAITING_SOUND_S
from edgefuse.runtime import Runtime
from edgefuse.runtime.latest import DEFAULT_MAX_AGE_S
from edgefuse.runtime.scheduler import clock_s

Job = Callable[[], None]
_IDLE_WAIT_S = 0.25  # for input, before the sites get a turn without any
_VISIT_WAIT_S = 0.02  # likewise, while a visit is open
_CLOSING_S = 1.5  # for cameras and microphones to close
_BYTES_PER_JOB = 4096  # the Python objects around a small message
_FLOODED = "input is coming faster than it can be read, and some is lost."


class Loop:
    """Other threads only post what arrives. This one takes all that is waiting, and then decides.

    So a slow model skips frames and older readings, and builds no queue. Recordings skip nothing:
    they are played in real time if `is_service` or beside anything live, or else at full speed on
    their own clock.

    Attributes
    ----------
    on_turn : called between jobs, and at least four times a second while nothing is stuck
    """

    def __init__(
        self,
        runtime: Runtime,
        specs: dict[str, SiteSpec],
        recorder: Recorder,
        *,
        every_s: float | None = None,
        every_frame: bool = False,
        is_service: bool = False,
    ) -> None:
        self.runtime = runtime
        self.recorder = recorder
        self.on_turn: Job = lambda: None
        self._specs = specs
        sources = [source for spec in specs.values() for source in spec.sources.values()]
        if not is_service and sources and not any(spec.sensors for spec in specs.values()):
            every_s = every_s or 1.0  # nothing else would prompt a decision
        self.every_s = every_s
        is_endless = is_service or any(source.is_live for source in sources)
        self._has_end = not is_endless and any(source.is_recording for source in sources)
        self._is_real_time = not self._has_end or any(source.mqtt for source in sources)
        self._played_s = 0.0
        self.clock = clock_s if self._is_real_time else lambda: self._played_s
        if self._is_real_time:
            runtime.guard_against_hangs()
        self.sites = Sites(specs, partial(self._site, reuses=not every_frame))
        self._sources = [
            (site, name, source)
            for site in self.sites.listed
            for name, source in site.spec.sources.items()
        ]
        self.devices = Devices([own for own in self._sources if own[2].mqtt])
        self._jobs: queue.SimpleQueue[Job] = queue.SimpleQueue()
        self._posting = threading.Lock()
        self._n_waiting_bytes = 0
        self._is_stopped = self._is_flooded = False
        self._refusal: str | None = None
        for site, name, source in self._sources:
            wait_s = min(site.roles.max_age_s(name) or DEFAULT_MAX_AGE_S, MAX_WAITING_SOUND_S)
            if source.audio and every_s and every_s > wait_s:
                raise ConfigError(
                    f"--every {every_s:g} would leave some of {name!r} unheard, since sound waits "
                    f"{wait_s:g} s. Shorten it, or raise `max_age_s` (to {MAX_WAITING_SOUND_S})."
                )
            if os.path.isdir(source.address):
                raise ConfigError(f"sources.{name}: a folder of recordings needs {ONLY_RECORDED}.")
            if source.address:
                hardware.library_for(source)  # no retry would bring one that is not installed
        self._playback = Playback([own for own in self._sources if own[2].is_recording])

    def run(self) -> None:
        """Decide until `stop`, or until the recordings end if there is no camera or microphone."""
        stopping = threading.Event()
        playback = self._playback
        followers = [
            threading.Thread(target=self._follow, args=(*own, stopping), daemon=True)
            for own in self._sources
            if own[2].is_live
        ]
        for follower in followers:
            follower.start()
        start_s = self.clock()
        tick_s = start_s + (self.every_s or math.inf)
        try:
            while not self._is_stopped and (playback.next_s < math.inf or not self._has_end):
                # Go on to the next period's tick or the recordings' next cue. In real time that
                # means taking input until then; otherwise the clock jumps there.
                cue_s = start_s + playback.next_s
                if self._is_real_time:
                    self._work(until_s=min(tick_s, cue_s))
                now_s = self.clock() if self._is_real_time else tick_s
                self._played_s = playback.next_s if now_s >= cue_s else now_s - start_s
                if now_s >= cue_s:
                    playback.play()
                if is_tick := self.clock() >= tick_s:
                    tick_s = max(tick_s + (self.every_s or 0), self.clock())
                self.step(is_tick)
                if store := self.recorder.store:
                    store.tend()
                self.on_turn()
        finally:
            stopping.set()
            end_s = time.monotonic() + _CLOSING_S
            for follower in followers:  # so that each closes its device before Python exits
                follower.join(max(end_s - time.monotonic(), 0))
        for site in self.sites.listed:
            site.close_visit()
        if self._refusal is not None:
            raise ConfigError(self._refusal)

    def stop(self, refusal: str | None = None) -> None:
        """Make `run` return, or raise `refusal`. A signal handler may call it."""
        self._is_stopped = True
        self._refusal = refusal or self._refusal

    def call(self, job: Job) -> None:
        """Have the loop's thread do something. A signal handler may call it."""
        self._jobs.put(job)

    def post(self, job: Job, n_bytes: int) -> None:
        """Like `call`, for input, of which only so much may wait."""
        n_bytes += _BYTES_PER_JOB

        def take() -> None:
            with self._posting:
                self._n_waiting_bytes -= n_bytes
            job()

        with self._posting:
            was_flooded = self._is_flooded
            self._is_flooded = self._n_waiting_bytes > MAX_WAITING_BYTES
            if not self._is_flooded:
                self._n_waiting_bytes += n_bytes
                self.call(take)
            elif not was_flooded:
                self.call(partial(self.recorder.complain, _FLOODED))
                self.call(self.devices.withdraw)  # what is lost may be a change of state

    def receive(self, message: Any) -> None:
        """Post a device's MQTT message."""
        payload = message.payload
        job = partial(self.devices.hear, message.topic, payload, message.retain, self.clock())
        self.post(job, len(payload))

    def set_connected(self, is_up: bool) -> None:
        """Without the broker a device may change unseen, so its state no longer counts."""
        if not is_up:
            self.call(self.devices.withdraw)

    def step(self, is_tick: bool = False) -> None:
        """Give each site its turn to decide."""
        for site, is_due in self.sites.turns(is_tick if self.every_s else None):
            with self.recorder:
                site.step(is_due)

    def swap(self, runtime: Runtime) -> None:
        """Carry on with another artifact. Raises `ConfigError` if the sources do not suit it."""
        check_readings(runtime, self._specs)
        runtime.guard_against_hangs()
        for site in self.sites:
            site.swap(runtime)
        runtime.inherit_health(self.runtime)
        self.runtime = runtime

    def _site(self, name: str, spec: SiteSpec, reuses: bool) -> Site:
        record_clock: Callable[[], float | None] = time.time if spec.sources else lambda: None
        if any(source.is_recording for source in spec.sources.values()):
            record_clock = lambda: self._played_s  # noqa: E731
        name = name or self.runtime.site
        return Site(
            name, spec, self.runtime, self.recorder, self.clock, record_clock, reuses, self.every_s
        )

    def _work(self, until_s: float) -> None:
        """Wait for a job, and do it and all that have come by then."""
        sites = self.sites.listed
        has_visit = any(site.visit.is_open for site in sites)
        wait_s = min(until_s - self.clock(), _VISIT_WAIT_S if has_visit else _IDLE_WAIT_S)
        with suppress(queue.Empty):
            waiting = [self._jobs.get(timeout=max(wait_s, 0))]
            waiting += [self._jobs.get() for _ in range(self._jobs.qsize())]
            for site in sites:
                site.tend_visit()
            for job in waiting:
                if not self._is_stopped:
                    with self.recorder:
                        job()
                    self.on_turn()

    def _follow(self, site: Site, name: str, source: SourceSpec, stop: threading.Event) -> None:
        """Run on a live source's own thread. All of its sound waits, but only its newest frame."""
        newest: deque[tuple[Any, float]] = deque(maxlen=1)

        def see() -> None:
            if newest:
                site.see(name, *newest.pop())

        for item in capture.followed(source, site.chunk_s(name), stop):
            if isinstance(item, str):
                self.call(partial(site.lose, name, item))
            elif source.audio:
                self.post(partial(site.hear, name, item), item.samples.nbytes)
            else:
                newest.append((item, self.clock()))
                self.post(see, 0)
