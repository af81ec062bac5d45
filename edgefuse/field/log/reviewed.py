"""Which of a log's outcomes are a fair sample of its decisions.

People report an action mostly when it was wrong. So a row counts if the runtime sent it to a
person, or if nearly every row around it has an outcome too.
"""

from __future__ import annotations

import sqlite3
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from edgefuse.field.log.database import LAST_TIME_S
from edgefuse.field.log.description import Description
from edgefuse.field.log.entries import Entries
from edgefuse.field.log.writer import SPOT_CHECK
from edgefuse.fusion import reasons

NEARLY_ALL = 0.9
STRETCH_ROWS = 200
_QUERY = f"""SELECT id, time, confidence, coalesce(review_chance, 0),
    action = 'act' OR review IS '{SPOT_CHECK}',
    coalesce(label = true_label, 0), true_label NOTNULL, label NOTNULL,
    instr(missing, ': "{reasons.SKIPPED}"') > 0,
    CASE WHEN outcome ISNULL THEN 0 WHEN outcome = 'unchallenged' THEN 1
        WHEN outcome = 'stopped' THEN 2 ELSE 3 END,
    site, task, artifact FROM decisions WHERE id BETWEEN ? AND ? ORDER BY id"""
_NONE, _UNCHALLENGED, _STOPPED, _CHECKED = range(4)


@dataclass
class Stream:
    """One artifact's decisions for one site and task in one log, in order. Arrays are (rows,).

    Attributes
    ----------
    chance : that a row like it was sent to a person; 0 if it was not sent
    acted : or would have, but for a spot check
    confidence, right : with several labels, of the least sure class whose truth is known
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
    def unanswered(self) -> np.ndarray:
        return self.outcome == _NONE

    @property
    def stopped(self) -> np.ndarray:
        return self.outcome == _STOPPED

    @property
    def ran_everything(self) -> np.ndarray:
        """Where early exit was off. While it is on, only the hard rows have every output."""
        near = np.convolve(self.exited_early, np.ones(STRETCH_ROWS + 1))
        return near[STRETCH_ROWS // 2 :][: len(self.ids)] == 0

    def weights(self, answered: np.ndarray, least_rows: int = 1) -> np.ndarray:
        """Return 1 over each `answered` row's chance of review; 0 for all other rows."""
        weights = np.divide(
            answered, self.chance, out=np.zeros(len(answered)), where=self.chance > 0
        )
        for kind in (self.acted, ~self.acted & (self.chance == 0)):
            rows = np.flatnonzero(kind)
            for stretch in np.array_split(rows, max(1, len(rows) // STRETCH_ROWS)):
                if len(stretch) >= least_rows and answered[stretch].mean() >= NEARLY_ALL:
                    weights[stretch] = answered[stretch]
        return weights


def read_streams(
    connection: sqlite3.Connection,
    described: Callable[[str], Description],
    ids: tuple[int, int] = (0, 2**63 - 1),
) -> list[Stream]:
    """Return the decisions in a range of ids, as streams; those decided on last come last."""
    keys: dict[tuple[str, str, str], int] = {}
    cursor, blocks = connection.execute(_QUERY, ids), [np.zeros((0, 11))]
    while rows := cursor.fetchmany(20_000):
        blocks.append(
            np.array([(*row[:10], keys.setdefault(row[10:], len(keys))) for row in rows], float)
        )
    table = np.vstack(blocks)
    is_in_range = (table[:, :4] >= 0) & (table[:, :4] <= [2**53, LAST_TIME_S, 1, 1])
    if not is_in_range.all() or {type(name) for key in keys for name in key} - {str}:
        raise ValueError("a row holds a value that no decision has")
    table = table[np.argsort(table[:, 10], kind="stable")]
    parts = np.split(table, np.flatnonzero(np.diff(table[:, 10])) + 1) if keys else []
    streams = []
    for key, part in zip(keys, parts, strict=True):
        columns = (part[:, 0].astype(int), *part[:, 1:4].T, *(part[:, 4:9] > 0).T, part[:, 9])
        streams.append(stream := Stream(*key, *columns))
        if (description := described(stream.artifact)).config.multi_label:
            _score_least_sure(connection, description, stream)
    return sorted(streams, key=lambda stream: stream.ids[-1])


def _score_least_sure(
    connection: sqlite3.Connection, description: Description, stream: Stream
) -> None:
    labelled = np.flatnonzero(stream.has_truth)
    for block, entries in Entries.in_blocks(connection, description, stream.ids[labelled]):
        said, truth, probabilities = entries.said, entries.truth, entries.probabilities
        claims = np.where(np.isnan(truth), 1, np.where(said, probabilities, 1 - probabilities))
        cells = np.arange(len(entries)), claims.argmin(axis=1)
        stream.confidence[labelled[block]] = claims[cells]
        stream.right[labelled[block]] = said[cells] == truth[cells]
