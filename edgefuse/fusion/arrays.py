"""Array steps that look at the data, and so need care when the export traces them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

T = TypeVar("T")
RowIndex = np.ndarray | slice
ALL_ROWS = slice(None)

_BLOCK_VALUES = 200_000  # in the largest array of a block, so that its work stays in the cache
_FEWEST_BLOCK_ROWS = 64
_FEW_VALUES = 2000  # under this, `argmax` is quick in any layout
_MOST_SETS = 256


def extremes(x: np.ndarray) -> tuple[float, float]:
    """Return the least and the greatest value. Both are NaN if any is, or if `x` is traced."""
    if not isinstance(x, np.ndarray) or not x.size:
        return math.nan, math.nan
    flat = x.ravel("K")
    return flat.item(flat.argmin()), flat.item(flat.argmax())  # `min` costs five times as much


def rows_innermost(x: np.ndarray) -> np.ndarray:
    """Return (rows, ...) with its rows innermost in memory, where sums over classes are fast."""
    if not isinstance(x, np.ndarray) or len(x) == 1:
        return x
    return np.asfortranarray(x.swapaxes(1, -1)).swapaxes(1, -1)


def top_class(x: np.ndarray) -> np.ndarray:
    """Return `x.argmax(axis=-1)`, which numpy is slow at where rows are innermost."""
    n_classes = x.shape[-1]
    if x.size < _FEW_VALUES or n_classes > 255 or not isinstance(x, np.ndarray):
        return x.argmax(axis=-1)
    countdown = np.arange(n_classes, 0, -1, dtype=np.uint8)
    is_top = ~(x < x.max(axis=-1, keepdims=True))
    return n_classes - (is_top * countdown).max(axis=-1).astype(np.intp)


def label_mask(labels: np.ndarray, n_classes: int) -> np.ndarray:
    """Return bool (..., classes), true at each of the class indexes `labels` (...)."""
    # With rows innermost, the reductions over classes are ten times as fast.
    return np.equal(labels[..., None], np.arange(n_classes), order="F")


def at_label(x: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the values of `x` (..., classes) at the class indexes `labels` (...)."""
    if isinstance(labels, np.ndarray) and labels.size == 1:  # so it is one column
        return x[..., labels.item()]
    if x.shape[-1] == 2:
        return np.where(labels, x[..., 1], x[..., 0])
    return (x * label_mask(labels, x.shape[-1])).sum(axis=-1)


def may_have_any(x: Any) -> Any:
    """Say whether any value is not 0. A traced one may be, so a graph takes no short cut."""
    return not isinstance(x, np.ndarray) or np.count_nonzero(x)  # a third of the cost of `any`


def is_shared(table: np.ndarray) -> bool:
    """Say whether it has one row, which serves all. A traced one stands for any number."""
    return isinstance(table, np.ndarray) and len(table) == 1


class BySignalSet(Generic[T]):
    """A function of tables (rows, signals), worked out once for each value that all rows share.

    Where they do share one, the result has a single row, which broadcasts.
    """

    def __init__(self, function: Callable[..., T], most_sets: int = _MOST_SETS) -> None:
        self._most_sets = most_sets
        self._function = function
        self._known: dict[bytes, T] = {}

    def __call__(self, *tables: np.ndarray) -> T:
        key = b""
        for table in tables:
            if not is_shared(table) and (not len(table) or may_have_any(table != table[:1])):
                return self._function(*tables)
            key += table[0].tobytes()
        if (found := self._known.get(key)) is None:
            if len(self._known) >= self._most_sets:
                self._known.clear()
            found = self._known[key] = self._function(*(table[:1].copy() for table in tables))
        return found


def block_rows(values_per_row: int) -> int:
    """Return how many rows to work on at once."""
    return max(_BLOCK_VALUES // values_per_row, _FEWEST_BLOCK_ROWS)


def blocks(n_rows: int, values_per_row: int) -> list[slice]:
    """Cut rows into blocks that are small enough to work on at once. There is at least one."""
    step = block_rows(values_per_row)
    if n_rows <= step:
        return [ALL_ROWS]
    return [slice(start, start + step) for start in range(0, n_rows, step)]


def gathered(
    function: Callable[..., Sequence[np.ndarray]], parts: Sequence[tuple[Any, ...]], n_rows: int
) -> Sequence[np.ndarray]:
    """Call `function(rows, ...)` on each part, and put together the tables that it returns.

    A table may have a single row, which stands for all the rows of its part.
    """
    if n_rows == 1:
        return function(*parts[0])
    whole: list[np.ndarray] = []
    for part in parts:
        tables = function(*part)
        whole = whole or [np.empty((n_rows, x.shape[1]), x.dtype, order="F") for x in tables]
        for table, x in zip(whole, tables, strict=True):
            table[part[0]] = x
    return whole
