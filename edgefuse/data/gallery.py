"""The enrolled examples of an embedding signal."""

from __future__ import annotations

import os
from dataclasses import replace
from numbers import Number
from pathlib import Path
from typing import Any

import numpy as np

from edgefuse.config.spec import ROW_COLUMNS, Config
from edgefuse.config.values import CellError, shown
from edgefuse.data.arrays import read_npz
from edgefuse.data.dataset import SourceTable, listed
from edgefuse.data.fields import Field, Fields, NameIndex, Role, normalise
from edgefuse.data.files import raw_tables
from edgefuse.data.labels import read_labels
from edgefuse.data.tidy import join
from edgefuse.errors import DataError, choices

_LABEL = Field("label", "row")


def read_gallery(source: Any, config: Config, signal: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the examples, one a row, and each one's index into `config.classes`.

    The source holds the examples beside `label`, or an array or a subfolder for each class.
    Examples are embeddings or the model's raw inputs: objects, if files or unlike in shape.
    """
    role: Role = "input" if config.signals[signal].model else "output"
    name = signal
    tables = []
    is_path = isinstance(source, str | os.PathLike)
    if not (is_path and os.path.isdir(source)):
        head = next(raw_tables(source, Fields([_LABEL], ["label"])))
        if head.unit == "row" and not head.columns:
            arrays = read_npz(Path(source), lambda name: True)[1] if is_path else source
            columns = _by_class(head.source, arrays, config, signal)
            tables = [replace(head, columns=columns, n_rows=len(columns["label"]))]
        else:
            preferred = (signal, *config.readings_of(signal), "embedding", "embeddings")
            name = _name_of_examples(head, preferred)
    fields = Fields([Field(name, role), _LABEL], ["label"])
    table = join(tables or raw_tables(source, fields), fields)
    if not table.n_rows or len(table.columns) < 2:
        raise DataError(f"{table.source} must hold at least one example, and a 'label' for each.")
    examples = np.asarray(table.columns[name])
    with table.locating_errors("label"):
        labels = read_labels(table.columns["label"], config.classes, table.unit == "line")
        if (labels < 0).any():
            raise CellError("an example needs a label.", int(labels.argmin()))
    with table.locating_errors(name):
        for row, example in enumerate(examples):
            if example is None or (examples.dtype != object and not np.isfinite(example).all()):
                raise CellError("the example is empty, or holds NaN or infinity. Remove it.", row)
    return examples, labels


def _name_of_examples(table: SourceTable, preferred: tuple[str, ...]) -> str:
    found = dict.fromkeys(
        stem if stem and part.isdigit() else name
        for name in table.names
        for stem, _, part in [name.rpartition(".")]
    )
    others = [name for name in found if normalise(name) not in (*ROW_COLUMNS, "id", "")]
    for name in preferred:
        if match := NameIndex(others).find(name):
            return match
    if len(others) != 1:
        raise DataError(
            f"{table.source}: cannot tell which column holds the examples. "
            f"Found: {listed(found)}. Call it {preferred[0]!r}."
        )
    return others[0]


def _by_class(source: str, arrays: Any, config: Config, signal: str) -> dict[str, Any]:
    """Turn one array per class into a column of examples and one of labels."""
    classes = NameIndex(config.classes)
    columns: dict[str, list[Any]] = {signal: [], "label": []}
    for name, given in arrays.items():
        if classes.find(str(name)) is None:
            raise DataError(
                f"{source} has no 'label', so each array must be named after a class, and "
                f"{shown(name)} is not. {choices(name, config.classes)}"
            )
        is_list = isinstance(given, list | tuple) or getattr(given, "ndim", 0) > 0
        is_many = is_list and not any(isinstance(x, Number) for x in given[:1])  # or one vector
        for example in given if is_many else [given]:
            columns[signal].append(example)
            columns["label"].append(str(name))
    return columns
