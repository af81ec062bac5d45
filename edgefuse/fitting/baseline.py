"""What the fit rows were like, so that the monitor can tell when later ones differ."""

from __future__ import annotations

import numpy as np

from edgefuse.config.spec import Config
from edgefuse.fitting.rows import Rows
from edgefuse.fusion.fuser import Fuser
from edgefuse.fusion.spread import CLEAR_EVIDENCE, OUTRANKED_BY, odds_ratios, own_scores, spread_of

_SPREAD_VALUES, _CLASS_VALUES, _RANKED_VALUES = 100_000, 2_000_000, 200_000


def output_spreads(config: Config, fuser: Fuser, rows: Rows) -> dict[str, np.ndarray]:
    """Return how each signal's outputs are spread, with the classes as frequent as in the field."""
    most = max(1000, _SPREAD_VALUES // fuser.n_classes)
    weights = np.ones(len(rows))
    if config.prior is not None:
        rows = rows.take(rows.has_label)
        weights = rows.weights * _to_prior(rows, fuser.prior.astype(np.float64))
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
    labels = rows.labels
    row, k = np.nonzero(labels == 1) if fuser.multi_label else (np.arange(len(rows)), labels)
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
    rows, found = rows.thinned(max(1000, _RANKED_VALUES // fuser.n_classes)), {}
    for s, (name, spec) in enumerate(config.signals.items()):
        # Context, such as the hour, is the same on neighbouring rows, so it cannot rank them.
        if spec.traits.is_learnt or spec.traits.is_memory:
            continue
        scores, used = own_scores(fuser, rows.outputs, s)
        scores, labels = scores[used], rows.labels[used]
        bars = np.full(fuser.n_classes, -np.inf)
        is_case = labels == 1 if fuser.multi_label else labels[:, None] == np.arange(len(bars))
        for k in np.flatnonzero(is_case.any(axis=0)).tolist():
            if fuser.multi_label:
                bars[k] = _high_end(scores[labels[:, k] == 0, k])
            else:
                is_other = np.arange(len(bars)) != k
                np.maximum(bars, _high_end(scores[is_case[:, k]]), out=bars, where=is_other)
        counts = (is_case & (scores <= bars)).sum(axis=0), is_case.sum(axis=0)
        found[name] = _upper_bounds(config, *counts)
    return found


def _high_end(scores: np.ndarray) -> np.ndarray | float:
    """Return, along the first axis, the score that `OUTRANKED_BY` of the rows reach."""
    return np.sort(scores, axis=0)[int((1 - OUTRANKED_BY) * len(scores))] if len(scores) else np.inf


def _upper_bounds(config: Config, n_failed: np.ndarray, n_rows: np.ndarray) -> dict[str, float]:
    """Return, by class, the upper end of the Agresti-Coull interval, if it is worth testing."""
    share = (n_failed + 2) / (n_rows + 4)
    bounds = share + 2 * np.sqrt(share * (1 - share) / (n_rows + 4))
    return {config.classes[k]: round(float(bounds[k]), 3) for k in np.flatnonzero(bounds < 0.7)}


def _to_prior(rows: Rows, prior: np.ndarray) -> np.ndarray:
    """Return each row's importance weight, (rows,), for the declared prior."""
    if rows.labels.ndim == 1:
        return prior[rows.labels] / np.bincount(rows.labels, rows.weights)[rows.labels]
    is_true, is_false = rows.labels == 1, rows.labels == 0
    found = (is_true.sum(axis=0) + 0.5) / ((is_true | is_false).sum(axis=0) + 1)
    log_weights = is_true @ np.log(prior / found) + is_false @ np.log((1 - prior) / (1 - found))
    return np.exp(log_weights - log_weights.max())
