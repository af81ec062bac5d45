"""Weights that follow each signal's entropy and its agreement with the others, where that helps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from edgefuse.fitting.dropout import SignalDropout
from edgefuse.fitting.loss import LogLoss, clearly_better, minimise, row_losses
from edgefuse.fitting.rows import Rows
from edgefuse.fusion.fuser import Fuser
from edgefuse.fusion.pooling import trust_cues, trust_factors

_VALUES = 600_000
_PENALTY = 3.0
_LEAST_GAIN = 0.05  # these weights cost the runtime its single matrix product


def fit_trust(folds: Sequence[tuple[Rows, Fuser]], names: Sequence[str]) -> np.ndarray | None:
    """Return `Fuser.trust` from each fold's held-out rows and fuser, if it clearly helps."""
    log_prior = folds[0][1].log_prior
    most = max(200, _VALUES // (len(folds) * len(names) * len(log_prior)))
    added, cues, parts = [], [], []
    clusters: list[np.ndarray] = []
    for rows, fuser in folds:
        rows = rows.thinned(most // 2)
        dropout = SignalDropout.of(len(rows), names, 2 * len(rows))
        copies = dropout.applied(rows)
        alone, quality = fuser.alone(copies.outputs)
        gated = fuser.evidence(copies.outputs)
        added.append((gated - gated.mean(axis=2, keepdims=True)).swapaxes(1, 2))
        cues.append(np.swapaxes(trust_cues(alone.swapaxes(0, 1), quality > 0, log_prior), 1, 2))
        parts.append(copies)
        clusters.append(
            dropout.rows + sum(map(len, clusters)) if copies.cluster is None else copies.cluster
        )
    evidence, cue = np.concatenate(added, axis=2), np.concatenate(cues, axis=2)
    every = replace(Rows.concatenate(parts), cluster=np.concatenate(clusters))
    log_loss = LogLoss.of(every.labels, every.weights, log_prior)
    half = np.repeat(np.arange(len(parts)) % 2, [len(part) for part in parts])

    def scores(slopes: np.ndarray, evidence: np.ndarray, cue: np.ndarray) -> np.ndarray:
        factors = trust_factors(cue, slopes[..., None])
        return np.einsum("sr,skr->kr", factors, evidence) + log_prior[:, None]

    def fit(copies: np.ndarray) -> np.ndarray:
        some, hints, wanted = evidence.take(copies, 2), cue.take(copies, 2), log_loss.take(copies)

        def loss(point: np.ndarray) -> tuple[float, np.ndarray]:
            slopes = point.reshape(3, -1)
            value, by_score = wanted.with_slopes(scores(slopes, some, hints))
            by_log = np.einsum("kr,skr->sr", by_score, some) * trust_factors(
                hints, slopes[..., None]
            )
            slope = np.einsum("csr,sr->cs", hints, by_log).ravel() + _PENALTY * point
            return value + 0.5 * _PENALTY * float(point @ point), slope

        return minimise(loss, np.zeros(3 * len(names)), (-5, 5), 1e-4).reshape(3, -1)

    plain = row_losses(scores(np.zeros((3, len(names)), np.float32), evidence, cue).T, every.labels)
    slopes = fit(np.arange(len(every)))
    losses = row_losses(scores(slopes, evidence, cue).T, every.labels)
    if not clearly_better(losses, plain, every, _LEAST_GAIN):
        return None  # not even on the rows that it was fitted on
    for side in (0, 1):
        own = np.flatnonzero(half == side)
        found = scores(fit(np.flatnonzero(half != side)), evidence.take(own, 2), cue.take(own, 2))
        losses[own] = row_losses(found.T, every.labels[own])
    return slopes if clearly_better(losses, plain, every, _LEAST_GAIN) else None
