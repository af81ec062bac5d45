"""The cells that are fitted on. A cell is one class on one row."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from edgefuse.fitting.multi_label.prior import cell_weights
from edgefuse.fitting.rows import Rows

_LEAST_PER_CLASS = 16


class Cells(NamedTuple):
    """Arrays of shape (classes, cells). An unknown label is 0, with a weight of 0."""

    rows: np.ndarray
    labels: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(cls, rows: Rows, scores: Sequence[np.ndarray], most: int) -> Cells:
        """Return about `most` cells at most, by priority sampling (Duffield et al. 2007).

        It gives up the negatives that all of `scores` (rows, classes) find easy, and reweights.
        """
        labels = np.nan_to_num(rows.labels.T)
        weights = cell_weights(rows.labels, rows.weights, None).T.astype(np.float32)
        n_kept = max(most // len(labels), _LEAST_PER_CLASS)
        if len(rows) <= n_kept:
            return cls(np.tile(np.arange(len(rows)), (len(labels), 1)), labels, weights)
        importance = _importance(labels, weights, scores)
        priority = importance / (1 - np.random.default_rng(4).random(labels.shape, np.float32))
        order = np.argpartition(-priority, n_kept, axis=1)
        kept, cut = order[:, :n_kept], np.take_along_axis(priority, order[:, n_kept, None], 1)
        labels, weights, importance = (
            np.take_along_axis(x, kept, 1) for x in (labels, weights, importance)
        )
        stands_for = np.maximum(cut / np.maximum(importance, 1e-30), 1)
        # A sample knows less than the rows do; unscaled, its noise would pass for class effects.
        worth = (stands_for * importance**2).sum(dtype=float)
        worth /= ((stands_for * importance) ** 2).sum(dtype=float)
        return cls(kept, labels, weights * stands_for * np.float32(worth))

    def pick(self, x: np.ndarray) -> np.ndarray:
        """Return the cells' values from (rows, classes), or from (rows,) for all classes alike."""
        return x[self.rows] if x.ndim == 1 else np.take_along_axis(x.T, self.rows, 1)

    def weighed(self, factor: np.ndarray) -> Cells:
        return self._replace(weights=(self.weights * factor).astype(np.float32))


def _importance(
    labels: np.ndarray, weights: np.ndarray, scores: Sequence[np.ndarray]
) -> np.ndarray:
    """Give half to the positives, and half to the negatives by how like positives they look."""
    hardness = np.ones(labels.shape, np.float32)
    for x in scores:
        standard = np.nan_to_num((x.T - np.nanmean(x)) / (np.nanstd(x) or 1))
        direction = np.sign(np.vdot(standard, labels * weights)) or 1
        np.maximum(hardness, np.exp(np.minimum(1.5 * direction * standard, 5)), out=hardness)
    positive, negative = weights * labels, weights * (1 - labels) * hardness
    return positive / max(positive.mean(), 1e-9) + negative / max(negative.mean(), 1e-9)
