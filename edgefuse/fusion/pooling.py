"""The ways of pooling evidence that are not a plain sum.

Each takes and returns what the signals add to the log-odds, (..., signals, classes), so that
contributions stay readable. `present` is (..., signals), and a missing signal adds 0 throughout.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from edgefuse.fusion.arrays import row_sums
from edgefuse.fusion.softmax import log_sum_exp, softmax

_TINY = np.float32(1e-30)


@dataclass(eq=False)
class Subset:
    """Signals that know only some of the classes, and so must leave the others' share alone.

    Attributes
    ----------
    signals : their indexes
    classes : int (known,), the classes that they know
    """

    signals: tuple[int, ...]
    classes: np.ndarray


class Confinement:
    """Shifts a subset's evidence so that its known classes keep their total probability."""

    def __init__(self, subset: Subset, signals: tuple[int, ...], log_prior: np.ndarray) -> None:
        self._classes, self._prior = subset.classes, log_prior[subset.classes]
        self._members = np.isin(signals, subset.signals).astype(np.float32)
        self._kept = np.ones((len(signals), len(log_prior)), np.float32) - self._members[:, None]
        self._kept[:, subset.classes] = 1
        self._prior_total = log_sum_exp(self._prior)

    def apply(self, evidence: np.ndarray, present: np.ndarray, alone: bool) -> np.ndarray:
        """With `alone`, each signal is shifted as if it were the only one."""
        within, speaking = evidence[..., self._classes], present * self._members
        if not alone:
            within = (within * self._members[:, None]).sum(axis=-2, keepdims=True)
            speaking = speaking / np.maximum(row_sums(speaking), 1)
        excess = log_sum_exp(within + self._prior) - self._prior_total
        return (evidence - excess * speaking[..., None]) * self._kept


def trust_cues(alone: np.ndarray, present: np.ndarray, log_prior: np.ndarray) -> list[np.ndarray]:
    """Return three cues (..., signals): 1, how unsure each signal is, and how far others agree.

    `alone` is each signal's evidence when it is the only one. Unsureness is entropy, scaled to run
    from 0 to 1. Agreement is the chance that another signal names the same class. All three are 0
    for a signal without company, so that it keeps its own calibration.
    """
    present = present.astype(np.float32)
    own, n_others = softmax(alone + log_prior), row_sums(present) - 1
    entropy = (own * np.log(own)).sum(axis=-1) / -np.float32(np.log(len(log_prior)))
    own = own * present[..., None]
    agreement = (own * (own.sum(axis=-2, keepdims=True) - own)).sum(axis=-1)
    company = (n_others > 0) * np.ones(present.shape[-1], np.float32)
    return [company, company * entropy, company * agreement / np.maximum(n_others, 1)]


def trust_factors(cues: list[np.ndarray] | np.ndarray, slopes: np.ndarray) -> np.ndarray:
    """Return each signal's multiplier (..., signals), from its cues and slopes (3, signals)."""
    return np.exp(cues[0] * slopes[0] + cues[1] * slopes[1] + cues[2] * slopes[2])


class LinearPool:
    """The linear opinion pool (Stone 1961): a quality-weighted mean of the signals' probabilities.

    A mean grows less sure as signals join it, so its evidence is multiplied by a number that runs
    from `sharpness[0]` for one signal to `sharpness[1]` for many.
    """

    def __init__(self, quality: np.ndarray, log_prior: np.ndarray, sharpness: np.ndarray) -> None:
        weights = quality / np.maximum(row_sums(quality), _TINY)
        lone = row_sums(weights * weights)[..., None]
        self._weights, self._log_prior = weights[..., None], log_prior
        self._gain = self._weights * (sharpness[0] * lone + sharpness[1] * (1 - lone))
        self._prior = np.maximum(softmax(log_prior), _TINY)

    def apply(self, alone: np.ndarray) -> np.ndarray:
        """Return each signal's part in the pooled evidence."""
        ratios = softmax(alone + self._log_prior) / self._prior
        mean = np.maximum((self._weights * ratios).sum(axis=-2, keepdims=True), _TINY)
        # The parts `weights * (ratios - 1)` add up to `mean - 1`; this makes that `log(mean)`.
        is_level = (mean == 1).astype(np.float32)
        stretch = (np.log(mean) + is_level) / (mean - 1 + is_level)
        return (ratios - 1) * stretch * self._gain
