"""What the log keeps of an artifact, and how a row's outputs are packed by it."""

from __future__ import annotations

import json
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial

import numpy as np

from edgefuse.artifact import Artifact
from edgefuse.artifact.fields import fields_to_write, from_version_1
from edgefuse.artifact.signature import signature
from edgefuse.config.schema import from_plain, to_plain
from edgefuse.config.spec import Config
from edgefuse.errors import ConfigError, LogError
from edgefuse.fusion.fuser import Fuser
from edgefuse.fusion.outputs import Outputs
from edgefuse.runtime import reasons

MOST_KEPT, TOP_KEPT = 48, 16  # an output wider than the first keeps only its top few
FLOATS = np.dtype("<f4")


@dataclass
class Description:
    """Enough of an artifact to read its rows without it. It holds no gallery and no model.

    Attributes
    ----------
    signatures : by signal, a hash of all that gives its output a meaning
    """

    config: Config
    fuser: Fuser
    calibrated: bool
    signatures: dict[str, int]
    baseline: dict[str, np.ndarray]
    enrolled_from: str | None = None

    @classmethod
    def of(cls, artifact: Artifact) -> Description:
        signatures = {name: signature(artifact, name) for name in artifact.config.signals}
        return cls(
            artifact.config,
            artifact.fuser,
            artifact.calibrated,
            signatures,
            artifact.baseline,
            artifact.enrolled_from,
        )

    def to_json(self) -> str:
        return json.dumps(to_plain(self, fields_of=fields_to_write), separators=(",", ":"))

    @cached_property
    def widths(self) -> list[int]:
        """The floats that each signal takes in a row's `outputs`; 0 for a category."""
        return [m.width if m.width <= MOST_KEPT else 2 * TOP_KEPT + 1 for m in self.fuser.maps]

    def packed(self, name: str, x: np.ndarray) -> np.ndarray:
        """Shorten a wide output (width,): its top values, their columns, and the rest's level."""
        if len(x) <= MOST_KEPT:
            return x
        top, others = np.split(np.argpartition(-x, TOP_KEPT), [TOP_KEPT])
        level = x[others].mean()
        if self.config.signals[name].traits.is_log_odds:
            level = np.logaddexp.reduce(x[others]) - np.log(len(others))
        return np.hstack((x[top], top, level))

    def unpacked(self, rows: Sequence[tuple[str, bytes, str | None]]) -> Outputs:
        """Return the outputs of rows given as their `missing`, `outputs` and `extras` columns."""
        names, widths = list(self.config.signals), self.widths
        tables = [np.full((len(rows), width), np.nan, np.float32) for width in widths]
        by_missing = defaultdict(list)
        for i, row in enumerate(rows):
            by_missing[row[0]].append(i)
        try:
            for text, index in by_missing.items():
                missing, start = json.loads(text), 0
                block = np.frombuffer(b"".join([rows[i][1] for i in index]), FLOATS).reshape(
                    len(index), -1
                )
                for s in (s for s, name in enumerate(names) if name not in missing):
                    tables[s][index] = block[:, start : start + widths[s]]
                    start += widths[s]
            extras: list[dict] = [json.loads(row[2]) if row[2] else {} for row in rows]
            values: list[np.ndarray | None] = [
                self._widened(s, table)
                if widths[s]
                else np.array(
                    [extra.get("categories", {}).get(names[s], "") for extra in extras], str
                )
                for s, table in enumerate(tables)
            ]
            quality = None
            if any("quality" in extra for extra in extras):
                quality = np.array(
                    [extra.get("quality", [1] * len(names)) for extra in extras], np.float32
                )
        except (ValueError, TypeError, IndexError, AttributeError) as error:
            raise LogError(f"the log holds a damaged row ({error}).") from None
        return Outputs(values, len(rows), quality)

    def _widened(self, signal: int, table: np.ndarray) -> np.ndarray:
        width = self.fuser.maps[signal].width
        if width <= MOST_KEPT:
            return table
        whole = np.repeat(table[:, -1:], width, axis=1)
        columns = np.nan_to_num(table[:, TOP_KEPT:-1]).astype(np.intp)
        np.put_along_axis(whole, columns, table[:, :TOP_KEPT], 1)
        return whole


def description_reader(connection: sqlite3.Connection) -> Callable[[str], Description]:
    """Return `read_description` for one connection, reading each artifact once."""
    return cache(partial(read_description, connection))


def skipped_signals(missing: str) -> set[str]:
    """Return the signals that early exit did not run, from a row's `missing` column."""
    return {name for name, why in json.loads(missing).items() if why == reasons.SKIPPED}


def read_description(connection: sqlite3.Connection, artifact_id: str) -> Description:
    """Return the description of one of the log's artifacts."""

    def array(values: list[float]) -> np.ndarray:
        found = np.array(values)
        return found.astype(np.float32) if found.dtype.kind == "f" else found

    try:
        (text,) = connection.execute(
            "SELECT description FROM artifacts WHERE id = ?", [artifact_id]
        ).fetchone()
        description = from_plain(Description, json.loads(text), array, from_version_1)
        for signal_map in description.fuser.maps:
            if signal_map.table is not None:  # an empty table has lost its shape in JSON
                signal_map.table = signal_map.table.reshape(
                    len(signal_map.table),
                    -1 if len(signal_map.table) else description.fuser.n_classes,
                )
        description.fuser.check()
    except (ValueError, TypeError, ConfigError, RecursionError) as error:
        raise LogError(
            f"the log's record of artifact {artifact_id} is damaged ({error})."
        ) from None
    return description
