"""What a refit on a log's labels would gain, by cross-validation. No model runs."""

from __future__ import annotations

import threading
import time
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from edgefuse.errors import EdgefuseError
from edgefuse.field.log import database
from edgefuse.field.log.description import Description
from edgefuse.field.log.labelled import RowReader
from edgefuse.field.log.reviewed import read_streams
from edgefuse.fitting.pipeline import calibrate
from edgefuse.fitting.rows import Rows
from edgefuse.fitting.setup import Setup
from edgefuse.fusion.fuser import Fuser
from edgefuse.fusion.gallery import Gallery
from edgefuse.fusion.policy import Policy
from edgefuse.fusion.rule import ACT

LEAST_ANSWERS = 20
_MOST_VALUES = 40_000  # rows times classes, so that an estimate takes seconds on a small board
_CLEAR_GAIN = 0.03
# The estimate is for the general rule, so a row's task is free to say which answers are new.
_NEW, _NEW_TO_OLD = "(asked by the last fit)", "(asked before it, answered since)"
_LABELS = "SELECT count(true_label), max(outcome_time), count(DISTINCT artifact) FROM decisions"
_REST = 10  # an estimate is followed by so many times as long without one


class Gain(NamedTuple):
    """`rows` hold a name, then a share now and one after a refit; None where there is none."""

    verdict: str
    note: str = ""
    rows: tuple[tuple[str, float | None, float | None], ...] = ()


class GainEstimate:
    """Works out the gain again when the labels have changed. Other requests do not wait for it."""

    def __init__(self, log: database.LogPath) -> None:
        self._log = log
        self._lock = threading.Lock()
        self._gain = Gain("Working it out…")
        self._next_s = 0.0
        self._labels: Any = None

    def latest(self) -> dict[str, Any]:
        if time.monotonic() >= self._next_s and self._lock.acquire(blocking=False):
            start_s = time.thread_time()
            try:
                with database.opened(self._log) as connection:
                    labels = connection.execute(_LABELS).fetchone()
                if labels != self._labels:
                    self._gain, self._labels = refit_gain(self._log), labels
            finally:
                self._next_s = time.monotonic() + _REST * max(time.thread_time() - start_s - 1, 0)
                self._lock.release()
        return self._gain._asdict()


def refit_gain(log: database.LogPath) -> Gain:
    """Compare the latest artifact with a fit on the log, on the answers given since it began."""
    with database.opened(log) as connection:
        streams = read_streams(connection)
        latest = [stream for stream in streams if stream.fit_id == streams[-1].fit_id]
        began_s = min((stream.time[0] for stream in latest), default=0)
        parts = []
        now = []  # how the latest artifact did on the new answers that it asked for
        n_answers = 0
        for stream in streams:
            is_latest = stream.fit_id == latest[0].fit_id
            is_new = stream.has_truth & (is_latest | (stream.outcome_time > began_s))
            parts += [
                replace(stream, has_truth=stream.has_truth & ~is_new, task=""),
                replace(stream, has_truth=is_new, task=_NEW if is_latest else _NEW_TO_OLD),
            ]
            new = np.flatnonzero(stream.weights(stream.checked) * is_new)
            n_answers += len(new)
            if is_latest:
                now += [_judged(one.said, one.acted, one.truth) for _, one in stream.blocks(new)]
        if n_answers < LEAST_ANSWERS:
            note = "An answer counts if it names a class, and is to a question or a spot check."
            return Gain(f"Answer {LEAST_ANSWERS - n_answers} more to find out.", note)
        description = latest[-1].description
        rows = RowReader(description, description.signatures).read(parts)
    try:
        replayed, refitted = _refitted(description, rows)
    except EdgefuseError as error:
        return Gain("It cannot be fitted on these answers yet.", str(error))
    before, after = _shares(np.vstack([*now, replayed])), _shares(refitted)
    gain = max(after[0] - before[0], after[1] - before[1])
    is_worth_it = not description.calibrated or gain > _CLEAR_GAIN + n_answers**-0.5 / 2
    since = " since the last fit" if description.calibrated else ""
    return Gain(
        "Worth a refit." if is_worth_it and after[1] else "Little to gain yet.",
        f"On {n_answers:,} answers{since}, each held out in turn.",
        tuple(
            zip(("Right", "Acts without asking", "Wrong if it acts"), before, after, strict=True)
        ),
    )


def _refitted(description: Description, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    """Fit on the rows, and return `_judged` twice.

    First for the latest artifact, on the new answers that it never decided on. The log lacks its
    cut-offs, so the refit's stand in. Then for the refit, on every new one while it was held out.
    """
    config = description.config
    # Planning early exit takes the models; a fit needs only the class of each enrolled example.
    config = replace(config, fusion=replace(config.fusion, early_exit=None))
    galleries = {
        name: Gallery(np.zeros((len(classes), 0)), classes)
        for name, classes in description.gallery_classes.items()
    }
    rows = rows.labelled().thinned(max(500, _MOST_VALUES // len(config.classes)))
    artifact, held = calibrate(Setup(config, galleries=galleries), rows)
    held = held.take(np.asarray(held.rows.task != ""))
    fuser, rule = artifact.calibration("", "")
    outputs = held.rows.outputs

    def judged(fuser: Fuser, scores: np.ndarray, used: np.ndarray) -> np.ndarray:
        found = Policy(config, fuser, rule).limits(outputs.trust(used)).judge(scores)
        truth = held.rows.labels.reshape(len(scores), -1)
        return _judged(found.labels, found.verdicts == ACT, truth)

    replayed = judged(description.fuser, *description.fuser.scores(outputs))
    replayed[:, 1] &= description.calibrated  # until then it always asks
    return replayed[held.rows.task == _NEW_TO_OLD], judged(fuser, *held.scores(outputs))


def _judged(said: np.ndarray, acted: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Return bool (rows, 2) from (rows, classes): whether each was all right, and acted."""
    is_right = ((said == truth) | np.isnan(truth)).all(axis=1)
    return np.column_stack((is_right, acted.all(axis=1)))


def _shares(judged: np.ndarray) -> tuple[float, float, float | None]:
    right, acted = judged.T
    wrong = float(1 - right[acted].mean()) if acted.any() else None
    return float(right.mean()), float(acted.mean()), wrong
