"""The rule's scalar twin. On one row, each numpy call would cost more than the work in it.

This is the only arithmetic that is written twice, and a property test holds it to `judge`.
"""

from __future__ import annotations

from math import exp

import numpy as np

from edgefuse.fusion import rule
from edgefuse.fusion.softmax import FEW_CLASSES, capped_softmax, softmax


class RowRule:
    """A policy's limits for one set of signals, as plain Python values."""

    def __init__(
        self, policy: rule.DecisionPolicy, cap: float, trust: np.ndarray, available: np.ndarray
    ) -> None:
        """`trust` and `available` are (signals,), as for `DecisionPolicy.judge`."""
        thresholds, guards, refusal = policy.limits(available[None])
        self._policy, self._cap = policy, cap
        self._thresholds: list[float] = thresholds[0].tolist()
        self._thresholds *= len(policy.config.classes) // len(self._thresholds)
        self._guards = [*zip(policy.rule.guard_classes.tolist(), guards[0].tolist(), strict=False)]
        self._refusal = int(refusal[0])
        self._has_costs = policy.rule.spec.costs is not None
        self.shortfall = int(policy.shortfall(trust[None])[0])
        self.is_enough = not self.shortfall

    def judge(self, scores: np.ndarray) -> tuple[int, float, int]:
        """Return the label (-1 where it abstains), confidence and verdict for scores (classes,)."""
        if len(scores) > FEW_CLASSES:
            best = int(scores.argmax())
            top, share = scores.item(best), softmax(scores).item(best)
        else:
            values = scores.tolist()
            top = max(values)
            best = values.index(top)
            if -100 < top < 100:  # nothing can overflow, so the top need not be subtracted
                share = exp(top) / sum(map(exp, values))
            else:
                share = 1 / sum([exp(value - top) for value in values])
        label, confidence, worthwhile = best, share if share < self._cap else self._cap, True
        if self._has_costs:
            cheapest, is_worthwhile = self._policy.cheapest(softmax(scores))
            label, worthwhile = int(cheapest), bool(is_worthwhile)
            if label != best:
                confidence = capped_softmax(scores, self._cap).item(label)
        if self.shortfall:
            return -1, confidence, self.shortfall
        if confidence < self._policy.floor:
            return label, confidence, rule.FLOOR
        if self._refusal:
            return label, confidence, self._refusal
        if not worthwhile or confidence < self._thresholds[label]:
            return label, confidence, rule.UNSURE
        for guarded, limit in self._guards:
            if guarded != label and share * exp(scores.item(guarded) - top) >= limit:
                return label, confidence, rule.GUARDED
        return label, confidence, rule.ACT
