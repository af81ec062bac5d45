"""The `history` signal: what the other signals said lately, fading towards the prior."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np

from edgefuse.fusion.parameters import Parameters

_FORGOTTEN_AFTER_HALF_LIVES = 10
_MOST_STREAMS = 10_000  # beyond this, the one that has been silent longest starts afresh
_NEGLIGIBLE = 1e-8  # as a weight or a probability


class History:
    """A running mean of probabilities for each stream, weighted by time and not by row count.

    It is told only what the other signals concluded without it, so its confidence cannot feed
    on itself, and deciding more often does not make it surer.
    """

    def __init__(self, fuser: Parameters, half_life_s: float, max_age_s: float | None) -> None:
        self._fuser = fuser
        self._prior = fuser.prior
        self._half_life_s = half_life_s
        self._max_age_s = max_age_s or _FORGOTTEN_AFTER_HALF_LIVES * half_life_s
        self._streams: dict[Hashable, tuple[float, np.ndarray]] = {}  # the last time, and the mean

    def follow(
        self, stream: Hashable, time_s: np.ndarray, now: np.ndarray, is_informed: np.ndarray
    ) -> np.ndarray:
        """Return the evidence (rows, classes) that a stream's next rows meet; NaN where none.

        Parameters
        ----------
        time_s : (rows,), all finite
        now : (rows, classes), the other signals' probabilities
        is_informed : bool (rows,), where any of those was present. Only these are remembered
        """
        last_s, last_mean = self._streams.pop(stream, (-np.inf, self._prior))
        told_s = np.concatenate(([last_s], time_s[is_informed]))
        n_told_before = is_informed.cumsum() - is_informed
        age_s = time_s - told_s[n_told_before]
        # A clock that went back starts afresh, like one that jumped far ahead.
        is_known = (age_s >= 0) & (age_s <= self._max_age_s)
        kept = 0.5 ** (np.where(is_known, age_s, np.inf)[:, None] / self._half_life_s)

        means = _running_means(last_mean, now[is_informed], kept[is_informed])
        self._streams[stream] = told_s[-1], means[-1].copy()
        if len(self._streams) > _MOST_STREAMS:
            del self._streams[next(iter(self._streams))]

        faded = kept * means[n_told_before] + (1 - kept) * self._prior
        odds = faded / np.maximum(1 - faded, _NEGLIGIBLE) if self._fuser.multi_label else faded
        evidence = np.log(odds, dtype=np.float32) - self._fuser.log_prior
        evidence[~is_known] = np.nan
        return evidence


def _running_means(first: np.ndarray, values: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """Return `first`, then `mean = kept * mean + (1 - kept) * value` after each of the rows.

    It is a prefix scan (Hillis and Steele 1986): each pass reaches twice as far back.
    """
    means = np.concatenate((first[None], (1 - kept) * values))
    carried = np.concatenate(([[0.0]], kept))
    reach = 1
    while reach < len(means) and carried.max() > _NEGLIGIBLE:
        means[reach:] += carried[reach:] * means[:-reach]
        carried[reach:] *= carried[:-reach]
        reach *= 2
    return means
