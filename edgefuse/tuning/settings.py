"""Timing each model in each place, and with each number of threads, that works here."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from edgefuse.artifact import Artifact
from edgefuse.artifact.source import model_format
from edgefuse.config.spec import CROP_SUFFIX, Place, SignalSpec
from edgefuse.errors import ModelError
from edgefuse.models.places import GROUPS
from edgefuse.profiling.doctor import runs_here
from edgefuse.profiling.loops import Readings, signal_loops
from edgefuse.runtime import Runtime
from edgefuse.runtime.models import Overrides, open_signal_model
from edgefuse.runtime.scheduler import count_cores
from edgefuse.tuning.result import Setting
from edgefuse.tuning.timing import Stopwatch

Settings = dict[str, list[Setting]]  # by model
CPU = Place("cpu")
CLEARLY_LESS = 0.9  # a smaller gain may be noise, and does not earn another core or a device
_CALLS = 10  # in each round


def working_settings(artifact: Artifact, overrides: Overrides, notes: list[str]) -> Settings:
    """Return each model's working settings, the plainest first. Refusals go in `notes`."""
    found = {}
    has_device = functools.cache(runs_here)
    for name, spec in artifact.config.model_specs.items():
        found[name] = [Setting((CPU,), threads) for threads in _thread_counts()]
        for places in _other_places(spec, has_device):
            try:
                alone = with_settings(artifact, {name: Setting(places[:1])})
                open_signal_model(alone, name, overrides).close()
                found[name].append(Setting(places))
            except ModelError as error:
                reason = str(error).split("\n  ")[-1].partition("\n")[0]
                notes.append(f"{name} does not run on {reason}")
    return found


def time_settings(
    found: Settings,
    artifact: Artifact,
    rows: Sequence[Readings],
    stopwatch: Stopwatch,
    overrides: Overrides,
) -> None:
    """Fill in what a run takes in each setting."""
    timed = []
    with ExitStack() as stack:
        # Each runtime has every model in its next setting.
        for turn in itertools.zip_longest(*found.values()):
            now = {name: setting for name, setting in zip(found, turn, strict=True) if setting}
            runtime = stack.enter_context(Runtime(with_settings(artifact, now), overrides))
            loops = signal_loops(runtime, rows)
            timed += [(now[name], loops[loops[name].shares or name]) for name in now]
        timed = [(setting, loop) for setting, loop in timed if loop.inputs]
        distinct = {id(loop): loop for _, loop in timed}
        timings = dict(zip(distinct, stopwatch.in_turns([*distinct.values()], _CALLS), strict=True))
    for setting, loop in timed:
        timing = timings[id(loop)]
        setting.p50_ms = timing.p50_ms
        setting.p95_ms = timing.p95_ms
        setting.cpu_ms = timing.cpu_ms
        setting.energy_mj = timing.energy_mj


def fastest(settings: Sequence[Setting]) -> Setting:
    return _least(settings, lambda setting: setting.p50_ms)


def thriftiest(settings: Sequence[Setting]) -> Setting:
    """Return the one that takes the least energy or, where that is unknown, CPU time."""
    if known := [setting for setting in settings if setting.energy_mj is not None]:
        return _least(known, lambda setting: setting.energy_mj or 0)
    # A slow device leaves the CPU idle too, and need not save anything.
    as_fast = [setting for setting in settings if setting.p50_ms <= settings[0].p50_ms]
    return _least(as_fast, lambda setting: setting.cpu_ms)


def with_settings(artifact: Artifact, settings: Mapping[str, Setting]) -> Artifact:
    """Return the artifact with these models placed anew, and any others on the CPU."""

    def placed(name: str, spec: Any) -> Any:
        setting = settings.get(name) or Setting((CPU,))
        return replace(spec, place=setting.place, threads=setting.threads)

    signals = {
        name: replace(placed(name, spec), crop=spec.crop and placed(name + CROP_SUFFIX, spec.crop))
        for name, spec in artifact.config.signals.items()
    }
    return replace(artifact, config=replace(artifact.config, signals=signals))


def _least(settings: Sequence[Setting], key: Callable[[Setting], float]) -> Setting:
    return functools.reduce(
        lambda best, other: other if key(other) < CLEARLY_LESS * key(best) else best, settings
    )


def _thread_counts() -> list[int]:
    cores = min(count_cores(), 16)
    return sorted({cores, *(1 << power for power in range(cores.bit_length()))})


def _other_places(
    spec: SignalSpec, has_device: Callable[[str, str], bool]
) -> list[tuple[Place, ...]]:
    """List the config's own places, then any GPU or NPU, each with what it would fall back on."""
    own = [spec.place[i:] for i, place in enumerate(spec.place) if place != CPU]
    form = model_format(spec.model or "")
    groups = [Place(group) for group in GROUPS if has_device(group, form)]
    return own + [(group, CPU) for group in groups if group not in spec.place]
