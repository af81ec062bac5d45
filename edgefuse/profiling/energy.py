"""From what the meters read to the energy of one call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from edgefuse.profiling.meters import Meter
from edgefuse.profiling.result import Cost, Idle


def add_energy(
    cost: Cost,
    seconds_per_call: float,
    meters: Sequence[Meter],
    idle: Mapping[str, Idle],
    watts_per_core: float | None,
) -> None:
    """Fill in a cost's energy: measured if it can be, else estimated if asked, else the reason."""
    usable = [meter for meter in meters if cost.meters[meter.name].watts is not None]
    accelerators = [device for device in cost.devices if device != "cpu"]
    if chosen := _covering(usable, cost.devices) or (
        accelerators and _covering(usable, accelerators)
    ):
        cost.energy = "measured"
        cost.meter = " + ".join(meter.name for meter in chosen)
        cost.scope = "; ".join(meter.scope for meter in chosen)
        cost.power_w = sum(cost.meters[meter.name].watts or 0 for meter in chosen)
        cost.energy_mj = cost.power_w * seconds_per_call * 1000
        idle_w = [w for meter in chosen if idle and (w := idle[meter.name].watts) is not None]
        if len(idle_w) == len(chosen):
            # Not clipped at 0: a negative figure shows that the load is lost in the noise.
            cost.power_above_idle_w = cost.power_w - sum(idle_w)
            cost.energy_above_idle_mj = cost.power_above_idle_w * seconds_per_call * 1000
        return
    problems = [
        f"{meter.name}: {problem}"
        for meter in _covering(meters, cost.devices)
        if (problem := cost.meters[meter.name].problem)
    ]
    unseen = [device.upper() for device in cost.devices if not _covering(meters, [device])]
    cost.energy_problem = "; ".join(problems) or (
        f"no meter sees the {' or '.join(unseen)}" if meters else "no power meter works here"
    )
    # Busy cores say nothing about an accelerator, which would look nearly free.
    if watts_per_core is not None and set(cost.devices) == {"cpu"}:
        cost.energy = "estimate"
        cost.scope = f"CPU time at {watts_per_core:g} W per busy core, without idle draw"
        cost.energy_mj = cost.energy_above_idle_mj = cost.cpu_ms * watts_per_core
        cost.power_w = cost.power_above_idle_w = cost.energy_mj / 1000 / seconds_per_call


def _covering(meters: Sequence[Meter], devices: Sequence[str]) -> list[Meter]:
    """Return one meter that sees all the devices, or else one for each; none if any is unseen."""
    for meter in meters:
        if set(devices) <= set(meter.covers):
            return [meter]
    # Only meters of a single device can be added without counting something twice.
    each = [next((m for m in meters if m.covers == (device,)), None) for device in devices]
    return [meter for meter in each if meter] if all(each) else []
