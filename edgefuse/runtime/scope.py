"""What is worked out once for a site and task, and once for each set of present signals."""

from __future__ import annotations

from collections.abc import Callable
from math import exp
from os import urandom
from typing import Any

import numpy as np

from edgefuse.artifact import Artifact
from edgefuse.fusion import rule
from edgefuse.fusion.row import RowMap, top_class
from edgefuse.fusion.softmax import softmax
from edgefuse.runtime.decision import Decision

# For a call's keys: how to pick its readings, their lengths, how to weigh them, and their case.
Lane = tuple[Callable[..., Any], list[int], Callable[[np.ndarray], np.ndarray], "Case"]
_CACHE_BYTES = 8 << 20
_BYTES_PER_CASE = 4096  # the Python objects around its arrays


class Scopes:
    """The calibrations in use, by site and task. All share one budget of cached bytes."""

    def __init__(self, artifact: Artifact) -> None:
        self.artifact = artifact
        self._scopes: dict[tuple[str, str], Scope] = {}
        self._n_bytes = 0

    def get(self, site: str, task: str) -> Scope:
        scope = self._scopes.get((site, task))
        if scope is None:
            scope = Scope(self, site, self.artifact.config.task_named(task))
            self.charge(sum(term.weights.nbytes for term in scope.fuser.terms))
            self._scopes[site, task] = scope
        return scope

    def charge(self, n_bytes: int) -> None:
        """Count a new entry, and drop all the others once they pass the budget."""
        self._n_bytes += n_bytes + _BYTES_PER_CASE
        if self._n_bytes > _CACHE_BYTES:
            self.clear()

    def clear(self) -> None:
        """Drop everything but the first scope, which is the runtime's own."""
        self._n_bytes, scopes = 0, list(self._scopes.values())
        self._scopes = {(scope.site, scope.task): scope for scope in scopes[:1]}
        for scope in scopes:
            scope.cases.clear()
            scope.lanes.clear()


class Scope:
    """The fuser and the rule for one site and task."""

    def __init__(self, scopes: Scopes, site: str, task: str) -> None:
        artifact = scopes.artifact
        self.site, self.task, self.charge = site, task, scopes.charge
        self.names = tuple(artifact.config.signals)
        self.fuser, task_rule = artifact.calibration(site, task)
        self.judge = rule.DecisionPolicy(artifact.config, task_rule, artifact.calibrated)
        self.cases: dict[tuple[int, int], Case] = {}
        self.lanes: dict[tuple[str, ...], Lane] = {}

    def case(self, used: int, skipped: int = 0, quality: np.ndarray | None = None) -> Case:
        """Return the case for sets of signals given as bits, and the caller's qualities."""
        if quality is not None:
            return Case(self, used, skipped, quality)
        case = self.cases.get((used, skipped))
        if case is None:
            case = Case(self, used, skipped, np.ones(len(self.names), np.float32))
            self.charge(case.map.n_bytes + 8 * len(case.thresholds))
            self.cases[used, skipped] = case
        return case


class Case:
    """One set of present signals: its linear map and the rule's limits, as plain Python values."""

    def __init__(self, scope: Scope, used: int, skipped: int, quality: np.ndarray) -> None:
        judge, signals = scope.judge, range(len(scope.names))
        trust = quality * np.array([used >> s & 1 for s in signals], np.float32)
        self.scope, self.cap, self.classes = scope, scope.fuser.cap, judge.config.classes
        self.map = RowMap(scope.fuser, trust)
        self.absent = [s for s in signals if not used >> s & 1]
        self.parts: list[tuple[int, slice]] = []
        for s in self.map.signals:
            start = self.parts[-1][1].stop if self.parts else 0
            self.parts.append((s, slice(start, start + scope.fuser.maps[s].width)))

        available = np.array([[(used | skipped) >> s & 1 for s in signals]], bool)
        thresholds, guards, refusal = judge.limits(available)
        self.thresholds: list[float] = thresholds[0].tolist()
        self.thresholds *= len(self.classes) // len(self.thresholds)
        self.shortfall = int(judge.shortfall(trust[None])[0])
        self._guards = list(
            zip(judge.rule.guard_classes.tolist(), guards[0].tolist(), strict=False)
        )
        self._refusal = int(refusal[0])
        spec = judge.rule.spec
        self._is_plain = not (
            self.shortfall
            or self._refusal
            or judge.needs_scores
            or spec.block_below
            or spec.spot_check
        )

    def conclude(self, scores: np.ndarray) -> Decision | None:
        """Apply the rule to log-odds (classes,); None if they hold NaN."""
        best, share = top_class(scores)
        if share != share:
            return None
        decision = Decision()
        decision._case, decision._scores, decision._best = self, scores, best
        decision._share = share
        decision.label = self.classes[best]
        decision.confidence = confidence = share if share < self.cap else self.cap
        if not self._is_plain:
            decision._verdict = self._verdict(decision, share)
            decision.action = self.scope.judge.verdicts[decision._verdict][0]
        elif confidence >= self.thresholds[best]:
            decision.action, decision._verdict = "act", rule.ACT
        else:
            decision.action, decision._verdict = "ask", rule.UNSURE
        return decision

    def _verdict(self, decision: Decision, top_share: float) -> int:
        judge, scores, label = self.scope.judge, decision._scores, decision._best
        worthwhile = True
        if judge.rule.spec.costs is not None:
            cheapest, is_worthwhile = judge.cheapest(softmax(scores))
            label, worthwhile = int(cheapest), bool(is_worthwhile)
            if label != decision._best:
                decision.label = self.classes[label]
                decision.confidence = float(decision.probabilities[label])
        if self.shortfall:
            decision.label = None
            return self.shortfall
        if decision.confidence < judge.floor:
            return rule.FLOOR
        if self._refusal:
            return self._refusal
        if not worthwhile or decision.confidence < self.thresholds[label]:
            return rule.UNSURE
        top = scores.item(decision._best)
        for guarded, limit in self._guards:
            if guarded != label and top_share * exp(scores.item(guarded) - top) >= limit:
                return rule.GUARDED
        if judge.rule.spec.spot_check and _random() < judge.rule.spec.spot_check:
            return rule.SPOT_CHECK
        return rule.ACT


def _random() -> float:
    return int.from_bytes(urandom(4), "little") / 2**32
