"""What makes a reading, or a signal's output, unusable."""

from __future__ import annotations

import functools
from math import inf

import numpy as np

from edgefuse.fusion import reasons
from edgefuse.fusion.arrays import extremes

LARGEST = np.float32(1e20)  # weighing a larger value could overflow float32
# A quantised softmax can sum to somewhat over 1; independent sigmoids go well past this.
_MOST_SOFTMAX_SUM = 1.25
_MOST_SIGMOID = 1.01  # one step of a quantised sigmoid may pass 1

Faults = dict[str, np.ndarray]  # {reason: bool (rows,)}; the first that holds is a row's reason


class Screen:
    """Checks on numbers (..., width). They are made in float32, whatever type they came in.

    Parameters
    ----------
    range, missing_value : as the config declares them
    is_output : it is about to be weighed, so all of it must be finite
    is_softmax, is_sigmoid : it is a distribution; or each column is a probability of its own
    """

    def __init__(
        self,
        range: tuple[float, ...] | None = None,
        missing_value: float | None = None,
        is_output: bool = False,
        is_softmax: bool = False,
        is_sigmoid: bool = False,
    ) -> None:
        self._missing_value = None if missing_value is None else np.float32(missing_value)
        self._is_softmax = is_softmax
        self._bounds = {}  # {reason: the least and the most that a value may be}
        if range is not None:
            self._bounds[reasons.OUT_OF_RANGE] = np.array(range, np.float32).tolist()
        if is_output:
            self._bounds[reasons.NOT_FINITE] = [-float(LARGEST), float(LARGEST)]
        if is_softmax or is_sigmoid:
            self._bounds[reasons.NOT_PROBABILITIES] = [0.0, _MOST_SIGMOID if is_sigmoid else inf]
        self.has_checks = bool(self._bounds) or missing_value is not None  # other than for NaN
        self._low = max((low for low, _ in self._bounds.values()), default=-inf)
        self._high = min((high for _, high in self._bounds.values()), default=inf)

    def is_clear(self, x: np.ndarray) -> bool:
        """Say from the extremes of all rows that none has a fault. If not, ask `faults`."""
        least, most = extremes(x)
        if not self._low <= least <= most <= self._high:
            return False
        if self._missing_value is not None:
            with np.errstate(over="ignore"):
                if np.float32(least) <= self._missing_value <= np.float32(most):
                    return False
        return not self._is_softmax or extremes(x.sum(axis=-1))[1] <= _MOST_SOFTMAX_SUM

    def faults(self, x: np.ndarray) -> Faults:
        """Return the rows that each check refuses."""
        with np.errstate(all="ignore"):
            x = x.astype(np.float32, copy=False)
            is_nan = np.isnan(x)
            faults = {reasons.ABSENT: is_nan.all(axis=-1)}
            if self._missing_value is not None:
                faults[reasons.ABSENT] |= (x == self._missing_value).all(axis=-1)
            for reason, (low, high) in self._bounds.items():
                faults[reason] = ((x < low) | (x > high)).any(axis=-1)
            if reasons.NOT_FINITE in faults:
                faults[reasons.NOT_FINITE] |= is_nan.any(axis=-1)
            if self._is_softmax:
                faults[reasons.NOT_PROBABILITIES] |= x.sum(axis=-1) > _MOST_SOFTMAX_SUM
        return faults

    def refuses(self, x: np.ndarray) -> np.ndarray:
        """Return bool (...,): the rows that have any fault."""
        return any_fault(self.faults(x))

    def reason(self, x: np.ndarray) -> str | None:
        """Return why one reading, of any shape, cannot be used; None if it can."""
        faults = {} if self.is_clear(x) else self.faults(x.ravel())
        return next((reason for reason, holds in faults.items() if holds), None)


def any_fault(faults: Faults) -> np.ndarray:
    """Return bool (rows,): where any of them holds."""
    return functools.reduce(np.logical_or, faults.values())


def not_probabilities(x: np.ndarray, multi_label: bool) -> np.ndarray:
    """Mark the rows of `x` (rows, classes) that cannot be a softmax, or else sigmoids."""
    screen = Screen(is_softmax=not multi_label, is_sigmoid=multi_label)
    return screen.faults(x)[reasons.NOT_PROBABILITIES]
