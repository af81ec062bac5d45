"""One row on which health doubts some signal."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from edgefuse.fusion import health, rule
from edgefuse.fusion.watch import Verdict
from edgefuse.runtime.scope import Compiled


class Fused(NamedTuple):
    """A program with its rule, its joined inputs, and the log-odds (classes,)."""

    compiled: Compiled
    joined: np.ndarray
    scores: np.ndarray


class DoubtedRow:
    """Attributes
    ----------
    degrees : {signal index: its degree of doubt}, for those that have any
    problems : {signal index: what is wrong}, for those that are dropped
    codes : {signal index: its code}, for those that failed the check on this reading
    given : {signal index: its output as it came}, for those that are doubted
    program, pulled : every signal, and their joined inputs with far outputs pulled in
    fused : what the decision rests on
    """

    def __init__(self, face: Fused, odd: Mapping[int, int], verdict: Verdict) -> None:
        """`face` takes every output at face value. `odd` has the codes of odd inputs."""
        compiled, scope, self._face = face.compiled, face.compiled.scope, face
        self.program = compiled.program
        self._own = dict(zip(self.program.signals, self.program.columns, strict=True))
        self.codes, self.pulled = {s: odd[s] for s in odd if s in self._own}, face.joined.copy()
        for s in compiled.outside(face.joined):
            self.pulled[self._own[s]], is_far = scope.ranges[s].pull_in(face.joined[self._own[s]])
            if is_far:
                self.codes.setdefault(s, health.FAR_CODE)
        self.degrees = {s: degree for s, degree in verdict.doubts.items() if s in self._own}
        self.problems = {s: why for s, why in verdict.problems.items() if s in self._own}
        for s, code in self.codes.items():
            own = health.FAR if code == health.FAR_CODE else health.DROPPED
            self.degrees[s] = max(self.degrees.get(s, own), own)
            if code != health.FAR_CODE:
                self.problems[s] = scope.input_problems[code]
        self.given = {s: face.joined[self._own[s]] for s in self.degrees}
        self.fused = self._weighed(health.WEIGHTS) if self.degrees else face

    def allows(self, label: int) -> bool:
        """Whether the rule may act on this label."""
        degrees = self.degrees.values()
        is_used = health.FAR in degrees or health.SUSPECT in degrees
        if is_used and not _acts(self._weighed(health.IF_TRUSTED), label):
            return False
        if _acts(self._face, label):
            return True
        if is_used or health.OBJECTING in degrees:
            return False
        protection = self._face.compiled.scope.protection
        return not protection.objects([label], self.fused.scores[None], self._face.scores[None])[0]

    def _weighed(self, weights: np.ndarray) -> Fused:
        """Fuse with each doubted signal's quality multiplied by the weight for its degree."""
        face = self._face.compiled
        used, quality = face.used, face.passed
        for s, degree in self.degrees.items():
            if not weights[degree]:
                used &= ~(1 << s)
            elif weights[degree] < 1:
                quality = (
                    np.ones(len(face.scope.names), np.float32)
                    if quality is None
                    else quality.copy()
                )
                quality[s] *= weights[degree]
        compiled = face.scope.compile(used, face.skipped, quality)
        parts = [self.pulled[self._own[s]] for s in compiled.program.signals]
        joined = np.concatenate(parts or [self.pulled[:0]])
        return Fused(compiled, joined, compiled.log_odds(joined))


def _acts(fused: Fused, label: int) -> bool:
    found, _, code = fused.compiled.rule.judge(fused.scores)
    return found == label and code == rule.ACT
