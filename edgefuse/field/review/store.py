"""The pictures and sounds behind questions: for their owner alone, bounded in size and age."""

from __future__ import annotations

import json
import os
import re
import tempfile
import time
import zlib
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, unquote

from edgefuse.errors import LogError
from edgefuse.field.log import database
from edgefuse.field.log.database import LogPath
from edgefuse.field.log.retention import CLOCK_STEP_S

DEFAULT_MAX_MB = 256.0
DEFAULT_MAX_DAYS = 30.0
# The decision's id, the log's tag and the reading. No other file in the folder is ever touched.
_NAME = re.compile(r"(\d+)-([0-9a-f]{8})-(.+)\.(jpg|png|wav)")
_CREATE = "CREATE TABLE IF NOT EXISTS media (folder BLOB PRIMARY KEY, tag TEXT NOT NULL)"
_ADD = "INSERT OR IGNORE INTO media VALUES (?, ?)"
_TAG = "SELECT tag FROM media WHERE folder = ?"
_PRUNE_EVERY_S = 3600.0
_CLOCK_SLACK_S = 5.0  # a file system may round the dates of files


class MediaStore:
    """A folder of media, which several logs may share. The oldest files go first.

    The log's table `media` says where the folder is, and which tag its own files have, so that they
    are found after the log is moved. A small file beside it, `LOG-media`, gives the way from one to
    the other, so that both can be copied elsewhere.
    """

    def __init__(
        self,
        folder: LogPath,
        log: LogPath,
        max_mb: float = DEFAULT_MAX_MB,
        max_days: float = DEFAULT_MAX_DAYS,
    ) -> None:
        self._folder = Path(folder).resolve()
        self._log = log = Path(log).resolve()
        self._tag = f"{zlib.crc32(os.fsencode(log)):08x}"
        self._max_bytes = max_mb * 2**20
        self._max_age_s = max_days * 86400
        try:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            tended_s = self._folder.stat().st_mtime
            log.parent.mkdir(parents=True, exist_ok=True)
            where = {"folder": os.path.relpath(self._folder, log.parent), "tag": self._tag}
            _write_private(_pointer(log), json.dumps(where).encode())
            # A long gap since the folder was last tended may be a jump of the clock. Short ones
            # count, or a machine that is off each night would never delete.
            is_long = time.time() - tended_s > self._max_age_s / 4
            self._clock_offset_s = (tended_s if is_long else time.time()) - time.monotonic()
            self.prune()
        except OSError as error:
            raise LogError(f"{folder}: cannot keep media there: {error}.") from None

    def keep(self, id: int, reading: str, content: bytes, suffix: str) -> None:
        """Store one reading of a decision, as the bytes of a .jpg, .png or .wav file."""
        name = f"{id}-{self._tag_of_log()}-{quote(reading, safe='')}{suffix}"
        if not _NAME.fullmatch(name) or len(content) > self._max_bytes:
            raise ValueError(f"{name} is not a picture or sound within the size limit")
        if self._n_bytes + len(content) > self._max_bytes:
            # Room is made for many files at once, since pruning lists the whole folder.
            self.prune(room_bytes=max(len(content), self._max_bytes / 10))
        _write_private(self._folder / name, content)
        self._n_bytes += len(content)

    @property
    def _jump_s(self) -> float:
        """How far the clock has jumped forward since the last pruning."""
        jump_s = time.time() - time.monotonic() - self._clock_offset_s
        return jump_s if jump_s > CLOCK_STEP_S else 0

    def _tag_of_log(self) -> str:
        """Return the tag of the log that is now at its path. A new one's ids may begin again."""
        with suppress(LogError), database.opened(self._log, "rw") as connection:
            connection.execute(_CREATE)
            connection.execute(_ADD, [os.fsencode(self._folder), os.urandom(4).hex()])
            return str(connection.execute(_TAG, [os.fsencode(self._folder)]).fetchone()[0])
        return self._tag

    def tend(self) -> None:
        """Keep to the age limit while no questions come. It may be called often."""
        if time.monotonic() > self._prune_at_s or self._jump_s:
            with suppress(OSError):
                self.prune()

    def prune(self, room_bytes: float = 0) -> None:
        """Delete what is too old, and then the oldest until there is room."""
        self._prune_at_s: float = time.monotonic() + _PRUNE_EVERY_S
        now_s, jump_s = time.time(), self._jump_s
        self._clock_offset_s = now_s - time.monotonic()
        files = {}
        for path in self._folder.iterdir():
            with suppress(FileNotFoundError):
                if _NAME.fullmatch(path.name):
                    # Time that the clock jumped does not count, so a file's date moves with it.
                    moved_s = path.stat().st_mtime + jump_s
                    if jump_s and moved_s <= now_s + _CLOCK_SLACK_S:
                        os.utime(path, (moved_s, moved_s))
                    files[path] = path.stat()
        os.utime(self._folder, (now_s, now_s))
        self._n_bytes: int = sum(status.st_size for status in files.values())
        for path, status in sorted(files.items(), key=lambda file: file[1].st_mtime):
            is_old = now_s - status.st_mtime > self._max_age_s
            if is_old or self._n_bytes + room_bytes > self._max_bytes:
                path.unlink(missing_ok=True)
                self._n_bytes -= status.st_size


def media_of(log: LogPath, id: int, time_s: float) -> dict[str, Path]:
    """Return {reading: file} for a decision that was made at `time_s`."""
    log = Path(log).resolve()
    folders, tags = set(), set()
    with suppress(OSError, ValueError, LookupError, TypeError):
        where = json.loads(_pointer(log).read_bytes())
        folders.add(log.parent / where["folder"])
        tags.add(where["tag"])
    with suppress(LogError), database.opened(log) as connection:  # it may have no such table
        for folder, tag in connection.execute("SELECT folder, tag FROM media"):
            folders.add(Path(os.fsdecode(folder)))
            tags.add(tag)
    found = {}
    for path in sorted(path for folder in folders for path in folder.glob(f"{id}-*")):
        with suppress(OSError):
            # An older file is left from a log that was deleted, whose ids have begun again.
            is_own = not path.is_symlink() and path.stat().st_mtime > time_s - _CLOCK_SLACK_S
            if is_own and (match := _NAME.fullmatch(path.name)) and match[2] in tags:
                found[unquote(match[3])] = path
    return found


def _pointer(log: Path) -> Path:
    return log.with_name(f"{log.name}-media")


def _write_private(path: Path, content: bytes) -> None:
    """Write all of a file or none, by rename, so that it has no other owner, mode or link."""
    handle, draft = tempfile.mkstemp(".tmp", ".", path.parent)
    try:
        with open(handle, "wb") as file:
            file.write(content)
        os.utime(draft, (time.time(), time.time()))  # a network disk has a clock of its own
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
