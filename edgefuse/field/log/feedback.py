"""Recording what came of logged decisions."""

from __future__ import annotations

import functools
import sqlite3
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from edgefuse.data import read_records
from edgefuse.data.dataset import shown
from edgefuse.data.fields import Names
from edgefuse.errors import DataError, choices
from edgefuse.field.log import database
from edgefuse.field.log.description import read_description

OUTCOMES = ("confirmed", "corrected", "stopped", "unchallenged")


@dataclass
class Outcome:
    """One piece of feedback, as it was given. `place` names it in an error."""

    id: Any
    outcome: Any
    label: Any = None
    place: str = "feedback"


def read_outcomes(source: Any, name: str) -> list[Outcome]:
    """Read a table with the columns `id`, `outcome` and, where needed, `label`."""
    records = read_records(source, ("id", "outcome"), ("label",))
    return [
        Outcome(r["id"], r["outcome"], r["label"], f"{name}, line {line}") for line, r in records
    ]


def record_outcomes(log: database.LogPath, outcomes: Iterable[Outcome]) -> list[int]:
    """Record all of them, or none if any is wrong. Returns the ids that had no outcome before."""
    with database.opened(log, "rw") as connection, database.transaction(connection):
        classes_of = functools.cache(lambda artifact: _classes(connection, artifact))
        first = []
        for given in outcomes:
            try:
                id, outcome = _id(given.id), str(given.outcome).strip().lower()
                query = "SELECT artifact, label, outcome FROM decisions WHERE id = ?"
                if (row := connection.execute(query, [id]).fetchone()) is None:
                    raise DataError(
                        f"{log} has no decision with id {id}. Check the id and the log."
                    )
                truth = _true_label(outcome, given.label, row[1], *classes_of(row[0]))
            except DataError as error:
                raise DataError(f"{given.place}: {error} Nothing was recorded.") from None
            if outcome == "unchallenged" and row[2] is not None:
                continue  # silence does not overrule a person
            update = (
                "UPDATE decisions SET outcome = ?, true_label = ?, outcome_time = ? WHERE id = ?"
            )
            connection.execute(update, [outcome, truth, time.time(), id])
            if row[2] is None:
                first.append(id)
    return first


def _classes(connection: sqlite3.Connection, artifact: str) -> tuple[tuple[str, ...], Names]:
    classes = read_description(connection, artifact).config.classes
    return classes, Names(classes)


def _id(given: Any) -> int:
    text = str(given).strip().removesuffix(".0").removesuffix(",0")
    if not (text.isascii() and text.isdigit() and len(text) < 19):
        raise DataError(f"the id {shown(given)} is not a whole number.")
    return int(text)


def _true_label(
    outcome: str, given: Any, decided: str | None, classes: tuple[str, ...], names: Names
) -> str | None:
    if outcome not in OUTCOMES:
        raise DataError(f"{shown(outcome)} is not an outcome. {choices(outcome, OUTCOMES)}")
    label = None if given in (None, "") else names.find(str(given))
    if label is None and given not in (None, ""):
        raise DataError(f"the label {shown(given)} is not a class. {choices(given, classes)}")
    if outcome == "corrected" and label is None:
        raise DataError("`corrected` needs the true label.")
    if outcome == "confirmed" and decided is None:
        raise DataError(
            "that decision gave no label to confirm. Use `corrected`, with the true one."
        )
    if outcome in ("confirmed", "unchallenged") and label not in (None, decided):
        raise DataError(
            f"the decision was {decided!r}, not {label!r}. To change it, use `corrected`."
        )
    return {"confirmed": decided, "unchallenged": None}.get(outcome, label)
