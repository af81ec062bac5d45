"""Recalibration: a small correction to the fused log-odds for each site and task."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from edgefuse import metrics
from edgefuse.artifact import Artifact, Correction
from edgefuse.errors import ArtifactError
from edgefuse.fitting.loss import LogLoss, by_class, clearly_better
from edgefuse.fitting.regression import Regression
from edgefuse.fitting.rows import HeldOut, Rows, random_sample
from edgefuse.fitting.rules import fit_rules
from edgefuse.fitting.scaling import centring
from edgefuse.fusion.outputs import any_in_row
from edgefuse.fusion.softmax import FEW_CLASSES, capped_softmax
from edgefuse.runtime.batch import Batch
from edgefuse.runtime.block import Circumstances
from edgefuse.runtime.scope import Scopes

LEAST_ROWS = 20
_PENALTIES = (1000.0, 100.0, 30.0, 10.0, 3.0, 1.0, 0.3, 0.1, 0.03)
_OFFSET_SIZE, _SCALE_PENALTY = 1.5, 2.0
_MOST_VALUES = 1_000_000


@dataclass
class CorrectionTrial:
    """What came of one site and task, on held-out rows; "" stands for any."""

    site: str
    task: str
    n_rows: int
    kept: bool = False
    log_loss_before: float | None = None
    log_loss_after: float | None = None
    ece_before: float | None = None
    ece_after: float | None = None
    warnings: tuple[str, ...] = ()


@dataclass
class Recalibration:
    """The artifact with the corrections that helped, and what came of each."""

    artifact: Artifact
    outcomes: list[CorrectionTrial]

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the new artifact."""
        return self.artifact.save(path)


def recalibrate(artifact: Artifact, rows: Rows, site: str = "", task: str = "") -> Recalibration:
    """Fit a correction for each site and task in the rows, and keep those that help.

    `site` and `task` stand in for rows that name none.
    """
    if not artifact.calibrated:
        raise ArtifactError(
            "this artifact is not calibrated yet. Run `edgefuse fit CONFIG LOG` first."
        )
    circumstances = Circumstances.of(rows, site, task)
    # Rows are replayed as they were decided, so that history is filled in.
    outputs = Batch(
        Scopes(artifact), rows.outputs, circumstances, early_exit=False, watch=False
    ).outputs
    sites, tasks = (
        np.broadcast_to(x, len(rows))[rows.has_label]
        for x in (circumstances.site, circumstances.task)
    )
    rows = replace(rows, outputs=outputs).labelled()
    corrections, outcomes = {(c.site, c.task): c for c in artifact.corrections}, []
    for site, task in sorted(set(zip(sites.tolist(), tasks.tolist(), strict=True))):
        own = (sites == site) & (tasks == task) & any_in_row(rows.outputs.present)
        outcome, correction = _correct(artifact, rows.take(own), site, task)
        outcomes.append(outcome)
        if correction is not None:
            corrections[site, task] = correction
    if any(outcome.kept for outcome in outcomes):
        origin = artifact.enrolled_from or artifact.id
        artifact = replace(artifact, corrections=tuple(corrections.values()), enrolled_from=origin)
    return Recalibration(artifact, outcomes)


def _correct(
    artifact: Artifact, rows: Rows, site: str, task: str
) -> tuple[CorrectionTrial, Correction | None]:
    general = artifact.fuser
    if len(rows) < LEAST_ROWS:
        note = f"needs at least {LEAST_ROWS} labelled rows"
        return CorrectionTrial(site, task, len(rows), warnings=(note,)), None
    most = max(2000, _MOST_VALUES // general.n_classes)
    rows = rows.take(random_sample(len(rows), most, seed=0)).labelled()
    scores, log_loss = (
        general.scores(rows.outputs)[0],
        LogLoss.of(rows.labels, rows.weights, general.log_prior),
    )
    problems = [_Problem(scores, log_loss, rest) for _, rest in rows.splits]

    def assess(found: np.ndarray) -> tuple[np.ndarray, float, float]:
        probabilities = capped_softmax(found, general.cap)
        losses = metrics.row_log_loss(probabilities, rows.labels)
        ece = metrics.ece(probabilities, rows.labels, rows.weights)
        return losses, float(np.average(losses, weights=rows.weights)), ece

    tried = []
    for penalty in _PENALTIES:
        fusers = [general.compose(*problem.solve(penalty)) for problem in problems]
        held = HeldOut.of(rows, [own for own, _ in rows.splits], fusers)
        tried.append((*assess(held.scores(rows.outputs)[0]), penalty, held))
    losses, loss, ece, penalty, held = min(tried, key=lambda one: one[1])
    in_force = artifact.calibration(site, task)[0]
    old_losses, old_loss, old_ece = assess(in_force.scores(rows.outputs)[0])
    # The best of several tries wins a little by luck alone.
    kept = clearly_better(losses, old_losses, replace(rows, cluster=None), 0.02, 1.5)
    outcome = CorrectionTrial(site, task, len(rows), kept, old_loss, loss, old_ece, ece)
    if not kept:
        return outcome, None
    weights, offset = _Problem(scores, log_loss, np.arange(len(rows))).solve(penalty)
    config = replace(artifact.config, prior=None)  # these rows come from where it runs
    rules, warnings = fit_rules(config, general.compose(weights, offset), held, artifact.early_exit)
    correction = Correction(site, task, weights, offset, rules, len(rows))
    return replace(outcome, warnings=tuple(warnings)), correction


class _Problem:
    """A temperature, plus a matrix and offsets that are shrunk towards nothing."""

    def __init__(self, scores: np.ndarray, log_loss: LogLoss, rows: np.ndarray) -> None:
        log_loss, n_classes = log_loss.take(rows), scores.shape[1]
        centred = by_class(scores[rows] - scores[rows].mean(axis=1, keepdims=True))
        self._projection = np.zeros((n_classes, 0), np.float32)
        if n_classes <= FEW_CLASSES:
            self._projection = centring(log_loss.seen) / max(float(centred.std()), 1e-6)
        inputs = np.vstack(
            (self._projection.T @ centred, np.full(len(rows), _OFFSET_SIZE, np.float32))
        )
        self._regression = Regression(log_loss, centred, centred[None], inputs)

    def solve(self, penalty: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the weights and offset for `Fuser.compose`."""
        regression = self._regression
        regression.fit(penalty, _SCALE_PENALTY, np.array([-0.99]))
        weights = np.full(len(self._projection), 1 + regression.amounts[0], np.float32)
        if self._projection.size:
            weights = np.diag(weights) + self._projection @ regression.weights[:, :-1].T
        return weights, _OFFSET_SIZE * regression.weights[:, -1]
