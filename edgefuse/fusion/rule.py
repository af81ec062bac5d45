"""The decision rule: from probabilities to a label and one of act, ask, block or abstain."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, Literal

import numpy as np

from edgefuse.config.spec import Config, DecisionSpec
from edgefuse.fusion.arrays import rows_of
from edgefuse.fusion.softmax import softmax

Action = Literal["act", "ask", "block", "abstain"]
NEVER = 2.0  # a threshold that no confidence reaches
# A confidence equal to its threshold acts, even when float32 rounding leaves it just below.
SLACK = 5e-7
_TIE = 1e-5  # of the least expected cost, plus that of an ordinary mistake

# From the mildest to the gravest.
ACT, UNSURE, UNSEEN, UNCALIBRATED, UNCERTIFIED, UNLISTED, UNIDENTIFIED, GUARDED = range(8)
DOUBTED, SPOT_CHECK, FLOOR, NO_EVIDENCE, TOO_LITTLE = range(GUARDED + 1, GUARDED + 6)
_VERDICTS: list[tuple[Action, str | None]] = [
    ("act", None),
    ("ask", "not confident enough to act"),
    ("ask", "no present signal can see one of the classes"),
    ("ask", "the artifact is not calibrated"),
    ("ask", "the rule is not certified for this set of signals"),
    ("ask", "the task is not listed under decision.tasks"),
    ("ask", "no present signal can recognise an identity"),
    ("ask", "a class that must not be missed is too likely"),
    ("ask", "a sensor is suspect, and the others do not settle it"),
    ("ask", "spot check"),
    ("block", "confidence is under block_below"),
    ("abstain", "no signal is present, other than context"),
    ("abstain", "less evidence than min_signals or min_quality"),
]


@dataclass(eq=False)
class Rule:
    """One task's rule, as baked into the artifact.

    Attributes
    ----------
    spec : the task's settings, with those that it inherits
    thresholds : float (sets, classes), or (sets, 1) for all classes alike
        The least confidence at which each label is acted on.
    guard_classes, guards : int (guarded,), and float (sets, guarded)
        Ask when such a class is not the label, yet its probability before the cap reaches this.
    sets : uint64 (sets,), ascending, or None if one row serves every set
        The certified sets of present signals; bit s stands for signal s. Any other set asks.
    summary : what the rule promises and assumes, in words
    bands : for `multi_label`, float (sets, 3, classes), with one row even if no set is certified
        Before the cap: act on "no" at or under the first (never, if -1), answer "yes" from the
        second, and act on it from the third. `thresholds` and `guards` are then unused.
    sites : by site, the rule that keeps the promise there, in place of this one
    identifiers, anonymous : signal indexes, and class names
        Unless one of these signals is present, only these classes are acted on. Off if no signal.
    visit_looks, visit_confidence : see `may_act_in_visit`
    """

    spec: DecisionSpec
    thresholds: np.ndarray
    guard_classes: np.ndarray
    guards: np.ndarray
    sets: np.ndarray | None = None
    summary: str = ""
    bands: np.ndarray | None = None
    sites: dict[str, Rule] = field(default_factory=dict)
    identifiers: tuple[int, ...] = ()
    anonymous: tuple[str, ...] = ()
    visit_looks: int = 1
    visit_confidence: float = 0.0

    def may_act_in_visit(self, n_earlier_looks: Any, confidence: Any) -> Any:
        """Whether a look that would act on its own may settle a visit; for arrays too.

        Each look is another chance to be wrong, so a promise bounds them.
        """
        is_allowed = (n_earlier_looks < self.visit_looks) & (confidence >= self.visit_confidence)
        return is_allowed | (not self.spec.has_promise)

    def check(self, n_classes: int) -> None:
        """Raise ValueError if the arrays do not fit together."""
        n_sets = 1 if self.sets is None else len(self.sets)
        guarded = self.guard_classes
        if (
            self.thresholds.shape not in ((n_sets, 1), (n_sets, n_classes))
            or guarded.ndim != 1
            or guarded.dtype.kind not in "iu"
            or self.guards.shape != (n_sets, len(guarded))
            or not ((guarded >= 0) & (guarded < n_classes)).all()
            or (self.sets is not None and (self.sets.dtype != np.uint64 or self.sets.ndim != 1))
            or (self.bands is not None and self.bands.shape != (max(n_sets, 1), 3, n_classes))
        ):
            raise ValueError("the decision rule does not fit the classes")
        for own in self.sites.values():
            own.check(n_classes)


def set_ids(present: np.ndarray) -> np.ndarray:
    """Return uint64 (rows,) naming each row's set of signals, from bool (rows, signals)."""
    return reduce(np.add, (present[:, s] * np.uint64(1 << s) for s in range(present.shape[1])))


class DecisionPolicy:
    """Applies a rule. Its results are verdict codes, which index `verdicts`: (action, why)."""

    def __init__(self, config: Config, rule: Rule, calibrated: bool = True, task: str = "") -> None:
        self.config, self.rule, self.calibrated = config, rule, calibrated
        # An unlisted task may be a listed one by another name, whose checks it would skip.
        self.is_listed = not (task and config.decision.tasks) or task in config.decision.tasks
        self.is_identity = ~np.isin(config.classes, rule.anonymous) if rule.identifiers else None
        self._identifies = np.isin(range(len(config.signals)), rule.identifiers)
        signals = config.signals.values()
        self._quality = np.array([signal.quality for signal in signals], np.float32)
        self._counts = np.array([not s.context and not s.traits.is_memory for s in signals])
        self._required = [s for s, signal in enumerate(signals) if signal.required]
        self.verdicts = _VERDICTS + [
            ("abstain", f"the required signal {name!r} is missing")
            for name, signal in config.signals.items()
            if signal.required
        ]
        self._first_check = len(self.verdicts)
        for name in rule.spec.checks:
            self.verdicts += [
                ("block", f"the check {name!r} {how}") for how in ("failed", "is absent")
            ]
        self.floor = (rule.spec.block_below or 0.0) - SLACK
        self.has_last_word = bool(rule.spec.checks or rule.spec.spot_check)  # see `final`
        self.needs_scores = rule.spec.costs is not None or len(rule.guard_classes) > 0
        if rule.spec.costs is not None and not config.multi_label:
            self._prepare_costs()

    def judge(
        self,
        probabilities: np.ndarray,
        scores: np.ndarray | None,
        trust: np.ndarray,
        available: np.ndarray | None = None,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return labels (-1 where it abstains), confidences and verdict codes, each (rows,).

        Parameters
        ----------
        probabilities : (rows, classes), capped
        scores : (rows, classes) log-odds; may be None unless `needs_scores`
        trust : (rows, signals) or (1, signals), each signal's quality, 0 or False where unused
        available : bool, like `trust`: the signals used or skipped, where early exit is on
        """
        uncapped = softmax(scores) if scores is not None and self.needs_scores else probabilities
        if self.rule.spec.costs is None:
            labels, worthwhile = row_argmax(probabilities), np.ones(1, bool)
        else:
            labels, worthwhile = self.cheapest(uncapped)
        confidence = np.take_along_axis(probabilities, labels[:, None], 1)[:, 0]
        thresholds, guards, refusal = self.limits(trust > 0 if available is None else available)
        if thresholds.shape[1] > 1:
            thresholds = np.take_along_axis(thresholds, labels[:, None], 1)
        codes = (~(worthwhile & (confidence >= thresholds[:, 0]))).astype(np.uint8)
        if self.is_identity is not None:
            is_guess = rows_of(self.is_identity, labels) & ~self.can_identify(trust)
            codes = np.where(is_guess & (codes == ACT), np.uint8(UNIDENTIFIED), codes)
        if guards.size:
            guarded = self.rule.guard_classes
            likely = (uncapped[:, guarded] >= guards) & (labels[:, None] != guarded)
            codes[likely.any(axis=1) & (codes == ACT)] = GUARDED
        if refusal.any():
            codes = np.where(refusal > 0, refusal, codes)
        if self.floor > 0:
            codes[confidence < self.floor] = FLOOR
        shortfall = self.shortfall(trust)
        if shortfall.any():
            codes = np.where(shortfall > 0, shortfall, codes)
            labels = np.where(shortfall > 0, -1, labels)
        return labels, confidence, codes

    def limits(self, available: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the thresholds, the guards, and a code that is not 0 where it may never act.

        Each has a row for every row of `available` (rows, signals), or one for all.
        """
        rule, (row, refusal) = self.rule, self.certified(available)
        if not len(rule.thresholds):
            return np.zeros((1, 1)), np.zeros((1, 0)), refusal
        return rows_of(rule.thresholds - SLACK, row), rows_of(rule.guards, row), refusal

    def certified(self, available: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the rule's row for each set of signals, and the code for `limits`."""
        sets, row = self.rule.sets, np.zeros(1, np.intp)
        is_certified = np.array([sets is None])
        if sets is not None and len(sets):
            ids = set_ids(available)
            row = np.minimum(np.searchsorted(sets, ids), len(sets) - 1)
            is_certified = rows_of(sets, row) == ids
        if not (self.calibrated and self.is_listed):
            return row, np.array([UNLISTED if self.calibrated else UNCALIBRATED], np.uint8)
        return row, ~is_certified * np.uint8(UNCERTIFIED)

    def is_enough(self, trust: np.ndarray) -> np.ndarray:
        """Return bool (rows,): where early exit may stop at the signals in `trust`."""
        return (self.shortfall(trust) == 0) & self.can_identify(trust)

    def can_identify(self, trust: np.ndarray) -> np.ndarray:
        """Return bool (rows,): where the signals in `trust` may name an identity."""
        if self.is_identity is None:
            return np.ones(1, bool)
        return np.count_nonzero(trust * self._identifies, axis=1) > 0

    def shortfall(self, trust: np.ndarray) -> np.ndarray:
        """Return the code for abstaining on each row of `trust` (rows, signals), else 0."""
        fusion = self.config.fusion
        count = np.count_nonzero(trust[:, self._counts], axis=1)
        short = count < fusion.min_signals
        if fusion.min_quality:
            short |= trust @ (self._quality * self._counts) < fusion.min_quality - SLACK
        codes = short * np.uint8(TOO_LITTLE)
        codes[count == 0] = NO_EVIDENCE
        for i, signal in enumerate(self._required):
            codes[trust[:, signal] == 0] = len(_VERDICTS) + i
        return codes

    def final(self, codes: Any, checks: Mapping[str, Any], draw: Callable[[], Any] | None) -> Any:
        """Apply spot checks and the checks to verdict codes (...,), or to one.

        A check is 1, 0, or NaN if it is absent. `draw` gives a random share for each code.
        """
        if draw is not None and self.rule.spec.spot_check:
            codes = codes + SPOT_CHECK * ((codes == ACT) & (draw() < self.rule.spec.spot_check))
        for i, name in reversed(list(enumerate(self.rule.spec.checks))):
            passed = checks.get(name, np.nan)
            failure = self._first_check + 2 * i + (passed != passed)
            codes = codes * (passed == 1) + failure * (passed != 1)
        return codes

    def cheapest(self, uncapped: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the label of least expected cost (...,), and whether acting beats asking."""
        costs = self.rule.spec.costs
        assert costs is not None
        expected = uncapped[..., self._listed] @ self._extra_cost + costs.other * (1 - uncapped)
        least = expected.min(axis=-1)
        # A tie, as far as float32 can tell, goes to the likeliest.
        is_tied = expected <= (least * (1 + _TIE) + _TIE * costs.other)[..., None]
        labels = np.where(is_tied, uncapped, -1).argmax(axis=-1)
        return labels, least <= (np.inf if costs.ask is None else costs.ask)

    def _prepare_costs(self) -> None:
        # Only the listed true classes get a row, so that thousands of classes stay cheap.
        costs = self.rule.spec.costs
        assert costs is not None
        index = {name: k for k, name in enumerate(self.config.classes)}
        self._listed = np.array([index[name] for name in costs.mistakes], np.intp)
        self._extra_cost = np.zeros((len(self._listed), len(index)))
        for row, (true_class, by_action) in enumerate(costs.mistakes.items()):
            for acted_on, cost in by_action.items():
                if acted_on != true_class:
                    self._extra_cost[row, index[acted_on]] = cost - costs.other


def row_argmax(probabilities: np.ndarray) -> np.ndarray:
    """Like `argmax(axis=1)`, which is slow across short rows."""
    n_classes = probabilities.shape[1]
    if type(probabilities) is not np.ndarray or probabilities.flags.c_contiguous or n_classes > 255:
        return probabilities.argmax(axis=1)
    is_top = probabilities == probabilities.max(axis=1, keepdims=True)
    countdown = np.arange(n_classes, 0, -1, dtype=np.uint8)
    return n_classes - (is_top * countdown).max(axis=1).astype(np.intp)
