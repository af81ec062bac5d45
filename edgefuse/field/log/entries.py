"""Rows of the log, read back as arrays."""

from __future__ import annotations

import json
import sqlite3
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from edgefuse.field.log.description import FLOATS, Description
from edgefuse.field.log.writer import SPOT_CHECK
from edgefuse.fusion.outputs import Outputs

_COLUMNS = "id,label,confidence,action,reason,missing,outputs,probabilities,extras,true_label"
_BLOCK_VALUES = 500_000


class Entries:
    """Some rows of one artifact, in order of id. Each part is unpacked when it is first read."""

    def __init__(
        self, connection: sqlite3.Connection, description: Description, ids: ArrayLike
    ) -> None:
        rows: list[tuple[Any, ...]] = []
        names, wanted = _COLUMNS.split(","), np.asarray(ids).tolist()
        for start in range(0, len(wanted), 900):
            some = wanted[start : start + 900]
            where = f"id IN ({','.join('?' * len(some))}) ORDER BY id"
            rows += connection.execute(f"SELECT {_COLUMNS} FROM decisions WHERE {where}", some)
        if [row[0] for row in rows] != wanted:
            raise ValueError("its rows are out of order")
        self.description, self._n_rows = description, len(rows)
        self.columns = {name: [row[i] for row in rows] for i, name in enumerate(names)}

    @classmethod
    def in_blocks(
        cls, connection: sqlite3.Connection, description: Description, ids: np.ndarray
    ) -> Iterator[tuple[slice, Entries]]:
        """Yield the rows a few at a time, so that many classes do not fill the memory."""
        step = min(max(_BLOCK_VALUES // description.fuser.n_classes, 1), 20_000)
        for start in range(0, len(ids), step):
            rows = slice(start, start + step)
            yield rows, cls(connection, description, ids[rows])

    def __len__(self) -> int:
        return self._n_rows

    @cached_property
    def missing(self) -> list[dict[str, str]]:
        """For each row, {signal: why it gave no evidence}."""
        return self._parsed("missing")

    @cached_property
    def extras(self) -> list[dict[str, Any]]:
        return self._parsed("extras")

    def is_missing(self, reason: str = "") -> np.ndarray:
        """Return bool (rows, signals): where the reason for being missing starts like this."""
        names, by_text = self._names, dict(zip(self.columns["missing"], self.missing, strict=True))
        marks = {
            text: [name in why and why[name].startswith(reason) for name in names]
            for text, why in by_text.items()
        }
        return np.array([marks[text] for text in self.columns["missing"]], bool).reshape(
            len(self), len(names)
        )

    @cached_property
    def outputs(self) -> Outputs:
        """Every logged output, those of suspect signals included."""
        names, maps, blobs = self._names, self.description.fuser.maps, self.columns["outputs"]
        packing = self.description.packing
        tables = [np.full((len(self), packing.width(m.width)), np.nan, np.float32) for m in maps]
        by_layout = defaultdict(list)
        for i, (text, extra) in enumerate(zip(self.columns["missing"], self.extras, strict=True)):
            by_layout[(text, *extra.get("suspect", ()))].append(i)
        for (_, *suspect), rows in by_layout.items():
            block, start = _floats([blobs[i] for i in rows]), 0
            for name, table in zip(names, tables, strict=True):
                if name not in self.missing[rows[0]] or name in suspect:
                    table[rows] = block[:, start : start + table.shape[1]]
                    start += table.shape[1]
        values: list[np.ndarray | None] = [
            packing.unpacked(table, m.width)
            if m.width
            else np.array([extra.get("categories", {}).get(name, "") for extra in self.extras], str)
            for name, table, m in zip(names, tables, maps, strict=True)
        ]
        if not any("quality" in extra for extra in self.extras):
            return Outputs(values, len(self))
        quality = [extra.get("quality", [1] * len(names)) for extra in self.extras]
        return Outputs(values, len(self), np.array(quality, np.float32).clip(0, 1))

    @cached_property
    def probabilities(self) -> np.ndarray:
        """Float (rows, classes). Version 1 kept the label's only; the rest get an upper bound."""
        confidence = np.array(self.columns["confidence"], np.float64)[:, None]
        found = np.where(self.said, confidence, 1 - confidence)
        blobs = self.columns["probabilities"]
        if rows := [i for i, blob in enumerate(blobs) if blob is not None]:
            table = _floats([blobs[i] for i in rows])
            found[rows] = self.description.packing.unpacked(table, found.shape[1])
        if not ((found >= 0) & (found <= 1)).all():
            raise ValueError("a probability is not from 0 to 1")
        return found

    @cached_property
    def said(self) -> np.ndarray:
        """Bool (rows, classes): each row's label or labels."""
        return self.marked("label", self.description.class_index) == 1

    @cached_property
    def truth(self) -> np.ndarray:
        """Float32 (rows, classes): 1, 0, or NaN where it is unknown."""
        return self.marked("true_label", self.description.class_index)

    @cached_property
    def acted(self) -> np.ndarray:
        """Bool (rows, classes): where that yes or no was acted on, or would be but for a check."""
        verdicts = zip(self.columns["action"], self.columns["reason"], strict=True)
        rows = np.array([action == "act" or why == SPOT_CHECK for action, why in verdicts], bool)
        acted = np.repeat(rows[:, None], self.description.fuser.n_classes, axis=1)
        for i, extra in enumerate(self.extras):
            if "unsure" in extra:
                acted[i] = True
                acted[i, extra["unsure"]] = False
        return acted

    def marked(self, column: str, class_index: dict[str, int]) -> np.ndarray:
        """Return `label` or `true_label` as float32 (rows, classes), for any list of classes."""
        description, texts = self.description, self.columns[column]
        distinct = {text: i for i, text in enumerate(dict.fromkeys(texts))}
        table = np.full((len(distinct), len(class_index)), np.nan, np.float32)
        # With several labels, a list of names says nothing of a class that was added later.
        is_several = description.config.multi_label
        denied = [
            k for n, k in class_index.items() if not is_several or n in description.class_index
        ]
        for row, text in zip(table, distinct, strict=True):
            if text is None:
                continue
            marks = json.loads(text) if is_several else [text]
            if isinstance(marks, list):
                row[denied], marks = 0, dict.fromkeys(marks, 1)
            for name in marks.keys() & class_index.keys():
                row[class_index[name]] = marks[name]
        return table[[distinct[text] for text in texts]]

    @property
    def _names(self) -> list[str]:
        return list(self.description.config.signals)

    def _parsed(self, column: str) -> list[dict[str, Any]]:
        distinct = {text: dict(json.loads(text or "{}")) for text in set(self.columns[column])}
        return [distinct[text] for text in self.columns[column]]


def _floats(blobs: list[bytes]) -> np.ndarray:
    found = np.frombuffer(b"".join(blobs), FLOATS).reshape(len(blobs), len(blobs[0]) // 4)
    if not np.isfinite(found).all():
        raise ValueError("an output is not finite")
    return found
