"""Means and rates with 95% intervals."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from scipy.special import ndtri, stdtrit

from edgefuse.evaluation.result import Interval

N_DRAWS = 300
Among = np.ndarray | slice  # the answers that count: a mask, indexes, or `ALL`
ALL = slice(None)


@dataclass
class Resampler:
    """A cluster bootstrap of weighted answers. Every array is (answers,).

    Attributes
    ----------
    units : int, from 0. The answers of one unit are drawn together
    heaviest : the weight that a hit would have if the sample had missed it, as spot checks may
    """

    units: np.ndarray
    weights: np.ndarray
    n_units: int
    heaviest: float

    def take(self, among: Among) -> Resampler:
        return replace(self, units=self.units[among], weights=self.weights[among])

    def sums(
        self, values: np.ndarray | int, cells: np.ndarray | int = 0, n_cells: int = 1
    ) -> np.ndarray:
        """Return weighted sums (1 + draws, cells).

        The first row is of the answers as they are. The others are draws, the same in every call.
        """
        index = self.units * n_cells + cells
        by_unit = np.bincount(index, values * self.weights, self.n_units * n_cells)
        return _draws(self.n_units) @ by_unit.reshape(self.n_units, n_cells)

    def means(self, values: np.ndarray) -> np.ndarray:
        """Return the mean as it is, then in each draw: (1 + draws,)."""
        with np.errstate(all="ignore"):
            return (self.sums(values) / self.sums(1))[:, 0]

    def average(self, values: np.ndarray) -> float:
        return float(np.average(values, weights=self.weights))

    def mean(self, values: np.ndarray, least: float = -np.inf) -> tuple[float, Interval]:
        """Return the mean of `values`, and its interval."""
        means = self.means(values)
        return float(means[0]), self.interval(means, least)

    def rate(self, hits: np.ndarray, among: Among = ALL) -> tuple[float, Interval]:
        """Like `mean`, for booleans."""
        own = self.take(among)
        rates = own.means(hits[among]).clip(0, 1)
        mass = own.weights.sum()
        # Kish's effective sample size, or less if one unseen hit would outweigh many seen rows.
        n_rows = mass**2 / max((own.weights**2).sum(), mass * self.heaviest)
        return float(rates[0]), self.rate_interval(rates, n_rows)

    def interval(self, found: np.ndarray, least: float = -np.inf, most: float = np.inf) -> Interval:
        """Return the interval of a figure, from its value as it is and then in each draw."""
        half = self.margin(found)
        return float(max(found[0] - half, least)), float(min(found[0] + half, most))

    def rate_interval(self, rates: np.ndarray, n_rows: float) -> Interval:
        """Like `interval`, by Wilson's, on fewer rows if clusters spread the draws (Kish 1965)."""
        rate = float(rates[0])
        half = self.margin(rates)
        if half > 1e-9 and 0 < rate < 1:
            n_rows = min(n_rows, rate * (1 - rate) * (1.96 / half) ** 2)
        return wilson(rate, n_rows)

    def margin(self, found: np.ndarray) -> float:
        """Return half the interval. Student's t widens it where the units are few."""
        n = max(self.n_units, 2)
        spread = found[np.isfinite(found)].std()
        return float(stdtrit(n - 1, 0.975) * np.sqrt(n / (n - 1)) * spread)


def wilson(rate: float, n_rows: float) -> Interval:
    """Return the 95% interval of a rate seen in independent rows (Wilson 1927)."""
    spread = 1.96**2 / n_rows
    half = np.sqrt(max(spread * rate * (1 - rate), 0) + spread**2 / 4)
    low, high = ((rate + spread / 2 + side * half) / (1 + spread) for side in (-1, 1))
    return max(float(low), 0.0), min(float(high), 1.0)


def is_clearly_over(limit: float, value: float, low: float, n_tests: int = 1) -> bool:
    """Whether a value, whose interval starts at `low`, is over a limit by more than chance allows.

    The interval is widened so that `n_tests` of them hold all together (Bonferroni).
    """
    widening = ndtri(1 - 0.025 / max(n_tests, 1)) / ndtri(0.975)
    return bool(value - (value - low) * widening > limit)


@lru_cache(8)
def _draws(n_units: int) -> np.ndarray:
    """Return how often each unit is counted, (1 + draws, units): once, then as drawn."""
    drawn = np.random.default_rng(0).multinomial(n_units, np.full(n_units, 1 / n_units), N_DRAWS)
    return np.vstack((np.ones(n_units), drawn))
