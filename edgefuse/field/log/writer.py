"""Decisions as rows of the audit log."""

from __future__ import annotations

import base64
import json
import time
import weakref
from collections.abc import Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from edgefuse.artifact import Artifact
from edgefuse.errors import ConfigError
from edgefuse.field.log.appender import Appender, Row
from edgefuse.field.log.database import LogPath
from edgefuse.field.log.description import FLOATS, Description
from edgefuse.field.log.retention import Retention
from edgefuse.health.ranges import Extremes
from edgefuse.runtime import Batch

DEFAULT_MAX_MB = 512.0
SPOT_CHECK = "spot check"  # as a reason, and in the column `review`
_MOST_INDEXES = 256  # more classes are stored as a bit each


class AuditLog:
    """Where decisions are to be recorded, for `edgefuse.load(..., log=...)`.

    Past `max_mb` the oldest rows go, those that a person reviewed last. Past `max_days` all do.
    """

    def __init__(
        self, path: LogPath, *, max_mb: float = DEFAULT_MAX_MB, max_days: float | None = None
    ) -> None:
        if not max_mb >= 1 or not (max_days is None or max_days > 0):
            raise ConfigError("a log's max_mb must be 1 or more, and its max_days above 0.")
        self.path = path
        self.max_mb = max_mb
        self.max_days = max_days

    def attach(self, artifact: Artifact) -> LogWriter:
        return LogWriter(self, artifact)


class LogWriter:
    """Records one artifact's decisions. Each row is committed before its id is returned."""

    def __init__(self, log: AuditLog, artifact: Artifact) -> None:
        config = artifact.config
        self._is_log_odds = [
            spec.traits.is_log_odds and not config.multi_label for spec in config.signals.values()
        ]
        # By reading, the signal that crops it. One that names people comes last, and so is kept.
        self._croppers = {
            config.readings_of(name)[0]: name
            for name in (*config.signals, *artifact.galleries)
            if config.signals[name].crop
        }
        self._verdict_columns = lru_cache(4096)(partial(_verdict_columns, artifact))
        description = Description.of(artifact)
        self._packing = description.packing
        retention = Retention(log.max_mb, log.max_days)
        described = artifact.id, description.to_json()
        self._appender = Appender(Path(log.path).resolve(), retention, described)
        self.close = weakref.finalize(self, self._appender.close)  # at exit too

    def record(self, batch: Batch) -> np.ndarray | None:
        """Return the rows' ids (rows,); None if they could not be stored."""
        rows = list(self._rows(batch))
        last_id = self._appender.append(rows) if rows else 0
        return None if last_id is None else np.arange(last_id - len(rows) + 1, last_id + 1)

    def _rows(self, batch: Batch) -> Iterator[Row]:
        n_rows, metadata = len(batch), batch.metadata
        extras = _extras(batch)
        outputs = self._packed_outputs(batch, extras)
        if self._croppers:
            for row in np.flatnonzero(batch.actions == "ask"):
                extras[row]["boxes"] = {
                    reading: found[0]["box"] if (found := batch.boxes[row].get(name)) else []
                    for reading, name in self._croppers.items()
                }
        verdicts = map(
            self._verdict_columns,
            metadata.site.by_row(n_rows),
            metadata.task.by_row(n_rows),
            map(tuple, batch.labels) if batch.multi_label else batch.labels,
            batch.actions,
            batch.reasons,
            (tuple(missing.items()) for missing in batch.missing_by_row()),
        )
        probabilities = map(self._packing.packed, batch.probabilities)
        texts = [json.dumps(own) if own else None for own in extras]
        numbers = zip(batch.confidences.tolist(), outputs, probabilities, texts, strict=True)
        now_s = time.time()
        for own, verdict in zip(numbers, verdicts, strict=True):
            yield None, now_s, *own, *verdict

    def _packed_outputs(self, batch: Batch, extras: list[dict[str, Any]]) -> list[bytearray]:
        """Return each row's `outputs`. Categories, and which are suspect, go in `extras`."""
        blobs = [bytearray() for _ in extras]
        is_used = batch.used.T.tolist()
        for s, (name, x) in enumerate(zip(batch.signals, batch.outputs.values, strict=True)):
            if x is None:
                continue
            for row, blob in enumerate(blobs):
                if x.ndim == 1:
                    if x[row]:  # even if it is unseen: a later fit may learn it
                        extras[row].setdefault("categories", {})[name] = str(x[row])
                elif is_used[s][row] or batch.degrees[row, s]:
                    blob += self._packing.packed(x[row], self._is_log_odds[s])
                    if not is_used[s][row]:
                        extras[row].setdefault("suspect", []).append(name)
        return blobs


def _extras(batch: Batch) -> list[dict[str, Any]]:
    """Return what few rows have, and so goes in the column `extras`."""
    metadata = batch.metadata
    found: list[dict[str, Any]] = [{} for _ in range(len(batch))]
    for extras, part in zip(found, metadata.parts, strict=False):
        extras |= part
    for row, by_input in batch.extremes.items():
        found[row]["inputs"] = [[*key, *_stored(own)] for key, own in by_input.items() if own]
    if (quality := metadata.quality) is not None:
        for row in np.flatnonzero(quality.min(axis=1) < 1).tolist():
            found[row]["quality"] = quality[row].tolist()
    if metadata.time is not None:
        for row in np.flatnonzero(~np.isnan(metadata.time)).tolist():
            found[row]["time"] = metadata.time.item(row)
    for key, column in (
        ("health", batch.health_by_row()),
        ("group", metadata.group.by_row(len(batch))),
        ("ref", metadata.ref.by_row(len(batch))),
    ):
        for extras, value in zip(found, column, strict=True):
            if value:
                extras[key] = value
    if batch.multi_label:
        unsure = ~batch.acted
        for row in np.flatnonzero(unsure.any(axis=1) & ~unsure.all(axis=1)).tolist():
            indexes = np.flatnonzero(unsure[row]).tolist()
            bits = np.packbits(unsure[row]).tobytes().hex()
            found[row]["unsure"] = indexes if len(indexes) <= _MOST_INDEXES else bits
    return found


def _stored(extremes: Extremes) -> tuple[Any, ...]:
    """Return it as JSON. One input's least and most are the same, and are stored once."""
    least, most, *counts = extremes
    sides = np.array([least, most][: extremes.n_rows], FLOATS)
    return base64.b64encode(sides.tobytes()).decode(), *counts


def _verdict_columns(
    artifact: Artifact,
    site: str,
    task: str,
    label: Any,
    action: str,
    reason: str | None,
    missing: tuple[tuple[str, str], ...],
) -> Row:
    """Return the columns from `site` on, which many rows share."""
    review: Row = ("asked", 1.0) if action == "ask" else (None, None)
    if reason == SPOT_CHECK:
        review = SPOT_CHECK, artifact.calibration(site, task)[1].spec.spot_check
    if isinstance(label, tuple):
        label = None if action == "abstain" else json.dumps(label)
    texts = (site, task, artifact.id, label, action, reason)
    # A lone surrogate, as from a file name, cannot be stored.
    stored = (x and x.encode(errors="backslashreplace").decode() for x in texts)
    return *stored, *review, json.dumps(dict(missing))
