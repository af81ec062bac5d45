"""How often each class is true, with few positives shrunk towards the rate of all classes."""

from __future__ import annotations

import numpy as np

_STRENGTHS = 2.0 ** np.arange(1, 12)  # how many rows the other classes may count for


def label_counts(labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the weight of each class's negatives, then positives: (2, classes)."""
    return np.array([weights @ (labels == 0), weights @ (labels == 1)], float)


def cell_weights(
    labels: np.ndarray, weights: np.ndarray, log_odds: np.ndarray | None
) -> np.ndarray:
    """Return weights (rows, classes), 0 where unknown, under which each class has that prior."""
    factors = np.ones((2, labels.shape[1]))
    if log_odds is not None:
        counts, share = label_counts(labels, weights), 1 / (1 + np.exp(-log_odds))
        wanted = np.array([1 - share, share]) * counts.sum(axis=0)
        factors = np.where(counts.all(axis=0), wanted / np.maximum(counts, 1e-30), 1)
    return weights[:, None] * ((labels == 0) * factors[0] + (labels == 1) * factors[1])


def likeliest_pseudo_counts(counts: np.ndarray) -> np.ndarray:
    """Return what to add to `label_counts`, (2, 1): the beta prior that best explains them."""
    from scipy.special import betaln

    pooled = (counts.sum(axis=1, keepdims=True) + 0.5) / (counts.sum() + 1)

    def likelihood(extra: np.ndarray) -> float:
        return float((betaln(*(counts + extra)) - betaln(*extra)).sum())

    return max((strength * pooled for strength in _STRENGTHS), key=likelihood)


def log_odds_of(counts: np.ndarray) -> np.ndarray:
    """Return float32 (..., classes) for counts (..., 2, classes) that are above 0."""
    return np.log(counts[..., 1, :] / counts[..., 0, :]).astype(np.float32)
