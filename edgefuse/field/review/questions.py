"""A log's questions, answers and actions, as the page shows them."""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

import numpy as np

from edgefuse.config.values import MAX_NAME_CHARS
from edgefuse.data.fields import NameIndex
from edgefuse.errors import DataError
from edgefuse.field.log import database
from edgefuse.field.log.description import read_description
from edgefuse.field.log.entries import Entries, select
from edgefuse.field.log.writer import SPOT_CHECK
from edgefuse.field.review.store import media_of
from edgefuse.fusion.spread import own_scores

_OPEN = "review NOTNULL AND outcome ISNULL"
_COUNTS = f"SELECT total({_OPEN}), count(true_label) FROM decisions"
_NEXT = f"{_OPEN} AND id NOT IN (SELECT value FROM json_each(?)) ORDER BY id DESC LIMIT 6"
_ANSWERS = "outcome != 'unchallenged' ORDER BY outcome_time DESC, id DESC"
_ACTIONS = "action = 'act' ORDER BY id DESC"
_REF = f"lower({database.REF})"
# The search is ?1. With `multi_label` a label is JSON, in which it would be spelt as ?2.
_FOUND = f"""({database.HAS_REF} AND instr({_REF}, lower(?1))) OR id = ?1
    OR ?1 COLLATE NOCASE IN (label, true_label)
    OR instr(lower(label), ?2) OR instr(replace(lower(true_label), ?2 || ': 0', ''), ?2)
    ORDER BY {_REF} IS lower(?1) DESC, id DESC"""
_PAGE_ROWS = 8
_MOST_CHOICES = 9  # one for each digit


def read_lists(
    log: database.LogPath,
    skipped: Sequence[int] = (),
    shown_id: int = 0,
    lists_actions: bool = False,
    search: str = "",
    page: int = 0,
) -> dict[str, Any]:
    """Return the counts, the next few open questions, a page of recent rows, and the row on show.

    The recent rows are answers or actions; or with `search`, any with that ref, id or label.
    """
    if len(search) > MAX_NAME_CHARS:
        raise DataError(f"a search may have at most {MAX_NAME_CHARS} characters.")
    recent = _FOUND if search else _ACTIONS if lists_actions else _ANSWERS
    recent += f" LIMIT {_PAGE_ROWS + 1} OFFSET ?3"
    with database.opened(log) as connection:

        def summaries(where: str, *values: Any) -> list[dict[str, Any]]:
            return [_summary(log, entry) for entry in _entries(connection, where, *values)]

        n_open, n_labels = connection.execute(_COUNTS).fetchone()
        found = summaries(recent, search, json.dumps(search).lower(), page * _PAGE_ROWS)
        return {
            "n_open": int(n_open),
            "n_labels": n_labels,
            "questions": summaries(_NEXT, json.dumps(skipped)),
            "recent": found[:_PAGE_ROWS],
            "has_older": len(found) > _PAGE_ROWS,
            "shown": summaries("id = ?", shown_id),
        }


def read_decision(log: database.LogPath, id: int) -> Entries:
    with database.opened(log) as connection:
        found = _entries(connection, "id = ?", id)
    if not found:
        raise DataError(f"the log has no decision {id}. It may have been deleted for its age.")
    return found[0]


def read_question(log: database.LogPath, id: int, enrolled: Sequence[str] = ()) -> dict[str, Any]:
    """Return all that it takes to answer a decision, or to change its answer.

    `enrolled` are the artifact's classes now, which may be more than when it asked.
    """
    # Damage in the row shows as it is unpacked, and `opened` then gives the error for it.
    with database.opened(log), np.errstate(all="ignore"):
        entry = read_decision(log, id)
        description, config = entry.description, entry.description.config
        classes = [*dict.fromkeys((*config.classes, *enrolled))]
        truth = entry.marks("true_label", classes)[0]
        is_of_people = not config.multi_label and (config.unknown or description.gallery_classes)
        return _summary(log, entry) | {
            "reason": entry.rows[0].reason,
            "multi_label": config.multi_label,
            "calibrated": description.calibrated,
            "classes": classes,
            "truth": [
                (name, int(mark)) for name, mark in zip(classes, truth, strict=True) if mark >= 0
            ],
            "offers_nobody": bool(is_of_people) and not NameIndex(classes).find("nobody"),
            "choices": _choices(entry, classes, truth == 1),
            "signals": _says(entry),
        }


def _entries(connection: sqlite3.Connection, where: str, *values: Any) -> list[Entries]:
    rows = select(connection, where, *values)
    return [Entries(read_description(connection, row.artifact), [row]) for row in rows]


def _summary(log: database.LogPath, entry: Entries) -> dict[str, Any]:
    """Return what a list shows of a decision, which is also all that can change while on show."""
    row, extras = entry.rows[0], entry.extras[0]
    media = [
        {
            "reading": reading,
            "is_sound": path.suffix == ".wav",
            "box": extras.get("boxes", {}).get(reading),
        }
        for reading, path in media_of(log, row.id, row.time).items()
    ]
    if "file" in extras:
        part = PurePath(extras["file"]).name, extras["start_s"], extras["end_s"]
        media.append({"part": part, "is_sound": True})
    return {
        "id": row.id,
        "time": row.time,
        "scope": ", ".join(filter(None, (row.site, row.task))),
        "ref": extras.get("ref"),
        "action": SPOT_CHECK if row.reason == SPOT_CHECK else row.action,
        "said": _worded(entry, row.label),
        "answer": _worded(entry, row.true_label) or extras.get("answer") or row.outcome,
        "answered_s": row.outcome_time,
        "media": media,
    }


def _worded(entry: Entries, label: str | None) -> str | None:
    """Return a label as the log holds it, in words."""
    if label is None or not entry.description.config.multi_label:
        return label
    marks = json.loads(label)
    return ", ".join(name for name in marks if isinstance(marks, list) or marks[name]) or "none"


def _choices(entry: Entries, classes: list[str], is_true: np.ndarray) -> list[dict[str, Any]]:
    """Return every class in order, so that each keeps its key; or of many, the likeliest."""
    n_new = len(classes) - entry.description.fuser.n_classes
    columns = entry.said, entry.probabilities, ~entry.acted
    said, probabilities, is_asked = (np.pad(x[0], (0, n_new)) for x in columns)
    is_needed = said | is_true
    order = np.lexsort((-probabilities, ~is_asked, ~is_needed))
    order = order[: max(_MOST_CHOICES, is_needed.sum())]
    return [
        {"name": classes[k], "probability": float(probabilities[k]), "is_said": bool(said[k])}
        for k in (order if len(classes) > _MOST_CHOICES else sorted(order))
    ]


def _says(entry: Entries) -> list[dict[str, Any]]:
    """Return what each signal would have said alone, and why any gave no evidence."""
    description, outputs = entry.description, entry.outputs
    config, fuser = description.config, description.fuser
    says = []
    for s, (name, spec) in enumerate(config.signals.items()):
        say: dict[str, Any] = {"name": name, "missing": entry.missing[0].get(name), "says": []}
        x = outputs.values[s]
        if x is not None and outputs.present[0, s] and spec.traits.is_learnt:
            say["value"] = str(x[0]) if x.ndim == 1 else f"{x[0, 0]:.4g}"
        scores, used = own_scores(fuser, outputs, s)
        if used[0] and (description.calibrated or not spec.traits.is_learnt):
            alone = fuser.probabilities(scores)[0] * (fuser.sees[s] | (not config.multi_label))
            top = np.argsort(-alone, kind="stable")[: np.sum(alone > 0.5).clip(1, 3)]
            say["says"] = [(config.classes[k], float(alone[k])) for k in top]
        says.append(say)
    return says
