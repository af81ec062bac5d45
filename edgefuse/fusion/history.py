"""The `history` signal: what the other signals said lately, fading towards the prior."""

from __future__ import annotations

import math

import numpy as np

from edgefuse.fusion.softmax import sigmoid

_FORGOTTEN_AFTER_HALF_LIVES = 10
_MOST_GROUPS = 10_000
_FADED = 1e-8


class History:
    """A running mean of probabilities for each group, weighted by time and not by row count.

    It is told only what the other signals concluded without it, so its confidence cannot feed
    on itself, and deciding more often does not make it surer.
    """

    def __init__(
        self,
        log_prior: np.ndarray,
        half_life_s: float,
        max_age_s: float | None,
        multi_label: bool = False,
    ) -> None:
        self._log_prior, self._multi_label = log_prior, multi_label
        self._prior = sigmoid(log_prior) if multi_label else np.exp(log_prior)
        self._half_life_s = half_life_s
        self._max_age_s = max_age_s or _FORGOTTEN_AFTER_HALF_LIVES * half_life_s
        self._groups: dict[object, tuple[float, np.ndarray]] = {}

    def step(self, group: object, time_s: float, now: np.ndarray | None) -> np.ndarray | None:
        """Return the past's evidence (classes,), None if there is none; then remember `now`.

        `now` is the other signals' probabilities (classes,), or None if they gave nothing.
        """
        if not math.isfinite(time_s):
            return None
        last_s, mean = self._groups.get(group, (-math.inf, self._prior))
        evidence, kept = None, 0.0
        # A clock that went back starts afresh, like one that jumped far ahead.
        if 0 <= time_s - last_s <= self._max_age_s:
            kept = 0.5 ** ((time_s - last_s) / self._half_life_s)
            evidence = self._evidence(kept, mean)
        if now is not None:
            self._groups.pop(group, None)
            self._groups[group] = (time_s, kept * mean + (1 - kept) * now)
            if len(self._groups) > _MOST_GROUPS:
                del self._groups[next(iter(self._groups))]
        return evidence

    def replay(
        self,
        probabilities: np.ndarray,
        informed: np.ndarray,
        time_s: np.ndarray,
        groups: np.ndarray | None,
    ) -> np.ndarray:
        """Return the evidence (rows, classes) that each row would have met; NaN where none.

        `informed` (rows,) marks the rows on which some other signal was present.
        """
        group = (
            np.zeros(len(time_s)) if groups is None else np.unique(groups, return_inverse=True)[1]
        )
        order = np.lexsort((time_s, group))
        order = order[np.isfinite(time_s[order])]
        told = informed[order]
        if not told.any():
            return np.full(probabilities.shape, np.nan, np.float32)
        last = np.cumsum(told) - told - 1  # which of the informed rows came before each row
        before = order[told][last]
        age_s = time_s[order] - time_s[before]
        is_known = (last >= 0) & (group[before] == group[order]) & (age_s <= self._max_age_s)
        half_lives = np.where(is_known, age_s, np.inf) / self._half_life_s
        kept = (0.5**half_lives).astype(np.float32)

        # The running mean by doubling: each pass reaches twice as far back, until all has faded.
        carried, reach = kept[told], 1
        mean = (1 - carried) * probabilities.T.take(order[told], axis=1)  # (classes, rows)
        while reach < len(carried) and carried.max() > _FADED:
            mean[:, reach:] += carried[reach:] * mean[:, :-reach]
            carried[reach:] *= carried[:-reach]
            reach *= 2
        evidence = self._evidence(kept[:, None], mean.take(last, axis=1).T).T
        evidence[:, ~is_known] = np.nan
        place = np.full(len(time_s), 0)  # the first in time has no past, like a row with no time
        place[order] = np.arange(len(order))
        return evidence.take(place, axis=1).T

    def _evidence(self, kept: np.ndarray | float, mean: np.ndarray) -> np.ndarray:
        faded = kept * mean + (1 - kept) * self._prior
        odds = faded / np.maximum(1 - faded, _FADED) if self._multi_label else faded
        return np.log(odds, dtype=np.float32) - self._log_prior
