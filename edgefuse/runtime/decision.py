"""One decision. What is costly to work out is computed only if it is read."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from edgefuse.fusion.rule import Action
from edgefuse.fusion.softmax import capped_softmax
from edgefuse.runtime.scope import Compiled

# By signal index: why it is missing, and its output if the program has that in another form, as for
# a category or a doubted signal. Then `quality` and `sequence`.
Given = tuple[Mapping[int, str], Mapping[int, Any], Any, tuple[float | None, str | None]]


class Decision:
    """What the signals came to. It shares nothing that a later call changes, and it pickles.

    Attributes
    ----------
    label : the class, or None without enough evidence
    confidence : the label's probability
    action : "act", "ask", "block" or "abstain"
    reason : why it did not act; None if it did
    id : its row in the audit log, if one is kept and could be written
    """

    id: int | None = None

    def __init__(
        self,
        label: int,
        confidence: float,
        verdict: tuple[Action, str | None],
        compiled: Compiled,
        joined: np.ndarray,
        scores: np.ndarray,
        given: Given,
    ) -> None:
        self.label = None if label < 0 else compiled.scope.classes[label]
        self.confidence = confidence
        self.action, self.reason = verdict
        self._compiled, self._joined, self._scores, self._given = compiled, joined, scores, given

    @cached_property
    def probabilities(self) -> np.ndarray:
        """Float64 (classes,), in the config's order."""
        return capped_softmax(self._scores.astype(np.float64), self._compiled.scope.fuser.cap)

    @cached_property
    def missing(self) -> dict[str, str]:
        """{signal: why it gave no evidence}."""
        return {self._compiled.scope.names[s]: why for s, why in sorted(self._given[0].items())}

    @cached_property
    def contributions(self) -> dict[str, float]:
        """{signal: log-odds that it adds for the label against the runner-up}."""
        if self.label is None:
            return {}
        scope, program = self._compiled.scope, self._compiled.program
        label = scope.classes.index(self.label)
        runner_up = np.where(np.arange(len(self._scores)) == label, -np.inf, self._scores).argmax()
        added = program.evidence(self._compiled.quality)(self._joined)
        margins = zip(
            program.signals, (added[:, label] - added[:, runner_up]).tolist(), strict=True
        )
        return {scope.names[s]: margin for s, margin in sorted(margins)}

    @cached_property
    def outputs(self) -> dict[str, np.ndarray | str]:
        """{signal: its output before calibration}. An embedding's is its gallery similarities."""
        program = self._compiled.program
        found: dict[int, Any] = {
            s: self._joined[own] for s, own in zip(program.signals, program.columns, strict=True)
        }
        found.update(self._given[1])
        return {self._compiled.scope.names[s]: found[s] for s in sorted(found)}

    @cached_property
    def calibrated(self) -> bool:
        """False for an artifact fitted without data, whose confidence is only the models' own."""
        return self._compiled.scope.policy.calibrated

    @cached_property
    def quality(self) -> np.ndarray | None:
        """The qualities that the caller passed, float32 (signals,), or None."""
        return self._given[2]

    @cached_property
    def sequence(self) -> tuple[float | None, str | None]:
        """The time and group that the caller gave for `history`."""
        return self._given[3]

    @cached_property
    def site(self) -> str:
        return self._compiled.scope.site

    @cached_property
    def task(self) -> str:
        return self._compiled.scope.task

    def to_dict(self) -> dict[str, Any]:
        """Return the record that `edgefuse run` prints."""
        verdict = self.label, self.confidence, self.action, self.reason
        return record(self.id, *verdict, self.missing, self.calibrated)

    def __repr__(self) -> str:
        fields = ", ".join(f"{key}={value!r}" for key, value in self.to_dict().items())
        return f"Decision({fields})"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in worked_out(self).items() if name[0] != "_"}


def worked_out(result: object) -> dict[str, Any]:
    """Return a result's attributes, with those that wait to be read."""
    for name, attribute in vars(type(result)).items():
        if isinstance(attribute, cached_property):
            getattr(result, name)
    return dict(vars(result))


def record(
    id: int | None,
    label: str | None,
    confidence: float,
    action: str,
    reason: str | None,
    missing: dict[str, str],
    calibrated: bool,
) -> dict[str, Any]:
    """Return a decision as JSON-ready data."""
    fields: dict[str, Any] = {} if id is None else {"id": id}
    fields |= {"label": label, "confidence": round(confidence, 7), "action": action}
    return fields | {"reason": reason, "missing": missing, "calibrated": calibrated}
