"""Reading the meters and thermometers from other threads while something runs."""

from __future__ import annotations

import itertools
import statistics
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edgefuse.profiling.meters.base import READ_ERRORS, Meter
from edgefuse.profiling.thermal import ThermalState, read_thermal

MIN_PERIODS = 4  # the shortest window, in updates of the meter
_THERMAL_PERIOD_S = 1.0


@dataclass(frozen=True)
class Power:
    """What one meter read over one window."""

    samples: int
    failed_reads: int
    watts: float | None = None  # the mean; None if it was not measured
    spread_w: float | None = None  # the standard deviation of the readings
    problem: str | None = None  # why it was not measured


class Trace:
    """The readings of one meter."""

    def __init__(self, meter: Meter) -> None:
        self.meter = meter
        self.readings: list[tuple[float, float]] = []  # seconds, then watts or joules
        self.errors: list[str] = []

    def take(self) -> None:
        """Add a reading, or note why there was none."""
        try:
            value = self.meter.read()
        except READ_ERRORS as error:
            self.errors.append(str(error))
        else:
            self.readings.append((time.perf_counter(), value))

    def power(self, start_s: float, end_s: float) -> Power:
        """Return the mean power between two moments on the `perf_counter` clock."""
        meter = self.meter
        failed = len(self.errors)
        # For one period, the meter still shows what came before the window.
        kept = [(t, value) for t, value in self.readings if start_s + meter.period_s <= t <= end_s]
        values = [value for _, value in kept]
        seconds = None
        if meter.counter:
            # Only at a step is it known how old the count is.
            steps = [now for before, now in itertools.pairwise(kept) if now[1] != before[1]]
            seconds, joules = np.diff(np.reshape(steps, (-1, 2)), axis=0).T
            values = (joules / seconds).tolist()
        if failed > len(self.readings):
            problem = f"{failed} of {failed + len(self.readings)} reads failed: {self.errors[-1]}"
        elif end_s - start_s < MIN_PERIODS * meter.period_s or len(kept) < 2:
            problem = f"it needs {MIN_PERIODS * meter.period_s:g} s a figure; raise --seconds"
        elif not values or (meter.may_stall and len(set(values)) == 1):
            problem = "its reading did not change in time; raise --seconds"
        elif min(values) < 0 or max(values) == 0:
            problem = f"it read {min(values):g} W"
        else:
            watts = float(np.average(values, weights=seconds))
            return Power(len(kept), failed, watts, statistics.pstdev(values))
        return Power(len(kept), failed, problem=problem)


class Window:
    """A `with` block over which power, temperature and CPU time are recorded.

    Afterwards `power` holds each meter's result by name, `thermal` the board's states, and
    `cpu_s` the CPU time of the whole process, less what the reading cost.
    """

    def __init__(self, meters: Sequence[Meter], root: Path) -> None:
        self._root = root
        self._traces = [Trace(meter) for meter in meters]
        self._stop = threading.Event()
        self._reading_s: list[float] = []
        self.thermal: list[ThermalState] = []
        # A thread each, so that a slow meter does not hold up the others. Counters are read
        # more often, since the moments of their steps set the error.
        jobs = [(t.take, t.meter.period_s / (4 if t.meter.counter else 2)) for t in self._traces]
        self._threads = [
            threading.Thread(target=self._repeat, args=job, daemon=True)
            for job in (*jobs, (self._read_thermal, _THERMAL_PERIOD_S))
        ]

    def __enter__(self) -> Window:
        self._read_thermal()
        self._start_cpu_s = time.process_time()
        for thread in self._threads:
            thread.start()
        self.start_s = time.perf_counter()
        return self

    def __exit__(self, *_: object) -> None:
        end_s = time.perf_counter()
        self._stop.set()
        for thread in self._threads:
            thread.join()
        self.cpu_s = max(0.0, time.process_time() - self._start_cpu_s - sum(self._reading_s))
        self.seconds = end_s - self.start_s
        self.power = {t.meter.name: t.power(self.start_s, end_s) for t in self._traces}
        self._read_thermal()

    def _read_thermal(self) -> None:
        self.thermal.append(read_thermal(self._root))

    def _repeat(self, job: Callable[[], None], interval_s: float) -> None:
        while not self._stop.wait(interval_s):
            job()
        self._reading_s.append(time.thread_time())
