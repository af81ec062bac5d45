"""How good probabilities are: proper scores, calibration, and the reliability curve."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from edgefuse import metrics
from edgefuse.evaluation.answers import Answers, Truth, sum_by_class
from edgefuse.evaluation.intervals import N_DRAWS, Resampler
from edgefuse.evaluation.result import Bin, ClassScores, Scores

_LEAST_ROWS_IN_A_POINT = 15


def score(
    table: np.ndarray,
    given: np.ndarray,
    truth: Truth,
    interest: list[int],
    bins: int,
    equal_mass: bool,
) -> Scores | None:
    """Score probabilities (answers, classes) where they are `given`; None if that is nowhere.

    If the classes of interest leave just one other, the curve is of their probability together.
    """
    if not given.any():
        return None
    table = table[given]
    values = truth.values[given]
    resampler = truth.resampler.take(given)
    confidence = table.max(axis=1)
    right = table.argmax(axis=1) == values
    binned = chances = _Bins.of(confidence, right, resampler, bins, equal_mass)
    positive = interest if truth.columns is None else [1]
    # In enriched rows, a bin may hold none of the common class by luck, and one would outweigh it.
    heaviest = 0.0
    if table.shape[1] == len(positive) + 1:
        chance = truth.chance_of(positive, table)
        chances = _Bins.of(chance, np.isin(values, positive), resampler, bins, equal_mass)
        if truth.prior is not None:
            heaviest = truth.weights.max()
    if truth.columns is not None:
        binned = chances
    mass, claims, hits = binned.sums
    gaps = np.abs(claims - hits)
    with np.errstate(all="ignore"):
        eces = gaps.sum(axis=1) / mass.sum(axis=1)
        mces = np.fmax.reduce(gaps / mass, axis=1)
    intervals = {"ece": resampler.interval(eces, 0, 1), "mce": resampler.interval(mces, 0, 1)}
    accuracy, intervals["accuracy"] = resampler.rate(right)
    log_loss, intervals["log_loss"] = resampler.mean(metrics.row_log_loss(table, values), 0)
    brier, intervals["brier"] = resampler.mean(metrics.row_brier(table, values), 0)
    by_chance = binned.ece_by_chance()
    return Scores(
        n_rows=truth.n_rows(given),
        accuracy=accuracy,
        confidence=resampler.average(confidence),
        log_loss=log_loss,
        brier=brier,
        ece=float(eces[0]),
        mce=float(mces[0]),
        ece_if_calibrated=float(by_chance.mean()),
        ece_limit=float(np.quantile(by_chance, 0.95)),
        intervals=intervals,
        reliability=binned.bars(resampler),
        curve=chances.pooled(heaviest).bars(resampler, heaviest),
    )


@dataclass
class _Bins:
    """The bins that hold any answer.

    Attributes
    ----------
    lows, highs, counts : (bins,)
    squares : (bins,), the sum of the squared weights
    sums : (3, 1 + draws, bins), of the weights, the weighted claims and the weighted hits
    """

    lows: np.ndarray
    highs: np.ndarray
    counts: np.ndarray
    squares: np.ndarray
    sums: np.ndarray

    @classmethod
    def of(
        cls, claims: np.ndarray, hits: np.ndarray, resampler: Resampler, bins: int, equal_mass: bool
    ) -> _Bins:
        edges, index = metrics.bin_rows(claims, bins, equal_mass)
        counts = np.bincount(index)
        squares = np.bincount(index, resampler.weights**2)
        sums = np.array([resampler.sums(x, index, bins) for x in (1, claims, hits)])
        full = np.flatnonzero(squares)
        return cls(edges[full], edges[full + 1], counts[full], squares[full], sums[..., full])

    def pooled(self, heaviest: float) -> _Bins:
        """Join neighbours until each has enough rows and the observed rates only rise.

        This is centred isotonic regression (Oron and Flournoy 2017), so the curve cannot zigzag.
        """
        mass, _, hits = self.sums[:, 0]
        running = np.c_[np.zeros(3), [self.counts, mass, hits]].cumsum(axis=1)
        cuts = [0]
        for end in range(1, len(self.counts) + 1):
            cuts.append(end)
            while len(cuts) > 2:
                counts, mass, hits = np.diff(running[:, cuts[-3:]])
                # The last so far may still grow, until the bins run out.
                is_enough = (counts >= _LEAST_ROWS_IN_A_POINT) & (mass >= 3 * heaviest)
                is_enough[1] |= end < len(self.counts)
                if is_enough.all() and hits[0] / mass[0] <= hits[1] / mass[1]:
                    break
                del cuts[-2]
        starts = cuts[:-1]
        ends = np.array(cuts[1:]) - 1
        joined = (np.add.reduceat(x, starts, -1) for x in (self.counts, self.squares, self.sums))
        return _Bins(self.lows[starts], self.highs[ends], *joined)

    def ece_by_chance(self) -> np.ndarray:
        """Return the ECE (draws,) that these claims would score if they were exactly right."""
        (mass, claims, _) = self.sums[:, 0]
        squares = self.squares
        sizes = np.rint(mass**2 / squares).astype(int)
        claimed = np.minimum(claims / mass, 1)
        observed = np.random.default_rng(0).binomial(sizes, claimed, (N_DRAWS, len(sizes))) / sizes
        return np.abs(observed - claimed) @ mass / mass.sum()

    def bars(self, resampler: Resampler, heaviest: float = 0.0) -> list[Bin]:
        mass, claims, hits = self.sums
        with np.errstate(all="ignore"):
            claimed = np.minimum(claims[0] / mass[0], 1)
            observed = np.minimum(hits / mass, 1)
        sizes = mass[0] ** 2 / np.maximum(self.squares, mass[0] * heaviest)
        intervals = map(resampler.rate_interval, observed.T, sizes)
        columns = (self.lows, self.highs, self.counts, claimed, observed[0])
        return [Bin(*bar) for bar in zip(*(x.tolist() for x in columns), intervals, strict=True)]


def class_scores(answers: Answers, n_classes: int, bins: int) -> list[ClassScores]:
    """Score each class against the rest."""
    truth = answers.truth
    weights = answers.truth.weights
    labels = answers.classes

    def shares(classes: np.ndarray, values: np.ndarray) -> list[float | None]:
        parts, wholes = (
            sum_by_class(classes, n_classes, x).tolist() for x in (weights * values, weights)
        )
        return [part / whole if whole else None for part, whole in zip(parts, wholes, strict=True)]

    columns = (
        sum_by_class(truth.classes, n_classes).tolist(),
        shares(truth.classes, answers.right),
        sum_by_class(labels, n_classes).tolist(),
        shares(labels, answers.confidence),
        shares(labels, answers.right),
        [_class_ece(answers, k, bins) for k in range(n_classes)],
        shares(truth.classes, answers.misdirected),
    )
    return [ClassScores(*row) for row in zip(*columns, strict=True)]


def _class_ece(answers: Answers, k: int, bins: int) -> float:
    """Return the ECE of one class's own probability."""
    truth = answers.truth
    own = truth.about(k)
    claims = truth.chance_of([k], answers.table[own])
    is_present = truth.classes[own] == k
    return metrics.ece(claims, is_present, truth.weights[own], bins=bins) if len(claims) else 0.0
