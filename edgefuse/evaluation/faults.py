"""Deciding again with one sensor absent, or broken on purpose."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any

import numpy as np

from edgefuse.config.spec import SignalSpec
from edgefuse.evaluation.replayer import Replayer
from edgefuse.fusion.outputs import Outputs
from edgefuse.runtime import Batch, Runtime
from edgefuse.runtime.batch_runner import BatchRunner
from edgefuse.runtime.collector import Collector
from edgefuse.runtime.nodes import Node, NodeOutputs
from edgefuse.runtime.readings import RowMetadata

FAULTS = ("frozen", "zero", "shuffled", "x10")
_FREEZES = 8  # the harm differs tenfold between stuck values; each try is a replay of every row


@dataclass
class Sensor:
    """One reading of a replayer's rows.

    `takers` is bool (signals,): the signals that need it. `specs` are theirs, by name.
    """

    replayer: Replayer
    reading: str
    takers: np.ndarray
    specs: dict[str, SignalSpec]
    _unaffected: dict[Node, NodeOutputs] = field(default_factory=dict)  # the same in every try

    def absent(self) -> Batch:
        return replayed(self.replayer, self.replayer.rows.outputs.only(~self.takers))

    def broken(self, fault: str, runtime: Runtime | None = None) -> Iterator[Batch]:
        """Yield a try of one of `FAULTS` from the first row on; none if it does not apply.

        A freeze is tried at several values. Without a runtime it is tried at one and no model runs,
        so the fault is put into the outputs of the takers.
        """
        healthy = self.replayer.rows.outputs
        has_crop = any(spec.crop for spec in self.specs.values())
        no_codes = np.zeros_like(healthy.present, np.int16)
        for faulty in () if self.replayer.is_log else self._faulty_outputs(fault, runtime):
            pairs = zip(healthy.values, faulty.values, self.takers, strict=True)
            odd = (no_codes if x.odd is None else x.odd for x in (faulty, healthy))
            values = [bad if takes else good for good, bad, takes in pairs]
            merged = replace(healthy, values=values, odd=np.where(self.takers, *odd))
            merged.crops = faulty.crops if has_crop else healthy.crops
            if healthy.digests is not None and faulty.digests is not None:
                is_own = np.array(self.replayer.config.readings) == self.reading
                merged.digests = np.where(is_own, faulty.digests, healthy.digests)
            yield replayed(self.replayer, merged)

    def _faulty_outputs(self, fault: str, runtime: Runtime | None) -> Iterable[Outputs]:
        """Return outputs for each try, of which only the takers' mean anything."""
        outputs = self.replayer.rows.outputs
        data = self.replayer.data
        column = data.columns.get(self.reading) if runtime and data else None
        if fault in ("frozen", "shuffled"):
            tries = self._donors(fault, _FREEZES if runtime else 1)
            if column is None or len(self._sole_takers) == len(self.specs):
                return map(outputs.take, tries)  # those outputs are known already
            return (self._run(runtime, column[donors], donors) for donors in tries)
        is_category = any(spec.traits.is_category for spec in self.specs.values())
        if column is None or column.dtype.kind not in "fiu" or is_category:
            return ()
        rows = np.arange(outputs.n_rows)
        if fault == "zero":
            return [self._run(runtime, np.zeros_like(column), np.zeros_like(rows))]
        return [self._run(runtime, _times_ten(column), rows)]

    @property
    def _sole_takers(self) -> list[int]:
        """The signals whose output on a row follows from this reading alone."""
        config = self.replayer.config
        return [
            s
            for s, (name, spec) in enumerate(config.signals.items())
            if config.readings_of(name) == (self.reading,) and not spec.keep_state
        ]

    def _run(self, runtime: Runtime | None, column: np.ndarray, donors: np.ndarray) -> Outputs:
        """Run the models with `column` as the reading, but never twice on the same input.

        `donors` is int (rows,), equal for rows on which `column` is the same.
        """
        config = self.replayer.config
        data = self.replayer.data
        assert runtime and data
        needed = {r for name in self.specs for r in config.readings_of(name)}
        columns = {name: x for name, x in data.columns.items() if name in needed}
        columns[self.reading] = column
        metadata = RowMetadata.of(replace(data, columns=columns), config)
        runner = BatchRunner(columns, metadata)
        collector = Collector.of(runtime.signals, config, columns, metadata, runner)

        _, firsts, inverse = np.unique(donors, return_index=True, return_inverse=True)
        collector.fetch(self._sole_takers, np.sort(firsts))
        runner.ran = {node: _take(ran, firsts[inverse]) for node, ran in runner.ran.items()}
        runner.ran |= self._unaffected
        outputs = collector.fetch_all()
        self._unaffected = {
            n: ran for n, ran in runner.ran.items() if self.reading not in n.readings
        }
        return outputs

    def _donors(self, fault: str, n_freezes: int) -> np.ndarray:
        """Return int (tries, rows): the row whose reading each row gets, frozen or shuffled."""
        truth = self.replayer.truth
        outputs = self.replayer.rows.outputs
        # Drawn by weight, so that a broken sensor does not report an enriched file's mix.
        chances = truth.weights * outputs.present[truth.rows][:, self.takers].any(axis=1)
        drawn = np.random.default_rng(0).choice(
            len(truth), outputs.n_rows, p=chances / chances.sum()
        )
        if fault == "shuffled":
            return truth.rows[drawn][None]
        # The harm depends on the class that a sensor sticks at, so the tries are spread over them.
        drawn = drawn[np.argsort(truth.classes[drawn], kind="stable")]
        stuck = drawn[((np.arange(n_freezes) + 0.5) * len(drawn) / n_freezes).astype(int)]
        return truth.rows[stuck][:, None].repeat(outputs.n_rows, axis=1)


def sensors_of(replayer: Replayer) -> Iterator[Sensor]:
    """Yield each reading that the labelled rows have."""
    config = replayer.config
    rows = replayer.rows
    for reading in config.readings:
        takers = np.array([reading in config.readings_of(name) for name in config.signals])
        specs = dict(compress(config.signals.items(), takers))
        if rows.outputs.present[rows.has_label][:, takers].any():
            yield Sensor(replayer, reading, takers, specs)


def replayed(replayer: Replayer, outputs: Outputs) -> Batch:
    """Decide in the order of the rows' times. Files without are often sorted, so are shuffled."""
    shuffled = np.random.default_rng(1).permutation(outputs.n_rows)
    return replayer.decide(outputs, shuffled if replayer.rows.time is None else None)


def _take(ran: NodeOutputs, rows: np.ndarray) -> NodeOutputs:
    """Return a node's results with each row given those of its entry in `rows`, int (rows,)."""
    by_row: list[Any] = [
        {i: own[row] for i, row in enumerate(rows.tolist()) if row in own}
        for own in (ran.reasons, ran.seen, ran.found, ran.crops)
    ]
    return NodeOutputs(ran.outputs[rows], ran.is_done[rows], *by_row)


def _times_ten(column: np.ndarray) -> np.ndarray:
    if column.dtype.kind == "f":
        return np.multiply(column, 10, dtype=np.result_type(column, np.float32))  # for float16
    # Whole numbers saturate, as pixels do. By way of floats, pictures would take 16 times the room.
    limits = np.iinfo(column.dtype)
    scaled = 10 * column
    scaled[column > limits.max / 10] = limits.max
    scaled[column < limits.min / 10] = limits.min
    return scaled
