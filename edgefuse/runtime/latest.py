"""The latest reading from each sensor, for deciding over streams."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from edgefuse.config.spec import OUTPUT_SUFFIX, QUALITY_SUFFIX, Config
from edgefuse.config.values import as_numbers, read_name, read_quality, read_truth
from edgefuse.errors import ReadingError
from edgefuse.fusion import reasons
from edgefuse.runtime.nodes import Node, Result
from edgefuse.runtime.pipeline import Carryover
from edgefuse.runtime.readings import Lazy, as_taken, read_column, refuse_unread, unknown_reading
from edgefuse.runtime.scheduler import clock_s
from edgefuse.runtime.signals import Signal

if TYPE_CHECKING:
    from edgefuse.media import SoundStream

DEFAULT_MAX_AGE_S = 60.0  # or a sensor that has died would count for ever
_MOST_REFS = 8  # for which a sensor's readings are kept, as for parts between two stations
_WORTH_RETRYING = (reasons.TIMEOUT, reasons.RESTING)


@dataclass(eq=False)
class _Entry:
    reading: Any
    qualities: dict[str, float]  # by `NAME.quality`; they last as long as the reading
    taken_s: float
    max_age_s: float | None = None  # in place of its signals' own
    is_borrowed: bool = False
    ref: str = ""
    by_ref: dict[str, _Entry] = field(default_factory=dict)  # its sensor's latest, for each ref

    def for_ref(self, ref: str) -> _Entry | None:
        """Return the reading of its sensor that counts for `ref`. One with none counts for all."""
        return self if self.ref in ("", ref) else self.by_ref.get(ref)

    def has_expired(self, now_s: float, max_age_s: float | None) -> bool:
        limit_s = self.max_age_s or max_age_s or DEFAULT_MAX_AGE_S
        return self.reading is not None and now_s - self.taken_s > limit_s


@dataclass
class Snapshot:
    """One row of readings, and what is known of it from the row before.

    Attributes
    ----------
    expired : the signals whose readings are too old to use
    results : what the nodes gave on readings that have not changed since; later, on all
    """

    readings: dict[str, Any]
    ref: str = ""
    expired: set[int] = field(default_factory=set)
    results: dict[Node, Result] = field(default_factory=dict)
    carryover: Carryover | None = None
    now_s: float = field(default_factory=clock_s)


class Latest:
    """Keeps one reading per name, and each node's result until one of its readings changes.

    A runtime has one of its own. Any number more, such as one for each site, can share its models
    through `Runtime.decide_latest`. A recording gives its own `clock`, in seconds. With
    `in_order`, the reading last given wins, whatever its age.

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
        self._config = config
        self._signals = signals
        self._clock = clock
        self._checks = frozenset(config.checks)
        self._quality_keys = frozenset(config.quality_keys)
        self._readings = (*config.readings, *config.output_keys)
        self._streams: dict[str, SoundStream] = {}  # of the readings that are sound
        self.names = frozenset((*self._readings, *self._checks, *self._quality_keys))
        self.group: str | None = None
        self._in_order = in_order
        self._newest_ref = ""
        self._lock = threading.Lock()  # so that a reading is run once. `update` never waits for it
        self._entries: dict[str, _Entry] = {}
        self._sources: dict[Node, list[_Entry | None]] = {}
        self._origins: dict[int, list[Any]] = {}  # by signal, what its output comes from
        self._results: dict[Node, Result] = {}
        self._n_rows = 0  # that had any news
        self._renewed: dict[int, int] = {}  # by signal, on which of those
        self._recalled: dict[int, np.ndarray] = {}

    def update(
        self,
        name: str,
        reading: Any,
        quality: float | None = None,
        age_s: float = 0.0,
        max_age_s: float | None = None,
        ref: object = None,
    ) -> None:
        """Check a reading and keep it, unless one that was taken later is already here."""
        ref = read_column("ref", read_name, ref)
        if name in self._quality_keys:
            self._set_quality(name, read_column(name, read_quality, reading), ref)
            return
        if name not in self.names:
            raise unknown_reading(name, (*self._readings, *self._checks))
        if not isinstance(age_s, int | float | np.number) or not age_s >= 0:
            raise ReadingError(f"age_s: got {age_s!r}; expected seconds, 0 or more.")
        key = name + QUALITY_SUFFIX
        qualities = {} if quality is None else {key: read_column(key, read_quality, quality)}
        entry = _Entry(reading, qualities, self._now_s() - age_s, max_age_s, ref=ref)
        last = self._entries.get(name)
        if last and last.ref != ref:
            self._streams.pop(name, None)  # the sound so far was of something else
        entry.reading = self._kept(name, entry)
        rival = last and (last.for_ref(ref) if ref else last)
        if rival and rival.taken_s > entry.taken_s and not self._in_order:
            return
        if ref:
            by_ref = entry.by_ref = last.by_ref if last else {}
            by_ref[ref] = entry
            for oldest in list(by_ref)[:-_MOST_REFS]:
                by_ref.pop(oldest, None)
            self._newest_ref = ref
        self._entries[name] = entry

    def forget(self, keep: Collection[str] = ()) -> None:
        """Drop every reading but those named."""
        self._entries = {name: entry for name, entry in self._entries.items() if name in keep}
        self._streams = {name: stream for name, stream in self._streams.items() if name in keep}

    def adopt(self, other: Latest) -> None:
        """Take over those of another's readings that have a use here, with their ages."""
        self.group = other.group
        self._newest_ref = other._newest_ref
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
    def snapshot(self, ref: str = "") -> Iterator[Snapshot]:
        """Lend the readings that are now in force, and keep what is worked out from them."""
        with self._lock:
            latest = self._entries.copy()
            now_s = self._now_s()
            if not ref and any(entry.ref == self._newest_ref for entry in latest.values()):
                ref = self._newest_ref
            entries = {name: own for name, entry in latest.items() if (own := entry.for_ref(ref))}
            carryover = Carryover(is_repeat=True, recalled=self._recalled)
            row = Snapshot(self._readings_in(entries, now_s), ref, carryover=carryover, now_s=now_s)
            for signal in self._signals:
                s = signal.index
                origin = self._origin(signal, entries, now_s, row)
                if origin != self._origins.get(s):
                    self._origins[s] = origin
                    self._renewed[s] = self._n_rows
                    carryover.is_repeat = False
                # Sensors report in turn, so a reading is news for one round.
                if self._n_rows - self._renewed[s] >= len(self._readings):
                    carryover.stale.add(s)
            self._n_rows += not carryover.is_repeat
            row.results = dict(self._results)
            yield row
            self._results = {
                # A reading that is only kept has not arrived again.
                node: result._replace(seen=result.seen and replace(result.seen, digests={}))
                for node, result in row.results.items()
                if result.reason not in _WORTH_RETRYING
            }

    def _origin(
        self, signal: Signal, entries: dict[str, _Entry], now_s: float, row: Snapshot
    ) -> list[Any]:
        """Return what a signal's output comes from, having left out whatever is too old."""
        sources = [entries.get(name) for name in signal.node.readings]
        for node in signal.nodes:
            if sources != self._sources.get(node):
                self._sources[node] = sources
                self._results.pop(node, None)
        is_old = any(e and e.has_expired(now_s, signal.spec.max_age_s) for e in sources)
        key = signal.name + OUTPUT_SUFFIX
        given = entries.get(key) if signal.model else None
        if given and given.has_expired(now_s, signal.spec.max_age_s):
            del row.readings[key]  # so its model runs here again, if it has anything to run on
            is_old |= not any(sources)
        if is_old:
            row.expired.add(signal.index)
        return [given] if given and row.readings.get(key) is not None else [*sources, is_old]

    def _readings_in(self, entries: dict[str, _Entry], now_s: float) -> dict[str, Any]:
        readings: dict[str, Any] = {}
        if self._config.is_sequential:  # otherwise these would only fill the log
            readings = {"group": self.group, "time": now_s if self._clock else None}
        for name, entry in entries.items():
            readings |= entry.qualities
            if not (name in self._checks and entry.has_expired(now_s, None)):
                readings[name] = entry.reading
        return readings

    def _now_s(self) -> float:
        return (self._clock or clock_s)()

    def _kept(self, name: str, entry: _Entry) -> Any:
        """Return a reading as it is to be kept. Raises `ReadingError` if its form is wrong."""
        if (reading := as_taken(self._config, name, entry.reading)) is None:
            self._streams.pop(name, None)
        if reading is None or callable(reading):
            return reading
        takers = [signal for signal in self._signals if name in signal.node.readings]
        if name in self._checks:
            read_column(name, read_truth, reading)
        elif not takers:
            refuse_unread([name], [name], self._config)
            takers = [s.given for s in self._signals if s.name + OUTPUT_SUFFIX == name]
        # A camera writes its next frame into the same buffer. A file is decoded here and now.
        reading = _copied(reading)
        if takers and all(signal.model and signal.node.feeder.hears(name) for signal in takers):
            return self._add_sound(name, reading, entry, takers)
        for signal in takers:
            if signal.model is not None:
                reading = signal.node.validated(name, reading)
            elif len(signal.node.readings) == 1:
                with np.errstate(all="ignore"):
                    signal.view([reading])
            elif as_numbers(reading) is None:
                raise ReadingError(f"{name}: got {reading!r:.60}; expected numbers.")
        return reading

    def _add_sound(self, name: str, reading: Any, entry: _Entry, takers: list[Signal]) -> Any:
        """Add a chunk of sound to those that its models have yet to hear."""
        feeder = takers[0].node.feeder
        if (sound := feeder.as_sound(name, reading)).has_gaps:  # they must not spoil what follows
            return sound
        if (stream := self._streams.get(name)) is None:
            stream = self._streams[name] = feeder.stream(name)
        max_age_s = entry.max_age_s or max(s.spec.max_age_s or DEFAULT_MAX_AGE_S for s in takers)
        stream.push(sound, entry.taken_s, max_age_s, isinstance(reading, str | bytes | os.PathLike))
        return Lazy(stream.take)  # so that sound waits while early exit skips its model

    def _set_quality(self, key: str, quality: float, ref: str) -> None:
        """Give the latest reading the quality `key`, which names it or a signal that takes it."""
        takers = [
            s.node.readings for s in self._signals if s.index in self._config.weighted_by[key]
        ]
        own = key.rpartition(".")[0]
        for names in takers[:1]:  # `history` takes no reading
            for name in [own] if own in names else names:
                last = self._entries.setdefault(name, _Entry(None, {}, -np.inf))
                if entry := last.for_ref(ref or last.ref):
                    entry.qualities = {**entry.qualities, key: quality}


def _copied(reading: Any) -> Any:
    if isinstance(reading, bytearray | memoryview):
        return bytes(reading)
    is_buffer = hasattr(reading, "copy") and not isinstance(reading, os.PathLike)
    return reading.copy() if is_buffer else reading
