"""Readings as callers give them, and each row's site, task, time and the like, in any interface."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

from edgefuse.config import values
from edgefuse.config.spec import OUTPUT_SUFFIX, Config
from edgefuse.config.values import CellError, Column
from edgefuse.errors import ReadingError, choices

T = TypeVar("T")
Columns = Mapping[str, Any]  # by name, an array (rows, ...) or a list of cells


class Lazy:
    """A reading given as a function: called at most once, however many signals take it."""

    def __init__(self, read: Callable[[], Any]) -> None:
        self._read: Callable[[], Any] | None = read
        self._lock = threading.Lock()
        self._value: Any = None
        self._error: Exception | None = None

    def __call__(self) -> Any:
        with self._lock:
            if self._read is not None:
                try:
                    self._value = self._read()
                except Exception as error:  # the user's sensor code may raise anything
                    self._error = error
                self._read = None
        if self._error is not None:
            raise self._error
        return self._value


class Names(NamedTuple):
    """A name on each row, as an `index` (rows,) into `distinct`; None if all have the first."""

    distinct: list[str]
    index: np.ndarray | None = None  # type: ignore[assignment]

    @classmethod
    def of(cls, column: Column, default: str = "", spell: Callable[[str], str] = str) -> Names:
        """Read a column. `spell` may correct a name, and `default` fills the gaps."""
        if isinstance(column, np.ndarray) and column.dtype.kind == "U":
            column = column.astype(object)  # or each copy pads every name to the longest
        cells, index = values.factorised(column)
        names = [spell(values.read_name(cell)) or default for cell in cells.tolist()]
        codes = {name: i for i, name in enumerate(sorted(set(names)) or [default])}
        by_cell = np.array([codes[name] for name in names])
        return cls(list(codes), by_cell[index] if len(codes) > 1 else None)

    def by_row(self, n_rows: int) -> list[str]:
        if self.index is None:
            return self.distinct * n_rows
        return [self.distinct[i] for i in self.index.tolist()]


UNNAMED = Names([""])


@dataclass(eq=False)
class RowMetadata:
    """What is known about some rows besides their readings.

    Attributes
    ----------
    time : float (rows,), in seconds, NaN where a row has none; or None
    quality : float32 (rows, signals), the caller's trust in each signal; None if it is all 1
    checks : by name, each row's as it was given; see `passed`
    order : the row indexes as the watch and `history` are to have them, if not by `time`
    arrived_s : the time of a row that has none
    parts : each row's `file`, `start_s` and `end_s`, if the rows are windows of recordings
    index : that of the data frame that they came in, if they did
    """

    n_rows: int
    site: Names = UNNAMED
    task: Names = UNNAMED
    group: Names = UNNAMED
    ref: Names = UNNAMED
    time: np.ndarray | None = None
    quality: np.ndarray | None = None
    checks: Columns = field(default_factory=dict)
    order: np.ndarray | None = None
    arrived_s: float = math.nan
    parts: Sequence[Mapping[str, Any]] = ()
    index: Any = None

    @classmethod
    def read(
        cls, columns: Columns, n_rows: int, config: Config, site: str = "", task: str = ""
    ) -> RowMetadata:
        """Read them from among any other columns. `site` and `task` fill the gaps in those."""
        found = cls(n_rows, Names([site]), Names([task]))
        for key, column in columns.items():
            if key == "site":
                found.site = read_column(key, Names.of, column, site)
            elif key == "task":
                found.task = read_column(key, Names.of, column, task, config.task_named)
            elif key == "group":
                found.group = read_column(key, Names.of, column)
            elif key == "ref" and key in config.row_columns:
                found.ref = read_column(key, Names.of, column)
            elif key == "time":
                found.time = read_column(key, _seconds, column)
            elif key in config.checks:
                found.checks = {**found.checks, key: column}
            elif (signals := config.weighted_by.get(key)) is not None:
                if found.quality is None:
                    found.quality = np.ones((n_rows, len(config.signals)), np.float32, order="F")
                quality = read_column(key, values.read_qualities, column)
                found.quality[:, signals] *= np.fmin(quality, 1)[:, None]  # 1 where it is empty
        return found

    @classmethod
    def of(cls, data: Any, config: Config, site: str = "", task: str = "") -> RowMetadata:
        """Like `read`, for a `Dataset` or for fit rows."""
        columns = dict(getattr(data, "columns", {}))
        for key in ("site", "task", "group", "ref", "time"):
            if (column := getattr(data, key, None)) is not None:
                columns[key] = column
        n_rows = data.n_rows if hasattr(data, "columns") else len(data)
        return cls.read(columns, n_rows, config, site, task)

    @property
    def time_s(self) -> np.ndarray:
        """Float (rows,): `time`, or where a row has none, `arrived_s`."""
        if self.time is None:
            return np.full(self.n_rows, self.arrived_s)
        return np.where(np.isnan(self.time), self.arrived_s, self.time)

    def passed(self, check: str, rows: np.ndarray | slice) -> np.ndarray:
        """Return float (rows,): 1 where a check is true, 0 where false, NaN where it is absent."""
        column = self.checks.get(check, [None])
        if isinstance(column, list):  # one row's. A function is called late, after the models
            return np.array([read_column(check, values.read_truth, _called(column[0]))])
        return read_column(check, values.read_truths, column[rows])

    def in_order(self) -> np.ndarray:
        """Return the row indexes as a stream, leaving out any with no time."""
        if self.order is not None:
            return self.order
        if self.time is None:
            return np.zeros(0, np.intp)
        return np.argsort(self.time, kind="stable")[: np.count_nonzero(~np.isnan(self.time))]


def split(
    rows: np.ndarray, first: Names, second: Names = UNNAMED
) -> list[tuple[tuple[str, str], np.ndarray]]:
    """Return each pair of names among these row indexes, with its own rows, still in order."""
    if not len(rows):
        return []
    if first.index is None and second.index is None:
        return [((first.distinct[0], second.distinct[0]), rows)]
    major, minor = (0 if names.index is None else names.index[rows] for names in (first, second))
    n_minor = len(second.distinct)
    codes = np.asarray(major * n_minor + minor)
    order = np.argsort(codes, kind="stable")
    found, starts = np.unique(codes[order], return_index=True)
    pairs = [(first.distinct[c // n_minor], second.distinct[c % n_minor]) for c in found.tolist()]
    return list(zip(pairs, np.split(rows[order], starts[1:]), strict=True))


def read_column(key: str, read: Callable[..., T], *arguments: Any) -> T:
    """Call one of the readers in `config.values`, and name the key if it fails."""
    try:
        return read(*arguments)
    except CellError as error:
        raise ReadingError(f"{key}: {error}") from None


def as_taken(config: Config, name: str, reading: Any) -> Any:
    """Return a caller's reading with its features in the fitted order, and a function as `Lazy`."""
    if callable(reading):
        if name in config.row_columns or name in config.weighted_by:
            raise ReadingError(
                f"{name}: only a reading or a check may be a function; give its value."
            )
        return Lazy(lambda: as_taken(config, name, reading()))
    if name not in config.features:
        return reading
    from edgefuse.config.features import in_fitted_order

    return read_column(name, in_fitted_order, reading, config.features[name], config.classes)


def side_by_side(columns: Columns, names: Sequence[str]) -> Column | None:
    """Return one reading's column, or several as (rows, numbers), absent where any one is."""
    if len(names) == 1:
        return columns.get(names[0])
    parts: list[Any] = [values.as_numbers(columns.get(name, [None])) for name in names]
    if any(part is None for part in parts):
        raise ReadingError(f"{', '.join(names)}: each must be plain numbers.")
    if any(np.isnan(part).all() for part in parts):  # so its width is not known
        return None
    joined = np.hstack([part.reshape(len(part), -1) for part in parts])
    return np.where(np.isnan(joined).any(axis=1, keepdims=True), np.nan, joined)


def unknown_reading(name: str, names: Iterable[str]) -> ReadingError:
    return ReadingError(f"there is no reading named {name!r}. {choices(name, names)}")


def refuse_unread(unread: Collection[str], given: Collection[str], config: Config) -> None:
    """Refuse a reading for models that are not open, unless their outputs come with it."""
    for name in unread:
        keys = [n + OUTPUT_SUFFIX for n in config.signals if name in config.readings_of(n)]
        if keys and name in given and not any(key in given for key in keys):
            raise ReadingError(
                f"the models are not loaded, so nothing takes {name!r}. Give {' and '.join(keys)}."
            )


def _seconds(column: Column) -> np.ndarray:
    if (seconds := values.as_numbers(column)) is not None and seconds.ndim == 1:
        return np.where(np.isfinite(seconds), seconds, np.nan)
    from edgefuse.data.dataset import Conventions
    from edgefuse.data.times import read_times

    return read_times(column, Conventions())


def _called(check: Any) -> Any:
    try:
        return check() if callable(check) else check
    except Exception:  # an interlock that cannot be read must block, not crash the loop
        return None
