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
from edgefuse.field.service.home_assistant import BIRTH_TOPIC, HomeDevice
from edgefuse.field.service.systemd import Watchdog
from edgefuse.field.sources.broker import Broker, Connection
from edgefuse.field.sources.loop import Loop
from edgefuse.field.sources.recorder import Record
from edgefuse.fusion import reasons
from edgefuse.runtime import Runtime

_NOT_LOGGED = "the audit log cannot be written. Check that its disk has room"
_FAILING = "its model keeps ending in a timeout or an error"
_logger = logging.getLogger("edgefuse")


class Service:
    """Puts a loop on MQTT. `loop.stop` and `reload` may be called from a signal handler."""

    def __init__(
        self,
        load: Callable[[], Runtime],
        make_loop: Callable[[Runtime, Callable[[Record], None]], Loop],
        broker: Broker,
        prefix: str,
        log: str | None,
        home_assistant: bool,
        pictures: bool,
    ) -> None:
        if not prefix or set(prefix) & set("+#"):
            raise ConfigError(f"the topic prefix {prefix!r} cannot be empty, or hold + or #.")
        self._load = load
        self._loading = threading.Lock()
        self._prefix = prefix
        self._log = log
        self.loop = loop = make_loop(load(), self._emit)
        loop.on_turn = self._turn
        loop.recorder.on_problem = partial(self._alarm, "source")
        self._watchdog = Watchdog()
        self._problems: dict[tuple[str, str], dict[str, Any]] = {}  # by kind and site, then name
        self._homes = {
            site.name: HomeDevice(site, prefix, partial(self._publish, qos=0), log, pictures)
            for site in loop.sites.listed
            if home_assistant
        }
        self._commands = {topic: home for home in self._homes.values() for topic in home.commands}
        topics = [*loop.devices.topics, f"{prefix}/readings/#", *self._commands]
        if home_assistant:
            topics.append(BIRTH_TOPIC)
        self._connections: list[Connection] = []
        if log:
            self._connections.append(
                FeedbackListener(
                    broker,
                    f"{prefix}/feedback",
                    log,
                    self._drifted,
                    self._emit,
                    self._greet,
                    loop.stop,
                )
            )
        else:
            topics.append(f"{prefix}/feedback")  # only to say that it needs one
        # Readings take QoS 0 and a clean session, so that no broker holds old ones for us.
        self._connection = Connection(broker, topics, self._receive, self._changed, loop.stop)
        self._connection.client.will_set(f"{prefix}/status", "offline", 1, retain=True)
        self._connections.append(self._connection)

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
            farewell = self._publish(f"{self._prefix}/status", "offline", retain=True)
            with suppress(RuntimeError, ValueError):  # the broker has gone, and has used the will
                farewell.wait_for_publish(1)
            for connection in self._connections:
                connection.close()
            self.loop.runtime.close()

    def reload(self) -> None:
        """Load the artifact again while deciding goes on, and swap it in if it works."""
        self.loop.call(threading.Thread(target=self._load_next, daemon=True).start)

    def _receive(self, message: Any) -> None:
        topic, payload = message.topic, message.payload
        loop = self.loop
        own = topic.removeprefix(f"{self._prefix}/")
        if topic in loop.devices.topics:
            loop.receive(message)
        elif message.retain:  # it could be days old
            pass
        elif topic == BIRTH_TOPIC:
            loop.call(self._announce)
        elif topic in self._commands:
            loop.post(partial(self._commands[topic].receive, topic, payload), len(payload))
        elif own == "feedback":
            self._emit({"error": "feedback needs an audit log. Start the service with --log FILE."})
        else:
            loop.post(partial(take_readings, loop, own, payload, loop.clock()), len(payload))

    def _changed(self, is_up: bool) -> None:
        self.loop.set_connected(is_up)
        for home in self._homes.values():
            self.loop.call(home.announce if is_up else home.forget_decision)
        self._greet(is_up)

    def _greet(self, is_up: bool) -> None:
        if all(connection.is_up.is_set() for connection in self._connections):
            self._publish(f"{self._prefix}/status", "online", retain=True)

    def _announce(self) -> None:
        for home in self._homes.values():
            home.announce()

    def _homes_at(self, site: str) -> list[HomeDevice]:
        """Return the device that shows a site, if any does. An only one shows every site."""
        homes = self._homes
        return [homes[name] for name in homes if name == site or len(homes) == 1]

    def _emit(self, record: Record) -> None:
        if "error" in record:
            self._publish(f"{self._prefix}/errors", record, qos=0)
            return
        site = record.get("site", "")
        # An action is sent at once or never: late, it would open a door for someone who has left.
        acts = record["action"] == "act" or record.get("labels")
        if not acts or self._connection.is_answering():
            self._publish(f"{self._prefix}/decisions", record, qos=0)
            for home in () if "reused" in record else self._homes_at(site):
                home.show(record)
        self._check_health(site, record["missing"])
        log_problem = _NOT_LOGGED if self._log and "id" not in record else None
        storage = {"log": log_problem, "media": self.loop.recorder.store_problem}
        self._alarm_on_changes("storage", "", storage)

    def _turn(self) -> None:
        self._watchdog.feed()
        for home in self._homes.values():
            home.catch_up()

    def _check_health(self, site: str, missing: dict[str, str]) -> None:
        before = self._problems.get(("health", site), {})
        now = self.loop.runtime.health_at(site)
        for signal, why in missing.items():
            is_failing = why.startswith((reasons.TIMEOUT, reasons.ERROR))
            if why == reasons.RESTING or (is_failing and before.get(signal) == _FAILING):
                now[signal] = _FAILING
        self._alarm_on_changes("health", site, now)

    def _alarm_on_changes(self, kind: str, site: str, now: dict[str, Any]) -> None:
        """Raise an alarm for each problem that has begun, changed or ended."""
        before = self._problems.pop((kind, site), {})
        for name in before | now:
            if now.get(name) != before.get(name):
                self._alarm(kind, site, name, now.get(name))
        if now:
            self._problems[kind, site] = now

    def _alarm(self, kind: str, site: str, name: str, why: str | None) -> None:
        """Say that a signal's sensor (`health`), a `source` or `storage` has failed, or is back."""
        about = {"signal" if kind == "health" else kind: name, "problem": why}
        self._publish(f"{self._prefix}/alarms", {"site": site, "kind": kind, **about})
        if kind == "health" and why is not None:
            _logger.warning("Signal %r at site %r: %s.", name, site, why)
        for home in self._homes.values() if kind == "storage" else self._homes_at(site):
            home.show_problem(kind, name, why)

    def _drifted(self, alarm: dict[str, Any]) -> None:
        self._publish(f"{self._prefix}/alarms", alarm)
        for home in self._homes_at(alarm["site"]):
            self.loop.call(partial(home.show_problem, "drift", "", alarm["problem"]))

    def _load_next(self) -> None:
        with self._loading:
            try:
                self.loop.call(partial(self._swap, self._load()))
            except EdgefuseError as error:
                self._keep_old(error)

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
        if runtime.artifact.id != old.artifact.id:
            for home in self._homes.values():
                home.forget_decision()
                home.show_problem("drift", "", None)
        self._announce()

    def _keep_old(self, error: Exception) -> None:
        _logger.error("Still running the old artifact: %s", error)
        self._emit({"error": f"still running the old artifact: {error}"})

    def _publish(self, topic: str, message: Any, retain: bool = False, qos: int = 1) -> Any:
        """At QoS 1 a message waits for a broker that is away. At 0 it is dropped."""
        payload = json.dumps(message) if isinstance(message, dict) else message
        return self._connection.client.publish(topic, payload, qos, retain)
