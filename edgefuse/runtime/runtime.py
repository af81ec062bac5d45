"""A loaded artifact: readings in, decisions out."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from edgefuse.artifact import Artifact
from edgefuse.config.values import read_name
from edgefuse.errors import EdgefuseError, ReadingError
from edgefuse.runtime.batch import Batch
from edgefuse.runtime.batch_runner import BatchRunner, Progress, Runs
from edgefuse.runtime.collector import Collector
from edgefuse.runtime.decision import Decision
from edgefuse.runtime.graph import media_needs, models_of, nodes_of, open_signals
from edgefuse.runtime.inspector import attach_inspectors
from edgefuse.runtime.latest import Latest, Snapshot
from edgefuse.runtime.models import Overrides, open_signal_model
from edgefuse.runtime.nodes import Node, node_key
from edgefuse.runtime.pipeline import Carryover, Pipeline
from edgefuse.runtime.readings import (
    Columns,
    Names,
    RowMetadata,
    as_taken,
    read_column,
    refuse_unread,
    unknown_reading,
)
from edgefuse.runtime.scheduler import RowRunner, Scheduler
from edgefuse.runtime.scope import Scopes
from edgefuse.runtime.stream import Stream, joined_alarms

if TYPE_CHECKING:
    from edgefuse.data import Dataset
    from edgefuse.fusion.outputs import Outputs
    from edgefuse.models.engine import Placement


_ONE_ROW = np.zeros(1, np.intp)


class Sink(Protocol):
    """Where decisions are recorded, such as the audit log. A failure must not raise."""

    def record(self, batch: Batch) -> np.ndarray | None:
        """Store decisions and return their ids (rows,); None if they could not be stored."""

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
        watch: bool = True,
        models: bool = True,
        seed: int | None = None,
    ) -> None:
        config = self._config = artifact.config
        self.artifact = artifact
        self.classes = config.classes
        self.site = read_column("site", read_name, site)
        self.task = config.task_named(read_column("task", read_name, task))
        self.overrides = overrides = overrides or Overrides()
        self.scopes = Scopes(artifact, warns=True)
        self.scopes.get(self.site, self.task)  # so that any warning comes at once
        self._scheduler = Scheduler(parallel)
        self._stream = Stream(artifact, watch)
        self.watches = self._stream.watches
        self.exits_early = early_exit and artifact.early_exit is not None
        self._random = None
        if any(rule.spec.spot_check for rule in artifact.rules.values()):
            self._random = np.random.default_rng(seed)

        self.signals = open_signals(
            config,
            partial(open_signal_model, artifact, overrides=overrides)
            if models
            else {name: reference.width for name, reference in artifact.references.items()},
            artifact.galleries,
            artifact.fuser.maps,
            lambda name: overrides.apply(config, name)[0],
        )
        self.nodes = nodes_of(self.signals)
        self.media = media_needs(self.nodes)
        attach_inspectors(
            self.nodes, models_of(self.signals), config, artifact.health, is_logged=log is not None
        )

        self._names = (*config.readings, *config.checks, *config.output_keys)
        self._keys = frozenset((*self._names, *config.quality_keys, *config.row_columns, "id"))
        self._readings = frozenset(name for node in self.nodes for name in node.readings)
        self._unread = frozenset(config.readings) - self._readings  # with `models=False`
        self._latest = Latest(config, self.signals)
        self._is_closed = False
        self._log: Sink | None = None
        try:
            self._log = None if log is None else log.attach(artifact)
        except BaseException:
            self.close()
            raise

    @property
    def placements(self) -> dict[str, Placement]:
        """{signal, or `SIGNAL.crop`: the back end that its model really runs on}."""
        return {name: model.placement for name, model in models_of(self.signals).items()}

    @property
    def health(self) -> dict[str, str]:
        """{signal: what is wrong with its sensor}, at any site; empty while all is well."""
        return joined_alarms(self._stream.alarms())

    def health_at(self, site: str = "") -> dict[str, str]:
        """Like `health`, for one site; by default, the runtime's own."""
        return dict(self._stream.alarms().get(self._named(site, None)[0], {}))

    def decide(
        self,
        readings: Any = None,
        *,
        site: str | None = None,
        task: str | None = None,
        ref: str | None = None,
    ) -> Decision:
        """Decide on `readings`, or without them on the latest that `update` was given.

        A reading that is left out, None or all NaN is missing. One may be a function, which is
        called only if it is needed. `SIGNAL.output` stands for a model's run. The keys
        `NAME.quality`, `site`, `task`, `time`, `group` and `ref` may be given too. A row of a data
        frame is read as `decide_batch` reads the frame.

        `ref` is the caller's own id, such as a part's serial. Of the latest readings, those given
        with another `ref` do not count; by default it is that of the newest one.
        """
        if hasattr(readings, "iloc"):
            readings = self._read_row(readings)
        if readings is None:
            decision = self.decide_latest(self._latest, site, task, ref)
        elif isinstance(readings, Mapping):
            self._refuse_unknown(readings)
            given = {name: as_taken(self._config, name, x) for name, x in readings.items()}
            row = Snapshot(given, read_column("ref", read_name, ref))
            decision = self._decide_row(row, site, task)
        else:
            raise ReadingError(
                f"got a {type(readings).__name__}; expected a mapping from these names to "
                f"readings: {', '.join(self._names)}."
            )
        self.record(decision)
        return decision

    def decide_latest(
        self,
        latest: Latest,
        site: str | None = None,
        task: str | None = None,
        ref: str | None = None,
    ) -> Decision:
        """Decide on one stream's latest readings. It is logged only if it is given to `record`."""
        with latest.snapshot(read_column("ref", read_name, ref)) as row:
            return self._decide_row(row, site, task)

    def record(self, decision: Decision) -> None:
        """Log a decision from `decide_latest`, which gives it its id."""
        if self._log is not None and (ids := self._log.record(decision.batch)) is not None:
            decision.id = ids.item()

    def inherit_health(self, old: Runtime) -> None:
        """Carry on from what another runtime knows of the signals that are the same in both."""
        self._stream.inherit_health(old._stream)

    def guard_against_hangs(self) -> None:
        """From now on, time out a model that has no `timeout_ms` if it takes far too long."""
        self._scheduler.is_guarding = True

    async def decide_async(
        self,
        readings: Any = None,
        *,
        site: str | None = None,
        task: str | None = None,
        ref: str | None = None,
    ) -> Decision:
        """Like `decide`, on a thread, so that the event loop goes on while the models run."""
        import asyncio

        return await asyncio.to_thread(self.decide, readings, site=site, task=task, ref=ref)

    def update(
        self,
        name: str,
        reading: Any,
        *,
        quality: float | None = None,
        age_s: float = 0.0,
        ref: str | None = None,
    ) -> None:
        """Keep a sensor's newest reading for `decide()`. It runs no model and never waits.

        `age_s` is how long ago the reading was taken. A wrong one is refused here, and the
        previous one stays. `NAME.quality` as the name sets the quality of the latest reading.
        A reading with a `ref` counts only in decisions on that one.
        """
        self._latest.update(name, reading, quality, age_s, ref=ref)

    def decide_batch(
        self,
        columns: Any,
        *,
        site: str | None = None,
        task: str | None = None,
        progress: Progress | None = None,
        live: bool = False,
        parts: Sequence[Mapping[str, Any]] = (),
    ) -> Batch:
        """Decide on many rows: a mapping of arrays (rows, ...), a data frame, or a data file.

        Timeouts do not apply. `history` and fault detection over time start afresh, and follow the
        `time` column. With `live`, they carry on from earlier calls, in the order of the rows.
        `parts` gives each row's `file`, `start_s` and `end_s`, for its record and the log.
        """
        given = columns.values() if isinstance(columns, Mapping) else [columns]
        index = next((x.index for x in given if hasattr(x, "iloc")), None)
        columns, metadata = self._read_batch(columns, *self._named(site, task), live)
        metadata.index = index
        metadata.parts = parts
        if live:
            metadata.order = np.arange(metadata.n_rows)
        stream = self._stream if live else Stream(self.artifact, self.watches)
        runner = BatchRunner(columns, metadata, progress, live)
        collector = Collector.of(self.signals, self._config, columns, metadata, runner)
        batch = self._run(stream, collector, metadata)
        if self._log is not None:
            batch.ids = self._log.record(batch)
        return batch

    def outputs_on(
        self, data: Dataset, progress: Progress | None = None, runs: Runs | None = None
    ) -> Outputs:
        """Return every signal's output on every row, with none skipped and nothing logged.

        Runtimes that are given the same rows and `runs` run the models that they share once.
        """
        metadata = RowMetadata.of(data, self._config)
        runner = BatchRunner(data.columns, metadata, progress)
        for node in self.nodes:
            if node.model is not None and runs is not None:
                key = data.n_rows, self._run_key(node)
                runner.ran[node] = runs.setdefault(key, runner.outputs_of(node))
        return Collector.of(self.signals, self._config, data.columns, metadata, runner).fetch_all()

    def _run_key(self, node: Node) -> Hashable:
        """Equal wherever a node gives the same outputs, and finds the same inputs suspect."""
        config = self._config
        health = self.artifact.health
        checks = []
        if health and node.inspect:
            limits = {reading: own.limits.tobytes() for reading, own in health.inputs.items()}
            checks = [(r, limits.get(r), config.takers(r)) for r in config.readings]
        builds = (node.spec.model, *(place.model for place in node.spec.place))
        records = [self.artifact.models.get(build or "") for build in builds]
        return (
            node_key(replace(node.spec, model=None), node.readings),
            repr(([r and sorted(r.sha256.values()) for r in records], checks, node.min_score)),
            node.detector and self._run_key(node.detector),
        )

    def close(self) -> None:
        """Release the models, threads and log. It does not wait for a model that is stuck."""
        if self._is_closed:
            return
        self._is_closed = True
        self._scheduler.close()
        for node in self.nodes:
            node.close()
        if self._log is not None:
            self._log.close()

    def __enter__(self) -> Runtime:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _decide_row(self, row: Snapshot, site: object, task: object) -> Decision:
        """Decide on a block of one."""
        columns = {name: [reading] for name, reading in row.readings.items()}
        metadata = RowMetadata.read(columns, 1, self._config, *self._named(site, task))
        if row.ref and not metadata.ref.distinct[0]:
            metadata.ref = Names([row.ref])
        metadata.order = _ONE_ROW
        metadata.arrived_s = row.now_s
        stream = metadata.site.distinct[0], metadata.group.distinct[0]
        runner = RowRunner(self._scheduler, row.readings, stream, row.results)
        collector = Collector.of(self.signals, self._config, columns, metadata, runner, row.expired)
        return Decision(self._run(self._stream, collector, metadata, row.carryover))

    def _run(
        self,
        stream: Stream,
        collector: Collector,
        metadata: RowMetadata,
        carryover: Carryover | None = None,
    ) -> Batch:
        if self._is_closed:
            raise EdgefuseError("this runtime is closed; load the artifact again.")
        draws = self._random.random(metadata.n_rows) if self._random else None
        pipeline = Pipeline(self.scopes, stream, collector, metadata, carryover)
        return pipeline.run(self.exits_early, draws)

    def _read_row(self, row: Any) -> dict[str, Any]:
        """Return a pandas Series, or a frame of one row, as readings."""
        from edgefuse.data import read_data

        data = read_data(row if row.ndim == 2 else row.to_frame().T, self._config)
        if data.n_rows != 1:
            raise ReadingError(f"got a frame of {data.n_rows} rows; `decide_batch` takes those.")
        return data.rows(self._config.checks)[0]

    def _read_batch(
        self, source: Any, site: str, task: str, live: bool
    ) -> tuple[Columns, RowMetadata]:
        config = self._config
        if isinstance(source, Mapping):
            source = {name: x for name, x in source.items() if name not in ("label", "id")}
            # A column `NAME.PART` is for `read_data` to check.
            self._refuse_unknown(
                [n for n in source if str(n).rpartition(".")[0] not in self._names]
            )
            # Plain arrays of one length need no reading, and so no import of the readers.
            lengths = {
                len(x) if type(x) is np.ndarray and x.ndim and x.dtype.kind in "fiu" else -1
                for x in source.values()
            }
            if len(lengths) == 1 and -1 not in lengths and self._readings.issuperset(source):
                return source, RowMetadata.read(source, lengths.pop(), config, site, task)

        from edgefuse.data import read_data

        data = read_data(source, config, live=live)
        refuse_unread(self._unread, data.columns, config)
        return data.columns, RowMetadata.of(data, config, site, task)

    def _named(self, site: object, task: object) -> tuple[str, str]:
        """Return a call's site and task, or else the runtime's own."""
        if site is None and task is None:
            return self.site, self.task
        site = read_column("site", read_name, site) or self.site
        task = read_column("task", read_name, task) or self.task
        return site, self._config.task_named(task)

    def _refuse_unknown(self, names: Collection[str]) -> None:
        if not self._keys.issuperset(names):
            raise unknown_reading(next(n for n in names if n not in self._keys), self._names)
        refuse_unread(self._unread, names, self._config)
