"""A site's correction with several labels: a scale and offset for each class, shrunk together."""

from __future__ import annotations

import numpy as np

from edgefuse import metrics
from edgefuse.fitting.multi_label.cells import MOST_CELLS, Cells, fit_lines
from edgefuse.fitting.rows import Rows

_CLASS_SPREAD = (0.5, 0.1)  # of a class's own offset and scale
_LEAST_SCALE = 0.01


class LabelCorrection:
    """Stands where a single label's problem does. It learns its own shrinkage from the rows."""

    def __init__(self, rows: Rows, scores: np.ndarray, shift: np.ndarray, some: np.ndarray) -> None:
        """`scores` and `shift`, a fixed offset, are (rows, classes); `some` picks the rows."""
        self._cells = cells = Cells.of(rows.take(some), [scores[some]], MOST_CELLS).smoothed()
        self._scores, self._shift = cells.pick(scores[some]), cells.pick(shift[some])

    def solve(self, penalty: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the weights and offset for `Fuser.compose`, whatever the `penalty`."""
        scale, offset = fit_lines(self._cells, self._shift, self._scores, _CLASS_SPREAD)
        return np.maximum(scale, np.float32(_LEAST_SCALE)), offset


def losses_and_ece(probabilities: np.ndarray, rows: Rows) -> tuple[np.ndarray, float]:
    """Return each row's mean log loss (rows,), and the ECE of every yes or no that is known."""
    is_known, is_true = rows.labels >= 0, rows.labels == 1
    losses = -np.log(np.where(is_true, probabilities, 1 - probabilities), dtype=float) * is_known
    weights = np.broadcast_to(rows.weights[:, None], is_known.shape)[is_known]
    ece = metrics.ece(probabilities[is_known], is_true[is_known], weights)
    return losses.sum(axis=1) / is_known.sum(axis=1).mean(), ece
