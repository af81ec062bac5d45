"""Who and what is at a site, so that each is reported once however long it stays.

Boxes are matched from one decision to the next by their overlap, greedily. A box that matches none
stands for any that is missed, so only a rise in their number can make one new.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import product

from edgefuse.runtime import Decision

UNREPORTED, ASKED, ACTED = range(3)
# A detector often gives one thing a second box, mostly within the first or with a low score.
_SAME_OVERLAP = 0.5
_CLEAR_SCORE = 0.5


@dataclass(eq=False)
class Visitor:
    """One box of a class, or the class itself where nothing gives boxes.

    Attributes
    ----------
    is_clear : whether the box is evidence enough of a further one of its class
    is_first : whether it is the best box of one of the decision's labels
    missed_s : since when decisions have not shown it
    """

    name: str
    box: Sequence[float] = (0, 0, 0, 0)
    is_clear: bool = False
    is_first: bool = False
    reported: int = UNREPORTED
    missed_s: float = math.inf


class Presence:
    """The visitors that have not been gone for `quiet_s`. The `empty` classes are none."""

    def __init__(self, quiet_s: float, empty: Collection[str]) -> None:
        self.visitors: list[Visitor] = []
        self._quiet_s = quiet_s
        self._empty = empty

    def see(self, decision: Decision | None, now_s: float) -> None:
        """Take a decision, or None if nothing is in sight."""
        self.drop_gone(now_s)
        found = _visitors_in(decision) if decision and decision.action != "abstain" else []
        found = [x for x in found if x.name not in self._empty]
        unmatched = set(found)
        missed = list(self.visitors)
        pairs = [(old, new) for old, new in product(missed, found) if old.name == new.name]
        # Those reported choose first, or one who steps onto a stray box would seem to be new.
        for old, new in sorted(pairs, key=lambda pair: (-pair[0].reported, -_overlap(*pair))):
            if old in missed and new in unmatched:
                # It stays the same object, since a waiting question may be about it.
                vars(old).update(vars(new), reported=old.reported)
                missed.remove(old)
                unmatched.remove(new)
        for old in missed:
            old.missed_s = min(old.missed_s, now_s)
        self.visitors += [new for new in found if new in unmatched]

    def drop_gone(self, now_s: float) -> None:
        self.visitors = [x for x in self.visitors if now_s < x.missed_s + self._quiet_s]

    def names(self, reported: int) -> set[str]:
        """Return the classes that have been `ACTED` on, or at least `ASKED` about."""
        return {x.name for x in self.visitors if x.reported >= reported}

    def new(self, reported: int) -> list[Visitor]:
        """Return those in the last decision that have yet to be reported so."""
        known = self.names(reported)
        in_sight = [x for x in self.visitors if x.missed_s == math.inf and x.reported < reported]
        return [x for x in in_sight if x.is_clear or (x.is_first and x.name not in known)]


def _visitors_in(decision: Decision) -> list[Visitor]:
    """Return each subject, and the boxes of each label that no subject has."""
    found = [
        Visitor(name, subject["box"], subject["action"] == "act")
        for subject in decision.subjects
        for name in filter(None, subject.get("labels", [subject["label"]]))
    ]
    for name in decision.labels:
        own = [x for x in found if x.name == name]
        if not own:
            by_signal = [_distinct_boxes(decision, signal, name) for signal in decision.boxes]
            own = max(by_signal, key=len, default=[]) or [Visitor(name)]
            found += own
        own[0].is_first = True
    return found


def _distinct_boxes(decision: Decision, signal: str, name: str) -> list[Visitor]:
    """Return what one detector found of a class, best first, but none that repeats a better box."""
    labels = (decision.batch.scopes.artifact.config.signals[signal].map or {}).get(name, ())
    boxes = [box for box in decision.boxes[signal] if box["label"] in labels]
    found = [Visitor(name, box["box"], box["score"] >= _CLEAR_SCORE) for box in boxes]
    return [
        one
        for i, one in enumerate(found)
        if all(_overlap(one, better, pick=min) < _SAME_OVERLAP for better in found[:i])
    ]


def _overlap(one: Visitor, other: Visitor, *, pick: Callable[..., float] = max) -> float:
    """Return the share of the larger box, or with `min` the smaller, that lies in the other."""
    a, b = one.box, other.box
    shared = _area([*map(max, a[:2], b[:2]), *map(min, a[2:], b[2:])])
    return shared and shared / pick(_area(a), _area(b))


def _area(box: Sequence[float]) -> float:
    x1, y1, x2, y2 = box
    return max(x2 - x1, 0) * max(y2 - y1, 0)
