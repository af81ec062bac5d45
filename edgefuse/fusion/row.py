"""The kernel for a single row, where each numpy call costs more than the arithmetic in it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from math import exp, inf, log, nan
from typing import Any

import numpy as np

from edgefuse.fusion.fuser import Fuser
from edgefuse.fusion.maps import SignalMap
from edgefuse.fusion.outputs import Outputs
from edgefuse.fusion.softmax import FEW_CLASSES, LOWEST_LOG_ODDS

ONE = np.ones(1, np.float32)  # joined to the features, so that the bias is part of the product


class RowMap:
    """A fuser folded for one set of present signals.

    Attributes
    ----------
    signals : those present, ascending
    weigh : takes `concatenate((*outputs, ONE))` to log-odds, where all the signals are of one form
    """

    def __init__(self, fuser: Fuser, quality: np.ndarray) -> None:
        """`quality` is float32 (signals,), 0 for each missing one."""
        self.fuser, self.quality = fuser, quality
        self.signals: list[int] = np.flatnonzero(quality).tolist()
        self.weigh: Callable[[np.ndarray], np.ndarray] | None = None
        self.n_bytes = 0
        if not fuser.is_linear:
            return
        fold = fuser.fold(quality)
        by_form: dict[object, dict[int, np.ndarray]] = {}
        for s, weights in zip(fold.signals, fold.weights, strict=True):
            by_form.setdefault((fuser.maps[s].form, weights.ndim), {})[s] = weights
        self._bias = fold.bias
        self._groups = [
            (
                list(group),
                _weigher(
                    [fuser.maps[s] for s in group], list(group.values()), fold.bias * (i == 0)
                ),
            )
            for i, group in enumerate(by_form.values())
        ]
        self.n_bytes = 2 * sum(weights.nbytes for weights in fold.weights)
        if len(self._groups) == 1 and fuser.maps[self.signals[0]].width:
            self.weigh = self._groups[0][1]

    def scores(self, values: Sequence[Any]) -> np.ndarray:
        """Return log-odds (classes,). `values[s]` is an output (width,), or a category's key."""
        if not self.fuser.is_linear:
            return (
                self.fuser.evidence(self.as_outputs(values)).sum(axis=0)[0] + self.fuser.log_prior
            )
        scores = None
        for signals, weigh in self._groups:
            first = values[signals[0]]
            part = weigh(
                first
                if isinstance(first, str)
                else np.concatenate([*map(values.__getitem__, signals), ONE])
            )
            scores = part if scores is None else scores + part
        return self._bias if scores is None else scores

    def as_outputs(self, values: Sequence[Any]) -> Outputs:
        """Return the present signals' outputs as a table of one row."""
        pairs = zip(values, self.quality, strict=True)
        return Outputs(
            [np.asarray(x)[None] if q else None for x, q in pairs], 1, self.quality[None]
        )


def _weigher(
    maps: list[SignalMap], weights: list[np.ndarray], bias: np.ndarray
) -> Callable[[Any], np.ndarray]:
    """Return the fastest function from like signals' joined outputs, or a key, to log-odds."""
    first, n_signals = maps[0], len(maps)
    if first.is_identity and weights[0].ndim == 2:
        return np.vstack([*weights, bias]).T.dot
    stack = first.stacked_with(maps[1:]) if n_signals > 1 else first
    stacked, ones = np.vstack(weights), np.ones(n_signals, np.float32)

    def weigh(x: np.ndarray) -> np.ndarray:
        features = x if first.is_identity else stack.features(x)
        return (
            ones.dot(features * stacked) if weights[0].ndim == 1 else features.ravel().dot(stacked)
        ) + bias

    if not first.width:
        return lru_cache(min(256, 4096 // len(bias)))(lambda key: weigh(np.array([key])))
    return lambda joined: weigh(joined[:-1].reshape(n_signals, -1))


def top_class(scores: np.ndarray) -> tuple[int, float]:
    """Return the likeliest class and its probability before the cap; NaN if a score is."""
    if len(scores) > FEW_CLASSES:
        best = scores.argmax()
        top, lowest = scores.item(best), scores.item(scores.argmin())
        if not lowest > -inf:
            return 0, nan
        if lowest > -70 and top < 70:
            return int(best), exp(top) / float(np.exp(scores).dot(_ones(len(scores))))
        return int(best), 1 / float(np.exp((scores - top).clip(LOWEST_LOG_ODDS, 0)).sum())
    values = scores.tolist()
    top = max(values)
    if -100 < top < 100:  # nothing can overflow, so the top need not be subtracted
        return values.index(top), exp(top) / sum(map(exp, values))
    return values.index(top), 1 / sum([exp(value - top) for value in values])


def capped_row(scores: np.ndarray, best: int, share: float, cap: float) -> np.ndarray:
    """Return `capped_softmax` for one row, float64 (classes,), given its `top_class`."""
    shares = scores.astype(np.float64)
    shares -= shares.item(best) - log(share)
    if shares.item(shares.argmin()) < LOWEST_LOG_ODDS:
        shares.clip(LOWEST_LOG_ODDS, 0, out=shares)
    np.exp(shares, out=shares)
    if share > cap:
        shares[best] = 0
        shares *= (1 - cap) / shares.dot(_ones(len(shares)))
    shares[best] = min(share, cap)
    return shares


@lru_cache(8)
def _ones(size: int) -> np.ndarray:
    return np.ones(size, np.float32)
