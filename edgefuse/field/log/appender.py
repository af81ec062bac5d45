"""Adding rows to a log. An id is returned only for a committed row, and never used twice."""

from __future__ import annotations

import errno
import logging
import os
import sqlite3
import threading
import time
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from edgefuse.errors import LogError
from edgefuse.field.log import database, recovery
from edgefuse.field.log.database import is_locked, value_of
from edgefuse.field.log.retention import CLOCK_STEP_S, Retention, note_clock

Row = tuple[Any, ...]  # the columns of `_INSERT`, with 0 for NULL: sqlite3 binds None slowly
_INSERT = """INSERT INTO decisions (
    id, time, confidence, outputs, probabilities, extras,
    site, task, artifact, label, action, reason, review, review_chance, missing
) VALUES (
    nullif(?, 0), ?, ?, ?, ?, nullif(?, 0),
    ?, ?, ?, nullif(?, 0), ?, nullif(?, 0), nullif(?, 0), nullif(?, 0), ?)"""
_RESERVE = "INSERT OR REPLACE INTO reserved_ids VALUES (?, ?)"
_LAST_ID = "SELECT max(id) FROM decisions"
_FAILURES = (OSError, sqlite3.Error, LogError, UnicodeError, TypeError)
_IDS_RESERVED, _ROWS_BETWEEN_PRUNES, _MOST_WAITING = 100_000, 500, 10_000
_REOPEN_AFTER_S, _TEND_EVERY_S, _TRIES_WHILE_BUSY = 10.0, 1.0, 10
_logger = logging.getLogger("edgefuse")


class Appender:
    """One connection to a log, which threads may share. No failure of the file reaches a caller.

    Rows reach the disk late, to spare SD cards, so a power cut can lose the last few. Each writer
    therefore flushes a reservation for a block of ids, which the next one skips unless released.
    """

    def __init__(self, path: Path, retention: Retention, described: tuple[str, str]) -> None:
        self._path, self._retention, self._described = path, retention, described
        self._lock = threading.Lock()
        self._connection: sqlite3.Connection | None = None
        self._waiting: deque[Row] = deque(maxlen=_MOST_WAITING)  # for another writer's lock
        self._last_id = self._reserved_to = self._until_prune = self._n_without_id = 0
        self._reopen_at_s, self._clock_offset_s = 0.0, time.time() - time.monotonic()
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
                try:
                    last_id = self._append_patiently(rows)
                except _FAILURES as error:
                    if self._connection is None or not database.is_damage(error):
                        raise
                    self._replace_damaged(error)
                    last_id = self._append(rows)
            except _FAILURES as error:
                self._fail(error, rows)
                return None
            if self._is_failing:
                message = "%s: logging again; %d decisions were not logged."
                _logger.warning(message, self._path, self._n_without_id)
                self._n_without_id, self._is_failing = 0, False
                self._wait_for_locks(recovery.LOCK_WAIT_S)
            self._prune(len(rows))
            return last_id

    def close(self) -> None:
        self._closing.set()
        with self._lock:
            self._settle()
            self._disconnect()
            self._reopen_at_s = float("inf")

    def _tend(self) -> None:
        """See to a log that is moved or unlocked while no decisions come."""
        while not self._closing.wait(_TEND_EVERY_S):
            with suppress(OSError):
                if self._waiting or (self._connection is not None and self._has_moved()):
                    with self._lock:
                        self._settle()

    def _settle(self) -> None:
        with suppress(*_FAILURES):
            if self._waiting and self._reopen_at_s < float("inf"):
                self._append([])
            elif self._connection is not None and self._has_moved():
                self._disconnect()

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
        if self._connection is not None and self._has_moved():
            self._disconnect()
        connection = self._connection or self._open()
        offset_s = time.time() - time.monotonic()
        jump_s = offset_s - self._clock_offset_s
        if abs(jump_s) <= CLOCK_STEP_S:
            jump_s = 0.0
        if jump_s or self._waiting or not self._reserved_to:
            self._last_id = self._append_and_reserve(connection, [*self._waiting, *rows], jump_s)
            self._n_without_id -= len(self._waiting)
            self._waiting.clear()
        elif len(rows) == 1:
            self._last_id = connection.execute(_INSERT, rows[0]).lastrowid or 0
        else:
            with database.transaction(connection):
                connection.executemany(_INSERT, rows)
                self._last_id = value_of(connection, _LAST_ID)
        self._clock_offset_s, last_id = offset_s, self._last_id
        if last_id > self._reserved_to:
            self._append_and_reserve(connection, [])
        return last_id

    def _append_and_reserve(
        self, connection: sqlite3.Connection, rows: list[Row], jump_s: float = 0.0
    ) -> int:
        """Commit rows with a new reservation, and flush both to the disk."""
        connection.execute("PRAGMA synchronous = FULL")
        try:
            with database.transaction(connection):
                connection.execute("REPLACE INTO artifacts VALUES (?, ?)", self._described)
                if rows:
                    note_clock(connection, time.time(), jump_s)
                if rows and not self._reserved_to:
                    reserved = value_of(connection, "SELECT max(up_to) FROM reserved_ids")
                    taken = max(value_of(connection, _LAST_ID), reserved, self._last_id)
                    rows[0] = (taken + 1, *rows[0][1:])
                connection.executemany(_INSERT, rows)
                last_id = value_of(connection, _LAST_ID)
                connection.execute("DELETE FROM reserved_ids WHERE up_to < ?", [last_id])
                connection.execute(_RESERVE, [self._name, last_id + _IDS_RESERVED])
        finally:
            connection.execute("PRAGMA synchronous = NORMAL")
        self._reserved_to = last_id + _IDS_RESERVED
        with suppress(sqlite3.Error):  # so that it survives even the loss of the -wal file
            connection.execute("PRAGMA wal_checkpoint(PASSIVE)")
        return last_id

    def _prune(self, n_added: int) -> None:
        self._until_prune -= n_added
        if self._until_prune <= 0 and self._connection is not None:
            self._until_prune = _ROWS_BETWEEN_PRUNES
            try:
                self._retention.prune(self._connection, self._last_id, time.time())
            except _FAILURES as error:
                with suppress(*_FAILURES):  # anything else can wait for the next time
                    if database.is_damage(error):
                        self._replace_damaged(error)

    def _open(self) -> sqlite3.Connection:
        self._reopen_at_s = time.monotonic() + _REOPEN_AFTER_S
        wait_s = 0.0 if self._is_failing else recovery.LOCK_WAIT_S
        try:
            connection = recovery.open_to_write(self._path, wait_s)
        except (sqlite3.Error, UnicodeError) as error:
            if not database.is_damage(error):
                raise
            self._last_id = max(self._last_id, recovery.set_aside(self._path, error))
            connection = recovery.open_to_write(self._path, wait_s)
        self._name, self._file = os.urandom(8).hex(), os.stat(self._path)
        self._connection, self._reopen_at_s, self._reserved_to = connection, 0.0, 0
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

    def _replace_damaged(self, error: Exception) -> None:
        assert self._connection is not None
        self._connection.close()
        self._connection = None
        self._last_id = max(self._last_id, recovery.set_aside(self._path, error))

    def _fail(self, error: Exception, rows: Sequence[Row]) -> None:
        if not self._is_failing:
            message = "%s: cannot write the audit log (%s). Decisions go on, without ids."
            _logger.error(message, self._path, error)
        self._n_without_id, self._is_failing = self._n_without_id + len(rows), True
        if is_locked(error):
            self._waiting.extend(rows)
            self._reopen_at_s = 0.0
            self._wait_for_locks(0)

    def _wait_for_locks(self, seconds: float) -> None:
        if self._connection is not None:
            self._connection.execute(f"PRAGMA busy_timeout = {int(1000 * seconds)}")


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
