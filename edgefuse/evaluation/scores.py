"""Scores with intervals, in time that grows no faster than the rows."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from edgefuse import metrics
from edgefuse.evaluation.result import Bin, ClassScores, Interval, Scores
from edgefuse.fitting.rows import group_indexes

_DRAWS, _MOST_UNITS = 300, 1000
_BLOCK_VALUES = 1_000_000


@dataclass
class RowScores:
    """What scoring needs of some probabilities, each (rows,). `given` marks rows that count."""

    confidence: np.ndarray
    right: np.ndarray
    log_loss: np.ndarray
    brier: np.ndarray
    given: np.ndarray

    @classmethod
    def of(
        cls, probabilities: np.ndarray, labels: np.ndarray, given: np.ndarray | None = None
    ) -> RowScores:
        return cls(
            probabilities.max(axis=1),
            probabilities.argmax(axis=1) == labels,
            metrics.row_log_loss(probabilities, labels).astype(np.float32),
            metrics.row_brier(probabilities, labels).astype(np.float32),
            np.ones(len(labels), bool) if given is None else given,
        )


class Resampler:
    """A bootstrap over groups, or over rows. Many of either are dealt into 1,000 units first."""

    def __init__(self, n_rows: int, groups: np.ndarray | None) -> None:
        index = group_indexes(groups)
        self.n_groups = None if index is None else int(index.max()) + 1
        if index is None:
            index = np.random.default_rng(0).permutation(n_rows)
        self.units = index % _MOST_UNITS
        self.n_units = int(self.units.max()) + 1

    @cached_property
    def _draws(self) -> np.ndarray:
        even = np.full(self.n_units, 1 / self.n_units)
        return np.random.default_rng(0).multinomial(self.n_units, even, _DRAWS).astype(float)

    def sums(
        self,
        values: np.ndarray | None,
        rows: np.ndarray,
        cells: np.ndarray | int = 0,
        n_cells: int = 1,
    ) -> np.ndarray:
        """Return resampled sums (draws, cells) of `values`, which belong to the rows marked."""
        by_unit = np.bincount(self.units[rows] * n_cells + cells, values, self.n_units * n_cells)
        return self._draws @ by_unit.reshape(self.n_units, n_cells)

    def interval(
        self, estimate: float, draws: np.ndarray, least: float = 0.0, most: float = np.inf
    ) -> Interval:
        """Return a 95% interval. Student's t widens it where the units are few."""
        from scipy.special import stdtrit

        n, draws = max(self.n_units, 2), draws[np.isfinite(draws)]
        half = stdtrit(n - 1, 0.975) * np.sqrt(n / (n - 1)) * draws.std() if len(draws) else 0.0
        return float(max(estimate - half, least)), float(min(estimate + half, most))

    def mean(
        self, values: np.ndarray, rows: np.ndarray, least: float = 0.0, most: float = np.inf
    ) -> tuple[float, Interval]:
        """Return the mean of `values` (rows,) over the rows marked, and its interval."""
        values = values[rows]
        estimate = float(values.mean(dtype=np.float64))
        with np.errstate(all="ignore"):
            return estimate, self.interval(
                estimate, self.sums(values, rows) / self.sums(None, rows), least, most
            )

    def rate(self, hits: np.ndarray, rows: np.ndarray) -> tuple[float, Interval]:
        """Like `mean` for booleans, and never narrower than independent rows would give."""
        estimate, (low, high) = self.mean(hits, rows, 0, 1)
        least, most = wilson(estimate, int(rows.sum()))
        return estimate, (min(low, least), max(high, most))


def wilson(rate: float, n_rows: int) -> Interval:
    """Return the 95% interval of a rate seen in independent rows."""
    spread = 1.96**2 / n_rows
    half = np.sqrt(spread * rate * (1 - rate) + spread**2 / 4)
    return max(float((rate + spread / 2 - half) / (1 + spread)), 0.0), min(
        float((rate + spread / 2 + half) / (1 + spread)), 1.0
    )


def score(marks: RowScores, resampler: Resampler, bins: int, equal_mass: bool) -> Scores | None:
    """Return every score of the rows given; None if there are none."""
    rows = marks.given
    if not rows.any():
        return None
    confidence, right = marks.confidence[rows].astype(np.float64), marks.right[rows]
    table = metrics.reliability(confidence, right, bins=bins, equal_mass=equal_mass)
    index, full = metrics.bin_rows(confidence, bins, equal_mass)[1], np.flatnonzero(table.counts)
    counts, claims, hits = (
        resampler.sums(x, rows, index, bins)[:, full] for x in (None, confidence, right)
    )
    sizes = table.counts[full].astype(int)
    with np.errstate(all="ignore"):
        gaps, observed = np.abs(claims - hits), hits / counts
        intervals = {
            "ece": resampler.interval(table.ece, gaps.sum(axis=1) / counts.sum(axis=1), 0, 1),
            "mce": resampler.interval(table.mce, np.fmax.reduce(gaps / counts, axis=1), 0, 1),
        }
    accuracy, intervals["accuracy"] = resampler.rate(marks.right, rows)
    log_loss, intervals["log_loss"] = resampler.mean(marks.log_loss, rows)
    brier, intervals["brier"] = resampler.mean(marks.brier, rows)
    claimed = np.minimum(table.claimed[full], 1)
    by_chance = np.abs(
        np.random.default_rng(0).binomial(sizes, claimed, (_DRAWS, len(full))) - sizes * claimed
    ).sum(axis=1) / len(right)
    bars = []
    for i, b in enumerate(full.tolist()):
        rate = float(table.observed[b])
        ends = (
            *wilson(rate, sizes[i]),
            *(resampler.interval(rate, observed[:, i], 0, 1) if resampler.n_groups else ()),
        )
        bars.append(
            Bin(
                float(table.edges[b]),
                float(table.edges[b + 1]),
                int(sizes[i]),
                float(claimed[i]),
                rate,
                (min(ends), max(ends)),
            )
        )
    return Scores(
        len(right),
        accuracy,
        float(confidence.mean()),
        log_loss,
        brier,
        table.ece,
        table.mce,
        float(by_chance.mean()),
        float(np.quantile(by_chance, 0.95)),
        intervals,
        bars,
    )


def class_scores(
    probabilities: np.ndarray, truth: np.ndarray, labels: np.ndarray, acted: np.ndarray, bins: int
) -> list[ClassScores]:
    """Score each class. `labels` are the decided ones, -1 where it abstained."""
    n_rows, n_classes = probabilities.shape
    gaps, step = np.zeros(n_classes * bins), max(1, _BLOCK_VALUES // n_classes)
    for start in range(0, n_rows, step):
        block = probabilities[start : start + step]
        cells = metrics.bin_rows(block, bins, False)[1] + np.arange(n_classes) * bins
        gaps += np.bincount(cells.ravel(), block.ravel(), len(gaps))
        gaps -= np.bincount(
            cells[np.arange(len(block)), truth[start : start + step]], minlength=len(gaps)
        )
    eces = np.abs(gaps).reshape(n_classes, bins).sum(axis=1) / n_rows
    has_label, right = labels >= 0, labels == truth
    claims = probabilities[np.arange(n_rows), labels][has_label]
    rows, hits, misses = (np.bincount(truth, x, n_classes) for x in (None, right, acted & ~right))
    labelled, claimed = (np.bincount(labels[has_label], x, n_classes) for x in (None, claims))

    def share(part: float, whole: float) -> float | None:
        return float(part / whole) if whole else None

    return [
        ClassScores(
            int(rows[k]),
            share(hits[k], rows[k]),
            int(labelled[k]),
            share(claimed[k], labelled[k]),
            share(hits[k], labelled[k]),
            float(eces[k]),
            share(misses[k], rows[k]),
        )
        for k in range(n_classes)
    ]
