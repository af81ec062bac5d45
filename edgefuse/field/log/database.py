"""The audit log's file: its schema, its version, and opening it."""

from __future__ import annotations

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from edgefuse.errors import LogError

FORMAT_VERSION = 1
LogPath = str | os.PathLike[str]
_APPLICATION_ID = 0x45465A4C  # "EFZL"
_SCHEMA = (
    "CREATE TABLE artifacts (id TEXT PRIMARY KEY, description TEXT NOT NULL)",
    """CREATE TABLE decisions (
        id INTEGER PRIMARY KEY, time REAL NOT NULL, site TEXT NOT NULL, task TEXT NOT NULL,
        artifact TEXT NOT NULL, label TEXT, confidence REAL NOT NULL, action TEXT NOT NULL,
        reason TEXT, review TEXT, review_chance REAL,
        missing TEXT NOT NULL, outputs BLOB NOT NULL, extras TEXT,
        outcome TEXT, true_label TEXT, outcome_time REAL
    )""",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)


def is_log(path: LogPath) -> bool:
    """Whether a file is an audit log.

    SQLite does the looking: closing any other handle would drop this process's locks on the file.
    """
    if not os.path.isfile(path):
        return False
    try:
        with closing(_connect(path, "ro", 5.0)) as connection:
            return connection.execute("PRAGMA application_id").fetchone()[0] == _APPLICATION_ID
    except sqlite3.Error:
        return False


def open_for_decisions(path: LogPath) -> sqlite3.Connection:
    """Open a log, creating it if need be. Raises OSError and sqlite3.Error as they come."""
    if not os.path.exists(path):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).touch(0o600)
    connection = _connect(path, "rw", 2.0)
    try:
        connection.execute("PRAGMA page_size = 1024")  # each decision rewrites a page
        with transaction(connection):
            if not connection.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]:
                os.chmod(path, 0o600)
                for statement in _SCHEMA:
                    connection.execute(statement)
        _check(connection, path)
        # A commit reaches the kernel at once, and the disk at the next checkpoint.
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA synchronous = NORMAL")
        connection.execute("PRAGMA wal_autocheckpoint = 4000")
        connection.execute(f"PRAGMA journal_size_limit = {8 << 20}")
    except BaseException:
        connection.close()
        raise
    return connection


@contextmanager
def opened(path: LogPath, mode: str = "ro") -> Iterator[sqlite3.Connection]:
    """Open an existing log, to read or with mode "rw", and give any failure as a LogError."""
    if not os.path.isfile(path):
        raise LogError(f"{path}: no such log. `edgefuse run --log FILE` keeps one.")
    try:
        with closing(_connect(path, mode, 10.0)) as connection:
            _check(connection, path)
            yield connection
    except sqlite3.Error as error:
        raise LogError(f"{path}: cannot use it as an audit log: {error}.") from None


@contextmanager
def transaction(connection: sqlite3.Connection) -> Iterator[None]:
    """Write all of a block, or none of it."""
    connection.execute("BEGIN IMMEDIATE")
    with connection:
        yield


def _connect(path: LogPath, mode: str, timeout_s: float) -> sqlite3.Connection:
    uri = f"{Path(path).absolute().as_uri()}?mode={mode}"
    # Even a reader makes files beside a log. Where it cannot, and none is there, nobody is writing.
    if mode == "ro" and not os.access(Path(path).parent, os.W_OK):
        uri += "" if os.path.exists(f"{path}-wal") else "&immutable=1"
    return sqlite3.connect(uri, timeout_s, isolation_level=None, check_same_thread=False, uri=True)


def _check(connection: sqlite3.Connection, path: LogPath) -> None:
    if connection.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
        raise LogError(f"{path} is not an edgefuse audit log. Check the path.")
    if (version := connection.execute("PRAGMA user_version").fetchone()[0]) > FORMAT_VERSION:
        raise LogError(
            f"{path} has format version {version}, and this edgefuse reads up to "
            f"{FORMAT_VERSION}. Upgrade edgefuse."
        )
