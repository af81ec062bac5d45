"""The latest reading from each sensor, for deciding over streams."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from edgefuse.fusion import reasons
from edgefuse.runtime.nodes import Node, Result
from edgefuse.runtime.readings import Lazy
from edgefuse.runtime.row import Row
from edgefuse.runtime.scheduler import clock_s
from edgefuse.runtime.signals import Signal

DEFAULT_MAX_AGE_S = 60.0  # a sensor that has died must not keep its vote for ever
_WORTH_RETRYING = (reasons.TIMEOUT, reasons.RESTING)


@dataclass(eq=False)
class _Entry:
    reading: Any
    qualities: dict[str, float]  # by `NAME.quality`; they last as long as the reading
    taken_s: float


class Latest:
    """Keeps one reading per name, and each node's result until one of its readings changes."""

    def __init__(self, signals: Sequence[Signal], checks: Sequence[str]) -> None:
        self._signals, self._checks = signals, checks
        self._lock = threading.Lock()  # so that a reading is run once. `put` never waits for it
        self._entries: dict[str, _Entry] = {}
        self._sources: dict[Node, list[_Entry | None]] = {}
        self._results: dict[Node, Result] = {}
        self._recalled: dict[int, np.ndarray | None] | None = None

    def put(self, name: str, reading: Any, qualities: dict[str, float], age_s: float) -> None:
        """Keep a reading, unless one that was taken later is already here."""
        if isinstance(reading, np.ndarray | list):
            reading = copy.copy(reading)  # a camera writes its next frame into the same buffer
        elif callable(reading):
            reading = Lazy(reading)
        entry, last = _Entry(reading, qualities, clock_s() - age_s), self._entries.get(name)
        if last is None or last.taken_s <= entry.taken_s:
            self._entries[name] = entry

    def weigh(self, key: str, quality: float) -> None:
        """Give the latest reading the quality `key`, which names it or a signal that takes it."""
        takers = [s.node.readings for s in self._signals if key in s.quality_keys]
        own = key.rpartition(".")[0]
        for name in [own] if own in takers[0] else takers[0]:
            entry = self._entries.setdefault(name, _Entry(None, {}, -np.inf))
            entry.qualities = {**entry.qualities, key: quality}

    def adopt(self, other: Latest, names: Sequence[str]) -> None:
        """Take over another's readings under `names`, with their ages."""
        keys = {key for signal in self._signals for key in signal.quality_keys}
        for name, entry in other._entries.copy().items():
            if name in names:
                qualities = {key: q for key, q in entry.qualities.items() if key in keys}
                self._entries[name] = _Entry(entry.reading, qualities, entry.taken_s)

    @contextmanager
    def taken(self, row_of: Callable[[dict[str, Any]], Row]) -> Iterator[Row]:
        """Lend a row of the readings now in force, and keep what is worked out for it."""
        with self._lock:
            entries, now_s = self._entries.copy(), clock_s()
            readings = {key: q for entry in entries.values() for key, q in entry.qualities.items()}
            for name, entry in entries.items():
                if name not in self._checks or now_s - entry.taken_s <= DEFAULT_MAX_AGE_S:
                    readings[name] = entry.reading
            row = row_of(readings)
            for signal in self._signals:
                node, max_age_s = signal.node, signal.spec.max_age_s or DEFAULT_MAX_AGE_S
                sources = [entries.get(name) for name in node.readings]
                if any(
                    e and e.reading is not None and now_s - e.taken_s > max_age_s for e in sources
                ):
                    row.missing[signal.index], sources = reasons.EXPIRED, []
                if sources != self._sources.get(node):
                    self._sources[node], self._recalled = sources, None
                    self._results.pop(node, None)
            # Readings that history has had already must not count twice.
            row.results, row.recalled = dict(self._results), self._recalled
            yield row
            self._results = {n: r for n, r in row.results.items() if r[1] not in _WORTH_RETRYING}
            self._recalled = row.recalled
