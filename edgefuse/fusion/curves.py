"""Piecewise-linear curves, followed as sums of ramps: with so few knots that beats searching."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np


class Curves:
    """Bends like signals side by side, (..., signals, columns), each by a curve of its own."""

    def __init__(self, curves: Sequence[np.ndarray], width: int) -> None:
        """Each curve is (2, knots), and serves all `width` columns of its signal."""
        n_ramps = max(max(curve.shape[1] for curve in curves) - 1, 1)
        ramps = np.zeros((4, len(curves), n_ramps), np.float32)
        for s, curve in enumerate(curves):
            span, rise = np.diff(curve.astype(np.float64))
            ramps[:3, s, : len(span)] = curve[0, :-1], span, (rise / span).clip(-1e30, 1e30)
        self._first = ramps[:3, 0].T
        # Each is flat, and as long as the ramps, since on one row broadcasting costs the most.
        self._starts, self._spans, self._slopes, self._zeros = ramps.repeat(width, 1).reshape(4, -1)
        self._columns = np.arange(len(curves) * width).repeat(n_ramps)
        self._lowest = np.array([curve[1, :1] for curve in curves], np.float32).repeat(width, 1)
        self._ones = np.ones(n_ramps, np.float32)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        if x.ndim == 2 or type(x) is not np.ndarray:
            risen = self.ramps(x.reshape((*x.shape[:-2], -1))) * self._slopes
            return risen.reshape((*x.shape, -1)).dot(self._ones) + self._lowest
        # The same for a block, which has one curve: with the longest axis innermost.
        bent = np.full_like(x, self._lowest.item(0), np.float32)
        for start, span, slope in self._first:
            risen = np.subtract(x, start, dtype=np.float32)
            bent += np.multiply(risen.clip(0, span, out=risen), slope, out=risen)
        return bent

    def ramps(self, x: np.ndarray) -> np.ndarray:
        """Return how far each of (..., all columns) has climbed each of its ramps, all flat."""
        risen = np.maximum(x.take(self._columns, -1) - self._starts, self._zeros)
        return np.minimum(risen, self._spans)

    def on_ramps(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Turn weights (all columns, classes) on its output into some on `ramps`, and a bias."""
        return weights[self._columns] * self._slopes[:, None], self._lowest.ravel() @ weights


def value_curves(knots: np.ndarray, heights: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Follow one value along a curve for each feature, as a sum of ramps."""
    starts, lowest = knots.astype(np.float32), heights[0].astype(np.float32)
    # A last ramp that does not rise, so that a single knot needs no case of its own.
    spans = np.append(np.diff(starts), np.float32(1))
    rises = np.diff(heights, axis=0, append=heights[-1:]).astype(np.float32)
    zeros = np.zeros_like(spans)
    return lambda x: (np.minimum(np.maximum(x - starts, zeros), spans) / spans) @ rises + lowest
