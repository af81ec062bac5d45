"""The prior: as declared, as counted, and where files hold the classes in other shares.

A log's rows need no reweighting, since its classes are as frequent as they truly are.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from edgefuse.config.spec import Config
from edgefuse.fitting.rows import Rows
from edgefuse.fusion.rule import head_shape
from edgefuse.fusion.softmax import as_heads, by_class, log_softmax


def declared_log_prior(
    prior: str | dict[str, float] | Sequence[float], names: Sequence[str], as_odds: bool = False
) -> np.ndarray:
    """Return a declared prior as logarithms, or as log-odds: float32 in the order of `names`."""
    if isinstance(prior, dict):
        prior = [prior[name] for name in names]
    shares = np.full(len(names), 0.5) if isinstance(prior, str) else np.array(prior)
    logs = np.log(shares / (1 - shares)) if as_odds else log_softmax(np.log(shares))
    return logs.astype(np.float32)


def smoothed_log_prior(rows: Rows, n_classes: int) -> np.ndarray:
    """Return log class frequencies (classes,); with several labels, each one's log-odds.

    They are shrunk by the likeliest Dirichlet prior (empirical Bayes): towards even shares, or with
    several labels towards the rate of them all.
    """
    from scipy.special import gammaln

    if rows.multi_label:
        counts = np.stack([rows.weights @ (rows.labels == answer) for answer in (0, 1)], axis=1)
        usual = (counts.sum(axis=0, dtype=float) + 0.5) / (counts.sum() + 1) * 4
    else:
        counts = np.bincount(rows.labels, rows.weights, n_classes)[None]
        usual = np.ones(n_classes)

    def log_beta(x: np.ndarray) -> np.ndarray:
        return gammaln(x).sum(axis=-1) - gammaln(x.sum(axis=-1))

    tried = 0.5 * 3.0 ** np.arange(8)[:, None, None] * usual
    counts = counts + tried[(log_beta(counts + tried) - log_beta(tried)).sum(axis=1).argmax()]
    shares = counts[:, 1] / counts[:, 0] if rows.multi_label else counts[0] / counts.sum()
    return np.log(shares).astype(np.float32)


def enrichment(config: Config, rows: Rows) -> np.ndarray:
    """Return log-odds (rows, classes) by which the choice of rows favours each class.

    As a fixed offset, it undoes that choice (Prentice and Pyke 1979).
    """
    is_chosen, excess = _log_excess(config, rows)
    log_odds = by_class(excess - excess[:, :1], config.multi_label)
    return (is_chosen * log_odds).astype(np.float32)


def field_weights(config: Config, rows: Rows) -> np.ndarray:
    """Return weights (rows, heads) that give the declared prior; 0 where a label is unknown."""
    is_chosen, excess = _log_excess(config, rows)
    truth = rows.labels_by_head
    own_excess = is_chosen * excess[np.arange(len(excess)), truth]
    return rows.weights[:, None] * (truth >= 0) * np.exp(-own_excess)


def _log_excess(config: Config, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    """Return bool (rows, 1), the rows of files, and the log of their shares over the prior.

    The second is (heads, classes per head).
    """
    is_chosen = np.ones(len(rows), bool) if rows.from_log is None else ~rows.from_log
    counts = np.full(head_shape(len(config.classes), config.multi_label), 0.5)
    if config.prior is None:
        return is_chosen[:, None], 0 * counts
    truth = rows.labels_by_head
    weights = (rows.weights * is_chosen)[:, None] * (truth >= 0)
    np.add.at(counts, (np.arange(len(counts)), truth), weights)
    declared = declared_log_prior(config.prior, config.classes, config.multi_label)
    excess = log_softmax(np.log(counts)) - log_softmax(as_heads(declared, config.multi_label))
    return is_chosen[:, None], excess
