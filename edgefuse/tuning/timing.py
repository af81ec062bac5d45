"""Timing candidates in turns, so that a change in the machine's speed falls on all alike."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean, median
from typing import Any, NamedTuple

import numpy as np

from edgefuse.profiling.loops import Workload
from edgefuse.profiling.rig import Rig

ROUNDS = 3
_KEPT_CALLS = 10_000
_PROBE_S = 0.03  # several of the scheduler's time slices
_BUSY_FROM = 1.25  # times as long on the clock as on a core


class Timing(NamedTuple):
    """One call's cost: the median over the rounds, but for the slowest round's `worst_p95_ms`."""

    p50_ms: float
    p95_ms: float
    worst_p95_ms: float
    cpu_ms: float
    energy_mj: float | None
    energy: str


@dataclass
class Stopwatch:
    """A rig, and whether other programs have kept this one waiting for a core.

    While they do, the clock shows mostly their work, so CPU time stands in for latency.
    """

    rig: Rig
    was_busy: bool = False
    _slowdowns: deque[float] = field(default_factory=lambda: deque(maxlen=2 * ROUNDS - 1))

    def in_turns(
        self,
        loops: Sequence[Workload],
        calls: int,
        rounds: int = ROUNDS,
        seconds: float | None = None,
    ) -> list[Timing]:
        """Time each loop in each round, for at least so many calls on that round's inputs.

        `seconds` is the length of each, in place of the rig's own.
        """
        rig = replace(self.rig, seconds=seconds) if seconds else self.rig
        by_round = []
        for i in range(rounds):
            self._slowdowns.append(slowdown())
            parts = [loop._replace(inputs=loop.inputs[i::rounds] or loop.inputs) for loop in loops]
            by_round.append([_one_round(rig, part, calls) for part in parts])
        is_busy = median(self._slowdowns) > _BUSY_FROM
        self.was_busy |= is_busy
        timings = []
        for own in zip(*by_round, strict=True):
            costs, on_a_core = zip(*own, strict=True)
            ms = np.array([(cost.latency_ms.p50, cost.latency_ms.p95) for cost in costs])
            if is_busy and costs[0].devices == ("cpu",):
                ms = np.minimum(ms, on_a_core)
            p50_ms, p95_ms = np.median(ms, axis=0).tolist()
            energies_mj = [cost.energy_mj for cost in costs if cost.energy_mj is not None]
            cpu_ms = median(cost.cpu_ms for cost in costs)
            energy_mj = fmean(energies_mj) if energies_mj else None
            timings.append(
                Timing(p50_ms, p95_ms, float(ms.max()), cpu_ms, energy_mj, costs[0].energy)
            )
        return timings


def slowdown() -> float:
    """Return how many times longer some work takes on the clock than on a core, just now."""
    start_s = time.perf_counter()
    end_cpu_s = time.thread_time() + _PROBE_S
    while time.thread_time() < end_cpu_s:
        pass
    return (time.perf_counter() - start_s) / _PROBE_S


def _one_round(rig: Rig, loop: Workload, calls: int) -> tuple[Any, np.ndarray]:
    """Return the loop's `Cost`, and the median and 95th percentile of a call's CPU time in ms."""
    cpu_s: deque[float] = deque(maxlen=_KEPT_CALLS)

    def call(given: Any) -> None:
        start_s = time.process_time()
        loop.call(given)
        cpu_s.append(time.process_time() - start_s)

    cost = rig.measure(loop._replace(call=call), calls)
    return cost, 1000 * np.percentile(list(cpu_s)[-cost.calls :], (50, 95))
