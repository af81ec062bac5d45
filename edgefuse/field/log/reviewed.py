"""Which of a log's outcomes are a fair sample of its decisions.

People report an action mostly when it was wrong. So a row counts if the runtime sent it to a
person, or if nearly every row around it has an outcome too.
"""

from __future__ import annotations

import sqlite3
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from edgefuse.artifact.records import most_specific
from edgefuse.field.log.database import LAST_ID, LAST_TIME_S
from edgefuse.field.log.description import Description, LoggedCorrection, read_description
from edgefuse.field.log.entries import Entries, select
from edgefuse.field.log.writer import SPOT_CHECK
from edgefuse.fusion import reasons

NEARLY_ALL = 0.9
STRETCH_ROWS = 200
_BLOCK_VALUES, _MOST_BLOCK_ROWS = 500_000, 20_000
# The fields of a `Stream` from `site` on: three names, five numbers, and nine that are yes or no.
_QUERY = f"""SELECT site, task, artifact, id, time, confidence, coalesce(review_chance, 0),
    coalesce(outcome_time, 0), action = 'act' OR review IS '{SPOT_CHECK}', label = true_label,
    true_label NOTNULL, label NOTNULL, instr(missing, ': "{reasons.SKIPPED}"'),
    outcome != 'unchallenged', outcome = 'unchallenged', outcome = 'stopped', outcome ISNULL
    FROM decisions WHERE id BETWEEN ? AND ? ORDER BY site, task, artifact, id"""


@dataclass
class Stream:
    """One artifact's decisions for one site and task in an open log, in order. Arrays are (rows,).

    Attributes
    ----------
    chance : that a row like it was sent to a person; 0 if it was not sent
    outcome_time : 0 if it has no outcome
    acted : or would have, but for a spot check
    confidence, right : with several labels, of the least sure class whose truth is known
    checked : a person gave a verdict. A stop with no label counts as a wrong decision
    """

    connection: sqlite3.Connection
    description: Description
    site: str
    task: str
    artifact: str
    ids: np.ndarray
    time: np.ndarray
    confidence: np.ndarray
    chance: np.ndarray
    outcome_time: np.ndarray
    acted: np.ndarray
    right: np.ndarray
    has_truth: np.ndarray
    has_label: np.ndarray
    exited_early: np.ndarray
    checked: np.ndarray
    unchallenged: np.ndarray
    stopped: np.ndarray
    no_outcome: np.ndarray

    @property
    def fit_id(self) -> str:
        """The artifact that was fitted, before anyone was enrolled in it."""
        return self.description.enrolled_from or self.artifact

    @property
    def correction(self) -> LoggedCorrection | None:
        return most_specific(self.description.corrections, self.site, self.task)

    @property
    def calibration(self) -> Hashable:
        """The fit and the correction in force. Enrolling, or correcting elsewhere, keeps it."""
        return self.fit_id, self.correction and self.correction.id

    @property
    def ran_everything(self) -> np.ndarray:
        """Where early exit was off. While it is on, only the hard rows have every output."""
        near = np.convolve(self.exited_early, np.ones(STRETCH_ROWS + 1))
        return near[STRETCH_ROWS // 2 :][: len(self.ids)] == 0

    def weights(self, answered: np.ndarray, least_rows: int = 1) -> np.ndarray:
        """Return 1 over each `answered` row's chance of review; 0 for all other rows."""
        was_sent = self.chance > 0
        weights = answered / np.where(was_sent, self.chance, np.inf)
        for kind in (self.acted, ~self.acted & ~was_sent):
            rows = np.flatnonzero(kind)
            for stretch in np.array_split(rows, max(1, len(rows) // STRETCH_ROWS)):
                if len(stretch) >= least_rows and answered[stretch].mean() >= NEARLY_ALL:
                    weights[stretch] = answered[stretch]
        return weights

    def entries(self, rows: Any) -> Entries:
        """Read the whole of the rows that are picked by indexes, a mask or a slice."""
        found = (select(self.connection, "id = ?", id)[0] for id in self.ids[rows].tolist())
        return Entries(self.description, found)

    def blocks(self, rows: np.ndarray) -> Iterator[tuple[np.ndarray, Entries]]:
        """Yield indexes with their entries, a few at a time: many classes would fill the memory."""
        step = min(_BLOCK_VALUES // self.description.fuser.n_classes, _MOST_BLOCK_ROWS)
        for start in range(0, len(rows), step):
            some = rows[start : start + step]
            yield some, self.entries(some)


def read_streams(
    connection: sqlite3.Connection, ids: tuple[int, int] = (0, LAST_ID)
) -> list[Stream]:
    """Return the decisions in a range of ids, as streams; those decided on last come last."""
    streams = []
    for names, rows in groupby(connection.execute(_QUERY, ids), lambda row: row[:3]):
        table = np.fromiter((row[3:] for row in rows), (float, 14))
        numbers, marks = np.hsplit(table, [5])
        is_in_range = numbers == numbers.clip(0, [LAST_ID, LAST_TIME_S, 1, 1, LAST_TIME_S])
        if not is_in_range.all() or set(map(type, names)) != {str}:
            raise ValueError("a row holds a value that no decision has")
        description = read_description(connection, names[2])
        own_ids, *others = numbers.T
        columns = *names, own_ids.astype(int), *others, *(marks.T > 0)
        stream = Stream(connection, description, *columns)
        if description.config.multi_label:
            _score_least_sure(stream)
        streams.append(stream)
    return sorted(streams, key=lambda stream: stream.ids[-1])


def _score_least_sure(stream: Stream) -> None:
    for rows, entries in stream.blocks(np.flatnonzero(stream.has_truth)):
        said, truth, probabilities = entries.said, entries.truth, entries.probabilities
        claims = np.where(np.isnan(truth), 1, np.where(said, probabilities, 1 - probabilities))
        cells = range(len(rows)), claims.argmin(axis=1)
        stream.confidence[rows] = claims[cells]
        stream.right[rows] = (said == truth)[cells]
