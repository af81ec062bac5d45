"""How a signal's outputs are spread, compactly enough to bake, so that a shift needs no labels."""

from __future__ import annotations

import zlib

import numpy as np

from edgefuse.fusion.fuser import Fuser
from edgefuse.fusion.outputs import Outputs
from edgefuse.fusion.softmax import log_softmax

_LEVELS = 5
_WINNERS = 16
SPREAD_SIZE = 1 + (_LEVELS - 1) + _LEVELS + _WINNERS
CLEAR_EVIDENCE = 3.0  # the likelihood ratio from which the evidence clearly favours a class
# A row is outranked if over this share of the other classes' rows score as high for its class.
OUTRANKED_BY = 0.1


def spread_of(
    x: np.ndarray | None, present: np.ndarray, like: np.ndarray | None = None
) -> np.ndarray:
    """Return the missing rate, level edges, each level's share, and each winner's share.

    A row's winner is its top column, or its category; its level is the lead over the runner-up, or
    its only value. The edges are those of `like`, else the quintiles.
    """
    spread = np.zeros(SPREAD_SIZE, np.float32)
    spread[0] = 1 - present.mean()
    if x is None or not present.any():
        return spread
    x = x[present]
    if x.ndim == 1:
        winners = np.array([zlib.crc32(key.encode()) for key in x.tolist()])
        levels = np.zeros(len(x))
    else:
        winners, best = x.argmax(axis=1), np.partition(x, max(x.shape[1] - 2, 0), axis=1)[:, -2:]
        levels = best[:, -1] - best[:, 0] * (x.shape[1] > 1)
    _, edges, level_shares, winner_shares = _parts(spread)
    edges[:] = (
        np.quantile(levels, np.arange(1, _LEVELS) / _LEVELS) if like is None else _parts(like)[1]
    )
    level_shares[:] = np.bincount(np.searchsorted(edges, levels), minlength=_LEVELS) / len(x)
    winner_shares[:] = np.bincount(winners % _WINNERS, minlength=_WINNERS) / len(x)
    return spread


def shifts(before: np.ndarray, now: np.ndarray) -> tuple[float, float]:
    """Return the change in the missing rate, and the share of outputs that would have to move."""
    pairs = list(zip(_parts(before), _parts(now), strict=True))[2:]
    both_spoke = max(before[0], now[0]) < 1
    moved = max(float(np.abs(old - new).sum()) / 2 for old, new in pairs) if both_spoke else 0.0
    return float(now[0] - before[0]), moved


def odds_ratios(probabilities: np.ndarray, prior: np.ndarray) -> np.ndarray:
    """Return how many times the evidence has multiplied each class's prior odds."""
    return probabilities * (1 - prior) / np.maximum((1 - probabilities) * prior, 1e-30)


def own_scores(fuser: Fuser, outputs: Outputs, signal: int) -> tuple[np.ndarray, np.ndarray]:
    """Return one signal's scores (rows, classes), which rank the rows, and where it was used."""
    scores, used = fuser.scores(outputs.only(np.arange(len(fuser.maps)) == signal))
    scores = scores.astype(np.float64)
    return scores if fuser.multi_label else log_softmax(scores), used[:, signal]


def _parts(spread: np.ndarray) -> list[np.ndarray]:
    return np.split(spread, [1, _LEVELS, 2 * _LEVELS])
