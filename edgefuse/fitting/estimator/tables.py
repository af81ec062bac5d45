"""Signals that say nothing until rows give them a meaning: a category, and a raw value.

Both are counted into bins. A table then holds how much likelier each bin makes each class.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import product

import numpy as np

from edgefuse.config.values import as_truths, each_distinct
from edgefuse.fitting.estimator.loss import LogLoss
from edgefuse.fitting.estimator.regression import Regression
from edgefuse.fitting.face_value import UnfittedSignal
from edgefuse.fitting.rows import Rows
from edgefuse.fitting.selection import is_better
from edgefuse.fusion.maps import SignalMap, cycle_position

_N_BINS = 48  # round a cycle, or along a value
_MOST_CELLS = 4_000_000  # past this the rarest categories are left out, and so count as unseen
_OUTLYING = 0.01  # the share of a value's rows, at each end, that does not stretch its knots
# The smoothings to choose from, the heaviest first.
_PSEUDO_COUNTS = (1000.0, 200.0, 50.0, 15.0, 4.0, 1.0, 0.25, 0.06)
_BLURS = (0.1, 0.05, 0.025, 0.01)  # standard deviations, as shares of the cycle
_AMPLITUDES = (0.1, 0.5, 1.5, 4.0, 10.0, 25.0)  # prior standard deviations, in log-odds
_LENGTH_SCALES = (0.6, 0.25, 0.1)  # as shares of the knots


def fit_table(
    signal: UnfittedSignal, rows: Rows, log_prior: np.ndarray
) -> tuple[list[SignalMap], np.ndarray]:
    """Return the map fitted on all rows and then without each fold, and each row's evidence.

    That evidence, (rows, classes), comes from the other folds: a table must not be weighed on the
    rows that it has memorised. It is NaN where the signal is missing.
    """
    from scipy.sparse import csr_matrix

    n_classes = len(log_prior)
    period = signal.spec.period
    x = rows.outputs.values[signal.index]
    present = rows.outputs.present[:, signal.index]
    evidence = np.full((len(rows), n_classes), np.nan, np.float32)
    if x is None or not present.any():
        return [signal.map] * (1 + len(rows.splits)), evidence
    is_true = rows.is_true(n_classes)
    smooth: Callable[..., np.ndarray] = _shrunk_ratios
    smoothings = list(product(_PSEUDO_COUNTS, _BLURS if period else [0.0]))
    if signal.spec.traits.is_value:
        smooth = _gaussian_process
        smoothings = list(product(_AMPLITUDES, _LENGTH_SCALES))
        names, bins = _value_bins(x[:, 0], present, is_true)
    else:
        names, bins = _cycle_bins(x, period) if period else _category_bins(x, n_classes)
    is_known = (rows.labels >= 0).reshape(len(rows), -1)
    is_binned = present & (bins >= 0)

    def counts(is_counted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return by bin the weight of each class (classes, bins), and of all (heads, bins)."""
        some = np.flatnonzero(is_counted & is_binned)
        by_bin = csr_matrix((rows.weights[some], (bins[some], some)), (len(names), len(rows)))
        return (by_bin @ is_true).T, (by_bin @ is_known).T

    def held_out(smoothing: tuple[float, float]) -> np.ndarray:
        for (own, _), part in zip(rows.splits, parts, strict=True):
            own = own[is_binned[own]]
            evidence[own] = smooth(*part, rows.multi_label, *smoothing)[bins[own]]
        return evidence

    def as_map(true: np.ndarray, total: np.ndarray) -> SignalMap:
        table = smooth(true, total, rows.multi_label, *best)
        if signal.spec.traits.is_value:
            return SignalMap(1, knots=names, heights=table)
        if period:
            return SignalMap(0, table=table, period=period)
        is_seen = total.any(axis=0)
        return SignalMap(0, values=tuple(names[is_seen].tolist()), table=table[is_seen])

    parts = [counts(rows.folds != i) for i in range(len(rows.splits))]
    loss = LogLoss.of(rows, log_prior, np.zeros_like(evidence))
    scores = (loss.pick(np.nan_to_num(held_out(one)) + log_prior) for one in smoothings)
    losses = np.array([loss.by_row(one, rows) for one in scores])
    least = (losses @ rows.weights).argmin()
    best = smoothings[least if is_better(losses[least], losses[0], rows) else 0]
    return [as_map(*part) for part in (counts(present), *parts)], held_out(best)


def _category_bins(keys: np.ndarray, n_classes: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the names of the bins, and each row's bin or -1."""
    names, index = np.unique(keys, return_inverse=True)
    # ON and true are one value. Single letters may stand for anything, so they stay apart.
    if (truths := as_truths(names.tolist())) and not np.isin(names, list("tfyn")).any():
        names, index = np.unique(np.array(truths)[index], return_inverse=True)
    common = np.sort(np.argsort(-np.bincount(index), kind="stable")[: _MOST_CELLS // n_classes])
    bins = np.full(len(names), -1)
    bins[common] = np.arange(len(common))
    return names[common], bins[index]


def _cycle_bins(keys: np.ndarray, period: float) -> tuple[np.ndarray, np.ndarray]:
    """Return evenly spaced points of the cycle, and each row's nearest or -1."""
    positions = each_distinct(keys, lambda key: cycle_position(key, period), float)
    points = np.rint(positions * _N_BINS) % _N_BINS
    return np.arange(_N_BINS), np.nan_to_num(points, nan=-1).astype(int)


def _value_bins(
    x: np.ndarray, present: np.ndarray, is_true: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return knots, and each row's nearest.

    They are spaced half by rank and half by distance, so that both crowds and gaps get some. Half
    of the rank is shared evenly between the classes.
    """
    order = np.flatnonzero(present)[np.argsort(x[present])]
    values = x[order].astype(np.float64)
    is_true = is_true[order]
    rarity = is_true @ (1 / np.maximum(is_true.sum(axis=0), 1))
    rank = np.cumsum(1 / len(values) + rarity / (rarity.sum() or 1))
    rank /= rank[-1]
    low, high = np.interp([_OUTLYING, 1 - _OUTLYING], rank, values)
    along = rank + ((values - low) / ((high - low) or 1)).clip(0, 1)
    knots = np.interp(np.linspace(along[0], along[-1], _N_BINS), along, values)
    knots = np.unique(knots.astype(np.float32))
    return knots, np.rint(np.interp(np.nan_to_num(x), knots, np.arange(len(knots)))).astype(int)


def _shrunk_ratios(
    true: np.ndarray, total: np.ndarray, multi_label: bool, pseudo_count: float, blur: float
) -> np.ndarray:
    """Return the log of observed over expected counts, (bins, classes). Few rows say little."""
    if blur:
        steps = np.arange(_N_BINS) / _N_BINS
        distances = (steps[:, None] - steps + 0.5) % 1 - 0.5
        kernel = np.exp(-0.5 * (distances / blur) ** 2)
        kernel /= kernel.sum(axis=0)
        true = true @ kernel
        total = total @ kernel

    def log_ratios(observed: np.ndarray) -> np.ndarray:
        shares = observed.sum(axis=1) / np.maximum(total.sum(axis=1), 1e-9)
        return np.log((observed.T + pseudo_count) / (total.T * shares + pseudo_count))

    return (log_ratios(true) - (log_ratios(total - true) if multi_label else 0)).astype(np.float32)


def _gaussian_process(
    true: np.ndarray, total: np.ndarray, multi_label: bool, amplitude: float, length_scale: float
) -> np.ndarray:
    """Return a smooth curve for each class, (knots, classes), by Gaussian process classification.

    A curve may rise and fall, so that too low and too high can both count.
    """
    along = np.linspace(-0.5, 0.5, total.shape[1])
    kernel = np.exp(-0.5 * ((along[:, None] - along) / length_scale) ** 2)
    variances, shapes = np.linalg.eigh(kernel + 4 * np.outer(along, along))
    is_kept = variances > 1e-4 * variances[-1]
    basis = (shapes[:, is_kept] * np.sqrt(variances[is_kept])).T

    n_true = true.sum(axis=1, keepdims=True)
    base = np.log(n_true + 0.5)
    if multi_label:
        n_false = (total - true).sum(axis=1, keepdims=True)
        base -= np.log(n_false + 0.5)
        total = total * (np.minimum(n_true, n_false) > 1e-3)  # it must be seen both true and false
    loss = LogLoss(true / np.maximum(total, 1e-9), total, np.zeros(0), multi_label)
    inputs = np.broadcast_to(basis, (len(total), *basis.shape))
    fitted = Regression(loss, base, np.zeros((0, *true.shape)), inputs).fit(amplitude**-2)
    return (fitted.scores() - base).T.astype(np.float32)
