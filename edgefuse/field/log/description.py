"""What the log keeps of an artifact, and how numbers are packed in a row."""

from __future__ import annotations

import base64
import json
import sqlite3
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from edgefuse.artifact import Artifact, container, fields
from edgefuse.artifact.migration import from_stored
from edgefuse.artifact.signature import example_hashes, signature
from edgefuse.config.schema import to_plain
from edgefuse.config.spec import Config, DecisionSpec
from edgefuse.errors import ConfigError
from edgefuse.fusion.fuser import Fuser

FLOATS = np.dtype("<f4")


@dataclass
class LoggedCorrection:
    """What the monitor needs of a site's correction."""

    site: str
    task: str
    id: str
    prior: np.ndarray


@dataclass
class Description:
    """Enough of an artifact to read its rows without it. It holds no gallery and no model.

    Attributes
    ----------
    signatures : by signal, a hash of all that gives its output a meaning, but for its gallery
    examples : by embedding signal, a hash of each enrolled example; None in version 1, whose
        signatures take in the gallery
    rules : by task, with what each inherits
    """

    config: Config
    fuser: Fuser
    calibrated: bool
    signatures: dict[str, int]
    baseline: dict[str, np.ndarray]
    enrolled_from: str | None = None
    examples: dict[str, np.ndarray] | None = None
    rules: dict[str, DecisionSpec] = field(default_factory=dict)
    corrections: tuple[LoggedCorrection, ...] = ()
    overlooked: dict[str, float] = field(default_factory=dict)
    outranked: dict[str, dict[str, float]] = field(default_factory=dict)

    @classmethod
    def of(cls, artifact: Artifact) -> Description:
        return cls(
            artifact.config,
            artifact.fuser,
            artifact.calibrated,
            {name: signature(artifact, name) for name in artifact.config.signals},
            artifact.baseline,
            artifact.enrolled_from,
            {name: example_hashes(gallery) for name, gallery in artifact.galleries.items()},
            {task: rule.spec for task, rule in artifact.rules.items()},
            tuple(
                LoggedCorrection(
                    c.site, c.task, c.id, artifact.calibration(c.site, c.task)[0].prior
                )
                for c in artifact.corrections
            ),
            artifact.overlooked,
            artifact.outranked,
        )

    @classmethod
    @lru_cache(16)  # it is asked for with each stream, question and piece of feedback
    def from_json(cls, text: str) -> Description:
        stored = json.loads(text)
        if "arrays" in stored:
            arrays = container.ArrayReader(base64.b64decode(stored.pop("arrays")))
            description = from_stored(cls, stored, arrays, stored.pop("version", 2))
        else:
            description = _from_version_1(stored)
        description.fuser.check()
        return description

    def to_json(self) -> str:
        arrays = container.ArrayWriter()
        stored = to_plain(self, arrays, fields.fields_to_write)
        stored["version"] = container.FORMAT_VERSION
        stored["arrays"] = base64.b64encode(arrays.block).decode()
        return json.dumps(stored, separators=(",", ":"))

    @cached_property
    def class_index(self) -> dict[str, int]:
        return {name: k for k, name in enumerate(self.config.classes)}

    @cached_property
    def packing(self) -> Packing:
        return Packing(128 if self.config.multi_label else 16)

    @cached_property
    def gallery_classes(self) -> dict[str, np.ndarray]:
        """By embedding signal, int (enrolled,): the class of each column of its output."""
        found = {}
        for name, signal_map in zip(self.config.signals, self.fuser.maps, strict=True):
            if (owners := signal_map.owners) is not None:
                # `take` gives each class's index among the enrolled, or -1.
                take = (
                    np.arange(self.fuser.n_classes) if signal_map.take is None else signal_map.take
                )
                enrolled = np.flatnonzero(take >= 0)
                found[name] = enrolled[np.argsort(take[enrolled])][owners]
        return found

    def rule(self, task: str) -> DecisionSpec:
        return self.rules.get(task) or self.rules[""]


class Packing(NamedTuple):
    """How a vector is stored. A long one keeps `n_top` values, their columns, and one level."""

    n_top: int

    def width(self, whole: int) -> int:
        return whole if whole <= 3 * self.n_top else 2 * self.n_top + 1

    def packed(self, x: np.ndarray, is_log_odds: bool = False) -> bytes:
        if len(x) > 3 * self.n_top:
            top, others = np.split(np.argpartition(-x, self.n_top), [self.n_top])
            level = x[others].mean(dtype=float)
            if is_log_odds:  # the log of their mean odds
                level = np.logaddexp.reduce(x[others], dtype=float) - np.log(len(others))
            x = np.concatenate((x[top], top, [level]))
        return np.asarray(x, FLOATS).tobytes()

    def unpacked(self, stored: np.ndarray, width: int) -> np.ndarray:
        """Return the vector (width,) whose packed form `stored` starts with."""
        if self.width(width) == width:
            return stored[:width]
        top, columns, (level, *_) = np.split(stored, [self.n_top, 2 * self.n_top])
        whole = np.full(width, level)
        whole[columns.clip(0, width).astype(int)] = top
        return whole


def read_description(connection: sqlite3.Connection, artifact_id: str) -> Description:
    query = "SELECT description FROM artifacts WHERE id = ?"
    if (row := connection.execute(query, [artifact_id]).fetchone()) is None:
        raise ValueError(f"it has no record of the artifact {artifact_id!r}")
    try:
        return Description.from_json(row[0])
    except ConfigError as error:
        raise ValueError(str(error)) from None


def _from_version_1(stored: dict) -> Description:
    """Version 1 wrote arrays as lists, which have no type and may have lost their shape."""

    def array(values: list[float]) -> np.ndarray:
        found = np.array(values)
        return found.astype(np.float32) if found.dtype.kind == "f" else found

    decision = stored["config"]["decision"]
    stored["rules"] = {"": decision, **decision["tasks"]}
    description = from_stored(Description, stored, array, version=1)
    for signal_map in description.fuser.maps:
        if signal_map.table is not None and not len(signal_map.table):
            signal_map.table = signal_map.table.reshape(0, description.fuser.n_classes)
    return description
