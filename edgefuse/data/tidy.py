"""From a table's own columns to a `Dataset`."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from edgefuse.config.spec import Config
from edgefuse.config.values import Column, each_distinct, read_names, read_truths
from edgefuse.data.dataset import Dataset, SourceTable, listed
from edgefuse.data.fields import Field, Fields
from edgefuse.data.label_sets import LabelSets
from edgefuse.data.labels import read_labels
from edgefuse.data.readings import read_column, read_part
from edgefuse.data.times import read_times
from edgefuse.errors import DataError


def tidy(table: SourceTable, fields: Fields) -> SourceTable:
    """Return one column for each field present, under its own name, with readings as arrays."""
    columns: dict[str, Column] = {}
    names = list(table.columns)
    for name, at in fields.arrange(table.source, names).items():
        field = fields.by_name[name]
        if isinstance(at, list):
            column: Column = np.stack([_part(table, field, names[index]) for index in at], axis=1)
        else:
            column = table.columns[names[at]]
        with table.locating_errors(name):
            columns[name] = read_column(field, column, table.conventions)
    return replace(table, columns=columns)


def _part(table: SourceTable, field: Field, name: str) -> np.ndarray:
    with table.locating_errors(name):
        column = table.columns[name]
        if field.is_numeric:
            return read_part(field, column, table.conventions)
        return read_truths(column)


def join(raw_tables: Iterable[SourceTable], fields: Fields) -> SourceTable:
    """Tidy each block of one source as it is read, and join them."""
    tables: list[Any] = [tidy(table, fields) for table in raw_tables]
    if len(tables) == 1:
        return tables[0]
    lines = np.concatenate([table.positions for table in tables])
    names = list(dict.fromkeys(name for table in tables for name in table.names))
    whole = replace(tables[0], names=names, columns={}, n_rows=len(lines), positions=lines)
    for name in dict.fromkeys(name for table in tables for name in table.columns):
        blocks = [table.columns.pop(name, [None] * table.n_rows) for table in tables]
        forms = {(b.shape[1:], b.dtype.kind) if isinstance(b, np.ndarray) else () for b in blocks}
        if len(forms) == 1 and () not in forms:
            whole.columns[name] = np.concatenate(blocks)
            continue
        with whole.locating_errors(name):
            column = [cell for block in blocks for cell in block]
            whole.columns[name] = read_column(fields.by_name[name], column, whole.conventions)
    return whole


def to_dataset(table: SourceTable, fields: Fields, config: Config, labelled: bool) -> Dataset:
    """Finish a tidy table by reading its labels, names and times."""
    columns = {
        name: np.asarray(column)
        for name, column in table.columns.items()
        if fields.by_name[name].role != "row"
    }
    data = Dataset(table.source, table.n_rows, columns, positions=table.positions, unit=table.unit)
    for name in ("group", "site", "task", "ref"):
        if name in table.columns and name not in columns:
            with table.locating_errors(name):
                setattr(data, name, read_names(table.columns[name]))
    if data.task is not None:
        data.task = each_distinct(data.task, config.task_named, str)
    if "time" in table.columns:
        with table.locating_errors("time"):
            data.time = read_times(table.columns["time"], table.conventions)
    if labelled and "label" not in table.columns:
        raise DataError(
            f"{table.source} has no column called 'label'. Found: {listed(table.names)}. "
            + (
                "Name each row's true classes in it, or give a 0/1 column `label.CLASS` for each."
                if config.multi_label
                else "Put each row's true class in a column of that name."
            )
        )
    # A label that the config does not know must not stop a run.
    with nullcontext() if labelled else suppress(DataError), table.locating_errors("label"):
        if (given := table.columns.get("label")) is None:
            return data
        if config.multi_label:
            data.labels = LabelSets(config.classes).read_column(given)
        else:
            data.labels = read_labels(given, config.classes, data.unit != "row", not config.removed)
    return data
