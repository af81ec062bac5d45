"""Opening a log to write to, whatever has happened to its files. Nothing here deletes a row."""

from __future__ import annotations

import logging
import os
import sqlite3
import time
from pathlib import Path

from edgefuse.errors import LogError
from edgefuse.field.log import database

_MOST_CHECKED_BYTES = 16 << 20  # in a larger log, damage shows when it is met
_logger = logging.getLogger("edgefuse")


def open_to_write(path: Path, lock_wait_s: float) -> sqlite3.Connection:
    """Open a log at the current version, creating it if need be."""
    if Path(f"{path}-wal").exists() and not (path.exists() and path.stat().st_size):
        _move_aside(path, ("-wal", "-shm"), "moved")  # they belong to a log that has gone elsewhere
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o600)
    connection = database.connect(path, "rw", lock_wait_s)
    try:
        connection.execute("PRAGMA page_size = 1024")  # each decision rewrites a page
        version = database.version_to_migrate(connection, path)
        if path.stat().st_size <= _MOST_CHECKED_BYTES:
            (verdict,) = connection.execute("PRAGMA quick_check(1)").fetchone()
            if verdict != "ok":
                raise sqlite3.DatabaseError("its pages do not fit together")
        if version < database.FORMAT_VERSION:
            database.migrate(connection, path)
        # A commit reaches the kernel at once, and the disk at the next checkpoint.
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA wal_autocheckpoint = 4000")
        connection.execute(f"PRAGMA journal_size_limit = {8 << 20}")
    except BaseException:
        connection.close()
        raise
    return connection


def set_aside(path: Path, damage: Exception) -> int:
    """Rename a damaged log whole, and return an id above any that it may hold."""
    with path.open("rb") as file:
        is_blank = not any(file.read(4096))  # as some disks leave a file after a power cut
    if not is_blank and not database.has_log_marks(path):
        raise LogError(f"{path} is not an edgefuse audit log. Check the path.")
    kept = _move_aside(path, ("", "-wal", "-shm"), "damaged")
    _logger.error("%s is damaged (%s). It is kept as %s, and a new log begun.", path, damage, kept)
    return int(1000 * time.time())  # its own count cannot be trusted


def _move_aside(path: Path, suffixes: tuple[str, ...], why: str) -> Path:
    kept = Path(f"{path}.{why}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}")
    for suffix in suffixes:
        file = Path(f"{path}{suffix}")
        if file.exists() and suffix != "-shm" and file.stat().st_size:
            file.rename(f"{kept}{suffix}")
        file.unlink(missing_ok=True)
    return kept
