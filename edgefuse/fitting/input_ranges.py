"""Learns the range of each reading, as the models are given it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from edgefuse.config.spec import CROP_SUFFIX, Config
from edgefuse.fitting.health import FEWEST_ROWS, margin, rounded
from edgefuse.fusion.early_exit import ExitPlan
from edgefuse.health.ranges import Extremes, ExtremesByInput, InputRange, include
from edgefuse.runtime.inspection import Inspection
from edgefuse.runtime.inspector import measurable, measured
from edgefuse.runtime.nodes import Node

_LARGEST = 1e37
# How far a channel's mean may stray: of the span of those seen, or of the input's root mean square.
_SHARE_OF_SPAN = 0.25
_SHARE_OF_SIZE = 0.5


def _limits(extremes: Extremes) -> np.ndarray:
    """Return float32 (2, measures), well clear of what was seen."""
    seen = np.nan_to_num(np.array([extremes.least, extremes.most], float)).clip(-_LARGEST, _LARGEST)
    n = extremes.n_channels
    widening = margin(extremes.n_rows)
    n_values = seen.shape[1] - 3 * n - bool(n)
    values, means, squares = np.split(seen, [n_values, n_values + n], axis=1)
    # A value may stray by its whole span. One that never varied says nothing of how far it can.
    spans = np.ptp(values, axis=0)
    parts = [_widened(values, np.where(spans > 0, spans * widening, np.inf))]
    if n:
        # A steady scene's mean hardly varies, so it may also stray by part of the input's size.
        size = np.sqrt(squares[1, n]) or np.inf
        slack = np.maximum(np.ptp(means, axis=0) * _SHARE_OF_SPAN, size * _SHARE_OF_SIZE)
        parts += [_widened(means, slack * widening), _scaled(squares, widening)]
        parts[-1][0, :n] = 0  # one axis may lie level
    return np.hstack(parts).astype(np.float32)


def _widened(seen: np.ndarray, slack: np.ndarray) -> np.ndarray:
    """Return limits (2, measures) that lie `slack` outside the least and the most seen."""
    sides = np.clip([seen[0] - slack, seen[1] + slack], -_LARGEST, _LARGEST)
    return np.array([list(map(rounded, side, slack)) for side in sides])


def _scaled(seen: np.ndarray, widening: float) -> np.ndarray:
    """Return limits (2, measures) on squares. The more they varied, the further they may stray."""
    least, most = seen
    factor = np.sqrt(np.maximum(most, 0) / np.maximum(least, 1e-30))
    low = least / factor.clip(25, None) / widening
    high = np.where(most > 0, most * factor.clip(4, 16) * widening, np.inf)
    return np.array([list(map(rounded, side.clip(None, _LARGEST))) for side in (low, high)])


@dataclass
class Survey:
    """What the models have been given, by signal and reading. It keeps no row."""

    found: ExtremesByInput = field(default_factory=dict)

    @contextmanager
    def of(self, nodes: Sequence[Node]) -> Iterator[None]:
        """Measure all that these nodes' models are given meanwhile."""
        for node in nodes:  # a crop says little of the camera, which its detector sees whole
            node.inspect = None if node.detector else partial(self._add, node)
        try:
            yield
        finally:
            for node in nodes:
                node.inspect = None

    def ranges(self, config: Config, plan: ExitPlan | None) -> dict[str, InputRange]:
        """Return each reading's range, at the model that is best able to check it for all."""
        names = list(config.signals)
        stages = {names[s]: i for i, own in enumerate(plan.stages if plan else ()) for s in own}
        # Context, such as the week of the year, moves on from the fit rows with nothing broken.
        sensors = [name for name in names if config.signals[name].is_evidence]
        candidates = []
        for (node, reading), own in self.found.items():
            name = node if node in names else node.removesuffix(CROP_SUFFIX)
            # `config` may have only some of the signals, or other readings than a log had.
            readings = config.readings_of(name) if name in sensors else ()
            if own and own.n_rows >= FEWEST_ROWS and reading in readings:
                # It must run first, and should need no other reading. Quantising hides extremes.
                rank = stages.get(name, 0), len(readings), own.is_quantised, names.index(name)
                candidates.append((rank, reading, InputRange(node, _limits(own), own.n_channels)))
        candidates.sort(key=lambda candidate: candidate[0], reverse=True)
        return {reading: limits for _, reading, limits in candidates}

    def _add(self, node: Node, blocks: Sequence[np.ndarray], _: object) -> dict[int, Inspection]:
        for reading, tensor, block in measurable(node, blocks):
            gauge, measures = measured(block, tensor)
            least = np.fmin.reduce(measures)
            most = np.fmax.reduce(measures)
            extremes = Extremes(least, most, gauge.n_channels, bool(tensor.scale), len(block))
            include(self.found, {(node.name, reading): extremes})
        return {}
