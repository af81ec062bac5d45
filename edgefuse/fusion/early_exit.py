"""Early exit, as in a classifier cascade: stop once the later signals are unlikely to matter."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from edgefuse.fusion.arrays import top_class
from edgefuse.fusion.shapes import need
from edgefuse.fusion.softmax import as_heads, softmax

# Given the signals so far, bool (signals,), it returns the log-odds (rows, classes) on those, and
# bool (rows,) for where they are enough to decide on.
Scorer = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
Fetch = Callable[[Sequence[int], np.ndarray], None]  # runs some signals on some row indexes


@dataclass(eq=False)
class ExitPlan:
    """The order in which signals run, and when to stop.

    Attributes
    ----------
    stages : signal indexes, stage by stage. History is in none: it joins once the rest is settled
    doubt_limits : float (stages - 1,)
        Stop after a stage if the doubt is at most this; negative never stops.
    class_weights : float (classes,)
        Above 1 for rare classes, so that they are not the ones given up to save time.
    multi_label : each class has its own log-odds, and the doubt is that of the least sure
    """

    stages: tuple[tuple[int, ...], ...]
    doubt_limits: np.ndarray
    class_weights: np.ndarray
    multi_label: bool = False

    def doubt(self, scores: np.ndarray) -> np.ndarray:
        """Return the weighted probability (rows,) of all but the top class, in the worst head."""
        heads = as_heads(scores, self.multi_label)
        is_other = np.arange(heads.shape[-1]) != top_class(heads)[..., None]
        weights = self.class_weights.reshape(heads.shape[1], -1)
        return (softmax(heads) * is_other * weights).sum(axis=-1).max(axis=-1)

    def skipped(
        self, n_rows: int, n_signals: int, score: Scorer, fetch: Fetch | None = None
    ) -> np.ndarray:
        """Go through the stages. Return bool (rows, signals): the signals that were not needed."""
        skipped = np.zeros((n_rows, n_signals), bool)
        so_far = np.zeros(n_signals, bool)
        is_settled = np.zeros(n_rows, bool)
        for stage, limit in zip(self.stages, [*self.doubt_limits.tolist(), -1], strict=True):
            for s in stage:
                skipped[:, s] = is_settled
                so_far[s] = True
            if not len(rows := (~is_settled).nonzero()[0]):
                continue
            if fetch is not None:
                fetch(stage, rows)
            if limit >= 0:
                scores, is_enough = score(so_far)
                is_settled |= is_enough & (self.doubt(scores) <= limit)
        return skipped

    def check(self, n_signals: int, n_classes: int) -> None:
        """Raise ValueError if the plan does not fit the artifact."""
        order = [signal for stage in self.stages for signal in stage]
        need(len(set(order) & set(range(n_signals))) == len(order), "the order of early exit")
        shapes = self.doubt_limits.shape, self.class_weights.shape
        need(shapes == ((len(self.stages) - 1,), (n_classes,)), "the early-exit plan")
