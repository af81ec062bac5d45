"""How good probabilities are: proper scores, calibration, and the reliability curve."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from edgefuse import metrics
from edgefuse.evaluation.answers import Answers, Truth
from edgefuse.evaluation.intervals import N_DRAWS, wilson
from edgefuse.evaluation.result import Bin, ClassScores, Scores

_BLOCK_VALUES = 1_000_000
_LEAST_ROWS_IN_A_POINT = 15


@dataclass
class RowScores:
    """What scoring needs of some probabilities, each (answers,).

    Attributes
    ----------
    given : the answers that count
    chance, came_true : what the reliability curve shows. It is the probability of the `positive`
        classes together if that leaves one other, and otherwise that of the likeliest
    """

    confidence: np.ndarray
    right: np.ndarray
    log_loss: np.ndarray
    brier: np.ndarray
    given: np.ndarray
    chance: np.ndarray
    came_true: np.ndarray
    is_binary: bool

    @classmethod
    def of(
        cls, table: np.ndarray, values: np.ndarray, given: np.ndarray, positive: list[int]
    ) -> RowScores:
        confidence, right = table.max(axis=1), table.argmax(axis=1) == values
        is_binary = table.shape[1] == len(positive) + 1
        return cls(
            confidence,
            right,
            metrics.row_log_loss(table, values).astype(np.float32),
            metrics.row_brier(table, values).astype(np.float32),
            given,
            table[:, positive].sum(axis=1).clip(0, 1) if is_binary else confidence,
            np.isin(values, positive) if is_binary else right,
            is_binary,
        )

    def take(self, picked: np.ndarray) -> RowScores:
        columns = {name: x[picked] for name, x in vars(self).items() if name != "is_binary"}
        return replace(self, **columns)


def score(rows: RowScores, truth: Truth, bins: int, equal_mass: bool) -> Scores | None:
    """Return every score of the answers given; None if there are none."""
    among, resampler = rows.given, truth.resampler
    if not among.any():
        return None
    chances = _Bins.of(rows.chance, rows.came_true, among, truth, bins, equal_mass)
    binned = chances
    if truth.columns is None and rows.is_binary:
        binned = _Bins.of(rows.confidence, rows.right, among, truth, bins, equal_mass)
    mass, _, claims, hits = binned.sums
    drawn_mass, drawn_claims, drawn_hits = binned.draws
    gaps, drawn_gaps = np.abs(claims - hits), np.abs(drawn_claims - drawn_hits)
    ece, mce = float(gaps.sum() / mass.sum()), float((gaps / mass).max())
    with np.errstate(all="ignore"):
        intervals = {
            "ece": resampler.interval(ece, drawn_gaps.sum(axis=1) / drawn_mass.sum(axis=1), 0, 1),
            "mce": resampler.interval(mce, np.fmax.reduce(drawn_gaps / drawn_mass, axis=1), 0, 1),
        }
    accuracy, intervals["accuracy"] = resampler.rate(rows.right, among)
    log_loss, intervals["log_loss"] = resampler.mean(rows.log_loss, among)
    brier, intervals["brier"] = resampler.mean(rows.brier, among)
    # In enriched rows, a bin may hold none of the common class by luck, and one would outweigh it.
    is_enriched = truth.prior is not None and rows.is_binary
    heaviest = float(truth.weights.max()) * is_enriched
    by_chance = binned.ece_by_chance()
    return Scores(
        n_rows=truth.n_rows(among),
        accuracy=accuracy,
        confidence=resampler.average(rows.confidence, among),
        log_loss=log_loss,
        brier=brier,
        ece=ece,
        mce=mce,
        ece_if_calibrated=float(by_chance.mean()),
        ece_limit=float(np.quantile(by_chance, 0.95)),
        intervals=intervals,
        reliability=binned.bars(truth, 0.0),
        curve=chances.pooled(heaviest).bars(truth, heaviest),
    )


@dataclass
class _Bins:
    """The bins that hold any answer.

    Attributes
    ----------
    lows, highs, counts : (bins,)
    sums : (4, bins), of the weights, their squares, the weighted claims and the weighted hits
    draws : (3, draws, bins), the weights, claims and hits again, resampled
    """

    lows: np.ndarray
    highs: np.ndarray
    counts: np.ndarray
    sums: np.ndarray
    draws: np.ndarray

    @classmethod
    def of(
        cls,
        claims: np.ndarray,
        hits: np.ndarray,
        among: np.ndarray,
        truth: Truth,
        bins: int,
        equal_mass: bool,
    ) -> _Bins:
        claims, hits, weights = claims[among].astype(float), hits[among], truth.weights[among]
        edges, index = metrics.bin_rows(claims, bins, equal_mass)
        counts = np.bincount(index, minlength=bins)
        sums = np.array([np.bincount(index, weights * x, bins) for x in (1, weights, claims, hits)])
        draws = np.array([truth.resampler.sums(x, among, index, bins) for x in (1.0, claims, hits)])
        full = np.flatnonzero(sums[0])
        return cls(edges[full], edges[full + 1], counts[full], sums[:, full], draws[..., full])

    def pooled(self, heaviest: float) -> _Bins:
        """Join neighbours until each has enough rows and the observed rates only rise.

        This is centred isotonic regression (Oron and Flournoy 2017), so the curve cannot zigzag.
        """
        running = np.cumsum(np.c_[np.zeros(3), [self.counts, self.sums[0], self.sums[3]]], axis=1)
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
        starts, ends = cuts[:-1], np.array(cuts[1:]) - 1
        joined = (np.add.reduceat(x, starts, -1) for x in (self.counts, self.sums, self.draws))
        return _Bins(self.lows[starts], self.highs[ends], *joined)

    def ece_by_chance(self) -> np.ndarray:
        """Return the ECE (draws,) that these claims would score if they were exactly right."""
        mass, squares, claims, _ = self.sums
        sizes, claimed = np.rint(mass**2 / squares).astype(int), np.minimum(claims / mass, 1)
        observed = np.random.default_rng(0).binomial(sizes, claimed, (N_DRAWS, len(sizes))) / sizes
        return np.abs(observed - claimed) @ mass / mass.sum()

    def bars(self, truth: Truth, heaviest: float) -> list[Bin]:
        bars = []
        for i, (mass, squares, claims, hits) in enumerate(self.sums.T.tolist()):
            rate = min(hits / mass, 1.0)
            with np.errstate(all="ignore"):
                drawn = truth.resampler.interval(rate, self.draws[2, :, i] / self.draws[0, :, i])
            ends = (*wilson(rate, mass / max(squares / mass, heaviest)), *drawn)
            edges, interval = (
                (self.lows.item(i), self.highs.item(i)),
                (min(ends), min(max(ends), 1)),
            )
            bars.append(Bin(*edges, self.counts.item(i), min(claims / mass, 1), rate, interval))
        return bars


def class_scores(answers: Answers, n_classes: int, bins: int) -> list[ClassScores]:
    """Score each class against the rest."""
    truth, weights = answers.truth, answers.truth.weights
    labels = answers.labels
    if truth.columns is not None:
        labels = np.where(labels == 1, truth.columns, -1)

    def totals(classes: np.ndarray, values: np.ndarray | None) -> np.ndarray:
        return np.bincount(classes + 1, values, n_classes + 1)[1:]

    def shares(classes: np.ndarray, values: np.ndarray) -> list[float | None]:
        parts, wholes = (totals(classes, x).tolist() for x in (weights * values, weights))
        return [part / whole if whole else None for part, whole in zip(parts, wholes, strict=True)]

    columns = (
        totals(truth.classes, None).tolist(),
        shares(truth.classes, answers.right),
        totals(labels, None).tolist(),
        shares(labels, answers.confidence),
        shares(labels, answers.right),
        _class_eces(answers, n_classes, bins).tolist(),
        shares(truth.classes, answers.acted_wrongly),
    )
    return [ClassScores(*row) for row in zip(*columns, strict=True)]


def _class_eces(answers: Answers, n_classes: int, bins: int) -> np.ndarray:
    """Return the ECE of each class's own probability, (classes,)."""
    truth, weights, gaps = answers.truth, answers.truth.weights, np.zeros(n_classes * bins)
    step = max(1, _BLOCK_VALUES // answers.table.shape[1])
    for start in range(0, len(truth), step):
        part = slice(start, start + step)
        if truth.columns is None:
            claims, classes = answers.table[part], np.arange(n_classes)
        else:
            claims, classes = answers.table[part, 1:], truth.columns[part, None]
        cells = metrics.bin_rows(claims, bins, False)[1] + classes * bins
        errors = (claims - (classes == truth.classes[part, None])) * weights[part, None]
        gaps += np.bincount(cells.ravel(), errors.ravel(), len(gaps))
    mass = (
        weights.sum() if truth.columns is None else np.bincount(truth.columns, weights, n_classes)
    )
    return np.abs(gaps).reshape(n_classes, bins).sum(axis=1) / np.maximum(mass, 1e-30)
