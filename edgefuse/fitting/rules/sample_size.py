"""How many independent rows some rows are worth.

Rows that go wrong together count for less, by their design effect (Korn and Graubard 1998).
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from edgefuse.fitting.rows import Rows, group_indexes, spans_classes

FEWEST_GROUPS = 10  # with fewer, nothing is known of how groups differ


@dataclass
class Sample:
    """The weights of some rows, and how they depend on each other. Arrays are (rows,).

    Attributes
    ----------
    clusterings : int; in each, rows with the same number may be wrong together
    strata : int, each pair of group and class, if the limits are for these groups only. The
        same groups will come again, so differences between them are not sampling error
    least_correlation : within a cluster. It is 1 if folds split the runs, which a fit can memorise
    """

    weights: np.ndarray
    clusterings: Sequence[np.ndarray] = ()
    strata: np.ndarray | None = None
    least_correlation: float = 0.0

    @classmethod
    def of(cls, rows: Rows) -> Sample:
        runs = [] if rows.run is None else [rows.run]
        weights = rows.weights.astype(np.float64)
        strata = None
        if covers_new_groups(rows) and (groups := group_indexes(rows.group)) is not None:
            return cls(weights, [*runs, groups])
        if rows.group is not None and rows.run is not None:
            group = np.unique(rows.group, return_inverse=True)[1]
            strata = np.unique(group + len(rows) * rows.main_class, return_inverse=True)[1]
            if len(np.unique(rows.run)) < strata.max(initial=0) + FEWEST_GROUPS:
                strata = None  # too few runs would be left to show how those differ
        return cls(weights, runs, strata, float(rows.cluster is None))

    def take(self, rows: np.ndarray) -> Sample:
        strata = None if self.strata is None else self.strata[rows]
        return Sample(
            self.weights[rows], [x[rows] for x in self.clusterings], strata, self.least_correlation
        )

    def effective_rows(self, *losses: np.ndarray) -> np.ndarray:
        """Return how many independent rows the first 1, 2, ... of these are worth.

        The correlation within a cluster is taken as the highest that any of the `losses` shows.
        """
        w = self.weights
        squares = variance = np.cumsum(w * w)
        for cluster in self.clusterings:
            pairs = np.cumsum(2 * w * _weight_before(w, cluster))
            correlations = [self._correlation(loss, cluster) for loss in losses]
            # Outliers can hide that rows are near copies, but not from their ranks. Ranks overstate
            # a weak correlation, so theirs is raised to a power.
            ranks = np.unique(losses[-1], return_inverse=True)[1]
            if ranks.any():
                correlations.append(self._correlation(ranks, cluster) ** 4)
            correlation = max(self.least_correlation, *correlations)
            variance = np.maximum(variance, squares + correlation * pairs)
        return np.cumsum(w) ** 2 / variance

    def _correlation(self, loss: np.ndarray, cluster: np.ndarray) -> float:
        """Return the intraclass correlation of `loss`, from 0 to 1; 1 if rows cannot show it."""
        w = self.weights
        sizes = np.bincount(cluster, w)
        n_pairs = sizes @ sizes - w @ w
        n_clusters = w.sum() ** 2 / (sizes @ sizes)
        if n_clusters < 2 or n_pairs <= 1e-9 * (w @ w):
            return 1.0
        strata = 0 * cluster if self.strata is None else self.strata
        residuals = w * (
            loss - np.bincount(strata, w * loss)[strata] / np.bincount(strata, w)[strata]
        )
        sums = np.bincount(cluster, residuals)
        variance = residuals @ residuals
        if not variance > 1e-12 * np.square(w * loss).sum():
            return 0.0 if loss.dtype == bool else 1.0
        between = sums @ sums * n_clusters / (n_clusters - 1)
        return float(np.clip((between / variance - 1) * (w @ w) / n_pairs, 0, 1))


def covers_new_groups(rows: Rows) -> bool:
    """Whether the rows have groups, and enough to show how much one differs from another."""
    if rows.group is None or len(np.unique(rows.group)) < FEWEST_GROUPS:
        return False
    return spans_classes(group_indexes(rows.group), rows.main_class)  # not if each is a class


def _weight_before(weights: np.ndarray, cluster: np.ndarray) -> np.ndarray:
    """Return, for each row, the summed weights of the rows before it in its cluster."""
    order = np.argsort(cluster, kind="stable")
    before = np.cumsum(weights[order]) - weights[order]
    earlier = np.empty(len(order))
    earlier[order] = before - before[np.searchsorted(cluster[order], cluster[order])]
    return earlier
