"""From a block's readings to its signals' outputs. Fitting gets its outputs the same way."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from edgefuse.config.spec import OUTPUT_SUFFIX, Config
from edgefuse.config.values import Column
from edgefuse.fusion import reasons
from edgefuse.fusion.outputs import Outputs
from edgefuse.fusion.screen import any_fault
from edgefuse.health.ranges import ExtremesByInput
from edgefuse.models.boxes import Crops, Found, Selection
from edgefuse.runtime.inspection import Inspection
from edgefuse.runtime.nodes import Node, NodeOutputs
from edgefuse.runtime.readings import Columns, RowMetadata, side_by_side
from edgefuse.runtime.signals import Signal

Note = tuple[int, np.ndarray | int, str]  # a signal, some row indexes, and why it is missing there
FoundBoxes = dict[int, tuple[Selection, Mapping[int, Found]]]  # by signal, then by row


class Runner(Protocol):
    """Runs models: with timeouts and threads for one row, or stacked for many."""

    ran: dict[Node, NodeOutputs]
    functions: set[str]  # the readings that are `Lazy`, as only those of a single row can be

    def run(self, wanted: Sequence[tuple[Node, np.ndarray]]) -> None:
        """Run each node on those of its row indexes that it has not had, and add it to `ran`."""


class Collector:
    """Gathers `outputs`. Plain readings are there at once, and `fetch` runs models and functions.

    Attributes
    ----------
    notes : why signals are missing, where their outputs do not show it. The first note holds
    extremes : by row, as in `Inspection`
    runnable : by signal, bool (rows,): where it has a model or function to run on usable readings
    """

    def __init__(self, outputs: Outputs, runner: Runner | None = None) -> None:
        """Without `runner`, the outputs are complete."""
        self.outputs = outputs
        self.notes: list[Note] = []
        self.extremes: dict[int, ExtremesByInput] = {}
        self.runnable: dict[int, np.ndarray] = {}
        self._signals: dict[int, Signal] = {}
        self._runner = runner
        self._n_readings = 0

    @classmethod
    def of(
        cls,
        signals: Sequence[Signal],
        config: Config,
        columns: Columns,
        metadata: RowMetadata,
        runner: Runner,
        expired: Collection[int] = (),
    ) -> Collector:
        """Take some readings. Those of the `expired` signals are too old to use."""
        blank = Outputs([None] * len(config.signals), metadata.n_rows, metadata.quality)
        self = cls(blank, runner)
        self._n_readings = len(config.readings)
        with np.errstate(all="ignore"):
            for signal in signals:
                if signal.model and signal.name + OUTPUT_SUFFIX in runner.functions:
                    signal = signal.given
                names = signal.node.readings
                is_expired = signal.index in expired
                if signal.model or is_expired or not runner.functions.isdisjoint(names):
                    self._offer(signal, columns, is_expired)
                elif (column := side_by_side(columns, names)) is not None:
                    self._store(signal, column)
        return self

    def fetch(self, signals: Iterable[int], rows: np.ndarray) -> None:
        """Give some signals their outputs on some row indexes, which must be ascending."""
        wanted = {}
        for s in signals:
            if s in self.runnable and len(own := rows[self.runnable[s][rows]]):
                wanted[self._signals[s]] = own
        if not (wanted and self._runner):
            return
        self._runner.run([(signal.node, own) for signal, own in wanted.items()])
        with np.errstate(all="ignore"):
            for signal, own in wanted.items():
                self._take(signal, self._runner.ran[signal.node], own)

    def fetch_rows(self, rows: np.ndarray) -> None:
        """Give every signal its outputs on some row indexes."""
        if self.runnable and len(rows):
            self.fetch(self.runnable, np.sort(rows))

    def fetch_all(self) -> Outputs:
        """Run every model on every row that it can use."""
        self.fetch_rows(np.arange(self.outputs.n_rows))
        return self.outputs

    def boxes(self) -> FoundBoxes:
        """Return which boxes each signal shows, and what its detector found."""
        ran = self._runner.ran if self._runner else {}
        shows = {s: signal.shows for s, signal in self._signals.items() if signal.shows}
        return {s: (which, ran[node].found) for s, (node, which) in shows.items() if node in ran}

    def _offer(self, signal: Signal, columns: Columns, is_expired: bool) -> None:
        """Note where a signal's node can run, and take any outputs that are given instead."""
        s = signal.index
        quality = self.outputs.quality
        can_run = np.ones(self.outputs.n_rows, bool) if quality is None else quality[:, s] > 0
        if signal.model and (given := columns.get(signal.name + OUTPUT_SUFFIX)) is not None:
            can_run &= self._store(signal.given, given)
        own = {name: columns[name] for name in signal.node.readings if name in columns}
        if not (own or is_expired):
            return
        for row in can_run.nonzero()[0].tolist():
            readings = {name: column[row] for name, column in own.items()}
            if reason := reasons.EXPIRED if is_expired else signal.node.refusal(readings):
                self.notes.append((s, row, reason))
                can_run[row] = False
        self._signals[s] = signal
        self.runnable[s] = can_run

    def _take(self, signal: Signal, ran: NodeOutputs, rows: np.ndarray) -> None:
        """Keep what a signal's node gave on some row indexes."""
        for row in rows.tolist() if ran.reasons or ran.seen or ran.crops else ():
            if row in ran.reasons:
                self.notes.append((signal.index, row, ran.reasons[row]))
            if row in ran.seen:
                self._note_inputs(row, ran.seen[row])
            if row in ran.crops:
                self._store_crops(signal, row, ran.crops[row])
        self._store(signal, ran.outputs.take(rows, 0), rows)

    def _store(
        self, signal: Signal, column: Column, rows: np.ndarray | None = None
    ) -> np.ndarray | np.bool_:
        """Keep a signal's view of a column, for all rows or some. Return where it is empty."""
        s = signal.index
        outputs = self.outputs
        values, faults = signal.view(column)
        if values is None:
            return np.True_
        if rows is None or len(rows) == outputs.n_rows:
            outputs.values[s] = values
        else:
            if (table := outputs.values[s]) is None:
                table = np.full((outputs.n_rows, values.shape[1]), np.nan, np.float32)
            table[rows] = values
            outputs.values[s] = table

        if not faults:
            return np.False_
        if signal.model:  # a model that gives nothing but NaN is not absent
            own = {reason: x for reason, x in faults.items() if reason == reasons.UNRECOGNISABLE}
            faults = own | {reasons.NOT_FINITE: any_fault(faults)}
        is_absent = faults.pop(reasons.ABSENT, np.False_)
        for reason, holds in faults.items():
            found = np.flatnonzero(holds & ~is_absent)
            self.notes.append((s, found if rows is None else rows[found], reason))
        return is_absent

    def _store_crops(self, signal: Signal, row: int, crops: Crops) -> None:
        outputs = self.outputs
        if outputs.crops is None:
            outputs.crops = np.full(outputs.n_rows, None)
        by_box = outputs.crops[row] = outputs.crops[row] or {}
        values: Any = signal.view(np.array(list(crops.values())))[0]
        for box, output in zip(crops, values, strict=True):
            by_box.setdefault(box, {})[signal.index] = output

    def _note_inputs(self, row: int, seen: Inspection) -> None:
        outputs = self.outputs
        for s, code in seen.odd.items():
            if outputs.odd is None:
                outputs.odd = np.zeros((outputs.n_rows, len(outputs.values)), np.int16)
            outputs.odd[row, s] = max(outputs.odd[row, s], code)
        for reading, digest in seen.digests.items():
            if outputs.digests is None:
                outputs.digests = np.zeros((outputs.n_rows, self._n_readings), np.uint64)
            outputs.digests[row, reading] = digest
        if seen.extremes:
            self.extremes.setdefault(row, {}).update(seen.extremes)


def apply_notes(why: np.ndarray, notes: Sequence[Note], signal: int) -> None:
    """Write into `why`, object (rows,), what the notes say of one signal."""
    for s, rows, reason in reversed(notes):
        if s == signal:
            why[rows] = reason
