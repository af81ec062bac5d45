"""One decision. Its details are worked out only when they are read."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from edgefuse.fusion.rule import UNSURE, Action
from edgefuse.health.ranges import pulled_in
from edgefuse.models.boxes import Box
from edgefuse.runtime.batch import Batch

_FLOAT32_STEP = 2.0**-24  # between neighbouring values from 0.5 to 1


class Decision:
    """The fused answer. It shares nothing that a later call changes, and it pickles.

    Attributes
    ----------
    label : the class; None without enough evidence, and with `multi_label`
    confidence : the label's probability. With `multi_label`, that of the least sure yes or no
    action : "act", "ask", "block" or "abstain". With `multi_label` it acts if every class does
    reason : why it did not act; None if it did
    id : its row in the audit log, if one is kept and could be written
    batch : the block of one row that it is a view of. Pickling leaves it out
    """

    action: Action
    reason: str | None
    id: int | None = None

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.multi_label: bool = batch.multi_label
        self.label: str | None = batch.scopes.labels[batch.label_indexes.item()]
        self.confidence = self._as_float64(batch.confidences.item())
        self.action, self.reason = batch.scopes.verdicts[batch.verdicts.item()].tolist()

    @cached_property
    def probabilities(self) -> np.ndarray:
        """Float64 (classes,), in the config's order."""
        found = self.batch.probabilities[0].astype(np.float64)
        found[found.argmax()] = self._as_float64(found.max())
        return found

    @cached_property
    def labels(self) -> list[str]:
        """The classes that are taken to be true, whatever the action."""
        return next(self.batch.names(self.batch.label_matrix))

    @cached_property
    def actions(self) -> dict[str, Action]:
        """{class: the action on its yes or no}. Without `multi_label`, only the label has one."""
        batch = self.batch
        actions = batch.verdict_names[batch.judgement.verdicts[0], 0].tolist()
        return dict(zip(batch.classes if self.multi_label else self.labels, actions, strict=False))

    @cached_property
    def missing(self) -> dict[str, str]:
        """{signal: why it gave no evidence}."""
        return next(self.batch.missing_by_row())

    @cached_property
    def health(self) -> dict[str, str]:
        """{signal: what is wrong with its sensor}, the alarms that stood at its site."""
        return dict(self.batch.health_by_row()[0] or {})

    @cached_property
    def doubted(self) -> list[str]:
        """The signals that seem faulty: they were set aside, discounted, or could not act alone."""
        return [self.batch.signals[s] for s in np.flatnonzero(self.batch.doubted).tolist()]

    @cached_property
    def contributions(self) -> dict[str, Any]:
        """{signal: log-odds that it adds for the label against the runner-up}.

        With `multi_label`, {signal: {class: log-odds that it adds}}.
        """
        batch = self.batch
        scope = batch.scopes.get(self.site, self.task)
        counted = replace(pulled_in(batch.outputs, scope.ranges), quality=batch.weights)
        added = scope.fuser.evidence(counted)[:, 0]
        if self.multi_label:
            says = [dict(zip(batch.classes, row, strict=True)) for row in added.tolist()]
        elif self.label is None:
            return {}
        else:
            scores = added.sum(axis=0) + scope.fuser.log_prior
            scores[label := batch.label_indexes[0]] = -np.inf
            says = (added[:, label] - added[:, scores.argmax()]).tolist()
        return {batch.signals[s]: says[s] for s in np.flatnonzero(batch.used).tolist()}

    @cached_property
    def outputs(self) -> dict[str, np.ndarray | str]:
        """{signal: its output before calibration}. An embedding's is its gallery similarities."""
        batch = self.batch
        found: dict[str, np.ndarray | str] = {}
        for s, x in enumerate(batch.outputs.values):
            if x is not None and x.ndim == 1 and x[0]:  # a category, even if it is unseen
                found[batch.signals[s]] = str(x[0])
            elif x is not None and (batch.used[0, s] or batch.degrees[0, s]):
                found[batch.signals[s]] = x[0].copy()
        return found

    @cached_property
    def boxes(self) -> dict[str, list[Box]]:
        """{signal: what its detector found, best first}. For a crop, the box that it is about."""
        return self.batch.boxes[0]

    @cached_property
    def subjects(self) -> list[dict[str, Any]]:
        """With `crop`, each box's {box, label, confidence, action}. It is about the first."""
        return self.batch.subjects[0]

    @cached_property
    def calibrated(self) -> bool:
        """False for an artifact fitted without data, whose confidence is only the models' own."""
        return self.batch.calibrated

    @cached_property
    def site(self) -> str:
        return self.batch.metadata.site.distinct[0]

    @cached_property
    def task(self) -> str:
        return self.batch.metadata.task.distinct[0]

    @cached_property
    def ref(self) -> str | None:
        """The caller's own id for what was decided on."""
        return self.batch.metadata.ref.distinct[0] or None

    def hold_back(self) -> None:
        """Ask instead, as a visit does when it may act no more. Call it before logging."""
        self.__dict__ = vars(Decision(self.batch.overruled(UNSURE)))

    def to_dict(self, boxes: bool = False) -> dict[str, Any]:
        """Return the record that `edgefuse run` prints."""
        record: dict[str, Any] = {} if self.id is None else {"id": self.id}
        record |= self._record
        return record | {"boxes": self.boxes} if boxes else record

    @cached_property
    def _record(self) -> dict[str, Any]:
        return next(self.batch.records())

    def _as_float64(self, probability: float) -> float:
        """Return the cap itself in place of the nearest float32 under it."""
        cap = self.batch.scopes.artifact.fuser.cap
        return cap if probability > cap - _FLOAT32_STEP else probability

    def __repr__(self) -> str:
        fields = ", ".join(f"{key}={value!r}" for key, value in self.to_dict().items())
        return f"Decision({fields})"

    def __getstate__(self) -> dict[str, Any]:
        lazy = [name for name, x in vars(Decision).items() if isinstance(x, cached_property)]
        return {name: getattr(self, name) for name in (*vars(self), *lazy) if name != "batch"}
