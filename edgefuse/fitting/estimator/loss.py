"""The log loss that every fit minimises, and the sample of rows that it is taken on.

Arrays here are class by class, (classes, n), which makes sums over the classes fast. One label is
one head, a softmax over the classes. With several labels each class is a head of its own, a
sigmoid, and has its own sample of the rows.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from edgefuse.fitting.rows import Rows

_LOWEST_LOG_ODDS = np.float32(-40)  # lower still, and products become slow denormals
_MOST_CELLS = 150_000  # a cell is one class on one row
_FEWEST_CELLS_PER_CLASS = 16
_ROWS_WITH_DROPOUT = 6000  # few rows are repeated, each time hiding other signals, up to this many
_MOST_REPEATS = 8


@dataclass
class LogLoss:
    """Weighted log loss against smoothed labels.

    Attributes
    ----------
    targets : float32 (classes, n), the probability that each class should get
    weights : float32 (heads, n)
    rows : int (heads, n), the row that each entry is from
    smoothing : the highest target of a class that is not true
    """

    targets: np.ndarray
    weights: np.ndarray
    rows: np.ndarray
    multi_label: bool
    smoothing: float = 0.0

    @classmethod
    def of(cls, rows: Rows, log_prior: np.ndarray, scores: np.ndarray) -> LogLoss:
        """Return the loss on labelled rows.

        Labels are smoothed (Platt 1999), which keeps a fit modest when a few rows are all right.
        `scores` (rows, classes) are any that rank the rows; several labels are sampled by them.
        """
        is_true = rows.is_true(len(log_prior)).T.astype(np.float32, order="C")
        weights = rows.weights[None].astype(np.float32)
        index = np.arange(len(rows))[None]
        if not rows.multi_label:
            smoothing = 1 / (float(weights.sum()) + 2)
            targets = (1 - smoothing) * is_true + smoothing * np.exp(log_prior)[:, None]
            return cls(targets, weights, index, False, smoothing)

        weights = weights * (rows.labels.T >= 0)
        n_kept = max(_MOST_CELLS // len(is_true), _FEWEST_CELLS_PER_CLASS)
        if len(rows) > n_kept:
            index, weights = _sample_cells(is_true, weights, scores.T, n_kept)
            is_true = np.take_along_axis(is_true, index, 1)
        # Only the minority label is smoothed, by 2 cells in all: the majority would bias the slope.
        totals = np.bincount(is_true.astype(int).ravel(), weights.ravel(), 2)
        minority = int(totals.argmin())
        smoothing = 2 / max(float(totals.min()), 40)
        targets = np.where(is_true == minority, np.float32(abs(minority - smoothing)), is_true)
        return cls(targets, weights, np.broadcast_to(index, targets.shape), True, smoothing)

    @property
    def seen(self) -> np.ndarray:
        """Bool (classes,): those that are true on some row."""
        return (self.targets * (self.weights > 0)).max(axis=1) > self.smoothing

    def pick(self, x: np.ndarray) -> np.ndarray:
        """Return the entries of (..., rows, columns) that are in the sample, (..., columns, n)."""
        return np.ascontiguousarray(x[..., self.rows, np.arange(x.shape[-1])[:, None]])

    def weighted(self, factor: np.ndarray) -> LogLoss:
        return replace(self, weights=self.weights * factor)

    def at(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return weighted losses (heads, n) and probabilities, for log-odds (classes, n)."""
        if self.multi_label:
            powers = np.exp(scores.clip(_LOWEST_LOG_ODDS, -_LOWEST_LOG_ODDS))
            totals = 1 + powers
            losses = np.maximum(np.log(totals), scores) - self.targets * scores
        else:
            scores = scores - scores.max(axis=0)
            powers = np.exp(np.maximum(scores, _LOWEST_LOG_ODDS))
            totals = powers.sum(axis=0)
            losses = np.log(totals) - np.einsum("kn,kn->n", self.targets, scores)
        return self.weights * losses, powers / totals

    def with_gradient(self, scores: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the total loss, and its gradient by the log-odds (classes, n)."""
        losses, probabilities = self.at(scores)
        return float(losses.sum(dtype=float)), (probabilities - self.targets) * self.weights

    def by_row(self, scores: np.ndarray, rows: Rows) -> np.ndarray:
        """Return each row's loss (rows,), with no weight or smoothing. It was made of `rows`."""
        losses = replace(self, targets=self.targets.round()).at(scores)[0]
        return np.bincount(self.rows.ravel(), losses.ravel(), len(rows)) / rows.weights

    def with_dropout(self, names: Sequence[str], most: int) -> tuple[LogLoss, np.ndarray]:
        """Modality dropout (Neverova et al. 2016): each row as recorded, then with signals hidden.

        Returns the loss on about `most` copies at most, and bool (signals, n) for the signals that
        each copy keeps. A row's copies with hidden signals share half of its weight.
        """
        n_rows = self.rows.shape[1]
        n_repeats = np.clip(min(most - n_rows, _ROWS_WITH_DROPOUT) // n_rows, 1, _MOST_REPEATS)
        n_repeats *= len(names) > 1
        rng = np.random.default_rng(2)
        # Drawn by name, so that the order of the signals in the config does not matter.
        draws = rng.random((n_rows * n_repeats, len(names)))[:, np.argsort(np.argsort(names))]
        rate = np.maximum(rng.uniform(0.1, 0.9, len(draws)), draws.min(axis=1))
        keep = np.hstack((np.ones((len(names), n_rows), bool), rate >= draws.T))
        shares = np.r_[max(n_repeats, 1), np.ones(n_repeats)].astype(np.float32)
        copies = replace(
            self,
            targets=np.tile(self.targets, len(shares)),
            weights=np.kron(shares / shares.sum(), self.weights),
            rows=np.tile(self.rows, len(shares)),
        )
        return copies, keep

    def copies(self, rows: Rows, keep: np.ndarray) -> Rows:
        """Return the copies that `with_dropout` made of rows with one label."""
        copies = rows.take(self.rows[0])
        return replace(copies, outputs=copies.outputs.only(keep.T))


def _importance(is_true: np.ndarray, weights: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Give half of each class to its positives, and half to the negatives that score like them.

    It is by class, or one that is often true would keep no negative, and seem true everywhere.
    """
    positive = weights * is_true
    standardised = (scores - scores.mean()) / (scores.std() or 1)
    direction = np.sign(np.vdot(standardised, positive))
    negative = (weights - positive) * np.exp((1.5 * direction * standardised).clip(0, 5))
    sides = np.array([positive, negative])
    return (sides / sides.sum(axis=2, keepdims=True).clip(1e-30)).sum(axis=0)


def _sample_cells(
    is_true: np.ndarray, weights: np.ndarray, scores: np.ndarray, n_kept: int
) -> tuple[np.ndarray, np.ndarray]:
    """Keep some rows for each class, by priority sampling (Duffield et al. 2007).

    All arrays are (classes, rows). Returns row indexes and weights, (classes, kept).
    """
    importance = _importance(is_true, weights, scores)
    priority = importance / (1 - np.random.default_rng(4).random(weights.shape, np.float32))
    order = np.argpartition(-priority, n_kept, axis=1)
    kept = order[:, :n_kept].copy()  # a view would keep all of `order` in memory
    cut = np.take_along_axis(priority, order[:, n_kept, None], 1)
    importance = np.take_along_axis(importance, kept, 1)
    stands_for = np.maximum(cut / np.maximum(importance, 1e-30), 1)
    # A sample knows less than the rows do; unscaled, its noise would pass for class effects.
    efficiency = np.sum(stands_for * importance**2) / np.sum((stands_for * importance) ** 2)
    return kept, np.take_along_axis(weights, kept, 1) * stands_for * efficiency
