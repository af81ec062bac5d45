"""Each signal's weight, and how far it falls when correlated signals are present."""

from __future__ import annotations

from typing import Protocol

import numpy as np

from edgefuse.fitting.loss import minimise

_GAIN_PENALTY = 1.0  # towards 1, which is the signal's own calibration
_OVERLAP_PENALTY = 0.2  # towards the mean overlap


class Loss(Protocol):
    """What is needed of `LogLoss`."""

    log_prior: np.ndarray

    def with_slopes(self, scores: np.ndarray) -> tuple[float, np.ndarray]: ...


def fit_overlap(
    evidence: np.ndarray,
    quality: np.ndarray,
    log_loss: Loss,
    is_fixed: np.ndarray,
    start: tuple[np.ndarray, np.ndarray] | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Fit the weights `quality[s] * gain[s] / (1 + overlap[s] @ quality)`.

    Parameters
    ----------
    evidence : float32 (signals, classes, rows), each signal's alone
    quality : float32 (signals, rows), 0 where it is missing or hidden
    is_fixed : bool (signals,), whose gain stays 1

    Returns gain (signals,) and overlap (signals, signals).
    """
    n = len(evidence)
    # A signal that never spoke overlaps with no other.
    pairs = ((1 - np.eye(n)) * evidence.any(axis=(1, 2))).astype(np.float32)
    log_prior = log_loss.log_prior[:, None]

    def loss(point: np.ndarray) -> tuple[float, np.ndarray]:
        gain, overlap = point[:n], point[n:].reshape(n, n) * pairs
        crowding = 1 / (1 + overlap @ quality)
        gates = quality * crowding
        scores = np.einsum("sr,skr->kr", gates * gain[:, None], evidence)
        scores += log_prior
        value, slopes = log_loss.with_slopes(scores)
        by_gate = np.einsum("kr,skr->sr", slopes, evidence) * gates
        apart = (overlap - overlap.sum() / max(pairs.sum(), 1)) * pairs
        value += 0.5 * float(
            _GAIN_PENALTY * (gain - 1) @ (gain - 1) + _OVERLAP_PENALTY * (apart**2).sum()
        )
        by_overlap = _OVERLAP_PENALTY * apart - gain[:, None] * ((by_gate * crowding) @ quality.T)
        return value, np.append(
            by_gate.sum(axis=1) + _GAIN_PENALTY * (gain - 1), by_overlap * pairs
        )

    least = np.append(is_fixed, np.zeros(n * n))
    most = np.append(np.where(is_fixed, 1, np.inf), np.where(pairs, np.inf, 0))
    point = minimise(loss, np.append(*(start or (np.ones(n), 0.3 * pairs))), (least, most), 1e-6)
    return point[:n], point[n:].reshape(n, n)
