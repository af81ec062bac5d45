"""Writing decisions to the audit log, within its limits, whatever the disk does."""

from __future__ import annotations

import errno
import json
import logging
import sqlite3
import threading
from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import repeat
from time import monotonic, time
from typing import Any

import numpy as np

from edgefuse.artifact import Artifact
from edgefuse.errors import ConfigError, LogError
from edgefuse.field.log import database
from edgefuse.field.log.description import FLOATS, Description
from edgefuse.runtime import Batch, Decision

DEFAULT_MAX_MB = 512.0
ASKED, SPOT_CHECK = "asked", "spot check"
# sqlite3 binds None and bytes ten times slower than the rest, so rows hold 0 and a bytearray.
_INSERT = """INSERT INTO decisions (
    time, confidence, outputs, site, task, artifact, label, action, reason, review, review_chance,
    missing, extras) VALUES (?, ?, ?, ?, ?, ?, nullif(?, 0), ?, nullif(?, 0), nullif(?, 0),
    nullif(?, 0), ?, nullif(?, 0))"""
_ROWS_BETWEEN_CHECKS = 500
_REOPEN_AFTER_S = 10.0
_logger = logging.getLogger("edgefuse")


class AuditLog:
    """Where decisions are to be recorded, for `edgefuse.load(..., log=...)`.

    Past `max_mb` the oldest rows go, those that a person reviewed last. Past `max_days` all do.
    """

    def __init__(
        self,
        path: database.LogPath,
        *,
        max_mb: float = DEFAULT_MAX_MB,
        max_days: float | None = None,
    ) -> None:
        if not max_mb >= 1 or not (max_days is None or max_days > 0):
            raise ConfigError("a log's max_mb must be 1 or more, and its max_days above 0.")
        self.path, self.max_mb, self.max_days = path, max_mb, max_days

    def attach(self, artifact: Artifact) -> LogWriter:
        return LogWriter(self, artifact)


class LogWriter:
    """One artifact's connection to the log. Each row is committed before its id is returned."""

    def __init__(self, log: AuditLog, artifact: Artifact) -> None:
        self._log, self._artifact, self._description = log, artifact, Description.of(artifact)
        self._has_history = artifact.config.has_history
        self._lock = threading.Lock()
        self._connection: sqlite3.Connection | None = None
        self._verdict = lru_cache(4096)(self._verdict_of)
        self._n_lost, self._until_check, self._pruned_to, self._reopen_at_s = 0, 0, 0, 0.0
        try:
            self._open()
        except (OSError, sqlite3.Error) as error:
            is_full = getattr(error, "errno", 0) == errno.ENOSPC or any(
                word in str(error) for word in ("full", "I/O")
            )
            if not is_full:
                raise LogError(f"{log.path}: cannot keep an audit log there: {error}.") from None
            self._report(error, 0)

    def record(self, decision: Decision) -> int | None:
        d = decision
        quality = None if d.quality is None else d.quality.tolist()
        verdict = (d.site, d.task, d.label, d.action, d.reason, tuple(d.missing.items()))
        row = self._row(time(), d.confidence, verdict, d.outputs.items(), quality, *d.sequence)
        return self._write(_insert_one, row, 1)

    def record_batch(self, batch: Batch) -> np.ndarray | None:
        last = self._write(_insert_many, self._rows(batch), len(batch)) if len(batch) else 0
        return None if last is None else np.arange(last - len(batch) + 1, last + 1)

    def close(self) -> None:
        with self._lock:
            if self._connection is not None:
                self._connection.close()
            self._connection, self._reopen_at_s = None, np.inf

    def _open(self) -> sqlite3.Connection:
        self._reopen_at_s = monotonic() + _REOPEN_AFTER_S
        connection = database.open_for_decisions(self._log.path)
        described = (self._artifact.id, self._description.to_json())
        connection.execute("INSERT OR IGNORE INTO artifacts VALUES (?, ?)", described)
        self._connection = connection
        return connection

    def _write(
        self, insert: Callable[[sqlite3.Connection, Any], int], rows: Any, n_rows: int
    ) -> int | None:
        with self._lock:
            last = None
            try:
                if self._connection is None and monotonic() < self._reopen_at_s:
                    self._n_lost += n_rows
                    return None
                connection = self._connection or self._open()
                last = insert(connection, rows)
                self._until_check -= n_rows
                if self._until_check <= 0:
                    self._until_check = _ROWS_BETWEEN_CHECKS
                    self._prune(connection, last)
            except (OSError, sqlite3.Error, LogError, UnicodeError) as error:
                self._report(error, n_rows if last is None else 0)
                return last
            if self._n_lost:
                _logger.warning(
                    "%s: logging again; %d decisions were not logged.", self._log.path, self._n_lost
                )
                self._n_lost = 0
            return last

    def _report(self, error: Exception, n_rows: int) -> None:
        if not self._n_lost:
            _logger.error(
                "%s: cannot write the audit log (%s). Decisions go on, without ids.",
                self._log.path,
                error,
            )
        self._n_lost += n_rows

    def _prune(self, connection: sqlite3.Connection, last: int) -> None:
        """Delete old rows. The newest always stays, since ids are counted on from it."""

        def ask(query: str, *values: float) -> Any:
            return connection.execute(query, values).fetchone()[0]

        if self._log.max_days is not None:
            recent = "SELECT id FROM decisions WHERE time >= ? OR id = ? ORDER BY id LIMIT 1"
            first_kept = ask(recent, time() - self._log.max_days * 86400, last)
            connection.execute("DELETE FROM decisions WHERE id < ?", [first_kept])
        most_pages = self._log.max_mb * 2**20 / ask("PRAGMA page_size")
        while ask("PRAGMA page_count") - ask("PRAGMA freelist_count") > most_pages:
            first = ask("SELECT min(id) FROM decisions")
            start = max(self._pruned_to, first)
            # Reviewed rows are spared until they outnumber the recent ones.
            if ask("SELECT count(*) FROM decisions WHERE id < ?", start) > last - start:
                oldest = "SELECT id FROM decisions WHERE id < ? ORDER BY id LIMIT 500"
                connection.execute(f"DELETE FROM decisions WHERE id IN ({oldest})", [start])
            elif start < last:
                self._pruned_to = min(start + max(100, min((last - start) // 50, 5000)), last)
                connection.execute(
                    "DELETE FROM decisions WHERE id >= ? AND id < ? AND (review IS NULL OR outcome "
                    "IS NULL)",
                    [start, self._pruned_to],
                )
            else:
                break

    def _verdict_of(
        self, site: str, task: str, label: str | None, action: str, reason: str | None, why: Any
    ) -> tuple[Any, ...]:
        """Return the columns from `site` to `missing`, with why a person is to look at the row."""
        review: tuple[Any, Any] = (ASKED, 1.0) if action == "ask" else (0, 0)
        if reason == SPOT_CHECK:
            review = SPOT_CHECK, self._artifact.calibration(site, task)[1].spec.spot_check
        missing = json.dumps({name: cause for name, cause in why if cause})
        return site, task, self._artifact.id, label or 0, action, reason or 0, *review, missing

    def _row(
        self,
        now_s: float,
        confidence: float,
        verdict: tuple[Any, ...],
        outputs: Iterable[tuple[str, Any]],
        quality: list[float] | None,
        time_s: float | None,
        group: str | None,
    ) -> tuple[Any, ...]:
        """Return one row's columns. `verdict` holds the arguments of `_verdict_of`."""
        blob, categories = bytearray(), dict[str, str]()
        missing = {name for name, cause in verdict[-1] if cause}
        for name, x in outputs:
            if isinstance(x, str):
                categories |= {name: x} if x else {}  # even if unseen: a later fit may learn it
            elif name not in missing:
                blob += self._description.packed(name, x).astype(FLOATS, copy=False).tobytes()
        found: dict[str, Any] = {"categories": categories or None, "quality": quality}
        if self._has_history:
            found |= {"time": time_s, "group": group}
        extras = {key: x for key, x in found.items() if x is not None and x == x}
        text = json.dumps(extras) if extras else 0
        return now_s, confidence, blob, *self._verdict(*verdict), text

    def _rows(self, batch: Batch) -> list[tuple[Any, ...]]:
        def column(values: Any) -> Iterable[Any]:
            return values.tolist() if isinstance(values, np.ndarray) else repeat(values)

        def named(columns: dict[str, Iterable[Any]]) -> Iterable[Any]:
            pairs = [zip(repeat(name), values) for name, values in columns.items()]
            return zip(*pairs, strict=True) if pairs else repeat(())

        known, found = batch.circumstances, zip(batch.signals, batch.outputs.values, strict=True)
        outputs = named({name: x for name, x in found if x is not None})
        columns = map(column, (known.site, known.task, batch.labels, batch.actions, batch.reasons))
        verdicts = zip(*columns, named(dict(batch.missing)), strict=False)
        others = map(column, (batch.outputs.quality, known.time, known.group))
        sure = batch.confidences.tolist()
        return list(map(self._row, repeat(time()), sure, verdicts, outputs, *others))


def _insert_one(connection: sqlite3.Connection, row: tuple[Any, ...]) -> int:
    return connection.execute(_INSERT, row).lastrowid or 0


def _insert_many(connection: sqlite3.Connection, rows: list[tuple[Any, ...]]) -> int:
    with database.transaction(connection):
        connection.executemany(_INSERT, rows)
        return connection.execute("SELECT last_insert_rowid()").fetchone()[0]
