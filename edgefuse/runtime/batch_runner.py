"""Running nodes on many rows, stacked where a model allows it, and each at most once a row."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np

from edgefuse.errors import ReadingError
from edgefuse.runtime.nodes import STREAM, Node, NodeOutputs, Result, Shared
from edgefuse.runtime.readings import Columns, RowMetadata, split

if TYPE_CHECKING:
    from edgefuse.models.model import Model

Progress = Callable[[str, float], None]  # what is being done, and the share of it that is
Runs = dict[Hashable, NodeOutputs]  # by all that decides what a node gives

_ROWS_PER_REPORT = 256  # of progress
_MEDIA_ROWS_PER_REPORT = 4
_MOST_REPORTS = 50


class BatchRunner:
    """Timeouts do not apply. Kept state starts afresh, unless the rows are `live`."""

    def __init__(
        self,
        columns: Columns,
        metadata: RowMetadata,
        progress: Progress | None = None,
        live: bool = False,
    ) -> None:
        self.ran: dict[Node, NodeOutputs] = {}
        self.functions: set[str] = set()
        self._columns = columns
        self._metadata = metadata
        self._progress = progress or (lambda step, share: None)
        self._is_live = live

    def run(self, wanted: Sequence[tuple[Node, np.ndarray]]) -> None:
        """Run each node on those of its row indexes that it has not had, and add it to `ran`."""
        for node, rows in wanted:
            if not len(rows := rows[~self.outputs_of(node).is_done[rows]]):
                continue
            if node.spec.keep_state:
                self._in_sequence(node, rows)
                continue
            run, per_report = self._stacked, _ROWS_PER_REPORT
            if not node.feeder.passes_rows(self._columns):
                run, per_report = self._media_runner(node, wanted), _MEDIA_ROWS_PER_REPORT
            parts = np.array_split(rows, min(_MOST_REPORTS, len(rows) // per_report + 1))
            for i, part in enumerate(parts, 1):
                run(node, part)
                self._progress(f"running {node.name}", i / len(parts))

    def outputs_of(self, node: Node) -> NodeOutputs:
        """Return its entry of `ran`, which is blank at first."""
        if node not in self.ran:
            assert node.model is not None
            n_rows = self._metadata.n_rows
            blank = np.full((n_rows, node.model.width), np.nan, np.float32)
            self.ran[node] = NodeOutputs(blank, np.zeros(n_rows, bool))
        return self.ran[node]

    def _stacked(self, node: Node, rows: np.ndarray) -> None:
        assert node.model is not None
        ran = self.outputs_of(node)

        def inspect(positions: Sequence[int], blocks: Sequence[np.ndarray]) -> None:
            for i, seen in node.inspect(blocks, {}).items() if node.inspect else ():
                ran.seen[rows.item(positions[i])] = seen

        ran.outputs[rows], failed = node.model.run_batch(self._columns, rows, inspect)
        ran.is_done[rows] = True
        # A row that fails goes round on its own, and so gets the reason that `decide` would give.
        for position in failed:
            self._one(node, int(rows[position]), {})

    def _media_runner(self, node: Node, wanted: Sequence[tuple[Node, np.ndarray]]) -> Any:
        """Each picture or sound is decoded once, for all the nodes that take it."""
        others = [
            (other, set(rows.tolist()))
            for other, rows in wanted
            if not (other.spec.keep_state or set(other.readings).isdisjoint(node.readings))
        ]

        def run(_: Node, rows: np.ndarray) -> None:
            for row in rows.tolist():
                shared: Shared = {}
                for other, due in others:
                    if row in due and not self.outputs_of(other).is_done[row]:
                        self._one(other, row, shared)

        return run

    def _in_sequence(self, node: Node, rows: np.ndarray) -> None:
        batch = None if self._is_live else object()  # so that no earlier batch's state is found
        with nullcontext() if self._is_live else node.spare_model() as model:
            for stream, own in split(rows, self._metadata.site, self._metadata.group):
                for row in own.tolist():
                    self._one(node, row, {STREAM: (stream, batch) if batch else stream}, model)
        self._progress(f"running {node.name}", 1.0)

    def _one(self, node: Node, row: int, shared: Shared, model: Model | None = None) -> None:
        if (detector := node.detector) is not None:
            if not (first := self.outputs_of(detector)).is_done[row]:
                self._one(detector, row, shared)
            found = first.found.get(row), first.reasons.get(row), first.seen.get(row)
            shared[detector] = Result(*found)
        readings: Mapping[str, Any] = {name: self._columns[name][row] for name in node.readings}
        try:
            self.outputs_of(node).put(row, node.run(readings, shared, model))
        except ReadingError as error:
            raise ReadingError(f"row {row + 1}: {error}") from error
