"""Feedback from MQTT into the audit log, on a connection and a thread of its own."""

from __future__ import annotations

import hashlib
import logging
import os
import threading
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from edgefuse.data.lines import parse_object
from edgefuse.errors import EdgefuseError, LogError
from edgefuse.field.live import LiveMonitor
from edgefuse.field.log.feedback import Outcome
from edgefuse.field.sources.broker import Broker, Connection

Report = Callable[[dict[str, Any]], None]
_RETRY_S = 1.0
_logger = logging.getLogger("edgefuse")


class FeedbackListener(Connection):
    """The broker keeps each QoS 1 message until it is in the log, so a restart loses none.

    Readings must not be kept like that, which is why they do not share this session.
    """

    def __init__(
        self,
        broker: Broker,
        topic: str,
        log: str,
        on_alarm: Report,
        on_error: Report,
        on_change: Callable[[bool], None],
        on_refusal: Callable[[str], None],
    ) -> None:
        self._monitor = LiveMonitor(log)
        self._on_alarm = on_alarm
        self._on_error = on_error
        self._closing = threading.Event()
        # Every broker takes a name of 23 letters and digits.
        digest = hashlib.sha256(os.fsencode(f"{topic}\n{os.path.abspath(log)}")).hexdigest()
        super().__init__(
            broker, [topic], self._receive, on_change, on_refusal, f"edgefuse{digest[:15]}"
        )

    def close(self) -> None:
        self._closing.set()
        super().close()

    def _receive(self, message: Any) -> None:
        is_waiting = False
        while not message.retain:  # it could be days old
            try:
                self._record(message.payload)
            except LogError as error:
                if not is_waiting:
                    self._on_error(
                        {"error": f"{error} The feedback waits until that is put right."}
                    )
                is_waiting = True
                if not self._closing.wait(_RETRY_S):
                    continue
                return
            except EdgefuseError as error:
                self._on_error({"error": str(error)})
            break
        self.client.ack(message.mid, message.qos)

    def _record(self, payload: bytes) -> None:
        message = parse_object(payload)
        given = {key: message.get(key) for key in ("id", "ref", "outcome", "label")}
        outcome = Outcome(**given, if_open=message.get("if_open") is True)  # type: ignore[arg-type]
        for site, task, alarm in self._monitor.record([outcome]):
            if alarm.test == "sensor":  # the service has announced it, with no wait for feedback
                continue
            _logger.warning("Drift at site %r, task %r: %s.", site, task, alarm)
            self._on_alarm({"site": site, "task": task, **asdict(alarm), "problem": str(alarm)})
