"""Keeps the log lines that native libraries print out of the user's way."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import threading
from collections.abc import Iterator
from typing import IO

STDOUT, STDERR = 1, 2
_LOCK = threading.RLock()


def anonymous_file() -> IO[bytes]:
    """Open a nameless scratch file, which on Linux needs no writable disk."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("edgefuse"), "r+b", buffering=0)
    import tempfile

    return tempfile.TemporaryFile(buffering=0)


@contextlib.contextmanager
def captured_lines(pattern: bytes, stream: int = STDERR) -> Iterator[list[str]]:
    """Collect the lines that match. The rest may be another thread's, and go through."""
    held: list[str] = []
    with _LOCK:
        try:
            saved = os.dup(stream)
        except OSError:  # a daemon may have closed it
            yield held
            return
        with open(saved, "wb", buffering=0) as original, anonymous_file() as scratch:
            os.dup2(scratch.fileno(), stream)
            try:
                yield held
            finally:
                if stream == STDOUT and os.name == "posix":
                    ctypes.CDLL(None).fflush(None)  # or C would write them out at exit
                os.dup2(saved, stream)
                scratch.seek(0)
                for line in scratch.read().splitlines(keepends=True):
                    plain = re.sub(rb"\x1b\[[0-9;]*m", b"", line).strip()
                    if re.search(pattern, plain):
                        held.append(plain.decode(errors="replace"))
                    elif plain:
                        original.write(line)
