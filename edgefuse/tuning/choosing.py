"""Which of the measured choices is best."""

from __future__ import annotations

import numpy as np
from scipy.stats import sem

from edgefuse.tuning.result import Choice

SAFE_SHARE = 0.9  # of the budget: the next measurement will differ a little from this one
_AS_GOOD = 1.005  # times the least loss, within which choices tie
_AS_SURE = 1.02  # likewise for log loss, which settles such a tie
_WORTH_KEEPING = 0.02  # of the loss


def cheapest(shares: dict[Choice, float]) -> Choice:
    """Take each choice's share of the budget. If none fits, return the nearest."""
    return min(_fitting(shares), key=lambda choice: choice.cost_ms)


def favourite(shares: dict[Choice, float]) -> Choice:
    """Like `cheapest`, for the lowest loss. The choices are scored, and cheapest first."""
    fitting = _fitting(shares)
    best = _lowest_loss(fitting)
    # Fusion seldom loses by one more signal, so one that fits goes only on evidence.
    while richer := [choice for choice in fitting if _may_improve(choice, best)]:
        best = _lowest_loss(richer)
    return best


def _fitting(shares: dict[Choice, float]) -> list[Choice]:
    """Return those with room to spare; else those that only just fit; else the nearest."""
    least = min(shares.values())
    limit = SAFE_SHARE if least <= SAFE_SHARE else max(least, 1)
    return [choice for choice, share in shares.items() if share <= limit]


def _lowest_loss(choices: list[Choice]) -> Choice:
    """Return the first of those that are about as good as any."""
    scored = {choice: choice.quality for choice in choices if choice.quality}
    least = min(quality.loss for quality in scored.values())
    left = {c: own.log_loss for c, own in scored.items() if own.loss <= _AS_GOOD * least}
    # Losses under costs or limits tie where the rule nearly always asks.
    return next(c for c, log_loss in left.items() if log_loss <= _AS_SURE * min(left.values()))


def _may_improve(richer: Choice, other: Choice) -> bool:
    """Whether it has more signals, and a real gain lies within one standard error of its own."""
    assert richer.quality and other.quality
    ours, theirs = richer.quality.by_fold, other.quality.by_fold
    has_more = not richer.early_exit and set(richer.signals) > set(other.signals)
    if not (has_more and 1 < len(ours) == len(theirs)):
        return False
    gains = np.subtract(theirs, ours)
    return bool(gains.mean() + sem(gains) > _WORTH_KEEPING * other.quality.loss)
