"""The decisions on a block of rows. A `Decision` is a view of a block of one."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from edgefuse.errors import DataError, choices, import_extra
from edgefuse.fusion import reasons
from edgefuse.fusion.outputs import Outputs
from edgefuse.fusion.policy import Judgement
from edgefuse.fusion.rule import ACT, VERDICTS
from edgefuse.fusion.softmax import YES
from edgefuse.health.norms import input_problems
from edgefuse.health.ranges import ExtremesByInput
from edgefuse.health.veto import DROPPED
from edgefuse.health.watch import HealthState
from edgefuse.models.boxes import Box, Crop
from edgefuse.runtime.collector import FoundBoxes, Note, apply_notes
from edgefuse.runtime.readings import RowMetadata
from edgefuse.runtime.scope import Scopes
from edgefuse.runtime.stream import joined_alarms
from edgefuse.runtime.subjects import Subjects

HealthInterval = tuple[np.ndarray, HealthState]  # row indexes, and the watch's state on them
# With more classes than this, a record names only the likeliest of those that it is unsure of.
_MOST_CLASSES_LISTED = 100
_LIKELIEST_LISTED = 10


@dataclass(eq=False, repr=False)
class Batch:
    """Decisions on many rows. Names and reasons are worked out when they are first read.

    Attributes
    ----------
    outputs : before calibration. These may be the caller's own arrays
    weights : float32 (rows, signals), each signal's quality as it counted; 0 where it did not
    degrees : int (rows, signals), how far each signal is doubted, as in `health/veto.py`
    skipped : bool (rows, signals), the signals that early exit did not run; None without it
    extremes : by row, summaries of the models' inputs, if there is an audit log to keep them
    ids : int (rows,) in the audit log, if one is kept and could be written
    """

    scopes: Scopes
    metadata: RowMetadata
    outputs: Outputs
    weights: np.ndarray
    degrees: np.ndarray
    judgement: Judgement
    skipped: np.ndarray | None
    extremes: dict[int, ExtremesByInput]
    _subjects: dict[int, Subjects]  # by row
    _notes: list[Note]
    _found: FoundBoxes
    _intervals: list[HealthInterval]
    _alarms: dict[str, dict[str, str]]  # by site
    _replay: Callable[[Scopes, Outputs, RowMetadata], Batch]
    ids: np.ndarray | None = None

    calibrated = property(lambda self: self.scopes.artifact.calibrated)
    classes = property(lambda self: self.scopes.artifact.config.classes)
    signals = property(lambda self: self.scopes.signals)
    multi_label = property(lambda self: self.scopes.artifact.config.multi_label)

    @property
    def probabilities(self) -> np.ndarray:
        """Float32 (rows, classes)."""
        return self.judgement.probabilities

    def __len__(self) -> int:
        return self.outputs.n_rows

    def __repr__(self) -> str:
        counts = zip(*np.unique(self.actions.astype(str), return_counts=True), strict=True)
        return f"Batch({len(self)} rows{''.join(f', {n} {action}' for action, n in counts)})"

    @cached_property
    def used(self) -> np.ndarray:
        """Bool (rows, signals): the signals that gave evidence."""
        return self.weights > 0

    @property
    def doubted(self) -> np.ndarray:
        """Bool (rows, signals): where a signal was set aside as faulty, or could not act alone."""
        return self.degrees > 0

    @property
    def label_indexes(self) -> np.ndarray:
        """Int (rows,) into `classes`; -1 where there is no label, and with `multi_label`."""
        return np.full(len(self), -1) if self.multi_label else self.judgement.labels[:, 0]

    @cached_property
    def label_matrix(self) -> np.ndarray:
        """Bool (rows, classes): the classes that are taken to be true, whatever the action."""
        return self.judgement.labels == (YES if self.multi_label else np.arange(len(self.classes)))

    @cached_property
    def labels(self) -> np.ndarray:
        """Object (rows,): each class name, or None. With `multi_label`, a list of names."""
        if self.multi_label:
            return np.fromiter(self.names(self.label_matrix), object, len(self))
        return self.scopes.labels[self.label_indexes]

    @property
    def confidences(self) -> np.ndarray:
        """Float32 (rows,). With `multi_label`, that of the least sure yes or no."""
        return _over_heads(np.minimum, self.judgement.confidences)

    @property
    def verdicts(self) -> np.ndarray:
        """Int (rows,) into `verdict_names`: with `multi_label`, the gravest of any class."""
        return _over_heads(np.maximum, self.judgement.verdicts)

    @property
    def class_verdicts(self) -> np.ndarray:
        """Int (rows, classes) into `verdict_names`."""
        return np.broadcast_to(self.judgement.verdicts, self.probabilities.shape)

    @property
    def verdict_names(self) -> np.ndarray:
        """Object (codes, 2): each action, and its reason, that a row could have."""
        return self.scopes.verdicts

    @property
    def acted(self) -> np.ndarray:
        """Bool (rows, classes): where that yes or no is acted on."""
        return self.class_verdicts == ACT

    @cached_property
    def actions(self) -> np.ndarray:
        """Object (rows,): "act", "ask", "block" or "abstain"."""
        return self.verdict_names[self.verdicts, 0]

    @cached_property
    def reasons(self) -> np.ndarray:
        """Object (rows,): why each did not act, or None."""
        return self.verdict_names[self.verdicts, 1]

    @cached_property
    def missing(self) -> dict[str, np.ndarray]:
        """{signal: object (rows,), why it gave no evidence or None}, for those ever missing."""
        least = self.weights.min(axis=0, initial=1).tolist()
        return {name: self._why(s) for s, name in enumerate(self.signals) if not least[s]}

    @cached_property
    def boxes(self) -> list[dict[str, list[Box]]]:
        """For each row, {signal: what its detector found, best first}."""
        boxes: list[dict[str, list[Box]]] = [{} for _ in range(len(self))]
        for s, (selection, by_row) in sorted(self._found.items()):
            for row, found in by_row.items():
                if self.skipped is None or not self.skipped[row, s]:
                    own = selection.boxes(found)
                    if isinstance(selection, Crop):  # only the one that the decision is about
                        about = [subject["box"] for subject in self.subjects[row][:1]]
                        own = sorted(own, key=lambda one: one["box"] not in about)[:1]
                    boxes[row][self.signals[s]] = own
        return boxes

    @cached_property
    def subjects(self) -> list[list[dict[str, Any]]]:
        """For each row, what each box of a crop came to. The decision is about the first."""
        subjects: list[list[dict[str, Any]]] = [[] for _ in range(len(self))]
        is_blocked = self.verdicts >= len(VERDICTS)  # by a check
        for row, (boxes, is_usable, judgement, _) in self._subjects.items():
            each = replace(self, judgement=judgement, outputs=Outputs([], len(boxes)))
            confidences = _rounded(each.confidences)
            for i, box in enumerate(boxes):
                subject: dict[str, Any] = {"box": list(box), "label": None, "confidence": None}
                subject["action"] = "abstain"
                if is_usable[i]:
                    subject["labels" if self.multi_label else "label"] = each.labels[i]
                    subject["confidence"] = confidences[i]
                    subject["action"] = self.actions[row] if is_blocked[row] else each.actions[i]
                subjects[row].append(subject)
        return subjects

    @property
    def health(self) -> dict[str, str]:
        """{signal: what is wrong}, the sensor alarms that stood after the last row."""
        return joined_alarms(self._alarms)

    def health_at(self, site: str = "") -> dict[str, str]:
        """Like `health`, for one site."""
        return dict(self._alarms.get(site, {}))

    def health_by_row(self) -> list[dict[str, str] | None]:
        """Return the alarms that stood at each row's site when it was decided on."""
        alarms: list[dict[str, str] | None] = [None] * len(self)
        for rows, state in self._intervals:
            for row in rows.tolist():
                alarms[row] = state.alarms | (alarms[row] or {})
        return alarms

    def without(self, signals: Iterable[str]) -> Batch:
        """Decide again as if these signals had been missing. No model runs; nothing is logged."""
        hidden = {signals} if isinstance(signals, str) else set(signals)
        for name in hidden.difference(self.signals):
            raise DataError(f"there is no signal named {name!r}. {choices(name, self.signals)}")
        outputs = self.outputs.only(np.array([name not in hidden for name in self.signals]))
        return self._replay(self.scopes, outputs, self.metadata)

    def overruled(self, verdict: int) -> Batch:
        """Return the same, with one verdict on every row and class."""
        verdicts = np.full_like(self.judgement.verdicts, verdict)
        return replace(self, judgement=self.judgement._replace(verdicts=verdicts))

    def records(self, boxes: bool = False) -> Iterator[dict[str, Any]]:
        """Yield each row as `edgefuse run` prints it."""
        metadata = self.metadata
        multi_label = self.multi_label
        has_crop = self.scopes.has_crop
        calibrated = self.calibrated
        unsure = self._unsure() if multi_label else iter(())
        named = {"site": metadata.site, "task": metadata.task, "ref": metadata.ref}
        optional = [(key, x.by_row(len(self))) for key, x in named.items() if any(x.distinct)]
        columns = zip(
            self.scopes.labels[self.label_indexes].tolist(),
            _rounded(self.confidences),
            self.actions.tolist(),
            self.reasons.tolist(),
            self.missing_by_row(),
            strict=True,
        )
        for row, (label, confidence, action, reason, missing) in enumerate(columns):
            record = {
                "label": label,
                "confidence": confidence,
                "action": action,
                "reason": reason,
                "missing": missing,
                "calibrated": calibrated,
            }
            for key, names in optional:
                if names[row]:
                    record[key] = names[row]
            if multi_label:
                record["labels"] = list(self.labels[row])
                record |= next(unsure)
            if metadata.parts:
                record |= metadata.parts[row]
            if has_crop:
                record["subjects"] = self.subjects[row]
            if boxes:
                record["boxes"] = self.boxes[row]
            yield record if self.ids is None else {"id": self.ids.item(row)} | record

    def to_frame(self) -> Any:
        """Return a pandas frame of `label`, `confidence`, `action` and each class's probability."""
        found = {"label": self.labels, "confidence": self.confidences, "action": self.actions}
        for name, column in zip(self.classes, self.probabilities.T, strict=True):
            found[f"{name} (probability)" if name in found else name] = column
        return import_extra("pandas", "frames").DataFrame(found, self.metadata.index)

    def missing_by_row(self) -> Iterator[dict[str, str]]:
        """Yield each row's {signal: why it gave no evidence}."""
        columns = [(name, why.tolist()) for name, why in self.missing.items()]
        for row in range(len(self)):
            yield {name: why[row] for name, why in columns if why[row]} if columns else {}

    def names(self, marked: np.ndarray) -> Iterator[list[str]]:
        """Yield the classes that are marked on each row of bool (rows, classes)."""
        names = self.scopes.labels[marked.nonzero()[1]].tolist()
        ends = marked.sum(axis=1).cumsum().tolist()
        return (names[start:end] for start, end in zip([0, *ends], ends, strict=False))

    def _unsure(self) -> Iterator[dict[str, Any]]:
        """Yield each row's `unsure`, and `n_unsure` where it names only some of them."""
        listed = unsure = ~self.acted
        if len(self.classes) > _MOST_CLASSES_LISTED:
            ranks = np.where(unsure, -self.probabilities, 1)
            likeliest = np.argpartition(ranks, _LIKELIEST_LISTED)[:, :_LIKELIEST_LISTED]
            listed = self.label_matrix.copy()  # a label that is not listed would seem acted on
            np.put_along_axis(listed, likeliest, True, 1)
        for names, n in zip(self.names(listed & unsure), unsure.sum(axis=1).tolist(), strict=True):
            yield {"unsure": names} if len(names) == n else {"unsure": names, "n_unsure": n}

    def _why(self, s: int) -> np.ndarray:
        """Return object (rows,): why one signal is missing. Each cause overrides those before."""
        artifact = self.scopes.artifact
        outputs = self.outputs
        why = np.full(len(self), reasons.ABSENT, object)
        if (x := outputs.values[s]) is not None:
            if x.ndim == 1:
                why[x != ""] = reasons.UNSEEN
            else:
                for reason, rows in reversed(artifact.fuser.maps[s].screen.faults(x).items()):
                    why[rows] = reason
        apply_notes(why, self._notes, s)
        if outputs.quality is not None:
            why[outputs.quality[:, s] == 0] = reasons.UNTRUSTED

        is_dropped = self.degrees[:, s] >= DROPPED
        for rows, state in self._intervals:
            if s in state.problems:
                why[rows[is_dropped[rows]]] = state.problems[s]
        if outputs.odd is not None:
            for code, problem in input_problems(artifact.config).items():
                why[is_dropped & (outputs.odd[:, s] == code)] = problem

        if self.skipped is not None:
            why[self.skipped[:, s]] = reasons.SKIPPED
        why[self.used[:, s]] = None
        return why


def _rounded(confidences: np.ndarray) -> list[float]:
    """Drop the digits that float32 does not have."""
    return confidences.astype(np.float64).round(7).tolist()


def _over_heads(join: np.ufunc, table: np.ndarray) -> np.ndarray:
    """Return (rows,), from (rows, heads)."""
    return table[:, 0] if table.shape[1] == 1 else join.reduce(table, axis=1)
