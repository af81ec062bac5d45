"""Calling one thing over and over while the clock and the meters run."""

from __future__ import annotations

import array
import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from edgefuse.profiling.meters import Meter
from edgefuse.profiling.result import Latency
from edgefuse.profiling.sampling import MIN_PERIODS, Window

ENOUGH_CALLS = 100  # with fewer, p99 is no more than the slowest call

_KEPT_CALLS = 1 << 20  # the latest ones, so that a long run's memory stays flat
_WARM_UP_SHARE = 0.1
_PLAIN_S, _METERED_S, _LONGEST_S = 0.5, 2.0, 5.0


@dataclass(frozen=True)
class Timing:
    """The outcome of one timed loop."""

    calls: int
    latency_ms: Latency
    window: Window


class Stopwatch:
    """Shares the time between the loops of a profile, and runs them.

    With `n_loops`, `seconds` bounds them all and both idle windows together. Otherwise each lasts
    `seconds`, or as long as the meters need, and a slow one runs on to reach enough calls.
    """

    def __init__(
        self, meters: Sequence[Meter], root: Path, n_loops: int | None, seconds: float | None
    ) -> None:
        self._meters, self._root = meters, root
        if seconds and n_loops:
            share_s = seconds / (n_loops + (2 if meters else 0))
            self._window_s = self._longest_s = share_s / (1 + _WARM_UP_SHARE)
        else:
            needs = [max(_METERED_S, (MIN_PERIODS + 1) * meter.period_s) for meter in meters]
            self._window_s = seconds or max(needs, default=_PLAIN_S)
            self._longest_s = max(self._window_s, _LONGEST_S)

    def idle(self) -> Window:
        """Watch the meters, at the same rate, while nothing runs."""
        with Window(self._meters, self._root) as window:
            time.sleep(self._window_s if self._meters else 0)
        return window

    def time(
        self, call: Callable[[Any], object], rows: Sequence[Any], enough: int = ENOUGH_CALLS
    ) -> Timing:
        """Time `call` on each of `rows` in turn, round and round, and at least once."""
        clock, cycle = time.perf_counter, itertools.cycle(rows)
        warm_at = clock() + _WARM_UP_SHARE * self._window_s
        call(next(cycle))
        while clock() < warm_at:
            call(next(cycle))
        durations_s, calls = array.array("f", [0]) * _KEPT_CALLS, 0
        with Window(self._meters, self._root) as window:
            soonest, latest = clock() + self._window_s, clock() + self._longest_s
            for row in cycle:
                start = clock()
                call(row)
                end = clock()
                durations_s[calls % _KEPT_CALLS] = end - start
                calls += 1
                if end >= soonest and (calls >= enough or end >= latest):
                    break
        ms = np.frombuffer(durations_s, np.float32)[:calls].astype(np.float64) * 1000
        p50, p95, p99 = np.percentile(ms, (50, 95, 99)).tolist()
        return Timing(calls, Latency(p50, p95, p99, float(ms.mean()), float(ms.max())), window)
