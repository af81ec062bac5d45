"""The decision rule as it is stored, and the verdicts that it can give. `policy.py` applies it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from edgefuse.config.spec import MISTAKES, Config, Costs, DecisionSpec
from edgefuse.fusion.shapes import need
from edgefuse.fusion.softmax import by_class

Action = Literal["act", "ask", "block", "abstain"]
DEFAULT_THRESHOLD = 0.9
NEVER = 2.0  # a threshold or guard that no probability reaches
# A confidence equal to its threshold acts, even when float32 rounding leaves it just below.
SLACK = 5e-7

# From the mildest to the gravest: where several apply, the highest code is the verdict.
VERDICTS: list[tuple[Action, str | None]] = [
    ("act", None),
    ("ask", "a class that must not be missed is too likely"),
    ("ask", "no present signal can recognise an identity"),
    ("ask", "a stranger is in the picture with someone who is known"),
    ("ask", "not confident enough to act"),
    ("ask", "the picture holds too many to judge them all"),
    ("ask", "no present signal can see one of the classes"),
    ("ask", "the rule is not certified for this set of signals"),
    ("ask", "the task is not listed under decision.tasks"),
    ("ask", "the artifact is not calibrated"),
    ("ask", "the signals contradict each other more than they did in fitting"),
    ("ask", "a sensor is suspect, and the others do not settle it"),
    ("ask", "spot check"),
    ("block", "confidence is under block_below"),
    ("abstain", "less evidence than min_signals or min_quality"),
    ("abstain", "no signal is present, other than context"),
]
(
    ACT,
    GUARDED,
    UNIDENTIFIED,
    WITH_STRANGER,
    UNSURE,
    CROWD,
    UNSEEN,
    NOT_VALIDATED,
    UNLISTED,
    UNCALIBRATED,
    CONFLICT,
    DOUBTED,
    SPOT_CHECK,
    BELOW_FLOOR,
    TOO_LITTLE,
    NO_EVIDENCE,
) = range(len(VERDICTS))


@dataclass(eq=False)
class Rule:
    """One task's rule, as baked into the artifact. `softmax.py` says what heads are.

    Attributes
    ----------
    spec : the task's settings, with those that it inherits
    thresholds : float (sets, heads, classes per head)
        The least confidence at which each label is acted on.
    guards : likewise
        Ask when this class is not the label, yet its probability before the cap reaches this.
        Where `max_miss` is one number, all classes but the normal one count as one class here.
    sets : uint64 (sets,), ascending, or None if one row serves every set
        The validated sets of present signals, as `set_ids` names them. Any other set asks.
    summary : the rule's limits and assumptions, in words
    sites : by site, the rule that meets the limits there, instead of this one
    identifiers, anonymous : signal indexes, and class names
        Unless one of these signals is present, only these classes are acted on. Off if no signal.
    visit_looks, visit_confidence : see `may_act_in_visit`
    visit_acts_again : whether the limits were validated for visits that act on each new class
    """

    spec: DecisionSpec
    thresholds: np.ndarray
    guards: np.ndarray
    sets: np.ndarray | None = None
    summary: str = ""
    sites: dict[str, Rule] = field(default_factory=dict)
    identifiers: tuple[int, ...] = ()
    anonymous: tuple[str, ...] = ()
    visit_looks: int = 1
    visit_confidence: float = 0.0
    visit_acts_again: bool = False

    def may_act_in_visit(self, n_earlier: Any, confidence: Any) -> Any:
        """Whether a decision that would act on its own may do so in a visit; for arrays too.

        Each is another chance to be wrong, so `max_error` and `max_miss` bound how many there are.
        """
        is_allowed = (n_earlier < self.visit_looks) & (confidence >= self.visit_confidence)
        return is_allowed | (not self.spec.has_limits)

    def cut_offs(self, config: Config) -> dict[str, Any]:
        """Return the cut-offs for the fullest set of signals, as `Artifact.describe` gives them."""
        ids = [2 ** len(config.signals) - 1] if self.sets is None else self.sets.tolist()
        if not ids:
            return {"signals": [], "act_from": {}, "ask_from": {}, "together": False}
        fullest = max(ids, key=int.bit_count)
        thresholds = self.thresholds[ids.index(fullest)]
        guards = self.guards[ids.index(fullest)]
        if self.spec.costs is not None and thresholds.shape[1] == 2:
            thresholds = _break_even(self.spec.costs, config)
        if self.spec.costs is None or thresholds.shape[1] == 2:  # or no one figure decides
            thresholds = np.maximum(thresholds, self.spec.block_below or 0)
        if config.multi_label:  # a limit on the no is one on the yes, from the other side
            thresholds, guards = (
                np.maximum(thresholds, 1 - guards[:, ::-1]),
                np.minimum(guards, 1 - thresholds[:, ::-1]),
            )
        act_from, ask_from = (
            zip(config.classes, by_class(x, config.multi_label).clip(0, 1).tolist(), strict=True)
            for x in (thresholds, guards)
        )
        return {
            "signals": [name for s, name in enumerate(config.signals) if fullest >> s & 1],
            "act_from": {name: p for name, p in act_from if p > 0},
            "ask_from": {name: p for name, p in ask_from if p < 1},
            "together": isinstance(self.spec.max_miss, float),
        }

    def acts_in_visit(
        self, is_sure: np.ndarray, confidence: np.ndarray, labels: np.ndarray
    ) -> np.ndarray:
        """Return which of a visit's decisions act: the first that may, and any with a new class.

        `labels` is bool (..., decisions, classes). The others and the result are (..., decisions).
        """
        acts = is_sure & self.may_act_in_visit(np.arange(is_sure.shape[-1]), confidence)
        shown = labels & acts[..., None]
        has_new = (shown & (shown.cumsum(axis=-2) == 1)).any(axis=-1)
        return acts & ((acts.cumsum(axis=-1) == 1) | (has_new & self.visit_acts_again))

    def check(self, config: Config) -> None:
        """Raise ValueError if the arrays do not fit the config, or each other."""
        ids = np.zeros(1, np.uint64) if self.sets is None else self.sets
        shape = (*ids.shape, *head_shape(len(config.classes), config.multi_label))
        need(ids.dtype == np.uint64 and ids.ndim == 1, "the rule's sets of signals")
        need(self.thresholds.shape == self.guards.shape == shape, "the decision rule")
        need(set(self.spec.checks) <= set(config.checks), "the rule's checks")
        for own in self.sites.values():
            own.check(config)


def _break_even(costs: Costs, config: Config) -> np.ndarray:
    """Return (heads, 2): the probability from which each of two answers is the cheapest action."""
    first, last = config.classes[0], config.classes[-1]
    mistakes = [[(last, first), (first, last)]]
    if config.multi_label:
        mistakes = [[(name, mistake) for mistake in MISTAKES] for name in config.classes]
    if_wrong = np.maximum(
        [[costs.mistakes.get(name, {}).get(key, costs.other) for name, key in m] for m in mistakes],
        1e-30,
    )
    beats_asking = 1 - (np.inf if costs.ask is None else costs.ask) / if_wrong
    return np.maximum(beats_asking, if_wrong / if_wrong.sum(axis=1, keepdims=True))


def head_shape(n_classes: int, multi_label: bool) -> tuple[int, int]:
    """Return the number of heads, and of classes per head."""
    return (n_classes, 2) if multi_label else (1, n_classes)


def set_ids(present: np.ndarray) -> np.ndarray:
    """Return uint64 (rows,) for bool (rows, signals). Bit s stands for signal s."""
    return present.astype(np.uint64) @ 2 ** np.arange(present.shape[1], dtype=np.uint64)
