"""What it costs a signal to be doubted, and when the doubt stops an action.

Health never turns a rejection into a pass: a signal that is set aside may still object.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from edgefuse.fusion.arrays import at_label, label_mask, may_have_any
from edgefuse.fusion.fuser import Features, Fuser
from edgefuse.fusion.outputs import Outputs
from edgefuse.fusion.policy import Judgement, Policy
from edgefuse.fusion.rule import ACT, DOUBTED
from edgefuse.fusion.softmax import as_heads, log_softmax

# Degrees of doubt. Where two apply, the higher does.
TRUSTED = 0
NOT_ALONE = 1  # it counts, but cannot cause an action that the others would not take
FAR = NOT_ALONE  # and so it is with a far output, once it is pulled in to the edge of its range
DISCOUNTED = 2  # likewise, and it counts for less
DROPPED = 3  # it is missing, but may still object on behalf of a protected class
OBJECTING = 4  # it is missing, but may still object on behalf of any class
WEIGHTS = np.array([1, 1, 0.25, 0, 0], np.float32)  # of a signal's quality, by degree
_TRUSTED_ONLY = np.array([1, 0, 0, 0, 0], np.float32)

_STRONG = 2.0  # log-odds for another class, from which a signal's evidence is an objection
_RARE = np.log(0.5)  # a rare class has at most half the prior of the commonest


class Fusion(NamedTuple):
    """Log-odds (rows, classes), the rule's answer, and the qualities and features behind them."""

    scores: np.ndarray
    quality: np.ndarray
    judgement: Judgement
    features: Features


def weighted(outputs: Outputs, degrees: np.ndarray, weights: np.ndarray) -> Outputs:
    """Return outputs whose qualities are scaled by the weight for each degree (rows, signals)."""
    return outputs.only(np.take_along_axis(weights[None], degrees, 1))


class Veto:
    """Withholds the actions that rest on a doubted signal, or on its having been set aside.

    The protected classes are the costly ones, those under `max_miss`, the `unknown` one, and any
    that is rare, in general or at this site. With several labels, every yes is protected.
    """

    def __init__(self, policy: Policy, general: Fuser) -> None:
        config = policy.config
        spec = policy.rule.spec
        self._fuser = policy.fuser
        limits = spec.miss_limits(config.classes)
        names = {config.unknown, *(config.classes[k] for _, own, _ in limits for k in own)}
        for name, by_action in spec.costs.mistakes.items() if spec.costs else ():
            if spec.costs and max(by_action.values(), default=0) >= spec.costs.other:
                names.add(name)
        is_declared = np.array([name in names for name in config.classes])

        # Each is (heads, classes per head).
        priors = as_heads(np.array([self._fuser.log_prior, general.log_prior]), config.multi_label)
        self._lowest_prior = priors.min(axis=0)
        self._is_rare = (priors <= priors.max(axis=-1, keepdims=True) + _RARE).any(axis=0)
        self._is_protected = is_declared[None]
        if config.multi_label:  # a declared class's false alarm may be costly too
            self._is_protected = np.column_stack((is_declared, np.ones_like(is_declared)))
            self._is_rare = np.zeros_like(self._is_protected)

    def apply(
        self,
        pulled: Outputs,
        degrees: np.ndarray,
        given: Fusion,
        judged: Callable[[Outputs], Fusion],
    ) -> Fusion:
        """Return the fusion with each signal at its weight, asking wherever one objects.

        Parameters
        ----------
        pulled : the outputs, with far ones at the edge of their range
        degrees : int (rows, signals), of doubt; 0 where a signal is missing anyway
        given : the fusion of every output as it came
        judged : fuses outputs and applies the rule
        """
        weighed = judged(weighted(pulled, degrees, WEIGHTS))
        _, labels, _, verdicts = weighed.judgement

        def differs(other: Fusion) -> np.ndarray:
            return (other.judgement.verdicts != ACT) | (other.judgement.labels != labels)

        def against_label(evidence: np.ndarray) -> np.ndarray:
            heads = as_heads(evidence, self._fuser.multi_label)
            return heads - at_label(heads, labels)[..., None]

        still_counts = ((degrees > TRUSTED) & (degrees < DROPPED)).any(axis=1, keepdims=True)
        speaks_for_all = still_counts | (degrees == OBJECTING).any(axis=1, keepdims=True)
        is_protected = self._protected(labels, given.scores)

        # The doubted signals object by strongly favouring another answer on their own,
        own_scores, _ = self._fuser.fuse(weighted(pulled, degrees, 1 - _TRUSTED_ONLY))
        is_strong = against_label(own_scores - self._fuser.log_prior) > _STRONG
        objects = (is_strong & (speaks_for_all[..., None] | is_protected)).any(axis=-1)
        # by changing the answer when they are taken at face value,
        is_raised = against_label(given.scores - weighed.scores) > 0
        may_tip = speaks_for_all | (is_protected & is_raised).any(axis=-1)
        objects = objects | (may_tip & differs(given))
        # or by being needed for the action.
        if may_have_any(still_counts):
            trusted = judged(weighted(pulled, degrees, _TRUSTED_ONLY))
            objects = objects | (still_counts & differs(trusted))

        verdicts = np.where((verdicts == ACT) & objects, DOUBTED, verdicts)
        return weighed._replace(judgement=weighed.judgement._replace(verdicts=verdicts))

    def _protected(self, labels: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Return bool (rows, heads, classes): those for which even a dropped signal may object."""
        # A rare class must also be plausible: noise raises one or another of them on every row.
        log_p = log_softmax(as_heads(scores, self._fuser.multi_label))
        others = np.where(label_mask(labels, log_p.shape[-1]), np.float32(-np.inf), log_p)
        is_runner_up = others == others.max(axis=-1, keepdims=True)
        return self._is_protected | (
            self._is_rare & (is_runner_up | (others >= self._lowest_prior))
        )
