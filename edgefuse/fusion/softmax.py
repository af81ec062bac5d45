"""From log-odds to probabilities, under the cap."""

from __future__ import annotations

import functools
import math

import numpy as np

from edgefuse.fusion.arrays import FEW_CLASSES, FEW_VALUES, ones, row_sums

# Log-odds this far under the top are raised to it, so that no probability is ever 0.
LOWEST_LOG_ODDS = -80.0
_SHORT_ROW = 16  # up to here a Python loop over the classes is faster than numpy
_MODERATE_LOG_ODDS = 40.0  # within this of 0, exponentials and their ratios all fit float32


def softmax(scores: np.ndarray) -> np.ndarray:
    """Return probabilities before the cap, for log-odds (..., classes)."""
    powers = _powers(scores)
    if type(powers) is np.ndarray and powers.size <= FEW_VALUES and powers.ndim < 3:
        n_classes = powers.shape[-1]
        if n_classes <= FEW_CLASSES:  # equal shapes spare the division its broadcasting
            return powers / powers.dot(ones(n_classes, n_classes))
    powers /= row_sums(powers)
    return powers


def log_softmax(scores: np.ndarray) -> np.ndarray:
    """Return log-probabilities for log-odds (..., classes)."""
    return scores - log_sum_exp(scores)


def log_sum_exp(scores: np.ndarray) -> np.ndarray:
    """Return the log of the summed exponentials of (..., classes), as (..., 1)."""
    if _are_moderate(scores):
        return np.log(row_sums(np.exp(scores)))
    top = scores.max(axis=-1, keepdims=True)
    return top + np.log(row_sums(np.exp(scores - top)))


def capped_softmax(
    scores: np.ndarray, cap: float, out: np.ndarray | None = None, floor: float = 0.0
) -> np.ndarray:
    """Return probabilities (..., classes) whose top is at most `cap`, which is 0.5 or more.

    The excess is spread over the other classes in proportion. First, any under `floor` is raised.
    """
    is_one_row = type(scores) is np.ndarray and scores.ndim == 1 and out is None
    if is_one_row and scores.dtype == np.float64 and len(scores) <= _SHORT_ROW and cap < 1:
        return np.array(_capped_row(scores.tolist(), cap, floor))
    powers = _powers(scores)
    if floor:
        total = row_sums(powers)
        # The cap is about to raise the rest, whose order a higher floor would wipe out.
        least = floor * np.minimum(total, _rest(powers, total) / (1 - cap))
        powers = np.maximum(powers, least, out=powers)
    total, highest = row_sums(powers), at_most(cap) if powers.dtype == np.float32 else cap
    if type(powers) is np.ndarray and (powers.ndim == 1 or powers.shape[1] > FEW_CLASSES):
        # Long rows are cheap to pick out, so only those that may pass the cap are worked on.
        out = np.divide(powers, total, out=powers if out is None else out)
        if out.size and out.item(out.argmax()) > highest:
            sure = ... if out.ndim == 1 else out.max(axis=1) > highest
            out[sure] = _capped(out[sure], 1.0, cap).clip(0, highest)
        return out
    return _capped(powers, total, cap).clip(0, highest, out=out)  # faster than `minimum`


def sigmoid(scores: np.ndarray) -> np.ndarray:
    """Return each class's own probability before the cap, for its own log-odds."""
    return 1 / (1 + np.exp(-np.maximum(scores, LOWEST_LOG_ODDS)))


def capped_sigmoid(scores: np.ndarray, cap: float, out: np.ndarray | None = None) -> np.ndarray:
    """Return each class's own probability, no surer than `cap` either way."""
    highest = at_most(cap) if scores.dtype == np.float32 else cap
    return sigmoid(scores).clip(1 - highest, highest, out=out)


def top_classes(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's likeliest class and its probability, for log-odds (rows, classes)."""
    best = scores.argmax(axis=1)
    return best, softmax(scores)[np.arange(len(best)), best]


@functools.lru_cache(16)
def at_most(value: float) -> np.float32:
    """Return the largest float32 that is not above `value`."""
    nearest = np.float32(value)
    return nearest if float(nearest) <= value else np.nextafter(nearest, np.float32(-np.inf))


def _rest(powers: np.ndarray, total: np.ndarray | float) -> np.ndarray:
    # Only a class with over half can pass the cap. Summing the rest apart keeps their precision.
    return row_sums(powers * (powers <= 0.5 * total))


def _capped(powers: np.ndarray, total: np.ndarray | float, cap: float) -> np.ndarray:
    powers *= np.maximum(1 / total, (1 - cap) / _rest(powers, total))
    return powers


def _capped_row(scores: list[float], cap: float, floor: float) -> list[float]:
    """`capped_softmax` for one short row, on which numpy's calls cost more than the arithmetic."""
    top = max(scores)
    powers = [math.exp(x - top if x - top > LOWEST_LOG_ODDS else LOWEST_LOG_ODDS) for x in scores]
    rest = sum(sorted(powers)[:-1])  # the top is 1
    least = floor * min(1 + rest, rest / (1 - cap))
    if min(powers) < least:
        powers = [x if x > least else least for x in powers]
        rest = sum(sorted(powers)[:-1])
    if 1 / (1 + rest) <= cap:
        return [x / (1 + rest) for x in powers]
    return [cap if x == 1 else x * (1 - cap) / rest for x in powers]


def _powers(scores: np.ndarray) -> np.ndarray:
    """Return exponentials in the right proportion along the last axis, none 0 or infinite."""
    if _are_moderate(scores):
        return np.exp(scores)
    return np.exp((scores - scores.max(axis=-1, keepdims=True)).clip(LOWEST_LOG_ODDS, 0))


def _are_moderate(scores: np.ndarray) -> bool:
    if type(scores) is not np.ndarray or not scores.size:
        return False
    flat = scores.ravel("K")
    return (
        flat.item(flat.argmin()) > -_MODERATE_LOG_ODDS
        and flat.item(flat.argmax()) < _MODERATE_LOG_ODDS
    )
