"""What the fit rows were like: to tell when later rows differ, or are the very same rows."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from edgefuse.config.spec import Config
from edgefuse.fitting.prior import enrichment
from edgefuse.fitting.rows import Rows
from edgefuse.fusion.fuser import Fuser
from edgefuse.fusion.outputs import Outputs
from edgefuse.fusion.spread import CLEAR_EVIDENCE, OUTRANKED_BY, odds_ratios, own_scores, spread_of

# Rows are thinned to about this many numbers.
_SPREAD_VALUES = 100_000
_CLASS_VALUES = 2_000_000
_RANKED_VALUES = 200_000
_HIGHEST_USEFUL_BOUND = 0.7  # a higher one leaves the monitor too little to test
_SKETCH_SIZE = 64  # hashes in a fingerprint
_SKETCH_COLUMNS = 8  # of each signal, that a row's hash is made from


def output_spreads(config: Config, fuser: Fuser, rows: Rows) -> dict[str, np.ndarray]:
    """Return how each signal's outputs are spread, with the classes as frequent as in the field."""
    most = max(1000, _SPREAD_VALUES // fuser.n_classes)
    weights = np.ones(len(rows))
    if config.prior is not None:
        rows = rows.take(rows.has_label)
        excess = enrichment(config, replace(rows, from_log=None))
        row_excess = (excess * rows.is_true(fuser.n_classes)).sum(axis=1, dtype=float)
        weights = rows.weights * np.exp(row_excess.min() - row_excess)
    # Systematic resampling: evenly spaced draws along the cumulative weight.
    n_draws = min(most, 20 * len(rows))
    draws = (np.arange(n_draws) + 0.5) / n_draws * weights.sum()
    some = rows.outputs.take(np.searchsorted(weights.cumsum(), draws))
    return {
        name: spread_of(some.values[s], some.present[:, s])
        for s, (name, spec) in enumerate(config.signals.items())
        if not spec.traits.is_memory
    }


def overlooked_shares(config: Config, fuser: Fuser, rows: Rows) -> dict[str, float]:
    """Bound the share of each class whose rows held no clear evidence of it, where that is low."""
    rows = rows.thinned(max(1000, _CLASS_VALUES // fuser.n_classes))
    row, k = np.nonzero(rows.is_true(fuser.n_classes))
    probabilities = fuser.probabilities(fuser.scores(rows.outputs)[0])[row, k]
    is_overlooked = odds_ratios(probabilities, fuser.prior[k]) < CLEAR_EVIDENCE
    counts, totals, overlooked = (
        np.bincount(k, weights, fuser.n_classes)
        for weights in (None, rows.weights[row], rows.weights[row] * is_overlooked)
    )
    return _upper_bounds(config, counts * overlooked / np.maximum(totals, 1e-30), counts)


def outranked_shares(config: Config, fuser: Fuser, rows: Rows) -> dict[str, dict[str, float]]:
    """Bound the share of each class that each signal does not set apart, where that is low.

    A class is set against the one that is most like it, so the bound holds for any mix of classes.
    """
    rows = rows.thinned(max(1000, _RANKED_VALUES // fuser.n_classes))
    found = {}
    for s, (name, spec) in enumerate(config.signals.items()):
        # Context, such as the hour, is the same on neighbouring rows, so it cannot rank them.
        if spec.traits.is_learnt or spec.traits.is_memory:
            continue
        scores, used = own_scores(fuser, rows.outputs, s)
        scores = scores[used]
        labels = rows.labels[used]
        bars = np.full(fuser.n_classes, -np.inf)
        is_positive = rows.is_true(fuser.n_classes)[used]
        for k in np.flatnonzero(is_positive.any(axis=0)).tolist():
            if fuser.multi_label:
                bars[k] = _high_end(scores[labels[:, k] == 0, k])
            else:
                is_other = np.arange(len(bars)) != k
                np.maximum(bars, _high_end(scores[is_positive[:, k]]), out=bars, where=is_other)
        counts = (is_positive & (scores <= bars)).sum(axis=0), is_positive.sum(axis=0)
        found[name] = _upper_bounds(config, *counts)
    return found


def _high_end(scores: np.ndarray) -> np.ndarray | float:
    """Return, along the first axis, the score that `OUTRANKED_BY` of the rows reach."""
    return np.sort(scores, axis=0)[int((1 - OUTRANKED_BY) * len(scores))] if len(scores) else np.inf


def _upper_bounds(config: Config, n_failed: np.ndarray, n_rows: np.ndarray) -> dict[str, float]:
    """Return, by class, the upper end of the Agresti-Coull interval, if it is worth testing."""
    share = (n_failed + 2) / (n_rows + 4)
    bounds = share + 2 * np.sqrt(share * (1 - share) / (n_rows + 4))
    useful = np.flatnonzero(bounds < _HIGHEST_USEFUL_BOUND)
    return {config.classes[k]: round(float(bounds[k]), 3) for k in useful}


def fingerprint(outputs: Outputs, config: Config) -> np.ndarray:
    """Return a bottom-k sketch (Broder 1997): the lowest hashes of the rows that occur once."""
    return _lone_hashes(outputs, config)[:_SKETCH_SIZE]


def share_fitted_on(sketch: np.ndarray | None, outputs: Outputs, config: Config) -> float:
    """Estimate the share of these rows that were among those with this fingerprint."""
    if sketch is None or len(sketch) < 8:
        return 0.0
    hashes = _lone_hashes(outputs, config)
    # Below the sketch's last hash it lists every fit row, so those rows are a fair sample.
    sample = hashes[hashes <= sketch[-1]] if len(sketch) == _SKETCH_SIZE else hashes
    found = int(np.isin(sample, sketch).sum())
    return found / len(sample) if found >= 3 else 0.0


def _lone_hashes(outputs: Outputs, config: Config) -> np.ndarray:
    hashes = np.zeros(outputs.n_rows, np.uint32)
    for x, spec in zip(outputs.values, config.signals.values(), strict=True):
        if x is not None and not (spec.traits.is_category or spec.traits.is_memory):
            # The lowest bits are dropped, since they need not survive a trip through a CSV file.
            bits = np.nan_to_num(x[:, :_SKETCH_COLUMNS]).astype(np.float32).view(np.uint32)
            for column in bits.T >> np.uint32(6):
                hashes = (hashes ^ column) * np.uint32(0x9E3779B1)
                hashes ^= hashes >> np.uint32(15)
    distinct, counts = np.unique(hashes, return_counts=True)
    return distinct[counts == 1]
