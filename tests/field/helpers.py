import sqlite3
from contextlib import closing

import numpy as np

import edgefuse
from edgefuse.field.log.feedback import Outcome, record_outcomes


def rows_of(log, columns="*"):
    with closing(sqlite3.connect(log)) as connection:
        connection.row_factory = sqlite3.Row
        return [dict(row) for row in connection.execute(f"SELECT {columns} FROM decisions")]


def live(artifact, log, data, reports=lambda asked, right: asked, **options):
    """Decide with the log on; a person then gives the true label wherever `reports` says."""
    with edgefuse.load(artifact, log=log, **options) as runtime:
        batch = runtime.decide_batch(data)
    truth = (
        data["label"] if data["label"].dtype.kind == "U" else np.array(batch.classes)[data["label"]]
    )
    right = batch.labels == truth
    record_outcomes(
        log,
        [
            Outcome(batch.ids[i], "confirmed" if right[i] else "corrected", truth[i])
            for i in np.flatnonzero(reports(batch.actions == "ask", right))
        ],
    )
    return batch


def everyone(asked, right):
    return np.ones(len(asked), bool)


def nobody(asked, right):
    return np.zeros(len(asked), bool)
