"""Fault detection over time: which sensor has stopped following the others, and what is wrong.

Each part (see `parts.py`) is trusted, suspect or out. At each update the detectors give every part
a finding, and `_NEXT_STATUS` says where that takes it.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from edgefuse.config.spec import Config
from edgefuse.fusion import reasons
from edgefuse.fusion.fuser import Fuser
from edgefuse.health.comparison import ABSENT, STEP, Discord, SignalComparison, cusum, in_steps
from edgefuse.health.detectors import (
    ALERT_NATS,
    DisagreementDetector,
    RangeDetector,
    RepeatDetector,
)
from edgefuse.health.norms import Health, input_problems
from edgefuse.health.veto import DISCOUNTED, DROPPED, FAR, NOT_ALONE, OBJECTING

_TRUSTED, _SUSPECT, _OUT = range(3)
_CLEAR, _IMPLICATED, _FAULTY = range(3)
_NEXT_STATUS = np.array(
    [
        # clear, implicated, faulty
        [_TRUSTED, _SUSPECT, _OUT],  # from trusted
        [_TRUSTED, _SUSPECT, _OUT],  # from suspect
        [_TRUSTED, _OUT, _OUT],  # from out
    ]
)

SUSPECT_NATS = 8.0  # a part's sum of discord, over which it is implicated
_FAULTY_NATS = 20.0  # and over which it may be found faulty
_LEAD_NATS = 4.0  # over the next part, to be implicated alone
# A run of one class that only one sensor sees looks just like a fault in that sensor. These are
# shares of the rows on which its peers named their commonest class.
_ONE_CLASS = 0.9  # over this it is such a run, so neither repeats nor a dispute mean anything
_MIXED = 0.7  # under this it is not, so a faulty part may lose its veto
_FROZEN_ALARM_STEPS = 8  # until then it may be a slow sensor on its first reading
_SETTLED_ROWS = 3 * STEP  # between updates while all is calm or an alarm stands, which saves time
_FIRST_ROWS = 6 * STEP  # from the start, and from a change of alarms: each step has an update
_MAX_VALUES = 200_000  # of discord in one array


class HealthState(NamedTuple):
    """What the watch holds until its next update.

    Attributes
    ----------
    doubts : {signal index: its degree of doubt}, for those that have any
    problems : {signal index: what is wrong}, for those that are dropped
    alarms : {signal: what is wrong}
    is_calm : whether no detector sees anything amiss
    """

    doubts: dict[int, int]
    problems: dict[int, str]
    alarms: dict[str, str]
    is_calm: bool


CALM = HealthState({}, {}, {}, True)


class Watch:
    """One site's watch. What it holds depends only on the rows that it has had, in their order.

    Attributes
    ----------
    state : in force for the next row
    n_rows : how many it has had
    """

    def __init__(self, config: Config, fuser: Fuser, health: Health) -> None:
        self.state = CALM
        self.n_rows = 0
        self._n_counted = 0  # by the detectors; the rest are `_pending`
        self._next_update = STEP  # after this many rows
        self._settles_at = _FIRST_ROWS
        n_signals = len(config.signals)
        self._last = np.zeros((n_signals, len(config.classes), 1), np.float32)
        self._pending = [self._last[:, :, :0], np.zeros((n_signals, 0), int)]  # evidence and codes
        self._max_rows = max(_MAX_VALUES // (n_signals * self._last.size), _SETTLED_ROWS)
        self._names = list(config.signals)
        self._input_problems = input_problems(config)
        self._has_many_classes = len(config.classes) > 2
        self._comparison = SignalComparison(config, fuser, health)
        self._parts = self._comparison.parts
        self._disagreement = DisagreementDetector(self._comparison)
        self._repeats = RepeatDetector(self._comparison)
        self._ranges = RangeDetector(n_signals)
        # These are by part. Its fault, and whether that is proven, count only while it is out.
        self._status = np.full(len(self._parts.names), _TRUSTED)
        self._faults = np.full(len(self._parts.names), reasons.AT_ODDS, object)
        self._is_proven = np.zeros_like(self._status, bool)
        self._is_disputed = self._is_proven.copy()  # they surely disagree, and any may be wrong

    @property
    def rows_until_update(self) -> int:
        """For how many further rows `state` is sure to hold."""
        return self._next_update - self.n_rows

    def observe(
        self, evidence: np.ndarray, present: np.ndarray, odd: np.ndarray | None
    ) -> list[tuple[int, HealthState]]:
        """Take the next rows. Return them in runs: how many, and the state that was in force.

        Parameters
        ----------
        evidence : float32 (signals, rows, classes), as `Fuser.alone` gives it
        present : bool (rows, signals)
        odd : int (rows, signals), the code of each reading that failed its own check; or None
        """
        new = evidence.swapaxes(1, 2), np.where(present, 0 if odd is None else odd, ABSENT).T
        self._pending = [np.concatenate(x, axis=-1) for x in zip(self._pending, new, strict=True)]
        states = {self.n_rows: self.state}  # by the row from which each is in force
        self.n_rows += len(present)
        while self._next_update <= self.n_rows:
            states |= self._count_block()
        self._pending = [x.copy() for x in self._pending]  # or a view would hold all the rows
        runs = zip(np.diff([*states, self.n_rows]).tolist(), states.values(), strict=True)
        return [(n_rows, state) for n_rows, state in runs if n_rows]

    def inherit(self, old: Watch, unchanged: list[str]) -> None:
        """Start from what another artifact's watch knows of some signals, and of their parts."""
        parts = self._parts
        is_unchanged = np.isin(self._names, unchanged)
        signals = _matched(self._names, is_unchanged, old._names)
        self._repeats.inherit(old._repeats, *signals)
        codes = {problem: code for code, problem in self._input_problems.items()}
        problems = old._input_problems
        recoded = [codes.get(problems.get(x, ""), min(x, FAR)) for x in old._ranges.codes]
        self._ranges.inherit(old._ranges, np.array(recoded), *signals)
        # A part that is left with no peer could never show that it had recovered.
        here, there = _matched(
            parts.names, parts.pairs.any(axis=2) @ is_unchanged, old._parts.names
        )
        self._disagreement.sums[here] = old._disagreement.sums[there]
        self._status[here] = old._status[there]
        self._faults[here] = old._faults[there]
        self._is_proven[here] = old._is_proven[there]
        self._is_disputed[here] = old._is_disputed[there]
        self.state = CALM if old.state.is_calm else self._summary()

    def _count_block(self) -> dict[int, HealthState]:
        """Compare a block of pending rows. Return each new state, by the row where it starts.

        It stops early when a part goes out or comes back, since that changes the others' peers.
        """
        n_rows = min(self.n_rows - self._n_counted, self._max_rows) // STEP * STEP
        end = self._n_counted + n_rows
        is_out = self._status == _OUT
        evidence, codes = (x[..., :n_rows] for x in self._pending)
        found = self._comparison.compare(evidence, codes, self._last, is_out)
        changes = {}
        while self._next_update <= end and (is_out == (self._status == _OUT)).all():
            before = self.state
            n_rows = self._next_update - self._n_counted
            if before.is_calm and self._next_update < end:
                n_rows = max(n_rows, self._n_quiet_rows(found))
            self._update(found.take(slice(n_rows)), is_out)
            found = found.take(slice(n_rows, None))
            self._pending = [x[..., n_rows:] for x in self._pending]
            self._n_counted += n_rows
            if self.state.alarms != before.alarms:
                self._settles_at = self._n_counted + _FIRST_ROWS
            is_searching = not (self.state.is_calm or self.state.alarms)
            interval = STEP if is_searching or self._n_counted < self._settles_at else _SETTLED_ROWS
            self._next_update = (self._n_counted // interval + 1) * interval
            if self.state != before:
                changes[self._n_counted] = self.state
        return changes

    def _n_quiet_rows(self, found: Discord) -> int:
        """Return how many rows pass before a detector sees anything. They can be one update."""
        is_raised = cusum(self._disagreement.sums, found.by_part).max(axis=0) >= ALERT_NATS
        has_symptom = (found.codes > 0) | (found.waiting & ~self._comparison.repeats[:, None])
        return STEP * [*(is_raised | in_steps(has_symptom).any(axis=(0, 2))), True].index(True)

    def _update(self, found: Discord, is_out: np.ndarray) -> None:
        """Give some steps to the detectors, and renew each part's status and the `state`."""
        self._last = found.latest[:, :, -1:].copy()
        self._repeats.add(found)
        is_frozen = self._repeats.is_frozen()
        self._disagreement.add(found, is_out, is_frozen)
        self._ranges.add(found)
        findings: np.ndarray | int = _CLEAR
        self._is_disputed = np.zeros_like(is_out)
        if self._disagreement.is_alert:
            findings = self._findings(is_out, is_frozen)
        self._status = _NEXT_STATUS[self._status, findings]
        is_amiss = self._ranges.codes.any() or self._repeats.is_stale().any()
        self.state = self._summary() if self._disagreement.is_alert or is_amiss else CALM

    def _findings(self, is_out: np.ndarray, is_frozen: np.ndarray) -> np.ndarray:
        """Return each part's finding, and note what its fault would be. All are (parts,)."""
        sums = self._disagreement.sums
        moves_again = is_out & (self._faults == reasons.FROZEN) & ~is_frozen
        sums[moves_again] = np.minimum(sums[moves_again], SUSPECT_NATS)
        stays_out = is_out & (sums > SUSPECT_NATS)

        commonest_share = self._disagreement.commonest_share()
        has_varied = commonest_share < _ONE_CLASS
        # A signal that repeats itself by nature may do so for as long as the class stays the same.
        is_frozen &= has_varied | ~self._parts.all_of(self._comparison.repeats)
        is_far = self._parts.all_of(self._ranges.codes == FAR)
        is_broad = self._disagreement.is_broad()
        faults = [reasons.FROZEN, reasons.FAR_OUTPUT]
        self._faults = np.select([is_frozen, is_far], faults, reasons.AT_ODDS)
        # With two classes, any mixture that one sensor alone sees looks like a broad fault.
        is_shown = (is_frozen & ~is_far) | (is_broad & self._has_many_classes)
        self._is_proven = (self._is_proven & stays_out) | (is_shown & (commonest_share < _MIXED))

        implicated, is_singled_out = self._implicated(~is_out, is_frozen | is_far)
        # A slow sensor disagrees whenever the world has changed since its last reading.
        is_sure = implicated & (sums > _FAULTY_NATS) & (is_frozen | ~self._repeats.is_slow())
        is_faulty = is_sure & is_singled_out & (is_frozen | is_broad)
        # Weak signals can go wrong alike, so they alone cannot put out a stronger one.
        is_outvoted = is_faulty & self._comparison.outweighs_peers & ~(is_frozen | is_far)
        is_faulty &= ~is_outvoted
        if is_faulty.any():
            sums *= is_faulty | stays_out  # the rest disagreed only with it
        elif is_outvoted.any():
            implicated = self._is_disputed = ~is_out & self._parts.pairs.any(axis=(1, 2))
        elif is_sure.sum() == implicated.sum() > 1 and has_varied[implicated].any():
            self._is_disputed = implicated
        return np.select([is_faulty, implicated | stays_out], [_FAULTY, _IMPLICATED], _CLEAR)

    def _implicated(self, is_in: np.ndarray, has_symptom: np.ndarray) -> tuple[np.ndarray, bool]:
        """Return which parts may be at fault, and whether the rest surely are not.

        All three arrays are bool (parts,). A symptom is to be frozen, or to give far outputs.
        """
        sums = self._disagreement.sums * is_in
        is_over = sums > SUSPECT_NATS
        # A symptom proves no disagreement, but it shows whose fault one is.
        if (is_over & has_symptom).any() or not is_over.any():
            return is_over & has_symptom, True
        leaders = sums > sums.max() - _LEAD_NATS
        among_rest = self._disagreement.among(~self._parts.signals_of(leaders | ~is_in))
        if among_rest > SUSPECT_NATS:  # their peers are no better, so none can be believed
            return is_in, False
        return leaders, leaders.sum() == 1 and among_rest <= 0

    def _summary(self) -> HealthState:
        """Say what follows for each signal. Later findings are graver, and replace earlier ones."""
        parts = self._parts
        doubts = dict.fromkeys(_indexes(self._repeats.is_stale()), NOT_ALONE)
        doubts |= dict.fromkeys(_indexes(parts.signals_of(self._status == _SUSPECT)), DISCOUNTED)
        problems = {}
        dispute = reasons.unclear(parts.names[self._is_disputed].tolist())
        alarms = dict.fromkeys(_indexes(parts.signals_of(self._is_disputed)), dispute)
        for s in _indexes(self._ranges.is_lasting()):
            if (code := self._ranges.codes[s]) == FAR:
                doubts[s] = OBJECTING
                alarms[s] = problems[s] = reasons.suspect(self._names[s], reasons.FAR_OUTPUT)
            else:  # the inputs that pass come from the same sensor as those that do not
                doubts.setdefault(s, NOT_ALONE)
                alarms[s] = self._input_problems[code]
        has_alarm = (self._faults != reasons.FROZEN) | self._repeats.is_frozen(_FROZEN_ALARM_STEPS)
        # With several labels every yes keeps its veto anyway.
        degrees = np.where(self._is_proven | self._comparison.multi_label, DROPPED, OBJECTING)
        # A whole sensor goes last, so that it is named in place of its models.
        for part in reversed(_indexes(self._status == _OUT)):
            for s in _indexes(parts.members[part]):
                doubts[s] = int(degrees[part])
                problems[s] = reasons.suspect(parts.names[part], self._faults[part])
                if has_alarm[part]:
                    alarms[s] = problems[s]
        by_name = {self._names[s]: alarms[s] for s in sorted(alarms)}
        return HealthState(doubts, problems, by_name, is_calm=False)


def _matched(names: Any, is_wanted: np.ndarray, old_names: Any) -> tuple[np.ndarray, ...]:
    """Return the indexes of the wanted names that both lists have: in the first, and the second."""
    return np.intersect1d(np.where(is_wanted, names, ""), old_names, return_indices=True)[1:]


def _indexes(marked: np.ndarray) -> list[int]:
    return np.flatnonzero(marked).tolist()
