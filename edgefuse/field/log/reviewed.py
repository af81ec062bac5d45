"""Which of a log's outcomes are a fair sample of its decisions.

People report an action mostly when it was wrong. So a row counts if the runtime sent it to a
person, or if nearly every row around it has an outcome too.
"""

from __future__ import annotations

import sqlite3
from dataclasses import dataclass

import numpy as np

from edgefuse.runtime import reasons

NEARLY_ALL = 0.9
STRETCH_ROWS = 200
_QUERY = f"""SELECT id, time, confidence, coalesce(review_chance, 0), action = 'act',
    coalesce(label = true_label, 0), true_label NOTNULL, label NOTNULL,
    instr(missing, ': "{reasons.SKIPPED}"') > 0,
    CASE WHEN outcome ISNULL THEN 0 WHEN outcome = 'unchallenged' THEN 1
        WHEN outcome = 'stopped' THEN 2 ELSE 3 END,
    site, task, artifact FROM decisions ORDER BY id"""
_NONE, _UNCHALLENGED, _STOPPED, _CHECKED = range(4)


@dataclass
class Stream:
    """One artifact's decisions for one site and task in one log, in order. Arrays are (rows,).

    Attributes
    ----------
    chance : that a row like it was sent to a person; 0 if it was not sent
    """

    site: str
    task: str
    artifact: str
    ids: np.ndarray
    time: np.ndarray
    confidence: np.ndarray
    chance: np.ndarray
    acted: np.ndarray
    right: np.ndarray
    has_truth: np.ndarray
    has_label: np.ndarray
    exited_early: np.ndarray
    outcome: np.ndarray

    @property
    def checked(self) -> np.ndarray:
        """Where a person gave a verdict. A stop with no label counts as a wrong decision."""
        return self.outcome >= _STOPPED

    @property
    def unchallenged(self) -> np.ndarray:
        return self.outcome == _UNCHALLENGED

    @property
    def stopped(self) -> np.ndarray:
        return self.outcome == _STOPPED

    @property
    def ran_everything(self) -> np.ndarray:
        """Where early exit was off. While it is on, only the hard rows have every output."""
        near = np.convolve(self.exited_early, np.ones(STRETCH_ROWS + 1))
        return near[STRETCH_ROWS // 2 :][: len(self.ids)] == 0

    def weights(self, answered: np.ndarray) -> np.ndarray:
        """Return 1 over each `answered` row's chance of review; 0 for all other rows."""
        weights = np.divide(
            answered, self.chance, out=np.zeros(len(answered)), where=self.chance > 0
        )
        is_spot_check = (self.chance > 0) & (self.chance < 1)
        for kind in (self.acted | is_spot_check, ~self.acted & (self.chance == 0)):
            rows = np.flatnonzero(kind)
            for stretch in np.array_split(rows, max(1, len(rows) // STRETCH_ROWS)):
                if len(stretch) and answered[stretch].mean() >= NEARLY_ALL:
                    weights[stretch] = answered[stretch]
        return weights


def read_streams(connection: sqlite3.Connection) -> list[Stream]:
    """Return the log's decisions by site, task and artifact, those decided on last at the end."""
    keys: dict[tuple[str, str, str], int] = {}
    cursor, blocks = connection.execute(_QUERY), [np.zeros((0, 11))]
    while rows := cursor.fetchmany(20_000):
        blocks.append(
            np.array([(*row[:10], keys.setdefault(row[10:], len(keys))) for row in rows], float)
        )
    table = np.vstack(blocks)
    table = table[np.argsort(table[:, 10], kind="stable")]
    parts = np.split(table, np.flatnonzero(np.diff(table[:, 10])) + 1) if keys else []
    streams = []
    for key, part in zip(keys, parts, strict=True):
        columns = (part[:, 0].astype(int), *part[:, 1:4].T, *(part[:, 4:9] > 0).T, part[:, 9])
        streams.append(Stream(*key, *columns))
    return sorted(streams, key=lambda stream: stream.ids[-1])


def read_columns(connection: sqlite3.Connection, columns: str, ids: np.ndarray) -> list[tuple]:
    """Return some columns of the rows with these ids, which ascend."""
    rows = []
    for start in range(0, len(ids), 900):
        some = ids[start : start + 900].tolist()
        query = (
            f"SELECT {columns} FROM decisions WHERE id IN ({','.join('?' * len(some))}) ORDER BY id"
        )
        rows += connection.execute(query, some).fetchall()
    return rows
