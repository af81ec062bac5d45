"""Profiling a runtime: each signal, the fusion, and the whole decision."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from edgefuse.backends.engine import Placement
from edgefuse.data import read_blocks
from edgefuse.errors import ConfigError, DataError
from edgefuse.profiling import memory
from edgefuse.profiling.board import detect_board
from edgefuse.profiling.energy import add_energy
from edgefuse.profiling.meters import find_meters
from edgefuse.profiling.result import Cost, Idle, Profile
from edgefuse.profiling.sysfs import ROOT
from edgefuse.profiling.thermal import summarise_thermal
from edgefuse.profiling.timing import ENOUGH_CALLS, Stopwatch, Timing
from edgefuse.runtime import Runtime
from edgefuse.runtime.block import Progress
from edgefuse.runtime.row import Row
from edgefuse.runtime.scheduler import Scheduler
from edgefuse.runtime.scope import Scopes
from edgefuse.runtime.signals import Signal

_MOST_ROWS, _SYNTHETIC_ROWS = 500, 8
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
_Readings = dict[str, Any]


@dataclass
class Settings:
    """As for `edgefuse.profile`; `root` is where the board's files are."""

    seconds: float | None = None
    watts_per_core: float | None = None
    shunt_ohms: float | None = None
    root: Path = ROOT


def profile_runtime(
    runtime: Runtime, name: str, data: Any, settings: Settings, progress: Progress | None = None
) -> Profile:
    """Measure everything, one thing at a time."""
    for key in ("seconds", "watts_per_core", "shunt_ohms"):
        if (value := getattr(settings, key)) is not None and not (
            isinstance(value, Real) and 0 < float(value) < 1e6
        ):
            raise ConfigError(f"{key}: got {value!r}; expected a number above 0.")
    report = progress or (lambda step, share: None)
    source, rows, made_up = _inputs(runtime, data)
    meters, checks = find_meters(settings.root, settings.shunt_ohms)
    loops: list[tuple[Callable[[Any], object], Sequence[Any], list[Placement]]] = [
        (
            partial(_output, signal),
            [row for row in rows if not signal.node.refusal(row)],
            [signal.model.placement] if signal.model else [],
        )
        for signal in runtime.signals
    ]
    loops += [
        (*_fusion(runtime, rows), []),
        (runtime.decide, rows, list(runtime.placements.values())),
    ]
    stopwatch = Stopwatch(meters, settings.root, len(loops), settings.seconds)
    before, timings = stopwatch.idle(), []
    for call, inputs, _ in loops:
        timings.append(stopwatch.time(call, inputs))
        report("timing", len(timings) / len(loops))
    after = stopwatch.idle()
    idle = {meter.name: Idle(before.power[meter.name], after.power[meter.name]) for meter in meters}
    costs = [
        _cost(timing, placements) for timing, (_, _, placements) in zip(timings, loops, strict=True)
    ]
    for cost, timing in zip(costs, timings, strict=True):
        add_energy(
            cost, timing.window.seconds / timing.calls, meters, idle, settings.watts_per_core
        )
    *each, fusion, decision = costs
    signals = {signal.name: cost for signal, cost in zip(runtime.signals, each, strict=True)}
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
        tuple(checks),
        tuple(notes),
    )


def library_versions() -> dict[str, str]:
    """Return the version of edgefuse and of each library that runs models, where installed."""
    return {
        name: found.version for name in _LIBRARIES for found in metadata.distributions(name=name)
    }


def _output(signal: Signal, readings: _Readings) -> object:
    output, reason = signal.node.run(readings, {})
    return reason or signal.view(output)


def _inputs(runtime: Runtime, data: Any) -> tuple[str, list[_Readings], tuple[str, ...]]:
    """Return the data's name, rows of readings, and the readings that had to be made up."""
    source, rows = "synthetic", [{} for _ in range(_SYNTHETIC_ROWS)]  # type: tuple[str, list[_Readings]]
    if data is not None:
        if (block := next(read_blocks(data, runtime.artifact.config, _MOST_ROWS), None)) is None:
            raise DataError("the data to profile on has no rows.")
        source = Path(block.source).name
        rows = [
            {name: column[i] for name, column in block.columns.items()} for i in range(block.n_rows)
        ]
    made_up: dict[str, None] = {}
    for signal in runtime.signals:
        if all(signal.node.refusal(row) for row in rows):
            for seed, row in enumerate(rows):
                row.update(_synthetic(runtime, signal, seed % _SYNTHETIC_ROWS))
            made_up |= dict.fromkeys(signal.node.readings)
    return source, rows, tuple(made_up)


def _synthetic(runtime: Runtime, signal: Signal, seed: int) -> _Readings:
    spec, signal_map = signal.spec, runtime.artifact.fuser.maps[signal.index]
    low, high = spec.range or (-np.inf, np.inf)
    if signal.model is not None:
        found = signal.model.synthetic_readings(seed)
        return {n: np.clip(x.astype(float), low, high).astype(x.dtype) for n, x in found.items()}
    if spec.kind == "category":
        return {signal.reading: (signal_map.values or (spec.range or (0,))[:1])[0]}
    x = np.random.default_rng(seed).random(
        signal_map.width if signal.gallery is None else signal.gallery.vectors.shape[1]
    )
    x = x / x.sum() if spec.kind == "probabilities" else x
    return {signal.reading: x.clip(low, high).astype(np.float32)}


def _fusion(runtime: Runtime, rows: list[_Readings]) -> tuple[Callable[[Any], object], list[Any]]:
    """Return the step from the signals' outputs to a decision, and outputs to time it on."""
    scope, gathered = Scopes(runtime.artifact).get(runtime.site, runtime.task), []
    signals = {signal.index: signal for signal in runtime.signals}
    for readings in rows[:32]:
        gathered.append(Row(readings, scope, signals, Scheduler(parallel=False)))
        gathered[-1].fetch(list(signals))
    return (lambda row: copy(row).decision()), gathered


def _cost(timing: Timing, placements: list[Placement]) -> Cost:
    providers = dict.fromkeys(provider for placement in placements for provider in placement.nodes)
    return Cost(
        provider=" + ".join(providers) or "none",
        devices=tuple(dict.fromkeys(("cpu", *(placement.device for placement in placements)))),
        calls=timing.calls,
        latency_ms=timing.latency_ms,
        cpu_ms=1000 * timing.window.cpu_s / timing.calls,
        thermal=summarise_thermal(timing.window.thermal),
        meters=timing.window.power,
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
