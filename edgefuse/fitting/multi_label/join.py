"""The weights between calibrated signals, fitted as recorded and with signals hidden."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from edgefuse.fitting.dropout import SignalDropout
from edgefuse.fitting.loss import binary_losses
from edgefuse.fitting.mixed import MixedModel
from edgefuse.fitting.multi_label.calibrate import Calibration
from edgefuse.fitting.multi_label.cells import Cells
from edgefuse.fitting.overlap import fit_overlap
from edgefuse.fusion.softmax import sigmoid
from edgefuse.fusion.stack import Term

_MOST_COPIES = 300_000  # cells times signals, once they are repeated with signals hidden
_FEW_SIGNALS = 8  # with more, a class has no weight of its own for each
# Prior standard deviations, when all signals are refitted together.
_SHARED_LEEWAY = (0.3, 0.15)  # of each signal's offset and scale
_CLASS_SPREAD = np.array([0.1, 0.05, 0.05])  # of a class's offset, scale, and scale for one signal


class Joiner:
    """Turns each signal's calibration into its term. Each fit starts from the last."""

    def __init__(self, names: Sequence[str], quality: np.ndarray, is_fixed: np.ndarray) -> None:
        """`quality` is (signals, classes, cells); a signal that `is_fixed` keeps its own scale."""
        n_signals, n_classes, n_cells = quality.shape
        self._dropout = SignalDropout.of(n_cells, names, _MOST_COPIES // n_signals // n_classes)
        self._quality = quality[:, :, self._dropout.rows] * self._dropout.keep.T[:, None]
        self._is_fixed = is_fixed
        self._last: tuple[np.ndarray, np.ndarray] | None = None

    def terms(self, alone: Sequence[Calibration], cells: Cells, prior: np.ndarray) -> list[Term]:
        """`prior` holds log-odds (classes, 1)."""
        n, quality, (copied, _, share) = len(alone), self._quality, self._dropout
        cells = Cells(*(x[:, copied] for x in cells)).weighed(share)
        evidence = np.array([calibration.evidence[:, copied] for calibration in alone])
        gain, overlap = np.ones(n, np.float32), np.zeros((n, n), np.float32)
        if n > 1:
            loss = _BinaryLoss(cells, prior)
            flat = (evidence.reshape(n, 1, -1), quality.reshape(n, -1))
            gain, overlap = self._last = fit_overlap(*flat, loss, self._is_fixed, self._last)
        gates = quality * gain[:, None, None] / (1 + np.tensordot(overlap, quality, 1))
        base = prior + (gates * evidence).sum(axis=0)
        is_free = ~self._is_fixed & evidence.any(axis=(1, 2))
        gates[~is_free] = 0
        shift, stretch = _refit_together(cells, base, gates, gates * evidence) * is_free[:, None]
        terms = []
        for s, one in enumerate(alone):
            factor = gain[s] * (1 + stretch[s])
            scale, offset = factor * one.scale, factor * one.offset + gain[s] * shift[s]
            offset *= one.scale != 0
            terms.append(Term(scale.astype(np.float32), offset.astype(np.float32), overlap[s]))
        return terms


def _refit_together(
    cells: Cells, base: np.ndarray, gates: np.ndarray, gated: np.ndarray
) -> np.ndarray:
    """Return what to add to each signal's offset and to its scale, (2, signals, classes).

    `gates` and the `gated` evidence are (signals, classes, cells).
    """
    n = len(gates)
    n_own = n if 1 < n <= _FEW_SIGNALS else 0
    shared = np.stack((*gates, *gated), axis=-1)
    own = np.stack((gates.sum(axis=0), gated.sum(axis=0), *gated[:n_own]), axis=-1)
    leeway, families = np.repeat(_SHARED_LEEWAY, n), np.array([0, 1] + [2] * n_own)
    model = MixedModel(cells.labels, cells.weights, base, shared, own, np.zeros(2 * n), leeway)
    effects = model.fit(_CLASS_SPREAD[families], families)
    added = effects.shared.reshape(2, n, 1) + effects.own.T[:2, None]
    added[1, :n_own] += effects.own.T[2:]
    return added


class _BinaryLoss:
    """Log loss as `fit_overlap` takes it, with every cell as a row of its own."""

    log_prior: np.ndarray = np.zeros(1, np.float32)

    def __init__(self, cells: Cells, prior: np.ndarray) -> None:
        self._labels, self._weights = cells.labels.ravel(), cells.weights.ravel()
        self._base = np.broadcast_to(prior, cells.labels.shape).ravel()

    def with_slopes(self, scores: np.ndarray) -> tuple[float, np.ndarray]:
        scores += self._base
        loss = np.sum(self._weights * binary_losses(scores, self._labels), dtype=float)
        return float(loss), self._weights * (sigmoid(scores) - self._labels)
