"""The rule's scalar twin. On one row, each numpy call would cost more than the work in it.

This is the only arithmetic that is written twice, and a property test holds it to `judge`.
"""

from __future__ import annotations

from bisect import bisect
from math import exp

import numpy as np

from edgefuse.fusion import rule
from edgefuse.fusion.arrays import FEW_CLASSES
from edgefuse.fusion.fuser import Fuser
from edgefuse.fusion.softmax import softmax


class RowRule:
    """A policy's limits for one set of signals, as plain Python values."""

    def __init__(
        self, policy: rule.DecisionPolicy, fuser: Fuser, trust: np.ndarray, available: np.ndarray
    ) -> None:
        """`trust` and `available` are (signals,), as for `DecisionPolicy.judge`."""
        thresholds, guards, refusal = policy.limits(available[None])
        self._policy, self._cap, self._probabilities = policy, fuser.cap, fuser.probabilities
        self._floor = fuser.floor
        self._surely_capped = fuser.cap * (1 + fuser.n_classes * fuser.floor)
        self._thresholds: list[float] = thresholds[0].tolist()
        self._thresholds *= len(policy.config.classes) // len(self._thresholds)
        self._guards = [*zip(policy.rule.guard_classes.tolist(), guards[0].tolist(), strict=False)]
        self._refusal = int(refusal[0])
        self._has_costs = policy.rule.spec.costs is not None
        self.shortfall = int(policy.shortfall(trust[None])[0])
        self.is_enough = bool(policy.is_enough(trust[None])[0])
        self._barred = None if policy.can_identify(trust[None])[0] else policy.is_identity

    def judge(self, scores: np.ndarray) -> tuple[int, float, int]:
        """Return the label (-1 where it abstains), confidence and verdict for scores (classes,)."""
        if len(scores) > FEW_CLASSES:
            best, shares = int(scores.argmax()), softmax(scores)
            top = scores.item(best)
            confidence = share = shares.item(best)
            if self._floor and share < self._surely_capped:
                least = self._floor * min((1 - share) / (1 - self._cap), 1)
                confidence /= float(np.maximum(shares, least).sum())
        else:
            values = scores.tolist()
            ranked = sorted(values)
            best = values.index(top := ranked[-1])
            # Where nothing can overflow, the top need not be subtracted.
            powers = [*map(exp, ranked)] if -100 < top < 100 else [exp(x - top) for x in ranked]
            total = sum(powers)
            confidence = share = powers[-1] / total
            if powers[0] < (least := self._floor * total) and share < self._surely_capped:
                if share > self._cap:
                    least *= (1 - share) / (1 - self._cap)
                n_raised = bisect(powers, least)
                confidence = powers[-1] / (n_raised * least + sum(powers[n_raised:]))
        label, worthwhile = best, True
        if confidence > self._cap:
            confidence = self._cap
        if self._has_costs:
            cheapest, is_worthwhile = self._policy.cheapest(softmax(scores))
            label, worthwhile = int(cheapest), bool(is_worthwhile)
            if label != best:
                confidence = self._probabilities(scores).item(label)
        if self.shortfall:
            return -1, confidence, self.shortfall
        if confidence < self._policy.floor:
            return label, confidence, rule.FLOOR
        if self._refusal:
            return label, confidence, self._refusal
        if not worthwhile or confidence < self._thresholds[label]:
            return label, confidence, rule.UNSURE
        if self._barred is not None and self._barred[label]:
            return label, confidence, rule.UNIDENTIFIED
        for guarded, limit in self._guards:
            if guarded != label and share * exp(scores.item(guarded) - top) >= limit:
                return label, confidence, rule.GUARDED
        return label, confidence, rule.ACT
