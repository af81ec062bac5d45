"""Cross-validated predictions, for judging a fit on the rows that made it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from edgefuse.fitting.rows import Rows, random_sample
from edgefuse.fusion.fuser import Fuser
from edgefuse.fusion.outputs import Outputs
from edgefuse.fusion.softmax import empty_scores


@dataclass
class HeldOut:
    """Rows, each with a fuser that did not see it.

    Attributes
    ----------
    index : int (rows,), each row's place among the fit rows
    fold : int (rows,), into `fusers`
    """

    rows: Rows
    index: np.ndarray
    fold: np.ndarray
    fusers: Sequence[Fuser]

    @classmethod
    def of(cls, rows: Rows, folds: Sequence[np.ndarray], fusers: Sequence[Fuser]) -> HeldOut:
        """`folds` holds the row indexes that each fuser went without."""
        fold = np.full(len(rows), -1)
        for i, own in enumerate(folds):
            fold[own] = i
        return cls(rows, np.arange(len(rows)), fold, fusers).take(fold >= 0)

    def take(self, keep: np.ndarray) -> HeldOut:
        """Return the rows marked in bool `keep`."""
        if keep.all():
            return self
        rows = np.flatnonzero(keep)
        return HeldOut(self.rows.take(rows), self.index[rows], self.fold[rows], self.fusers)

    def at_most(self, n_rows: int) -> HeldOut:
        """Return a plain random sample of about this many."""
        return self.take(random_sample(len(self.fold), n_rows, seed=3))

    def scores(self, outputs: Outputs) -> tuple[np.ndarray, np.ndarray]:
        """Like `Fuser.scores`, for these rows' outputs with any signals hidden."""
        if len(self.fusers) == 1:
            return self.fusers[0].scores(outputs)
        scores = empty_scores(outputs.n_rows, self.fusers[0].n_classes)
        used = np.empty((outputs.n_rows, len(outputs.values)), bool)
        for i, fuser in enumerate(self.fusers):
            rows = np.flatnonzero(self.fold == i)
            scores[rows], used[rows] = fuser.scores(outputs.take(rows))
        return scores, used
