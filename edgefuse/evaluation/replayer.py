"""An artifact's outputs on labelled rows, and ways of deciding on them again."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from edgefuse.artifact import Artifact
from edgefuse.config.spec import Config
from edgefuse.data import Dataset, read_data
from edgefuse.data.dataset import listed
from edgefuse.errors import DataError
from edgefuse.evaluation.answers import Answers, Truth
from edgefuse.evaluation.detection import normal_class
from edgefuse.field.log.database import is_log, opened
from edgefuse.field.log.labelled import read_sample
from edgefuse.field.log.reviewed import read_streams
from edgefuse.fitting.baseline import share_fitted_on
from edgefuse.fitting.face_value import has_face_value, raw_fuser
from edgefuse.fitting.prior import declared_log_prior
from edgefuse.fitting.rows import Rows, group_indexes, random_sample
from edgefuse.fusion.outputs import Outputs
from edgefuse.fusion.softmax import sigmoid, softmax
from edgefuse.runtime import Batch, Progress, Runtime
from edgefuse.runtime.batch_runner import Runs
from edgefuse.runtime.pipeline import replay
from edgefuse.runtime.readings import RowMetadata
from edgefuse.runtime.scope import Scopes


@dataclass
class Replayer:
    """Decides on labelled rows as often as is needed. The models have run, so none runs again.

    Attributes
    ----------
    rows : those with no label only feed the history and fault detection
    data : the readings behind `rows`; None for a log
    site, task, exits_early, watches : as the artifact was loaded
    n_actions, n_checked : in a log, its actions, and those of them that were fairly reviewed
    """

    artifact: Artifact
    rows: Rows
    data: Dataset | None = None
    site: str = ""
    task: str = ""
    exits_early: bool = True
    watches: bool = True
    n_actions: int = 0
    n_checked: int = 0

    @classmethod
    def read(
        cls,
        runtime: Runtime,
        source: Any,
        progress: Progress | None,
        others: Sequence[str] = (),
        runs: Runs | None = None,
    ) -> Replayer:
        """Read data or a log. A label among `others` that the artifact lacks counts as none."""
        data = None
        counts = 0, 0
        if isinstance(source, str | os.PathLike) and is_log(source):
            counts = _count_actions(source)
            rows = read_sample(source, runtime.artifact)
        else:
            data = _labelled(source, runtime.artifact.config, others)
            rows = Rows.of(data, runtime.outputs_on(data, progress, runs))
        if not rows.has_label.any():
            raise DataError(f"{rows.source} has no labelled row. Give each row's true class.")
        return cls(
            runtime.artifact,
            rows,
            data,
            runtime.site,
            runtime.task,
            runtime.exits_early,
            runtime.watches,
            *counts,
        )

    @property
    def config(self) -> Config:
        return self.artifact.config

    @property
    def is_log(self) -> bool:
        """Whether the rows are a log's: weighted already, and too scattered for fault detection."""
        return self.rows.from_log is not None and bool(self.rows.from_log.any())

    @cached_property
    def truth(self) -> Truth:
        config = self.config
        rows = self.rows
        prior = None
        if config.prior is not None and not self.is_log:
            prior = self.artifact.fuser.prior
            if not config.multi_label:
                prior = np.exp(declared_log_prior(config.prior, config.classes))
        # Labels are (rows,) with -1 for unknown, or (rows, classes) with NaN.
        known = np.nonzero(rows.labels >= 0)
        return Truth(
            rows=known[0],
            columns=known[1] if config.multi_label else None,
            values=rows.labels[known].astype(np.intp),
            groups=group_indexes(rows.group),
            row_weights=rows.weights,
            prior=prior,
            normal=normal_class(self.artifact),
            heaviest=self.n_actions / max(self.n_checked, 1),
        )

    @cached_property
    def known(self) -> RowMetadata:
        """A check that the rows do not record is taken as passed, or nothing would be acted on."""
        passed = np.ones(len(self.rows), np.float32)
        checks = {name: self._columns.get(name, passed) for name in self.config.checks}
        metadata = RowMetadata.of(self.rows, self.config, self.site, self.task)
        return replace(metadata, checks=checks)

    @property
    def was_fitted_on(self) -> bool:
        """Whether many of these rows are among those that the artifact was fitted on."""
        sketch = self.artifact.report.fingerprint
        config = self.config
        return share_fitted_on(sketch, self.rows.outputs, config) >= 0.25

    @property
    def absent_signals(self) -> list[str]:
        """The signals whose readings are missing from every row."""
        config = self.config
        is_given = self.rows.outputs.present.sum(axis=0) > 0
        return [name for name in compress(config.signals, ~is_given) if config.readings_of(name)]

    @property
    def notes(self) -> list[str]:
        """What was assumed about the rows, or left out of them."""
        notes = list(self.rows.notes)
        if self.is_log:
            notes.append(
                f"Of the log's {self.n_actions:,} actions, {self.n_checked:,} were fairly checked. "
                "Only those can show what is missed."
            )
        if self.rows.skipped is not None and self.rows.skipped.any():
            notes.append(
                "Early exit ran some signals only on hard rows, which makes them look weak."
            )
        if share := self.config.decision.spot_check:
            notes.append(f"Spot checks also send {100 * share:g}% of the actions to a person.")
        if unrecorded := [n for n in self.config.checks if n not in self._columns]:
            notes.append(f"The rows do not record {listed(unrecorded)}, which is taken as passed.")
        return notes

    def decide(self, outputs: Outputs | None = None, order: np.ndarray | None = None) -> Batch:
        """Decide as the runtime would. Fault detection follows `order`, or else the times."""
        return replay(
            self._scopes,
            self.rows.outputs if outputs is None else outputs,
            replace(self.known, order=order),
            early_exit=self.exits_early,
            watch=self.watches and not self.is_log,
        )

    def with_only(self, keep: np.ndarray, early_exit: bool = True) -> Batch:
        """Decide, with no fault detection, on some signals: bool (signals,) or (rows, signals)."""
        # A history is worked out afresh from the times, unless it is itself hidden.
        forgets = keep.ndim == 1 and (self._is_memory & ~keep).any()
        known = replace(self.known, time=None) if forgets else self.known
        outputs = self.rows.outputs.only(keep)
        exits = early_exit and self.exits_early
        return replay(self._scopes, outputs, known, early_exit=exits, watch=False)

    def alone(self, signal: int) -> Batch:
        """Decide on one signal. A history still recalls what all the others said."""
        return self.recalled.with_only(self._one(signal), early_exit=False)

    def answers(self, batch: Batch) -> Answers:
        return Answers.of(batch, self.truth)

    def at_face_value(self, signal: int | None) -> tuple[np.ndarray, np.ndarray] | None:
        """Return `by_answer` for an uncalibrated signal, or for all, where it has a meaning."""
        config = self.config
        outputs = self.rows.outputs
        raw = raw_fuser(
            config, [m.width for m in self.artifact.fuser.maps], self.artifact.galleries
        )
        if signal is None:
            has_any = has_face_value(config, raw)[-1]
        else:
            traits = list(config.signals.values())[signal].traits
            outputs = outputs.only(self._one(signal))
            has_any = not (traits.is_learnt or traits.is_memory)
        if not has_any:
            return None
        quality = None if outputs.quality is None else np.sign(outputs.quality)
        scores, used = raw.scores(replace(outputs, quality=quality))
        probabilities = (sigmoid if config.multi_label else softmax)(scores)
        return self.by_answer(probabilities, used.sum(axis=1) > 0, signal)

    def by_answer(
        self, probabilities: np.ndarray, used: np.ndarray, signal: int | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return probabilities (answers, classes), and bool (answers,): where it had an output."""
        truth = self.truth
        given = used[truth.rows]
        if signal is not None and truth.columns is not None:
            given &= self.artifact.fuser.sees[signal, truth.columns]
        return truth.table(probabilities), given

    def sample(self, most_rows: int) -> Replayer:
        """Return about so many of the labelled rows, in their order."""
        labelled = np.flatnonzero(self.rows.has_label)
        picked = labelled[random_sample(len(labelled), most_rows, seed=0)]
        return replace(self, rows=self.rows.take(picked), data=self.data and self.data.take(picked))

    @cached_property
    def recalled(self) -> Replayer:
        """The same rows with each history's output written in, and so with no times."""
        if not self._is_memory.any():
            return self
        outputs = self.with_only(np.ones_like(self._is_memory), early_exit=False).outputs
        return replace(self, rows=replace(self.rows, outputs=outputs, time=None))

    def row_name(self, row: int) -> str:
        """Name a row by its position and any file that it reads; in a log, by its time."""
        if self.data is None:
            assert self.rows.time is not None
            return f"{datetime.fromtimestamp(self.rows.time[row], timezone.utc):%Y-%m-%d %X} UTC"
        cells = (column[row] for column in self._columns.values() if column.dtype == object)
        file = next((f" ({cell.name})" for cell in cells if isinstance(cell, Path)), "")
        where = self.data.where(row).removeprefix(f"{self.data.source}, ")
        return where if self.data.unit == "file" else where + file

    def _one(self, signal: int) -> np.ndarray:
        return np.arange(len(self._is_memory)) == signal

    @property
    def _columns(self) -> dict[str, np.ndarray]:
        return self.data.columns if self.data else {}

    @cached_property
    def _scopes(self) -> Scopes:
        return Scopes(self.artifact)

    @cached_property
    def _is_memory(self) -> np.ndarray:
        return np.array([spec.traits.is_memory for spec in self.config.signals.values()])


def _count_actions(log: Any) -> tuple[int, int]:
    with opened(log) as connection:
        weights = [s.weights(s.checked)[s.acted] for s in read_streams(connection)]
    return sum(map(len, weights)), int(sum(map(np.count_nonzero, weights)))


def _labelled(source: Any, config: Config, others: Sequence[str]) -> Dataset:
    foreign = tuple(n for n in others if n not in config.classes)
    n_classes = len(config.classes)
    try:
        return read_data(source, config, labelled=True)
    except DataError:
        if not foreign:
            raise
    data = read_data(source, config, labelled=True, others=foreign)
    assert data.labels is not None
    if config.multi_label:
        return replace(data, labels=data.labels[:, :n_classes])
    return replace(data, labels=np.where(data.labels < n_classes, data.labels, -1))
