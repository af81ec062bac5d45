"""Array steps that the export can trace."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from edgefuse.fusion.softmax import FEW_CLASSES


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
