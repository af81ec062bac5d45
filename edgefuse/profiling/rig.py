"""Calling one thing over and over while the clock and the board's meters run."""

from __future__ import annotations

import itertools
import time
from collections import deque
from dataclasses import dataclass
from numbers import Real
from pathlib import Path

import numpy as np

from edgefuse.errors import ConfigError
from edgefuse.profiling.energy import add_energy
from edgefuse.profiling.loops import Workload
from edgefuse.profiling.meters import find_meters
from edgefuse.profiling.result import Cost, Latency
from edgefuse.profiling.sampling import MIN_PERIODS, Power, Window
from edgefuse.profiling.sysfs import ROOT
from edgefuse.profiling.thermal import ThermalState, summarise_thermal

ENOUGH_CALLS = 100  # with fewer, p99 is no more than the slowest call

_KEPT_CALLS = 200_000  # the latest ones, so that a long run's memory stays flat
_WARM_UP_SHARE = 0.1
_PLAIN_S = 0.5
_METERED_S = 2.0
_LONGEST_S = 5.0


@dataclass
class Rig:
    """The meters of the board whose files are under `root`, and a stopwatch.

    Each loop lasts `seconds`, or as long as the meters need. A slow one runs on for enough calls.
    """

    seconds: float | None = None
    watts_per_core: float | None = None
    shunt_ohms: float | None = None
    root: Path = ROOT

    def __post_init__(self) -> None:
        check_positive(
            seconds=self.seconds, watts_per_core=self.watts_per_core, shunt_ohms=self.shunt_ohms
        )
        self.meters, self.checks = find_meters(self.root, self.shunt_ohms)
        self.thermal: list[ThermalState] = []  # every state read so far
        needs_s = [max(_METERED_S, (MIN_PERIODS + 1) * meter.period_s) for meter in self.meters]
        self._window_s = self.seconds or max(needs_s, default=_PLAIN_S)
        self._longest_s = max(self._window_s, _LONGEST_S)

    def share_time(self, n_loops: int) -> None:
        """Make `seconds` the limit on so many loops and two idle windows, all together."""
        if self.seconds:
            n_windows = n_loops + (2 if self.meters else 0)
            self._window_s = self._longest_s = self.seconds / n_windows / (1 + _WARM_UP_SHARE)

    def idle(self) -> dict[str, Power]:
        """Return what each meter reads while nothing runs."""
        with Window(self.meters, self.root) as window:
            time.sleep(self._window_s if self.meters else 0)
        self.thermal += window.thermal
        return window.power

    def measure(self, loop: Workload, enough: int = ENOUGH_CALLS) -> Cost:
        """Time a loop on each of its inputs in turn, round and round, and at least once."""
        clock = time.perf_counter
        inputs = itertools.cycle(loop.inputs)
        warm_at = clock() + _WARM_UP_SHARE * self._window_s
        for given in inputs:
            loop.call(given)
            if clock() >= warm_at:
                break
        durations_s: deque[float] = deque(maxlen=_KEPT_CALLS)
        with Window(self.meters, self.root) as window:
            for calls, given in enumerate(inputs, 1):
                start_s = clock()
                loop.call(given)
                end_s = clock()
                durations_s.append(end_s - start_s)
                limit_s = self._longest_s if calls < enough else self._window_s
                if end_s - window.start_s >= limit_s:
                    break
        self.thermal += window.thermal
        ms = 1000 * np.array(durations_s)
        p50, p95, p99, slowest = np.percentile(ms, (50, 95, 99, 100)).tolist()
        providers = dict.fromkeys(name for placement in loop.placements for name in placement.nodes)
        cost = Cost(
            provider=" + ".join(providers) or "none",
            devices=tuple(dict.fromkeys(("cpu", *(p.device for p in loop.placements)))),
            calls=calls,
            latency_ms=Latency(p50, p95, p99, float(ms.mean()), slowest),
            cpu_ms=1000 * window.cpu_s / calls,
            thermal=summarise_thermal(window.thermal),
            meters=window.power,
            shares=loop.shares,
        )
        add_energy(cost, 1000 * window.seconds / calls, self.meters, self.watts_per_core)
        return cost


def check_positive(**values: object) -> None:
    for key, value in values.items():
        if value is not None and not (isinstance(value, Real) and 0 < float(value) < 1e6):
            raise ConfigError(f"{key}: got {value!r}; expected a number above 0.")
