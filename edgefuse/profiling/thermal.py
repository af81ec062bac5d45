"""Temperature and throttling, at one moment and over a run."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from edgefuse.profiling import vcgencmd
from edgefuse.profiling.sysfs import ROOT, hwmon_folders, optional_int, optional_text

# The low bits of `vcgencmd get_throttled`. The same bits, 16 higher, stay set until a reboot.
_PI_CONDITIONS = ("undervoltage", "frequency capped", "throttled", "soft temperature limit")
_CPU_ZONES = ("cpu", "x86_pkg_temp", "k10temp", "soc")  # parts of names, best first
_CLOCK_LIMITERS = ("cpufreq", "devfreq", "-balanced")  # cooling devices that are not fans
_EVENT_COUNTS = {
    "throttled": "sys/devices/system/cpu/cpu0/thermal_throttle/*_throttle_count",
    "over-current": "sys/class/hwmon/*/oc*_event_cnt",  # an Orin cuts its clocks at each event
}


@dataclass(frozen=True)
class ThermalState:
    """The board at one moment."""

    zones_c: dict[str, float]
    throttling: list[str] | None  # conditions that hold now; None if the board does not say
    since_boot: Counter[str]  # by condition, a number that rises once it has occurred

    @property
    def temperature_c(self) -> float | None:
        """The CPU's temperature; failing that, the hottest zone's."""
        for part in _CPU_ZONES:
            if found := [c for zone, c in self.zones_c.items() if part in zone.lower()]:
                return max(found)
        return max(self.zones_c.values(), default=None)


@dataclass(frozen=True)
class Thermal:
    """Temperature and throttling over a run."""

    zones_peak_c: dict[str, float]
    start_c: float | None = None
    peak_c: float | None = None
    end_c: float | None = None
    throttling: tuple[str, ...] | None = None  # what was seen; None if the board does not say

    def __str__(self) -> str:
        heat = "no thermometer" if self.peak_c is None else f"{self.peak_c:.0f} °C"
        if self.throttling is None:
            return f"{heat}, throttling not reported"
        return f"{heat}, {', '.join(self.throttling) or 'no throttling'}"


def read_thermal(root: Path = ROOT) -> ThermalState:
    """Read every temperature and every sign of throttling that the board offers."""
    now: dict[str, bool] = {}
    since_boot: Counter[str] = Counter()
    if (mask := _pi_mask(root)) is not None:
        for bit, condition in enumerate(_PI_CONDITIONS):
            now[condition] = bool(mask >> bit & 1)
            since_boot[condition] = mask >> (bit + 16) & 1
    # This alarm needs no permission, but its silence says nothing about heat.
    if any(optional_int(f / "in0_lcrit_alarm") for f in hwmon_folders(root, "rpi_volt")):
        now["undervoltage"] = True
    for folder in root.glob("sys/class/thermal/cooling_device*"):
        kind = optional_text(folder / "type")
        state = optional_int(folder / "cur_state")
        if state is not None and any(part in kind for part in _CLOCK_LIMITERS):
            now[f"{kind} limited"] = state > 0
    for condition, pattern in _EVENT_COUNTS.items():
        for path in root.glob(pattern):
            since_boot[condition] += optional_int(path) or 0
    throttling = sorted(c for c, holds in now.items() if holds) if now or since_boot else None
    return ThermalState(_zones_c(root), throttling, since_boot)


def summarise_thermal(states: Sequence[ThermalState]) -> Thermal:
    """Sum up the states read before, during and after a run."""
    first, last = states[0], states[-1]
    # Sorted, so that each zone's highest reading is the one kept.
    peaks = dict(sorted(zone for state in states for zone in state.zones_c.items()))
    seen = {condition for state in states for condition in state.throttling or ()}
    # A mark left before the run says nothing about it; one that appears in it does.
    seen.update(last.since_boot - first.since_boot)
    known = any(state.throttling is not None for state in states)
    return Thermal(
        start_c=first.temperature_c,
        peak_c=replace(first, zones_c=peaks).temperature_c,
        end_c=last.temperature_c,
        zones_peak_c=peaks,
        throttling=tuple(sorted(seen)) if known else None,
    )


def _zones_c(root: Path) -> dict[str, float]:
    sensors = [(f / "type", f / "temp") for f in sorted(root.glob("sys/class/thermal/thermal_z*"))]
    sensors += [(f / "name", f / "temp1_input") for f in hwmon_folders(root, "k10temp")]  # AMD
    zones = []
    for name_file, value_file in sensors:
        name = optional_text(name_file)
        millidegrees = optional_int(value_file)
        # An offline zone reads -256 °C, and a Jetson's PMIC zone is a constant.
        if millidegrees is not None and millidegrees > -100_000 and "pmic" not in name.lower():
            zones.append((name, millidegrees / 1000))
    return dict(sorted(zones))  # of zones with one name, the hottest


def _pi_mask(root: Path) -> int | None:
    if program := vcgencmd.locate(root):
        with contextlib.suppress(OSError, ValueError):
            return int(vcgencmd.ask(program, "get_throttled").partition("=")[2], 16)
    return None
