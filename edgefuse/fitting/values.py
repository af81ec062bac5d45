"""A raw value's curves: how much likelier each of its levels makes each class."""

from __future__ import annotations

from functools import cache

import numpy as np

from edgefuse.fitting.categories import Counts, Smoothing
from edgefuse.fitting.face_value import UnfittedSignal
from edgefuse.fitting.mixed import MixedModel
from edgefuse.fitting.rows import Rows
from edgefuse.fusion.maps import SignalMap

_KNOTS = 48
_SWINGS = (0.1, 0.5, 1.5, 4.0, 10.0, 25.0)  # the prior's standard deviation, in log-odds
_LENGTHS = (0.6, 0.25, 0.1)  # over which a curve may turn, as a share of the knots
_OUTLYING = 0.01


def counts_of(signal: UnfittedSignal, rows: Rows) -> Counts:
    """Return the counts of a signal that says nothing until rows give it a meaning."""
    return (ValueCounts if signal.spec.traits.is_value else Counts)(signal, rows)


class ValueCounts(Counts):
    """Counts at a value's knots, smoothed by Gaussian process classification, class by class.

    A curve may rise and fall, so that too low and too high can both count.
    """

    def map(self, smoothing: Smoothing) -> SignalMap:
        return SignalMap(1, knots=self._knots, heights=self._table(self._all, smoothing))

    def _places(self, signal: UnfittedSignal) -> tuple[np.ndarray, int]:
        x, given = self._rows.outputs.values[signal.index], self._rows.outputs.present
        index, given = np.full(len(self._rows), -1), given[:, signal.index]
        self._knots, self._along = np.zeros(1, np.float32), np.zeros(1, np.intp)
        if x is not None and given.any():
            values = x[given, 0].astype(np.float64)
            knots = _knots(values, _balancing(self._rows.labels[given]))
            self._knots, self._along = np.unique(knots.astype(np.float32), return_index=True)
            index[given] = np.rint(np.interp(values, self._knots, np.arange(len(self._knots))))
        return index, len(self._knots)

    def _smoothings(self) -> list[Smoothing]:
        return [Smoothing(swing**-2, length) for swing in _SWINGS for length in _LENGTHS]

    def _table(self, counts: np.ndarray, smoothing: Smoothing) -> np.ndarray:
        counts, is_multi_label = counts.clip(0).T, counts.ndim > 2
        true, total = counts[:, 1] if is_multi_label else counts, counts.sum(axis=counts.ndim - 2)
        total = np.broadcast_to(total, true.shape)
        n_true, n_false = true.sum(axis=1, keepdims=True), (total - true).sum(axis=1, keepdims=True)
        prior = np.log((n_true + 0.5) / (n_false + 0.5))
        log_odds = np.broadcast_to(prior, true.shape).copy()
        if (shown := (np.minimum(n_true, n_false) > 1e-3)[:, 0]).any():
            basis = _basis(smoothing.blur)[self._along]
            inputs = np.broadcast_to(basis, (shown.sum(), *basis.shape))
            shares = true[shown] / np.maximum(total[shown], 1e-9)
            model = MixedModel(shares, total[shown], log_odds[shown], inputs[..., :0], inputs)
            spread = np.full(basis.shape[1], smoothing.shrinkage**-0.5)
            log_odds[shown] = model.scores(model.fit(spread))
        if is_multi_label:
            return (log_odds - prior).T.astype(np.float32)
        return (np.logaddexp(0, -prior) - np.logaddexp(0, -log_odds)).T.astype(np.float32)


def _balancing(labels: np.ndarray) -> np.ndarray:
    """Return weights (rows,) of which half is shared evenly between the classes."""
    if labels.ndim == 1:
        rarity = 1 / np.bincount(labels)[labels]
    else:
        rarity = (labels == 1) @ (1 / np.maximum((labels == 1).sum(axis=0), 1))
    return 1 / len(labels) + rarity / max(rarity.sum(), 1e-9)


def _knots(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return knots spaced half by rank and half by distance, so both crowds and gaps get some."""
    order = np.argsort(values)
    values, rank = values[order], np.cumsum(weights[order])
    low, high = np.interp(rank[-1] * np.array([_OUTLYING, 1 - _OUTLYING]), rank, values)
    along = rank / rank[-1] + ((values - low) / ((high - low) or 1)).clip(0, 1)
    return np.interp(np.linspace(along[0], along[-1], _KNOTS), along, values)


@cache
def _basis(length: float) -> np.ndarray:
    """Return (knots, n): the leading eigenfunctions of a squared-exponential kernel and a line."""
    along = np.linspace(-0.5, 0.5, _KNOTS)
    kernel = np.exp(-0.5 * ((along[:, None] - along) / length) ** 2) + 4 * np.outer(along, along)
    variances, shapes = np.linalg.eigh(kernel)
    kept = variances > 1e-4 * variances[-1]
    return shapes[:, kept] * np.sqrt(variances[kept])
