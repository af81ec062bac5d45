"""A loaded artifact: readings in, decisions out."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy import concatenate, ndarray

from edgefuse.artifact import Artifact
from edgefuse.config.spec import QUALITY_SUFFIX, ROW_COLUMNS
from edgefuse.errors import EdgefuseError, ReadingError, choices
from edgefuse.fusion.row import ONE, capped_row, top_class
from edgefuse.runtime import reasons
from edgefuse.runtime.batch import Batch, Circumstances, new_histories
from edgefuse.runtime.collect import Collector, Progress
from edgefuse.runtime.decision import Decision
from edgefuse.runtime.lane import open_lane
from edgefuse.runtime.latest import Latest, clock_s
from edgefuse.runtime.models import Overrides, open_signal_model
from edgefuse.runtime.row import Row, as_check, as_quality
from edgefuse.runtime.scheduler import Scheduler
from edgefuse.runtime.scope import Scope, Scopes
from edgefuse.runtime.signals import Signal

if TYPE_CHECKING:
    from edgefuse.backends.engine import Placement
    from edgefuse.data import Dataset
    from edgefuse.fusion.outputs import Outputs

_BIAS = (ONE,)


class Sink(Protocol):
    """Where decisions are recorded, such as the audit log. A failure must not raise."""

    def record(self, decision: Decision) -> int | None:
        """Store a decision and return its id; None if it could not be stored."""

    def record_batch(self, batch: Batch) -> np.ndarray | None:
        """Store many and return their ids (rows,); None if they could not be stored."""

    def close(self) -> None:
        """Release what `attach` took."""


class Log(Protocol):
    def attach(self, artifact: Artifact) -> Sink:
        """Return the sink for one artifact's decisions."""


class Runtime:
    """Made by `edgefuse.load`. One runtime may be called from several threads."""

    def __init__(
        self,
        artifact: Artifact,
        overrides: Overrides | None = None,
        *,
        site: str = "",
        task: str = "",
        log: Log | None = None,
        parallel: bool | None = None,
        early_exit: bool = True,
    ) -> None:
        config = artifact.config
        self.artifact, self.classes = artifact, config.classes
        self.site, self.task, self.overrides = (
            site,
            config.task_named(task),
            overrides or Overrides(),
        )
        self._scopes = Scopes(artifact)
        self._scope = self._scopes.get(site, task)
        self._scheduler = Scheduler(len(config.signals), parallel)
        self._is_closed = False
        self._log: Sink | None = None
        self.signals: list[Signal] = []
        try:
            for (name, spec), signal_map in zip(
                config.signals.items(), artifact.fuser.maps, strict=True
            ):
                if spec.kind != "history":
                    model = spec.model and open_signal_model(artifact, name, self.overrides)
                    gallery = artifact.galleries.get(name)
                    self.signals.append(Signal(config, name, model or None, gallery, signal_map))
            self._log = None if log is None else log.attach(artifact)
        except BaseException:
            self.close()
            raise
        self._plan = artifact.early_exit if early_exit else None
        self.exits_early = self._plan is not None
        by_index = {signal.index: signal for signal in self.signals}
        stages = self._plan.stages if self._plan else [list(by_index)]
        self._stages = [[by_index[s] for s in stage if s in by_index] for stage in stages]
        self._names = (*config.readings, *config.checks)
        self._readings = frozenset(config.readings)
        self._quality_keys = frozenset(config.quality_keys)
        self._keys = frozenset((*self._names, *self._quality_keys, *ROW_COLUMNS, "id"))
        self._latest = Latest(self.signals, len(config.signals), config.checks)
        self._histories, self._history_lock = new_histories(artifact), threading.Lock()
        self.has_history = bool(self._histories)
        self._may_open_lanes = not (self._plan or self._histories or self.placements)
        self._last_recalled: dict[int, np.ndarray | None] = {}

    @property
    def placements(self) -> dict[str, Placement]:
        """{signal: where its model really runs}."""
        return {signal.name: signal.model.placement for signal in self.signals if signal.model}

    def decide(
        self,
        readings: Mapping[str, Any] | None = None,
        *,
        site: str | None = None,
        task: str | None = None,
    ) -> Decision:
        """Decide on `readings`, or without them on the latest that `update` was given.

        A reading that is left out, None or all NaN is missing. One may be a function, which is
        called only if it is needed. The keys `NAME.quality`, `site`, `task`, and for `history`
        `time` (seconds) and `group`, may be given too.
        """
        scope = self._scope if site is None and task is None else self._scope_for(site, task)
        decision = None
        try:
            # Plain vectors under keys that have been seen before take one product. Whatever is
            # unusual about a call fails here, and the full path handles or explains it.
            if readings is not None and (lane := scope.lanes.get(tuple(readings))):
                pick, lengths, weigh, case = lane
                parts = pick(readings) + _BIAS
                if [*map(len, parts)] == lengths:
                    joined = concatenate(parts)
                    # Joining would drop a masked array's mask.
                    if type(joined) is ndarray and (decision := case.conclude(weigh(joined))):
                        decision._joined = joined
        except Exception:
            pass
        if decision is None:
            decision = (
                self._decide_latest(scope) if readings is None else self._decide(readings, scope)
            )
        if self._log is not None:
            decision.id = self._log.record(decision)
        return decision

    async def decide_async(
        self,
        readings: Mapping[str, Any] | None = None,
        *,
        site: str | None = None,
        task: str | None = None,
    ) -> Decision:
        """Like `decide`, on a thread, so that the event loop goes on while the models run."""
        import asyncio

        return await asyncio.to_thread(self.decide, readings, site=site, task=task)

    def update(
        self, name: str, reading: Any, *, quality: float | None = None, age_s: float = 0.0
    ) -> None:
        """Keep a sensor's newest reading for `decide()`. It runs no model and never waits.

        `age_s` is how long ago the reading was taken. A wrong one is refused here, and the
        previous one stays.
        """
        if name not in self._names:
            raise self._unknown(name)
        if not isinstance(age_s, int | float | np.number) or not age_s >= 0:
            raise ReadingError(f"age_s: got {age_s!r}; expected seconds, 0 or more.")
        if quality is not None:
            quality = as_quality(name + QUALITY_SUFFIX, quality)
        if not callable(reading):
            takers = [signal for signal in self.signals if name in signal.readings]
            if not takers:
                as_check(name, reading)
            for signal in takers:
                signal.validate(name, reading)
        self._latest.put(name, reading, quality, age_s)

    def take_over(self, previous: Runtime) -> None:
        """Carry on from another runtime's latest readings, as when a new artifact is swapped in."""
        self._latest.adopt(previous._latest, self._names)

    def decide_batch(
        self,
        columns: Any,
        *,
        site: str | None = None,
        task: str | None = None,
        progress: Progress | None = None,
    ) -> Batch:
        """Decide on many rows: a mapping of arrays (rows, ...), a data frame, or a data file.

        Timeouts do not apply. `history` starts empty, and follows the `time` column.
        """
        self._check_open()
        scope = self._scope if site is None and task is None else self._scope_for(site, task)
        columns, n_rows, circumstances = self._columns(columns, scope)
        collector = Collector(self.signals, len(scope.names), columns, n_rows, progress)
        batch = Batch(
            self._scopes,
            collector.outputs,
            circumstances,
            collector=collector,
            early_exit=self.exits_early,
            spot_checks=True,
        )
        if self._log is not None:
            batch.ids = self._log.record_batch(batch)
        return batch

    def outputs_on(self, data: Dataset, progress: Progress | None = None) -> Outputs:
        """Return every signal's output on every row, with none skipped and nothing logged."""
        n_signals = len(self.artifact.config.signals)
        return Collector(self.signals, n_signals, data.columns, data.n_rows, progress).everything()

    def close(self) -> None:
        """Release the models, threads and log. It does not wait for a model that is stuck."""
        if self._is_closed:
            return
        self._is_closed = True
        self._scopes.clear()
        self._scheduler.close()
        for signal in self.signals:
            if signal.model is not None:
                signal.model.close()
        if self._log is not None:
            self._log.close()

    def __enter__(self) -> Runtime:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _check_open(self) -> None:
        if self._is_closed:
            raise EdgefuseError("this runtime is closed; load the artifact again.")

    def _scope_for(self, site: object, task: object) -> Scope:
        default = self._scope
        return self._scopes.get(
            default.site if site in (None, "") else str(site),
            default.task if task in (None, "") else str(task),
        )

    def _unknown(self, name: str) -> ReadingError:
        return ReadingError(f"there is no reading named {name!r}. {choices(name, self._names)}")

    def _refuse_unknown(self, names: Any) -> None:
        for name in names:
            if name not in self._keys:
                raise self._unknown(name)

    def _columns(self, source: Any, scope: Scope) -> tuple[Any, int, Circumstances]:
        if isinstance(source, Mapping):
            if not self._readings.issuperset(source):
                source = {name: source[name] for name in source if name not in ("label", "id")}
                self._refuse_unknown(
                    n for n in source if str(n).rpartition(".")[0] not in self._names
                )
            lengths = {
                len(x) if type(x) is np.ndarray and x.ndim and x.dtype.kind in "fiu" else -1
                for x in source.values()
            }
            if len(lengths) == 1 and -1 not in lengths and self._readings.issuperset(source):
                return source, lengths.pop(), Circumstances(scope.site, scope.task)
        from edgefuse.data import read_data

        data = read_data(source, self.artifact.config)
        return data.columns, data.n_rows, Circumstances.of(data, scope.site, scope.task)

    def _decide(self, readings: Mapping[str, Any], scope: Scope) -> Decision:
        self._check_open()
        if type(readings) is not dict and not isinstance(readings, Mapping):
            raise ReadingError(
                f"got a {type(readings).__name__}; expected a mapping from these names to "
                f"readings: {', '.join(self._names)}."
            )
        if not self._keys.issuperset(readings):
            self._refuse_unknown(readings)
        if "site" in readings or "task" in readings:
            scope = self._scope_for(
                readings.get("site") or scope.site, readings.get("task") or scope.task
            )
        row = Row(readings, len(scope.names))
        scores = self._gather(row, scope)
        if self._histories:
            self._recall(row, scope)
        decision = self._conclude(row, scope, None if self._histories else scores)
        if self._may_open_lanes:
            open_lane(self.signals, readings, decision._case)
        return decision

    def _decide_latest(self, scope: Scope) -> Decision:
        self._check_open()
        with self._latest.lock:
            row, changed = self._latest.row()
            self._gather(row, scope)
            self._latest.remember(row)
            if self._histories and (changed or not row.used):
                self._recall(row, scope)
                self._last_recalled = {s: row.values[s] for s in self._histories}
            else:
                # These readings are already in the history, and must not count twice.
                for s, evidence in self._last_recalled.items():
                    row.settle(s, evidence, reasons.ABSENT if evidence is None else None)
        return self._conclude(row, scope)

    def _gather(self, row: Row, scope: Scope) -> np.ndarray | None:
        """Run the signals, in stages if early exit is on; return the log-odds if it stopped."""
        if not self._quality_keys.isdisjoint(row.readings):
            self._weigh(row)
        plan = self._plan
        for stage, signals in enumerate(self._stages):
            self._scheduler.run(signals, row)
            if plan is not None and row.used and stage < len(self._stages) - 1:
                case = scope.case(row.used, 0, row.quality)
                if not case.shortfall and plan.stops(stage, scores := case.map.scores(row.values)):
                    self._skip(row)
                    return scores
        return None

    def _skip(self, row: Row) -> None:
        for signal in self.signals:
            if not row.is_settled(signal.index):
                reason = signal.nothing_to_give(row)
                row.missing[signal.index] = reason or reasons.SKIPPED
                row.skipped |= (reason is None) << signal.index

    def _weigh(self, row: Row) -> None:
        quality = np.ones(len(row.values), np.float32)
        for signal in self.signals:
            for key in signal.quality_keys:
                quality[signal.index] *= as_quality(key, row.readings.get(key))
            if quality[signal.index] == 0:
                row.missing[signal.index] = reasons.UNTRUSTED
        row.quality = None if quality.min() == 1 else quality

    def _recall(self, row: Row, scope: Scope) -> None:
        time_s, group = row.readings.get("time"), row.readings.get("group")
        if time_s is not None and not isinstance(time_s, int | float | np.number):
            raise ReadingError(f"time: got {time_s!r:.80}; expected a number of seconds.")
        row.time_s = None if time_s is None else float(time_s)
        row.group, now = None if group is None else str(group), None
        if used := row.used:
            scores = scope.case(used, 0, row.quality).map.scores(row.values)
            now = capped_row(scores, *top_class(scores), scope.fuser.cap)
        with self._history_lock:
            at_s = clock_s() if row.time_s is None else row.time_s
            for s, history in self._histories.items():
                evidence = history.step(row.group, at_s, now)
                row.settle(s, evidence, reasons.ABSENT if evidence is None else None)

    def _conclude(self, row: Row, scope: Scope, scores: np.ndarray | None = None) -> Decision:
        case = scope.case(row.used, row.skipped, row.quality)
        decision = case.conclude(case.map.scores(row.values) if scores is None else scores)
        if decision is None:
            raise ReadingError("the readings are too large to weigh; declare each one's `range`.")
        decision._row = row
        judge = scope.judge
        if names := judge.rule.spec.checks:
            checks = {n: np.array([as_check(n, row.readings.get(n))]) for n in names}
            if failed := int(judge.failed_checks(checks, 1)[0]):
                decision.action, decision._verdict = "block", failed
        row.readings, row.feeds = {}, {}  # a kept decision must not keep its frames alive
        return decision
