"""The one path from a block's outputs to its decisions. A single row is a block of one.

    early exit -> fault detection -> history -> a crop's boxes -> fusion, rule and veto -> checks

`decide`, batches, streams, evaluation and recalibration all come through here.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby

import numpy as np

from edgefuse.fusion.arrays import RowIndex, gathered, may_have_any
from edgefuse.fusion.early_exit import ExitPlan
from edgefuse.fusion.outputs import Outputs
from edgefuse.fusion.policy import Judgement
from edgefuse.health.watch import HealthState
from edgefuse.runtime.batch import Batch, HealthInterval
from edgefuse.runtime.collector import Collector
from edgefuse.runtime.readings import RowMetadata, split
from edgefuse.runtime.scope import Scope, Scopes
from edgefuse.runtime.stream import SiteHealth, Stream
from edgefuse.runtime.subjects import Subjects, judge_subjects


@dataclass
class Carryover:
    """What a row of the latest readings has in common with the row before it.

    Attributes
    ----------
    stale : the signals whose readings have been kept so long that the watch ignores them
    is_repeat : whether nothing at all is new, so that history and the watch have had this row
    recalled : each history's evidence on the row before, by signal index
    """

    stale: set[int] = field(default_factory=set)
    is_repeat: bool = False
    recalled: dict[int, np.ndarray] = field(default_factory=dict)


def replay(
    scopes: Scopes,
    outputs: Outputs,
    metadata: RowMetadata,
    early_exit: bool = True,
    watch: bool = True,
) -> Batch:
    """Decide on complete outputs, as a new runtime would, but with no spot checks."""
    stream = Stream(scopes.artifact, watch)
    collector = Collector(replace(outputs, values=list(outputs.values)))
    return Pipeline(scopes, stream, collector, metadata).run(early_exit)


class Pipeline:
    """One block on its way through the steps."""

    def __init__(
        self,
        scopes: Scopes,
        stream: Stream,
        collector: Collector,
        metadata: RowMetadata,
        carryover: Carryover | None = None,
    ) -> None:
        self._scopes = scopes
        self._stream = stream
        self._collector = collector
        self._metadata = metadata
        self._carryover = carryover or Carryover()
        self._outputs = collector.outputs
        self._parts = scopes.parts(metadata)
        self._skipped: np.ndarray | None = None  # bool (rows, signals), by early exit
        self._doubts: np.ndarray | None = None  # int (rows, signals), the watch's
        self._subjects: dict[int, Subjects] = {}  # by row
        self._mildest: np.ndarray | None = None  # int (rows, 1), the best verdict that they allow
        self._intervals: list[HealthInterval] = []
        self._alarms: dict[str, dict[str, str]] = {}  # by site, after its last row

    def run(self, early_exit: bool, draws: np.ndarray | None = None) -> Batch:
        """Decide. `draws` (rows,) are random numbers from 0 to 1, for spot checks."""
        if early_exit and (plan := self._scopes.artifact.early_exit):
            self._skipped = self._exit_early(plan)
        else:
            self._collector.fetch_all()
        if self._stream.watches:
            for (site, _), rows in split(self._metadata.in_order(), self._metadata.site):
                health = self._stream.at(site)
                self._watch_inputs(health, rows)
                self._watch(health, rows)
                self._alarms[site] = health.alarms
        if self._skipped is not None:
            self._hide_skipped(self._skipped)
        if self._stream.histories:
            self._recall()
        if self._outputs.crops is not None:
            self._judge_boxes(self._outputs.crops)
        quality, degrees, *judgement = self._judge(draws)
        return Batch(
            self._scopes,
            self._metadata,
            self._outputs,
            quality,
            degrees,
            Judgement(*judgement),
            self._skipped,
            self._collector.extremes,
            self._subjects,
            self._collector.notes,
            self._collector.boxes(),
            self._intervals,
            self._alarms,
            partial(replay, early_exit=False, watch=self._stream.watches),
        )

    def _exit_early(self, plan: ExitPlan) -> np.ndarray:
        outputs = self._outputs

        def score(signals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            scores, quality, degrees = self._fuse(outputs.only(signals))
            is_enough = self._parts[0][1].limits(quality).is_enough  # the same in every scope
            if may_have_any(degrees):
                is_enough = is_enough & ~degrees.any(axis=1)
            return scores, is_enough

        return plan.skipped(outputs.n_rows, len(outputs.values), score, self._collector.fetch)

    def _watch_inputs(self, health: SiteHealth, rows: np.ndarray) -> None:
        """Note on which of one site's rows a reading has long been the same."""
        digests = self._outputs.digests
        if digests is None:
            if health.frozen.state.is_calm:
                return
            digests = np.zeros((self._outputs.n_rows, 0))
        states = health.follow_inputs(digests.take(rows, 0), self._metadata.time_s[rows])
        for state, positions in groupby(range(len(rows)), states.__getitem__):
            if not state.is_calm:
                own = rows[list(positions)]
                self._note_state(own, state)
                if self._skipped is not None:
                    self._skipped[own] = False
                    self._collector.fetch_rows(own)

    def _watch(self, health: SiteHealth, rows: np.ndarray) -> None:
        """Take one site's rows through its watch, and note what it held on each."""
        while len(rows):
            # Under early exit, what is run depends on the watch's state, so that must be known.
            n_rows = health.block_rows if self._skipped is None else health.rows_until_update
            for length, state in self._follow(health, rows[:n_rows]):
                self._note_state(rows[:length], state)
                rows = rows[length:]

    def _follow(self, health: SiteHealth, rows: np.ndarray) -> list[tuple[int, HealthState]]:
        """Show the watch what is new on some rows. Return what `SiteHealth.follow` does."""
        state = health.watch.state
        carryover = self._carryover
        unseen = None
        if (skipped := self._skipped) is not None:
            if state.doubts:  # while any signal is in doubt, all of them count
                skipped[rows] = False
            unseen = skipped.take(rows, 0)
            if not (carryover.is_repeat and state.is_calm):
                audited = health.next_audited()
                self._collector.fetch_rows(rows[audited])
                unseen[audited] = False
        if carryover.is_repeat:
            return [(len(rows), state)]
        outputs = self._outputs.take(rows)
        for s in carryover.stale:
            outputs.values[s] = None
        return health.follow(outputs if unseen is None else outputs.only(~unseen))

    def _note_state(self, rows: np.ndarray, state: HealthState) -> None:
        if state.doubts or state.alarms:
            self._intervals.append((rows, state))
        for s, degree in state.doubts.items():
            if self._doubts is None:
                self._doubts = np.zeros((self._outputs.n_rows, len(self._outputs.values)), np.int16)
            self._doubts[rows, s] = np.maximum(self._doubts[rows, s], degree)

    def _hide_skipped(self, skipped: np.ndarray) -> None:
        """Blank what early exit did not need. A signal with nothing to give is not skipped."""
        outputs = self._outputs
        for s in np.flatnonzero(skipped.any(axis=0)).tolist():
            x = outputs.values[s]
            could_give = self._collector.runnable.get(s, False)
            if x is not None:
                signal_map = self._scopes.artifact.fuser.maps[s]
                is_usable = ~signal_map.screen.refuses(signal_map.inputs(x))
                is_trusted = outputs.quality is None or outputs.quality[:, s] > 0
                could_give = could_give | (is_usable & is_trusted)
            skipped[:, s] &= could_give
            if x is not None:
                outputs.values[s] = np.where(skipped[:, s], "" if x.ndim == 1 else np.nan, x.T).T

    def _recall(self) -> None:
        """Give each `history` signal its output, and tell it what the other signals said."""
        metadata = self._metadata
        histories = self._stream.histories
        values = self._outputs.values
        time_s = metadata.time_s
        rows = metadata.in_order()
        if not len(rows := rows[~np.isnan(time_s[rows])]):
            return
        for s in histories:
            values[s] = None
        scores, quality, _ = self._fuse(self._outputs)
        now = self._scopes.artifact.fuser.probabilities(scores)
        is_informed = quality.max(axis=1) > 0

        carryover = self._carryover
        streams = split(rows, metadata.site, metadata.group)
        for s, history in histories.items():
            if not (carryover.is_repeat and is_informed.all() and s in carryover.recalled):
                evidence = carryover.recalled[s] = np.full_like(now, np.nan)
                with self._stream.lock:
                    for stream, own in streams:
                        evidence[own] = history.follow(
                            stream, time_s[own], now[own], is_informed[own]
                        )
            values[s] = carryover.recalled[s]

    def _fuse(self, outputs: Outputs) -> Sequence[np.ndarray]:
        """Return what `Scope.fuse` does, for all the rows."""

        def fuse(rows: RowIndex, scope: Scope) -> Sequence[np.ndarray]:
            return scope.fuse(outputs.take(rows), _take(self._doubts, rows))

        return gathered(fuse, self._parts, outputs.n_rows)

    def _judge_boxes(self, crops: np.ndarray) -> None:
        """Judge each box of each picture, and keep the outputs that stand for the picture."""
        outputs = self._outputs
        for s, spec in enumerate(self._scopes.artifact.config.signals.values()):
            if spec.crop and (x := outputs.values[s]) is not None:
                outputs.values[s] = x.copy()  # it may be the caller's
        self._mildest = np.zeros((outputs.n_rows, 1), np.intp)
        for rows, scope in self._parts:
            for row in np.arange(outputs.n_rows)[rows].tolist():
                if crops[row]:
                    found = judge_subjects(scope, outputs, row, self._doubts, self._skipped)
                    self._subjects[row] = found
                    self._mildest[row] = found.verdict

    def _judge(self, draws: np.ndarray | None) -> Sequence[np.ndarray]:
        """Return what `Scope.judge` does for all the rows, after spot checks and checks."""

        def judge(rows: RowIndex, scope: Scope) -> Sequence[np.ndarray]:
            outputs = self._outputs.take(rows)
            found = scope.judge(outputs, _take(self._doubts, rows), _take(self._skipped, rows))
            if self._mildest is not None:
                found = *found[:-1], np.maximum(found[-1], self._mildest[rows])
            spec = scope.policy.rule.spec
            if not (spec.checks or spec.spot_check):
                return found
            checks = {name: self._metadata.passed(name, rows) for name in spec.checks}
            return *found[:-1], scope.policy.final(found[-1], checks, _take(draws, rows))

        return gathered(judge, self._parts, self._outputs.n_rows)


def _take(table: np.ndarray | None, rows: RowIndex) -> np.ndarray | None:
    return None if table is None else table[rows]
