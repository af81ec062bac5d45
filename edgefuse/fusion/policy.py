"""Applying a rule: from log-odds to a label for each head, and one of act, ask, block or abstain.

The ONNX export runs this code on arrays that record each operation, so it never branches on data.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from edgefuse.config.spec import Config, Costs
from edgefuse.fusion import rule as verdict
from edgefuse.fusion.arrays import at_label, label_mask, may_have_any, top_class
from edgefuse.fusion.fuser import Fuser
from edgefuse.fusion.rule import SLACK, VERDICTS, Rule, set_ids
from edgefuse.fusion.softmax import NO, YES, as_heads, by_class, capped, softmax

_COST_TIE = 1e-5  # of the least expected cost, plus that of an ordinary mistake
_FAVOUR_YES = np.array([0, 4 * SLACK], np.float32)  # log-odds, so that exactly 50% is a yes


class Judgement(NamedTuple):
    """What the rule makes of some rows.

    Attributes
    ----------
    probabilities : (rows, classes), under the cap
    labels : int (rows, heads). A single label is -1 where it abstains, or could only guess at
        an identity; a yes or no is always given
    confidences : (rows, heads), each label's probability
    verdicts : int (rows, heads), indexes into `Policy.verdicts`
    """

    probabilities: np.ndarray
    labels: np.ndarray
    confidences: np.ndarray
    verdicts: np.ndarray


class Policy:
    """A rule, made ready for one fuser. `verdicts` gives each code's action and reason."""

    def __init__(
        self, config: Config, fuser: Fuser, rule: Rule, calibrated: bool = True, task: str = ""
    ) -> None:
        self.config = config
        self.fuser = fuser
        self.rule = rule
        self.calibrated = calibrated
        # An unlisted task may be a listed one by another name, whose checks it would skip.
        self.is_listed = not (task and config.decision.tasks) or task in config.decision.tasks
        self.classes = np.arange(rule.thresholds.shape[2])  # of one head
        self.costs = rule.spec.costs and _ExpectedCosts(config, rule.spec.costs)
        self.has_guards = (rule.guards <= 1).any()
        self.is_normal = None  # bool (classes,), if all the others are guarded as one
        if isinstance(rule.spec.max_miss, float) and rule.spec.normal:
            self.is_normal = np.array(config.classes) == rule.spec.normal

        signals = config.signals.values()
        self._is_evidence = np.array([s.is_evidence for s in signals])
        self._quality = np.array([s.quality for s in signals], np.float32) * self._is_evidence
        sees_head = fuser.sees if config.multi_label else True
        self._sees_head = (sees_head & self._is_evidence[:, None]).astype(np.float32)
        # A last row serves the sets that sort after every validated one.
        last_row = np.zeros((1, *rule.thresholds.shape[1:]))
        self._thresholds = np.concatenate((rule.thresholds - SLACK, last_row), dtype=np.float32)
        self._guards = np.concatenate((rule.guards, last_row), dtype=np.float32)

        self.verdicts = list(VERDICTS)
        self._required = {}  # {signal index: the verdict where it is missing}
        for s, (name, signal) in enumerate(config.signals.items()):
            if signal.required:
                self._required[s] = len(self.verdicts)
                self.verdicts.append(("abstain", f"the required signal {name!r} is missing"))
        self._failed = {}  # {check: the verdict where it fails}; the next is for its absence
        for name in config.checks:  # of every task, so that all tasks share one list of verdicts
            self._failed[name] = len(self.verdicts)
            self.verdicts.append(("block", f"the check {name!r} failed"))
            self.verdicts.append(("block", f"the check {name!r} is absent"))

    def limits(self, quality: np.ndarray, available: np.ndarray | None = None) -> Limits:
        """Work out all that depends only on which signals are present.

        Parameters
        ----------
        quality : float32 (rows or 1, signals), 0 where a signal is not used
        available : bool, likewise: the signals that are used, or skipped by early exit
        """
        used = quality > 0
        row, refusal = self._validated_row(used if available is None else available)
        shortfall = self.shortfall(quality)
        is_seen = used.astype(np.float32) @ self._sees_head > 0
        mildest = np.maximum(np.maximum(refusal, shortfall)[:, None], ~is_seen * verdict.UNSEEN)
        is_enough = (shortfall == 0) & is_seen.all(axis=1)

        is_barred = None
        if self.rule.identifiers:
            can_identify = used[:, list(self.rule.identifiers)].max(axis=1)
            is_enough = is_enough & can_identify
            is_identity = ~np.isin(self.config.classes, self.rule.anonymous)
            is_barred = ~can_identify[:, None, None] & is_identity

        thresholds, guards = (
            np.take_along_axis(table, row[:, None, None], 0)
            for table in (self._thresholds, self._guards)
        )
        return Limits(self, thresholds, guards, mildest, is_barred, is_enough)

    def shortfall(self, quality: np.ndarray) -> np.ndarray:
        """Return the verdict (rows,) where these signals are too few to answer, and else 0."""
        fusion = self.config.fusion
        n_signals = ((quality > 0) & self._is_evidence).sum(axis=1)
        is_short = n_signals < fusion.min_signals
        if fusion.min_quality:
            is_short = is_short | (quality @ self._quality < fusion.min_quality - SLACK)
        verdicts = np.where(n_signals == 0, verdict.NO_EVIDENCE, is_short * verdict.TOO_LITTLE)
        for signal, missing in self._required.items():
            verdicts = np.where(quality[:, signal] > 0, verdicts, missing)
        return verdicts

    def final(
        self, verdicts: np.ndarray, checks: Mapping[str, np.ndarray], draws: np.ndarray | None
    ) -> np.ndarray:
        """Return `verdicts` (rows, heads) after spot checks and checks, which take a whole row.

        Parameters
        ----------
        checks : by name, float (rows,): 1 if it passed, 0 if it failed, NaN if it is absent
        draws : float (rows,), uniform from 0 to 1; None for no spot checks
        """
        if draws is not None and self.rule.spec.spot_check:
            is_picked = (verdicts.max(axis=1) == verdict.ACT) & (draws < self.rule.spec.spot_check)
            verdicts = np.where(is_picked[:, None], verdict.SPOT_CHECK, verdicts)
        for name in reversed(self.rule.spec.checks):  # so that the first to fail is the reason
            passed = checks.get(name, np.array([np.nan]))[:, None]
            verdicts = np.where(passed == 1, verdicts, self._failed[name] + np.isnan(passed))
        return verdicts

    def _validated_row(self, available: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each set's row in the rule's tables, and the verdict if it may never act."""
        row = refusal = np.zeros(1, np.intp)
        if (sets := self.rule.sets) is not None:
            ids = set_ids(available)
            row = np.searchsorted(sets, ids)
            found = np.take_along_axis(np.append(sets, np.uint64(0)), row, 0)
            refusal = (found != ids) * verdict.NOT_VALIDATED
        if not (self.calibrated and self.is_listed):
            refusal = np.array([verdict.UNLISTED if self.calibrated else verdict.UNCALIBRATED])
        return row, refusal


@dataclass
class Limits:
    """A policy's cut-offs for the signals that are present. Each array has one row, or one a row.

    Attributes
    ----------
    thresholds, guards : float32 (rows, heads, classes per head), as in `Rule`
    mildest : int (rows, heads), the best verdict that these signals allow
    is_barred : bool (rows, 1, classes), the identities that no present signal can recognise
    is_enough : bool (rows,), where early exit may stop at these signals
    """

    policy: Policy
    thresholds: np.ndarray
    guards: np.ndarray
    mildest: np.ndarray
    is_barred: np.ndarray | None
    is_enough: np.ndarray

    def __post_init__(self) -> None:
        self.if_unsure = np.maximum(self.mildest, verdict.UNSURE)
        abstains = self.mildest >= verdict.TOO_LITTLE
        withholds_label = not self.policy.config.multi_label and may_have_any(abstains)
        self.abstains = abstains if withholds_label else None

    def judge(self, scores: np.ndarray) -> Judgement:
        """Apply the rule to log-odds (rows, classes)."""
        policy = self.policy
        multi_label = policy.config.multi_label
        heads = as_heads(scores, multi_label)
        uncapped = softmax(heads)
        probabilities = capped(uncapped, policy.fuser.cap, policy.fuser.floor)

        ranks = heads + _FAVOUR_YES if multi_label else heads
        verdicts = self.mildest
        if policy.costs:
            is_cheapest, beats_asking = policy.costs.compare(uncapped)
            ranks = np.where(is_cheapest, ranks, -np.inf)
            verdicts = np.where(beats_asking, verdicts, self.if_unsure)
        labels = top_class(ranks)
        confidences = at_label(probabilities, labels)
        is_sure = confidences >= at_label(self.thresholds, labels)
        verdicts = np.where(is_sure, verdicts, self.if_unsure)

        if policy.has_guards:
            is_label = label_mask(labels, heads.shape[-1])
            if policy.is_normal is None:
                is_too_likely = (uncapped >= self.guards) & ~is_label
            else:
                abnormal = (uncapped * ~policy.is_normal).sum(axis=-1, keepdims=True)
                is_passed = (is_label & policy.is_normal).any(axis=-1, keepdims=True)
                is_too_likely = (abnormal >= self.guards) & is_passed
            # Between a yes and a no, the other answer being too likely is plain unsureness.
            code = verdict.UNSURE if multi_label else verdict.GUARDED
            verdicts = np.maximum(verdicts, is_too_likely.any(axis=-1) * code)
        if self.is_barred is not None:
            is_guess = at_label(self.is_barred, labels) > 0
            verdicts = np.maximum(verdicts, is_guess * verdict.UNIDENTIFIED)
            labels = np.where(is_guess, -1, labels)  # no one is named on circumstances alone
        if floor := policy.rule.spec.block_below:
            verdicts = np.maximum(verdicts, (confidences < floor - SLACK) * verdict.BELOW_FLOOR)
        if self.abstains is not None:
            labels = np.where(self.abstains, -1, labels)
        return Judgement(by_class(probabilities, multi_label), labels, confidences, verdicts)


class _ExpectedCosts:
    """The expected cost of acting on each class of each head."""

    def __init__(self, config: Config, costs: Costs) -> None:
        self._costs = costs
        index = {name: k for k, name in enumerate(config.classes)}
        self._width = len(index) * (2 if config.multi_label else 1)  # of the heads, end to end
        # What each action costs beyond `other`, but only for the true classes that are listed, so
        # that thousands of classes stay cheap.
        extra: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(self._width))
        for name, mistakes in costs.mistakes.items():
            for mistake, cost in mistakes.items():
                if config.multi_label:
                    truth = YES if mistake == "miss" else NO
                    first = 2 * index[name]
                    extra[first + truth][first + 1 - truth] = cost - costs.other
                elif mistake != name:
                    extra[index[name]][index[mistake]] = cost - costs.other
        self._listed = list(extra)
        self._extra = np.reshape(list(extra.values()), (-1, self._width))

    def compare(self, uncapped: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return which classes are the cheapest to act on, and whether that beats asking.

        `uncapped` and the first are (rows, heads, classes per head); the second (rows, heads).
        """
        other = self._costs.other
        ask = self._costs.ask
        listed = uncapped.reshape((-1, self._width))[:, self._listed]
        expected = (listed @ self._extra).reshape(uncapped.shape) + other * (1 - uncapped)
        least = expected.min(axis=-1, keepdims=True)
        is_cheapest = expected <= least + _COST_TIE * (least + other)
        return is_cheapest, least[..., 0] <= (np.inf if ask is None else ask)
