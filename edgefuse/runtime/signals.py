"""From a signal's readings to its output: screening, the model, and the gallery."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from edgefuse.config.spec import QUALITY_SUFFIX, Config
from edgefuse.config.values import category_key, category_keys
from edgefuse.errors import ModelError, ReadingError, UnusableReading
from edgefuse.fusion.fuser import LARGEST
from edgefuse.fusion.gallery import Gallery
from edgefuse.fusion.maps import SignalMap
from edgefuse.fusion.softmax import FEW_CLASSES
from edgefuse.runtime import reasons
from edgefuse.runtime.row import Lazy, Row

if TYPE_CHECKING:
    from edgefuse.backends.model import Model

# A quantised softmax can sum to somewhat over 1; independent sigmoids go well past this.
MOST_PROBABILITY_SUM = 1.25
_LARGEST = float(LARGEST)

Notes = dict[str, np.ndarray]  # {reason: bool (rows,)}


class Signal:
    """One signal. `output` serves one row and `outputs` many, through the same checks."""

    def __init__(
        self,
        config: Config,
        name: str,
        model: Model | None = None,
        gallery: Gallery | None = None,
        signal_map: SignalMap | None = None,
    ) -> None:
        """Without `gallery` an embedding stays as it is; without `signal_map`, none is unseen."""
        self.name, self.model, self.gallery = name, model, gallery
        self.spec = spec = config.signals[name]
        self.index = list(config.signals).index(name)
        self.readings = config.readings_of(name)
        self.quality_keys = tuple(n + QUALITY_SUFFIX for n in dict.fromkeys((name, *self.readings)))
        self.is_screened = spec.range is not None or spec.missing_value is not None
        self._map = signal_map
        self._is_plain = gallery is None and spec.kind != "probabilities"
        self._seen: dict[str, bool] = {}
        self._stand_ins: dict[str, np.ndarray] | None = None  # for the other inputs of a model
        n_own = len(config.classes_of(name))
        self._widths: tuple[int, ...] = (2, 1) if n_own == 2 else (n_own,)
        if spec.kind == "embedding":
            self._widths = () if gallery is None else (gallery.vectors.shape[1],)
        elif signal_map is not None and signal_map.width == 1:
            self._widths = (1,)
        # One number for two classes is widened, except a raw score that is fitted as it is.
        self._widens = spec.kind in ("logits", "probabilities") or (
            spec.kind == "scores" and signal_map is not None and signal_map.width == 2
        )
        if model is not None and self._widths and model.width not in self._widths:
            raise ModelError(
                f"signal {name!r}: {spec.model} returns {model.width} numbers; expected "
                f"{self._expected}. Check `classes`, or pick another output with `output:`."
            )

    def output(self, row: Row) -> tuple[Any, str | None]:
        """Return the output (width,) or category key, and the reason if it is not usable."""
        readings, model = {}, self.model
        for name in self.readings:
            reading: Any = row.readings.get(name)
            if type(reading) is Lazy:
                try:
                    reading = reading()
                except Exception as error:  # the user's sensor code may raise anything
                    return None, reasons.error(error)
            if (
                type(reading) is not np.ndarray
                and hasattr(reading, "filled")
                and reading.mask.any()
            ):
                reading = None if reading.mask.all() else reading.astype(float).filled(np.nan)
            if reason := self.screen(reading):
                return None, reason
            readings[name] = reading
        if self.spec.kind == "category":
            return self._category(reading)
        if model is None:
            x = self._numbers(reading).squeeze()
            if x.ndim > 1 or (self._widths and x.size not in self._widths):
                raise self._wrong(f"shape {np.shape(reading)}")
            if x.dtype == np.float64:  # too large to weigh either way, but a cast would warn
                x = x.clip(-2 * _LARGEST, 2 * _LARGEST)
            x = x.astype(np.float32).reshape(-1)  # a copy, since callers reuse their buffers
        else:
            try:
                if (feed := row.feeds.get(model.input_key)) is None:
                    feed = row.feeds[model.input_key] = model.prepare(readings)
                x = model.run(feed)
            except ReadingError:
                raise
            except UnusableReading:
                return None, reasons.NOT_FINITE
            except Exception as error:  # each inference library has its own exception types
                return None, reasons.error(error)
        return self._finish_row(x)

    def nothing_to_give(self, row: Row) -> str | None:
        """Return why it would be missing anyway, if that shows without a model or a sensor read."""
        if self.model is None and type(row.readings.get(self.readings[0])) is not Lazy:
            return self.output(row)[1]
        for name in self.readings:
            if reason := self.screen(row.readings.get(name)):
                return reason
        return None

    def validate(self, name: str, reading: Any) -> None:
        """Raise ReadingError if this is the wrong form for the reading `name`. No model runs."""
        if self.model is None:
            self.output(Row({name: reading}, 0))
        elif not self.screen(reading):
            if self._stand_ins is None:
                self._stand_ins = self.model.synthetic_readings(0) if self.readings[1:] else {}
            with contextlib.suppress(UnusableReading):
                self.model.prepare({**self._stand_ins, name: reading})

    def screen(self, reading: Any) -> str | None:
        """Return why one reading cannot be used, as far as that shows without a model."""
        if reading is None:
            return reasons.ABSENT
        if self.spec.kind == "category" or type(reading) is Lazy:
            return None
        is_float = isinstance(reading, np.ndarray) and reading.dtype.kind == "f" and reading.size
        if is_float and reading.item(0) != reading.item(0) and np.isnan(reading).all():
            return reasons.ABSENT
        if self.is_screened and (self.model is None or isinstance(reading, np.ndarray | list)):
            notes = self._screen(self._numbers(reading).reshape(1, -1))
            return next((reason for reason, rows in notes.items() if rows[0]), None)
        return None

    def screen_columns(self, columns: Mapping[str, np.ndarray], n_rows: int) -> Notes:
        """Like `screen` for a model's inputs on many rows; each note is a mask (rows,)."""
        notes: Notes = {}
        for name in self.readings:
            column = columns.get(name)
            if column is None:
                return {reasons.ABSENT: np.ones(n_rows, bool)}
            if column.dtype == object or column.dtype.kind == "f" or self.is_screened:
                found = np.array([self.screen(cell) or "" for cell in _cells(column)], str)
                for reason in set(found.tolist()) - {""}:
                    notes[reason] = notes.get(reason, False) | (found == reason)
        return notes

    def outputs(self, columns: Mapping[str, np.ndarray]) -> tuple[np.ndarray | None, Notes]:
        """For a signal without a model: outputs (rows, width), NaN where missing, and why."""
        column = columns.get(self.readings[0])
        if column is not None and self.spec.kind == "category":
            return self._categories(column)
        x = None if column is None else self._table(column)
        if x is None:
            return None, {}
        return self._finish_rows(x, self._screen(x) if self.is_screened else {})

    def run_rows(
        self, columns: Mapping[str, np.ndarray], rows: np.ndarray
    ) -> tuple[np.ndarray, Notes]:
        """Like `outputs` with a model, for the row indexes `rows` that passed the screen."""
        assert self.model is not None
        x, failures = self.model.run_batch(columns, rows)
        notes = {reasons.NOT_FINITE: ~np.isfinite(x).all(axis=1)}
        for position, cause in failures.items():
            if "NaN" not in cause:
                notes[reasons.NOT_FINITE][position] = False
                notes.setdefault(reasons.error(cause), np.zeros(len(rows), bool))[position] = True
        return self._finish_rows(x, notes)

    def _finish_rows(self, x: np.ndarray, notes: Notes) -> tuple[np.ndarray, Notes]:
        if x.dtype == np.float32 and not notes and x.shape[1] > 1 and self._is_plain:
            return x, notes
        with np.errstate(all="ignore"):
            x = self._finish(x.astype(np.float32, copy=False))
            # Fitting looks at such outputs itself, to say what they seem to be.
            if self.spec.kind == "probabilities" and self._map is not None:
                notes = {reasons.NOT_PROBABILITIES: not_probabilities(x), **notes}
        notes = {reason: rows for reason, rows in notes.items() if rows.any()}
        if notes:
            x = np.where(np.any(list(notes.values()), axis=0)[:, None], np.float32(np.nan), x)
        return x, notes

    def _finish(self, x: np.ndarray) -> np.ndarray:
        """Give outputs (rows, width) the form that the calibration takes."""
        if self.gallery is not None:
            return self.gallery.similarity(x)
        if x.shape[1] == 1 and self._widens:
            first = 1 - x if self.spec.kind == "probabilities" else 0 * x  # NaN stays NaN
            return np.concatenate((first, x), axis=1)
        return x

    def _finish_row(self, x: np.ndarray) -> tuple[np.ndarray | None, str | None]:
        if self.spec.kind == "probabilities" and len(x) > 1 and are_probabilities(x):
            return x, None
        if not (x.item(x.argmax()) < _LARGEST and x.item(x.argmin()) > -_LARGEST):  # false for NaN
            absent = self.model is None and np.isnan(x).all()
            return None, reasons.ABSENT if absent else reasons.NOT_FINITE
        if self.gallery is not None or len(x) == 1:
            x = self._finish(x[None])[0]
            if x[0] != x[0]:  # an embedding of zeros has no direction
                return None, reasons.ABSENT
        if self.spec.kind == "probabilities" and not are_probabilities(x):
            return None, reasons.NOT_PROBABILITIES
        return x, None

    def _screen(self, x: np.ndarray) -> Notes:
        notes = {}
        if x.dtype.kind != "f":
            x = x.astype(np.float64)
        # Bounds take the data's own precision, or float32 -999.9 would never equal -999.9.
        number = x.dtype.type
        if self.spec.missing_value is not None:
            notes[reasons.ABSENT] = (x == number(self.spec.missing_value)).all(axis=1)
        if self.spec.range is not None:
            outside = ((x < number(self.spec.range[0])) | (x > number(self.spec.range[1]))).any(
                axis=1
            )
            if reasons.ABSENT in notes:
                outside &= ~notes[reasons.ABSENT]
            notes[reasons.OUT_OF_RANGE] = outside
        return notes

    def _category(self, reading: Any) -> tuple[str | None, str | None]:
        if isinstance(reading, np.ndarray) and reading.size == 1:
            reading = reading.item()
        if not isinstance(reading, str | bytes | int | float | np.generic):
            raise self._wrong(f"a {type(reading).__name__}")
        key = category_key(reading)
        if reason := self._screen_key(key):
            return None, reason
        if (seen := self._seen.get(key)) is None:
            seen = self._map is None or bool(np.isfinite(self._map.features(np.array([key]))).all())
            if len(self._seen) < 10_000 and len(key) < 200:
                self._seen[key] = seen
        return key, None if seen else reasons.UNSEEN

    def _categories(self, column: np.ndarray) -> tuple[np.ndarray, Notes]:
        if column.size != len(column):
            raise self._wrong(f"rows of shape {column.shape[1:]}")
        keys = category_keys(column.reshape(-1))
        notes: Notes = {}
        if self.is_screened:
            distinct, index = np.unique(keys, return_inverse=True)
            found = np.array([self._screen_key(key) or "" for key in distinct.tolist()], str)[index]
            notes[reasons.OUT_OF_RANGE] = found == reasons.OUT_OF_RANGE
            keys[found != ""] = ""
        return keys, notes

    def _screen_key(self, key: str) -> str | None:
        if not key or (self.is_screened and key == category_key(self.spec.missing_value)):
            return reasons.ABSENT
        if self.spec.range is not None:
            try:
                inside = self.spec.range[0] <= float(key) <= self.spec.range[1]
            except ValueError:
                inside = False
            return None if inside else reasons.OUT_OF_RANGE
        return None

    def _table(self, column: np.ndarray) -> np.ndarray | None:
        """Return a reading's column as numbers (rows, width); None if every row is empty."""
        if column.ndim == 2 and column.dtype.kind == "f" and column.shape[1] in self._widths:
            return column
        if column.dtype == object:
            given = np.array([cell is not None for cell in column], bool)
            if not given.any():
                return None
            cells = self._numbers([np.ravel(cell) for cell in column[given]])
            column = np.full((len(column), cells.shape[1]), np.nan)
            column[given] = cells
        column = self._numbers(column)
        shape = [size for size in column.shape[1:] if size != 1] or [1]
        if len(shape) > 1 or (self._widths and shape[0] not in self._widths):
            if column.ndim == 1 and np.isnan(column).all():
                return None
            raise self._wrong(f"a table of shape {column.shape}", "rows of ")
        return column.reshape(len(column), shape[0])

    def _numbers(self, reading: Any) -> np.ndarray:
        try:
            x = np.asarray(reading)
            if x.dtype == object and not isinstance(reading, Mapping):
                x = x.astype(np.float64)  # None becomes NaN
        except (TypeError, ValueError, OverflowError):
            raise self._wrong(f"a {type(reading).__name__} that is not plain numbers") from None
        if x.dtype.kind not in "fiub":
            raise self._wrong(f"{reading!r:.60}")
        return x

    @property
    def _expected(self) -> str:
        if self.spec.kind == "category":
            return "one name, whole number or boolean"
        if self.spec.kind == "embedding":
            return f"{self._widths[0]} numbers, like its gallery" if self._widths else "a vector"
        if self._widths == (1,):
            return "1 number, as in fitting"
        either = ", or 1 for the second class" if len(self._widths) == 2 else ""
        return f"{self._widths[0]} numbers, one per class{either}"

    def _wrong(self, found: str, lead: str = "") -> ReadingError:
        return ReadingError(f"signal {self.name!r}: got {found}; expected {lead}{self._expected}.")


def not_probabilities(x: np.ndarray) -> np.ndarray:
    """Mark the rows of `x` (rows, classes) that cannot be a softmax; NaN rows are not marked."""
    wrong = x @ np.ones(x.shape[1], np.float32) > MOST_PROBABILITY_SUM
    if np.fmin.reduce(x, axis=None, initial=0) < 0:
        wrong |= (x < 0).any(axis=1)
    return wrong


def are_probabilities(x: np.ndarray) -> bool:
    """Whether a vector, or a few rows, hold no NaN and nothing that `not_probabilities` marks."""
    if x.ndim == 1 and len(x) <= FEW_CLASSES:
        values = x.tolist()
        return sum(values) <= MOST_PROBABILITY_SUM and min(values) >= 0
    sums = np.add.reduce(x, -1, keepdims=True)
    return x.item(x.argmin()) >= 0 and sums.item(sums.argmax()) <= MOST_PROBABILITY_SUM


def _cells(column: np.ndarray) -> np.ndarray:
    return column[:, None] if column.ndim == 1 and column.dtype != object else column
