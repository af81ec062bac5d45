"""What a profile times: each model, each signal's view, the fusion, and their rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from edgefuse.config.spec import CROP_SUFFIX
from edgefuse.data import read_blocks
from edgefuse.errors import DataError
from edgefuse.fusion import reasons
from edgefuse.models.boxes import Crops, Found
from edgefuse.models.engine import Placement
from edgefuse.runtime import Runtime
from edgefuse.runtime.collector import Collector
from edgefuse.runtime.nodes import Node, Shared
from edgefuse.runtime.pipeline import replay
from edgefuse.runtime.readings import RowMetadata
from edgefuse.runtime.scheduler import RowRunner, Scheduler
from edgefuse.runtime.signals import Signal

MOST_ROWS = 500
_SYNTHETIC_ROWS = 8
_PREPARED_ROWS = 16  # a prepared row may hold a whole decoded picture
_FRAME_SHAPE = (480, 640, 3)
Readings = dict[str, Any]


class Workload(NamedTuple):
    """One thing to time. With `shares`, its model's run is timed under that other name."""

    call: Callable[[Any], object]
    inputs: Sequence[Any]
    placements: Sequence[Placement] = ()
    shares: str | None = None


def signal_loops(runtime: Runtime, rows: Sequence[Readings]) -> dict[str, Workload]:
    """Return a loop for each signal and each `SIGNAL.crop`. Each model runs in only one."""
    loops = {}
    for signal in runtime.signals:
        if (detector := signal.node.detector) is not None:
            name = signal.name + CROP_SUFFIX
            loops[name] = _node_loop(name, detector, lambda found: found, rows)
        loops[signal.name] = _node_loop(signal.name, signal.node, partial(_view, signal), rows)
    return loops


def fusion_loop(runtime: Runtime, rows: Sequence[Readings]) -> Workload:
    """Return the step from the signals' outputs to a decision."""
    config = runtime.artifact.config
    metadata = RowMetadata.read({}, 1, config, runtime.site, runtime.task)
    blocks = []
    for readings in rows[:_PREPARED_ROWS]:
        columns = {name: [reading] for name, reading in readings.items()}
        runner = RowRunner(Scheduler(parallel=False), readings, None, {})
        blocks.append(Collector.of(runtime.signals, config, columns, metadata, runner).fetch_all())
    return Workload(lambda outputs: replay(runtime.scopes, outputs, metadata, False, False), blocks)


def decision_loop(runtime: Runtime, rows: Sequence[Readings]) -> Workload:
    return Workload(runtime.decide, rows, list(runtime.placements.values()))


def read_rows(runtime: Runtime, data: Any) -> tuple[str, list[Readings], tuple[str, ...]]:
    """Return the data's name, rows of readings, and the readings that had to be made up."""
    if data is None:
        source = "synthetic"
        columns = {}
        n_rows = _SYNTHETIC_ROWS
    elif (block := next(read_blocks(data, runtime.artifact.config, MOST_ROWS), None)) is None:
        raise DataError("the data to profile on has no rows.")
    else:
        source = Path(block.source).name
        columns = block.columns
        n_rows = block.n_rows
    rows = [{name: column[i] for name, column in columns.items()} for i in range(n_rows)]
    made_up: dict[str, None] = {}
    for signal in runtime.signals:
        if all(signal.node.refusal(row) for row in rows):
            some = [_synthetic(runtime, signal, seed) for seed in range(_SYNTHETIC_ROWS)]
            for i, row in enumerate(rows):
                row.update(some[i % _SYNTHETIC_ROWS])
            made_up |= dict.fromkeys(signal.node.readings)
    return source, rows, tuple(made_up)


def _view(signal: Signal, output: Any) -> object:
    if isinstance(output, Crops):
        return signal.view(list(output.values()))
    return signal.view([output.scores if isinstance(output, Found) else output])


def _node_loop(
    name: str, node: Node, view: Callable[[Any], Any], rows: Sequence[Readings]
) -> Workload:
    rows = [row for row in rows if not node.refusal(row)]
    model = node.model
    if node.name != name:
        results = (node.run(row, {}) for row in rows[:_PREPARED_ROWS])
        if outputs := [output for output, *_ in results if output is not None]:
            return Workload(view, outputs, (), node.name)
        return Workload(bool, [None], (), node.name)

    def run(row: tuple[Readings, Shared]) -> object:
        output, reason, _ = node.run(row[0], dict(row[1]))
        return reason if output is None else view(output)

    if model is None or node.detector is None:
        return Workload(run, [(row, {}) for row in rows], [model.placement] if model else ())
    found: list[tuple[Readings, Shared]] = []
    for row in rows:
        shared: Shared = {}
        shared[node.detector] = node.detector.run(row, shared)
        if node.run(row, dict(shared)).reason != reasons.NOTHING_FOUND:
            found.append((row, shared))
        if len(found) == _PREPARED_ROWS:
            break
    if found:
        return Workload(run, found, [model.placement])
    crop = model.synthetic_readings(0)  # or a model that never ran would look free
    return Workload(lambda x: view(model.run(model.prepare(x))), [crop], [model.placement])


def _synthetic(runtime: Runtime, signal: Signal, seed: int) -> Readings:
    spec = signal.spec
    signal_map = runtime.artifact.fuser.maps[signal.index]
    (low, high) = spec.range or (-np.inf, np.inf)
    rng = np.random.default_rng(seed)
    if signal.model is not None:
        found = signal.model.synthetic_readings(seed)
        for name, needs in runtime.media.items():
            if name in found and len(set(needs.canvases)) > 1:  # no one model's input suits all
                found[name] = rng.integers(256, size=_FRAME_SHAPE, dtype=np.uint8)
        return {n: np.clip(x.astype(float), low, high).astype(x.dtype) for n, x in found.items()}
    if spec.traits.is_category:
        return {signal.reading: (signal_map.values or (spec.range or (0,))[:1])[0]}
    x = rng.random(signal_map.width if signal.gallery is None else signal.gallery.vectors.shape[1])
    x = x / x.sum() if spec.traits.is_probability and len(x) > 1 else x
    parts = np.array_split(x.clip(low, high).astype(np.float32), len(signal.node.readings))
    return dict(zip(signal.node.readings, parts, strict=True))
