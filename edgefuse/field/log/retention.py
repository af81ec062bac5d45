"""Keeping a log within its limits of size and age."""

from __future__ import annotations

import sqlite3
from dataclasses import dataclass

from edgefuse.field.log.database import value_of

CLOCK_STEP_S = 3600.0  # a smaller change of the clock is taken at its word
_DAY_S = 86400.0
_ROWS_PER_MB, _MOST_ROWS = 100, 5000  # deleted at a time, so that no decision waits long


def note_clock(connection: sqlite3.Connection, now_s: float, jump_s: float) -> None:
    """Record a jump that a writer saw the clock make, or a gap that none saw pass."""
    last_s = value_of(connection, "SELECT time FROM decisions ORDER BY id DESC LIMIT 1")
    seconds = jump_s or now_s - last_s
    if last_s and abs(seconds) > CLOCK_STEP_S:
        step = (max(now_s, last_s), seconds, bool(jump_s))
        newest = connection.execute("INSERT INTO clock_steps VALUES (?, ?, ?)", step).lastrowid
        connection.execute("DELETE FROM clock_steps WHERE rowid <= ? - 10000", [newest])


@dataclass
class Retention:
    """Deletes old rows. The newest always stays, since ids are counted on from it."""

    max_mb: float
    max_days: float | None
    _pruned_to: int = 0  # before this id, only reviewed rows are left

    def prune(self, connection: sqlite3.Connection, last_id: int, now_s: float) -> None:
        if self.max_days:
            _by_age(connection, last_id, now_s, now_s - self.max_days * _DAY_S)
        while _used_mb(connection) > self.max_mb and self._by_size(connection, last_id):
            pass

    def _by_size(self, connection: sqlite3.Connection, last_id: int) -> bool:
        """Delete a few of the oldest rows; return False if there are none to delete."""
        start = self._pruned_to
        step = int(min(_ROWS_PER_MB * self.max_mb, _MOST_ROWS))
        spared = value_of(connection, "SELECT count(*) FROM decisions WHERE id < ?", start)
        nth = "SELECT id FROM decisions WHERE id >= ? AND id < ? ORDER BY id LIMIT 1 OFFSET ?"
        # Reviewed rows are spared until they outnumber the recent ones.
        if value_of(connection, nth, start, last_id, spared):
            self._pruned_to = value_of(connection, nth, start, last_id, step) or last_id
            unreviewed = "id >= ? AND id < ? AND (review IS NULL OR outcome IS NULL)"
            connection.execute(
                f"DELETE FROM decisions WHERE {unreviewed}", [start, self._pruned_to]
            )
            return True
        oldest = "SELECT id FROM decisions WHERE id < ? ORDER BY id LIMIT ?"
        connection.execute(f"DELETE FROM decisions WHERE id IN ({oldest})", [start, step])
        return spared > 0


def _by_age(connection: sqlite3.Connection, last_id: int, now_s: float, cutoff_s: float) -> None:
    """Delete the rows that are too old even without the clock's jumps and its longest gap."""
    jumped_s = 0.0
    gaps_s = [0.0]
    steps = "SELECT time, seconds, is_jump FROM clock_steps ORDER BY rowid DESC"
    for time_s, seconds, is_jump in connection.execute(steps).fetchall():
        if time_s < cutoff_s - max(jumped_s, 0):
            break
        if is_jump:
            jumped_s += seconds
        else:
            gaps_s.append(seconds)
    # A step that was later taken back, as when a board starts in 1970, counts for nothing.
    cutoff_s -= max(0, jumped_s + min(sum(gaps_s), max(gaps_s)))
    # A row that follows a recent one is recent too, whatever its own time says.
    recent = "SELECT id FROM decisions WHERE time BETWEEN ? AND ? OR id = ? ORDER BY id LIMIT 1"
    first_kept = value_of(connection, recent, cutoff_s, now_s + _DAY_S, last_id)
    connection.execute("DELETE FROM decisions WHERE id < ? AND time < ?", [first_kept, cutoff_s])


def _used_mb(connection: sqlite3.Connection) -> float:
    pages, free, size = (
        value_of(connection, f"PRAGMA {name}")
        for name in ("page_count", "freelist_count", "page_size")
    )
    return (pages - free) * size / 2**20
