"""The loss that every fit minimises. Arrays here are class by class: (classes, rows)."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from edgefuse.fitting.rows import Rows
from edgefuse.fusion.arrays import FEW_CLASSES
from edgefuse.fusion.softmax import LOWEST_LOG_ODDS, log_sum_exp

_LOWEST = np.float32(LOWEST_LOG_ODDS / 2)  # lower still, and products become slow denormals


@dataclass
class LogLoss:
    """Weighted log loss, with label smoothing of 1/n towards the prior (Platt 1999).

    The smoothing keeps a fit modest when a few rows are all right.
    """

    labels: np.ndarray
    weights: np.ndarray
    log_prior: np.ndarray
    smoothing: float

    @classmethod
    def of(cls, labels: np.ndarray, weights: np.ndarray, log_prior: np.ndarray) -> LogLoss:
        return cls(labels, weights, log_prior, 1 / (float(weights.sum()) + 2))

    def take(self, rows: np.ndarray | slice, factor: np.ndarray | float = 1.0) -> LogLoss:
        return replace(self, labels=self.labels[rows], weights=self.weights[rows] * factor)

    @property
    def seen(self) -> np.ndarray:
        """Bool (classes,): those that have a row."""
        return np.bincount(self.labels, minlength=len(self.log_prior)) > 0

    def expected(self, x: np.ndarray) -> np.ndarray:
        """Return each row's value of `x` at its label, smoothing included, (rows,)."""
        at_label = x[self.labels, np.arange(len(self.labels))]
        return (1 - self.smoothing) * at_label + self.smoothing * (np.exp(self.log_prior) @ x)

    def exponentials(self, scores: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """Return the loss, `scores` overwritten by their exponentials, and those sums (rows,)."""
        scores -= scores.max(axis=0)
        wanted = self.expected(scores)
        np.exp(scores.clip(_LOWEST, 0, out=scores), out=scores)
        totals = np.ones(len(scores), np.float32) @ scores
        loss = np.sum(self.weights * (np.log(totals) - wanted), dtype=np.float64)
        return float(loss), scores, totals

    def with_slopes(self, scores: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the loss, and `scores` overwritten by its slope at each."""
        loss, slopes, totals = self.exponentials(scores)
        slopes /= totals
        slopes -= (self.smoothing * np.exp(self.log_prior))[:, None]
        slopes[self.labels, np.arange(len(totals))] -= 1 - self.smoothing
        slopes *= self.weights
        return loss, slopes


def by_class(x: np.ndarray) -> np.ndarray:
    """Turn (rows, classes) into (classes, rows), copying only where that speeds up sums."""
    return np.ascontiguousarray(x.T) if x.shape[1] <= FEW_CLASSES else x.T


def row_losses(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return each row's log loss for log-odds (rows, classes), summed if it has several labels."""
    if labels.ndim > 1:
        return np.nansum(binary_losses(scores, labels), axis=1)
    return log_sum_exp(scores)[:, 0] - scores[np.arange(len(labels)), labels]


def binary_losses(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the log loss of each of the log-odds, against labels from 0 to 1."""
    return np.log1p(np.exp(-np.abs(scores))) + np.maximum(scores, 0) - labels * scores


def clearly_better(
    new: np.ndarray, old: np.ndarray, rows: Rows, least_gain: float, errors: float = 2.0
) -> bool:
    """Whether held-out losses (rows,) fall by a factor `least_gain`, and by standard `errors`."""
    gains, cluster = (old - new) * rows.weights, rows.cluster
    if cluster is not None:
        gains = np.bincount(cluster, gains)[np.unique(cluster)]
    error = gains.std() * np.sqrt(len(gains))
    return bool(gains.sum() > max(least_gain * (old @ rows.weights), errors * error))


def minimise(
    loss: Callable[[np.ndarray], tuple[float, np.ndarray]],
    start: np.ndarray,
    bounds: Any = None,
    tolerance: float = 1e-5,
) -> np.ndarray:
    """Return where L-BFGS ends, for a function that gives the loss and its gradient."""
    from scipy.optimize import Bounds, minimize

    def in_float64(x: np.ndarray) -> tuple[float, np.ndarray]:
        value, slope = loss(x.astype(np.float32))
        return value, slope.astype(np.float64)

    options = {"maxiter": 200, "ftol": tolerance}
    limits = None if bounds is None else Bounds(*bounds)
    found = minimize(in_float64, start, jac=True, method="L-BFGS-B", bounds=limits, options=options)
    return found.x.astype(np.float32)
