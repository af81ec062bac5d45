"""The drift alarm, run as feedback arrives."""

from __future__ import annotations

import sqlite3
from collections import deque
from collections.abc import Iterable

import numpy as np

from edgefuse.field.log import database
from edgefuse.field.log.description import read_description
from edgefuse.field.log.feedback import Outcome, record_outcomes
from edgefuse.field.log.reviewed import NEARLY_ALL, STRETCH_ROWS
from edgefuse.field.monitor.alarm import Alarm, DriftTest
from edgefuse.field.monitor.examine import signal_that_moved

_MOST_TESTS, _KEPT_IDS = 1000, 500
_ROW = """SELECT site, task, artifact, confidence, coalesce(label = true_label, 0), outcome,
    review, action FROM decisions WHERE id = ? AND label NOTNULL"""
_ANSWERED = """SELECT count(*), count(outcome) FROM decisions
    WHERE id BETWEEN ? AND ? AND site = ? AND task = ? AND action = ?"""


class LiveMonitor:
    """Records feedback and tests each new label at once, in constant time. It starts afresh."""

    def __init__(self, log: database.LogPath) -> None:
        self._log = log
        self._origins: dict[str, str | None] = {}
        self._tests: dict[tuple[str, str, str], tuple[DriftTest, deque[tuple[int, str]]]] = {}

    def feedback(self, id: int, outcome: str, label: str | None = None) -> Alarm | None:
        """Record one outcome; return the alarm if it sets one off."""
        return next((alarm for _, _, alarm in self.record([Outcome(id, outcome, label)])), None)

    def record(self, outcomes: Iterable[Outcome]) -> list[tuple[str, str, Alarm]]:
        """Record outcomes; return the site, task and alarm for each that goes off."""
        ids = record_outcomes(self._log, outcomes)
        with database.opened(self._log) as connection:
            return [found for id in ids if (found := self._test(connection, id))]

    def _test(self, connection: sqlite3.Connection, id: int) -> tuple[str, str, Alarm] | None:
        if (row := connection.execute(_ROW, [id]).fetchone()) is None:
            return None
        site, task, artifact, confidence, right, outcome, review, action = row
        is_checked = outcome != "unchallenged"
        if review is None:
            n_rows, n_answered = connection.execute(
                _ANSWERED, [id - STRETCH_ROWS, id - 1, site, task, action]
            ).fetchone()
            if n_rows < 10 or n_answered < NEARLY_ALL * n_rows:
                return None
        elif not is_checked:
            return None
        if artifact not in self._origins:
            self._origins[artifact] = read_description(connection, artifact).enrolled_from
        key = (site, task, self._origins[artifact] or artifact)
        if key not in self._tests:
            if len(self._tests) >= _MOST_TESTS:
                del self._tests[next(iter(self._tests))]
            self._tests[key] = (DriftTest(), deque(maxlen=_KEPT_IDS))
        test, recent = self._tests[key]
        recent.append((id, artifact))
        alarm = test.add(confidence, bool(right) or not is_checked, id, is_checked)
        if alarm is None or not (description := read_description(connection, artifact)).calibrated:
            return None
        since = np.sort(
            [one for one, own in recent if own == artifact and one >= min(alarm.first_id, id)]
        )
        alarm.signal = signal_that_moved(connection, description, since)
        return site, task, alarm
