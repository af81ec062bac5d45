"""Common array steps, in the memory layout that is fastest for one row or for a block.

Their short cuts are for real arrays only, so that the export can trace the plain form.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

FEW_CLASSES = 48  # up to here rows are too short for numpy's loops, and matrices are cheap
FEW_VALUES = 200  # up to here a numpy call costs more than the arithmetic in it


def empty_scores(n_rows: int, n_classes: int) -> np.ndarray:
    """Return a float32 buffer (rows, classes), column by column in memory if those are few."""
    return np.empty((n_rows, n_classes), np.float32, order="F" if n_classes <= FEW_CLASSES else "C")


def by_column(x: np.ndarray, plus: np.ndarray | None = None) -> np.ndarray:
    """Return (rows, n) laid out as `empty_scores` would, which makes sums across it fast.

    Anything to add to it costs nothing on the way.
    """
    if type(x) is np.ndarray and x.shape[1] <= FEW_CLASSES and x.strides[0] > x.strides[1]:
        return np.asfortranarray(x) if plus is None else np.add(x, plus, order="F")
    return x if plus is None else x + plus


def row_sums(x: np.ndarray) -> np.ndarray:
    """Return the sums of (..., n), as (..., 1)."""
    if type(x) is np.ndarray and (x.ndim < 3 or x.size <= FEW_VALUES):
        return x.dot(ones(x.shape[-1], 1))  # a product has a third of a sum's overhead
    return x.sum(axis=-1, keepdims=True)


def product(x: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Return `x @ matrix`, column by column in memory if `x` is."""
    if x.ndim == 2 and type(x) is np.ndarray and x.strides[0] <= x.strides[1]:
        return (matrix.T @ x.T).T
    return x.dot(matrix)


def rows_of(table: np.ndarray, index: Any) -> Any:
    """Return `table[index]`. numpy would not pass that on to the export's traced arrays."""
    return table.take(index, axis=0) if type(index) is np.ndarray else index.rows_of(table)


def side_by_side(parts: Sequence[np.ndarray]) -> np.ndarray:
    """Join arrays (..., signals, classes), keeping a block's rows innermost if classes are few."""
    if type(parts[0]) is np.ndarray and parts[0].ndim == 3 and parts[0].shape[2] <= FEW_CLASSES:
        n_rows, _, n_classes = parts[0].shape
        joined = np.empty((sum(x.shape[1] for x in parts), n_classes, n_rows), np.float32)
        return np.concatenate(parts, axis=1, out=joined.transpose(2, 0, 1))
    return np.concatenate(parts, axis=-2)


@functools.lru_cache(32)
def ones(*shape: int) -> np.ndarray:
    return np.ones(shape, np.float32)
