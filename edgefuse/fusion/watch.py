"""The watch over time: which sensor has stopped following the others, and what is wrong with it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from edgefuse.fusion import reasons
from edgefuse.fusion.agreement import STEP, Comparison, Opinions, Panel, any_by_step, by_step, cusum
from edgefuse.fusion.doubt import DROPPED, OBJECTING, SUSPECT, UNCONFIRMED
from edgefuse.fusion.symptoms import Case, Pace, Streaks

# Levels of a part's sum of discord, in nats.
ALERT = 4.0  # look after every step, and run the models that early exit would skip
DISCOUNT = 8.0
CONVICT = 20.0
_CEILING = 30.0  # so that recovery takes no longer after a day's fault than after a minute's
_LEAD = 4.0  # over the next part, to be singled out
_ONE_CLASS, _MIXED = 0.9, 0.7  # of `Case.sameness`: over the first is a run, under the second not
# While all is calm the verdict is renewed once in this many steps, which saves time. A sensor may
# be broken from the start, so each of the first few gets a look.
_CALM_STEPS = 4


class Verdict(NamedTuple):
    """What the watch holds, until it next looks.

    Attributes
    ----------
    doubts : {signal index: its degree of doubt}, for those that have any
    problems : {signal index: what is wrong}, for those that are dropped
    alarms : {signal: what is wrong}
    is_calm : whether nothing is under scrutiny
    """

    doubts: dict[int, int]
    problems: dict[int, str]
    alarms: dict[str, str]
    is_calm: bool


CALM = Verdict({}, {}, {}, True)


class Watch:
    """One site's memory. It keeps a CUSUM of discord for each part of a `Panel`."""

    def __init__(self, panel: Panel) -> None:
        self.verdict = self._found = CALM
        self._panel, self._n_steps = panel, 0
        self._last = np.zeros((len(panel.names), panel.n_classes), np.float32)
        self._sums, self._weights = np.zeros(len(panel.parts)), panel.weights
        self._pace, self._streaks = Pace(panel), Streaks(panel)
        self._convicted: dict[int, tuple[int, str]] = {}  # by part: its degree, and the problem
        self._case: Case | None = None

    @property
    def steps_to_look(self) -> int:
        """How many steps may gather before the verdict is due, if none has an odd reading."""
        if self.verdict is not CALM or self._n_steps < _CALM_STEPS:
            return 1
        return _CALM_STEPS - self._n_steps % _CALM_STEPS

    def follow(self, opinions: Opinions) -> int:
        """Take whole steps of rows, up to the first change of verdict. Return how many rows."""
        dropped = np.zeros(len(self._last), bool)
        dropped[list(self.verdict.problems)] = True
        found = self._panel.compare(opinions, self._last, dropped)
        pairs = by_step(found.discord)
        n_steps, before, step = pairs.shape[1], self.verdict, 0
        is_odd = None
        if opinions.odd is not None:
            is_odd = any_by_step(opinions.odd.max(axis=0) > 0)
        while step < n_steps and self.verdict is before:
            if self._found is CALM and before is CALM:
                step += self._skim(found, pairs, is_odd, step)
                if step == n_steps:
                    break
            rows = slice(step * STEP, (step + 1) * STEP)
            is_due = self.steps_to_look == 1 or (is_odd is not None and is_odd[step])
            self._pace.add(found, step, step + 1)
            self._streaks.add(opinions.take(rows))
            self._found = self._weigh(found, pairs[:, step], rows)
            step, self._n_steps = step + 1, self._n_steps + 1
            if is_due and self._found != before:
                self.verdict = self._found
        self._last = found.evidence[:, :, step * STEP - 1].copy()
        return step * STEP

    def _skim(
        self, found: Comparison, pairs: np.ndarray, is_odd: np.ndarray | None, first: int
    ) -> int:
        """Pass all the steps before the first that needs a closer look. Return how many."""
        sums = cusum(self._sums, self._weights @ pairs[:, first:])
        eventful = sums.max(axis=0, initial=0) >= ALERT
        if is_odd is not None:
            eventful |= is_odd[first:]
        n_steps = [*eventful.tolist(), True].index(True)
        n_steps = min(n_steps, self._pace.steps_before_stale(found, first))
        if n_steps:
            self._sums, self._n_steps = sums[:, n_steps - 1], self._n_steps + n_steps
            self._pace.add(found, first, first + n_steps)
        return n_steps

    def _weigh(self, found: Comparison, pairs: np.ndarray, rows: slice) -> Verdict:
        """Add one step to the sums, and return what they now show."""
        sums, is_free = self._sums + self._weights @ pairs, ~self._marked(self._convicted)
        # Taking the excess from all alike keeps the culprit's lead over its witnesses.
        sums -= is_free * max(sums[is_free].max(initial=0) - _CEILING, 0)
        self._sums = sums.clip(0, _CEILING)
        is_frozen = self._pace.frozen()
        for part, (_, problem) in list(self._convicted.items()):
            if self._sums[part] < DISCOUNT or (problem == reasons.FROZEN and not is_frozen[part]):
                self._sums[part] = min(self._sums[part], DISCOUNT)
                del self._convicted[part]
                self._choose_witnesses()
        if self._sums.max(initial=0) < ALERT:
            self._case = None
            return (
                self._verdict([], []) if self._streaks.are_running or self._pace.stale() else CALM
            )
        self._case = self._case or Case(self._panel)
        self._case.add(found, rows, pairs, self._weights)
        return self._verdict(*self._judge(self._case, is_frozen))

    def _judge(self, case: Case, is_frozen: np.ndarray) -> tuple[list[int], list[int]]:
        """Convict any part that can be. Return the suspects, and those of them that deserve an
        alarm although it is not clear which is at fault.
        """
        sums, is_far, is_slow = self._sums, self._streaks.far(), self._pace.slow()
        is_free, sameness = ~self._marked(self._convicted), case.sameness()
        has_varied = sameness < _ONE_CLASS
        # A signal that repeats itself by nature may do so for as long as the class stays the same.
        is_frozen = is_frozen & (has_varied | ~self._panel.all_of(self._panel.repeats))
        suspect = is_free & (sums > DISCOUNT)
        # Repeats and odd values prove no disagreement, but they show whose fault one is.
        if is_plain := bool((suspect & (is_frozen | is_far)).any()):
            suspect &= is_frozen | is_far
        elif suspect.any():
            suspect = is_free & (sums > sums[suspect].max() - _LEAD)
        accused = np.flatnonzero(suspect).tolist()
        among_rest = case.discord_among(~self._panel.members[~is_free | suspect].any(axis=0))
        if accused and not is_plain and among_rest > DISCOUNT:
            return np.flatnonzero(is_free).tolist(), []  # the witnesses are no better: all is new
        proven = [p for p in accused if sums[p] > CONVICT and (is_frozen[p] or not is_slow[p])]
        strong = [part for part in proven if is_frozen[part] or case.is_broad(part)]
        if not (is_plain or (len(accused) == 1 and among_rest <= 0)):
            strong = []
        is_lasting = len(proven) == len(accused) > 1 and not strong and has_varied[accused].any()
        for part in [*self._convicted, *strong]:
            # A run of one class, that only this sensor sees, would look just the same. With two
            # classes, so would any mixture.
            is_shown = (is_frozen[part] and not is_far[part]) or (
                case.is_broad(part) and self._panel.n_classes > 2
            )
            is_proven = self._panel.multi_label or (is_shown and sameness[part] < _MIXED)
            was_proven = self._convicted.get(part, (OBJECTING,))[0] == DROPPED
            problem = reasons.FAR_OUTPUT if is_far[part] else reasons.AT_ODDS
            self._convicted[part] = (
                DROPPED if is_proven or was_proven else OBJECTING,
                reasons.FROZEN if is_frozen[part] else problem,
            )
        if strong:
            self._sums = sums * self._marked(self._convicted)  # the rest was the culprit's doing
            self._choose_witnesses()
        return [part for part in accused if part not in strong], accused if is_lasting else []

    def _verdict(self, suspects: list[int], unclear: list[int]) -> Verdict:
        panel, problems, alarms = self._panel, {}, {}
        doubts = dict.fromkeys(self._pace.stale(), UNCONFIRMED)
        doubts |= dict.fromkeys(self._signals_of(suspects), SUSPECT)
        for s in self._signals_of(unclear):
            alarms[s] = reasons.unclear([panel.parts[part] for part in unclear])
        for s, problem in self._streaks.lasting().items():
            alarms[s] = problem
            if problem == panel.far_problems[s]:
                doubts[s], problems[s] = OBJECTING, problem
        # A whole sensor goes last, so that it is named in place of its models.
        for part, (degree, problem) in sorted(self._convicted.items(), reverse=True):
            for s in self._signals_of([part]):
                doubts[s], problems[s] = degree, reasons.suspect(panel.parts[part], problem)
                if problem != reasons.FROZEN or self._pace.is_long_idle(part):
                    alarms[s] = problems[s]
        named = {panel.names[s]: problem for s, problem in sorted(alarms.items())}
        return Verdict(doubts, problems, named, False)

    def _choose_witnesses(self) -> None:
        dropped = self._panel.members[self._marked(self._convicted)].any(axis=0)
        self._weights = self._panel.weights_without(dropped)

    def _marked(self, parts: Iterable[int]) -> np.ndarray:
        marked = np.zeros(len(self._sums), bool)
        marked[list(parts)] = True
        return marked

    def _signals_of(self, parts: list[int]) -> list[int]:
        return np.flatnonzero(self._panel.members[parts].any(axis=0)).tolist()
