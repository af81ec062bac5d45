"""A node is the work between readings and an output: one model on one input, run once."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from edgefuse.config.spec import SignalSpec
from edgefuse.errors import ReadingError, UnusableReading
from edgefuse.fusion import reasons
from edgefuse.fusion.screen import Faults, Screen
from edgefuse.runtime.inspection import Inspector
from edgefuse.runtime.readings import Lazy, as_numbers

if TYPE_CHECKING:
    from edgefuse.backends.model import Model

# An output, or None and the reason why there is none. A suspect input gives an output and a reason.
Result = tuple[Any, str | None]
Shared = dict[Hashable, Any]  # what one row's nodes have in common, such as prepared inputs
Columns = Mapping[str, np.ndarray]
_OWN_KEYS = ("kind", "classes", "calibrator", "trained_prior", "gallery", "quality", "context")


def node_key(spec: SignalSpec, readings: tuple[str, ...]) -> Hashable:
    """Equal for signals that can share one run of their model."""
    ignored = (*_OWN_KEYS, "required", "cost", *(() if isinstance(spec.reads, dict) else ["reads"]))
    return readings, repr([value for key, value in vars(spec).items() if key not in ignored])


def reading_screen(spec: SignalSpec, is_output: bool = False) -> Screen:
    """Return the checks that a signal declares for its numeric readings."""
    missing_value = None if spec.missing_value is None else float(spec.missing_value)
    return Screen(spec.range, missing_value, is_output)


class Node:
    """Timeouts, state and failures belong to it, however many signals view its output.

    With no model its output is its reading, and its only work is to call a reading function.

    Attributes
    ----------
    name, spec : those of the first signal that uses it
    inspect : health's look at the model's inputs, if it has one
    """

    inspect: Inspector | None = None

    def __init__(
        self,
        name: str,
        spec: SignalSpec,
        readings: tuple[str, ...],
        open_model: Callable[[], Model] | None = None,
    ) -> None:
        self.name, self.spec, self.readings, self._open = name, spec, readings, open_model
        self.model = None if open_model is None else open_model()
        self._screen = Screen() if spec.traits.is_category else reading_screen(spec)
        self._is_screened = self._screen != Screen()
        self._group: object = None  # whose readings the model's kept state comes from
        self._batch_model: Model | None = None
        self._batch_lock = threading.Lock()

    def run(self, readings: Mapping[str, Any], shared: Shared) -> Result:
        """Return its output for one row. Raises `ReadingError` for a reading of the wrong form."""
        if self.spec.keep_state and self.model and readings.get("group") != self._group:
            self._group = readings.get("group")
            self.model.reset()
        return self._run(self.model, readings, shared)

    def refusal(self, readings: Mapping[str, Any]) -> str | None:
        """Return why it cannot run, as far as that shows without calling a reading function."""
        found = None
        for name in self.readings:
            if (reason := self._refusal_of(readings.get(name))) == reasons.ABSENT:
                return reason
            found = found or reason
        return found

    def refusals(self, columns: Columns, n_rows: int) -> Faults:
        """`refusal` for many rows."""
        faults = {why: np.zeros(n_rows, bool) for why in (reasons.ABSENT, reasons.OUT_OF_RANGE)}
        for name in self.readings:
            if (column := columns.get(name)) is None:
                return {reasons.ABSENT: np.ones(n_rows, bool)}
            if column.dtype == object or column.dtype.kind == "f" or self._is_screened:
                for row, cell in enumerate(column):
                    if reason := self._refusal_of(cell):
                        faults[reason][row] = True
        return faults

    def validate(self, name: str, reading: Any) -> None:
        """Raise `ReadingError` if this is the wrong form for the reading `name`. No model runs."""
        if self.model is not None and not self._refusal_of(reading):
            others = self.model.synthetic_readings(0) if self.readings[1:] else {}
            with contextlib.suppress(UnusableReading):
                self.model.prepare({**others, name: reading})

    def run_rows(
        self, columns: Columns, rows: np.ndarray, groups: np.ndarray | None = None
    ) -> tuple[np.ndarray, dict[int, str]]:
        """Run the model on the row indexes `rows`, none of which is refused.

        Returns outputs (len(rows), width), and {position: reason} for the rows that have none or
        whose input is suspect.
        """
        assert self.model is not None and self._open is not None
        if not self.spec.keep_state:
            suspect: dict[int, str] = {}
            observe = self.inspect and partial(_inspect_rows, self.inspect, suspect)
            outputs, again = self.model.run_batch(columns, rows, observe)
            # A row that fails goes round on its own, and so gets the reason that `run` would give.
            return outputs, suspect | self._each(self.model, columns, rows, list(again), outputs)
        outputs = np.full((len(rows), self.model.width), np.nan, np.float32)
        failed: dict[int, str] = {}
        groups = np.zeros(len(rows)) if groups is None else groups[rows]
        with self._batch_lock:  # a copy of the model, so that the live state is left alone
            model = self._batch_model = self._batch_model or self._open()
            for group in np.unique(groups):
                model.reset()
                positions = np.flatnonzero(groups == group).tolist()
                failed |= self._each(model, columns, rows, positions, outputs)
        return outputs, failed

    def close(self) -> None:
        for model in filter(None, (self.model, self._batch_model)):
            model.close()

    def _run(self, model: Model | None, given: Mapping[str, Any], shared: Shared) -> Result:
        try:
            readings = {n: x() if type(x := given.get(n)) is Lazy else x for n in self.readings}
        except Exception as error:  # the user's sensor code may raise anything
            return None, reasons.error(error)
        if reason := self.refusal(readings):
            return None, reason
        if model is None:
            return readings[self.readings[0]], None
        try:
            if (feed := shared.get(model.input_key)) is None:
                feed = shared[model.input_key] = model.prepare(readings)
            found = self.inspect and self.inspect([x[None] for x in feed])
            return model.run(feed), found[0] if found else None
        except ReadingError:
            raise
        except UnusableReading:
            return None, reasons.NOT_FINITE
        except Exception as error:  # each inference library has its own exception types
            return None, reasons.error(error)

    def _each(
        self, model: Model, columns: Columns, rows: np.ndarray, some: list[int], outputs: np.ndarray
    ) -> dict[int, str]:
        failed = {}
        for position in some:
            readings = {name: columns[name][rows[position]] for name in self.readings}
            try:
                output, reason = self._run(model, readings, {})
            except ReadingError as error:
                raise ReadingError(f"row {rows[position] + 1}: {error}") from error
            if output is not None:
                outputs[position] = output
            if reason is not None:
                failed[position] = reason
        return failed

    def _refusal_of(self, reading: Any) -> str | None:
        if reading is None:
            return reasons.ABSENT
        if (x := as_numbers(reading)) is None or not x.size:
            return None  # such as a file, which the model's own input explains
        # With nothing declared, only a reading that is NaN throughout can be refused.
        return self._screen.reason(x) if self._is_screened or x.item(0) != x.item(0) else None


def _inspect_rows(
    inspect: Inspector, found: dict[int, str], positions: Sequence[int], feeds: list[Any]
) -> None:
    if all(isinstance(block, np.ndarray) for block in feeds):
        found.update((positions[row], why) for row, why in inspect(feeds).items())
        return
    for position, *feed in zip(positions, *feeds, strict=True):  # their shapes may differ
        _inspect_rows(inspect, found, [position], [x[None] for x in feed])
