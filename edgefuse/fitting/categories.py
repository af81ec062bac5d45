"""A category's table: how much likelier each of its values is under each class."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from edgefuse.fitting.face_value import UnfittedSignal
from edgefuse.fitting.loss import row_losses
from edgefuse.fitting.rows import Rows
from edgefuse.fusion.maps import SignalMap, cycle_positions

_CYCLE_POINTS = 48
_MOST_CELLS = 4_000_000  # past this the rarest values are left out, and so count as unseen
_SHRINKAGES = (1000.0, 200.0, 50.0, 15.0, 4.0, 1.0, 0.25, 0.06)
_BLURS = (0.01, 0.025, 0.05, 0.1)


@dataclass(frozen=True)
class Smoothing:
    shrinkage: float  # added to each count, and to what chance would give
    blur: float = 0.0  # a share of the cycle, if there is one


class Counts:
    """How often each value came with each class, fold by fold."""

    def __init__(self, signal: UnfittedSignal, rows: Rows) -> None:
        keys, period = rows.outputs.values[signal.index], signal.spec.period
        keys, n_classes = np.full(len(rows), "") if keys is None else keys, len(signal.knows)
        self._period, self._rows, self._n_classes = period, rows, n_classes
        self.values: tuple[str, ...] = ()
        if period is None:
            names, index, counts = np.unique(keys, return_inverse=True, return_counts=True)
            common = np.sort(np.argsort(-counts, kind="stable")[: _MOST_CELLS // n_classes])
            common = common[names[common] != ""]
            self.values, place = tuple(names[common].tolist()), np.full(len(names), -1)
            place[common] = np.arange(len(common))
            self._index, self._n_values = place[index], len(common)
        else:
            points = np.rint(cycle_positions(keys, period) * _CYCLE_POINTS) % _CYCLE_POINTS
            self._index, self._n_values = np.nan_to_num(points, nan=-1).astype(int), _CYCLE_POINTS
        self._given = self._index >= 0
        self._all = self._count(self._given)

    def map(self, smoothing: Smoothing) -> SignalMap:
        table = self._table(self._all, smoothing)
        return SignalMap(0, values=self.values, table=table, period=self._period)

    def held_out(self, smoothing: Smoothing) -> np.ndarray:
        """Return each row's evidence (rows, classes) from the other folds; NaN without a value.

        A table would otherwise be weighed on the very rows that it has memorised.
        """
        evidence = np.full((len(self._index), self._n_classes), np.nan, np.float32)
        for fold, _ in self._rows.splits:
            own = fold[self._given[fold]]
            evidence[own] = self._table(self._all - self._count(own), smoothing)[self._index[own]]
        return evidence

    def choose(self, log_prior: np.ndarray) -> Smoothing:
        """Return the heaviest smoothing whose held-out loss is as good as any."""
        labels, weights = self._rows.labels[self._given], self._rows.weights[self._given]

        def loss(smoothing: Smoothing) -> float:
            return row_losses(self.held_out(smoothing)[self._given] + log_prior, labels) @ weights

        blurs = (0.0,) if self._period is None else _BLURS
        tried = [Smoothing(shrinkage, blur) for shrinkage in _SHRINKAGES for blur in blurs]
        losses = {one: loss(one) for one in tried}
        return next(one for one, found in losses.items() if found < min(losses.values()) + 0.5)

    def _count(self, rows: np.ndarray) -> np.ndarray:
        cells = self._index[rows] * self._n_classes + self._rows.labels[rows]
        counts = np.bincount(cells, self._rows.weights[rows], self._n_values * self._n_classes)
        return counts.reshape(self._n_values, self._n_classes)

    def _table(self, counts: np.ndarray, smoothing: Smoothing) -> np.ndarray:
        counts = np.maximum(counts, 0) + 1e-9
        if smoothing.blur:
            steps = np.arange(_CYCLE_POINTS) / _CYCLE_POINTS
            apart = (steps[:, None] - steps + 0.5) % 1 - 0.5
            kernel = np.exp(-0.5 * (apart / smoothing.blur) ** 2)
            counts = kernel / kernel.sum(axis=0) @ counts
        # Observed against expected, so that a class or a value with few rows says little.
        expected = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / max(counts.sum(), 1e-9)
        extra = smoothing.shrinkage
        return np.log((counts + extra) / (expected + extra)).astype(np.float32)
