"""The decision rule where each class is its own yes or no (binary relevance)."""

from __future__ import annotations

import numpy as np

from edgefuse.config.spec import Config
from edgefuse.fusion import rule as codes
from edgefuse.fusion.arrays import rows_of
from edgefuse.fusion.fuser import Fuser
from edgefuse.fusion.rule import SLACK, DecisionPolicy, Rule
from edgefuse.fusion.softmax import capped_sigmoid


def policy_for(
    config: Config, fuser: Fuser, rule: Rule, calibrated: bool = True, task: str = ""
) -> DecisionPolicy:
    """Return what applies `rule` to this fuser's log-odds."""
    if fuser.multi_label:
        return LabelPolicy(config, fuser, rule, calibrated, task)
    return DecisionPolicy(config, rule, calibrated, task)


class LabelPolicy(DecisionPolicy):
    """Gives each class a verdict. A row's is the gravest of those, so it acts only if all do."""

    def __init__(
        self, config: Config, fuser: Fuser, rule: Rule, calibrated: bool = True, task: str = ""
    ) -> None:
        super().__init__(config, rule, calibrated, task)
        assert rule.bands is not None
        self.cap, self.needs_scores = fuser.cap, True
        self._sees = (fuser.sees & self._counts[:, None]).astype(np.float32)
        # As log-odds, so that no class needs a sigmoid.
        self._bands = _log_odds(rule.bands + SLACK * np.array([[1], [-1], [-1]]))
        self.floor_log_odds = _log_odds(np.array(self.floor))

    def judge(
        self,
        probabilities: np.ndarray,
        scores: np.ndarray | None,
        trust: np.ndarray,
        available: np.ndarray | None = None,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return -1 for the labels, the least sure class's confidence, and the gravest verdict."""
        assert scores is not None
        _, margins, verdicts = LabelLimits(self, trust, available).by_class(scores)
        confidence = capped_sigmoid(margins.min(axis=1), self.cap)
        return np.full(len(scores), -1), confidence, verdicts.max(axis=1)

    def is_enough(self, trust: np.ndarray) -> np.ndarray:
        return super().is_enough(trust) & self.seen(trust).all(axis=1)

    def seen(self, trust: np.ndarray) -> np.ndarray:
        """Return bool (rows, classes): where some present signal, other than context, sees it."""
        return (trust > 0).astype(np.float32) @ self._sees > 0

    def bands(self, available: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return `Rule.bands` as log-odds for each row of `available`, and its refusal code."""
        row, refusal = self.certified(available)
        return rows_of(self._bands, row), refusal


class LabelLimits:
    """A `LabelPolicy`'s limits for the signals that are present on one row, or on each of many."""

    def __init__(
        self, policy: LabelPolicy, trust: np.ndarray, available: np.ndarray | None
    ) -> None:
        """`trust` and `available` are as for `DecisionPolicy.judge`."""
        bands, refusal = policy.bands(trust > 0 if available is None else available)
        self._no, self._cut, self._yes = bands[:, 0], bands[:, 1], bands[:, 2]
        shortfall, blind = policy.shortfall(trust), ~policy.seen(trust) * np.uint8(codes.UNSEEN)
        self._least = np.maximum(np.maximum(refusal, shortfall)[:, None], blind)
        self._policy = policy

    def by_class(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return whether each class is true, the log-odds of that answer, and its verdict code.

        All are (rows, classes), like `scores`.
        """
        is_true = scores >= self._cut
        is_unsure = np.where(is_true, scores < self._yes, scores > self._no)
        margins = np.where(is_true, scores, -scores)
        verdicts = np.maximum(is_unsure.astype(np.uint8), self._least)
        if self._policy.floor > 0:
            is_low = margins < self._policy.floor_log_odds
            verdicts = np.maximum(verdicts, is_low * np.uint8(codes.FLOOR))
        return is_true, margins, verdicts


class LabelRowRule(LabelLimits):
    """Stands where `RowRule` does for a single label."""

    def __init__(self, policy: LabelPolicy, trust: np.ndarray, available: np.ndarray) -> None:
        super().__init__(policy, trust[None], available[None])
        self.is_enough = bool(policy.is_enough(trust[None])[0])

    def judge(self, scores: np.ndarray) -> tuple[int, float, int]:
        """Return -1, the least sure class's confidence, and the gravest verdict."""
        _, margins, verdicts = self.by_class(scores[None])
        confidence = capped_sigmoid(margins.take([margins.argmin()]), self._policy.cap)
        return -1, confidence.item(), verdicts.item(verdicts.argmax())


def with_last_word(verdicts: np.ndarray, final: np.ndarray) -> np.ndarray:
    """Return verdicts (rows, classes), overruled on rows whose `final` (rows,) is not their own.

    A failed check, a spot check or a suspect sensor holds for every class.
    """
    return np.where((verdicts.max(axis=1) == final)[:, None], verdicts, final[:, None])


def _log_odds(p: np.ndarray) -> np.ndarray:
    p = p.astype(np.float64).clip(0, 1)
    with np.errstate(divide="ignore"):
        return (np.log(p) - np.log1p(-p)).astype(np.float32)
