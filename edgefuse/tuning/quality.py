"""Fitting some of the signals on outputs that are already known, and scoring the result."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property
from statistics import fmean

import numpy as np

from edgefuse.config.checks import check_config
from edgefuse.evaluation.answers import Answers
from edgefuse.evaluation.replayer import Replayer
from edgefuse.fitting.pipeline import calibrate, uncalibrated
from edgefuse.fitting.rows import Rows
from edgefuse.fitting.setup import Setup
from edgefuse.tuning.loss import rule_loss, weighted_losses
from edgefuse.tuning.result import Quality

_MOST_ROWS = 3000  # to score on: each sensor's faults are replayed on all of them


class Refit:
    """A fit of some signals, with a `Replayer` for each fold on the rows that it went without.

    Raises `ConfigError` or `DataError` if those signals cannot serve the config.
    """

    def __init__(
        self,
        setup: Setup,
        rows: Rows,
        signals: Collection[str],
        early_exit: float | None = None,
        costs_ms: Mapping[str, float] | None = None,
    ) -> None:
        kept = [s for s, name in enumerate(setup.config.signals) if name in signals]
        setup = setup.only(signals)
        config = replace(setup.config, fusion=replace(setup.config.fusion, early_exit=early_exit))
        check_config(config)
        self.artifact, held = calibrate(
            replace(setup, config=config),
            replace(rows, outputs=rows.outputs.select(kept)),
            costs_ms,
        )
        # History is written into these rows already, and their folds would break it up.
        scored = replace(held.rows.thinned(_MOST_ROWS), time=None)
        self.cluster = scored.cluster
        self._folds = [np.flatnonzero(scored.fold == i) for i in range(len(held.fusers))]
        self._replayers = [
            Replayer(replace(self.artifact, fuser=fuser), scored.take(own))
            for fuser, own in zip(held.fusers, self._folds, strict=True)
            if len(own)
        ]

    @property
    def can_exit_early(self) -> bool:
        plan = self.artifact.early_exit
        return plan is not None and bool((plan.doubt_limits >= 0).any())

    @cached_property
    def losses(self) -> np.ndarray:
        """Each row's weighted loss (rows, 2): with sensors that now and then fail, and without."""
        losses = np.zeros((sum(map(len, self._folds)), 2))
        for rows, (answers, own) in zip(filter(len, self._folds), self._scored, strict=True):
            np.add.at(losses, rows[answers.truth.rows], own)
        return losses

    @cached_property
    def _scored(self) -> list[tuple[Answers, np.ndarray]]:
        """Each fold's answers, and their `weighted_losses`."""
        scored = []
        for replayer in self._replayers:
            answers = replayer.answers(replayer.decide())
            scored.append((answers, weighted_losses(replayer, answers)))
        return scored

    @cached_property
    def quality(self) -> Quality:
        answers = [own for own, _ in self._scored]
        losses = [own[:, 0] for _, own in self._scored]
        names = ("log_loss", "right", "acted", "acted_wrongly")
        return Quality(
            float(np.concatenate(losses).mean()),
            tuple(map(fmean, losses)),
            *(self._mean([getattr(own, name) for own in answers]) for name in names),
        )

    def loss_with(self, signals: Collection[str]) -> float:
        """Guess the loss of a fit of only these signals, by hiding the others from this one."""
        keep = np.array([name in signals for name in self.artifact.config.signals])
        answers = [(r, r.answers(r.with_only(keep, early_exit=False))) for r in self._replayers]
        # Limits are validated for few sets, and the rest all ask: log loss tells those apart.
        return self._mean([rule_loss(r, own) + own.log_loss / 100 for r, own in answers])

    def _mean(self, by_fold: list[np.ndarray]) -> float:
        weights = np.concatenate([replayer.truth.weights for replayer in self._replayers])
        return float(np.average(np.concatenate(by_fold), weights=weights))


def answers_at_face_value(setup: Setup, rows: Rows) -> np.ndarray:
    """Return bool (rows, classes): the labels that a config gives before it has been fitted."""
    return Replayer(uncalibrated(setup), rows, watches=False).decide().label_matrix
