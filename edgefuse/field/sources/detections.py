"""A table of what was heard in recordings, for a spreadsheet (.csv) or for Raven (.txt)."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from edgefuse.errors import DataError
from edgefuse.field.log.export import inert
from edgefuse.runtime import Batch

_COLUMNS = ("file", "start_s", "end_s", "label", "confidence", "action")
# BirdNET-Analyzer's, and then the action.
_RAVEN_COLUMNS = (
    "Selection",
    "View",
    "Channel",
    "Begin Time (s)",
    "End Time (s)",
    "Low Freq (Hz)",
    "High Freq (Hz)",
    "Common Name",
    "Species Code",
    "Confidence",
    "Begin Path",
    "File Offset (s)",
    "Action",
)
_SCIENTIFIC_NAME = re.compile(r"^[A-Z][^_]*_(?=[A-Z])")  # as in "Turdus merula_Eurasian Blackbird"
_TOUCHING_S = 1e-3  # windows start on whole samples


@dataclass(slots=True)  # a day of sound may have a million
class _Detection:
    """Neighbouring windows with one label. `best` is (whether it acts, confidence, action)."""

    label: str
    start_s: float
    end_s: float
    best: tuple[bool, float, str]


class DetectionTable:
    """Holds one recording's detections at a time, and writes them in the order of their starts.

    An older table is replaced only once a recording has been read.
    """

    def __init__(self, path: str) -> None:
        self.n_rows = 0
        self._path = path
        self._is_raven = path.lower().endswith(".txt")
        self._recording = ""
        self._detections: list[_Detection] = []
        self._latest: dict[str, _Detection] = {}  # by label
        self._length_s = self._earlier_s = 0.0  # of this recording, and of all before it
        self._highest_hz = 0

    def add(self, batch: Batch, parts: list[dict[str, Any]], rate_hz: int) -> None:
        """Take the decisions on the next windows of one recording."""
        if not self._recording:
            self._write("w", [_RAVEN_COLUMNS if self._is_raven else _COLUMNS])
        self._recording = parts[0]["file"]
        self._length_s = parts[-1]["end_s"]
        self._highest_hz = rate_hz // 2
        rows, classes = batch.label_matrix.nonzero()
        actions = batch.verdict_names[batch.class_verdicts[rows, classes], 0]
        for row, k, action in zip(rows, classes, actions, strict=True):
            label = batch.classes[k]
            part = parts[row]
            found = action == "act", batch.probabilities.item(row, k), action
            last = self._latest.get(label)
            if last is None or part["start_s"] > last.end_s + _TOUCHING_S:
                last = self._latest[label] = _Detection(label, part["start_s"], 0, found)
                self._detections.append(last)
            last.end_s = part["end_s"]
            last.best = max(last.best, found)

    def end_recording(self) -> None:
        """Write the detections of the recording that was added."""
        if self._detections:
            self._write("a", map(self._next_row, self._detections))
        self._earlier_s += self._length_s
        self._length_s = 0.0
        self._detections.clear()
        self._latest.clear()

    def _next_row(self, one: _Detection) -> Sequence[Any]:
        self.n_rows += 1
        _, confidence, action = one.best
        if not self._is_raven:
            return self._recording, one.start_s, one.end_s, one.label, confidence, action
        # Raven takes the recordings as one sound, end to end.
        times = self._earlier_s + one.start_s, self._earlier_s + one.end_s
        selection = self.n_rows, "Spectrogram 1", 1, *times, 0, self._highest_hz
        names = _SCIENTIFIC_NAME.sub("", one.label), one.label
        return *selection, *names, confidence, self._recording, one.start_s, action

    def _write(self, mode: str, rows: Iterable[Sequence[Any]]) -> None:
        try:
            with open(
                self._path, mode, encoding="utf-8", errors="backslashreplace", newline=""
            ) as file:
                writer = csv.writer(file, quoting=csv.QUOTE_ALL)
                for row in rows:
                    cells = [f"{x:.4f}" if isinstance(x, float) else inert(str(x)) for x in row]
                    if self._is_raven:  # it knows no quoting, but a spreadsheet would drop quotes
                        print(*(re.sub(r'[\t\n]|^"', "?", x) for x in cells), sep="\t", file=file)
                    else:
                        writer.writerow(cells)
        except OSError as error:
            raise DataError(f"cannot write {self._path}: {error.strerror}.") from None
