"""Rows with the fusers that were fitted without them, on which a fit is judged."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from edgefuse.fitting.rows import Rows, random_sample
from edgefuse.fusion.early_exit import ExitPlan
from edgefuse.fusion.fuser import Fuser
from edgefuse.fusion.outputs import Outputs
from edgefuse.fusion.policy import Judgement, Policy


class HeldOut(NamedTuple):
    """Cross-validated predictions: each of `rows` is scored by the fuser that went without it."""

    rows: Rows
    fusers: Sequence[Fuser]

    @classmethod
    def of(cls, rows: Rows, folds: Sequence[np.ndarray], fusers: Sequence[Fuser]) -> HeldOut:
        """`folds` holds the row indexes that each fuser went without."""
        fold = np.full(len(rows), -1)
        for i, own in enumerate(folds):
            fold[own] = i
        return cls(replace(rows, fold=fold).take(fold >= 0), fusers)

    def take(self, rows: np.ndarray) -> HeldOut:
        return HeldOut(self.rows.take(rows), self.fusers)

    def at_most(self, n_rows: int) -> HeldOut:
        return self.take(random_sample(len(self.rows), n_rows, seed=3))

    def scores(self, outputs: Outputs) -> tuple[np.ndarray, np.ndarray]:
        """Like `Fuser.scores`, for these rows' outputs with any signals hidden."""
        scores = np.empty((outputs.n_rows, self.fusers[0].n_classes), np.float32, order="F")
        used = np.empty((outputs.n_rows, len(outputs.values)), bool)
        for i, fuser in enumerate(self.fusers):
            rows = np.flatnonzero(self.rows.fold == i)
            scores[rows], used[rows] = fuser.scores(outputs.take(rows))
        return scores, used

    def available(self) -> np.ndarray:
        """Return bool (rows, signals): the signals that gave evidence, or could have."""
        used = self.scores(self.rows.outputs)[1]
        return used if self.rows.skipped is None else used | self.rows.skipped

    def judged(
        self, policy: Policy, outputs: Outputs, plan: ExitPlan | None
    ) -> tuple[np.ndarray, Judgement]:
        """Return the log-odds, and what the policy makes of them, as under early exit."""
        scores, used = self.scores(outputs)
        available = used if self.rows.skipped is None else used | self.rows.skipped
        if plan is not None:

            def score(signals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
                scores, used = self.scores(outputs.only(signals))
                return scores, policy.limits(outputs.trust(used)).is_enough

            outputs = outputs.only(~plan.skipped(outputs.n_rows, len(outputs.values), score))
            scores, used = self.scores(outputs)
        return scores, policy.limits(outputs.trust(used), available).judge(scores)
