"""What a user would otherwise build from calibrated signals.

Each rule takes `probabilities` (signals, rows, classes), `quality` (rows, signals) and `prior`
(classes,) or (rows, classes), and returns fused probabilities (rows, classes). A quality of 0 or
False marks a missing signal, whose probabilities may be NaN. A row with no signal gets the prior.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from edgefuse import metrics
from edgefuse.evaluation.replayer import Replayer
from edgefuse.evaluation.result import RivalScores
from edgefuse.fusion.softmax import softmax

_FLOOR = 1e-12


def average(probabilities: np.ndarray, quality: np.ndarray, prior: np.ndarray) -> np.ndarray:
    """The mean of the signals that are present."""
    return quality_weighted_mean(probabilities, quality > 0, prior)


def quality_weighted_mean(
    probabilities: np.ndarray, quality: np.ndarray, prior: np.ndarray
) -> np.ndarray:
    """The mean of the signals, each counted by its quality."""
    total = np.einsum("srk,rs->rk", _filled(probabilities, quality, prior), quality)
    weight = quality.sum(axis=1, keepdims=True)
    return np.where(weight > 0, total / np.maximum(weight, _FLOOR), prior)


def naive_bayes(probabilities: np.ndarray, quality: np.ndarray, prior: np.ndarray) -> np.ndarray:
    """The product of the signals as if they were independent, with the prior counted once."""
    ratios = np.maximum(_filled(probabilities, quality, prior), _FLOOR) / prior
    return softmax(np.log(prior) + np.log(ratios).sum(axis=0))


def dempster_shafer(
    probabilities: np.ndarray, quality: np.ndarray, prior: np.ndarray, ignorance: float = 0.1
) -> np.ndarray:
    """Dempster's rule, with the mass left on "any class" shared out by the prior.

    A signal puts `quality * (1 - ignorance)` of its mass on single classes and the rest on "any
    class". With no ignorance the rule would be a plain product.
    """
    belief = (1 - ignorance) * quality.T[:, :, None].astype(float)
    plausible = belief * _filled(probabilities, quality, prior) + (1 - belief)
    undecided = (1 - belief).prod(axis=0)
    mass = plausible.prod(axis=0) - undecided + undecided * prior
    return mass / mass.sum(axis=1, keepdims=True)


def _filled(probabilities: np.ndarray, quality: np.ndarray, prior: np.ndarray) -> np.ndarray:
    return np.where(quality.T[:, :, None] > 0, probabilities, prior.astype(float))


RIVALS: dict[str, Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]] = {
    "average": average,
    "quality-weighted mean": quality_weighted_mean,
    "naive Bayes": naive_bayes,
    "Dempster-Shafer": dempster_shafer,
}


def head_to_head(replayer: Replayer, bins: int) -> dict[str, dict[str, RivalScores]]:
    """Set edgefuse beside the usual rules, which are given the same calibrated signals."""
    truth = replayer.truth
    outputs = replayer.rows.outputs
    fuser = replayer.artifact.fuser
    batches = [replayer.alone(s) for s in range(len(outputs.values))]
    alone = np.array([truth.table(batch.probabilities) for batch in batches])
    prior = truth.table(np.broadcast_to(fuser.prior, batches[0].probabilities.shape))
    used = np.any([batch.used for batch in batches], axis=0)
    trust = outputs.trust(used) * fuser.quality
    draws = np.random.default_rng(1).random(trust.shape) + (trust == 0)
    survives = draws <= np.maximum(draws.min(axis=1, keepdims=True), 0.5)

    def scores_of(table: np.ndarray) -> RivalScores:
        table = np.clip(table, 0, 1)
        known = (truth.values, truth.weights)
        ece = metrics.ece(table if truth.columns is None else table[:, 1], *known, bins=bins)
        return RivalScores(metrics.accuracy(table, *known), metrics.log_loss(table, *known), ece)

    best = int(np.argmin([scores_of(table).log_loss for table in alone]))
    tables = {}
    for name, keep in (("recorded", trust > 0), ("dropped", survives & (trust > 0))):
        quality = (trust * keep)[truth.rows]
        if truth.columns is not None:
            quality = quality * fuser.sees.T[truth.columns]
        fused = {
            "best single signal": np.where(quality[:, best, None] > 0, alone[best], prior),
            **{rival: fuse(alone, quality, prior) for rival, fuse in RIVALS.items()},
            "edgefuse": truth.table(replayer.with_only(keep, early_exit=False).probabilities),
        }
        tables[name] = {rule: scores_of(table) for rule, table in fused.items()}
    return tables
