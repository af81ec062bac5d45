"""Breaks a sensor on purpose, to show what then happens."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from edgefuse.runtime.batch import Batch
from edgefuse.runtime.block import Circumstances
from edgefuse.runtime.runtime import Runtime
from edgefuse.runtime.scope import Scopes

if TYPE_CHECKING:
    from edgefuse.data import Dataset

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


def replay(runtime: Runtime, data: Dataset, reading: str, fault: str) -> Batch | None:
    """Decide on rows in order, with a fresh watch and no log, while one reading has a fault.

    `fault` is one of `FAULTS`, or "absent". Returns None if it does not apply to this reading.
    """
    config, columns = runtime.artifact.config, dict(data.columns)
    takers = [spec for name, spec in config.signals.items() if reading in config.readings_of(name)]
    column = columns.pop(reading, None)
    if column is None or (fault in ("zero", "x10") and any(s.traits.is_category for s in takers)):
        return None
    if fault != "absent":
        if (column := broken(column, fault, np.random.default_rng(0))) is None:
            return None
        columns[reading] = column
    known = Circumstances.of(data, runtime.site, runtime.task)
    return Batch(
        Scopes(runtime.artifact),
        runtime.outputs_on(replace(data, columns=columns)),
        replace(known, order=np.arange(data.n_rows)),
        early_exit=runtime.exits_early,
    )
