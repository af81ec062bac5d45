"""How often each class is true. A class with few positives leans on the rate of them all."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from edgefuse.fitting.rows import Rows

_STRENGTHS = 2.0 ** np.arange(1, 12)  # how many rows the other classes may count for


class Prior(NamedTuple):
    """Each class's log-odds (classes, 1), and for each cell those of the other folds' rows."""

    log_odds: np.ndarray
    out_of_fold: np.ndarray


class Rates:
    """Each class's negatives and positives, fold by fold, under the likeliest beta prior."""

    def __init__(self, rows: Rows) -> None:
        from scipy.special import betaln

        parts = ((rows.weights[own], rows.labels[own]) for own, _ in rows.splits)
        self._counts = np.array([[w @ (y == 0), w @ (y == 1)] for w, y in parts], float)
        whole = self._counts.sum(axis=0)  # (2, classes)
        pooled = (whole.sum(axis=1, keepdims=True) + 0.5) / (whole.sum() + 1)
        tried = (strength * pooled for strength in _STRENGTHS)
        self._extra = max(tried, key=lambda x: (betaln(*(whole + x)) - betaln(*x)).sum())
        self.n_cells, self.log_odds = float(whole.sum()), _log_odds(whole + self._extra)

    def prior(self, folds: np.ndarray, fold: np.ndarray) -> Prior:
        """Count the rows of `folds` (bool), for cells whose own is `fold` (classes, cells)."""
        counts = self._counts * folds[:, None, None]
        total = counts.sum(axis=0) + self._extra
        others = np.take_along_axis(_log_odds(total - counts).T, fold, 1)
        return Prior(_log_odds(total)[:, None], others)


def _log_odds(counts: np.ndarray) -> np.ndarray:
    return np.log(counts[..., 1, :] / counts[..., 0, :]).astype(np.float32)
