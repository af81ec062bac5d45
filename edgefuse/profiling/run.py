"""Profiling a runtime: each model and signal, the fusion, and the whole decision."""

from __future__ import annotations

from importlib import metadata
from typing import Any

from edgefuse.profiling import memory
from edgefuse.profiling.board import detect_board
from edgefuse.profiling.loops import decision_loop, fusion_loop, read_rows, signal_loops
from edgefuse.profiling.result import Cost, Idle, Profile
from edgefuse.profiling.rig import Rig, Settings
from edgefuse.profiling.thermal import summarise_thermal
from edgefuse.profiling.timing import ENOUGH_CALLS
from edgefuse.runtime import Runtime
from edgefuse.runtime.block import Progress

_LIBRARIES = (
    "edgefuse",
    "numpy",
    "onnxruntime",
    "onnxruntime-gpu",
    "onnxruntime-openvino",
    "onnxruntime-qnn",
    "onnxruntime-ep-webgpu",
    "hailort",
    "ai-edge-litert",
    "tflite-runtime",
)


def profile_runtime(
    runtime: Runtime, name: str, data: Any, settings: Settings, progress: Progress | None = None
) -> Profile:
    """Measure everything, one thing at a time."""
    report = progress or (lambda step, share: None)
    source, rows, made_up = read_rows(runtime, data)
    named = signal_loops(runtime, rows)
    loops = [*named.values(), fusion_loop(runtime, rows), decision_loop(runtime, rows)]
    rig = Rig(settings, len(loops))
    before, timings = rig.stopwatch.idle(), []
    for loop in loops:
        timings.append(rig.stopwatch.time(loop.call, loop.inputs))
        report("timing", len(timings) / len(loops))
    after = rig.stopwatch.idle()
    idle = {m.name: Idle(before.power[m.name], after.power[m.name]) for m in rig.meters}
    costs = [rig.cost(loop, timing, idle) for loop, timing in zip(loops, timings, strict=True)]
    *each, fusion, decision = costs
    signals = dict(zip(named, each, strict=True))
    notes = _notes(runtime, made_up, costs) + memory.add_memory(
        runtime, signals, fusion, decision, report
    )
    looks = [
        *before.thermal,
        *(look for timing in timings for look in timing.window.thermal),
        *after.thermal,
    ]
    return Profile(
        name,
        runtime.artifact.id,
        detect_board(settings.root),
        library_versions(),
        source,
        made_up,
        signals,
        fusion,
        decision,
        summarise_thermal(looks),
        idle,
        tuple(rig.checks),
        tuple(notes),
    )


def library_versions() -> dict[str, str]:
    """Return the version of edgefuse and of each library that runs models, where installed."""
    return {
        name: found.version for name in _LIBRARIES for found in metadata.distributions(name=name)
    }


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
