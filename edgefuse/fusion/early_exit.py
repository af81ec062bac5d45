"""Early exit: run the signals in stages, and stop once the rest are unlikely to matter."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from edgefuse.fusion.outputs import Outputs
from edgefuse.fusion.row import top_class
from edgefuse.fusion.rule import DecisionPolicy
from edgefuse.fusion.softmax import softmax

Scorer = Callable[[Outputs], tuple[np.ndarray, np.ndarray]]  # as `Fuser.scores`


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
    """

    stages: tuple[tuple[int, ...], ...]
    doubt_limits: np.ndarray
    class_weights: np.ndarray

    def doubt(self, scores: np.ndarray) -> np.ndarray:
        """Return the weighted probability of all but the top class, (...,) for (..., classes)."""
        shares = softmax(scores)
        np.put_along_axis(shares, scores.argmax(axis=-1)[..., None], 0, axis=-1)
        return shares @ self.class_weights

    def stops(self, stage: int, scores: np.ndarray) -> bool:
        """Whether one row's log-odds (classes,) are settled enough after a stage."""
        limit, unsure = self.doubt_limits.item(stage), 1 - top_class(scores)[1]
        # The weights are 1 or more, so most rows are clear one way or the other without them.
        return unsure <= limit and (
            unsure * self._heaviest <= limit or bool(self.doubt(scores) <= limit)
        )

    @cached_property
    def _heaviest(self) -> float:
        return float(self.class_weights.max())

    def skipped(
        self,
        outputs: Outputs,
        score: Scorer,
        judge: DecisionPolicy,
        fetch: Callable[[int, np.ndarray], None] | None = None,
    ) -> np.ndarray:
        """Return bool (rows, signals): the signals that are not run on each row.

        `fetch(signal, rows)` fills `outputs.values[signal]` for the rows that still need it;
        without it, `outputs` must be complete.
        """
        skipped = np.zeros((outputs.n_rows, len(outputs.values)), bool)
        so_far = np.zeros(len(outputs.values), bool)
        going = np.ones(outputs.n_rows, bool)
        for stage, signals in enumerate(self.stages):
            for signal in signals:
                so_far[signal] = True
                skipped[:, signal] = ~going
                if fetch is not None:
                    fetch(signal, np.flatnonzero(going))
            if stage < len(self.doubt_limits) and self.doubt_limits[stage] >= 0:
                scores, used = score(outputs.only(so_far))
                enough = judge.shortfall(outputs.trust(used)) == 0
                going &= ~(enough & (self.doubt(scores) <= self.doubt_limits[stage]))
        return skipped

    def check(self, n_signals: int, n_classes: int) -> None:
        """Raise ValueError if the plan does not fit the artifact."""
        order = [signal for stage in self.stages for signal in stage]
        if (
            len(set(order)) != len(order)
            or not set(order) <= set(range(n_signals))
            or self.doubt_limits.shape != (len(self.stages) - 1,)
            or self.class_weights.shape != (n_classes,)
        ):
            raise ValueError("the early-exit plan does not fit the signals")
