"""A log's open questions, as the page shows them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from edgefuse.field.log import database
from edgefuse.field.log.description import description_reader
from edgefuse.field.log.entries import Entries
from edgefuse.field.log.writer import SPOT_CHECK
from edgefuse.field.review.store import media_of
from edgefuse.fusion.spread import own_scores

_OPEN = "review NOTNULL AND outcome ISNULL"
_COUNTS = f"SELECT total({_OPEN}), count(true_label) FROM decisions"
_NEWEST = f"""SELECT id, artifact, time, site, task FROM decisions WHERE {_OPEN} AND id < ?
    ORDER BY id DESC LIMIT 12"""
_MOST_CHOICES = 9  # one for each digit


def read_questions(
    log: database.LogPath, before_id: int, enrolled: Sequence[str] = ()
) -> dict[str, Any]:
    """Return the counts, and the newest few open questions and spot checks before an id.

    `enrolled` are the artifact's classes now, which may be more than when it asked.
    """
    with database.snapshot(log) as connection, np.errstate(all="ignore"):
        described, questions, classes = description_reader(connection), [], {}
        for id, artifact, time_s, site, task in connection.execute(_NEWEST, [before_id]).fetchall():
            entry = Entries(connection, described(artifact), [id])
            classes[artifact] = list(dict.fromkeys((*entry.description.config.classes, *enrolled)))
            files = media_of(log, id, time_s)
            questions.append(
                {
                    "id": id,
                    "artifact": artifact,
                    "time": time_s,
                    "place": ", ".join(filter(None, (site, task))),
                    "reason": entry.columns["reason"][0],
                    "is_spot_check": entry.columns["reason"][0] == SPOT_CHECK,
                    "multi_label": entry.description.config.multi_label,
                    "calibrated": entry.description.calibrated,
                    "choices": _choices(entry, classes[artifact]),
                    "signals": _says(entry),
                    "media": [
                        {"reading": reading, "is_sound": path.suffix == ".wav"}
                        for reading, path in files.items()
                    ],
                }
            )
        n_open, n_labels = connection.execute(_COUNTS).fetchone()
    return {"n_open": int(n_open), "n_labels": n_labels, "questions": questions, "classes": classes}


def _choices(entry: Entries, classes: list[str]) -> list[dict[str, Any]]:
    """Return every class in order, so that each keeps its key; or of many, the likeliest."""
    n_new = len(classes) - entry.description.fuser.n_classes
    said, probabilities = (np.pad(x[0], (0, n_new)) for x in (entry.said, entry.probabilities))
    shown = np.arange(len(classes))
    if len(classes) > _MOST_CHOICES:
        is_asked = np.pad(~entry.acted[0], (0, n_new))
        shown = np.lexsort((-probabilities, ~is_asked, ~said))[: max(_MOST_CHOICES, said.sum())]
    return [
        {"name": classes[k], "probability": float(probabilities[k]), "is_said": bool(said[k])}
        for k in shown.tolist()
    ]


def _says(entry: Entries) -> list[dict[str, Any]]:
    """Return what each signal would have said alone, and why any gave no evidence."""
    config, fuser, outputs = entry.description.config, entry.description.fuser, entry.outputs
    says = []
    for s, (name, spec) in enumerate(config.signals.items()):
        say: dict[str, Any] = {"name": name, "missing": entry.missing[0].get(name), "says": []}
        x = outputs.values[s]
        if x is not None and outputs.present[0, s] and spec.traits.is_learnt:
            say["value"] = str(x[0]) if x.ndim == 1 else f"{x[0, 0]:.4g}"
        scores, used = own_scores(fuser, outputs, s)
        if used[0] and (entry.description.calibrated or not spec.traits.is_learnt):
            alone = fuser.probabilities(scores)[0] * (fuser.sees[s] | (not config.multi_label))
            top = np.argsort(-alone, kind="stable")[: max(1, min((alone > 0.5).sum(), 3))]
            say["says"] = [(config.classes[k], float(alone[k])) for k in top.tolist()]
        says.append(say)
    return says
