"""Adding rows to a log. An id is returned only for a committed row, and never used twice."""

from __future__ import annotations

import errno
import logging
import math
import os
import sqlite3
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from edgefuse.errors import LogError
from edgefuse.field.log import database, recovery
from edgefuse.field.log.database import is_locked, value_of
from edgefuse.field.log.retention import CLOCK_STEP_S, Retention, note_clock

Row = tuple[Any, ...]  # the columns of `_INSERT`
_INSERT = """INSERT INTO decisions (
    id, time, confidence, outputs, probabilities, extras,
    site, task, artifact, label, action, reason, review, review_chance, missing
) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"""
_RESERVE = "INSERT OR REPLACE INTO reserved_ids VALUES (?, ?)"
_LAST_ID = "SELECT max(id) FROM decisions"
_FAILURES = (OSError, sqlite3.Error, LogError, UnicodeError, TypeError)
_IDS_RESERVED = 100_000
_ROWS_BETWEEN_PRUNES = 500
_MOST_WAITING = 10_000
_LOCK_WAIT_S = 0.2
_TRIES_WHILE_BUSY = 10
_REOPEN_AFTER_S = 10.0
_TEND_EVERY_S = 1.0
_logger = logging.getLogger("edgefuse")


class Appender:
    """One connection to a log, which threads may share. No failure of the file reaches a caller.

    Rows reach the disk late, to spare SD cards, so a power cut can lose the last few. Each writer
    therefore flushes a reservation for a block of ids, which the next one skips unless released.
    """

    def __init__(self, path: Path, retention: Retention, described: tuple[str, str]) -> None:
        self._path = path
        self._retention = retention
        self._described = described  # the artifact's id and description
        self._lock = threading.Lock()
        self._connection: sqlite3.Connection | None = None
        self._waiting: deque[Row] = deque(maxlen=_MOST_WAITING)  # for another writer's lock
        self._last_id = self._reserved_to = 0
        self._until_prune = 0  # rows
        self._n_without_id = 0
        self._reopen_at_s = 0.0
        self._clock_offset_s = time.time() - time.monotonic()
        self._is_failing = False
        try:
            self._open()
        except (OSError, sqlite3.Error) as error:
            may_pass = any(word in str(error) for word in ("full", "I/O", "locked"))
            if not may_pass and getattr(error, "errno", 0) != errno.ENOSPC:
                raise LogError(f"{path}: cannot keep an audit log there: {error}.") from None
            self._fail(error, ())
        self._closing = threading.Event()
        _appenders.add(self)
        threading.Thread(target=self._tend, name="edgefuse log", daemon=True).start()

    def append(self, rows: Sequence[Row]) -> int | None:
        """Commit the rows, whose ids are consecutive; return the last, or None on a failure."""
        with self._lock:
            if self._connection is None and time.monotonic() < self._reopen_at_s:
                self._n_without_id += len(rows)
                return None
            try:
                last_id = self._despite_damage(self._append_patiently, rows)
            except _FAILURES as error:
                self._fail(error, rows)
                return None
            if self._is_failing:
                message = "%s: logging again; %d decisions were not logged."
                _logger.warning(message, self._path, self._n_without_id)
                self._is_failing = False
                self._n_without_id = 0
            self._prune(len(rows))
            return last_id

    def close(self) -> None:
        self._closing.set()
        with self._lock:
            self._settle()
            self._disconnect()
            self._waiting.clear()
            self._reopen_at_s = math.inf

    def _tend(self) -> None:
        """See to a log that is moved or unlocked while no decisions come."""
        while not self._closing.wait(_TEND_EVERY_S):
            with self._lock:
                self._settle()

    def _settle(self) -> None:
        with suppress(*_FAILURES):
            if self._connection and self._has_moved():
                self._disconnect()
            if self._waiting:
                self._append([])

    def _append_patiently(self, rows: Sequence[Row]) -> int:
        """Wait briefly for a lock, and again for as long as other writers are making progress."""
        last_version = None
        for _ in range(_TRIES_WHILE_BUSY - 1):
            try:
                return self._append(rows)
            except sqlite3.OperationalError as error:
                if self._connection is None or not is_locked(error) or self._is_failing:
                    raise
                version = value_of(self._connection, "PRAGMA data_version")
                if version == last_version:
                    raise
                last_version = version
        return self._append(rows)

    def _append(self, rows: Sequence[Row]) -> int:
        """Commit the rows, after any that wait; return the last id."""
        if self._connection and self._has_moved():
            self._disconnect()
        connection = self._connection or self._open()
        connection.execute(f"PRAGMA busy_timeout = {1000 * self._lock_wait_s:.0f}")
        last_id = self._commit(connection, [*self._waiting, *rows], not self._reserved_to)
        self._n_without_id -= len(self._waiting)
        self._waiting.clear()
        if last_id > self._reserved_to:
            self._commit(connection, [], reserves=True)
        return last_id

    def _commit(self, connection: sqlite3.Connection, rows: list[Row], reserves: bool) -> int:
        """Insert rows. With `reserves`, reserve the ids that follow, and flush all to the disk."""
        offset_s = time.time() - time.monotonic()
        jump_s = offset_s - self._clock_offset_s
        has_jumped = abs(jump_s) > CLOCK_STEP_S
        if reserves:
            connection.execute("PRAGMA synchronous = FULL")
        with database.transaction(connection):
            if rows and (reserves or has_jumped):
                note_clock(connection, time.time(), jump_s * has_jumped)
            if rows and reserves:  # the first on this connection, which skip other writers' ids
                reserved = value_of(connection, "SELECT max(up_to) FROM reserved_ids")
                taken = max(value_of(connection, _LAST_ID), reserved, self._last_id)
                rows[0] = (taken + 1, *rows[0][1:])
            connection.executemany(_INSERT, rows)
            last_id = value_of(connection, _LAST_ID)
            if reserves:
                connection.execute("REPLACE INTO artifacts VALUES (?, ?)", self._described)
                connection.execute("DELETE FROM reserved_ids WHERE up_to < ?", [last_id])
                connection.execute(_RESERVE, [self._name, last_id + _IDS_RESERVED])
        self._last_id = last_id
        self._clock_offset_s = offset_s
        if reserves:
            self._reserved_to = last_id + _IDS_RESERVED
            connection.execute("PRAGMA synchronous = NORMAL")
            with suppress(sqlite3.Error):  # so that it survives even the loss of the -wal file
                connection.execute("PRAGMA wal_checkpoint(PASSIVE)")
        return last_id

    def _prune(self, n_added: int) -> None:
        self._until_prune -= n_added
        if self._until_prune <= 0 and self._connection:
            self._until_prune = _ROWS_BETWEEN_PRUNES
            try:
                self._retention.prune(self._connection, self._last_id, time.time())
            except _FAILURES as error:
                with suppress(*_FAILURES):  # anything but damage can wait for the next time
                    self._set_aside_if_damaged(error)

    @property
    def _lock_wait_s(self) -> float:
        """Only the first decision waits for a lock that is held for long."""
        return 0 if self._is_failing else _LOCK_WAIT_S

    def _open(self) -> sqlite3.Connection:
        self._reopen_at_s = time.monotonic() + _REOPEN_AFTER_S
        connection = self._despite_damage(recovery.open_to_write, self._path, self._lock_wait_s)
        self._name = os.urandom(8).hex()
        self._file = os.stat(self._path)
        self._connection = connection
        self._reopen_at_s = self._reserved_to = 0
        if self._last_id:  # from a log that has since been moved or set aside
            connection.execute(_RESERVE, [f"before {self._name}", self._last_id])
        return connection

    def _has_moved(self) -> bool:
        try:
            return not os.path.samestat(os.stat(self._path), self._file)
        except FileNotFoundError:
            return True

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection is None:
            return
        with suppress(*_FAILURES):
            self._last_id = max(self._last_id, value_of(connection, _LAST_ID))
            release = "UPDATE reserved_ids SET up_to = ? WHERE writer = ?"
            connection.execute(release, [self._last_id, self._name])
        with suppress(*_FAILURES):
            if self._has_moved():  # SQLite would leave the last rows behind, under the old name
                connection.execute("PRAGMA busy_timeout = 2000")
                connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        connection.close()

    def _despite_damage(self, action: Callable[..., Any], *arguments: Any) -> Any:
        """Do something to the log. If that shows it to be damaged, do it again on a new one."""
        try:
            return action(*arguments)
        except _FAILURES as error:
            self._set_aside_if_damaged(error)
            return action(*arguments)

    def _set_aside_if_damaged(self, error: Exception) -> None:
        """Make way for a new log if the error shows damage, and otherwise raise it again."""
        if not database.is_damage(error):
            raise error
        if self._connection:
            self._connection.close()
        self._connection = None
        self._last_id = max(self._last_id, recovery.set_aside(self._path, error))

    def _fail(self, error: Exception, rows: Sequence[Row]) -> None:
        if not self._is_failing:
            message = "%s: cannot write the audit log (%s). Decisions go on, without ids."
            _logger.error(message, self._path, error)
        self._is_failing = True
        self._n_without_id += len(rows)
        if is_locked(error):
            self._waiting.extend(rows)
            self._reopen_at_s = 0.0


# A connection must not cross a fork: the child would write without holding its locks.
_appenders: weakref.WeakSet[Appender] = weakref.WeakSet()
_forking = threading.local()


def _before_fork() -> None:
    _forking.held = sorted(_appenders, key=id)
    for appender in _forking.held:
        appender._lock.acquire()
        appender._disconnect()


def _after_fork(is_child: bool = False) -> None:
    for appender in vars(_forking).pop("held", ()):
        if is_child:
            appender._waiting.clear()
            appender._closing = threading.Event()  # the parent's thread may have held its lock
        appender._lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=lambda: _after_fork(True)
    )
