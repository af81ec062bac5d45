"""Means and rates with 95% intervals, in time that grows no faster than the rows."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from edgefuse.evaluation.result import Interval

N_DRAWS, _MOST_UNITS = 300, 1000


class Resampler:
    """A cluster bootstrap of weighted answers. Many clusters are dealt into 1,000 units first.

    `clusters` is int (answers,), counted from 0, and `weights` (answers,). Every `among` below is
    bool (answers,) or indexes, and picks those that count.
    """

    def __init__(self, clusters: np.ndarray, weights: np.ndarray) -> None:
        self.weights, self.units = weights, clusters % _MOST_UNITS
        self.n_units = int(self.units.max(initial=0)) + 1

    def sums(
        self,
        values: np.ndarray | float,
        among: np.ndarray,
        cells: np.ndarray | int = 0,
        n_cells: int = 1,
    ) -> np.ndarray:
        """Return resampled sums (draws, cells) of `values`, one for each answer marked."""
        index, weighted = self.units[among] * n_cells + cells, values * self.weights[among]
        by_unit = np.bincount(index, weighted, self.n_units * n_cells)
        return _draws(self.n_units) @ by_unit.reshape(self.n_units, n_cells)

    def margin(self, draws: np.ndarray) -> float:
        """Return half a 95% interval. Student's t widens it where the units are few."""
        from scipy.special import stdtrit

        n, draws = max(self.n_units, 2), draws[np.isfinite(draws)]
        spread = draws.std() if len(draws) else 0.0
        return float(stdtrit(n - 1, 0.975) * np.sqrt(n / (n - 1)) * spread)

    def interval(
        self, estimate: float, draws: np.ndarray, least: float = 0.0, most: float = np.inf
    ) -> Interval:
        half = self.margin(draws)
        return float(max(estimate - half, least)), float(min(estimate + half, most))

    def average(self, values: np.ndarray, among: np.ndarray | slice = slice(None)) -> float:
        weights = self.weights[among]
        return float(values[among] @ weights / weights.sum())

    def resampled(self, values: np.ndarray, among: np.ndarray) -> np.ndarray:
        """Return the mean of `values` (answers,) in each draw. Draws pair up between calls."""
        with np.errstate(all="ignore"):
            return self.sums(values[among], among) / self.sums(1.0, among)

    def mean(
        self, values: np.ndarray, among: np.ndarray, least: float = 0.0, most: float = np.inf
    ) -> tuple[float, Interval]:
        """Return the mean of `values` (answers,), and its interval."""
        estimate = self.average(values, among)
        return estimate, self.interval(estimate, self.resampled(values, among), least, most)

    def rate(self, hits: np.ndarray, among: np.ndarray) -> tuple[float, Interval]:
        """Like `mean` for booleans, and never narrower than independent rows would give."""
        estimate, (low, high) = self.mean(hits, among, 0, 1)
        estimate, weights = min(estimate, 1.0), self.weights[among]
        # Kish's effective sample size
        least, most = wilson(estimate, weights.sum() ** 2 / (weights @ weights))
        return estimate, (min(low, least), max(high, most))


def wilson(rate: float, n_rows: float) -> Interval:
    """Return the 95% interval of a rate seen in independent rows (Wilson 1927)."""
    spread = 1.96**2 / n_rows
    half = np.sqrt(max(spread * rate * (1 - rate), 0) + spread**2 / 4)
    low, high = ((rate + spread / 2 + side * half) / (1 + spread) for side in (-1, 1))
    return max(float(low), 0.0), min(float(high), 1.0)


def widening(n_tests: int) -> float:
    """Return the factor that makes so many 95% intervals hold all together (Bonferroni)."""
    from scipy.special import ndtri

    return float(ndtri(1 - 0.025 / max(n_tests, 1)) / ndtri(0.975))


@lru_cache(8)
def _draws(n_units: int) -> np.ndarray:
    even = np.full(n_units, 1 / n_units)
    return np.random.default_rng(0).multinomial(n_units, even, N_DRAWS).astype(float)
