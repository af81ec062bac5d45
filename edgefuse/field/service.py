"""`edgefuse serve`: readings and feedback from MQTT in, decisions out."""

from __future__ import annotations

import dataclasses
import json
import logging
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

from edgefuse.config.spec import QUALITY_SUFFIX, ROW_COLUMNS
from edgefuse.data.dataset import CellError
from edgefuse.data.lines import parse_object
from edgefuse.data.messages import MessageReader
from edgefuse.errors import ConfigError, DataError, EdgefuseError
from edgefuse.field import database
from edgefuse.field.broker import Broker
from edgefuse.field.feedback import Outcome
from edgefuse.field.live import LiveMonitor
from edgefuse.limits import MAX_LINE_BYTES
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
        self._runtime = load()
        self._reader = MessageReader(self._runtime.artifact.config)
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
            self._runtime.close()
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
            self._publish(
                "errors", {"error": "feedback is arriving faster than it can be recorded."}
            )

    def _guarded(self, job: Callable[[], None]) -> None:
        try:
            job()
        except (EdgefuseError, CellError) as error:
            self._publish("errors", {"error": str(error)})

    def _take_readings(self, topic: str, payload: bytes) -> None:
        if len(payload) > MAX_LINE_BYTES:
            raise DataError(f"{topic}: the message is over the limit of {MAX_LINE_BYTES >> 20} MB.")
        name = topic.partition("/")[2]
        with self._lock:
            try:
                message = {name: _value(payload)} if name else parse_object(payload)
                readings = self._reader.read(message)
            except CellError as error:
                raise DataError(f"{topic}: {error}") from None
            self._update(readings, message)
            self._scope = {key: readings.get(key) for key in ("site", "task")}
            if not self._every_s and not self._is_due:
                self._is_due = True
                self._jobs.put(self._decide)

    def _update(self, readings: dict[str, Any], message: dict[str, Any]) -> None:
        """Keep every reading that a message names. An empty one withdraws the last."""
        config = self._runtime.artifact.config
        fields = (found[0].name for key in message if (found := self._reader.fields.find(key)))
        for name in dict.fromkeys(fields):
            if name not in ROW_COLUMNS and not name.endswith(QUALITY_SUFFIX):
                takers = [signal for signal in config.signals if name in config.readings_of(signal)]
                given = [
                    readings[key]
                    for n in (name, *takers)
                    if (key := n + QUALITY_SUFFIX) in readings
                ]
                self._runtime.update(name, readings.get(name), quality=min(given, default=None))

    def _decide(self) -> None:
        with self._lock:
            self._is_due, scope = False, self._scope
        self._publish("decisions", self._runtime.decide(**scope).to_dict())

    def _take_feedback(self, payload: bytes) -> None:
        if self._monitor is None:
            raise DataError("feedback needs an audit log. Start the service with --log FILE.")
        message = parse_object(payload)
        outcome = Outcome(message.get("id"), message.get("outcome"), message.get("label"))
        for site, task, alarm in self._monitor.record([outcome]):
            _logger.warning("Drift at site %r, task %r: %s.", site, task, alarm)
            self._publish(
                "alarms", {"site": site, "task": task, **dataclasses.asdict(alarm)}, qos=1
            )

    def _load_next(self) -> None:
        with self._loading:
            try:
                runtime = self._load()
            except EdgefuseError as error:
                _logger.error("Still running the old artifact: %s", error)
                self._publish("errors", {"error": f"still running the old artifact: {error}"})
            else:
                self._jobs.put(lambda: self._swap(runtime))

    def _swap(self, runtime: Runtime) -> None:
        with self._lock:
            runtime.take_over(self._runtime)
            old, self._runtime, self._reader = (
                self._runtime,
                runtime,
                MessageReader(runtime.artifact.config),
            )
        old.close()
        _logger.info("Now running artifact %s.", runtime.artifact.id)

    def _publish(self, topic: str, message: dict[str, Any], qos: int = 0) -> None:
        self._client.publish(f"{self._prefix}/{topic}", json.dumps(message), qos)


def _value(payload: bytes) -> Any:
    """Read one sensor's own topic: JSON, or a bare word such as `hall`."""
    text = payload.strip()
    if text[:1] in (b"[", b"{", b'"') or text == b"null":
        return parse_object(b'{"value": ' + text + b"}")["value"]
    return text.decode(errors="replace") or None
