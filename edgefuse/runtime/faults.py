"""Breaks a sensor on purpose, to show what then happens."""

from __future__ import annotations

import numpy as np

FAULTS = {
    "frozen": "repeats its first reading",
    "zero": "reads zero",
    "shuffled": "gives readings from other rows",
    "x10": "reads ten times too high",
}


def broken(column: np.ndarray, fault: str, rng: np.random.Generator) -> np.ndarray | None:
    """Return readings or outputs (rows, ...) as they would be with one of `FAULTS`.

    None if it does not apply: names and files cannot be scaled.
    """
    if fault == "shuffled":
        return column[rng.permutation(len(column))]
    if fault == "frozen":
        if column.dtype.kind == "f":
            is_given = ~np.isnan(column.reshape(len(column), -1)).all(axis=1)
        else:
            is_given = np.array(
                [c is not None and not (isinstance(c, str) and not c) for c in column]
            )
        return column[np.full(len(column), is_given.argmax())]
    if column.dtype.kind not in "fiu":
        return None
    if fault == "zero":
        return np.zeros_like(column)
    if column.dtype.kind == "f":
        return column * np.float64(10) if column.itemsize > 4 else column.astype(np.float32) * 10
    limits = np.iinfo(column.dtype)  # whole numbers saturate, as pixels do
    return (column * 10.0).clip(limits.min, min(limits.max, 2**53)).astype(column.dtype)
