"""The audit log as a CSV file that is safe to open in a spreadsheet."""

from __future__ import annotations

import csv
import json
from datetime import datetime, timezone
from typing import Any, TextIO

import numpy as np

from edgefuse.field.log import database
from edgefuse.field.log.description import MOST_KEPT, TOP_KEPT, description_reader

_COLUMNS = [
    "id",
    "time",
    "site",
    "task",
    "artifact",
    "label",
    "confidence",
    "action",
    "reason",
    "review",
    "review_chance",
    "outcome",
    "true_label",
    "outcome_time",
    "missing",
]


def export_csv(log: database.LogPath, file: TextIO) -> int:
    """Write a row per decision, with its outputs as JSON; return how many."""
    writer, n_rows = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC), 0
    with database.opened(log) as connection:
        described = description_reader(connection)
        cursor = connection.execute(
            f"SELECT {', '.join(_COLUMNS)}, outputs, extras FROM decisions ORDER BY id"
        )
        writer.writerow([*_COLUMNS, "outputs"])
        while rows := cursor.fetchmany(500):
            outputs: list[dict[str, Any]] = [{} for _ in rows]
            for artifact in {row[4] for row in rows}:
                own = [i for i, row in enumerate(rows) if row[4] == artifact]
                found = described(artifact).unpacked([rows[i][-3:] for i in own])
                for s, (name, x) in enumerate(
                    zip(described(artifact).signatures, found.values, strict=True)
                ):
                    for at in np.flatnonzero(found.present[:, s]).tolist() if x is not None else ():
                        outputs[own[at]][name] = _plain(x[at])  # type: ignore[index]
            for row, given in zip(rows, outputs, strict=True):
                cells = (_cell(column, value) for column, value in zip(_COLUMNS, row, strict=False))
                writer.writerow([*cells, json.dumps(given)])
            n_rows += len(rows)
    return n_rows


def _plain(x: Any) -> Any:
    if isinstance(x, str):
        return str(x)
    if len(x) <= MOST_KEPT:
        return [float(f"{value:.7g}") for value in x.tolist()]
    return {int(k): float(f"{x[k]:.7g}") for k in np.argsort(-x)[:TOP_KEPT]}


def _cell(column: str, value: Any) -> Any:
    if value is not None and column.endswith("time"):
        return datetime.fromtimestamp(value, timezone.utc).isoformat(timespec="milliseconds")
    # A spreadsheet would run such text as a formula.
    is_risky = isinstance(value, str) and (
        value.lstrip()[:1] in tuple("=+-@") or value[:1] in tuple("\t\r")
    )
    return "'" + value if is_risky else value
