"""The audit log as a CSV file that is safe to open in a spreadsheet or show in a terminal."""

from __future__ import annotations

import csv
import json
import re
import sqlite3
from collections.abc import Callable, Iterator
from datetime import datetime, timezone
from typing import Any, TextIO

import numpy as np

from edgefuse.field.log import database
from edgefuse.field.log.description import Description, Packing, description_reader
from edgefuse.field.log.entries import Entries

_COLUMNS = (
    "id, time, site, task, artifact, label, confidence, action, reason, review, review_chance, "
    "outcome, true_label, outcome_time, missing"
)
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def export_csv(log: database.LogPath, file: TextIO) -> int:
    """Write a row per decision, with its outputs as JSON; return how many."""
    writer, n_rows = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC), 0
    for page in _pages(log):
        writer.writerows(page)
        n_rows += len(page)
    return n_rows - 1


def _pages(log: database.LogPath) -> Iterator[list[list[Any]]]:
    """Yield the headings, then rows. No snapshot is held between pages: it would pin the -wal."""
    names = _COLUMNS.split(", ")
    query = f"SELECT {_COLUMNS} FROM decisions WHERE id > ? AND id <= ? ORDER BY id LIMIT 500"
    with database.opened(log) as connection:
        described, done = description_reader(connection), 0
        last = database.value_of(connection, "SELECT max(id) FROM decisions")
        yield [[*names, "outputs", "probabilities"]]
        while done < last:
            with connection:
                connection.execute("BEGIN")
                rows = connection.execute(query, [done, last]).fetchall()
                numbers = _numbers(connection, described, rows)
            if rows and rows[-1][0] <= done:
                raise ValueError("its rows are out of order")
            done = rows[-1][0] if rows else last
            yield [[*map(_cell, names, row), *numbers[row[0]]] for row in rows]


def _numbers(
    connection: sqlite3.Connection, described: Callable[[str], Description], rows: list[Any]
) -> dict[int, tuple[str, str]]:
    """Return each row's outputs and probabilities as JSON, by id."""
    found = {}
    for artifact in {row[4] for row in rows}:
        entries = Entries(connection, described(artifact), [r[0] for r in rows if r[4] == artifact])
        packing = entries.description.packing
        signals = list(zip(entries.description.config.signals, entries.outputs.values, strict=True))
        for i, present in enumerate(entries.outputs.present.tolist()):
            outputs = {
                name: _plain(x[i], packing)
                for (name, x), is_present in zip(signals, present, strict=True)
                if is_present and x is not None
            }
            is_kept = entries.columns["probabilities"][i] is not None
            probabilities = json.dumps(_plain(entries.probabilities[i], packing)) if is_kept else ""
            found[entries.columns["id"][i]] = json.dumps(outputs), probabilities
    return found


def _plain(x: Any, packing: Packing) -> Any:
    if isinstance(x, str):
        return str(x)
    if packing.width(len(x)) == len(x):
        return [float(f"{value:.7g}") for value in x.tolist()]
    return {int(k): float(f"{x[k]:.7g}") for k in np.argsort(-x)[: packing.n_top]}


def _cell(column: str, value: Any) -> Any:
    if value is not None and column.endswith("time"):
        if not 0 <= value < database.LAST_TIME_S:
            raise ValueError(f"a row's time is {value}")
        return datetime.fromtimestamp(value, timezone.utc).isoformat(timespec="milliseconds")
    if not isinstance(value, str):
        return value
    value = _CONTROL.sub(lambda found: ascii(found[0])[1:-1], value)
    # A spreadsheet would run such text as a formula.
    return "'" + value if value.lstrip()[:1] in tuple("=+-@") or value[:1] == "\t" else value
