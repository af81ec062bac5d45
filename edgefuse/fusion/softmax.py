"""From log-odds to probabilities, under the cap."""

from __future__ import annotations

import functools

import numpy as np

# Log-odds this far under the top are raised to it, so that no probability is ever 0.
LOWEST_LOG_ODDS = -80.0
FEW_CLASSES = 48  # up to here rows are too short for numpy's loops, and matrices are cheap
_FEW_VALUES = 160
_SAFE_LOG_ODDS = 40.0  # within this of 0, exponentials and their ratios all fit float32


def empty_scores(n_rows: int, n_classes: int, *leading: int) -> np.ndarray:
    """Return a float32 buffer (*leading, rows, classes), class by class if those are few."""
    if n_classes > FEW_CLASSES:
        return np.empty((*leading, n_rows, n_classes), np.float32)
    return np.empty((*leading, n_classes, n_rows), np.float32).swapaxes(-1, -2)


def softmax(scores: np.ndarray) -> np.ndarray:
    """Return probabilities before the cap, for log-odds (..., classes)."""
    shares = _powers(scores)
    if shares.size <= _FEW_VALUES:  # a product and equal shapes cost a third of a sum's overhead
        shares /= shares.dot(_all_ones(shares.shape[-1]))
    else:
        shares /= shares.sum(axis=-1, keepdims=True)
    return shares


def top_classes(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's likeliest class and its probability, for log-odds (rows, classes)."""
    best = scores.argmax(axis=1)
    return best, softmax(scores)[np.arange(len(best)), best]


def capped_softmax(scores: np.ndarray, cap: float, out: np.ndarray | None = None) -> np.ndarray:
    """Return probabilities (rows, classes) whose top is at most `cap`, which is 0.5 or more.

    The excess is spread over the other classes in proportion.
    """
    shares, ones = _powers(scores), np.ones(scores.shape[1], scores.dtype)
    out, total = shares if out is None else out, shares @ ones
    if scores.shape[1] <= FEW_CLASSES:
        return _capped(shares, total, cap, out)
    # Long rows are cheap to pick out, so only those that may pass the cap are worked on.
    np.multiply(shares, (1 / total)[:, None], out=out)
    if out.max(initial=0) > at_most(cap):
        sure = np.flatnonzero(np.einsum("rk,rk->r", out, out) > 0.999 * cap**2)
        some = out[sure]
        out[sure] = _capped(some, some @ ones, cap, some)
    return out


def _powers(scores: np.ndarray) -> np.ndarray:
    """Return exponentials in the right proportion along the last axis, none 0 or infinite."""
    flat = scores.ravel("K")
    if not len(flat) or (
        flat.item(flat.argmin()) > -_SAFE_LOG_ODDS and flat.item(flat.argmax()) < _SAFE_LOG_ODDS
    ):
        return np.exp(scores)
    shares = scores - scores.max(axis=-1, keepdims=True)
    return np.exp(shares.clip(LOWEST_LOG_ODDS, 0, out=shares), out=shares)


@functools.lru_cache(8)
def _all_ones(size: int) -> np.ndarray:
    return np.ones((size, size), np.float32)


def _capped(shares: np.ndarray, total: np.ndarray, cap: float, out: np.ndarray) -> np.ndarray:
    # Only a class with over half can pass the cap. Summing the rest apart keeps their precision.
    rest = np.multiply(shares, shares <= 0.5 * total[:, None]) @ np.ones_like(
        total, shape=shares.shape[1]
    )
    shares *= np.maximum(1 / total, (1 - cap) / rest)[:, None]
    return shares.clip(0, at_most(cap), out=out)  # several times faster than `minimum`


@functools.lru_cache(16)
def at_most(value: float) -> np.float32:
    """Return the largest float32 that is not above `value`."""
    nearest = np.float32(value)
    return nearest if float(nearest) <= value else np.nextafter(nearest, np.float32(-np.inf))
