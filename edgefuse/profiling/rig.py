"""The board's meters and a stopwatch, which turn a loop into its cost."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from pathlib import Path

from edgefuse.errors import ConfigError
from edgefuse.profiling.energy import add_energy
from edgefuse.profiling.loops import Loop
from edgefuse.profiling.meters import find_meters
from edgefuse.profiling.result import Cost, Idle
from edgefuse.profiling.sysfs import ROOT
from edgefuse.profiling.thermal import summarise_thermal
from edgefuse.profiling.timing import ENOUGH_CALLS, Stopwatch, Timing


@dataclass
class Settings:
    """As for `edgefuse.profile`; `root` is where the board's files are."""

    seconds: float | None = None
    watts_per_core: float | None = None
    shunt_ohms: float | None = None
    root: Path = ROOT

    def __post_init__(self) -> None:
        check_positive(
            seconds=self.seconds, watts_per_core=self.watts_per_core, shunt_ohms=self.shunt_ohms
        )


class Rig:
    """`settings.seconds` is shared between `n_loops`; without that, it is each loop's length."""

    def __init__(self, settings: Settings, n_loops: int | None = None) -> None:
        self.settings = settings
        self.meters, self.checks = find_meters(settings.root, settings.shunt_ohms)
        self.stopwatch = Stopwatch(self.meters, settings.root, n_loops, settings.seconds)

    def measure(self, loop: Loop, enough: int = ENOUGH_CALLS) -> Cost:
        """Time a loop, and return its cost with no figure for the idle draw."""
        return self.cost(loop, self.stopwatch.time(loop.call, loop.inputs, enough), {})

    def cost(self, loop: Loop, timing: Timing, idle: Mapping[str, Idle]) -> Cost:
        providers = dict.fromkeys(name for placement in loop.placements for name in placement.nodes)
        cost = Cost(
            provider=" + ".join(providers) or "none",
            devices=tuple(dict.fromkeys(("cpu", *(p.device for p in loop.placements)))),
            calls=timing.calls,
            latency_ms=timing.latency_ms,
            cpu_ms=1000 * timing.window.cpu_s / timing.calls,
            thermal=summarise_thermal(timing.window.thermal),
            meters=timing.window.power,
            shares=loop.shares,
        )
        each_s = timing.window.seconds / timing.calls
        add_energy(cost, each_s, self.meters, idle, self.settings.watts_per_core)
        return cost


def check_positive(**values: object) -> None:
    for key, value in values.items():
        if value is not None and not (isinstance(value, Real) and 0 < float(value) < 1e6):
            raise ConfigError(f"{key}: got {value!r}; expected a number above 0.")
