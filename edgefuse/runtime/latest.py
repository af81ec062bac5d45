"""The latest reading from each sensor, for deciding over streams."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from edgefuse.config.spec import QUALITY_SUFFIX
from edgefuse.runtime import reasons
from edgefuse.runtime.row import Lazy, Row
from edgefuse.runtime.signals import Signal

DEFAULT_MAX_AGE_S = 60.0  # a sensor that has died must not keep its vote for ever
_WORTH_RETRYING = (reasons.TIMEOUT, reasons.RESTING, reasons.SKIPPED, reasons.EXPIRED)


def clock_s() -> float:
    """Seconds on a clock that setting the date does not move, and that counts time asleep."""
    if hasattr(time, "CLOCK_BOOTTIME"):
        return time.clock_gettime(time.CLOCK_BOOTTIME)
    return time.monotonic()


@dataclass(eq=False)
class _Entry:
    reading: Any
    quality: float | None
    taken_s: float


class Latest:
    """Keeps one reading per name, and each signal's output until one of its readings changes.

    Attributes
    ----------
    lock : held from `row` to `remember`, so that a reading is run once. `put` never waits for it
    """

    def __init__(self, signals: Sequence[Signal], n_signals: int, checks: Sequence[str]) -> None:
        self.lock = threading.Lock()
        self._signals, self._n_signals, self._checks = signals, n_signals, checks
        self._entries: dict[str, _Entry] = {}
        self._sources: dict[int, list[_Entry | None]] = {}
        self._results: dict[int, tuple[Any, str | None]] = {}

    def put(self, name: str, reading: Any, quality: float | None, age_s: float) -> None:
        """Keep a reading, unless one that was taken later is already here."""
        if isinstance(reading, np.ndarray | list):
            reading = reading.copy()  # a camera writes its next frame into the same buffer
        elif callable(reading):
            reading = Lazy(reading)
        entry, last = _Entry(reading, quality, clock_s() - age_s), self._entries.get(name)
        if last is None or last.taken_s <= entry.taken_s:
            self._entries[name] = entry

    def adopt(self, other: Latest, names: Sequence[str]) -> None:
        """Take over another's readings under `names`, with their ages."""
        self._entries |= {n: entry for n, entry in other._entries.copy().items() if n in names}

    def row(self) -> tuple[Row, bool]:
        """Return the readings now in force with the outputs known, and whether any changed."""
        entries, now_s = self._entries.copy(), clock_s()
        readings = {
            n + QUALITY_SUFFIX: e.quality for n, e in entries.items() if e.quality is not None
        }
        for name, entry in entries.items():
            if name not in self._checks or now_s - entry.taken_s <= DEFAULT_MAX_AGE_S:
                readings[name] = entry.reading
        row, changed = Row(readings, self._n_signals), False
        for signal in self._signals:
            s, max_age_s = signal.index, signal.spec.max_age_s or DEFAULT_MAX_AGE_S
            sources = [entries.get(name) for name in signal.readings]
            if any(e and e.reading is not None and now_s - e.taken_s > max_age_s for e in sources):
                row.missing[s], sources = reasons.EXPIRED, []
            if sources != self._sources.get(s):
                self._sources[s], changed = sources, True
                self._results.pop(s, None)
            elif s in self._results:
                row.settle(s, *self._results[s])
        return row, changed

    def remember(self, row: Row) -> None:
        """Keep the outputs of a row that `row` gave."""
        for signal in self._signals:
            reason = row.missing.get(signal.index)
            if reason not in _WORTH_RETRYING:
                self._results[signal.index] = (row.values[signal.index], reason)
