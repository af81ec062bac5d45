"""Profiling a runtime: each model and signal, the fusion, and the whole decision."""

from __future__ import annotations

from typing import Any

from edgefuse.profiling.board import detect_board, library_versions
from edgefuse.profiling.energy import subtract_idle
from edgefuse.profiling.loops import decision_loop, fusion_loop, read_rows, signal_loops
from edgefuse.profiling.memory import add_memory
from edgefuse.profiling.result import Cost, Idle, Profile
from edgefuse.profiling.rig import ENOUGH_CALLS, Rig
from edgefuse.profiling.thermal import summarise_thermal
from edgefuse.runtime import Progress, Runtime


def profile_runtime(
    runtime: Runtime, name: str, data: Any, rig: Rig, progress: Progress
) -> Profile:
    """Measure everything, one thing at a time."""
    source, rows, made_up = read_rows(runtime, data)
    named = signal_loops(runtime, rows)
    loops = [*named.values(), fusion_loop(runtime, rows), decision_loop(runtime, rows)]
    rig.share_time(len(loops))
    before = rig.idle()
    costs = []
    for loop in loops:
        costs.append(rig.measure(loop))
        progress("timing", len(costs) / len(loops))
    idle = {meter: Idle(before[meter], after) for meter, after in rig.idle().items()}
    for cost in costs:
        subtract_idle(cost, idle)
    *each, fusion, decision = costs
    signals = dict(zip(named, each, strict=True))
    progress("measuring memory", 1)
    notes = _notes(runtime, made_up, costs) + add_memory(runtime, signals, fusion, decision)
    return Profile(
        artifact=name,
        artifact_id=runtime.artifact.id,
        board=detect_board(rig.root),
        runtimes=library_versions(),
        inputs=source,
        synthetic=made_up,
        signals=signals,
        fusion=fusion,
        decision=decision,
        thermal=summarise_thermal(rig.thermal),
        idle=idle,
        meters=tuple(rig.checks),
        notes=tuple(notes),
    )


def _notes(runtime: Runtime, made_up: tuple[str, ...], costs: list[Cost]) -> list[str]:
    notes = []
    if made_up:
        notes.append(
            f"Inputs for {', '.join(made_up)} are synthetic. Give a data file to time real ones."
        )
        if runtime.exits_early:
            notes.append(
                "Early exit depends on the readings, so the whole decision's figures need real "
                "data."
            )
    if min(cost.calls for cost in costs) < ENOUGH_CALLS:
        notes.append(
            f"Some figures come from under {ENOUGH_CALLS} calls, so p99 is rough. Raise --seconds."
        )
    notes += [
        f"{name} is not on {place}: {reason}"
        for name, placement in runtime.placements.items()
        for place, reason in placement.rejected.items()
    ]
    return notes
