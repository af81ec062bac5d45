"""Recalibration: a small correction to the fused log-odds for each site and task."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from edgefuse import metrics
from edgefuse.artifact import Artifact, Correction
from edgefuse.errors import ArtifactError
from edgefuse.fitting.estimator.loss import LogLoss
from edgefuse.fitting.estimator.regression import (
    MOST_MATRIX_CLASSES,
    Regression,
    centring,
    constant_inputs,
)
from edgefuse.fitting.held_out import HeldOut
from edgefuse.fitting.identity.strangers import with_strangers
from edgefuse.fitting.prior import enrichment
from edgefuse.fitting.rows import Rows
from edgefuse.fitting.rules.build import fit_rules, has_one_class
from edgefuse.fitting.selection import is_better
from edgefuse.fusion.fuser import Fuser
from edgefuse.fusion.softmax import YES, as_heads, capped, softmax
from edgefuse.runtime.pipeline import replay
from edgefuse.runtime.readings import RowMetadata, split
from edgefuse.runtime.scope import Scopes

LEAST_ROWS = 20
_MOST_VALUES = 1_000_000  # rows times classes, to fit on
# Enough rows show a real gain of 1% even at a healthy site, whose monitor would then start afresh.
_LEAST_GAIN = 0.02
_LEAST_SCALE = 0.01  # a correction never turns the evidence round
# With one label: the ridge penalties that are tried on the matrix, and that on the temperature.
_PENALTIES = (1000.0, 100.0, 30.0, 10.0, 3.0, 1.0, 0.3, 0.1, 0.03)
_SCALE_PENALTY = 2.0
_OFFSET_SIZE = 1.5  # the constant input, so that offsets are shrunk less than the matrix
# With several labels: how far the classes' scales and offsets usually differ.
_CLASS_SPREAD = np.array([0.1, 0.5])

Parameters = tuple[np.ndarray, np.ndarray]  # the weights and offset for `Fuser.compose`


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
    notes: tuple[str, ...] = ()  # about rows that were left out

    @property
    def warnings(self) -> list[str]:
        own = (f"{o.site or '(any)'}: {warning}" for o in self.outcomes for warning in o.warnings)
        return [*self.notes, *own]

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
    metadata = RowMetadata.of(replace(rows, group=rows.streams), artifact.config, site, task)
    # Rows are replayed as they were decided, so that history is filled in.
    outputs = replay(
        Scopes(artifact), rows.outputs, metadata, early_exit=False, watch=False
    ).outputs
    scopes = split(np.flatnonzero(rows.has_label), metadata.site, metadata.task)
    index_among_labelled = np.cumsum(rows.has_label) - 1
    rows = replace(rows, outputs=outputs).labelled()
    corrections = {(c.site, c.task): c for c in artifact.corrections}
    outcomes = []
    for (site, task), own in scopes:
        held = HeldOut.of(rows, [index_among_labelled[own]], [artifact.fuser])
        outcome, correction = _correct(artifact, held, site, task)
        outcomes.append(outcome)
        if correction is not None:
            corrections[site, task] = correction
    if any(outcome.kept for outcome in outcomes):
        artifact = artifact.amended(corrections=tuple(corrections.values()))
    return Recalibration(artifact, outcomes, rows.notes)


def refitted_corrections(
    artifact: Artifact, old: Artifact, held: HeldOut | None
) -> tuple[Artifact, list[str]]:
    """Return the artifact with `old`'s corrections fitted again, and notes on any that are not."""
    corrections = []
    notes = []
    for before in old.corrections:
        scope = f"site {before.site or '(any)'}, task {before.task or '(any)'}"
        outcome = CorrectionTrial(before.site, before.task, 0)
        correction = None
        if held is not None:
            own = np.ones(len(held.rows), bool)
            for column, name in ((held.rows.site, before.site), (held.rows.task, before.task)):
                own &= column == name if name else True
            outcome, correction = _correct(artifact, held.take(own), before.site, before.task)
        if correction is not None:
            corrections.append(correction)
            notes += [f"{scope}: {warning}" for warning in outcome.warnings]
        elif outcome.log_loss_after is None:
            notes.append(
                f"The correction for {scope} is lost: {outcome.n_rows} labelled rows from there "
                "are too few to fit it again. Add that log, or run `edgefuse recalibrate`."
            )
        else:
            notes.append(f"The correction for {scope} is dropped, since it no longer helps.")
    return replace(artifact, corrections=tuple(corrections)), notes


def _correct(
    artifact: Artifact, held: HeldOut, site: str, task: str
) -> tuple[CorrectionTrial, Correction | None]:
    """Try a correction on top of `held`'s fusers, which stand in for the artifact's own."""
    config = artifact.config
    general = artifact.fuser
    held = held.take(held.rows.outputs.present.max(axis=1))
    n_rows = len(held.rows)
    if n_rows < LEAST_ROWS or has_one_class(config, held.rows):
        note = f"needs at least {LEAST_ROWS} labelled rows, of more than one class"
        return CorrectionTrial(site, task, n_rows, warnings=(note,)), None
    rows = held.at_most(max(2000, _MOST_VALUES // general.n_classes)).rows.labelled()
    if config.unknown is not None:
        share = float(general.prior[config.classes.index(config.unknown)])
        rows = with_strangers(config, artifact.galleries, rows, share)
    scores = HeldOut(rows, held.fusers).scores(rows.outputs)[0]
    shift = enrichment(config, rows)

    def candidates(some: np.ndarray) -> Iterator[Parameters]:
        fit = _fit_by_class if config.multi_label else _fit_matrices
        return fit(general, rows.take(some), scores[some], shift[some])

    def cross_validated(by_fold: Sequence[Parameters]) -> _Score:
        found = np.empty_like(scores)
        for (own, _), (weights, offset) in zip(rows.splits, by_fold, strict=True):
            found[own] = _corrected(scores[own], weights, offset)
        return _score(general, found + shift, rows)

    tried = list(zip(*(candidates(rest) for _, rest in rows.splits), strict=True))
    best, after = min(enumerate(map(cross_validated, tried)), key=lambda one: one[1].log_loss)
    old = artifact.correction(site, task)
    old_scores = _corrected(scores, old.weights, old.offset) if old else scores
    before = _score(general, old_scores + shift, rows)
    is_worthwhile = after.log_loss < (1 - _LEAST_GAIN) * before.log_loss
    kept = is_worthwhile and is_better(
        after.row_losses, before.row_losses, replace(rows, cluster=None)
    )
    n_rows = int(rows.is_real.sum())
    outcome = CorrectionTrial(
        site, task, n_rows, kept, before.log_loss, after.log_loss, before.ece, after.ece
    )
    if not kept:
        return outcome, None

    # The rule is validated on rows that neither the fuser nor the correction was fitted on.
    assert rows.fold is not None
    checked = HeldOut.of(
        rows,
        [own[rows.fold[own] == i] for own, _ in rows.splits for i in range(len(held.fusers))],
        [fuser.compose(*one) for one in tried[best] for fuser in held.fusers],
    )
    weights, offset = next(islice(candidates(np.arange(len(rows))), best, None))
    corrected = general.compose(weights, offset)
    # A site's own shares of the classes must not change which of them is the normal one.
    decision = replace(config.decision, normal=artifact.rules[""].spec.normal)
    config = replace(config, decision=decision)
    rules, warnings = fit_rules(config, corrected, checked, artifact.early_exit)
    correction = Correction(site, task, weights, offset, rules, n_rows)
    return replace(outcome, warnings=tuple(warnings)), correction


def _corrected(scores: np.ndarray, weights: np.ndarray, offset: np.ndarray) -> np.ndarray:
    return (scores * weights if weights.ndim == 1 else scores @ weights) + offset


class _Score(NamedTuple):
    row_losses: np.ndarray
    log_loss: float
    ece: float


def _score(fuser: Fuser, scores: np.ndarray, rows: Rows) -> _Score:
    """Score log-odds (rows, classes) on every label that is known."""
    heads = capped(softmax(as_heads(scores, fuser.multi_label)), fuser.cap, fuser.floor)
    truth = rows.labels_by_head
    row, head = np.nonzero(truth >= 0)
    claimed = heads[row, head, YES] if fuser.multi_label else heads[row, head]
    losses = metrics.row_log_loss(heads[row, head], truth[row, head])
    row_losses = np.bincount(row, losses) * len(rows) / len(row)
    ece = metrics.ece(claimed, truth[row, head], rows.weights[row])
    return _Score(row_losses, float(np.average(row_losses, weights=rows.weights)), ece)


def _fit_matrices(
    fuser: Fuser, rows: Rows, scores: np.ndarray, shift: np.ndarray
) -> Iterator[Parameters]:
    """Yield a temperature with a matrix and offsets, which are shrunk less each time.

    `scores` and `shift`, a fixed offset, are log-odds (rows, classes).
    """
    loss = LogLoss.of(rows, fuser.log_prior, scores)
    centred = loss.pick(scores - scores.mean(axis=1, keepdims=True))
    projection = np.zeros((fuser.n_classes, 0), np.float32)
    if fuser.n_classes <= MOST_MATRIX_CLASSES:
        projection = centring(loss.seen) / max(float(centred.std()), 1e-6)
    inputs = np.hstack(([projection.T @ centred], _OFFSET_SIZE * constant_inputs(loss)))
    base = centred + shift.T
    regression = Regression(loss, base, centred[None], inputs, _SCALE_PENALTY, _LEAST_SCALE - 1)
    for penalty in _PENALTIES:
        regression.fit(penalty)
        weights = np.full(fuser.n_classes, 1 + regression.amounts[0], np.float32)
        if projection.size:
            weights = np.diag(weights) + projection @ regression.weights[:, :-1].T
        yield weights, _OFFSET_SIZE * regression.weights[:, -1]


def _fit_by_class(
    fuser: Fuser, rows: Rows, scores: np.ndarray, shift: np.ndarray
) -> Iterator[Parameters]:
    """Yield a scale and an offset for each class. The rows show how far to shrink them together."""
    loss = LogLoss.of(rows, fuser.log_prior, scores)
    x = loss.pick(scores)
    patterns = np.array([x, np.ones_like(x)])
    fitted = Regression(
        loss, x + loss.pick(shift), patterns, patterns.swapaxes(0, 1), _SCALE_PENALTY
    )
    fitted.fit(fitted.likeliest_penalties(_CLASS_SPREAD))
    stretch, offset = (fitted.amounts + fitted.weights).T
    yield np.maximum(1 + stretch, _LEAST_SCALE), offset
