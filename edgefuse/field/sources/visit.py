"""A visit: many looks at one event, and one answer."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from edgefuse.field.sources.spec import EventSpec
from edgefuse.fusion import reasons
from edgefuse.fusion.rule import Rule
from edgefuse.runtime import Decision

SPOT_CHECK = "spot check"
_SETTLE_S = 1.5  # for slower sensors to report; a window of sound takes about one second


class Look(NamedTuple):
    """A decision that has yet to be recorded, with the pictures and sounds behind it."""

    decision: Decision
    time_s: float | None
    media: Mapping[str, Any]


class Visit:
    """Acts at the first look that the rule allows, or else keeps the fullest to ask about.

    Under a promise, which looks count depends on the signals present and never on what they say,
    so the choice adds no chance of being wrong to those that `fit` has replayed.

    Attributes
    ----------
    is_answered : whether it has given its one record. It stays open, and so silent, until it ends
    """

    def __init__(
        self, event: EventSpec, awaited: Collection[str], rule: Rule, now_s: float
    ) -> None:
        """`awaited` names the signals whose sources report afresh in each visit."""
        self._event, self._awaited, self._rule = event, awaited, rule
        self.opened_s = self._active_s = now_s
        self._settles_s = now_s + _SETTLE_S
        self._has_evidence = self._has_settled = self.is_answered = False
        self._holding: set[str] = set()
        self._n_looks = 0
        self._best: Look | None = None
        self._best_rank: tuple[int, ...] = ()

    @property
    def ends_s(self) -> float:
        quiet_s = math.inf if self._holding else self._active_s + self._event.quiet_s
        return min(quiet_s, self.opened_s + self._event.max_s)

    def trigger(self, name: str, is_on: bool, holds: bool, now_s: float) -> None:
        """Note a trigger's report. One that `holds` stays on until it says otherwise."""
        if is_on or name in self._holding:
            self._active_s = now_s
        (self._holding.add if is_on and holds else self._holding.discard)(name)

    def wants_look(self, now_s: float) -> bool:
        """Say whether it has waited long enough for slower sensors to decide without them."""
        if self._n_looks or self.is_answered:
            return False
        return now_s >= self.ends_s or (now_s >= self._settles_s and not self._has_settled)

    def offer(self, look: Look, now_s: float) -> Look | None:
        """Consider a look; return the visit's answer if this settles it."""
        decision, rule = look.decision, self._rule
        # A failed check says nothing of the evidence, so it uses up no look.
        is_judged = decision.action in ("act", "ask") or (
            decision.action == "block" and rule.spec.block_below is not None
        )
        counts = self._is_ready(decision, now_s) and is_judged
        is_empty = self._shows_nothing(decision)
        if counts:
            may_act = rule.may_act_in_visit(self._n_looks, decision.confidence)
            if is_sure(decision) and may_act and not is_empty:
                self.is_answered = True
                return look
            self._n_looks += 1
        n_lacking = sum(why != reasons.SKIPPED for why in decision.missing.values())
        rank = (decision.action != "abstain", is_judged, counts, not is_empty, -n_lacking)
        is_arriving = now_s <= self.opened_s + _SETTLE_S  # the first frames show only an edge
        if rank > self._best_rank or (is_arriving and rank == self._best_rank):
            self._best, self._best_rank = look, rank
        is_spent = counts and not rule.may_act_in_visit(self._n_looks, 1.0)
        return self.close() if is_spent else None

    def close(self) -> Look | None:
        """Return the look to ask about, or one that shows nothing, unless it has been answered."""
        if self.is_answered or self._best is None:
            return None
        self.is_answered, decision = True, self._best.decision
        if is_sure(decision) and not self._shows_nothing(decision):
            decision.hold_back()
        return self._best

    def _shows_nothing(self, decision: Decision) -> bool:
        """Being sure of an empty scene must not end a visit: the visitor may be yet to appear."""
        is_empty = all(label in self._event.empty for label in decision.labels)
        return is_empty and is_sure(decision) and not self._rule.spec.has_promise

    def _is_ready(self, decision: Decision, now_s: float) -> bool:
        present = [s for s in self._awaited if decision.missing.get(s) in (None, reasons.SKIPPED)]
        if present and not self._has_evidence:
            self._has_evidence, self._settles_s = True, now_s + _SETTLE_S
        self._has_settled = now_s >= self._settles_s
        if len(present) == len(self._awaited) or now_s >= self.ends_s:
            return True
        if self._rule.may_act_in_visit(self._n_looks + 1, 1.0):
            return self._has_evidence or self._has_settled
        # The last look waits for every sensor, and is never spent on a visitor not yet in view.
        return bool(present) and self._has_settled


def is_sure(decision: Decision) -> bool:
    """Say whether it acts, or would but for a spot check."""
    return decision.action == "act" or decision.reason == SPOT_CHECK
