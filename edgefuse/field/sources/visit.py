"""A visit: many decisions on one event, and a record for each class or person that is new in it.

A decision that is sure of someone new is recorded at once, as an action. Of the others, the visit
keeps the one that makes the best question, and records it when no better one can come.

Each decision is another chance to be wrong. So under `max_error` or `max_miss` a visit has only as
many chances to act as `fit` has validated. Whether a decision uses up a chance depends on which
signals are present, never on what they say, so that the visit matches those that `fit` replayed.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from edgefuse.field.log.writer import SPOT_CHECK
from edgefuse.field.sources.presence import ACTED, ASKED, Presence, Visitor
from edgefuse.field.sources.spec import EventSpec
from edgefuse.fusion import reasons
from edgefuse.fusion.rule import Rule
from edgefuse.runtime import Decision

_SETTLE_S = 1.5  # for slower sensors to report; a window of sound takes about one second
_STEADY_PERIOD_S = 0.25  # between decisions on frames while the visit is steady, to save CPU time
_BOUNCE_S = 0.5  # presses that come faster are one


class Candidate(NamedTuple):
    """A decision that has yet to be recorded, the pictures and sounds behind it, and who is new."""

    decision: Decision
    time_s: float | None
    media: Mapping[str, Any]
    new: Sequence[Visitor] = ()


class Visit:
    """One site's visits, in turn.

    Attributes
    ----------
    presence : outlives each visit
    is_continued : whether it only carries on from one that reached `max_s`, with no new trigger
    holding : the triggers that are on until they say otherwise
    """

    def __init__(self, event: EventSpec) -> None:
        self.is_open = False
        self.is_continued = False
        self.presence = Presence(event.quiet_s, event.empty)
        self.holding: set[str] = set()
        self._event = event
        self._pressed_s = -math.inf
        self._question: Candidate | None = None  # the best so far

    def trigger(self, name: str, is_on: bool, holds: bool, now_s: float) -> bool:
        """Note a trigger's report, and say whether it fires. One that `holds` fires only once."""
        was_on = name in self.holding
        if is_on or was_on:
            self._active_s = now_s
        self.holding.discard(name)
        if is_on and holds:
            self.holding.add(name)
        return is_on and not was_on

    def press(self, now_s: float) -> bool:
        """Make everyone new, and say whether this press needs a visit of its own."""
        last_s = self._pressed_s
        self._pressed_s = now_s
        if self.is_open and now_s < last_s + _BOUNCE_S:
            return False
        self.presence.visitors.clear()
        return self.is_open and (self._has_record or self._is_spent or last_s >= self.opened_s)

    def open(
        self, awaited: Collection[str], rule: Rule, now_s: float, is_continued: bool = False
    ) -> None:
        """Begin a visit. `awaited` names the signals that report afresh in each."""
        self.is_open = True
        self.is_continued = self._has_record = is_continued
        self._is_steady = False
        self._awaited = awaited
        self._rule = rule
        self._has_limit = rule.spec.has_limits
        self.opened_s = self._decided_s = now_s
        self._evidence_s: float | None = None  # when the first of those signals reported
        self._counted: list[tuple[bool, float, np.ndarray]] = []  # for `Rule.acts_in_visit`
        self.presence.drop_gone(now_s)
        # More chances on one visitor could add only mistakes, since a right answer is no news. So
        # there are none, unless each class has a head and a limit of its own.
        is_same = self.presence.names(ACTED) and rule.thresholds.shape[1] == 1
        starts_spent = self._has_limit and (is_continued or is_same)
        self._n_chances_used = rule.visit_looks if starts_spent else 0

    def is_over(self, now_s: float) -> bool:
        """Say whether an open visit's time is up."""
        quiet_s = math.inf if self.holding else self._active_s + self._event.quiet_s
        return now_s >= min(quiet_s, self.opened_s + self._event.max_s)

    def wants_decision(self, now_s: float) -> bool:
        """Say whether it has waited long enough for slower sensors to decide without them."""
        if not self.is_open or self._n_chances_used:
            return False
        return self.is_over(now_s) or self._decided_s < self._settles_s <= now_s

    def wants_frame(self, now_s: float) -> bool:
        """Say whether a frame is worth a decision. Fewer are while the visit is steady."""
        if not (self.is_open and self._is_steady):
            return True
        return now_s >= self._decided_s + _STEADY_PERIOD_S

    def offer(self, candidate: Candidate, now_s: float) -> Candidate | None:
        """Consider a decision. Return it, or an earlier one, if that is now to be recorded."""
        decision = candidate.decision
        self._decided_s = now_s
        self.presence.see(decision, now_s)
        self._is_steady = self._has_nothing_to_hurry(decision)
        lacking = {name for name, why in decision.missing.items() if why != reasons.SKIPPED}
        counts = self._is_ready(lacking, now_s) and self._is_judged(decision)

        if counts and self._use_chance(decision):
            new = self._to_act_on(decision)
            # With no limit, an empty scene waits for the end: the visitor may be yet to appear.
            may_be_empty = self._has_limit and not self._has_record
            if new or (may_be_empty and self._is_empty(decision)):
                return self._report(candidate._replace(new=new), ACTED)

        candidate = candidate._replace(new=self.presence.new(ASKED))
        if counts and candidate.new and self._is_final(candidate):
            self._question = candidate
            return self.ask()
        if candidate.new or self._is_unexplained(decision):
            self._keep_if_best(candidate, counts, len(lacking), now_s)
        was_last_chance = counts and self._is_spent and not self._has_record
        return self.ask() if was_last_chance or self._has_subject_left else None

    def ask(self) -> Candidate | None:
        """Return the best question, or a decision that shows nothing, if there is either."""
        if self._question is None:
            return None
        decision = self._question.decision
        if is_sure(decision) and (self._has_limit or not self._is_empty(decision)):
            decision.hold_back()
        return self._report(self._question, ASKED)

    def _report(self, candidate: Candidate, reported: int) -> Candidate:
        for visitor in candidate.new:
            visitor.reported = reported
        self._has_record = True
        self._question = None
        return candidate

    def _is_empty(self, decision: Decision) -> bool:
        return set(decision.labels) <= set(self._event.empty)

    def _has_nothing_to_hurry(self, decision: Decision) -> bool:
        """Say whether someone is there, and no action on them waits for the next frame."""
        if not decision.calibrated:  # it never acts
            return bool(self.presence.visitors)
        return bool(self.presence.names(ACTED)) and not self.presence.new(ACTED)

    # Actions

    @property
    def _settles_s(self) -> float:
        return (self._evidence_s or self.opened_s) + _SETTLE_S

    @property
    def _is_spent(self) -> bool:
        """Whether it has used up its chances to act."""
        return not self._rule.may_act_in_visit(self._n_chances_used, 1.0)

    def _is_ready(self, lacking: set[str], now_s: float) -> bool:
        """Say whether a decision that lacks these signals is worth a chance."""
        has_some = not lacking.issuperset(self._awaited)
        if has_some:
            self._evidence_s = self._evidence_s or now_s
        if lacking.isdisjoint(self._awaited) or self.is_over(now_s):
            return True
        has_settled = now_s >= self._settles_s
        if self._rule.may_act_in_visit(self._n_chances_used + 1, 1.0):
            return self._evidence_s is not None or has_settled
        # The last chance waits for every sensor, and is never spent on a visitor not yet in view.
        return has_some and has_settled

    def _is_judged(self, decision: Decision) -> bool:
        """Say whether the action came from the evidence. One from a failed check does not."""
        if decision.action == "block":
            return self._rule.spec.block_below is not None
        return decision.action != "abstain"

    def _use_chance(self, decision: Decision) -> bool:
        """Count a decision, and say whether the rule lets it act."""
        was_spent = self._is_spent
        self._n_chances_used += 1
        if was_spent or not self._has_limit:
            return is_sure(decision) and not was_spent
        labels = decision.batch.label_matrix[0]
        self._counted.append((is_sure(decision), decision.confidence, labels))
        return self._rule.acts_in_visit(*map(np.array, zip(*self._counted, strict=True)))[-1]

    def _to_act_on(self, decision: Decision) -> list[Visitor]:
        new = self.presence.new(ACTED)
        if decision.batch.scopes.artifact.config.unknown in self.presence.names(ASKED):
            # A stranger who looks away for a moment must not turn a question into an action.
            return [x for x in new if x.reported != ASKED]
        return new

    # Questions

    @property
    def _has_subject_left(self) -> bool:
        """Whether all whom the best question is about have gone."""
        subjects = self._question.new if self._question else ()
        return bool(subjects) and set(subjects).isdisjoint(self.presence.visitors)

    def _is_final(self, candidate: Candidate) -> bool:
        """Say whether later decisions could not spare this question, so that it need not wait."""
        if is_sure(candidate.decision):
            return self._is_spent
        # As when a stranger joins a resident.
        return bool(candidate.decision.subjects) and any(x.is_clear for x in candidate.new)

    def _is_unexplained(self, decision: Decision) -> bool:
        """Say whether the visit lacks a record, and who is known does not explain this decision."""
        known = self.presence.names(ASKED)
        unsure = {name for name, action in decision.actions.items() if action != "act"}
        is_in_doubt = decision.calibrated and not is_sure(decision) and unsure - known
        return not self._has_record and bool(is_in_doubt or not known)

    def _keep_if_best(
        self, candidate: Candidate, counts: bool, n_lacking: int, now_s: float
    ) -> None:
        decision = candidate.decision
        rank = (
            decision.action != "abstain",
            self._is_judged(decision),
            counts,
            not (is_sure(decision) and self._is_empty(decision)),
            len(candidate.new),
            -n_lacking,
        )
        is_arriving = now_s <= self.opened_s + _SETTLE_S  # the first frames show only an edge
        if not self._question or rank > self._rank or (is_arriving and rank == self._rank):
            self._question = candidate
            self._rank: tuple[int, ...] = rank


def is_sure(decision: Decision) -> bool:
    """Say whether it acts, or would but for a spot check."""
    return decision.action == "act" or decision.reason == SPOT_CHECK
