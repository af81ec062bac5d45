"""Decisions as rows of the audit log."""

from __future__ import annotations

import json
import time
import weakref
from collections.abc import Iterable, Mapping
from functools import lru_cache, partial
from itertools import pairwise, repeat
from pathlib import Path
from typing import Any

import numpy as np

from edgefuse.artifact import Artifact
from edgefuse.errors import ConfigError
from edgefuse.field.log.appender import Appender, Row
from edgefuse.field.log.database import LogPath
from edgefuse.field.log.description import FLOATS, Description
from edgefuse.field.log.retention import Retention
from edgefuse.fusion.reasons import SUSPECT
from edgefuse.runtime import Batch, Decision

DEFAULT_MAX_MB = 512.0
ASKED, SPOT_CHECK = "asked", "spot check"
_Pairs = Iterable[tuple[str, Any]]  # by signal


class AuditLog:
    """Where decisions are to be recorded, for `edgefuse.load(..., log=...)`.

    Past `max_mb` the oldest rows go, those that a person reviewed last. Past `max_days` all do.
    """

    def __init__(
        self, path: LogPath, *, max_mb: float = DEFAULT_MAX_MB, max_days: float | None = None
    ) -> None:
        if not max_mb >= 1 or not (max_days is None or max_days > 0):
            raise ConfigError("a log's max_mb must be 1 or more, and its max_days above 0.")
        self.path, self.max_mb, self.max_days = path, max_mb, max_days

    def attach(self, artifact: Artifact) -> LogWriter:
        return LogWriter(self, artifact)


class LogWriter:
    """Records one artifact's decisions. Each row is committed before its id is returned."""

    def __init__(self, log: AuditLog, artifact: Artifact) -> None:
        self._is_multi_label = artifact.config.multi_label
        signals = () if self._is_multi_label else artifact.config.signals.items()
        self._log_odds = {name for name, spec in signals if spec.traits.is_log_odds}
        self._verdict = lru_cache(4096)(partial(_shared_columns, artifact))
        description = Description.of(artifact)
        self._packing, described = description.packing, (artifact.id, description.to_json())
        # Whether outputs are stored just as they are, so that they can be copied in one piece.
        self._is_narrow = all(self._packing.width(m.width) == m.width for m in artifact.fuser.maps)
        retention = Retention(log.max_mb, log.max_days)
        self._appender = Appender(Path(log.path).resolve(), retention, described)
        self.close = weakref.finalize(self, self._appender.close)  # at exit too

    def record(self, decision: Decision) -> int | None:
        d = decision
        label: Any = d.label
        acted = None
        if self._is_multi_label:
            label, acted = tuple(d.labels), np.array([a == "act" for a in d.actions.values()])
        site, task, missing, joined, probabilities, *others = d.for_log()
        verdict = (site, task, label, d.action, d.reason, missing)
        outputs: bytearray | _Pairs
        if joined is not None and self._is_narrow:
            outputs = bytearray(joined.astype(FLOATS, copy=False).tobytes())
        else:
            outputs = d.outputs.items()
        packed = bytearray(self._packing.packed(probabilities))
        row = self._row(time.time(), verdict, outputs, d.confidence, packed, acted, *others)
        return self._appender.append([row])

    def record_batch(self, batch: Batch) -> np.ndarray | None:
        def each(values: Any) -> Iterable[Any]:
            if not isinstance(values, np.ndarray):
                return repeat(values)
            return values.tolist() if values.ndim == 1 else np.ascontiguousarray(values)

        def named(columns: dict[str, Any]) -> Iterable[_Pairs]:
            pairs = [zip(repeat(name), each(x)) for name, x in columns.items() if x is not None]
            return zip(*pairs, strict=True) if pairs else repeat(())

        b, known = batch, batch.circumstances
        alarms = np.full(len(b), None)  # a batch knows them only as of each site's last row
        if b.health:
            sites = np.broadcast_to(known.site, len(b)).tolist()
            for site, row in dict(zip(sites, range(len(b)), strict=True)).items():
                alarms[row] = b.health_at(site)
        labels = map(tuple, b.labels) if self._is_multi_label else each(b.labels)
        scope, judged = map(each, (known.site, known.task)), map(each, (b.actions, b.reasons))
        verdicts = zip(*scope, labels, *judged, named(b.missing), strict=False)
        outputs: Iterable[bytearray | _Pairs] | None = self._joined_outputs(b)
        if outputs is None:
            outputs = named(dict(zip(b.signals, b.outputs.values, strict=True)))
        if self._packing.width(n_classes := len(b.classes)) == n_classes:
            packed = _split(b.probabilities, np.full(len(b), n_classes))
        else:
            packed = [bytearray(self._packing.packed(row)) for row in each(b.probabilities)]
        acted = b.acted if self._is_multi_label else None
        others = map(each, (acted, alarms, b.outputs.quality, known.time, known.group))
        answers = each(b.confidences), packed
        rows = list(map(self._row, repeat(time.time()), verdicts, outputs, *answers, *others))
        last_id = self._appender.append(rows) if rows else 0
        return None if last_id is None else np.arange(last_id - len(rows) + 1, last_id + 1)

    def _joined_outputs(self, batch: Batch) -> list[bytearray] | None:
        """Return each row's outputs as they are stored, unless some need more than copying."""
        tables = {s: x for s, x in enumerate(batch.outputs.values) if x is not None}
        causes = {why for column in batch.missing.values() for why in set(column.tolist()) if why}
        if not (self._is_narrow and tables) or any(why.startswith(SUSPECT) for why in causes):
            return None
        if any(x.ndim == 1 for x in tables.values()):  # a category
            return None
        kept = np.repeat(batch.used[:, list(tables)], [x.shape[1] for x in tables.values()], axis=1)
        return _split(np.hstack(list(tables.values()))[kept], kept.sum(axis=1))

    def _row(
        self,
        now_s: float,
        verdict: tuple[Any, ...],
        outputs: bytearray | _Pairs,
        confidence: float,
        probabilities: bytearray,
        acted: np.ndarray | None,
        health: Mapping[str, str] | None,
        quality: np.ndarray | None,
        time_s: float | None,
        group: str | None,
    ) -> Row:
        """Return one decision's row. `verdict` holds the arguments of `_shared_columns`."""
        columns, missing = self._verdict(*verdict)
        blob, extras = (
            (outputs, {}) if isinstance(outputs, bytearray) else self._blob(outputs, missing)
        )
        if health:
            extras["health"] = dict(health)
        if quality is not None:
            extras["quality"] = quality.tolist()
        if time_s is not None and time_s == time_s:
            extras["time"] = time_s
        if group:
            extras["group"] = group
        if acted is not None and acted.any() and not acted.all():
            extras["unsure"] = np.flatnonzero(~acted).tolist()
        text = json.dumps(extras) if extras else 0
        return 0, now_s, confidence, blob, probabilities, text, *columns

    def _blob(self, outputs: _Pairs, missing: dict[str, bool]) -> tuple[bytearray, dict[str, Any]]:
        """Return one row's outputs as they are stored, and the extras that go with them."""
        blob, extras = bytearray(), dict[str, Any]()
        for name, x in outputs:
            if isinstance(x, str):
                if x:  # even if it is unseen: a later fit may learn it
                    extras.setdefault("categories", {})[name] = x
            elif name not in missing or (missing[name] and np.isfinite(x).all()):
                blob += self._packing.packed(x, name in self._log_odds)
                if name in missing:
                    extras.setdefault("suspect", []).append(name)
        return blob, extras


def _split(values: np.ndarray, counts: np.ndarray) -> list[bytearray]:
    """Return the values as stored, cut into pieces of `counts` (rows,) each."""
    data = bytearray(values.astype(FLOATS, copy=False).tobytes())
    edges = [0, *(counts.cumsum() * FLOATS.itemsize).tolist()]
    return [data[start:end] for start, end in pairwise(edges)]


def _shared_columns(
    artifact: Artifact,
    site: str,
    task: str,
    label: Any,
    action: str,
    reason: str | None,
    why: _Pairs,
) -> tuple[Row, dict[str, bool]]:
    """Return the columns from `site` on, and whether each missing signal is only suspect."""
    review: Row = (ASKED, 1.0) if action == "ask" else (0, 0)
    if reason == SPOT_CHECK:
        review = SPOT_CHECK, artifact.calibration(site, task)[1].spec.spot_check
    if isinstance(label, tuple):
        label = None if action == "abstain" else json.dumps(label)
    missing = {name: cause for name, cause in why if cause}
    texts = (site, task, artifact.id, label, action, reason)
    # A lone surrogate, as from a file name, cannot be stored.
    stored = (0 if x is None else x.encode(errors="backslashreplace").decode() for x in texts)
    suspect = {name: cause.startswith(SUSPECT) for name, cause in missing.items()}
    return (*stored, *review, json.dumps(missing)), suspect
