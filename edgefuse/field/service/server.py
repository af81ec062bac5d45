"""The running service: its topics, its alarms, and reloading."""

from __future__ import annotations

import json
import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from edgefuse.errors import ConfigError, EdgefuseError
from edgefuse.field.service.feedback import FeedbackListener
from edgefuse.field.service.handler import take_readings
from edgefuse.field.service.home_assistant import HomeAssistant
from edgefuse.field.service.systemd import Watchdog
from edgefuse.field.sources.broker import Broker, Connection
from edgefuse.field.sources.loop import Loop
from edgefuse.field.sources.recorder import Record
from edgefuse.fusion import reasons
from edgefuse.runtime import Runtime

_FAILING = "its model keeps ending in a timeout or an error"
_logger = logging.getLogger("edgefuse")


class Service:
    """Puts a loop on MQTT. `loop.stop` and `reload` may be called from a signal handler."""

    def __init__(
        self,
        load: Callable[[], Runtime],
        make_loop: Callable[[Runtime, Callable[[Record], None]], Loop],
        broker: Broker,
        prefix: str = "edgefuse",
        log: str | None = None,
        home_assistant: bool = False,
    ) -> None:
        if not prefix or set(prefix) & set("+#"):
            raise ConfigError(f"the topic prefix {prefix!r} cannot be empty, or hold + or #.")
        self._load, self._loading, self._prefix = load, threading.Lock(), prefix
        self.loop = loop = make_loop(load(), self._emit)
        self._watchdog = Watchdog()
        self._health: dict[str, dict[str, str]] = {}  # by site, where anything is wrong
        self._home = None
        if home_assistant:
            self._home = HomeAssistant(loop, prefix, self._publish, has_log=bool(log))
        # Readings take QoS 0 and a clean session, so that no broker holds old ones for us.
        topics = [
            *loop.devices.topics,
            f"{prefix}/readings/#",
            *(self._home.topics if self._home else ()),
        ]
        self._device_topics = frozenset(loop.devices.topics)
        self._connection = Connection(
            broker,
            dict.fromkeys(topics if log else [*topics, f"{prefix}/feedback"], 0),
            self._receive,
            self._changed,
            loop.stop,
        )
        self._connection.client.will_set(f"{prefix}/status", "offline", 1, retain=True)
        self._connections, self._feedback = [self._connection], None
        if log:
            self._feedback = FeedbackListener(
                broker, f"{prefix}/feedback", log, self._drifted, self._emit, self._greet, loop.stop
            )
            self._connections.append(self._feedback.connection)
        loop.on_turn, loop.recorder.on_problem = self._turn, partial(self._alarm, "source")

    def run(self) -> None:
        """Serve until the loop is stopped."""
        try:
            for connection in self._connections:
                connection.start()
            self._watchdog.notify("READY=1")
            self._connection.wait()
            self.loop.run()
        finally:
            self._watchdog.notify("STOPPING=1")
            if self._feedback is not None:
                self._feedback.close()
            farewell = self._publish(f"{self._prefix}/status", "offline", retain=True)
            with suppress(RuntimeError, ValueError):  # the broker has gone, and has used the will
                farewell.wait_for_publish(1)
            self._connection.close()
            self.loop.runtime.close()

    def reload(self) -> None:
        """Load the artifact again while deciding goes on, and swap it in if it works."""
        self.loop.call(threading.Thread(target=self._load_next, daemon=True).start)

    def _receive(self, message: Any) -> None:
        topic, loop = message.topic, self.loop
        own = topic.removeprefix(f"{self._prefix}/")
        if topic in self._device_topics:
            loop.receive(message)
        elif message.retain:  # it could be days old
            pass
        elif self._home is not None and topic in self._home.topics:
            loop.post(partial(self._home.receive, topic, message.payload), len(message.payload))
        elif own == "feedback":
            self._emit({"error": "feedback needs an audit log. Start the service with --log FILE."})
        else:
            job = partial(take_readings, loop, own, message.payload, loop.clock())
            loop.post(job, len(message.payload))

    def _changed(self, is_up: bool) -> None:
        self.loop.set_connected(is_up)
        if is_up and self._home is not None:
            self.loop.call(self._home.announce)
        self._greet(is_up)

    def _greet(self, is_up: bool) -> None:
        if is_up and all(connection.is_up.is_set() for connection in self._connections):
            self._publish(f"{self._prefix}/status", "online", retain=True)

    def _emit(self, record: Record) -> None:
        is_error = "error" in record
        topic = f"{self._prefix}/{'errors' if is_error else 'decisions'}"
        self._connection.client.publish(topic, json.dumps(record))
        if not is_error:
            self._check_health(record.get("site", ""), record["missing"])
            if self._home is not None:
                self._home.show(record)

    def _turn(self) -> None:
        self._watchdog.feed()
        if self._home is not None:
            self._home.catch_up()

    def _check_health(self, site: str, missing: dict[str, str]) -> None:
        before, now = self._health.pop(site, {}), self.loop.runtime.health_at(site)
        for signal, why in missing.items():
            is_failing = why.startswith((reasons.TIMEOUT, reasons.ERROR))
            if why == reasons.RESTING or (is_failing and before.get(signal) == _FAILING):
                now[signal] = _FAILING
        for signal in before | now:
            if now.get(signal) != before.get(signal):
                self._alarm("health", site, signal, now.get(signal))
        if now:
            self._health[site] = now

    def _alarm(self, kind: str, site: str, name: str, why: str | None) -> None:
        """Say that a signal's sensor (`health`) or a `source` has failed or, with None, is back."""
        about = {"signal" if kind == "health" else "source": name, "problem": why}
        self._publish(f"{self._prefix}/alarms", {"site": site, "kind": kind, **about})
        if kind == "health" and why is not None:
            _logger.warning("Signal %r at site %r: %s.", name, site, why)
        if self._home is not None:
            self._home.show_problem(kind, site, name, why)

    def _drifted(self, alarm: dict[str, Any]) -> None:
        self._publish(f"{self._prefix}/alarms", alarm)
        if self._home is not None:
            self.loop.call(partial(self._home.show_drift, alarm))

    def _load_next(self) -> None:
        with self._loading:
            try:
                runtime = self._load()
            except EdgefuseError as error:
                self._keep_old(error)
            else:
                self.loop.call(partial(self._swap, runtime))

    def _swap(self, runtime: Runtime) -> None:
        old = self.loop.runtime
        try:
            self.loop.swap(runtime)
        except ConfigError as error:
            runtime.close()
            self._keep_old(error)
            return
        old.close()
        _logger.info("Now running artifact %s.", runtime.artifact.id)
        if self._home is not None:
            self._home.start_afresh(old.artifact.id)

    def _keep_old(self, error: Exception) -> None:
        _logger.error("Still running the old artifact: %s", error)
        self._emit({"error": f"still running the old artifact: {error}"})

    def _publish(self, topic: str, message: Any, retain: bool = False) -> Any:
        """Send at QoS 1, so that it waits for a broker that is away."""
        text = message if isinstance(message, str) else json.dumps(message)
        return self._connection.client.publish(topic, text, 1, retain)
