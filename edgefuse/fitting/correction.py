"""Recalibration: a small correction to the fused log-odds for each site and task."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from edgefuse import metrics
from edgefuse.artifact import Artifact, Correction
from edgefuse.errors import ArtifactError
from edgefuse.fitting.held_out import HeldOut
from edgefuse.fitting.loss import Targets, by_class, clearly_better
from edgefuse.fitting.regression import Regression
from edgefuse.fitting.rows import random_sample
from edgefuse.fitting.rules import fit_rules
from edgefuse.fitting.sample import Sample
from edgefuse.fitting.scaling import centring
from edgefuse.fusion.outputs import any_in_row
from edgefuse.fusion.softmax import FEW_CLASSES, capped_softmax
from edgefuse.runtime.batch import Batch, Circumstances
from edgefuse.runtime.scope import Scopes

LEAST_ROWS = 20
_PENALTIES = (1000.0, 100.0, 30.0, 10.0, 3.0, 1.0, 0.3, 0.1, 0.03)
_OFFSET_SIZE, _SCALE_PENALTY = 1.5, 2.0
_MOST_VALUES = 1_000_000


@dataclass
class Outcome:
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
    outcomes: list[Outcome]

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the new artifact."""
        return self.artifact.save(path)


def recalibrate(
    artifact: Artifact, sample: Sample, site: str = "", task: str = ""
) -> Recalibration:
    """Fit a correction for each site and task in the sample, and keep those that help.

    `site` and `task` stand in for rows that name none.
    """
    if not artifact.calibrated:
        raise ArtifactError(
            "this artifact is not calibrated yet. Run `edgefuse fit CONFIG LOG` first."
        )
    circumstances = Circumstances.of(sample, site, task)
    # Rows are replayed as they were decided, so that history is filled in.
    outputs = Batch(Scopes(artifact), sample.outputs, circumstances, early_exit=False).outputs
    sites, tasks = (
        np.broadcast_to(x, sample.labels.shape)[sample.labels >= 0]
        for x in (circumstances.site, circumstances.task)
    )
    sample = replace(sample, outputs=outputs).labelled()
    corrections, outcomes = {(c.site, c.task): c for c in artifact.corrections}, []
    for site, task in sorted(set(zip(sites.tolist(), tasks.tolist(), strict=True))):
        outcome, correction = _correct(
            artifact, sample.take((sites == site) & (tasks == task)), site, task
        )
        outcomes.append(outcome)
        if correction is not None:
            corrections[site, task] = correction
    if any(outcome.kept for outcome in outcomes):
        artifact = replace(artifact, corrections=tuple(corrections.values()), enrolled_from=None)
    return Recalibration(artifact, outcomes)


def _correct(
    artifact: Artifact, sample: Sample, site: str, task: str
) -> tuple[Outcome, Correction | None]:
    general = artifact.fuser
    sample = sample.take(any_in_row(sample.outputs.present))
    if len(sample.labels) < LEAST_ROWS:
        note = f"needs at least {LEAST_ROWS} labelled rows"
        return Outcome(site, task, len(sample.labels), warnings=(note,)), None
    most = max(2000, _MOST_VALUES // general.n_classes)
    sample = sample.take(random_sample(len(sample.labels), most, seed=0))
    rows, scores = sample.rows(), general.scores(sample.outputs)[0]
    folds = [np.flatnonzero(rows.folds == fold) for fold in range(rows.folds.max() + 1)]
    targets = Targets.of(rows, general.log_prior)
    problems = [
        _Problem(scores, targets, np.flatnonzero(rows.folds != fold)) for fold in range(len(folds))
    ]

    def assess(found: np.ndarray) -> tuple[np.ndarray, float, float]:
        probabilities = capped_softmax(found, general.cap)
        losses = metrics.row_log_loss(probabilities, rows.labels)
        return (
            losses,
            float(np.average(losses, weights=rows.weights)),
            metrics.ece(probabilities, rows.labels, rows.weights),
        )

    tried = []
    for penalty in _PENALTIES:
        held = HeldOut.of(
            rows, folds, [general.compose(*problem.solve(penalty)) for problem in problems]
        )
        tried.append((*assess(held.scores(rows.outputs)[0]), penalty, held))
    losses, loss, ece, penalty, held = min(tried, key=lambda one: one[1])
    old_losses, old_loss, old_ece = assess(
        artifact.calibration(site, task)[0].scores(rows.outputs)[0]
    )
    # The best of several tries wins a little by luck alone.
    kept = clearly_better(losses, old_losses, replace(rows, groups=None), 0.02, 1.5)
    outcome = Outcome(site, task, len(rows), kept, old_loss, loss, old_ece, ece)
    if not kept:
        return outcome, None
    weights, offset = _Problem(scores, targets, np.arange(len(rows))).solve(penalty)
    config = replace(artifact.config, prior=None)  # these rows come from where it runs
    rules, warnings = fit_rules(
        config, general.compose(weights, offset), held, sample, artifact.early_exit
    )
    return replace(outcome, warnings=tuple(warnings)), Correction(
        site, task, weights, offset, rules, len(rows)
    )


class _Problem:
    """A temperature, plus a matrix and offsets that are shrunk towards nothing."""

    def __init__(self, scores: np.ndarray, targets: Targets, rows: np.ndarray) -> None:
        targets, n_classes = targets.take(rows), scores.shape[1]
        centred = by_class(scores[rows] - scores[rows].mean(axis=1, keepdims=True))
        self._reading = np.zeros((n_classes, 0), np.float32)
        if n_classes <= FEW_CLASSES:
            self._reading = centring(targets.seen) / max(float(centred.std()), 1e-6)
        inputs = np.vstack(
            (self._reading.T @ centred, np.full(len(rows), _OFFSET_SIZE, np.float32))
        )
        self._regression = Regression(targets, centred, centred[None], inputs)

    def solve(self, penalty: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the weights and offset for `Fuser.compose`."""
        regression = self._regression
        regression.fit(penalty, _SCALE_PENALTY, np.array([-0.99]))
        weights = np.full(len(self._reading), 1 + regression.amounts[0], np.float32)
        if self._reading.size:
            weights = np.diag(weights) + self._reading @ regression.weights[:, :-1].T
        return weights, _OFFSET_SIZE * regression.weights[:, -1]
