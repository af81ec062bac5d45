"""Measures what a model is about to be given, for health and for the audit log."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from edgefuse.config.spec import Config
from edgefuse.fusion import reasons
from edgefuse.health.frozen import digests_of
from edgefuse.health.norms import Health, input_problems
from edgefuse.health.ranges import Extremes, Gauge, gauge_for, is_flat
from edgefuse.runtime.inspection import Inspection
from edgefuse.runtime.nodes import Node

if TYPE_CHECKING:
    from edgefuse.models.engine import Tensor
    from edgefuse.models.model import Model


def measurable(
    node: Node, blocks: Sequence[np.ndarray]
) -> Iterator[tuple[str, Tensor, np.ndarray]]:
    """Yield the reading, tensor and block of each input but ids and masks, which have no range."""
    for preparer, block in zip(node.model.preparers if node.model else (), blocks, strict=True):
        if block.dtype.kind == "f" or block.itemsize <= 2:
            yield preparer.reading, preparer.tensor, block


def measured(block: np.ndarray, tensor: Tensor) -> tuple[Gauge, np.ndarray]:
    """Return the gauge for one input (rows, ...), and its measures (rows, measures)."""
    gauge = gauge_for(block.shape[1:])
    with np.errstate(all="ignore"):
        return gauge, gauge.measure(tensor.dequantise(block[gauge.sample]))


def attach_inspectors(
    nodes: Sequence[Node],
    models: Mapping[str, Model],
    config: Config,
    health: Health | None,
    is_logged: bool,
) -> None:
    """Have each reading checked once: where its range was measured, or else by its first model."""
    known = health or Health({})
    unchecked = set(config.readings if health else ())
    for node in nodes:
        if node.model and not node.detector:  # a crop says little of the camera
            checked = {
                name
                for name in unchecked.intersection(node.readings)
                if name not in known.inputs or models.get(known.inputs[name].signal) is node.model
            }
            unchecked -= checked
            if checked or is_logged:
                node.inspect = _NodeInspector(node, config, known, checked, is_logged)


class _NodeInspector:
    def __init__(
        self, node: Node, config: Config, health: Health, checked: set[str], is_logged: bool
    ) -> None:
        self._node = node
        self._config = config
        self._health = health
        self._checked = checked
        self._is_logged = is_logged
        self._codes = {problem: code for code, problem in input_problems(config).items()}

    def __call__(
        self, blocks: Sequence[np.ndarray], decoded: Mapping[str, Any]
    ) -> Mapping[int, Inspection]:
        found: dict[int, Inspection] = defaultdict(Inspection)
        for reading, tensor, block in measurable(self._node, blocks):
            if not (self._is_logged or reading in self._checked):
                continue
            gauge, measures = measured(block, tensor)
            for row, own in enumerate(measures if self._is_logged else ()):
                extremes = Extremes(own, own, gauge.n_channels, bool(tensor.scale), 1)
                found[row].extremes[self._node.name, reading] = extremes
            if reading not in self._checked:
                continue
            # Pictures, sounds and series have noise. Features may rightly stay as they are.
            has_noise = gauge.is_series or reading in self._node.feeder.needs
            problems = {}
            if limits := self._health.inputs.get(reading):
                problems = limits.problems(measures)
            elif has_noise:  # padding would hide that a picture is flat
                whole = self._node.feeder.numbers(decoded[reading], None) if decoded else None
                flat = is_flat(block if whole is None else whole[None], self._health.is_from_files)
                problems = dict.fromkeys(np.flatnonzero(flat).tolist(), reasons.FLAT)
            for row, problem in problems.items():
                code = self._codes[reasons.suspect(reading, problem)]
                found[row].odd |= dict.fromkeys(self._config.takers(reading), code)
            for row, digest in enumerate(digests_of(block).tolist() if has_noise else ()):
                found[row].digests[self._config.readings.index(reading)] = digest
        return found
