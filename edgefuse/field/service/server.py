"""The running service: its loop, feedback and reloading."""

from __future__ import annotations

import json
import logging
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from edgefuse.data.dataset import CellError
from edgefuse.data.lines import parse_object
from edgefuse.errors import ConfigError, DataError, EdgefuseError
from edgefuse.field.live import LiveMonitor
from edgefuse.field.log import database
from edgefuse.field.log.feedback import Outcome
from edgefuse.field.service.broker import Broker
from edgefuse.field.service.handler import MessageHandler
from edgefuse.runtime import Runtime

_MOST_WAITING_FEEDBACK = 100_000
_logger = logging.getLogger("edgefuse")


class Service:
    """Decides on the latest readings whenever one arrives, or every `every_s` seconds.

    The network's thread only keeps each sensor's newest reading, so a slow model drops the older
    ones and builds no queue. `stop` and `reload` may be called from a signal handler.
    """

    def __init__(
        self,
        load: Callable[[], Runtime],
        broker: Broker,
        log: database.LogPath | None = None,
        every_s: float | None = None,
    ) -> None:
        self._load, self._prefix, self._every_s = load, broker.prefix, every_s
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._client = broker.client(self._receive, self._refused)
        self._monitor = None if log is None else LiveMonitor(log)
        self._handler = MessageHandler(load())
        self._lock, self._loading = threading.Lock(), threading.Lock()
        self._scope: dict[str, Any] = {}
        self._is_due = self._has_heard = False
        self._refusal: str | None = None

    def run(self) -> None:
        """Serve until `stop`."""
        self._client.loop_start()
        due_s = time.monotonic() + (self._every_s or 0)
        try:
            while True:
                try:
                    if self._every_s and time.monotonic() >= due_s:
                        raise queue.Empty
                    job = self._jobs.get(
                        timeout=max(due_s - time.monotonic(), 0) if self._every_s else None
                    )
                except queue.Empty:
                    job, due_s = self._decide, max(due_s + (self._every_s or 0), time.monotonic())
                if job is None:
                    break
                self._guarded(job)
        finally:
            farewell = self._client.publish(f"{self._prefix}/status", "offline", 1, retain=True)
            if self._client.is_connected() and farewell.rc == 0:
                farewell.wait_for_publish(1)
            self._client.disconnect()
            self._client.loop_stop()
            self._handler.runtime.close()
        if self._refusal is not None:
            raise ConfigError(self._refusal)

    def stop(self) -> None:
        """Finish the feedback that has arrived, then return from `run`."""
        self._jobs.put(None)

    def reload(self) -> None:
        """Load the artifact again while deciding goes on, and swap it in if it works."""
        self._jobs.put(threading.Thread(target=self._load_next, daemon=True).start)

    def _refused(self, reason: str) -> None:
        if self._has_heard:  # a broker that is starting up may refuse for a moment
            _logger.warning(reason)
        else:
            self._refusal = reason
            self.stop()

    def _receive(self, topic: str, payload: bytes) -> None:
        self._has_heard = True
        if topic != "feedback":
            self._guarded(lambda: self._take_readings(topic, payload))
        elif self._jobs.qsize() < _MOST_WAITING_FEEDBACK:
            self._jobs.put(lambda: self._take_feedback(payload))
        else:
            self._complain("feedback is arriving faster than it can be recorded.")

    def _guarded(self, job: Callable[[], None]) -> None:
        try:
            job()
        except (EdgefuseError, CellError) as error:
            self._complain(str(error))

    def _take_readings(self, topic: str, payload: bytes) -> None:
        with self._lock:
            self._scope = self._handler.take(topic, payload)
            if not self._every_s and not self._is_due:
                self._is_due = True
                self._jobs.put(self._decide)

    def _decide(self) -> None:
        with self._lock:
            self._is_due, scope = False, self._scope
        self._publish("decisions", self._handler.runtime.decide(**scope).to_dict())

    def _take_feedback(self, payload: bytes) -> None:
        if self._monitor is None:
            raise DataError("feedback needs an audit log. Start the service with --log FILE.")
        message = parse_object(payload)
        outcome = Outcome(message.get("id"), message.get("outcome"), message.get("label"))
        for site, task, alarm in self._monitor.record([outcome]):
            _logger.warning("Drift at site %r, task %r: %s.", site, task, alarm)
            self._publish("alarms", {"site": site, "task": task, **asdict(alarm)}, qos=1)

    def _load_next(self) -> None:
        with self._loading:
            try:
                runtime = self._load()
            except EdgefuseError as error:
                _logger.error("Still running the old artifact: %s", error)
                self._complain(f"still running the old artifact: {error}")
            else:
                self._jobs.put(lambda: self._swap(runtime))

    def _swap(self, runtime: Runtime) -> None:
        with self._lock:
            old, self._handler = self._handler.runtime, MessageHandler(runtime)
            runtime.take_over(old)
        old.close()
        _logger.info("Now running artifact %s.", runtime.artifact.id)

    def _complain(self, error: str) -> None:
        self._publish("errors", {"error": error})

    def _publish(self, topic: str, message: dict[str, Any], qos: int = 0) -> None:
        self._client.publish(f"{self._prefix}/{topic}", json.dumps(message), qos)
