"""What it costs a signal to be doubted, and when the doubt stops an action.

Health never turns a rejection into a pass: a signal that is set aside may still object.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from edgefuse.fusion.fuser import Fuser
from edgefuse.fusion.label_rule import LabelLimits, LabelPolicy
from edgefuse.fusion.rule import ACT, DOUBTED, DecisionPolicy
from edgefuse.fusion.softmax import log_softmax

# Degrees of doubt. Where two apply, the higher does.
TRUSTED = 0
FAR = 1  # this output counts as if it were at the edge of its range
SUSPECT = 2  # it is discounted
DROPPED = 3  # it is missing, but may still object on behalf of a protected class
OBJECTING = 4  # it is missing, but may still object on behalf of any class
WEIGHTS = np.array([1, 1, 0.25, 0, 0], np.float32)  # of a signal's quality, by degree
IF_TRUSTED = np.array([1, 0, 0, 0, 0], np.float32)
_RARE = np.log(0.5)  # a rare class has at most half the prior of the commonest


class Fusion(NamedTuple):
    """Log-odds (rows, classes), and the quality (rows, signals) of what they rest on."""

    scores: np.ndarray
    trust: np.ndarray


class Veto:
    """Withholds the actions that rest on a doubted signal, or on its having been set aside.

    The protected classes are the costly ones, those under `max_miss`, the `unknown` one, and any
    that is rare, in general or at this site.
    """

    def __init__(self, policy: DecisionPolicy, fuser: Fuser, general: Fuser) -> None:
        config, spec = policy.config, policy.rule.spec
        declared = {config.unknown, *spec.max_miss}
        for name, by_action in spec.costs.mistakes.items() if spec.costs else ():
            if spec.costs and max(by_action.values(), default=0) >= spec.costs.other:
                declared.add(name)
        self._policy, self._fuser = policy, fuser
        self._declared = np.array([name in declared for name in config.classes])
        priors = np.array([fuser.log_prior, general.log_prior])
        odds = priors if fuser.multi_label else priors - priors.max(axis=1, keepdims=True)
        self._is_rare, self._lowest_prior = (odds <= _RARE).any(axis=0), priors.min(axis=0)
        self._is_protected = self._declared | self._is_rare

    def withheld(
        self, degrees: np.ndarray, weighed: Fusion, trusted: Fusion, given: Fusion
    ) -> np.ndarray:
        """Return bool (rows, 1), or with several labels (rows, classes): where the rule would act
        on `weighed`, but may not.

        Parameters
        ----------
        degrees : int (rows, signals), of doubt; 0 where a signal is missing anyway
        weighed : with far outputs pulled in, and each quality times its degree's `WEIGHTS`
        trusted : without any doubted signal
        given : with every output as it came
        """
        is_true, acts = self._answer(weighed)

        def differs(other: Fusion) -> np.ndarray:
            found, also_acts = self._answer(other)
            changed = found != is_true
            return ~also_acts | (changed if self._fuser.multi_label else _any(changed))

        is_used = _any((degrees == FAR) | (degrees == SUSPECT))
        is_heard = is_used | _any(degrees == OBJECTING) | self._protects(is_true, weighed, given)
        return acts & ((is_used & differs(trusted)) | (is_heard & differs(given)))

    def _answer(self, fusion: Fusion) -> tuple[np.ndarray, np.ndarray]:
        """Return which classes the rule takes to be true, and where it acts."""
        scores, trust = fusion
        if isinstance(self._policy, LabelPolicy):
            is_true, _, codes = LabelLimits(self._policy, trust, None).by_class(scores)
            return is_true, codes == ACT
        labels, _, codes = self._policy.judge(self._fuser.probabilities(scores), scores, trust)
        return labels[:, None] == np.arange(self._fuser.n_classes), codes[:, None] == ACT

    def _protects(self, is_true: np.ndarray, weighed: Fusion, given: Fusion) -> np.ndarray:
        """Mark where the dropped signals speak for a protected class that the others deny."""
        gain = given.scores - weighed.scores
        if self._fuser.multi_label:  # a declared class's false alarm may be costly too
            return np.where(is_true, (gain < 0) & self._declared, (gain > 0) & self._is_protected)
        is_raised = gain > (gain * is_true).sum(axis=1, keepdims=True)
        others = np.where(is_true, np.float32(-np.inf), log_softmax(given.scores))
        # A rare class must also matter: noise raises one or another of them on every row.
        matters = (others >= self._lowest_prior) | (others == others.max(axis=1, keepdims=True))
        return _any(is_raised & (self._declared | (self._is_rare & matters)))


def overruled(verdicts: np.ndarray | np.uint8, withheld: np.ndarray) -> np.ndarray:
    """Return verdict codes, asking wherever an action is `withheld`."""
    return np.maximum(verdicts, withheld * np.uint8(DOUBTED))


def _any(marks: np.ndarray) -> np.ndarray:
    return marks.max(axis=1, keepdims=True)
