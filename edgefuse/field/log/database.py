"""The audit log's schema, its versions, and opening it."""

from __future__ import annotations

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from edgefuse.errors import LogError

FORMAT_VERSION = 3
LogPath = str | os.PathLike[str]
LAST_ID = 2**53  # a float, as in JavaScript, holds no larger one exactly
LAST_TIME_S = 2.5e11  # in the year 9892; a later one cannot be shown as a date
APPLICATION_ID = 0x45465A4C  # "EFZL"
_VERSION_1 = (
    "CREATE TABLE artifacts (id TEXT PRIMARY KEY, description TEXT NOT NULL)",
    """CREATE TABLE decisions (
        id INTEGER PRIMARY KEY, time REAL NOT NULL, site TEXT NOT NULL, task TEXT NOT NULL,
        artifact TEXT NOT NULL, label TEXT, confidence REAL NOT NULL, action TEXT NOT NULL,
        reason TEXT, review TEXT, review_chance REAL,
        missing TEXT NOT NULL, outputs BLOB NOT NULL, extras TEXT,
        outcome TEXT, true_label TEXT, outcome_time REAL
    )""",
    f"PRAGMA application_id = {APPLICATION_ID}",
)
_TO_VERSION_2 = (
    "ALTER TABLE decisions ADD COLUMN probabilities BLOB",
    "CREATE TABLE reserved_ids (writer TEXT PRIMARY KEY, up_to INTEGER NOT NULL)",
    "CREATE TABLE clock_steps (time REAL NOT NULL, seconds REAL NOT NULL, is_jump INTEGER)",
)
# SQLite uses a partial index on an expression only for a query that repeats both.
REF = "json_extract(extras, '$.ref')"
HAS_REF = """extras LIKE '%"ref"%'"""
_TO_VERSION_3 = (f"CREATE INDEX decisions_by_ref ON decisions ({REF}) WHERE {HAS_REF}",)
_AS_VERSION_2 = "CREATE TEMP VIEW decisions AS SELECT *, NULL AS probabilities FROM main.decisions"
# SQLite has no checksums, so a flipped bit can put any value of any type in any column.
_SYMPTOMS = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError, RecursionError)


def is_log(path: LogPath) -> bool:
    """Whether a file is an audit log.

    SQLite does the looking: closing any other handle would drop this process's locks on the file.
    """
    if not os.path.isfile(path):
        return False
    try:
        with closing(connect(path, "ro", 5.0)) as connection:
            return value_of(connection, "PRAGMA application_id") == APPLICATION_ID
    except (sqlite3.Error, UnicodeError):
        return has_log_marks(path)


def has_log_marks(path: LogPath) -> bool:
    """Whether a file that SQLite cannot read was once an audit log."""
    with open(path, "rb") as file:
        start = file.read(1 << 16)
    marks = (b"review_chance REAL", b'"fuser":{"log_prior"')
    return start[68:72] == b"EFZL" or any(mark in start for mark in marks)


@contextmanager
def opened(path: LogPath, mode: str = "ro") -> Iterator[sqlite3.Connection]:
    """Open an existing log, to read or with mode "rw", and give any failure as a LogError.

    The block is one transaction: it sees the log as it was at the start, though decisions go on,
    and writes all or nothing. The file keeps its version. A reader sees version 1 as if it had
    been migrated.
    """
    if not os.path.isfile(path):
        raise LogError(f"{path}: no such log. `edgefuse run --log FILE` keeps one.")
    try:
        with closing(connect(path, mode, 10.0)) as connection:
            if version_of(connection, path) == 1 and mode == "ro":
                connection.execute("PRAGMA temp_store = MEMORY")
                connection.execute(_AS_VERSION_2)
            with transaction(connection, "DEFERRED" if mode == "ro" else "IMMEDIATE"):
                yield connection
    except (sqlite3.Error, *_SYMPTOMS) as error:
        if isinstance(error, sqlite3.Error) and not is_damage(error):
            raise LogError(f"{path}: cannot use it as an audit log: {error}.") from None
        raise LogError(
            f"{path} is damaged, or is not an audit log ({str(error)[:200]}). "
            "`sqlite3 LOG .recover | sqlite3 NEW` saves what can be saved of one."
        ) from error


def is_locked(error: Exception) -> bool:
    """Whether an error only says that another connection is writing."""
    return "locked" in str(error)


def is_damage(error: Exception) -> bool:
    """Whether an error is the fault of the file, and not of its surroundings."""
    if isinstance(error, sqlite3.OperationalError):  # Python 3.10 gives no error codes
        causes = ("locked", "full", "I/O", "unable to open", "readonly", "memory", "protocol")
        return not any(cause in str(error) for cause in causes)
    return type(error) is sqlite3.DatabaseError or isinstance(error, UnicodeDecodeError | TypeError)


def migrate(connection: sqlite3.Connection, path: LogPath) -> None:
    """Bring a log, or an empty file, to the current version."""
    with transaction(connection):
        version = version_to_migrate(connection, path)
        if not version:
            os.chmod(path, 0o600)
        for statements in (_VERSION_1, _TO_VERSION_2, _TO_VERSION_3)[version:]:
            for statement in statements:
                connection.execute(statement)
        connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")


@contextmanager
def transaction(connection: sqlite3.Connection, kind: str = "IMMEDIATE") -> Iterator[None]:
    """Write all of a block, or none of it."""
    connection.execute(f"BEGIN {kind}")
    with connection:
        yield


def value_of(connection: sqlite3.Connection, query: str, *values: object) -> int:
    """Return the one number that a query gives; 0 if it gives none."""
    row = connection.execute(query, values).fetchone()
    return (row and row[0]) or 0


def connect(path: LogPath, mode: str, timeout_s: float) -> sqlite3.Connection:
    uri = f"{Path(path).absolute().as_uri()}?mode={mode}"
    # Even a reader makes files beside a log. Where it cannot, and none is there, nobody is writing.
    if mode == "ro" and not os.access(Path(path).parent, os.W_OK):
        uri += "" if os.path.exists(f"{path}-wal") else "&immutable=1"
    return sqlite3.connect(
        uri, timeout=timeout_s, isolation_level=None, check_same_thread=False, uri=True
    )


def version_to_migrate(connection: sqlite3.Connection, path: LogPath) -> int:
    """Like `version_of`, but an empty file is version 0."""
    n_tables = value_of(connection, "SELECT count(*) FROM sqlite_master")
    return n_tables and version_of(connection, path)


def version_of(connection: sqlite3.Connection, path: LogPath) -> int:
    """Return a log's format version, having checked that this release can read it."""
    if value_of(connection, "PRAGMA application_id") != APPLICATION_ID:
        raise LogError(f"{path} is not an edgefuse audit log. Check the path.")
    if (version := value_of(connection, "PRAGMA user_version")) > FORMAT_VERSION:
        raise LogError(
            f"{path} has format version {version}, and this edgefuse reads up to "
            f"{FORMAT_VERSION}. Upgrade edgefuse."
        )
    return version
