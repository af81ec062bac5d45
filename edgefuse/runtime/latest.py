"""The latest reading from each sensor, for deciding over streams."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from edgefuse.config.spec import OUTPUT_SUFFIX, QUALITY_SUFFIX, Config
from edgefuse.errors import ReadingError
from edgefuse.fusion import reasons
from edgefuse.runtime.nodes import Node, Result
from edgefuse.runtime.readings import Lazy, as_check, as_quality, refuse_unread, unknown_reading
from edgefuse.runtime.row import Row
from edgefuse.runtime.scheduler import clock_s
from edgefuse.runtime.signals import Signal

if TYPE_CHECKING:
    from edgefuse.media import SoundStream

DEFAULT_MAX_AGE_S = 60.0  # a sensor that has died must not keep its vote for ever
_WORTH_RETRYING = (reasons.TIMEOUT, reasons.RESTING)


@dataclass(eq=False)
class _Entry:
    reading: Any
    qualities: dict[str, float]  # by `NAME.quality`; they last as long as the reading
    taken_s: float
    max_age_s: float | None = None  # in place of its signals' own
    is_borrowed: bool = False

    def has_expired(self, now_s: float, max_age_s: float | None) -> bool:
        limit_s = self.max_age_s or max_age_s or DEFAULT_MAX_AGE_S
        return self.reading is not None and now_s - self.taken_s > limit_s


class Latest:
    """Keeps one reading per name, and each node's result until one of its readings changes.

    A runtime has one of its own. Any number more, such as one for each site, can share its models
    through `Runtime.look`. A recording gives its own `clock`, in seconds. With `in_order`, the
    reading last given wins, whatever its age.

    Attributes
    ----------
    names : what `update` takes
    group : whose `history` and kept model state these readings belong to
    """

    def __init__(
        self,
        config: Config,
        signals: Sequence[Signal],
        clock: Callable[[], float] | None = None,
        in_order: bool = False,
    ) -> None:
        self._signals, self._clock, self._checks = signals, clock, frozenset(config.checks)
        self._config, self._quality_keys = config, frozenset(config.quality_keys)
        self._readings = (*config.readings, *config.output_keys)
        self._streams: dict[str, SoundStream] = {}  # of the readings that are sound
        self.names = frozenset((*self._readings, *self._checks, *self._quality_keys))
        self.group: str | None = None
        self._in_order = in_order
        self._lock = threading.Lock()  # so that a reading is run once. `update` never waits for it
        self._entries: dict[str, _Entry] = {}
        self._sources: dict[Node, list[_Entry | None]] = {}
        self._states: dict[int, tuple[list[_Entry | None], bool]] = {}  # by signal
        self._results: dict[Node, Result] = {}
        self._n_rows = 0  # that had any news
        self._renewed: dict[int, int] = {}  # by signal, on which of those
        self._recalled: dict[int, np.ndarray | None] | None = None

    def update(
        self,
        name: str,
        reading: Any,
        quality: float | None = None,
        age_s: float = 0.0,
        max_age_s: float | None = None,
    ) -> None:
        """Check a reading and keep it, unless one that was taken later is already here."""
        if name in self._quality_keys:
            return self._weigh(name, as_quality(name, reading))
        if name not in self.names:
            raise unknown_reading(name, (*self._readings, *self._checks))
        if not isinstance(age_s, int | float | np.number) or not age_s >= 0:
            raise ReadingError(f"age_s: got {age_s!r}; expected seconds, 0 or more.")
        key = name + QUALITY_SUFFIX
        qualities = {} if quality is None else {key: as_quality(key, quality)}
        entry = _Entry(reading, qualities, self._now_s() - age_s, max_age_s)
        entry.reading = self._kept(name, entry)
        last = self._entries.get(name)
        if self._in_order or last is None or last.taken_s <= entry.taken_s:
            self._entries[name] = entry
        return None

    def forget(self, keep: Collection[str] = ()) -> None:
        """Drop every reading but those named."""
        self._entries = {name: entry for name, entry in self._entries.items() if name in keep}
        self._streams = {name: stream for name, stream in self._streams.items() if name in keep}

    def adopt(self, other: Latest) -> None:
        """Take over those of another's readings that have a use here, with their ages."""
        self.group = other.group
        for name, entry in other._entries.copy().items():
            if name in self.names:
                qualities = {k: q for k, q in entry.qualities.items() if k in self._quality_keys}
                self._entries[name] = replace(entry, qualities=qualities)

    def borrow(self, other: Latest) -> None:
        """Share another's own readings, where they are newer than those here."""
        for name, entry in other._entries.items():
            own = self._entries.get(name)
            if entry.is_borrowed or (own is not None and own.taken_s > entry.taken_s):
                continue
            if own is not None and own.taken_s == entry.taken_s:
                own.qualities = own.qualities | entry.qualities
            else:
                self._entries[name] = replace(entry, is_borrowed=True)

    @contextmanager
    def taken(self, row_of: Callable[[dict[str, Any]], Row]) -> Iterator[Row]:
        """Lend a row of the readings now in force, and keep what is worked out for it."""
        with self._lock:
            entries, now_s = self._entries.copy(), self._now_s()
            readings: dict[str, Any] = {} if self.group is None else {"group": self.group}
            if self._clock is not None:
                readings["time"] = now_s
            for name, entry in entries.items():
                readings |= entry.qualities
                if not (name in self._checks and entry.has_expired(now_s, None)):
                    readings[name] = entry.reading
            for signal in self._signals:  # once an output is too old, its model runs here again
                given = entries.get(key := signal.name + OUTPUT_SUFFIX)
                is_old = given and signal.model and given.has_expired(now_s, signal.spec.max_age_s)
                if is_old and signal.reading in entries:
                    del readings[key]
            row, is_new = row_of(readings), False
            for signal in row.signals:
                sources = [entries.get(name) for name in signal.node.readings]
                if any(e and e.has_expired(now_s, signal.spec.max_age_s) for e in sources):
                    row.missing[signal.index] = reasons.EXPIRED
                state = sources, signal.index in row.missing
                if state != self._states.get(s := signal.index):
                    self._states[s], self._renewed[s], is_new = state, self._n_rows, True
                # Sensors report in turn, so a reading is news for one round.
                row.held |= (self._n_rows - self._renewed[s] >= len(self._readings)) << s
                for node in signal.nodes:
                    if sources != self._sources.get(node):
                        self._sources[node] = sources
                        self._results.pop(node, None)
            row.results = dict(self._results)
            if is_new:
                self._recalled, self._n_rows = None, self._n_rows + 1
            else:  # history and the watch have had these readings already
                row.recalled, row.lookout = self._recalled, None
            yield row
            self._results = {n: r for n, r in row.results.items() if r[1] not in _WORTH_RETRYING}
            self._recalled = row.recalled

    def _now_s(self) -> float:
        return (self._clock or clock_s)()

    def _kept(self, name: str, entry: _Entry) -> Any:
        """Return a reading as it is to be kept. Raises `ReadingError` if its form is wrong."""
        if (reading := entry.reading) is None:
            self._streams.pop(name, None)
        if reading is None or callable(reading):
            return None if reading is None else Lazy(reading)
        takers = [signal for signal in self._signals if name in signal.node.readings]
        if name in self._checks:
            as_check(name, reading)
        elif not takers:
            refuse_unread([name], [name], self._config)
            takers = [s.given for s in self._signals if s.name + OUTPUT_SUFFIX == name]
        # A camera writes its next frame into the same buffer. A file is decoded here and now.
        reading = _copied(reading)
        if takers and all(signal.model and signal.node.feeder.hears(name) for signal in takers):
            return self._gathered(name, reading, entry, takers)
        for signal in takers:
            if signal.model is None:
                signal.view(reading)
            else:
                reading = signal.node.validated(name, reading)
        return reading

    def _gathered(self, name: str, reading: Any, entry: _Entry, takers: list[Signal]) -> Any:
        """Add a chunk of sound to those that its models have yet to hear."""
        feeder = takers[0].node.feeder
        if (sound := feeder.as_sound(name, reading)).has_gaps:  # they must not spoil what follows
            return sound
        if (stream := self._streams.get(name)) is None:
            stream = self._streams[name] = feeder.stream(name)
        max_age_s = entry.max_age_s or max(s.spec.max_age_s or DEFAULT_MAX_AGE_S for s in takers)
        stream.push(sound, entry.taken_s, max_age_s, isinstance(reading, str | bytes | os.PathLike))
        return Lazy(stream.take)  # so that sound waits while early exit skips its model

    def _weigh(self, key: str, quality: float) -> None:
        """Give the latest reading the quality `key`, which names it or a signal that takes it."""
        takers = [s.node.readings for s in self._signals if key in s.quality_keys]
        own = key.rpartition(".")[0]
        for names in takers[:1]:  # `history` takes no reading
            for name in [own] if own in names else names:
                entry = self._entries.setdefault(name, _Entry(None, {}, -np.inf))
                entry.qualities = {**entry.qualities, key: quality}


def _copied(reading: Any) -> Any:
    if isinstance(reading, bytearray | memoryview):
        return bytes(reading)
    is_buffer = hasattr(reading, "copy") and not isinstance(reading, os.PathLike)
    return reading.copy() if is_buffer else reading
