"""Recording what came of logged decisions."""

from __future__ import annotations

import functools
import json
import sqlite3
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from edgefuse.config.spec import Config
from edgefuse.config.values import CellError, read_name, shown
from edgefuse.data import read_records
from edgefuse.data.dataset import listed
from edgefuse.data.fields import NameIndex
from edgefuse.data.label_sets import LabelSets
from edgefuse.errors import DataError, choices
from edgefuse.field.log import database
from edgefuse.field.log.description import read_description
from edgefuse.field.log.entries import Entry

OUTCOMES = ("confirmed", "corrected", "stopped", "unchallenged")
ANSWERED = object()  # as an outcome: confirmed or corrected, whichever its label makes it
_SET = "UPDATE decisions SET outcome = ?, true_label = ?, outcome_time = ?"
_UPDATE = f"""{_SET}, extras = nullif(json_patch(coalesce(extras, '{{}}'), ?), '{{}}')
    WHERE id = ?"""
_RESTORE = f"{_SET}, extras = ? WHERE id = ? AND outcome_time = ?"


@dataclass
class Outcome:
    """One piece of feedback, as it was given. `where` names it in an error.

    With `if_open`, it is refused if the decision has an outcome already, but for one that was
    given at `seen_s`. `notes` are keys to set in the row's extras, or with None to drop.
    """

    id: Any
    outcome: Any
    label: Any = None
    where: str = "feedback"
    if_open: bool = False
    ref: Any = None  # the user's own id, for where `id` is not given
    seen_s: float | None = None
    notes: dict[str, Any] = field(default_factory=dict)
    time_s: float = field(default_factory=time.time)


def read_outcomes(source: Any, name: str) -> list[Outcome]:
    """Read a table with the columns `id` or `ref`, `outcome` and, where needed, `label`."""
    records = read_records(source, ("outcome",), ("id", "ref", "label"))
    return [
        Outcome(r["id"], r["outcome"], r["label"], f"{name}, line {line}", ref=r["ref"])
        for line, r in records
    ]


def record_outcomes(
    log: database.LogPath, outcomes: Iterable[Outcome], new_classes: tuple[str, ...] = ()
) -> list[int]:
    """Record all of them, or none if any is wrong. Returns the ids that had no outcome before.

    `new_classes` have been enrolled since those decisions were made, and are true labels too.
    """
    outcomes = list(outcomes)  # so that the lock is not held while a caller makes them
    first = []
    with database.opened(log, "rw") as connection:

        @functools.cache
        def reader_for(artifact: str) -> Callable[[Any], str | None]:
            return _label_reader(read_description(connection, artifact).config, new_classes)

        for given in outcomes:
            try:
                id = _id_of(given, connection)
                outcome = str(given.outcome).strip().lower()
                query = "SELECT artifact, label, outcome_time FROM decisions WHERE id = ?"
                if (row := connection.execute(query, [id]).fetchone()) is None:
                    raise DataError(
                        f"{log} has no decision with id {id}. Check the id and the log."
                    )
                artifact, decided, earlier_s = row
                if given.if_open and earlier_s != given.seen_s:
                    raise DataError(f"decision {id} has been answered already.")
                is_blank = given.label is None or not str(given.label).strip()
                label = None if is_blank else reader_for(artifact)(given.label)
                if given.outcome is ANSWERED:
                    outcome = "confirmed" if label and label == decided else "corrected"
                truth = _truth(outcome, label, decided)
            except (CellError, DataError) as error:
                raise DataError(f"{given.where}: {error} Nothing was recorded.") from None
            if outcome == "unchallenged" and earlier_s is not None:
                continue  # silence does not overrule a person
            connection.execute(_UPDATE, [outcome, truth, given.time_s, json.dumps(given.notes), id])
            if earlier_s is None:
                first.append(id)
    return first


def restore_outcome(log: database.LogPath, row: Entry, given_s: Any) -> None:
    """Put back a row as it was read, if its outcome is still the one given at `given_s`."""
    earlier = row.outcome, row.true_label, row.outcome_time, row.extras
    with database.opened(log, "rw") as connection:
        connection.execute(_RESTORE, [*earlier, row.id, given_s])


def _label_reader(config: Config, new_classes: tuple[str, ...]) -> Callable[[Any], str | None]:
    """Return what reads a label as a person gives it, and gives it as the log holds it.

    That is a class; or with `multi_label` a JSON list, or {class: 0 or 1} if some are unknown.
    """
    classes = tuple(dict.fromkeys(config.classes + new_classes))
    names, sets = NameIndex(classes), LabelSets(classes)

    def one(given: Any) -> str:
        if (name := names.find(str(given))) is None:
            raise DataError(f"the label {shown(given)} is not a class. {choices(given, classes)}")
        return name

    def several(given: Any) -> str | None:
        marks = zip(classes, sets.read(given), strict=True)
        known = {name: int(mark) for name, mark in marks if mark >= 0}
        if len(known) == len(classes):
            return json.dumps([name for name in known if known[name]])
        return json.dumps(known) if known else None

    return several if config.multi_label else one


def _id_of(given: Outcome, connection: sqlite3.Connection) -> int:
    """Return the id that some feedback gives, or else that of the one decision with its ref."""
    if text := read_name(given.id).removesuffix(".0").removesuffix(",0"):
        if not (text.isascii() and text.isdigit() and len(text) < 19):
            raise DataError(f"the id {shown(given.id)} is not a whole number.")
        return int(text)
    if not (ref := read_name(given.ref)):
        raise DataError("it names no decision. Give its `id`, or its `ref`.")
    query = f"SELECT id FROM decisions WHERE {database.REF} = ? AND {database.HAS_REF}"
    ids = [id for (id,) in connection.execute(query, [ref])]
    if not ids:
        raise DataError(f"no decision has the ref {shown(ref)}. Check the ref and the log.")
    if len(ids) > 1:
        raise DataError(
            f"{len(ids)} decisions have the ref {shown(ref)}. Give one of their ids: {listed(ids)}."
        )
    return ids[0]


def _truth(outcome: str, label: str | None, decided: str | None) -> str | None:
    if outcome not in OUTCOMES:
        raise DataError(f"{shown(outcome)} is not an outcome. {choices(outcome, OUTCOMES)}")
    if outcome == "corrected" and label is None:
        raise DataError("`corrected` needs the true label; with several labels, [] means none.")
    if outcome == "confirmed" and decided is None:
        raise DataError(
            "that decision gave no label to confirm. Use `corrected`, with the true one."
        )
    if outcome in ("confirmed", "unchallenged") and label not in (None, decided):
        raise DataError(
            f"the decision was {decided!r}, not {label!r}. To change it, use `corrected`."
        )
    return {"confirmed": decided, "unchallenged": None}.get(outcome, label)
