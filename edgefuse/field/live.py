"""The drift alarms, run as feedback arrives."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

import numpy as np

from edgefuse.field.log import database
from edgefuse.field.log.description import description_reader
from edgefuse.field.log.entries import Entries
from edgefuse.field.log.feedback import Outcome, record_outcomes
from edgefuse.field.log.reviewed import read_streams
from edgefuse.field.monitor.alarm import Alarm
from edgefuse.field.monitor.claims import WINDOW_ROWS, Claims

_MOST_SCOPES = 1000
_LEAST_ROWS = 10  # fewer, though all have outcomes, may only be those that people objected to


class LiveMonitor:
    """Records feedback and tests each new label at once, in constant time. It starts afresh."""

    def __init__(self, log: database.LogPath) -> None:
        self._log = log
        self._claims = lru_cache(_MOST_SCOPES)(lambda scope: Claims())

    def feedback(self, id: int, outcome: str, label: Any = None) -> Alarm | None:
        """Record one outcome; return the alarm if it sets one off."""
        return next((alarm for _, _, alarm in self.record([Outcome(id, outcome, label)])), None)

    def record(self, outcomes: Iterable[Outcome]) -> list[tuple[str, str, Alarm]]:
        """Record outcomes; return the site, task and alarm for each that goes off."""
        ids = record_outcomes(self._log, outcomes)
        with database.snapshot(self._log) as connection:
            return list(self._tested(connection, ids)) if ids else []

    def _tested(
        self, connection: sqlite3.Connection, ids: list[int]
    ) -> Iterator[tuple[str, str, Alarm]]:
        described = description_reader(connection)
        for stream in read_streams(connection, described, (min(ids) - WINDOW_ROWS, max(ids))):
            description, scope = described(stream.artifact), (stream.site, stream.task)
            if not description.calibrated or not (is_new := np.isin(stream.ids, ids)).any():
                continue
            claims = self._claims((*scope, *description.calibration_at(stream.artifact, *scope)))
            before = {alarm.key for alarm in claims.alarms}
            claims.add(connection, description, stream, is_new, _LEAST_ROWS)
            claims.note_sensors(Entries(connection, description, stream.ids[is_new][-1:]))
            yield from ((*scope, alarm) for alarm in claims.alarms if alarm.key not in before)
