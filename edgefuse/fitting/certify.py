"""Binomial tests that turn held-out decisions into thresholds with a promise (Learn then Test).

Rows that go wrong together count for less, by their design effect (Korn and Graubard 1998).
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from edgefuse.fitting.rows import Rows, group_indexes, spans_classes
from edgefuse.fusion.rule import NEVER

CONFIDENCE = 0.9
FEWEST_GROUPS = 10  # with fewer, nothing is known of how groups differ
# Under the 10% that is promised: cross-validated rows are not quite independent of one another.
_RISK = 0.09
_STEPS = 400


@dataclass
class Sample:
    """How far some rows count. Arrays are (rows,).

    Attributes
    ----------
    clusterings : int; in each, rows with the same number may be wrong together
    strata : int, each pair of group and class, if the promise is for these groups only. They will
        come again, so how they differ is no matter of luck
    least_alike : 1 if folds had to split the runs, so that a fit may have learnt each by heart
    """

    weights: np.ndarray
    clusterings: Sequence[np.ndarray] = ()
    strata: np.ndarray | None = None
    least_alike: float = 0.0

    @classmethod
    def of(cls, rows: Rows, weights: np.ndarray | None = None) -> Sample:
        runs, strata = [] if rows.run is None else [rows.run], None
        weights = (rows.weights if weights is None else weights).astype(np.float64)
        if speaks_for_new_groups(rows) and (groups := group_indexes(rows.group)) is not None:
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
            self.weights[rows], [x[rows] for x in self.clusterings], strata, self.least_alike
        )

    def worth(self, *losses: np.ndarray) -> np.ndarray:
        """Return how many independent rows the first 1, 2, ... of these are worth.

        Rows of a cluster are taken to be as alike as they are in any of the `losses`.
        """
        w = self.weights
        squares = variance = np.cumsum(w * w)
        for cluster in self.clusterings:
            pairs = np.cumsum(2 * w * _earlier(w, cluster))
            alike = max(self.least_alike, *(self._correlation(loss, cluster) for loss in losses))
            # A few outliers can hide that rows are near copies. Ranks cannot, though they overstate
            # any weaker likeness, which the power takes away.
            ranks = np.unique(losses[-1], return_inverse=True)[1]
            alike = max(alike, self._correlation(ranks, cluster) ** 4 if ranks.any() else 0)
            variance = np.maximum(variance, squares + alike * pairs)
        return np.cumsum(w) ** 2 / variance

    def _correlation(self, loss: np.ndarray, cluster: np.ndarray) -> float:
        """Return the intraclass correlation of `loss`, from 0 to 1; 1 if rows cannot show it."""
        w, sizes = self.weights, np.bincount(cluster, self.weights)
        n_pairs, n_clusters = sizes @ sizes - w @ w, w.sum() ** 2 / (sizes @ sizes)
        if n_clusters < 2 or n_pairs <= 1e-9 * (w @ w):
            return 1.0
        strata = 0 * cluster if self.strata is None else self.strata
        residuals = w * (
            loss - np.bincount(strata, w * loss)[strata] / np.bincount(strata, w)[strata]
        )
        sums, variance = np.bincount(cluster, residuals), residuals @ residuals
        if not variance > 1e-12 * np.square(w * loss).sum():
            return 0.0 if loss.dtype == bool else 1.0
        between = sums @ sums * n_clusters / (n_clusters - 1)
        return float(np.clip((between / variance - 1) * (w @ w) / n_pairs, 0, 1))


def speaks_for_new_groups(rows: Rows) -> bool:
    """Whether the rows have groups, and enough to show how much one differs from another."""
    if rows.group is None or len(np.unique(rows.group)) < FEWEST_GROUPS:
        return False
    return spans_classes(group_indexes(rows.group), rows.main_class)  # not if each is a class


def rows_needed(limit: float) -> int:
    """Return how many rows, all of them right, it takes to show that a rate is under `limit`."""
    return math.ceil(math.log(_RISK) / math.log1p(-limit))


def is_shown(failed: np.ndarray, sample: Sample, limit: float) -> bool:
    """Whether the share of rows that `failed` is shown to be under `limit`."""
    return len(failed) > 0 and bool(_chance(failed, sample, limit)[0] <= _RISK)


def lowest_threshold(
    confidence: np.ndarray, wrong: np.ndarray, sample: Sample, max_error: float
) -> float:
    """Return the lowest threshold whose error is shown to be under `max_error`, or `NEVER`.

    Thresholds are tested downwards until one fails, which needs no correction for their number.
    The start is where the confidences promise the surest pass, allowing for their overall
    overconfidence and one error more.
    """
    order = np.argsort(-confidence, kind="stable")
    confidence, wrong, sample = confidence[order], wrong[order], sample.take(order)
    ends = np.flatnonzero(np.diff(confidence, append=-1))  # a threshold takes every row that ties
    if not len(ends):
        return NEVER
    ends = np.unique(ends[np.searchsorted(ends, np.linspace(0, len(order) - 1, _STEPS))])
    total, errors, claimed = (np.cumsum(sample.weights * x) for x in (1, wrong, 1 - confidence))
    # The rows that may act can have too few errors to show how alike they are: near misses count.
    may_act = (claimed <= max_error * total) | (total <= total[-1] / 2)
    # Confidences at the cap differ only by rounding, which would pass for independence.
    capped = np.where(confidence > confidence[0] - 1e-6, confidence[0], confidence)
    loss = (~wrong - capped.astype(np.float64)) ** 2
    n_rows = sample.worth(may_act * loss, loss)[ends]
    overconfidence = max((errors[may_act][-1:].sum() + 1) / (claimed[may_act][-1:].sum() + 1), 1)
    hoped = np.minimum(overconfidence * (claimed / total)[ends] + 1 / n_rows, 1)
    start = int(_p_value(n_rows, hoped, max_error).argmin())
    passed = _p_value(n_rows[start:], (errors / total)[ends[start:]], max_error) <= _RISK
    n_passed = len(passed) if passed.all() else int(passed.argmin())
    return float(confidence[ends[start + n_passed - 1]]) if n_passed else NEVER


def highest_guard(
    probability: np.ndarray, missed: np.ndarray, sample: Sample, max_miss: float
) -> float:
    """Return the probability of a class at which to ask, so that its misses stay under `max_miss`.

    The arrays cover the rows of that class; `missed` marks those that would be acted on as another.
    With too few rows it is 0, which always asks.
    """
    if not len(missed):
        return 0.0
    order = np.flatnonzero(missed)[np.argsort(probability[missed], kind="stable")]
    rates = np.append(0, np.cumsum(sample.weights[order])) / sample.weights.sum()
    lowest = np.isin(np.arange(len(missed)), order[rates[:-1] < max_miss])
    n_rows = sample.worth(lowest, (1 - probability) ** 2)[-1]
    n_passed = np.count_nonzero(_p_value(n_rows, rates, max_miss) <= _RISK)
    if n_passed > len(order):
        return NEVER
    return float(probability[order[n_passed - 1]]) if n_passed else 0.0


class BySite(NamedTuple):
    """A limit for rows from anywhere, and one for each site that needs or can show its own."""

    general: float
    own: dict[str, float]

    def at(self, site: str) -> float:
        return self.own.get(site, self.general)


Search = Callable[[np.ndarray, np.ndarray, Sample, float, np.ndarray | None], BySite]


def rows_by_site(sites: np.ndarray | None) -> dict[str, np.ndarray]:
    """Return the row indexes of each named site; none if all the rows are from one."""
    if sites is None or (sites == sites[:1]).all():
        return {}
    order = np.argsort(sites, kind="stable")
    parts = np.split(order, 1 + np.flatnonzero(sites[order[1:]] != sites[order[:-1]]))
    return {str(sites[rows[0]]): rows for rows in parts if sites[rows[0]]}


def thresholds_by_site(
    confidence: np.ndarray,
    wrong: np.ndarray,
    sample: Sample,
    max_error: float,
    sites: np.ndarray | None,
) -> BySite:
    """Like `lowest_threshold`, so that the promise holds at each of the rows' `sites`."""

    def search(rows: np.ndarray) -> float:
        return lowest_threshold(confidence[rows], wrong[rows], sample.take(rows), max_error)

    def trial(rows: np.ndarray, threshold: float) -> tuple[np.ndarray, Sample]:
        rows = rows[confidence[rows] >= threshold]
        return wrong[rows], sample.take(rows)

    return _by_site(search, trial, len(wrong), max_error, sites, NEVER)


def guards_by_site(
    probability: np.ndarray,
    missed: np.ndarray,
    sample: Sample,
    max_miss: float,
    sites: np.ndarray | None,
) -> BySite:
    """Like `highest_guard`, so that the promise holds at each of the rows' `sites`."""

    def search(rows: np.ndarray) -> float:
        return highest_guard(probability[rows], missed[rows], sample.take(rows), max_miss)

    def trial(rows: np.ndarray, guard: float) -> tuple[np.ndarray, Sample]:
        return missed[rows] & (probability[rows] < guard), sample.take(rows)

    return _by_site(search, trial, len(missed), max_miss, sites, 0.0)


def _by_site(
    search: Callable[[np.ndarray], float],
    trial: Callable[[np.ndarray, float], tuple[np.ndarray, Sample]],
    n_rows: int,
    limit: float,
    sites: np.ndarray | None,
    never: float,
) -> BySite:
    """`search` finds the limit for some rows, `trial` their failures under one; `never` asks."""
    pooled = general = search(np.arange(n_rows))
    own, each = {}, rows_by_site(sites)
    for name, rows in each.items():
        found = search(rows) if len(rows) >= rows_needed(limit) else never
        failed, sample = trial(rows, pooled)
        is_over = failed @ sample.weights > limit * sample.weights.sum()
        if is_over and _chance(failed, sample, limit)[1] <= _RISK / len(each):
            # Rows that name no site may come from this one, where the pooled limit clearly fails.
            own[name], general = found, min(general, found, key=lambda x: abs(x - never))
        elif found != never or (is_over and len(failed) >= rows_needed(limit)):
            own[name] = found
    return BySite(general, own)


def _chance(failed: np.ndarray, sample: Sample, limit: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the chance of so few failures, and of so many, if their true rate were `limit`."""
    n_rows, rate = sample.worth(failed)[-1], np.average(failed, weights=sample.weights)
    return _p_value(n_rows, rate, limit), _p_value(n_rows, 1 - rate, 1 - limit)


def _p_value(n_rows: np.ndarray, rate: np.ndarray, limit: float) -> np.ndarray:
    """Return the chance of so low a rate in `n_rows`, if the true one were `limit`."""
    from scipy.special import betainc

    return betainc(np.maximum(n_rows * (1 - rate), 1e-9), n_rows * rate + 1, 1 - limit)


def _earlier(weights: np.ndarray, cluster: np.ndarray) -> np.ndarray:
    """Return, for each row, the summed weights of the rows before it in its cluster."""
    order = np.argsort(cluster, kind="stable")
    before, earlier = np.cumsum(weights[order]) - weights[order], np.empty(len(order))
    earlier[order] = before - before[np.searchsorted(cluster[order], cluster[order])]
    return earlier
