"""The one screen: what makes a reading, or a signal's output, unusable."""

from __future__ import annotations

import functools
from math import inf
from typing import NamedTuple

import numpy as np

from edgefuse.fusion import reasons
from edgefuse.fusion.arrays import FEW_VALUES, row_sums

# Weighing a larger value could overflow float32. Its square does, which one product can show.
LARGEST = np.float32(1e20)
# A quantised softmax can sum to somewhat over 1; independent sigmoids go well past this.
MOST_PROBABILITY_SUM = 1.25
_MOST_PROBABILITY = np.float32(1.01)  # one step of a quantised sigmoid may pass 1

Faults = dict[str, np.ndarray]  # {reason: bool (...,)}; the first that holds is a row's reason


class Screen(NamedTuple):
    """Checks on numbers (..., width). They are made in float32, whatever type they came in."""

    range: tuple[float, ...] | None = None
    missing_value: float | None = None
    is_output: bool = False  # it is about to be weighed, so all of it must be finite
    is_softmax: bool = False
    is_sigmoid: bool = False  # each column is a probability of its own

    @property
    def bounds(self) -> tuple[float, float]:
        """No single value between these two is refused for its size."""
        low, high = self.range or (-inf, inf)
        if self.is_output:
            low, high = max(low, 0 if self.is_softmax else -1e19), min(high, 1e19)
        return (max(low, 0), min(high, 1)) if self.is_sigmoid else (low, high)

    def faults(self, x: np.ndarray) -> Faults:
        """Return the rows that each check refuses."""
        with np.errstate(all="ignore"):
            x = x.astype(np.float32, copy=False)
            faults = {reasons.ABSENT: np.isnan(x).all(axis=-1)}
            if self.missing_value is not None:
                faults[reasons.ABSENT] |= (x == np.float32(self.missing_value)).all(axis=-1)
            if self.range is not None:
                low, high = np.array(self.range, np.float32)
                faults[reasons.OUT_OF_RANGE] = ((x < low) | (x > high)).any(axis=-1)
            return faults | self.output_faults(x)

    def output_faults(self, x: np.ndarray) -> Faults:
        """Return those of the faults that hold for any signal of this kind."""
        faults = {}
        if self.is_output:
            faults[reasons.NOT_FINITE] = ~(np.abs(x) < LARGEST).all(axis=-1)
        if self.is_softmax:
            too_much = row_sums(x)[..., 0] > MOST_PROBABILITY_SUM
            faults[reasons.NOT_PROBABILITIES] = too_much | (x < 0).any(axis=-1)
        if self.is_sigmoid:
            faults[reasons.NOT_PROBABILITIES] = ((x < 0) | (x > _MOST_PROBABILITY)).any(axis=-1)
        return faults

    def is_clear(self, x: np.ndarray) -> bool:
        """Say quickly that no row has a fault. False only means that `faults` must be asked."""
        if type(x) is not np.ndarray or not x.size:
            return not x.size
        flat = x.ravel("K")
        least, most = flat.item(flat.argmin()), flat.item(flat.argmax())  # NaN, if any is
        low, high = self.bounds
        if not low <= least <= most <= high:
            return False
        if self.missing_value is not None:
            margin = 1e-6 * abs(self.missing_value) + 1e-37  # what float32 may round away
            if least - margin <= self.missing_value <= most + margin:
                return False
        if self.is_softmax:
            sums = row_sums(x).ravel("K")
            return sums.item(sums.argmax()) <= MOST_PROBABILITY_SUM
        return True

    def reason(self, x: np.ndarray) -> str | None:
        """Return why one row, of any shape, cannot be used; None if it can."""
        if self.is_clear(x):
            return None
        if x.size <= FEW_VALUES:  # a sensor that is down tends to send the same thing again
            return _known_reason(self, x.tobytes(), x.dtype)
        return _reason(self, x)


def any_fault(faults: Faults) -> np.ndarray:
    """Return bool (...,): the rows that have one. There must be at least one check."""
    return functools.reduce(np.logical_or, faults.values())


def not_probabilities(x: np.ndarray, multi_label: bool) -> np.ndarray:
    """Mark the rows of `x` (rows, classes) that cannot be a softmax, or else sigmoids."""
    screen = Screen(is_softmax=not multi_label, is_sigmoid=multi_label)
    return screen.faults(x)[reasons.NOT_PROBABILITIES]


def _reason(screen: Screen, x: np.ndarray) -> str | None:
    return next((reason for reason, found in screen.faults(x.ravel()).items() if found), None)


@functools.lru_cache(256)
def _known_reason(screen: Screen, content: bytes, dtype: np.dtype) -> str | None:
    return _reason(screen, np.frombuffer(content, dtype))
