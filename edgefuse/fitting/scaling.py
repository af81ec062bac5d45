"""Temperature scaling (Guo et al. 2017) and Platt scaling (Platt 1999), by Newton's method."""

from __future__ import annotations

import numpy as np

from edgefuse.fitting.loss import LogLoss

_BLOCK_VALUES = 50_000
_START_VALUES = 50_000  # a fit on this many starts the one on all rows
_OFFSET_PENALTY = 6.0


def fit_scaling(
    x: np.ndarray, log_loss: LogLoss, base: np.ndarray, bases: list[np.ndarray]
) -> tuple[float, np.ndarray, float]:
    """Fit the log-odds `base + scale * x + basis @ c`, with a unit normal prior on each c.

    Parameters
    ----------
    x : float32 (classes, rows)
    base : (classes,)
    bases : each (classes, n); together a basis for the bias, each column as long as is plausible

    Returns the scale, the bias `basis @ c`, and the loss.
    """
    n_classes, n_rows = x.shape
    basis = np.hstack([np.zeros((n_classes, 0)), *bases])
    stride = max(1, min(x.size // _START_VALUES, n_rows // 400))
    few = x[:, ::stride]
    spread = float((few - few.mean(axis=0)).std(dtype=np.float64))
    point = np.zeros(1 + basis.shape[1])
    if not spread > 1e-30:
        spread = 1.0
    penalty = np.append(1e-3 * spread**2, np.ones(basis.shape[1]))
    point[0] = 0.5 / spread
    problem = (base.astype(np.float32), basis.astype(np.float32), penalty)
    if stride > 1:
        point, _ = _descend(
            point, few, log_loss.take(slice(None, None, stride), stride), *problem, 1e-4
        )
    # Each step squares the error, so a large fit need not pay for one more pass to confirm it.
    point, loss = _descend(point, x, log_loss, *problem, 1e-3 if stride > 4 else 1e-7)
    return float(point[0]), (basis @ point[1:]).reshape(n_classes), loss


def class_basis(seen: np.ndarray) -> np.ndarray:
    """Return a basis that gives each class with rows a bias, and leaves the others typical."""
    size = 3.0 if len(seen) == 2 else _OFFSET_PENALTY**-0.5
    return size * centring(seen)[:, seen]


def centring(seen: np.ndarray) -> np.ndarray:
    """Return the matrix that centres the classes marked `seen` (classes,), and zeroes the rest."""
    return (np.diag(seen) - np.outer(seen, seen) / seen.sum()).astype(np.float32)


def _descend(
    point: np.ndarray,
    x: np.ndarray,
    log_loss: LogLoss,
    base: np.ndarray,
    basis: np.ndarray,
    penalty: np.ndarray,
    tolerance: float,
) -> tuple[np.ndarray, float]:
    lowest, step, gain = np.inf, np.zeros_like(point), 0.0
    for _ in range(60):
        loss, slope, curvature = _derivatives(point, x, log_loss, base, basis)
        loss += 0.5 * penalty @ point**2
        if not loss <= lowest + 1e-6 * abs(lowest):
            step /= 2
            point = point - step
            continue
        lowest, slope = loss, slope + penalty * point
        step = -np.linalg.solve(curvature + np.diag(penalty), slope)
        point, gain = point + step, -0.5 * slope @ step
        if gain < tolerance * loss:
            return point, lowest - gain
    return point - step, lowest


def _derivatives(
    point: np.ndarray, x: np.ndarray, log_loss: LogLoss, base: np.ndarray, basis: np.ndarray
) -> tuple[float, np.ndarray, np.ndarray]:
    offset = (base + basis @ point[1:]).astype(np.float32)[:, None]
    n_classes, n_rows = x.shape
    ones, step = np.ones(n_classes, np.float32), max(1, _BLOCK_VALUES // n_classes)
    loss, slope, curvature = 0.0, np.zeros(len(point)), np.zeros((len(point), len(point)))
    predicted = np.zeros(n_classes)
    for start in range(0, n_rows, step):
        block, part = x[:, start : start + step], log_loss.take(slice(start, start + step))
        scores = block * np.float32(point[0])
        scores += offset
        block_loss, powers, totals = part.exponentials(scores)
        loss += block_loss
        scaled, weighted = part.weights / totals, powers * block
        means = np.vstack((ones @ weighted, basis.T @ powers)) / totals
        predicted += powers @ scaled
        slope[0] += (means[0] - part.expected(block)) @ part.weights
        curvature[0, 0] += np.einsum("kr,kr->r", weighted, block) @ scaled
        curvature[0, 1:] += weighted @ scaled @ basis
        curvature -= (means * part.weights) @ means.T
    counts = np.bincount(log_loss.labels, log_loss.weights, n_classes)
    wanted = counts + log_loss.smoothing * (counts.sum() * np.exp(log_loss.log_prior) - counts)
    slope[1:] = (predicted - wanted) @ basis
    curvature[1:, 1:] += (basis.T * predicted) @ basis
    curvature[1:, 0] = curvature[0, 1:]
    curvature[0, 0] = abs(curvature[0, 0])  # rounding can take it below 0 when every row is sure
    return loss, slope, curvature
